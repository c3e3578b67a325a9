"""Small dense programs with known answers.

Those named hsN are from W. Hock and K. Schittkowski, Test Examples for Nonlinear Programming Codes (1981), with the
standard starts and the published optima.
"""

from collections.abc import Callable, Sequence
from typing import Any

import casadi as ca
import numpy as np
from casadi import cos, exp, log, sin
from numpy import inf, pi, sqrt

from benchmarks.nonlinear.case import Case


def create_case(
    name: str, x0: Sequence[float], optimum: float, model: Callable[..., Any], lower: Any = -inf, upper: Any = inf
) -> Case:
    """`model(*x)` gives the objective, the rows that are zero, and the rows that are zero or more."""
    x = ca.SX.sym("x", n := len(x0))
    f, equalities, inequalities = model(*ca.vertsplit(x))
    ubg = np.r_[np.zeros(len(equalities)), np.full(len(inequalities), inf)]
    nlp = {"x": x, "f": ca.SX(f), "g": ca.SX(ca.vertcat(*equalities, *inequalities))}
    bounds = np.full(n, lower, float), np.full(n, upper, float), np.zeros_like(ubg), ubg
    return Case(name, nlp, np.array(x0, float), *bounds, optimum)


_case = create_case  # The tables below are wide.


# fmt: off
def _rosenbrock(a: Any, b: Any) -> Any:
    return 100*(b - a**2)**2 + (1 - a)**2


def _rows_of_78(a: Any, b: Any, c: Any, d: Any, e: Any) -> list[Any]:
    return [a**2 + b**2 + c**2 + d**2 + e**2 - 10, b*c - 5*d*e, a**3 + b**3 + 1]


