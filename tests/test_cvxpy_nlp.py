"""`problem.solve(nlp=True, solver="FLEXQP")`."""

import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest

from benchmarks.upstream_tests import run_cvxpy_nlp_tests
from flexqp.interop.cvxpy import FLEXQP


def test_upstream_tests_of_duals_parameters_and_multistart():
    outcomes = run_cvxpy_nlp_tests("test_*.py", "-k", "test_duals or test_nlp_parameters or test_best_of")
    assert not outcomes.failed and len(outcomes.passed) >= 20


@pytest.mark.parametrize("options", [{"solver": "FLEXQP"}, {"solver": FLEXQP(), "hessian": "quasi-newton"}])
def test_variance_limit_matches_clarabel(options):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((12, 8))
    weights, limit = cp.Variable(8, nonneg=True), cp.Parameter(nonneg=True)
    constraints = [cp.sum(weights) == 1, cp.quad_form(weights, factors.T @ factors / 12) <= limit]
    problem = cp.Problem(cp.Maximize(rng.random(8) @ weights), constraints)

    def solve_and_flatten(**options):
        problem.solve(**options)
        assert problem.status == cp.OPTIMAL
        return np.hstack([problem.value, weights.value, *(constraint.dual_value for constraint in constraints)])

    for limit.value in (0.15, 0.3):
        actual = solve_and_flatten(nlp=True, **options)
        np.testing.assert_allclose(actual, solve_and_flatten(solver=cp.CLARABEL), atol=2e-4)


def test_statuses():
    x = cp.Variable(2)
    problem = cp.Problem(cp.Minimize(x[0]), [cp.sum_squares(x) <= 1, x[1] >= 2])
    assert problem.solve(nlp=True, solver="FLEXQP") == np.inf and problem.status == cp.INFEASIBLE
    problem = cp.Problem(cp.Minimize((1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2))
    with pytest.warns(UserWarning, match="inaccurate"):
        problem.solve(nlp=True, solver="FLEXQP", max_iter=1)
    assert problem.status == cp.USER_LIMIT
    with pytest.warns(UserWarning, match="ignores the unknown options print_level"):
        problem.solve(nlp=True, solver="FLEXQP", tol=1e-9, print_level=0)
    np.testing.assert_allclose(x.value, [1, 1], atol=1e-6)
    with pytest.raises(cp.SolverError, match="hessian must be"):
        problem.solve(nlp=True, solver="FLEXQP", hessian="gauss-newton")


def test_casadi_is_not_required():
    program = (
        "import sys; sys.modules['casadi'] = None\n"
        "import cvxpy as cp, flexqp.interop.cvxpy\n"
        "x = cp.Variable()\n"
        "print(round(cp.Problem(cp.Minimize(cp.exp(x) - x)).solve(nlp=True, solver='FLEXQP'), 6))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1] == "1.0"
