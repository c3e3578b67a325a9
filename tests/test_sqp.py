"""SQP on CasADi models. Every result is checked by the first-order conditions, recomputed from the model."""

import dataclasses
import pickle
import subprocess
import sys
from collections import Counter

import casadi as ca
import numpy as np
import pytest

import flexqp
from benchmarks.nonlinear import small, trajectories
from flexqp import SQP
from flexqp.learn.episodes import Recorder

FEASIBLE = {case.name: case for case in small.create_hock_schittkowski_cases() + small.create_hard_start_cases()}
INFEASIBLE = {case.name: case for case in small.create_infeasible_cases()}
HS71 = FEASIBLE["hs71"]


def solve_and_verify(case, **settings):
    result = SQP(case.nlp, **settings).solve(**case.arguments)
    assert (result.status, case.find_error(result.x, result.lam_g, result.lam_x)) == ("optimal", "")
    assert result.objective == pytest.approx(case.compute_objective(result.x), rel=1e-12, abs=1e-12)
    return result


def assert_global_optimum(case, result):
    assert result.objective == pytest.approx(case.optimum, rel=2e-6, abs=2e-6)


@pytest.mark.parametrize("name", FEASIBLE)
def test_known_optima(name):
    assert_global_optimum(FEASIBLE[name], solve_and_verify(FEASIBLE[name]))


@pytest.mark.parametrize("hessian", ["exact", "quasi-newton"])
@pytest.mark.parametrize("name", INFEASIBLE)
def test_least_violation(name, hessian):
    case = INFEASIBLE[name]
    result = SQP(case.nlp, hessian=hessian).solve(**case.arguments)
    g = ca.Function("g", [case.nlp["x"]], [case.nlp["g"]])(result.x).full().ravel()
    assert result.status == "infeasible"
    assert abs(g - np.clip(g, case.lbg, case.ubg)).sum() == pytest.approx(case.optimum, abs=1e-5)
    assert result.violation == pytest.approx(case.optimum, abs=1e-5)
    assert np.all((case.lbx <= result.x) & (result.x <= case.ubx))


def test_explain_names_the_conflict():
    case = INFEASIBLE["disc_outside_box"]
    text = SQP(case.nlp).solve(**case.arguments).explain()
    assert [part for part in ("Infeasible", "lower limit of x[1]", "g[0] by 7") if part not in text] == []


def test_the_objective_chooses_among_points_of_least_violation():
    case = INFEASIBLE["parabola_below_line"]  # Any point from (0, 0) to (0, 1) violates as little.
    np.testing.assert_allclose(SQP(case.nlp).solve(**case.arguments).x, [0, 0], atol=1e-3)


@pytest.mark.parametrize("name", [f"hs{k}" for k in (1, 6, 14, 27, 37, 40, 61, 64, 71, 77, 80, 100, 113)])
def test_quasi_newton(name):
    assert_global_optimum(FEASIBLE[name], solve_and_verify(FEASIBLE[name], hessian="quasi-newton"))


@pytest.mark.parametrize("kind", [ca.SX, ca.MX])
def test_gauss_newton_fits_a_curve(kind):
    t, x = np.linspace(0, 2, 20), kind.sym("x", 2)
    nlp = {"x": x, "f": ca.sumsqr(x[0] * ca.exp(-x[1] * t) - 3 * np.exp(-1.5 * t)) / 2}
    result = SQP(nlp, hessian="gauss-newton").solve(x0=[1, 4])
    np.testing.assert_allclose(result.x, [3, 1.5], atol=1e-6)
    assert result.iterations < 12 and not any(entry.shift for entry in result.history[-2:])


@pytest.mark.parametrize(
    "settings",
    [{"policy": "adaptive"}, {"method": "interior"}, {"method": "flexqp"}, {"kkt": "sparse"}, {"kkt": "cg"}],
    ids=str,
)
def test_subproblem_settings(settings):
    for name in ("hs71", "hs100", "circle_centre"):
        assert_global_optimum(FEASIBLE[name], solve_and_verify(FEASIBLE[name], **settings))


@pytest.mark.parametrize("name", ["hs14", "hs39", "hs43", "hs71", "hs77", "hs113", "waechter_biegler"])
def test_units_do_not_matter(name):
    case, rng = FEASIBLE[name], np.random.default_rng(0)
    for weight in (1e-6, 1e6):
        d, e = 10 ** rng.uniform(-2, 2, case.x0.size), 10 ** rng.uniform(-3, 3, case.lbg.size)
        x = case.nlp["x"]
        f, g = ca.substitute([case.nlp["f"], case.nlp["g"]], [x], [d * x])
        bounds = {"lbx": case.lbx / d, "ubx": case.ubx / d, "lbg": case.lbg, "ubg": case.ubg}
        result = SQP({"x": x, "f": weight * f, "g": e * g}).solve(x0=case.x0 / d, **bounds)
        assert result.status == "optimal"
        assert case.compute_objective(d * result.x) == pytest.approx(case.optimum, rel=1e-5)


