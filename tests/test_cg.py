"""Conjugate gradients: the linear solves, the solutions, and the automatic choice."""

import numpy as np
import pytest
import scipy.sparse as sp
from known_solutions import assert_optimal, compute_least_violation, find_errors, generate_cases
from test_kkt import (
    assemble_kkt,
    canonicalize,
    compile_matrices,
    compute_gram,
    create_system,
    factorize,
    generate_sparse,
    solve_kkt,
)

import flexqp
from benchmarks.suites.large import generate_random_sparse_qp
from flexqp.families import FAMILIES, make_infeasible
from flexqp.kkt import memory_limit, system

PATTERNS = {
    "on the variables": lambda rng: (
        compute_gram(generate_sparse(rng, 30, 20, 0.3)),
        generate_sparse(rng, 25, 20, 0.4),
    ),
    "on the rows": lambda rng: (sp.diags_array(rng.random(40)), generate_sparse(rng, 6, 40, 0.7)),
    "with slacks": lambda rng: (sp.eye(35) * 0.0, sp.hstack([generate_sparse(rng, 30, 5, 1.0), -sp.eye(30)])),
    "without rows": lambda rng: (compute_gram(generate_sparse(rng, 9, 12, 0.5)), sp.csr_array((0, 12))),
}


def create_factorized_system(pattern):
    rng = np.random.default_rng(0)
    P, C = canonicalize(*PATTERNS[pattern](rng))
    shift, inverse_rho = (10 ** rng.uniform(-2, 2, size) for size in C.shape[::-1])
    kkt = create_system(*compile_matrices(P, C), "cg")
    assert factorize(kkt, shift, inverse_rho)
    return kkt, assemble_kkt(P, C, shift, inverse_rho), rng.standard_normal(sum(C.shape))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_solve_is_exact_unless_an_error_is_allowed(pattern):
    kkt, K, rhs = create_factorized_system(pattern)
    assert np.linalg.norm(K @ solve_kkt(kkt, rhs) - rhs) < 1e-8
    loose = create_factorized_system(pattern)[0]
    loose.residual_tolerance[0] = 1e-2
    assert np.linalg.norm(K @ solve_kkt(loose, rhs) - rhs) <= 1e-2
    assert 0 < loose.iterations <= kkt.iterations
    assert np.linalg.norm(K @ solve_kkt(loose, rhs) - rhs) < 1e-8


def test_a_solve_starts_from_the_last_solution():
    kkt, K, rhs = create_factorized_system("on the variables")
    solve_kkt(kkt, rhs)
    cold = kkt.iterations
    assert np.linalg.norm(K @ solve_kkt(kkt, -3 * rhs) + 3 * rhs) < 1e-8
    assert kkt.iterations - cold < cold / 3


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    problem = FAMILIES[family](0)
    result = flexqp.solve(problem, kkt="cg")
    assert_optimal(problem, result)
    assert result.cg_iterations > 0
    result = flexqp.solve(problem := make_infeasible(problem, 0), kkt="cg")
    assert result.status == "infeasible"
    assert result.violation == pytest.approx(compute_least_violation(problem), 1e-6)


def test_known_solutions():
    assert find_errors(generate_cases(range(200)), kkt="cg") == {}


def test_an_update_of_the_matrices_takes_effect():
    problem = FAMILIES["random_eq_qp"](0)
    solver = flexqp.Solver(problem, kkt="cg")
    solver.solve()
    solver.update(P=problem.P + np.eye(problem.n), G=1.1 * problem.G)
    assert_optimal(solver.problem, solver.solve())


@pytest.mark.parametrize("n", [2, 30, 300])
def test_an_indefinite_objective_is_rejected(n):
    basis = np.linalg.qr(np.random.default_rng(n).standard_normal((n, n)))[0]
    P = basis * np.r_[-0.01, np.linspace(0.1, 1, n - 1)] @ basis.T
    with pytest.raises(ValueError, match="not convex"):
        flexqp.solve_qp((P + P.T) / 2, np.ones(n), lb=-1, ub=1, kkt="cg")


def test_cg_is_selected_if_the_factor_does_not_fit(monkeypatch):
    problem = generate_random_sparse_qp(0, 600)
    assert flexqp.solve(problem).cg_iterations == 0
    monkeypatch.setattr(memory_limit, "get_max_entries", lambda: 50_000)
    result = flexqp.solve(problem)
    assert_optimal(problem, result)
    assert result.cg_iterations > 0
    with pytest.raises(memory_limit.FactorTooLarge, match='kkt="cg"'):
        flexqp.solve(problem, kkt="sparse")


def test_cg_is_selected_if_the_factor_is_expensive():
    problem = generate_random_sparse_qp(0, 4000)
    result = flexqp.solve(problem)
    assert_optimal(problem, result)
    assert result.cg_iterations > 0


def test_the_factor_replaces_cg_when_cg_does_not_converge():
    problem, rng = generate_random_sparse_qp(0, 4000), np.random.default_rng(0)
    P, C = canonicalize(problem.P, problem.G)
    kkt, shift, rhs = create_system(*compile_matrices(P, C), "auto"), np.ones(4000), rng.standard_normal(8000)
    well_conditioned, ill_conditioned = np.ones(4000), 10 ** rng.uniform(-7, 7, 4000)
    for inverse_rho in (well_conditioned, well_conditioned, ill_conditioned):
        assert factorize(kkt, shift, inverse_rho) and kkt.back_end == system.CG
        solve_kkt(kkt, rhs)
    assert factorize(kkt, shift, ill_conditioned) and kkt.back_end == system.SUPERNODAL
    assert abs(assemble_kkt(P, C, shift, ill_conditioned) @ solve_kkt(kkt, rhs) - rhs).max() < 1e-5
