"""Training problems with little curvature or with dependent active rows: epigraph forms and sparse near-LPs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.random import Generator

from flexqp.learn.episodes import Example
from flexqp.learn.pretraining.sampling import generate_hessian, sample_log_uniform, sample_size
from flexqp.problem import Problem
from flexqp.qp.solver import solve


def _generate_sparse_rows(rng: Generator, row_count: int, n: int, bandwidth: int) -> Any:
    """Return rows with a few entries each, at most `bandwidth` columns from the diagonal. Half of them are ±1."""
    rows = np.repeat(np.arange(row_count), rng.integers(2, sample_size(rng, 4, 9), row_count))
    columns = (rows * n // row_count + rng.integers(bandwidth, size=rows.size)) % n
    spread = sample_log_uniform(rng, 1.1, 30)
    magnitudes = np.where(rng.random(rows.size) < 0.5, 1.0, sample_log_uniform(rng, 1 / spread, spread, rows.size))
    return sp.csr_array((rng.choice([-1, 1], rows.size) * magnitudes, (rows, columns)), (row_count, n))


def generate_sparse_near_lp(rng: Generator, size_factor: float = 1.0) -> Problem:
    """Return a problem in nonnegative variables, with a solution whose x and y span several decades."""
    n = sample_size(rng, 20 * size_factor, 400 * size_factor)
    p, m = sample_size(rng, n / 10, 0.6 * n), sample_size(rng, n / 10, n)
    bandwidth, spread = sample_size(rng, 8, 60), sample_log_uniform(rng, 3, 500)
    A, G = (_generate_sparse_rows(rng, count, n, bandwidth) for count in (p, m))

    def sample_magnitudes(count: int, nonzero_fraction: float) -> Any:
        return sample_log_uniform(rng, 1 / spread, spread, count) * (rng.random(count) < nonzero_fraction)

    x, slack = sample_magnitudes(n, rng.uniform(0.3, 0.8)), sample_magnitudes(m, rng.uniform(0.4, 0.9))
    strict_fraction = rng.uniform(0.7, 1.2)
    y_ineq, y_bounds = (slack == 0) * sample_magnitudes(m, strict_fraction), (x == 0) * sample_magnitudes(n, 0.9)
    P = sp.diags_array(sample_log_uniform(rng, 1e-4, 1) * sample_magnitudes(n, sample_log_uniform(rng, 0.03, 1)))
    q = y_bounds - P @ x - G.T @ y_ineq - A.T @ (rng.choice([-1, 1], p) * sample_magnitudes(p, 0.9))
    ub = np.where(rng.random(n) < rng.uniform(-0.5, 1), x + sample_magnitudes(n, 0.9), np.inf)
    return Problem(P, q, G, G @ x + slack, A, A @ x, 0.0, ub)


def _generate_design_matrix(rng: Generator, row_count: int, n: int) -> Any:
    """Return independent Gaussian rows, or the nearly parallel rows of a smooth random curve."""
    if rng.random() < 0.5:
        return rng.standard_normal((row_count, n))
    offsets = np.sort(rng.random(row_count))[:, None] - np.linspace(0, 1, n)
    return np.exp(-((offsets * n / rng.uniform(0.7, 2)) ** 2))


def _generate_max_term_problem(rng: Generator) -> Problem:
    """Return a least-squares fit plus a multiple of its largest absolute residual, or with a bound on that."""
    n = sample_size(rng, 3, 30)
    m = sample_size(rng, 3 * n, 12 * n)
    D = _generate_design_matrix(rng, m, n)
    reference = D @ rng.standard_normal(n)
    d = reference + sample_log_uniform(rng, 0.01, 1) * np.sin(np.cumsum(rng.random(m) * rng.uniform(0.1, 3)))
    P, q, ones = D.T @ D / m, -D.T @ d / m, np.ones((m, 1))
    if rng.random() < 0.4:
        bound = abs(d - reference).max() * rng.uniform(1, 1.2)
        return Problem(P, q, D, d + bound, h_lower=d - bound)
    G = np.block([[D, -ones], [-D, -ones]])
    return Problem(np.pad(P, (0, 1)), np.r_[q, sample_log_uniform(rng, 0.01, 100)], G, np.r_[d, -d])


def _generate_hinge_problem(rng: Generator) -> Problem:
    """Return a simplex-constrained problem with the mean of the largest of many linear losses in its objective."""
    n, m = sample_size(rng, 4, 25), sample_size(rng, 30, 250)
    losses = rng.standard_normal((m, n)) * rng.uniform(0.5, 2, n) + rng.standard_normal((m, 1))
    P = sp.diags_array(np.r_[np.full(n, sample_log_uniform(rng, 1e-3, 3)), np.zeros(m + 1)])
    q = np.r_[0.2 * rng.standard_normal(n), 1, np.full(m, 1 / (m * rng.uniform(0.05, 0.5)))]
    G, A = sp.hstack([losses, -np.ones((m, 1)), -sp.eye_array(m)]), np.r_[np.ones(n), np.zeros(m + 1)]
    return Problem(P, q, G, 0.0, A, [1.0], np.r_[np.zeros(n), -np.inf, np.zeros(m)])


def _generate_l1_regression(rng: Generator) -> Problem:
    """Return a proximal term plus the l1 norm of an affine map, which is dense or a first difference."""
    if rng.random() < 0.5:
        n = sample_size(rng, 3, 20)
        D = _generate_design_matrix(rng, sample_size(rng, 3 * n, 8 * n), n)
        d, q = D @ rng.standard_normal(n) + rng.laplace(size=len(D)) * (rng.random(len(D)) < 0.7), np.zeros(n)
    else:
        n = sample_size(rng, 15, 150)
        D, d, q = np.diff(np.eye(n), axis=0), np.zeros(n - 1), np.cumsum(rng.standard_t(2, n)) / np.sqrt(n)
    identity, P = sp.eye_array(d.size), sp.diags_array(np.r_[np.ones(n), np.zeros(d.size)])
    G = sp.block_array([[sp.csr_array(D), -identity], [sp.csr_array(-D), -identity]])
    return Problem(P, np.r_[q, np.full(d.size, sample_log_uniform(rng, 0.03, 30))], G, np.r_[d, -d])


def generate_shape_constrained_fit(rng: Generator, size_factor: float = 1.0) -> Problem:
    """Return the fit of a noisy curve whose first or second differences are nonnegative, so active rows form chains."""
    n = sample_size(rng, 30 * size_factor, 500 * size_factor)
    grid, stencil = np.linspace(0, 1, n), [1.0, -1.0] if rng.random() < 0.3 else [-1.0, 2.0, -1.0]
    signal = grid ** rng.uniform(0.3, 3) + sample_log_uniform(rng, 0.003, 0.3) * rng.standard_normal(n)
    G = sp.diags_array(stencil, offsets=range(len(stencil)), shape=(n + 1 - len(stencil), n))
    return Problem(sp.eye_array(n), -signal, G, 0.0)


def generate_l1_proximal_example(rng: Generator, size_factor: float = 1.0) -> Example:
    """Return two steps of a sequence whose objective has the l1 distance from the previous step's solution.

    That solution is inexact, as if from another solver, so many kinks lie very near the bounds.
    """
    n = sample_size(rng, 10 * size_factor, 200 * size_factor)
    m, identity = sample_size(rng, 1, min(n / 3, 25)), sp.eye_array(n)
    P = sp.diags_array(sample_log_uniform(rng, 0.3, 3, n)) if n > 40 else generate_hessian(rng, n, 2 * n, 100)
    P = sp.block_diag([sample_log_uniform(rng, 0.01, 3) * P, sp.csr_array((n, n))])
    A, center = sp.csr_array(np.c_[rng.random((m, n)) ** 2, np.zeros((m, n))]), np.full(n, 0.3)
    G = sp.block_array([[identity, -identity], [-identity, -identity], [None, np.ones((1, n))]])
    budget = n * sample_log_uniform(rng, 0.01, 0.3) if rng.random() < 0.6 else np.inf
    lb, ub = np.r_[np.zeros(n), np.full(n, rng.choice([0, -np.inf]))], np.repeat([rng.uniform(0.5, 4), np.inf], n)
    q, weights = rng.standard_normal(n), np.full(n, sample_log_uniform(rng, 0.03, 1))
    b, inexactness, problems = A[:, :n] @ center, sample_log_uniform(rng, 1e-10, 1e-4), []
    for _ in range(rng.integers(2, 7)):
        problems.append(Problem(P, np.r_[q, weights], G, np.r_[center, -center, budget], A, b, lb, ub))
        solution = solve(problems[-1], method="interior").x[:n]
        center, q = solution + inexactness * rng.lognormal(0, 1.5, n), 0.9 * q + 0.4 * rng.standard_normal(n)
    return problems[-2] if rng.random() < 0.6 else None, problems[-1]


GENERATORS: list[Callable[[Generator], Problem]] = [
    generate_sparse_near_lp,
    generate_sparse_near_lp,
    generate_sparse_near_lp,
    _generate_max_term_problem,
    _generate_max_term_problem,
    _generate_hinge_problem,
    _generate_l1_regression,
    generate_shape_constrained_fit,
]
