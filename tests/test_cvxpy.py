import inspect
import warnings
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
from cvxpy.tests import solver_test_helpers as upstream

import flexqp
from flexqp.interop.cvxpy import FLEXQP, least_violation

GROUPS = (upstream.StandardTestLPs, upstream.StandardTestQPs, upstream.StandardTestInfeasibleProblems)
CHECKS = [
    pytest.param(check, id=f"{group.__name__}.{name}")
    for group in GROUPS
    for name, check in inspect.getmembers(group, callable)
    if name.startswith(("test_lp_", "test_qp_")) and name != "test_lp_7"  # That one is for another solver's build.
]


@pytest.mark.parametrize("check", CHECKS)
def test_upstream_solver_checks(check):
    with warnings.catch_warnings(action="ignore"):
        check(FLEXQP())


def create_regression_problem():
    rng = np.random.default_rng(0)
    x, target, weight = (
        cp.Variable(8, bounds=[-0.3, np.r_[np.full(4, 0.4), np.full(4, 2.0)]]),
        cp.Parameter(12),
        cp.Parameter(nonneg=True),
    )
    target.value, weight.value = rng.standard_normal(12), 0.5
    cost = cp.sum_squares(rng.standard_normal((12, 8)) @ x - target) + weight * cp.norm1(x) + 3
    return cp.Problem(cp.Maximize(-cost), [cp.sum(x) == 1, x[:4] >= x[4:], x[0] <= 0.1]), target, weight


def solve_and_flatten(problem, solver, **settings):
    problem.solve(solver=solver, **settings)
    return np.hstack([problem.value, problem.variables()[0].value, *(row.dual_value for row in problem.constraints)])


def test_parameter_updates_match_clarabel():
    (problem, target, weight), (reference, reference_target, reference_weight) = (
        create_regression_problem(),
        create_regression_problem(),
    )
    for step in range(4):
        target.value = reference_target.value = target.value + step
        weight.value = reference_weight.value = 0.5 * step
        expected = solve_and_flatten(reference, cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)
        np.testing.assert_allclose(solve_and_flatten(problem, FLEXQP()), expected, atol=1e-4)


def test_new_instance_keeps_the_warm_start():
    problem, target, _ = create_regression_problem()
    problem.solve(solver=FLEXQP())
    cold_iterations, target.value = problem.solver_stats.num_iters, target.value + 1e-5
    problem.solve(solver=FLEXQP())
    assert problem.solver_stats.num_iters < 0.7 * cold_iterations
    problem.solve(solver=FLEXQP(), warm_start=False)
    assert problem.solver_stats.num_iters > 0.7 * cold_iterations


def test_settings_and_statuses():
    problem, x = create_regression_problem()[0], cp.Variable()
    with pytest.warns(UserWarning, match="inaccurate"):
        problem.solve(solver=FLEXQP(), max_iterations=1)
    assert problem.status == cp.USER_LIMIT
    with pytest.raises(TypeError, match="'rho' is not a setting"):
        problem.solve(solver=FLEXQP(), rho=1)
    assert cp.Problem(cp.Minimize(x), [x <= 0]).solve(solver=FLEXQP()) == -np.inf
    assert cp.Problem(cp.Minimize((x - 1) ** 2), [x <= np.inf]).solve(solver=FLEXQP()) == pytest.approx(0, abs=1e-8)
    assert cp.Problem(cp.Minimize(x), [x >= 1]).solve(solver=FLEXQP(), use_quad_obj=False) == pytest.approx(1)
    for other in ([cp.norm(cp.hstack([x, 1])) <= 2], [x == cp.Variable(integer=True)]):
        with pytest.raises(cp.SolverError):
            cp.Problem(cp.Minimize(x), other).solve(solver=FLEXQP())
    with pytest.raises(cp.SolverError):  # CVXPY turns the square into a cone only after it has chosen the solver.
        cp.Problem(cp.Minimize(cp.huber(x - 3))).solve(solver=FLEXQP(), use_quad_obj=False)


def test_empty_bounds_and_zero_rows_are_infeasible():
    low, limit = cp.Parameter(value=2.0), cp.Parameter(value=1.0)
    x, y = cp.Variable(bounds=[low, 1]), cp.Variable()
    assert cp.Problem(cp.Minimize(x**2)).solve(solver=FLEXQP()) == np.inf
    assert cp.Problem(cp.Minimize(y**2), [0 * y >= limit]).solve(solver=FLEXQP()) == np.inf


def create_bakery_problem():
    bread, cake = cp.Variable(name="bread", nonneg=True), cp.Variable(name="cake", bounds=[0, 10])
    rows = {"oven": bread + 2 * cake <= 20, "flour": bread + cake <= 100, "bread": bread >= 14, "cake": cake >= 4}
    return cp.Problem(cp.Minimize(bread**2 + cake**2), list(rows.values())), rows, bread, cake


def test_certificate_is_returned_as_duals():
    problem, rows, *_ = create_bakery_problem()
    problem.solve(solver=FLEXQP())
    assert problem.status == cp.INFEASIBLE
    np.testing.assert_allclose([row.dual_value for row in rows.values()], [0.5, 0, 0.5, 1], atol=1e-6)


