"""Problems on which a relative tolerance or a nearly valid certificate suggests the wrong status."""

import numpy as np
import pytest
from known_solutions import (
    assert_certificate,
    assert_optimal,
    assert_ray,
    compute_least_violation,
    compute_row_violations,
)
from numpy.polynomial import chebyshev
from numpy.testing import assert_allclose
from scipy.optimize import linprog

from flexqp import Problem, solve

pytestmark = pytest.mark.parametrize("settings", [{}, {"method": "active_set"}, {"policy": "default"}], ids=str)


def assert_infeasible(problem, expected_violation, settings, tolerance=1e-5):
    result = solve(problem, **settings)
    assert result.status == "infeasible"
    assert_certificate(problem, result)
    assert np.all((problem.lb <= result.x) & (result.x <= problem.ub))
    assert compute_row_violations(problem, result.x).sum() == pytest.approx(expected_violation, rel=tolerance)
    assert result.violation == pytest.approx(expected_violation, rel=tolerance)


@pytest.mark.parametrize("big_m", [1e5, 1e9, 1e11])
@pytest.mark.parametrize("gap", [0.125, 4.0])
def test_big_m_rows_with_fixed_indicators(big_m, gap, settings):
    """With both indicators at 1, the rows are x0 + x1 <= 3 and x0 + x1 >= 3 + gap."""
    G, h = [[1, 1, big_m, 0], [-1, -1, 0, big_m]], [big_m + 3, big_m - 3 - gap]
    problem = Problem(np.diag([1.0, 2, 0, 0]), [-4, 1, 0, 0], G, h, lb=[-50, -50, 1, 1], ub=[50, 50, 1, 1])
    assert_infeasible(problem, gap, settings, tolerance=1e-3)
    result = solve(problem.replace(lb=[-50, -50, 0, 1], ub=[50, 50, 0, 1]), **settings)
    assert result.status == "optimal"
    multiplier = max(gap - 0.5, 0) / 1.5  # Of the second row. The unconstrained minimiser has x0 + x1 = 3.5.
    assert_allclose(result.x[:2], [4 + multiplier, (multiplier - 1) / 2], atol=1e-4)


@pytest.mark.parametrize("offset", [3e2, 2e4, 1e6])
@pytest.mark.parametrize("gap", [2.0**-7, 1.0])
def test_a_conflict_takes_precedence_over_a_descent_ray(offset, gap, settings):
    G = [[2, -1, 0, 3], [-2, 1, 0, -3], [1, 4, -2, 0]]
    assert_infeasible(Problem(None, [1, -2, -3, 1], G, [offset, -offset - gap, 500]), gap, settings)


@pytest.mark.parametrize("bound", [1e4, 1e6, 1e9])
@pytest.mark.parametrize("normal", [[-1.0, 3], [2.0, -1, 1], [1.0, 1, -3, 2]], ids=str)
def test_a_conflict_inside_wide_bounds_that_are_given_as_rows(normal, bound, settings):
    normal, identity = np.array(normal), np.eye(len(normal))
    G, h = np.vstack([normal, -normal, identity, -identity]), np.r_[2, -2.02, np.full(2 * normal.size, bound)]
    assert_infeasible(Problem(None, np.ones(normal.size), G, h), 0.02, settings, tolerance=1e-3)


@pytest.mark.parametrize("start_time", [1e6, 1.8e9, 1.8e12])
@pytest.mark.parametrize("lateness", [3.0, -3.0])
def test_a_schedule_in_timestamps(start_time, lateness, settings):
    durations = np.array([300.0, 900, 60])
    G = np.vstack([-np.eye(4)[0], np.eye(3, 4) - np.eye(3, 4, 1), np.eye(4)[3]])
    h = np.r_[-start_time, -durations, start_time + durations.sum() - lateness]
    problem = Problem(None, np.eye(4)[3], G, h)
    if lateness > 0:
        assert_infeasible(problem, lateness, settings, tolerance=1e-3)
    else:
        assert_optimal(problem, result := solve(problem, **settings))
        assert compute_row_violations(problem, result.x).max() <= 1e-7 + 1e-14 * start_time


@pytest.mark.parametrize("residue", [1.2e-16, -6e-17, 1e-20])
@pytest.mark.parametrize("P", [None, np.eye(2)], ids=["LP", "QP"])
def test_a_row_of_rounding_residue_does_not_hide_a_conflict(P, residue, settings):
    G = [[2, -1], [-2, 1], [0, residue], [1, 0]]
    assert_infeasible(Problem(P, [0, 3], G, [1, -3, 2, 7]), 2, settings)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 45, 30])