@pytest.mark.parametrize("name", ["hs29", "hs56", "hs63", "hs72", "hs78", "hs104", "hs106"])
def test_other_starts(name):
    case, rng = FEASIBLE[name], np.random.default_rng(1)
    for _ in range(4):
        noise = 0.5 * np.maximum(abs(case.x0), 1) * rng.standard_normal(case.x0.size)
        solve_and_verify(dataclasses.replace(case, x0=case.x0 + noise))


def test_full_steps_near_the_optimum_of_maratos_example():
    case = small.create_case(
        "maratos", [np.cos(0.3), np.sin(0.3)], -1, lambda a, b: (2 * (a * a + b * b - 1) - a, [a * a + b * b - 1], [])
    )
    result = SQP(case.nlp).solve(**case.arguments, lam_g0=-1.5)
    assert result.status == "optimal" and result.iterations <= 5
    assert {entry.length for entry in result.history} == {1.0}


def test_a_saddle_point_is_not_optimal():
    x = ca.SX.sym("x", 2)
    result = SQP({"x": x, "f": x[0] ** 2 - x[1] ** 2}).solve(lbx=-1, ubx=1)
    assert (result.status, result.objective) == ("optimal", pytest.approx(-1))


@pytest.mark.parametrize("family", [*trajectories.FAMILIES.values(), *trajectories.INCONSISTENT_STARTS.values()])
def test_trajectories(family):
    methods = Counter(entry.method for seed in (100, 107, 141) for entry in solve_and_verify(family(seed)).history)
    assert methods["flexqp"] >= 0.9 * methods.total()


@pytest.mark.parametrize("hessian", ["gauss-newton", "quasi-newton"])
def test_a_trajectory_with_the_other_hessians(hessian):
    case = trajectories.quadrotor(100)
    assert solve_and_verify(case, hessian=hessian).objective == pytest.approx(solve_and_verify(case).objective)


@pytest.mark.parametrize("seed", [156, 171, 690])
def test_a_guess_through_a_wall_of_discs(seed):
    """Each has a local minimum of the violation that attracts nearly every start."""
    solve_and_verify(trajectories.dubins_straight(seed))


def test_mx_with_parameters_and_matrices():
    X, p = ca.MX.sym("X", 2, 2), ca.MX.sym("p", 2, 2)
    solver = SQP({"x": X, "p": p, "f": ca.sumsqr(X - p), "g": X.T @ X})
    for target in np.random.default_rng(0).standard_normal((2, 2, 2)):
        left, _, right = np.linalg.svd(target)
        result = solver.solve(x0=ca.DM(target), p=ca.DM(target), lbg=ca.DM.eye(2), ubg=ca.DM.eye(2))
        np.testing.assert_allclose(result.x.reshape(2, 2).T, left @ right, atol=1e-6)


def test_mx_that_cannot_be_expanded():
    s, u, x = ca.SX.sym("s"), ca.SX.sym("u"), ca.MX.sym("x")
    flow = ca.integrator("flow", "cvodes", {"x": s, "p": u, "ode": u * s}, {"abstol": 1e-12, "reltol": 1e-12})
    result = SQP({"x": x, "f": (flow(x0=1, p=x)["xf"] - 2) ** 2}).solve()
    assert (result.status, result.x[0]) == ("optimal", pytest.approx(np.log(2), abs=1e-6))


def test_a_distant_minimum_of_a_quadratic_takes_few_iterations():
    x = ca.SX.sym("x", 2)
    result = SQP({"x": x, "f": ca.sumsqr(x - 1e8)}).solve()
    assert result.status == "optimal" and result.iterations <= 3
    np.testing.assert_allclose(result.x, 1e8)


def test_nan_shortens_the_step():
    x = ca.SX.sym("x")
    result = SQP({"x": x, "f": x - ca.log(x)}).solve(x0=10)  # Newton's step leads to -80.
    assert (result.status, result.x[0]) == ("optimal", pytest.approx(1))
    assert result.history[0].length < 1


