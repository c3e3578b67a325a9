"""The meaning of a result: soft rows, priorities, hard bounds, certificates and rays."""

import numpy as np
import pytest
import scipy.sparse as sp
from known_solutions import assert_certificate, assert_optimal, assert_ray, compute_least_violation
from numpy.testing import assert_allclose

from flexqp import Names, Problem, solve, solve_qp
from flexqp.families import FAMILIES, make_infeasible, random_eq_qp

METHODS = pytest.mark.parametrize("method", ["auto", "flexqp", "interior", "active_set"])
ONE = np.eye(1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "interior"},
        {"method": "active_set"},
        {"policy": "default"},
        {"policy": "adaptive"},
        {"kkt": "sparse"},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, settings):
    for seed in range(3):
        problem = FAMILIES[family](seed)
        assert_optimal(problem, solve(problem, **settings))


def test_the_learned_policy_finishes_the_families_in_few_factorisations():
    settings = {"eps_abs": 1e-6, "eps_rel": 1e-6, "policy": "default"}
    results = [solve(family(seed), **settings) for family in FAMILIES.values() for seed in range(5)]
    assert np.mean([result.method == "flexqp" for result in results]) >= 0.95
    assert np.median([result.factorizations for result in results]) <= 5


def test_the_fixed_policy_factors_once():
    problem = random_eq_qp(0)
    result = solve(problem, policy="fixed", method="flexqp")
    assert_optimal(problem, result)
    assert result.factorizations == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_infeasible_families_have_the_least_violation(family):
    for seed in range(3):
        problem = make_infeasible(FAMILIES[family](seed), seed)
        result = solve(problem)
        assert result.status == "infeasible"
        assert result.violation == pytest.approx(compute_least_violation(problem), rel=1e-6)
        assert np.all((problem.lb <= result.x) & (result.x <= problem.ub))
        assert_certificate(problem, result)


@METHODS
@pytest.mark.parametrize(("penalty", "x"), [(0.5, 0.5), (1.9, 1.9), (2.1, 2.0), (1e9, 2.0)])
def test_a_soft_row_costs_exactly_its_penalty(penalty, x, method):
    for rows in ({"G": -ONE, "h": -2, "penalty_ineq": penalty}, {"A": ONE, "b": 2, "penalty_eq": penalty}):
        result = solve_qp(ONE, [0], method=method, **rows)
        assert result.status == "optimal"
        assert_allclose([result.x[0], result.objective, result.violation], [x, x * x / 2, 2 - x], atol=1e-6)


def test_soft_rows_match_explicit_slacks():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        problem = make_infeasible(random_eq_qp(seed, 12), seed)
        n, p, m = problem.sizes
        penalty = 10 ** rng.uniform(-2, 3, m)
        explicit = Problem(
            sp.block_diag([problem.P, sp.coo_array((m, m))]),
            np.r_[problem.q, penalty],
            np.c_[problem.G, -np.eye(m)],
            problem.h,
            np.c_[problem.A, np.zeros((p, m))],
            problem.b,
            lb=np.r_[problem.lb, np.zeros(m)],
        )
        assert_optimal(explicit, reference := solve(explicit))
        soft = solve(problem.replace(penalty_ineq=penalty))
        assert soft.status == "optimal" and soft.certificate is None
        assert_allclose(soft.x, reference.x[:n], atol=1e-5)


@METHODS
@pytest.mark.parametrize(
    ("priority", "x"), [([1, 2], 3), ([2, 1], 1), ([1, 1], 2), ([1.001, 1], 1), ([1e6, np.inf], 3), ([np.inf] * 2, 2)]
)
def test_priorities_choose_which_row_is_violated(priority, x, method):
    """x <= 1 against x >= 3. Under equal priorities, x is the minimiser of the objective, 2."""
    result = solve_qp(ONE, [-2], [[1], [-1]], [1, -3], priority_ineq=priority, method=method)
    assert result.status == "infeasible"
    assert_allclose([*result.x, *result.violation_ineq, result.violation], [x, x - 1, 3 - x, 2], atol=1e-6)
    assert_allclose(result.certificate.y_ineq, [1, 1], atol=1e-6)


def test_violation_is_measured_in_the_users_units():
    assert solve_qp(ONE, [0], [[1], [-10]], [1, -30]).x == pytest.approx(3)


