"""Small degenerate and badly scaled problems with exactly representable data, compared with HiGHS."""

import numpy as np
import pytest
from known_solutions import (
    assert_certificate,
    assert_optimal,
    assert_ray,
    compute_least_violation,
    compute_row_violations,
    stack_problem,
)
from scipy.optimize import linprog

from flexqp import Problem, solve

CASE_COUNT = 50  # For each generator.


def draw_integers(rng, shape, density=1.0):
    return rng.integers(-4, 5, shape) * (rng.random(shape) < density).astype(float)


def generate_random_rows(rng, n):
    row_count = rng.integers(1, 3 * n)
    lb, ub = (np.where(rng.random(n) < 0.4, sign * rng.integers(0, 4, n), sign * np.inf) for sign in (-1, 1))
    return {"G": draw_integers(rng, (row_count, n), 0.6), "h": draw_integers(rng, row_count) + 2, "lb": lb, "ub": ub}


def generate_degenerate_vertex(rng, n):
    G = draw_integers(rng, (4 * n, n), 0.7)
    return {"G": G, "h": G @ draw_integers(rng, n) + (rng.random(4 * n) < 0.2)}


def generate_dependent_equalities(rng, n):
    A = draw_integers(rng, (n + 1, n // 2)) @ draw_integers(rng, (n // 2, n), 0.7)
    b = A @ draw_integers(rng, n) + np.eye(n + 1)[0] * rng.choice([0, 0, 2.0**-8])
    return {"A": A, "b": b, "lb": rng.choice([-np.inf, -5]), "ub": rng.choice([np.inf, 5])}


def generate_wide_bound_rows(rng, n):
    normal, bound = np.r_[1, draw_integers(rng, n - 1)], 10.0 ** rng.integers(3, 8)
    h = np.r_[1, -1 + rng.choice([-1, 0, 1]) * 2.0 ** -rng.integers(0, 7), np.full(2 * n, bound)]
    return {"G": np.vstack([normal, -normal, np.eye(n), -np.eye(n)]), "h": h}


def generate_distant_polyhedron(rng, n):
    """The rows sum to zero, so the sum of the slacks decides feasibility."""
    G, distance = draw_integers(rng, (n, n), 0.7), 2.0 ** rng.integers(0, 20)
    G = np.vstack([G, -G.sum(axis=0)])
    slacks = np.eye(n + 1)[0] * rng.choice([-1, 0, 1]) * distance * 2.0 ** -rng.integers(0, 12)
    return {"G": G, "h": G @ draw_integers(rng, n) * distance + slacks}


def generate_fixed_charges(rng, n):
    """Flows that are limited by big_m times a fixed indicator, and must cover a demand."""
    flow_count, big_m = n // 2, 10.0 ** rng.integers(2, 9)
    flows, indicators = np.eye(flow_count, n), np.eye(flow_count, n, flow_count)
    is_open = (rng.random(flow_count) < 0.5) @ indicators
    G, h = (
        np.vstack([flows - big_m * indicators, -flows.sum(axis=0)]),
        np.r_[np.zeros(flow_count), -rng.integers(1, 40)],
    )
    return {"G": G, "h": h, "lb": is_open, "ub": np.where(flows.any(axis=0), 30, is_open)}


def generate_network(rng, n):
    """The flow conservation rows of a graph are dependent, and its vertices are degenerate."""
    node_count = n // 2 + 2
    A = (
        np.eye(node_count)[:, rng.integers(node_count, size=n)]
        - np.eye(node_count)[:, rng.integers(node_count, size=n)]
    )
    return {"A": A, "b": A @ rng.integers(0, 4, n), "lb": 0, "ub": rng.choice([2, 3, np.inf], n)}


def generate_scaled_ranges(rng, n):
    G, row_scale = draw_integers(rng, (2 * n, n), 0.5), 2.0 ** rng.integers(-8, 9, 2 * n)
    h = G @ draw_integers(rng, n) + rng.choice([-1, 0, 1, 2], 2 * n, p=[0.05, 0.35, 0.3, 0.3])
    h_lower = h - rng.choice([0, 2, 4, np.inf], 2 * n, p=[0.05, 0.15, 0.3, 0.5])
    return {"G": row_scale[:, None] * G, "h": row_scale * h, "h_lower": row_scale * h_lower}


def minimize_linear_cost(cost, C, lower, upper):
    has_upper, has_lower = np.isfinite(upper), np.isfinite(lower)
    rows, rhs = np.vstack([C[has_upper], -C[has_lower]]), np.r_[upper[has_upper], -lower[has_lower]]
    solution = linprog(cost, rows, rhs, bounds=(None, None))
    assert solution.success, solution.message
    return solution.fun


def has_descent_ray(problem):
    """Return True if a direction in the null space of P and in the recession cone has a negative slope."""
    (P, C, lower, upper), n = stack_problem(problem), problem.n
    cone_lower, cone_upper = (np.where(np.isfinite(bound), 0, bound) for bound in (lower, upper))
    rows, box = np.vstack([C.toarray(), P.toarray(), np.eye(n)]), np.repeat([0, 1], n)
    return minimize_linear_cost(problem.q, rows, np.r_[cone_lower, -box], np.r_[cone_upper, box]) < -1e-7


def assert_matches_highs(problem, result):
    if (least_violation := compute_least_violation(problem)) > 1e-7:
        assert result.status == "infeasible"
        assert_certificate(problem, result)
        assert compute_row_violations(problem, result.x).sum() == pytest.approx(least_violation, rel=1e-5)
    elif has_descent_ray(problem):
        assert result.status == "unbounded"
        assert_ray(problem, result)
    else:
        assert_optimal(problem, result)
        P, C, lower, upper = stack_problem(problem)
        if not P.count_nonzero():
            expected = minimize_linear_cost(problem.q, C.toarray(), lower, upper)
            assert result.objective == pytest.approx(expected, rel=1e-7, abs=1e-7)


@pytest.mark.parametrize("method", ["auto", "active_set"])
@pytest.mark.parametrize(
    "generate_constraints",
    [
        generate_random_rows,
        generate_degenerate_vertex,
        generate_dependent_equalities,
        generate_wide_bound_rows,
        generate_distant_polyhedron,
        generate_fixed_charges,
        generate_network,
        generate_scaled_ranges,
    ],
)
def test_status_objective_and_violation(generate_constraints, method):
    statuses = set()
    for seed in range(CASE_COUNT):
        rng = np.random.default_rng(seed)
        n = rng.integers(2, 12)
        root = draw_integers(rng, (rng.choice([0, 0, n // 2, n + 2]), n))
        problem = Problem(root.T @ root, draw_integers(rng, n), **generate_constraints(rng, n))
        result = solve(problem, method=method)
        statuses.add(result.status)
        try:
            assert_matches_highs(problem, result)
        except AssertionError as error:
            error.add_note(f"seed={seed}")
            raise
    assert len(statuses) >= 2