@pytest.mark.parametrize("q", [[-1, 0], [0, 1], [1, -2]], ids=str)
def test_opposite_normals_from_trigonometric_functions_conflict(q, degrees, settings):
    """The rounded half-planes intersect, but only at a distance of about 1e16."""
    angles = np.radians([degrees, degrees + 180])
    assert_infeasible(Problem(None, q, np.c_[np.cos(angles), np.sin(angles)], [2, -2.5]), 0.5, settings)


@pytest.mark.parametrize(("ratio", "n"), [(1.5, 60), (2, 36), (3, 22), (10, 12)])
@pytest.mark.parametrize("is_quadratic", [False, True])
def test_geometric_growth_is_feasible(ratio, n, is_quadratic, settings):
    G = np.vstack([-np.eye(n)[0], ratio * np.eye(n - 1, n) - np.eye(n - 1, n, 1)])
    result = solve(Problem(np.eye(n) if is_quadratic else None, np.ones(n), G, -np.eye(n)[0]), **settings)
    assert result.status == "optimal"
    assert_allclose(result.x, float(ratio) ** np.arange(n), rtol=1e-5)


@pytest.mark.parametrize(("growth_factor", "stage_count"), [(1.5, 50), (2.0, 34), (3.0, 20)])
def test_mpc_of_a_diverging_system_is_feasible(growth_factor, stage_count, settings):
    """s+ = growth_factor s + u with |u| <= 1 diverges from s = 5, so each optimal input is -1."""
    identity, states = np.eye(stage_count), [5.0]
    A = np.c_[identity - growth_factor * np.eye(stage_count, k=-1), -identity]
    ub, b = np.repeat([np.inf, 1.0], stage_count), growth_factor * states[0] * identity[0]
    result = solve(Problem(np.eye(2 * stage_count), None, A=A, b=b, lb=-ub, ub=ub), **settings)
    for _ in range(stage_count):
        states.append(growth_factor * states[-1] - 1)
    assert result.status == "optimal"
    assert_allclose(result.x[:stage_count], states[1:], rtol=1e-5)


@pytest.mark.parametrize("exponent", [12, 20, 25])
@pytest.mark.parametrize("expected", [[100.0, -100], [-3.0, 4096]], ids=str)
def test_nearly_parallel_equalities_are_feasible(exponent, expected, settings):
    A = np.array([[2, 1], [2, 1 + 2.0**-exponent]])  # Both A and b are exactly representable.
    result = solve(Problem(np.eye(2), [1, 0], A=A, b=A @ expected), **settings)
    assert result.status == "optimal"
    assert_allclose(result.x, expected, atol=1e-3 * abs(np.array(expected)).max())


@pytest.mark.parametrize("exponent", [14, 20, 24])
def test_an_lp_whose_optimal_vertex_is_far_from_the_origin(exponent, settings):
    """Along x1 = x2, the objective decreases by 64 per unit decrease of x0, until x0 = 0 at x1 = 3 / difference."""
    difference = 2.0**-exponent
    A, q = [[0, 1, -1], [1, 2, -2 + difference]], [1, 1, -1 - 63 * difference]
    result = solve(Problem(None, q, A=A, b=[0, 3], lb=0), **settings)
    assert result.status == "optimal"
    assert_allclose(result.x, [0, 3 / difference, 3 / difference], rtol=1e-5, atol=1e-5)
    assert result.objective == pytest.approx(-189, rel=1e-5)


@pytest.mark.parametrize(("degree", "start", "stop"), [(6, 0, 10), (8, 1, 2), (9, 1, 3), (11, 0, 1)])
def test_a_minimax_fit_in_the_monomial_basis(degree, start, stop, settings):
    t, unit_t = np.linspace(start, stop, 70), np.linspace(-1, 1, 70)
    values = np.cos(2 * unit_t) + 0.1 * np.random.default_rng(degree).standard_normal(t.size)
    q, h = np.r_[np.zeros(degree + 1), 1], np.r_[values, -values]
    chebyshev_rows, monomial_rows = (
        np.c_[np.vstack([basis, -basis]), -np.ones(h.size)]
        for basis in (chebyshev.chebvander(unit_t, degree), np.vander(t, degree + 1))
    )
    expected = linprog(q, chebyshev_rows, h, bounds=(None, None)).fun
    result = solve(Problem(None, q, monomial_rows, h), **settings)
    assert result.status == "optimal"
    assert (monomial_rows[:, :-1] @ result.x[:-1] - h).max() == pytest.approx(expected, rel=1e-4)