@METHODS
def test_bounds_take_precedence_over_rows_of_infinite_priority(method):
    result = solve_qp(np.eye(2), [0, 0], A=[[1, 1]], b=[5], ub=[1, 0.1], priority_eq=np.inf, method=method)
    assert result.status == "infeasible" and np.all(result.x <= [1, 0.1])
    assert_allclose([*result.x, result.violation], [1, 0.1, 3.9], atol=1e-6)


def test_soft_rows_are_excluded_from_the_certificate():
    result = solve_qp(ONE, [0], [[1], [-1], [-1]], [1, -3, -9], penalty_ineq=[np.inf, np.inf, 2.5])
    assert result.status == "infeasible" and result.certificate.y_ineq[2] == 0
    assert result.x == pytest.approx(2.5, abs=1e-6)


def test_an_infeasible_problem_whose_objective_is_unbounded_is_infeasible():
    problem = Problem(None, [0, -1], [[1, 0], [-1, 0]], [1, -3])
    result = solve(problem)
    assert result.status == "infeasible" and result.violation == pytest.approx(2) and np.isfinite(result.x).all()
    assert_certificate(problem, result)


@METHODS
def test_unbounded(method):
    problem = Problem(np.diag([1.0, 0.0]), [0, -1], [[1, -1]], [-1])
    result = solve(problem, method=method)
    assert result.status == "unbounded" and "x[1]: +1" in result.explain()
    assert_ray(problem, result)


@pytest.mark.parametrize(("penalty", "status"), [(0.9, "unbounded"), (1.1, "optimal")])
def test_a_penalty_below_the_slope_is_unbounded(penalty, status):
    assert solve_qp(None, [-1], ONE, 1, penalty_ineq=penalty).status == status


@METHODS
def test_two_sided_rows_have_signed_multipliers(method):
    result = solve_qp(np.eye(2), [5, -5], np.eye(2), 1, h_lower=-1, method=method)
    assert_allclose([*result.x, *result.y_ineq], [-1, 1, -4, 4], atol=1e-6)


def test_a_conflict_below_the_tolerance_has_valid_multipliers_or_a_valid_certificate():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        G, x = rng.standard_normal((8, 5)), rng.standard_normal(5)
        G[-1] = -rng.random(3) @ G[:3]
        h = G @ x + np.r_[np.zeros(3), rng.random(4), -(10 ** rng.uniform(-13, -9))]
        problem = Problem(np.eye(5), 100 * rng.standard_normal(5), G, h)
        result = solve(problem)
        assert result.violation < 1e-6
        if result.status == "optimal":
            assert_optimal(problem, result)
        else:
            assert result.status == "infeasible", seed
            assert_certificate(problem, result)


@pytest.mark.parametrize("noise", [1e-200, 1e-16, 1e-12, 1e-8])
@pytest.mark.parametrize("noisy_fields", ["h b", "q", "q h b"])
def test_noise_about_zero_does_not_determine_the_scaling(noisy_fields, noise):
    for seed in range(10):
        problem, rng = random_eq_qp(seed, 20), np.random.default_rng(seed)
        noises = {name: noise * rng.standard_normal(getattr(problem, name).size) for name in noisy_fields.split()}
        assert_optimal(problem := problem.replace(**noises), solve(problem))


def test_maximize_and_offset():
    result = solve_qp(-2 * ONE, [4], ub=1, offset=10, maximize=True)
    assert_allclose([*result.x, result.objective], [1, 13], atol=1e-7)


def test_an_offset_that_cancels_the_objective_leaves_it_accurate():
    rng = np.random.default_rng(0)
    root, x = 100 * rng.standard_normal((8, 5)), rng.standard_normal(5)
    P, G = root.T @ root, rng.standard_normal((4, 5))
    result = solve_qp(P, -P @ x, G, G @ x + [0, 1, 0, 2], offset=x @ P @ x / 2, eps_abs=1e-6, eps_rel=1e-6)
    assert abs(result.objective) < 1e-5


def test_explain_names_only_the_rows_in_conflict():
    names = Names(["speed", "spare"], ["limit", "demand", "idle"])
    text = solve_qp(np.eye(2), [0, 0], [[1, 0], [-1, 0], [0, 1]], [1, -3, 5], names=names).explain()
    assert "limit" in text and "demand by 2" in text and "idle" not in text
    assert "upper bound of x[0]" in solve_qp(ONE, [0], -ONE, -3, ub=1).explain()