def test_least_violation_returns_original_constraints():
    problem, rows, bread, cake = create_bakery_problem()
    diagnosis = least_violation(problem)
    assert (diagnosis.status, diagnosis.violation) == ("infeasible", pytest.approx(1))
    assert (bread.value, cake.value, diagnosis.objective) == pytest.approx((14, 3, 205))
    assert [row.id for row in diagnosis.conflicts] == [rows[name].id for name in ("oven", "bread", "cake")]
    assert diagnosis.violated == {rows["cake"]: pytest.approx(1)} and "4.0 <= cake by 1" in str(diagnosis)
    least_violation(problem, {rows["cake"]: np.inf, rows["oven"]: 2})
    assert (bread.value, cake.value) == pytest.approx((12, 4))
    with pytest.raises(ValueError, match="not one of the problem's constraints"):
        least_violation(problem, {bread >= 0: 1})


def test_atoms_matrices_and_bounds_keep_their_units():
    X, t = cp.Variable((2, 3), bounds=[0, 5]), cp.Variable()
    target = np.array([[1.0, 2, 7], [4, 9, 3]])
    rows = [cp.abs(X - target) <= 1, t == 1]
    diagnosis = least_violation(cp.Problem(cp.Minimize(cp.sum_squares(X) + cp.abs(t)), rows))
    np.testing.assert_allclose(X.value, np.clip(target - 1, 0, 5), atol=1e-6)
    np.testing.assert_allclose(diagnosis.violated[rows[0]], np.clip(target - 6, 0, None), atol=1e-6)
    assert (diagnosis.violation, len(diagnosis.violated), len(diagnosis.conflicts)) == (pytest.approx(4), 1, 1)
    assert diagnosis.conflicting_bounds[0] is X


def test_elementwise_priorities():
    X, weights = cp.Variable((2, 2)), np.array([[3, 3], [0.5, 3]])
    rows = [X >= 1, X <= 0]
    problem = cp.Problem(cp.Minimize(0), rows * 2)
    least_violation(problem, {rows[0]: weights})
    np.testing.assert_allclose(X.value, weights > 1, atol=1e-6)
    for invalid_priority in (0, np.nan, [1, 2]):
        with pytest.raises(ValueError, match="must be positive"):
            least_violation(problem, {rows[0]: invalid_priority})


def test_least_violation_of_a_feasible_problem_is_its_optimum():
    problem = create_regression_problem()[0]
    diagnosis = least_violation(problem)
    assert (diagnosis.status, diagnosis.conflicts, diagnosis.violated) == ("optimal", [], {})
    assert diagnosis.objective == pytest.approx(problem.solve(solver=cp.CLARABEL))


@pytest.mark.parametrize("solve", [lambda problem: problem.solve(solver=FLEXQP()), least_violation])
def test_nonconvex_objective_raises_solver_error(solve):
    x = cp.Variable(2)
    problem = cp.Problem(cp.Minimize(cp.quad_form(x, cp.psd_wrap(np.diag([1.0, -1.0])))), [x >= -1, x <= 1])
    with pytest.raises(cp.SolverError, match="not convex"):
        solve(problem)


def test_optimal_inaccurate_requires_verification(monkeypatch):
    solve = flexqp.Solver.solve

    def fail_below_threshold(solver):
        result = solve(solver)
        return replace(result, status=flexqp.Status.inaccurate) if solver.settings.eps_abs < threshold else result

    monkeypatch.setattr(flexqp.Solver, "solve", fail_below_threshold)
    problem, threshold = create_regression_problem()[0], 1e-5
    with pytest.warns(UserWarning, match="inaccurate"):
        problem.solve(solver=FLEXQP())
    assert problem.status == cp.OPTIMAL_INACCURATE
    threshold = 1.0
    with pytest.raises(cp.SolverError):
        problem.solve(solver=FLEXQP())


@pytest.mark.parametrize(
    "form, expected",
    [
        ("vector", "minimum at [*]"),
        ("numbered", "buy T*"),
        ("named", "buy *"),
        ("unlabelled", "<= weights[*]"),
    ],
)
def test_report_leads_with_the_relaxation_and_groups_rows(form, expected):
    weights = cp.Variable(50, name="weights")
    minimums = [weights >= 0.03] if form == "vector" else [weights[index] >= 0.03 for index in range(50)]
    for index, constraint in enumerate(minimums):
        ticker = chr(65 + index % 26) + chr(65 + index // 26)
        constraint.label = {"vector": "minimum", "numbered": f"buy T{index}", "named": f"buy {ticker}"}.get(form)
    budget = np.ones(50) @ weights <= 1
    problem = cp.Problem(cp.Minimize(cp.sum_squares(weights)), [*minimums, budget])
    lines = str(least_violation(problem, {budget: np.inf})).splitlines()
    assert f"{expected} (50 rows) by 0.5 in total" in lines[1] and "[...] @ weights <= 1.0" in lines[3]
    assert len(lines) == 5 and max(map(len, lines)) <= 100


def test_report_escapes_control_characters():
    x = cp.Variable(nonneg=True)
    report = str(least_violation(cp.Problem(cp.Minimize(x), [(x <= -1).set_label("a\x1b[2Jb")])))
    assert "a\\x1b[2Jb by 1" in report
