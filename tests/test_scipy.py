"""SQP as a method of `scipy.optimize.minimize`."""

import casadi as ca
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import (
    BFGS,
    Bounds,
    LinearConstraint,
    NonlinearConstraint,
    OptimizeWarning,
    minimize,
    rosen,
    rosen_der,
    rosen_hess,
    rosen_hess_prod,
)
from scipy.sparse.linalg import aslinearoperator

from benchmarks.nonlinear import small
from flexqp.interop.scipy import sqp

# The start of hs33 leads to a saddle, which only second derivatives reveal.
CASES = {
    case.name: case
    for case in small.create_hock_schittkowski_cases() + small.create_hard_start_cases()
    if case.name != "hs33"
}


def convert_to_callable(case, expression):
    function = ca.Function("numeric", [case.nlp["x"]], [expression])
    return lambda x: function(x).full().squeeze()


@pytest.mark.parametrize("derivatives", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_known_optima(name, derivatives):
    case = CASES[name]
    x, f, g = (case.nlp[key] for key in "xfg")
    jacobians = [convert_to_callable(case, ca.jacobian(part, x)) if derivatives else None for part in (f, g)]
    rows = NonlinearConstraint(convert_to_callable(case, g), case.lbg, case.ubg, jacobians[1] or "2-point")
    result = minimize(
        convert_to_callable(case, f),
        case.x0,
        method=sqp,
        jac=jacobians[0],
        bounds=Bounds(case.lbx, case.ubx),
        constraints=rows,
    )
    assert (result.success, case.find_error(result.x, *result.v, tolerance=1e-5)) == (True, "")
    assert result.fun == pytest.approx(case.optimum, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(
    "derivatives",
    [
        {},
        {"jac": "3-point"},
        {"jac": rosen_der},
        {"jac": rosen_der, "hess": BFGS()},
        {"jac": rosen_der, "hess": rosen_hess},
        {"jac": rosen_der, "hess": lambda x: sp.csr_array(rosen_hess(x))},
        {"jac": rosen_der, "hess": lambda x: aslinearoperator(rosen_hess(x))},
        {"jac": rosen_der, "hessp": rosen_hess_prod},
        {"fun": lambda x: (rosen(x), rosen_der(x)), "jac": True},
    ],
)
def test_forms_of_the_objective(derivatives):
    result = minimize(**{"fun": rosen} | derivatives, x0=[1.3, 0.7, 0.8, 1.9, 1.2], method=sqp)
    assert (result.success, result.status) == (True, 0)
    np.testing.assert_allclose(result.x, 1, atol=1e-5)
    np.testing.assert_allclose(result.jac, rosen_der(result.x), atol=1e-6)


def compute_circle_hessian(x, v):
    return 2 * v[0] * np.eye(2)


@pytest.mark.parametrize(
    "constraints",
    [
        {"type": "eq", "fun": lambda x: x[0] + x[1] - 2},
        {"type": "INEQ", "fun": lambda x, top: top - x.sum(), "jac": lambda x, top: [-1, -1], "args": (2,)},
        {"type": "ineq", "fun": lambda x: 1 - x},
        ({"type": "eq", "fun": lambda x: [x[0] - 1]}, {"type": "ineq", "fun": lambda x: 1 - x[1]}),
        LinearConstraint([1, 1], ub=2),
        LinearConstraint(sp.eye_array(2), -5, [1, 1]),
        NonlinearConstraint(lambda x: x @ x, 0, 2),
        NonlinearConstraint(lambda x: x @ x, 2, 2, jac="cs"),
        NonlinearConstraint(lambda x: x @ x, 1, 2, lambda x: sp.csr_array([2 * x]), compute_circle_hessian),
        [
            LinearConstraint([[1, 0]], 1, 1),
            NonlinearConstraint(lambda x: x**2, 0, [9, 1]),
            {"type": "ineq", "fun": sum},
        ],
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_forms_of_the_constraints(constraints, exact):
    derivatives = {"jac": lambda x, c: 2 * (x - c), "hess": lambda x, c: 2 * np.eye(2)} if exact else {}
    result = minimize(lambda x, c: (x - c) @ (x - c), [0.5, 0], (3,), sqp, constraints=constraints, **derivatives)
    assert result.success and result.maxcv < 1e-6
    np.testing.assert_allclose(result.x, 1, atol=1e-5)


def test_multipliers_come_in_the_order_given():
    constraints = [LinearConstraint([1, 0, 0], lb=1), NonlinearConstraint(lambda x: x[1], -np.inf, -2)]
    result = minimize(
        lambda x: x @ x, np.ones(3), method=sqp, bounds=[(None, None)] * 2 + [(3, None)], constraints=constraints
    )
    np.testing.assert_allclose(np.concatenate(result.v), [-2, 4, 0, 0, -6], atol=1e-5)


@pytest.mark.parametrize(
    "bounds", [[(0, 1), (0, 1), (0.5, 0.5)], Bounds([0, 0, 0.5], [1, 1, 0.5]), np.array([[0, 1], [0, 1], [0.5, 0.5]])]
)
def test_no_call_leaves_the_bounds_and_changes_to_x_do_no_harm(bounds):
    def objective(x):
        assert np.all((0 <= x) & (x <= 1)) and x[2] == 0.5
        x -= [2, -1, 0]
        return x @ x

    result = minimize(objective, [5, 0.3, 0], method=sqp, bounds=bounds)
    np.testing.assert_allclose(result.x, [1, 0, 0.5], atol=1e-8)


def test_infeasible():
    constraints = [{"type": "ineq", "fun": lambda x: 1 - x @ x}, LinearConstraint([1, 0], lb=3)]
    result = minimize(sum, [0, 0.5], method=sqp, constraints=constraints)
    assert (result.success, result.status) == (False, 2)
    assert "constraints[1] by 2" in result.message
    np.testing.assert_allclose(result.x, [1, 0], atol=1e-4)


def test_callbacks_and_options():
    points, values = [], []

    def stop_at_third(intermediate_result):
        values.append(intermediate_result.fun)
        if len(values) == 3:
            raise StopIteration

    result = minimize(rosen, [-1, 2], method=sqp, callback=points.append, options={"maxiter": 5})
    assert (result.status, result.nit, len(points)) == (1, 5, 5)
    result = minimize(rosen, [-1, 2], method=sqp, callback=stop_at_third)
    assert (result.status, result.success, values) == (99, False, [rosen(x) for x in points[:3]])
    assert minimize(rosen, [-1, 2], method=sqp, tol=1e-2).nit < minimize(rosen, [-1, 2], method=sqp).nit
    with pytest.warns(OptimizeWarning, match="colour"):
        minimize(rosen, [1, 1], method=sqp, options={"colour": 1})


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"fun": lambda x: x}, "the objective has shape"),
        ({"fun": lambda x: None}, "the objective is None"),
        ({"options": {"eps": 0}}, "eps must not be zero"),
        ({"jac": lambda x: [1]}, "derivative of the objective"),
        ({"x0": [np.nan, 0]}, r"x0\[0\]"),
        ({"x0": np.zeros(6000)}, "past the limit"),
        ({"bounds": [(0, 1)] * 3}, "lower bound has shape"),
        ({"bounds": [0, 1]}, "pair"),
        ({"bounds": [(0, 1), (2, 1)]}, r"lower bound\[1\] = 2"),
        ({"constraints": {"type": "less", "fun": sum}}, "less"),
        ({"constraints": {"type": "eq"}}, "needs a function"),
        ({"constraints": [sum]}, r"constraints\[0\] is builtin"),
        ({"constraints": LinearConstraint([1, 1, 1], 0)}, "2 columns"),
        ({"options": {"hessian": "exact"}}, "cannot supply"),
    ],
)
def test_invalid_input(arguments, text):
    with pytest.raises((ValueError, TypeError), match=text):
        minimize(**{"fun": rosen, "x0": [0, 0], "method": sqp} | arguments)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"fun": lambda x: np.nan}, "objective f is NaN"),
        ({"constraints": {"type": "eq", "fun": lambda x: [0, np.inf]}}, "constraints[0][1] is inf"),
    ],
)
def test_an_undefined_start_is_a_failed_result(arguments, text):
    result = minimize(**{"fun": rosen, "x0": [2, 3], "method": sqp} | arguments)
    assert (result.success, result.status, result.x.tolist()) == (False, 6, [2, 3]) and text in result.message