def _hs56(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> Any:
    sides = [a - 4.2*sin(d)**2, b - 4.2*sin(e)**2, c - 4.2*sin(f)**2]
    return -a*b*c, [*sides, a + 2*b + 2*c - 7.2*sin(g)**2], []


def _hs74(limit: float) -> Callable[..., Any]:
    return lambda a, b, c, d: (
        3*a + 1e-6*a**3 + 2*b + 2e-6/3*b**3,
        [1000*sin(-c - 0.25) + 1000*sin(-d - 0.25) + 894.8 - a, 1000*sin(c - 0.25) + 1000*sin(c - d - 0.25) + 894.8 - b,
         1000*sin(d - 0.25) + 1000*sin(d - c - 0.25) + 1294.8], [d - c + limit, c - d + limit])


def _hs83(a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    first = 85.334407 + 0.0056858*b*e + 0.0006262*a*d - 0.0022053*c*e
    second = 80.51249 + 0.0071317*b*e + 0.0029955*a*b + 0.0021813*c**2 - 90
    third = 9.300961 + 0.0047026*c*e + 0.0012547*a*c + 0.0019085*c*d - 20
    cost = 5.3578547*c**2 + 0.8356891*a*e + 37.293239*a - 40792.141
    return cost, [], [first, 92 - first, second, 20 - second, third, 5 - third]


def _hs93(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    first, second = a*d*(a + b + c), b*c*(a + 1.57*b + d)
    cost = (0.0204 + 0.0607*e**2)*first + (0.0187 + 0.0437*f**2)*second
    return cost, [], [0.001*a*b*c*d*e*f - 2.07, 1 - 0.00062*e**2*first - 0.00058*f**2*second]


def _hs104(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> Any:
    cost = 0.4*(a/g)**0.67 + 0.4*(b/h)**0.67 + 10 - a - b
    return cost, [], [
        1 - 0.0588*e*g - 0.1*a, 1 - 0.0588*f*h - 0.1*a - 0.1*b, 1 - 4*c/e - 2*c**-0.71/e - 0.0588*c**-1.3*g,
        1 - 4*d/f - 2*d**-0.71/f - 0.0588*d**-1.3*h, cost - 1, 4.2 - cost]


def _hs108(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any, i: Any) -> Any:
    return -0.5*(a*d - b*c + c*i - e*i + e*h - f*g), [], [
        1 - c**2 - d**2, 1 - i**2, 1 - e**2 - f**2, 1 - a**2 - (b - i)**2, 1 - (a - e)**2 - (b - f)**2,
        1 - (a - g)**2 - (b - h)**2, 1 - (c - e)**2 - (d - f)**2, 1 - (c - g)**2 - (d - h)**2, 1 - g**2 - (h - i)**2,
        a*d - b*c, c*i, -e*i, e*h - f*g]


def _equilibrium(*x: Any) -> Any:
    energies = [-6.089, -17.164, -34.054, -5.914, -24.721, -14.986, -24.1, -10.708, -26.662, -22.179]
    return sum(amount*(energy + log(amount/sum(x))) for amount, energy in zip(x, energies, strict=True)), [
        x[0] + 2*x[1] + 2*x[2] + x[5] + x[9] - 2, x[3] + 2*x[4] + x[5] + x[6] - 1,
        x[2] + x[6] + x[7] + 2*x[8] + x[9] - 1], []


def _hs113(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any, i: Any, j: Any) -> Any:
    cost = (a**2 + b**2 + a*b - 14*a - 16*b + (c - 10)**2 + 4*(d - 5)**2 + (e - 3)**2 + 2*(f - 1)**2 + 5*g**2
            + 7*(h - 11)**2 + 2*(i - 10)**2 + (j - 7)**2 + 45)
    return cost, [], [
        105 - 4*a - 5*b + 3*g - 9*h, -10*a + 8*b + 17*g - 2*h, 8*a - 2*b - 5*i + 2*j + 12,
        -3*(a - 2)**2 - 4*(b - 3)**2 - 2*c**2 + 7*d + 120, -5*a**2 - 8*b - (c - 6)**2 + 2*d + 40,
        -0.5*(a - 8)**2 - 2*(b - 4)**2 - 3*e**2 + f + 30, -a**2 - 2*(b - 2)**2 + 2*a*b - 14*e + 6*f,
        3*a - 6*b - 12*(i - 8)**2 + 7*j]


def create_hock_schittkowski_cases() -> list[Case]:
    r2, r3, box = sqrt(2), sqrt(3), np.array([2.3, 2.3, 3.2, 3.2, 3.2])
    return [
        _case("hs1", [-2, 1], 0, lambda a, b: (_rosenbrock(a, b), [], []), [-inf, -1.5]),
        _case("hs3", [10, 1], 0, lambda a, b: (b + 1e-5*(b - a)**2, [], []), [-inf, 0]),
        _case("hs4", [1.125, 0.125], 8/3, lambda a, b: ((a + 1)**3/3 + b, [], []), [1, 0]),
        _case("hs5", [0, 0], -r3/2 - pi/3, lambda a, b: (
            sin(a + b) + (a - b)**2 - 1.5*a + 2.5*b + 1, [], []), [-1.5, -3], [4, 3]),
        _case("hs6", [-1.2, 1], 0, lambda a, b: ((1 - a)**2, [10*(b - a**2)], [])),
        _case("hs7", [2, 2], -r3, lambda a, b: (log(1 + a**2) - b, [(1 + a**2)**2 + b**2 - 4], [])),
        _case("hs8", [2, 1], -1, lambda a, b: (-1, [a**2 + b**2 - 25, a*b - 9], [])),
        _case("hs9", [0, 0], -0.5, lambda a, b: (sin(pi*a/12)*cos(pi*b/16), [4*a - 3*b], [])),
        _case("hs10", [-10, 10], -1, lambda a, b: (a - b, [], [-3*a**2 + 2*a*b - b**2 + 1])),
        _case("hs11", [4.9, 0.1], -8.498464223, lambda a, b: ((a - 5)**2 + b**2 - 25, [], [b - a**2])),
        _case("hs12", [0, 0], -30, lambda a, b: (a**2/2 + b**2 - a*b - 7*a - 7*b, [], [25 - 4*a**2 - b**2])),
        _case("hs14", [2, 2], 9 - 2.875*sqrt(7), lambda a, b: (
            (a - 2)**2 + (b - 1)**2, [a - 2*b + 1], [1 - a**2/4 - b**2])),
        _case("hs15", [-2, 1], 306.5, lambda a, b: (_rosenbrock(a, b), [], [a*b - 1, a + b**2]), upper=[0.5, inf]),
        _case("hs17", [-2, 1], 1, lambda a, b: (_rosenbrock(a, b), [], [b**2 - a, a**2 - b]), [-0.5, -inf], [0.5, 1]),
        _case("hs18", [2, 2], 5, lambda a, b: (a**2/100 + b**2, [], [a*b - 25, a**2 + b**2 - 25]), [2, 0], 50),
        _case("hs19", [20.1, 5.84], -6961.81381, lambda a, b: (
            (a - 10)**3 + (b - 20)**3, [], [(a - 5)**2 + (b - 5)**2 - 100, 82.81 - (b - 5)**2 - (a - 6)**2]),
            [13, 0], 100),
        _case("hs22", [2, 2], 1, lambda a, b: ((a - 2)**2 + (b - 1)**2, [], [2 - a - b, b - a**2])),
        _case("hs23", [3, 1], 2, lambda a, b: (
            a**2 + b**2, [], [a + b - 1, a**2 + b**2 - 1, 9*a**2 + b**2 - 9, a**2 - b, b**2 - a]), -50, 50),
        _case("hs24", [1, 0.5], -1, lambda a, b: (
            ((a - 3)**2 - 9)*b**3/(27*r3), [], [a/r3 - b, a + r3*b, 6 - a - r3*b]), 0),
        _case("hs26", [-2.6, 2, 2], 0, lambda a, b, c: ((a - b)**2 + (b - c)**4, [(1 + b**2)*a + c**4 - 3], [])),
        _case("hs27", [2, 2, 2], 0.04, lambda a, b, c: ((a - 1)**2/100 + (b - a**2)**2, [a + c**2 + 1], [])),
        _case("hs29", [1, 1, 1], -16*r2, lambda a, b, c: (-a*b*c, [], [48 - a**2 - 2*b**2 - 4*c**2])),
        _case("hs30", [1, 1, 1], 1, lambda a, b, c: (a**2 + b**2 + c**2, [], [a**2 + b**2 - 1]), [1, -10, -10], 10),
        _case("hs31", [1, 1, 1], 6, lambda a, b, c: (
            9*a**2 + b**2 + 9*c**2, [], [a*b - 1]), [-10, 1, -10], [10, 10, 1]),
        _case("hs32", [0.1, 0.7, 0.2], 1, lambda a, b, c: (
            (a + 3*b + c)**2 + 4*(a - b)**2, [1 - a - b - c], [6*b + 4*c - a**3 - 3]), 0),
        _case("hs33", [0, 0, 3], r2 - 6, lambda a, b, c: (
            (a - 1)*(a - 2)*(a - 3) + c, [], [c**2 - a**2 - b**2, a**2 + b**2 + c**2 - 4]), 0, [inf, inf, 5]),
        _case("hs34", [0, 1.05, 2.9], -np.log(np.log(10)), lambda a, b, c: (
            -a, [], [b - exp(a), c - exp(b)]), 0, [100, 100, 10]),
        _case("hs36", [10, 10, 10], -3300, lambda a, b, c: (-a*b*c, [], [72 - a - 2*b - 2*c]), 0, [20, 11, 42]),
        _case("hs37", [10, 10, 10], -3456, lambda a, b, c: (-a*b*c, [], [72 - a - 2*b - 2*c, a + 2*b + 2*c]), 0, 42),
        _case("hs38", [-3, -1, -3, -1], 0, lambda a, b, c, d: (
            _rosenbrock(a, b) + 90*(d - c**2)**2 + (1 - c)**2 + 10.1*((b - 1)**2 + (d - 1)**2) + 19.8*(b - 1)*(d - 1),
            [], []), -10, 10),
        _case("hs39", [2] * 4, -1, lambda a, b, c, d: (-a, [b - a**3 - c**2, a**2 - b - d**2], [])),
        _case("hs40", [0.8] * 4, -0.25, lambda a, b, c, d: (-a*b*c*d, [a**3 + b**2 - 1, a**2*d - c, d**2 - b], [])),
        _case("hs41", [2] * 4, 52/27, lambda a, b, c, d: (2 - a*b*c, [a + 2*b + 2*c - d], []), 0, [1, 1, 1, 2]),
        _case("hs42", [1] * 4, 28 - 10*r2, lambda a, b, c, d: (
            (a - 1)**2 + (b - 2)**2 + (c - 3)**2 + (d - 4)**2, [a - 2, c**2 + d**2 - 2], [])),
        _case("hs43", [0] * 4, -44, lambda a, b, c, d: (
            a**2 + b**2 + 2*c**2 + d**2 - 5*a - 5*b - 21*c + 7*d, [],
            [8 - a**2 - b**2 - c**2 - d**2 - a + b - c + d, 10 - a**2 - 2*b**2 - c**2 - 2*d**2 + a + d,
             5 - 2*a**2 - b**2 - c**2 - 2*a + b + d])),
        _case("hs45", [2] * 5, 1, lambda a, b, c, d, e: (2 - a*b*c*d*e/120, [], []), 0, [1, 2, 3, 4, 5]),
        _case("hs46", [r2/2, 1.75, 0.5, 2, 2], 0, lambda a, b, c, d, e: (
            (a - b)**2 + (c - 1)**2 + (d - 1)**4 + (e - 1)**6, [a**2*d + sin(d - e) - 1, b + c**4*d**2 - 2], [])),
        _case("hs49", [10, 7, 2, -3, 0.8], 0, lambda a, b, c, d, e: (
            (a - b)**2 + (c - 1)**2 + (d - 1)**4 + (e - 1)**6, [a + b + c + 4*d - 7, c + 5*e - 6], [])),
        _case("hs50", [35, -31, 11, 5, -5], 0, lambda a, b, c, d, e: (
            (a - b)**2 + (b - c)**2 + (c - d)**4 + (d - e)**2,
            [a + 2*b + 3*c - 6, b + 2*c + 3*d - 6, c + 2*d + 3*e - 6], [])),
        _case("hs56", [1, 1, 1, *np.arcsin(sqrt([1/4.2, 1/4.2, 1/4.2, 5/7.2]))], -3.456, _hs56),
        _case("hs60", [2, 2, 2], 0.03256820025, lambda a, b, c: (
            (a - 1)**2 + (a - b)**2 + (b - c)**4, [a*(1 + b**2) + c**4 - 4 - 3*r2], []), -10, 10),
        _case("hs61", [0, 0, 0], -143.6461422, lambda a, b, c: (
            4*a**2 + 2*b**2 + 2*c**2 - 33*a + 16*b - 24*c, [3*a - 2*b**2 - 7, 4*a - c**2 - 11], [])),
        _case("hs62", [0.7, 0.2, 0.1], -26272.51448, lambda a, b, c: (
            -32.174*(255*log((a + b + c + 0.03)/(0.09*a + b + c + 0.03)) + 280*log((b + c + 0.03)/(0.07*b + c + 0.03))
                     + 290*log((c + 0.03)/(0.13*c + 0.03))), [a + b + c - 1], []), 0, 1),
        _case("hs63", [2, 2, 2], 961.7151721, lambda a, b, c: (
            1000 - a**2 - 2*b**2 - c**2 - a*b - a*c, [8*a + 14*b + 7*c - 56, a**2 + b**2 + c**2 - 25], []), 0),
        _case("hs64", [1, 1, 1], 6299.842428, lambda a, b, c: (
            5*a + 50000/a + 20*b + 72000/b + 10*c + 144000/c, [], [1 - 4/a - 32/b - 120/c]), 1e-5),
        _case("hs65", [-5, 5, 0], 0.9535288567, lambda a, b, c: (
            (a - b)**2 + (a + b - 10)**2/9 + (c - 5)**2, [], [48 - a**2 - b**2 - c**2]),
            [-4.5, -4.5, -5], [4.5, 4.5, 5]),
        _case("hs66", [0, 1.05, 2.9], 0.5181632741, lambda a, b, c: (
            0.2*c - 0.8*a, [], [b - exp(a), c - exp(b)]), 0, [100, 100, 10]),
        _case("hs71", [1, 5, 5, 1], 17.0140173, lambda a, b, c, d: (
            a*d*(a + b + c) + c, [a**2 + b**2 + c**2 + d**2 - 40], [a*b*c*d - 25]), 1, 5),
        _case("hs72", [1] * 4, 727.67937, lambda a, b, c, d: (
            1 + a + b + c + d, [], [0.0401 - 4/a - 2.25/b - 1/c - 0.25/d,
                                    0.010085 - 0.16/a - 0.36/b - 0.64/c - 0.64/d]),
            0.001, [4e5, 3e5, 2e5, 1e5]),
        _case("hs73", [1] * 4, 29.894378, lambda a, b, c, d: (
            24.55*a + 26.75*b + 39*c + 40.5*d, [a + b + c + d - 1],
            [2.3*a + 5.6*b + 11.1*c + 1.3*d - 5,
             12*a + 11.9*b + 41.8*c + 52.1*d - 21 - 1.645*(0.28*a**2 + 0.19*b**2 + 20.5*c**2 + 0.62*d**2)**0.5]), 0),
        _case("hs74", [0] * 4, 5126.4981, _hs74(0.55), [0, 0, -0.55, -0.55], [1200, 1200, 0.55, 0.55]),
        _case("hs75", [0] * 4, 5174.4129, _hs74(0.48), [0, 0, -0.48, -0.48], [1200, 1200, 0.48, 0.48]),
        _case("hs77", [2] * 5, 0.24150513, lambda a, b, c, d, e: (
            (a - 1)**2 + (a - b)**2 + (c - 1)**2 + (d - 1)**4 + (e - 1)**6,
            [a**2*d + sin(d - e) - 2*r2, b + c**4*d**2 - 8 - r2], [])),
        _case("hs78", [-2, 1.5, 2, -1, -1], -2.91970041, lambda *x: (np.prod(x), _rows_of_78(*x), [])),
        _case("hs79", [2] * 5, 0.0787768209, lambda a, b, c, d, e: (
            (a - 1)**2 + (a - b)**2 + (b - c)**2 + (c - d)**4 + (d - e)**4,
            [a + b**2 + c**3 - 2 - 3*r2, b - c**2 + d + 2 - 2*r2, a*e - 2], [])),
        _case("hs80", [-2, 2, 2, -1, -1], 0.0539498478, lambda *x: (exp(np.prod(x)), _rows_of_78(*x), []), -box, box),
        _case("hs81", [-2, 2, 2, -1, -1], 0.0539498478, lambda *x: (
            exp(np.prod(x)) - (x[0]**3 + x[1]**3 + 1)**2/2, _rows_of_78(*x), []), -box, box),
        _case("hs83", [78, 33, 27, 27, 27], -30665.53867, _hs83, [78, 33, 27, 27, 27], [102, 45, 45, 45, 45]),
        _case("hs93", [5.54, 4.4, 12.02, 11.82, 0.702, 0.852], 135.075961, _hs93, 0),
        _case("hs100", [1, 2, 0, 4, 0, 1, 1], 680.6300573, lambda a, b, c, d, e, f, g: (
            (a - 10)**2 + 5*(b - 12)**2 + c**4 + 3*(d - 11)**2 + 10*e**6 + 7*f**2 + g**4 - 4*f*g - 10*f - 8*g, [],
            [127 - 2*a**2 - 3*b**4 - c - 4*d**2 - 5*e, 282 - 7*a - 3*b - 10*c**2 - d + e,
             196 - 23*a - b**2 - 6*f**2 + 8*g, -4*a**2 - b**2 + 3*a*b - 2*c**2 - 5*f + 11*g])),
        _case("hs104", [6, 3, 0.4, 0.2, 6, 6, 1, 0.5], 3.9511634396, _hs104, 0.1, 10),
        _case("hs106", [5000, 5000, 5000, 200, 350, 150, 225, 425], 7049.248021, lambda a, b, c, d, e, f, g, h: (
            a + b + c, [], [1 - 0.0025*(d + f), 1 - 0.0025*(e + g - d), 1 - 0.01*(h - e),
                            a*f - 833.33252*d - 100*a + 83333.333, b*g - 1250*e - b*d + 1250*d,
                            c*h - 1250000 - c*e + 2500*e]), [100, 1000, 1000] + [10] * 5, [10000] * 3 + [1000] * 5),
        _case("hs108", [1] * 9, -r3/2, _hs108, [-inf] * 8 + [0]),
        _case("hs110", [9] * 10, -45.77846971, lambda *x: (
            sum(log(v - 2)**2 + log(10 - v)**2 for v in x) - np.prod(x)**0.2, [], []), 2.001, 9.999),
        _case("hs111", [-2.3] * 10, -47.76109086, lambda *x: _equilibrium(*map(exp, x)), -100, 100),
        _case("hs112", [0.1] * 10, -47.76109086, _equilibrium, 1e-6),
        _case("hs113", [2, 3, 5, 5, 1, 2, 7, 3, 6, 10], 24.3062091, _hs113),
    ]


def create_multimodal_cases() -> list[Case]:
    """The problems whose standard start can lead to a local minimum other than the published one."""
    return [
        _case("hs2", [-2, 1], 0.0504261879, lambda a, b: (_rosenbrock(a, b), [], []), [-inf, 1.5]),
        _case("hs16", [-2, 1], 0.25, lambda a, b: (
            _rosenbrock(a, b), [], [a + b**2, a**2 + b]), [-0.5, -inf], [0.5, 1]),
        _case("hs20", [-2, 1], 81.5 - 25*sqrt(3), lambda a, b: (
            _rosenbrock(a, b), [], [a + b**2, a**2 + b, a**2 + b**2 - 1]), [-0.5, -inf], [0.5, inf]),
        _case("hs55", [1, 2, 0, 0, 0, 2], 19/3, lambda a, b, c, d, e, f: (
            a + 2*b + 4*e + exp(a*d),
            [a + 2*b + 5*e - 6, a + b + c - 3, d + e + f - 2, a + d - 1, b + e - 2, c + f - 2], []),
            0, [1, inf, inf, 1, inf, inf]),
    ]


def create_hard_start_cases() -> list[Case]:
    """Feasible problems whose constraints, linearised at the start, have no solution."""
    return [
        _case("waechter_biegler", [-2, 1, 1], 1, lambda a, b, c: (a, [a**2 - b - 1, a - c - 0.5], []), [-inf, 0, 0]),
        _case("circle_centre", [0, 0], 6 - 2*sqrt(5), lambda a, b: ((a - 2)**2 + (b - 1)**2, [a**2 + b**2 - 1], [])),
        _case("boxed_keep_out", [0.1, 0.1], (1 - sqrt(0.13))**2, lambda a, b: (
            (a - 0.3)**2 + (b - 0.2)**2, [], [a**2 + b**2 - 1]), -2, 2),
        _case("all_slopes_zero", [0, 0], 1, lambda a, b: (a**2 + 2*b**2, [], [a**2 + b**2 - 1])),
        _case("hyperbola_origin", [0, 0], 2, lambda a, b: (a**2 + b**2, [a*b - 1], [])),
        _case("cubic_plateau", [0, 0], 3, lambda a, b: (a**2 + b**2 + 2, [a**3 - 1], [])),
        _case("product_origin", [0, 0, 0], 3, lambda a, b, c: (a**2 + b**2 + c**2, [], [a*b*c - 1]), 0),
        _case("parallel_tangents", [0, 0], -sqrt(1.75), lambda a, b: (
            b + 0.1*(a - 0.5)**2, [a**2 + b**2 - 2, (a - 1)**2 + b**2 - 2], [])),
        _case("two_roots", [1], 4, lambda a: (a**2, [], [a**2 - 4]), -1.5, 2.2),
        _case("complementarity", [0.1, 0.9], 1, lambda a, b: (a + b, [], [b**2 - 1, -a*b]), 0),
    ]


def create_infeasible_cases() -> list[Case]:
    """Problems with no feasible point. `optimum` is the least total violation."""
    return [
        _case("disjoint_discs", [0.5, 1], 2.5, lambda a, b: (a + b, [], [1 - a**2 - b**2, 1 - (a - 3)**2 - b**2])),
        _case("parabola_below_line", [2, 1], 1, lambda a, b: ((a - 1)**2 + b**2, [b - a**2 - 1], [-b])),
        _case("negative_square", [3, -2], 1, lambda a, b: (a + b, [a**2 + b**2 + 1], [])),
        _case("disc_outside_box", [3, 3], 7, lambda a, b: (-a*b, [], [1 - a**2 - b**2]), 2, 5),
        _case("two_circles", [1, 2], 3, lambda a, b: (a, [a**2 + b**2 - 1, a**2 + b**2 - 4], [])),
        _case("sine_above_one", [0.3, 0], 1e-3, lambda a, b: ((a - 1)**2 + b**2, [], [sin(a) - b**2 - 1.001])),
        _case("steep_objective", [0, 0], 3 - sqrt(2), lambda a, b: (
            1e6*(a + 2*b), [], [1 - a**2 - b**2, a + b - 3])),
        _case("four_parabolas", [3, 2], 4, lambda a, b: (
            a + b, [], [b - a**2 - 1, -b - a**2 - 1, a - b**2 - 1, -a - b**2 - 1])),
    ]
# fmt: on
