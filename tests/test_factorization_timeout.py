"""`time_limit` stops a long factorisation. Python's clock is frozen, so nothing else can end these solves early."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from flexqp import Problem, Solver, solve_qp
from flexqp.qp import solver as solver_module

SIZE = 4000


@pytest.fixture(scope="module")
def problem():
    """The random pattern fills in. The solution is the projection of -q on the null space of A."""
    rng = np.random.default_rng(0)
    A = sp.random(SIZE // 2, SIZE, 40 / SIZE, rng=rng, format="csr")
    return Problem(sp.eye(SIZE, format="csr"), rng.standard_normal(SIZE), A=A, b=np.zeros(SIZE // 2))


@pytest.mark.parametrize("method", ["flexqp", "interior"])
@pytest.mark.parametrize("kkt", ["sparse", "dense"])
def test_the_factorization_stops_and_the_solver_stays_usable(problem, monkeypatch, method, kkt):
    monkeypatch.setattr(solver_module, "read_solve_clock", lambda: 0.0)
    solver = Solver(problem, method=method, kkt=kkt, time_limit=1e-9)
    result = solver.solve()
    assert (result.status, result.factorizations) == ("time_limit", 1)
    assert np.isfinite(result.x).all()

    monkeypatch.setattr(solver_module, "read_solve_clock", iter([1e9, *[0.0] * 10_000]).__next__)
    solver.warm_start()
    result = solver.solve()
    assert result.status == "optimal"
    assert_allclose(problem.A @ result.x, 0.0, atol=1e-6)
    assert_allclose(result.x + problem.q + problem.A.T @ result.y_eq, 0.0, atol=1e-6)
    assert_array_equal(result.x, Solver(problem, method=method, kkt=kkt).solve().x)


def test_solve_qp_stops_in_its_first_factorization(problem, monkeypatch):
    monkeypatch.setattr(solver_module, "read_solve_clock", lambda: 0.0)
    result = solve_qp(problem.P, problem.q, A=problem.A, b=problem.b, kkt="sparse", time_limit=1e-9)
    assert (result.status, result.factorizations) == ("time_limit", 1)
