"""`find_conflict`. Feasibility is checked independently, with SciPy's LP solver."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp

import flexqp
from benchmarks.__main__ import main
from flexqp import Names, Problem, conflicts, find_conflict
from flexqp.families import FAMILIES, make_infeasible


def is_feasible(problem, eq, ineq, bounds):
    """Return True if the rows `eq` and `ineq` are feasible with the bounds of the variables in `bounds`."""
    constraints = []
    if len(eq):
        constraints.append((sp.csr_array(problem.A)[eq], problem.b[eq], problem.b[eq]))
    if len(ineq):
        constraints.append((sp.csr_array(problem.G)[ineq], problem.h_lower[ineq], problem.h[ineq]))
    is_bounded = np.isin(np.arange(problem.n), bounds)
    limits = np.where(is_bounded, problem.lb, -np.inf), np.where(is_bounded, problem.ub, np.inf)
    status = scipy.optimize.milp(np.zeros(problem.n), constraints=constraints, bounds=limits).status
    return {0: True, 2: False}[status]


def assert_irreducible(problem, conflict):
    eq, ineq, all_bounds = conflict.eq, conflict.ineq, np.arange(problem.n)
    assert conflict.status == "irreducible"
    assert not is_feasible(problem, eq, ineq, conflict.bounds)
    assert all(is_feasible(problem, np.delete(eq, k), ineq, all_bounds) for k in range(eq.size))
    assert all(is_feasible(problem, eq, np.delete(ineq, k), all_bounds) for k in range(ineq.size))


def generate_problem(seed):
    """Return an LP with small integer data, so that it is degenerate and usually has several conflicts."""
    rng = np.random.default_rng(seed)
    n, equality_count, inequality_count = rng.integers([2, 0, 1], [9, 4, 20])
    A, G = (rng.integers(-2, 3, (m, n)) * (rng.random((m, n)) < 0.6) for m in (equality_count, inequality_count))
    h = rng.integers(-2, 6, inequality_count)
    h_lower = np.where(rng.random(inequality_count) < 0.3, h - 3, -np.inf)
    lb, ub = rng.choice([-np.inf, -1, 0], n), rng.choice([np.inf, 0, 3], n)
    return Problem(None, rng.normal(size=n), G, h, A, rng.integers(-2, 3, equality_count), lb, ub, h_lower=h_lower)


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(seed):
    problem = generate_problem(seed)
    conflict = find_conflict(problem)
    n, equality_count, inequality_count = problem.sizes
    if is_feasible(problem, np.arange(equality_count), np.arange(inequality_count), np.arange(n)):
        assert (conflict.status, conflict.eq.size, conflict.ineq.size, conflict.bounds.size) == ("feasible", 0, 0, 0)
    else:
        assert_irreducible(problem, conflict)


@pytest.mark.parametrize("name", FAMILIES)
def test_families(name):
    problem = make_infeasible(FAMILIES[name](0), 0)
    assert_irreducible(problem, find_conflict(problem))


def test_explanation_names_the_rows_and_bounds():
    names = Names(variables=["a", "b", "c"], ineq=["slack", "demand"], eq=["link"])
    problem = Problem(np.eye(3), None, [[0, 0, 1], [0, -1, 0]], [5, -3], [[1, -1, 0]], [0], ub=[1, 9, 9], names=names)
    conflict = pickle.loads(pickle.dumps(find_conflict(problem)))
    assert (conflict.eq.tolist(), conflict.ineq.tolist(), conflict.bounds.tolist()) == ([0], [1], [0])
    assert conflict.explain().splitlines()[1::2] == ["  link; demand", "  a"]


def test_soft_rows_and_the_objective_take_no_part():
    problem = Problem(None, [0, 1], [[1, 0], [-1, 0], [-1, 0]], [1, -2, -9], penalty_ineq=[np.inf, np.inf, 1])
    assert find_conflict(problem).ineq.tolist() == [0, 1]
    assert find_conflict(problem.replace(penalty_ineq=[1, np.inf, np.inf])).status == "feasible"
    assert find_conflict(Problem(None, [1])).status == "feasible"


def test_a_zero_row_conflicts_by_itself():
    conflict = find_conflict(Problem(None, [0], [[1], [0], [-1]], [1, -1, 0], lb=0))
    assert (conflict.status, conflict.ineq.tolist(), conflict.bounds.size) == ("irreducible", [1], 0)


def test_the_set_is_infeasible_whenever_the_time_limit_expires(monkeypatch):
    problem, statuses = make_infeasible(FAMILIES["random_qp"](0), 0), set()
    for reading_count in range(1, 12):
        clock = itertools.chain(itertools.repeat(0.0, reading_count), itertools.repeat(1e4))
        monkeypatch.setattr(conflicts, "read_solve_clock", clock.__next__)
        conflict = find_conflict(problem, time_limit=1000)
        assert not is_feasible(problem, conflict.eq, conflict.ineq, conflict.bounds)
        assert ("may be reducible" in conflict.explain()) == (conflict.status != "irreducible")
        statuses.add(conflict.status)
    assert statuses == {"unknown", "unreduced", "irreducible"}


def test_invalid_arguments():
    with pytest.raises(TypeError, match="must be a flexqp.Problem"):
        find_conflict("model.mps")
    with pytest.raises(ValueError, match="time_limit"):
        find_conflict(generate_problem(0), time_limit=-1)
    with pytest.raises(TypeError, match="'rho' is not a setting"):
        find_conflict(generate_problem(0), rho=1)


def test_the_benchmark_checks_both_solvers(tmp_path, capsys):
    (tmp_path / "netlib_infeasible").mkdir()
    flexqp.write(make_infeasible(FAMILIES["random_eq_qp"](0, 6), 0), tmp_path / "netlib_infeasible" / "small.mps")
    main(["conflicts", "--data", str(tmp_path)])
    assert capsys.readouterr().out.count(" irreducible") == 2
