import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp

from flexqp import Problem
from flexqp.families import FAMILIES, LARGE, make_infeasible, masses, masses_dynamics

SIZES = {
    "random_qp": ((50, 0, 40), (400, 0, 600)),
    "random_eq_qp": ((50, 20, 25), (500, 200, 250)),
    "portfolio": ((275, 26, 0), (5100, 101, 0)),
    "svm": ((210, 0, 200), (4100, 0, 4000)),
    "lasso": ((440, 400, 40), (4200, 4000, 200)),
    "huber": ((310, 100, 0), (6060, 2000, 0)),
    "linear_ocp": ((128, 88, 0), (1840, 1240, 0)),
    "double_integrator": ((62, 42, 0), (1502, 1002, 0)),
    "masses": ((162, 132, 0), (2540, 2040, 0)),
}


def is_feasible(problem):
    bounds = np.c_[problem.lb, problem.ub]
    result = scipy.optimize.linprog(np.zeros(problem.n), problem.G, problem.h, problem.A, problem.b, bounds)
    return {0: True, 2: False}[result.status]


@pytest.mark.parametrize("name", FAMILIES)
def test_sizes(name):
    assert (FAMILIES[name](0).sizes, FAMILIES[name](0, **LARGE[name]).sizes) == SIZES[name]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_seed_determines_the_problem(name):
    def generate_data(seed):
        fields = FAMILIES[name](seed).fields()
        return sp.hstack([sp.coo_matrix(fields[key]).reshape(1, -1) for key in "PqGAb" if fields[key] is not None])

    assert (generate_data(1) != generate_data(1)).nnz == 0
    assert (generate_data(1) != generate_data(2)).nnz > 0


@pytest.mark.parametrize("name", FAMILIES)
def test_convex_and_feasible_until_contradicted(name):
    problem = FAMILIES[name](3)
    assert np.linalg.eigvalsh(sp.csr_matrix(problem.P).toarray()).min() >= 0
    assert is_feasible(problem)
    infeasible = make_infeasible(problem, 3, conflicts=1)
    assert infeasible.sizes[2] == problem.sizes[2] + 1
    assert not is_feasible(infeasible)


def test_masses_plan_follows_the_dynamics():
    problem, (Ad, Bd) = masses(0, k=2, T=2), masses_dynamics(2)
    x0, u0, u1 = problem.b[:4], np.array([0.3]), np.array([-0.2])
    x1 = Ad @ x0 + Bd @ u0
    np.testing.assert_allclose(problem.A @ np.r_[x0, u0, x1, u1, Ad @ x1 + Bd @ u1], problem.b, atol=1e-14)


def test_nothing_to_contradict():
    with pytest.raises(ValueError, match="no row or bound"):
        make_infeasible(Problem(np.eye(2), np.ones(2)), 0)