def test_priorities_that_span_seven_orders_of_magnitude(settings):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        n = rng.integers(2, 12)
        G, h = rng.integers(-4, 5, (4 * n, n)) * (rng.random((4 * n, n)) < 0.7), rng.integers(-4, 5, 4 * n)
        G[-1], h[-1], priority = -G[0], -h[0] - 2, 10.0 ** rng.integers(0, 8, 4 * n)
        problem = Problem(np.eye(n), rng.integers(-2, 3, n), G, h, priority_ineq=priority)
        result = solve(problem, **settings)
        assert result.status == "infeasible", seed
        violation = priority @ compute_row_violations(problem, result.x)
        assert violation == pytest.approx(compute_least_violation(problem, priority), rel=1e-5), seed


def test_a_ray_of_small_cost_in_an_lp_with_widely_scaled_coefficients(settings):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        A = rng.integers(-3, 4, (3, 6)) * 10.0 ** rng.integers(-5, 1, (3, 6)) * (rng.random((3, 6)) < 0.5)
        q = np.r_[-(10.0 ** rng.integers(5, 10, 6)), -1]
        ub = np.r_[np.full(6, 1e3), np.inf]  # Only the last variable, which is in no row, is unbounded.
        problem = Problem(None, q, A=np.c_[A, np.zeros(3)], b=A @ rng.integers(10, 90, 6), lb=0, ub=ub)
        result = solve(problem, **settings)
        assert result.status == "unbounded", seed
        assert_ray(problem, result)


@pytest.mark.parametrize("slope", [2.0**-3, 2.0**-7, 2.0**-12])
@pytest.mark.parametrize("offset", [1e2, 5e4])
def test_a_ray_of_small_slope_far_from_the_origin(slope, offset, settings):
    """The ray [1, 3, 2] is in the null spaces of P and of the first row."""
    root, G = np.array([[12, -2, -3], [-5, 3, -2]]), [[1, 1, -2], [-9, 2, 1]]
    problem = Problem(root.T @ root, [-7 - slope, 1, 2], G, [offset, -4 * offset])
    result = solve(problem, **settings)
    assert result.status == "unbounded"
    assert_ray(problem, result)


@pytest.mark.parametrize("max_eigenvalue", [1e3, 1e6, 1e9])
@pytest.mark.parametrize("angle", [0.0, 0.01, 0.6])
def test_negative_curvature_that_changes_the_solution_is_rejected(max_eigenvalue, angle, settings):
    """The origin is stationary with objective 0, but the minimum in the box is at most -50."""
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    P = rotation * [max_eigenvalue, -1] @ rotation.T
    with pytest.raises(ValueError, match="not convex"):
        solve(Problem((P + P.T) / 2, [0, 0], lb=-10, ub=10), **settings)


@pytest.mark.parametrize(("asset_count", "sample_count"), [(10, 5), (40, 12), (80, 30)])
def test_a_singular_covariance_rounded_to_8_decimals_is_accepted(asset_count, sample_count, settings):
    for seed in range(5):
        returns = 0.02 * np.random.default_rng(seed).standard_normal((sample_count, asset_count))
        P = np.cov(returns, rowvar=False).round(8)
        assert np.linalg.eigvalsh(P)[0] < -1e-10
        problem = Problem(P, -0.01 * returns.mean(axis=0), A=np.ones(asset_count), b=1, lb=0)
        assert_optimal(problem, solve(problem, **settings))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_redundant_equalities_are_consistent_to_the_precision_of_their_data(dtype, settings):
    A = np.vstack([np.eye(3, 4), [1, 1, 1, 0]]).astype(dtype)
    for values in np.random.default_rng(0).uniform(0.1, 10, (20, 3)):
        b = np.r_[values, values.sum()]
        result = solve(Problem(np.eye(4), np.ones(4), A=A, b=b.astype(dtype)), **settings)
        assert result.status == "optimal"
        assert_allclose(result.x, np.r_[values, -1], atol=1e-4)
        conflicting_b = (b + [0, 0, 0, 0.01]).astype(dtype)
        assert solve(Problem(np.eye(4), np.ones(4), A=A, b=conflicting_b), **settings).status == "infeasible"
