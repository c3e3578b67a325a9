"""The active-set method on singular, dependent and degenerate problems, its warm starts, and when it is selected."""

import numpy as np
import pytest
import scipy.sparse as sp
from known_solutions import assert_certificate, assert_optimal, assert_ray, compute_least_violation
from numpy.testing import assert_allclose

from flexqp import Problem, Solver, solve
from flexqp.families import random_eq_qp


def solve_with_active_set(problem):
    result = solve(problem, method="active_set")
    assert result.method == "active_set"
    return result


@pytest.mark.parametrize("rank", [0, 1, 5, 9])
def test_a_singular_hessian(rank):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        root, G = rng.standard_normal((rank, 10)), rng.standard_normal((6, 10))
        problem = Problem(root.T @ root, rng.standard_normal(10), G, rng.random(6), lb=-3, ub=3)
        assert_optimal(problem, solve_with_active_set(problem))


def test_the_null_space_of_the_hessian_is_a_ray_only_if_the_cost_decreases_along_it():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        root = rng.integers(-3, 4, (3, 6)).astype(float)
        root[:, 0] -= root.sum(axis=1)  # The vector of ones is in the null space.
        bounded = Problem(root.T @ root, root.T @ rng.integers(-3, 4, 3), root, np.ones(3))
        assert_optimal(bounded, solve_with_active_set(bounded))
        result = solve_with_active_set(unbounded := bounded.replace(q=bounded.q - 0.25))
        assert result.status == "unbounded"
        assert_ray(unbounded, result)


@pytest.mark.parametrize("P", [None, np.eye(8)], ids=["LP", "QP"])
def test_dependent_equalities(P):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        A = rng.integers(-2, 3, (12, 4)) @ rng.integers(-3, 4, (4, 8))
        b = A @ rng.integers(-2, 3, 8)
        problem = Problem(P, rng.standard_normal(8), A[:3], b[:3], A, b, -3, 3)
        assert_optimal(problem, solve_with_active_set(problem))
        result = solve_with_active_set(problem := problem.replace(b=b + 0.01 * rng.standard_normal(12)))
        assert result.status == "infeasible"
        assert result.violation == pytest.approx(compute_least_violation(problem), rel=1e-6)
        assert_certificate(problem, result)


@pytest.mark.parametrize("curvature", [0.0, 1.0])
@pytest.mark.parametrize("n", [2, 5, 15])
def test_a_vertex_with_ten_times_as_many_active_rows_as_variables(n, curvature):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        G, vertex = rng.integers(-2, 3, (10 * n, n)), rng.integers(-3, 4, n)
        G[:, 0] = abs(G[:, 0]) + 1  # The cone then has an interior.
        q = -curvature * vertex - G.T @ rng.uniform(0.1, 1, 10 * n)
        problem = Problem(curvature * np.eye(n), q, G, G @ vertex)
        assert_optimal(problem, result := solve_with_active_set(problem))
        assert_allclose(result.x, vertex, atol=1e-7)
        assert result.iterations <= 2 * len(G)


def test_the_lp_on_which_the_simplex_method_cycles():
    """The example of E. M. L. Beale (1955)."""
    G = [[0.25, -8, -1, 9], [0.5, -12, -0.5, 3], [0, 0, 1, 0]]
    problem = Problem(None, [-0.75, 20, -0.5, 6], G, [0, 0, 1], lb=0)
    assert_optimal(problem, result := solve_with_active_set(problem))
    assert_allclose(result.x, [1, 0, 1, 0], atol=1e-7)


@pytest.mark.parametrize("fields", ["q", "G", "A", "P", "PqGhAb"])
def test_a_warm_start_after_a_small_change_needs_fewer_iterations(fields):
    rng, problem = np.random.default_rng(0), random_eq_qp(0, 30)
    solver = Solver(problem, method="active_set")
    solver.solve()
    warm_iterations = cold_iterations = 0
    for _ in range(10):
        changes = {name: getattr(problem, name) for name in fields}
        changes = {name: value * (1 + 1e-3 * rng.standard_normal(value.shape)) for name, value in changes.items()}
        if "P" in changes:
            changes["P"] = problem.P + np.diag(1e-2 * rng.random(problem.n))
        solver.update(**changes)
        problem = problem.replace(**changes)
        assert_optimal(problem, result := solver.solve())
        warm_iterations += result.iterations
        cold_iterations += solve_with_active_set(problem).iterations
    assert warm_iterations < cold_iterations / 2


def test_a_warm_start_whose_active_rows_became_dependent_or_whose_hessian_became_singular():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        G = rng.standard_normal((4, 6))
        problem = Problem(np.eye(6), -G.T @ np.ones(4), G, np.zeros(4), lb=-5, ub=5)
        solver = Solver(problem, method="active_set")
        for changes in (
            {"G": G[[0, 0, 1, 1]] * [[1], [2], [1], [-1]]},
            {"G": np.zeros((4, 6))},
            {"P": np.diag([1.0, 1, 1, 0, 0, 0])},
            {"P": np.zeros((6, 6)), "G": rng.standard_normal((4, 6))},
            {"h": np.full(4, np.inf)},
        ):
            assert np.all(solver.solve().y_ineq > 0.5)
            solver.update(**changes)
            assert_optimal(problem.replace(**changes), solver.solve())
            solver.update(P=problem.P, G=G, h=problem.h)


@pytest.mark.parametrize(
    ("settings", "is_selected"),
    [({}, True), ({"policy": "default"}, False), ({"policy": "adaptive"}, False), ({"kkt": "dense"}, False)],
    ids=str,
)
def test_auto_selects_it_for_a_small_problem_unless_a_policy_or_a_back_end_is_given(settings, is_selected):
    problem = random_eq_qp(0, 10)
    assert_optimal(problem, result := solve(problem, **settings))
    assert (result.method == "active_set") == is_selected


def test_a_large_problem_is_rejected_and_auto_uses_another_method():
    problem = Problem(sp.eye_array(50_000), np.linspace(-1, 1, 50_000), lb=0)
    with pytest.raises(ValueError, match=r"active_set.* variables, got 50,000"):
        solve(problem, method="active_set")
    assert_optimal(problem, result := solve(problem))
    assert result.method != "active_set"