def compute_distance(x):
    return np.sum((x - [1, 2]) ** 2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"bounds": [(np.nan, 0.5), (0, np.nan)]}, [0.5, 2]),
        ({"bounds": Bounds([np.nan, 0], [0.5, np.nan])}, [0.5, 2]),
        ({"bounds": [(np.array([0.0]), np.array([0.5])), (0, None)]}, [0.5, 2]),
        ({"options": {"maxiter": 0}}, [0, 0]),
        ({"options": {"maxiter": 1e3}}, [1, 2]),
    ],
)
def test_argument_forms_of_slsqp(arguments, expected):
    np.testing.assert_allclose(minimize(compute_distance, [0, 0], method=sqp, **arguments).x, expected, atol=1e-5)


def test_two_argument_and_annotated_callbacks():
    def stop_at_second(x: Undefined, state: Undefined) -> bool:  # noqa: F821
        assert state.fun == rosen(x)
        return state.nit == 2

    result = minimize(rosen, [-1, 2], method=sqp, callback=stop_at_second)
    assert (result.status, result.nit) == (99, 2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"fun": lambda x: np.float32(1000 + compute_distance(x))},
        {"fun": lambda x: float(np.float32(3 + compute_distance(x)))},
        {"fun": lambda x: round(compute_distance(x), 3)},
        {"fun": lambda x: round(compute_distance(x), 3), "options": {"eps": 0.01}},
        {"fun": lambda x: round(compute_distance(x), 3), "options": {"finite_diff_rel_step": [0.01, 0.02]}},
        {
            "fun": lambda x: compute_distance(x - 1),
            "constraints": NonlinearConstraint(lambda x: np.round(x.sum(), 4), -9, 3, finite_diff_rel_step=0.01),
        },
    ],
)
def test_differences_resolve_rounded_functions(arguments):
    np.testing.assert_allclose(minimize(x0=[0.3, 0.3], method=sqp, **arguments).x, [1, 2], atol=0.05)
