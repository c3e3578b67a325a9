"""An updated solver agrees with a fresh one."""

import numpy as np
import pytest
import scipy.sparse as sp
from known_solutions import assert_optimal, describe_error, generate_case
from numpy.testing import assert_allclose

from flexqp import Problem, Solver, solve
from flexqp.families import masses, random_eq_qp

SETTINGS = [{}, {"method": "interior"}, {"method": "active_set"}, {"policy": "default"}, {"kkt": "sparse"}]


def generate_change(rng, problem):
    n, p, m = problem.sizes

    def generate_sparse(row_count):
        return sp.random_array((row_count, n), density=rng.uniform(0.2, 1), rng=rng, data_sampler=rng.standard_normal)

    def insert_infinities(values, sign):
        return np.where(rng.random(values.size) < 0.3, sign * np.inf, values)

    root, G_with_zeros, h = generate_sparse(n), sp.csc_array(problem.G), rng.standard_normal(m) + 1
    G_with_zeros.data[rng.random(G_with_zeros.nnz) < 0.3] = 0.0
    return [
        {"q": rng.standard_normal(n) * 10 ** rng.uniform(-3, 3)},
        {"q": problem.q + 0.01 * rng.standard_normal(n)},
        {"b": rng.standard_normal(p)},
        {"h": insert_infinities(h, 1), "h_lower": insert_infinities(h - rng.choice([0, 3, 3, 3], m), -1)},
        {"h": h + 5, "h_lower": -np.inf},
        {"lb": insert_infinities(-rng.random(n), -1), "ub": insert_infinities(rng.random(n), 1)},
        {"P": root.T @ root + 0.1 * sp.eye_array(n)},
        {"P": problem.P * rng.uniform(0.5, 2)},
        {"G": generate_sparse(m)},
        {"G": G_with_zeros},
        {"A": generate_sparse(p).toarray()},
        {"penalty_ineq": insert_infinities(rng.uniform(0.1, 10, m), 1)},
        {"penalty_ineq": np.inf, "priority_ineq": rng.uniform(0.5, 2, m), "priority_eq": rng.choice([1, np.inf])},
    ][rng.integers(13)]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_updates(seed, settings):
    rng, solver = np.random.default_rng(seed), Solver(random_eq_qp(seed, 12), **settings)
    fields, statuses = solver.problem.fields(), set()
    for _ in range(40):
        changes = generate_change(rng, solver.problem)
        solver.update(**changes)
        fields |= changes
        if rng.random() < 0.8:
            warm, fresh = solver.solve(), solve(Problem(**fields))
            assert warm.status == fresh.status
            assert_allclose(warm.x, fresh.x, atol=1e-5 * max(1, abs(fresh.x).max()))
            statuses.add(warm.status)
    assert statuses <= {"optimal", "infeasible"}


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_one_solver_solves_unrelated_problems(settings):
    solver = Solver(generate_case(0).build_problem(), **settings)
    for seed in range(170_000, 170_100):
        case = generate_case(seed)
        solver.load(case.build_problem())
        assert [describe_error(case, solver.solve()) for _ in range(2)] == ["", ""], seed


def test_the_number_of_rows_can_change():
    solver = Solver(Problem(np.eye(2), [-2, -2], [[1, 0]], [1]))
    solver.solve()
    solver.update(G=np.eye(2), h=[0, 1], A=[[1, -1]], b=[0])
    assert_allclose(solver.solve().x, [0, 0], atol=1e-7)


@pytest.mark.parametrize("settings", [{}, {"policy": "default"}, {"method": "active_set"}], ids=str)
def test_a_small_change_keeps_the_factor(settings):
    solver = Solver(problem := masses(0), **settings)
    solver.solve()
    solver.update(b=1.0001 * problem.b)
    assert_optimal(solver.problem, result := solver.solve())
    assert result.factorizations == 0


def test_results_and_the_solver_share_no_memory():
    solver = Solver(problem := masses(0))
    first = solver.solve()
    solver.update(b=problem.b / 2)
    second = solver.solve()
    assert_optimal(problem, first)
    second.x[:] = second.y_eq[:] = np.nan
    solver.update(P=2 * problem.P)
    assert_optimal(solver.problem, solver.solve())


def test_warm_start():
    problem = masses(1)
    cold, solver = solve(problem), Solver(problem)
    solver.warm_start(cold)
    assert_optimal(problem, warm := solver.solve())
    assert warm.iterations < cold.iterations / 2
    solver.warm_start()
    assert solver.solve().iterations == cold.iterations
    for magnitude in (1e6, 1e150):
        solver.warm_start(x=magnitude, y_eq=-magnitude)
        assert_optimal(problem, solver.solve())
    with pytest.raises(ValueError, match=r"y_eq\[0\] is NaN"):
        solver.warm_start(y_eq=np.nan)
    with pytest.raises(ValueError, match="x has shape"):
        solver.warm_start([1, 2])
