"""Objects that release 0.1 pickled load completely, and still solve.

Unless its name says otherwise, each belongs to: minimise |x - (1, 2)|² / 2 - 2.5 subject to x₀ + x₁ <= 2,
x₀ - x₁ = -1 and x >= 0. The infeasible variant has x₀ + x₁ <= 0, and an infinite priority on the equality.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from file_problems import NAMES, assert_same_problem, create_full_problem
from numpy.testing import assert_allclose, assert_array_equal

import flexqp
from flexqp import Names, Policy, Problem, Status

STORED_DIRECTORY = Path(__file__).parent / "stored"
DENSE = Problem(np.eye(2), [-1, -2], [[1, 1]], [2], [[1, -1]], [-1], lb=0)
NAMED = DENSE.replace(names=Names(["a", "b"], ["cap"], ["balance"]))
INFEASIBLE = NAMED.replace(h=[0], priority_eq=np.inf)


def load_pickle(name):
    return pickle.loads((STORED_DIRECTORY / "pickles_0.1" / f"{name}.pickle").read_bytes())


def assert_optimal_result(result, objective=-2.25):
    assert result.status is Status.optimal and result.certificate is None and result.error is None
    assert_allclose(np.r_[result.x, result.objective, result.violation], [0.5, 1.5, objective, 0], atol=1e-6)
    assert_allclose(np.r_[result.y_ineq, result.y_eq, result.y_bound], [0.5, 0, 0, 0], atol=1e-6)


def assert_infeasible_result(result):
    assert result.status is Status.infeasible and "cap by 1" in result.explain()
    assert_allclose(np.r_[result.x, result.violation_eq, result.violation_ineq], [0, 1, 0, 1], atol=1e-6)
    y_eq, y_ineq, y_bound = result.certificate
    assert_allclose(y_eq @ INFEASIBLE.A + y_ineq @ INFEASIBLE.G + y_bound, 0, atol=1e-6)
    assert y_eq @ INFEASIBLE.b < 0 and y_ineq[0] > 0 and y_bound.max() <= 0


def assert_same_policy(policy, directory):
    policy.save(directory / "actual.safetensors")
    actual, expected = (
        Policy.load(directory / "actual.safetensors"),
        Policy.load(STORED_DIRECTORY / "version1.safetensors"),
    )
    assert actual.recipe == expected.recipe and actual.tensors.keys() == expected.tensors.keys()
    for name, tensor in expected.tensors.items():
        assert_array_equal(actual.tensors[name], tensor)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dense", DENSE),
        ("named", NAMED),
        ("sparse", DENSE.replace(**{name: sp.csc_matrix(getattr(DENSE, name)) for name in "PGA"})),
        ("maximize", DENSE.replace(P=-np.eye(2), q=[1, 2], maximize=True)),
    ],
)
def test_problems(name, expected):
    problem = load_pickle(f"problem_{name}")
    assert_same_problem(problem, expected)
    assert_optimal_result(flexqp.solve(problem), 2.25 if problem.maximize else -2.25)


def test_a_problem_with_every_field():
    assert_same_problem(load_pickle("problem_full"), create_full_problem())


def test_names():
    assert load_pickle("names") == NAMES


def test_policy(tmp_path):
    policy = load_pickle("policy")
    assert_same_policy(policy, tmp_path)
    assert_optimal_result(flexqp.solve(DENSE, policy=policy, method="flexqp"))


@pytest.mark.parametrize("name", ["fresh", "solved", "custom_policy"])
def test_solvers(name):
    solver = load_pickle(f"solver_{name}")
    assert_same_problem(solver.problem, NAMED)
    assert_optimal_result(solver.solve())
    solver.update(h=[0], priority_eq=np.inf)
    assert_infeasible_result(solver.solve())


def test_a_solver_after_an_infeasible_solve():
    solver = load_pickle("solver_infeasible")
    assert_same_problem(solver.problem, INFEASIBLE)
    assert_infeasible_result(solver.solve())
    solver.update(h=[2])
    assert_optimal_result(solver.solve())


def test_solver_settings(tmp_path):
    settings = load_pickle("solver_fresh").settings
    assert (settings.eps_abs, settings.max_iterations, settings.time_limit) == (1e-9, 5000, 60)
    assert (settings.kkt, settings.method) == ("sparse", "interior")
    assert_same_policy(load_pickle("solver_custom_policy").settings.policy, tmp_path)


def test_an_optimal_result():
    result = load_pickle("result_optimal")
    assert_optimal_result(result)
    assert (result.iterations, result.factorizations, result.method, result.names) == (12, 2, "flexqp", NAMED.names)
    solver = flexqp.Solver(NAMED)
    solver.warm_start(result)
    assert_optimal_result(solver.solve())


def test_results_of_other_statuses():
    assert_infeasible_result(load_pickle("result_infeasible"))
    unbounded = load_pickle("result_unbounded")
    assert unbounded.status is Status.unbounded and unbounded.ray.tolist() == [1, 0] and "x[0]: +1" in str(unbounded)
    invalid = load_pickle("result_invalid_input")
    assert invalid.status is Status.numerical_error and "q[0] is NaN" in invalid.explain()


def test_batch_result():
    batch = load_pickle("batch_result")
    assert list(batch.status) == ["optimal", "infeasible", "numerical_error"]
    assert_optimal_result(batch[0])
    assert_infeasible_result(batch[1])
    assert_allclose(batch.x, [[0.5, 1.5], [0, 1], [0, 0]], atol=1e-6)
    assert_allclose(batch.certificate.y_ineq[:, 0], [0, 0.5, 0], atol=1e-6)
    assert list(batch.errors) == [2] and batch.stragglers.tolist() == [1, 2] and batch[0].names == NAMED.names
    assert_array_equal(pickle.loads(pickle.dumps(batch)).x, batch.x)
