"""Problems with two levels of priority have the solution of a lexicographic LP, which HiGHS computes."""

import numpy as np
import pytest
from known_solutions import assert_certificate, compute_row_violations, minimize_lexicographically
from numpy.testing import assert_allclose

from flexqp import Problem, Solver, solve

pytestmark = pytest.mark.parametrize(
    "settings", [{}, {"method": "active_set"}, {"method": "interior"}, {"policy": "default"}], ids=str
)


def generate_tasks(rng, n, top_level_count):
    """Return the arguments of inverse kinematics with more task rows than joints, and inequalities of both levels."""
    A, G = rng.standard_normal((top_level_count + n, n)), rng.standard_normal((4, n))
    return {
        "A": A,
        "b": rng.choice([0.1, 1.0, 5.0]) * rng.standard_normal(len(A)),
        "G": G,
        "h": rng.uniform(-0.5, 1, 4),
        "lb": -np.ones(n),
        "ub": np.ones(n),
        "priority_eq": np.r_[np.full(top_level_count, np.inf), rng.uniform(0.5, 20, n)],
        "priority_ineq": np.r_[np.inf, rng.uniform(0.5, 20, 3)],
    }


def assert_lexicographic_minimum(problem, result):
    """Compare the violation of each level, and a linear objective. Return True if the top level is violated."""
    assert result.status == "infeasible"
    assert_certificate(problem, result)
    assert np.all((problem.lb <= result.x) & (result.x <= problem.ub))
    priority, zeros = np.r_[problem.priority_eq, problem.priority_ineq], np.zeros(problem.n)
    costs = [np.r_[zeros, np.isinf(priority)], np.r_[zeros, np.where(np.isinf(priority), 0, priority)]]
    if problem.P is None:
        costs.append(np.r_[problem.q, np.zeros(priority.size)])
    expected = minimize_lexicographically(problem, costs)
    assert_allclose(costs @ np.r_[result.x, compute_row_violations(problem, result.x)], expected, rtol=1e-6, atol=1e-6)
    return expected[0] > 1e-6


@pytest.mark.parametrize(("n", "top_level_count"), [(3, 2), (7, 3), (20, 6)])
def test_a_cold_solve(n, top_level_count, settings):
    outcomes = set()
    for seed in range(20):
        rng = np.random.default_rng(seed)
        problem = Problem(np.eye(n), rng.standard_normal(n), **generate_tasks(rng, n, top_level_count))
        outcomes.add(assert_lexicographic_minimum(problem, solve(problem, **settings)))
    assert outcomes == {False, True}


def test_the_objective_selects_among_the_points_of_least_violation(settings):
    """Each row has an opposite one of equal priority, so the points of least violation form a polytope."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        A, b = np.tile(rng.standard_normal((3, 6)), (2, 1)), rng.standard_normal(6)
        priorities = {"priority_eq": [np.inf, 3, 1] * 2, "priority_ineq": [np.inf, 2]}
        G, h = rng.standard_normal((2, 6)), rng.standard_normal(2)
        problem = Problem(None, rng.standard_normal(6), G, h, A, b, -1, 1, **priorities)
        assert_lexicographic_minimum(problem, solve(problem, **settings))


@pytest.mark.parametrize(("n", "top_level_count"), [(7, 3), (20, 6)])
def test_a_trajectory_of_updates(n, top_level_count, settings):
    rng, outcomes = np.random.default_rng(n), set()
    arguments = generate_tasks(rng, n, top_level_count)
    solver = Solver(Problem(np.eye(n), np.zeros(n), **arguments), **settings)
    target = rng.standard_normal(arguments["b"].size)
    for step in range(40):
        changes = {
            "A": arguments["A"] + 0.05 * rng.standard_normal(arguments["A"].shape),
            "b": 8 * np.sin(step / 6) ** 3 * target + 0.1 * rng.standard_normal(target.size),
        }
        solver.update(**changes)
        arguments |= changes
        outcomes.add(assert_lexicographic_minimum(Problem(np.eye(n), np.zeros(n), **arguments), solver.solve()))
    assert outcomes == {False, True}