def test_nan_at_the_start_names_the_function():
    x = ca.SX.sym("x", 2)
    for f, g, text in (
        (ca.log(x[0] - 1), x, "the objective f is NaN"),
        (x[0], [x[0], ca.exp(1e3 + x[1])], r"the constraint g\[1\] is inf"),
        (x[0], [x[0], ca.sqrt(ca.fmax(x[1] - 1, 0))], r"the gradient of the constraint g\[1\]"),
    ):
        with pytest.raises(ValueError, match=text):
            SQP({"x": x, "f": f, "g": g}).solve()


def test_limits_return_the_best_point():
    result = SQP(HS71.nlp, time_limit=0).solve(**HS71.arguments)
    assert (result.status, result.iterations, list(result.x)) == ("time_limit", 0, list(HS71.x0))
    case = FEASIBLE["hs1"]
    for limit in range(1, 6):
        result = SQP(case.nlp, max_iterations=limit).solve(**case.arguments)
        assert (result.status, result.iterations) == ("iteration_limit", limit)
        assert result.objective == case.compute_objective(result.x) == min(entry.objective for entry in result.history)


def test_solves_are_independent_and_a_warm_start_needs_no_iterations():
    solver = SQP(HS71.nlp)
    first = solver.solve(**HS71.arguments)
    assert solver.solve(**HS71.arguments | {"lbg": [0, 1e4]}).status == "infeasible"
    again = solver.solve(**HS71.arguments)
    assert np.array_equal(first.x, again.x) and first.history == again.history
    assert solver.solve(**HS71.arguments | {"x0": first.x}, lam_x0=first.lam_x, lam_g0=first.lam_g).iterations == 0


def test_results_pickle_and_logs_have_a_line_for_each_iteration(capsys):
    result = solve_and_verify(HS71, verbose=True)
    assert len(capsys.readouterr().err.splitlines()) == result.iterations + 1
    assert pickle.loads(pickle.dumps(result)).explain() == result.explain()


def test_recorded_subproblems_are_convex():
    recorder = Recorder()
    result = solve_and_verify(HS71, recorder=recorder)
    assert len(recorder.episodes) == 1 and len(recorder) >= result.iterations
    assert {flexqp.solve(problem).status for problem in recorder.episodes[0]} == {"optimal"}


X = ca.SX.sym("x", 2)


@pytest.mark.parametrize(
    ("nlp", "error", "text"),
    [
        ([X], TypeError, "must be a dict"),
        ({"x": X, "h": X}, ValueError, "'h'"),
        ({"f": X[0]}, TypeError, "SX or MX"),
        ({"x": 2 * X}, ValueError, "plain symbols"),
        ({"x": X, "f": X}, ValueError, "scalar"),
        ({"x": X, "f": ca.SX.sym("stray")}, ValueError, "stray"),
        ({"x": X, "f": ca.MX.sym("m")}, TypeError, "must be SX"),
        ({"x": X, "p": X[0]}, ValueError, "twice"),
        ({"x": ca.SX.sym("x", 0)}, ValueError, "empty"),
    ],
)
def test_invalid_models(nlp, error, text):
    with pytest.raises(error, match=text):
        SQP(nlp)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"x0": [1, 2, 3]}, "x0 has shape"),
        ({"x0": [1, np.nan]}, r"x0\[1\]"),
        ({"lbx": [0, 2], "ubx": 1}, r"lbx\[1\] = 2"),
        ({"lbg": np.nan}, r"lbg\[0\] = nan"),
        ({"lbg": np.inf}, r"lbg\[0\] = inf"),
        ({"p": None}, "p is missing"),
        ({"p": "one"}, "p must be real"),
    ],
)
def test_invalid_arguments(arguments, text):
    p = ca.SX.sym("p")
    with pytest.raises(ValueError, match=text):
        SQP({"x": X, "p": p, "f": ca.sumsqr(X - p), "g": X[0]}).solve(**{"p": 1} | arguments)


def test_invalid_settings():
    for settings, text in (
        ({"method": "active_set"}, "active_set"),
        ({"hessian": "bfgs"}, "hessian"),
        ({"tol": 1}, "'tol'"),
        ({"recorder": 1}, "recorder"),
    ):
        with pytest.raises((TypeError, ValueError), match=text):
            SQP({"x": X}, **settings)


def test_without_casadi_only_the_scipy_method_works():
    code = """
import sys; sys.modules["casadi"] = None
import flexqp, scipy.optimize
print(scipy.optimize.minimize(lambda x: (x[0] - 2) ** 2, [0], method=flexqp.interop.scipy.sqp).x.round(5))
flexqp.SQP
"""
    source = flexqp.__path__[0].removesuffix("flexqp")
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=source)
    assert run.stdout == "[2.]\n" and "flexqp[nlp]" in run.stderr
