"""Nine families of random QPs from control, finance and statistics. Each takes a seed, then its sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from flexqp.problem import Problem


def _sample_sparse_normal(rng: np.random.Generator, row_count: int, column_count: int, density: float) -> sp.csc_matrix:
    return sp.random(row_count, column_count, density, format="csc", random_state=rng, data_rvs=rng.standard_normal)


def _build_diagonal(*parts: np.ndarray) -> sp.csc_matrix:
    return sp.diags(np.concatenate(parts), format="csc")


def _build_lower_bounds(free_count: int, nonnegative_count: int) -> np.ndarray:
    return np.r_[np.full(free_count, -np.inf), np.zeros(nonnegative_count)]


def random_qp(seed: int, n: int = 50, m: int = 40, p: int = 0) -> Problem:
    """A dense, strictly convex QP with `m` inequalities and `p` equalities that a random point satisfies."""
    rng = np.random.default_rng(seed)
    factor, G, x = rng.standard_normal((n, n)), rng.standard_normal((m, n)), rng.standard_normal(n)
    A = rng.standard_normal((p, n)) if p else None
    P = factor.T @ factor / n + 1e-2 * np.eye(n)
    return Problem(P, rng.standard_normal(n), G, G @ x + rng.random(m), A, None if A is None else A @ x)


def random_eq_qp(seed: int, n: int = 50) -> Problem:
    """`random_qp` with n/2 inequalities and 2n/5 equalities."""
    return random_qp(seed, n, n // 2, 2 * n // 5)


def portfolio(seed: int, n: int = 250, k: int = 25) -> Problem:
    """A long-only Markowitz portfolio of `n` assets with `k` risk factors. Variables: weights, factor exposures."""
    rng = np.random.default_rng(seed)
    loadings = _sample_sparse_normal(rng, n, k, 0.5)
    return Problem(
        P=2 * _build_diagonal(rng.random(n) * np.sqrt(k), np.ones(k)),
        q=np.r_[-rng.standard_normal(n), np.zeros(k)],
        A=sp.bmat([[loadings.T, -sp.eye(k)], [np.ones((1, n)), None]], format="csc"),
        b=np.r_[np.zeros(k), 1.0],
        lb=np.r_[np.zeros(n), np.full(k, -np.inf)],
    )


def svm(seed: int, n: int = 10, m: int = 200, density: float = 1.0) -> Problem:
    """A linear support vector machine on `m` samples of `n` features. Variables: weights, hinge losses."""
    rng = np.random.default_rng(seed)
    label = np.where(np.arange(m) < m // 2, 1.0, -1.0)
    X = _sample_sparse_normal(rng, m, n, density) / np.sqrt(n)
    X = X + sp.diags(label / n) @ (X != 0)
    return Problem(
        P=_build_diagonal(np.ones(n), np.zeros(m)),
        q=np.r_[np.zeros(n), np.full(m, 0.5)],
        G=sp.hstack([sp.diags(label) @ X, -sp.eye(m)], format="csc"),
        h=-np.ones(m),
        lb=_build_lower_bounds(n, m),
    )


def lasso(seed: int, n: int = 20, m: int = 400) -> Problem:
    """l1-regularised least squares on `m` samples of `n` features. Variables: weights, residuals, |weights|."""
    rng = np.random.default_rng(seed)
    X = _sample_sparse_normal(rng, m, n, 0.15)
    y = X @ ((rng.random(n) > 0.5) * rng.standard_normal(n) / np.sqrt(n)) + rng.standard_normal(m)
    I, Z = sp.eye(n), sp.csc_matrix((n, m))
    return Problem(
        P=_build_diagonal(np.zeros(n), np.full(m, 2.0), np.zeros(n)),
        q=np.r_[np.zeros(n + m), np.full(n, abs(X.T @ y).max() / 5)],
        G=sp.bmat([[I, Z, -I], [-I, Z, -I]], format="csc"),
        h=np.zeros(2 * n),
        A=sp.hstack([X, -sp.eye(m), Z.T], format="csc"),
        b=y,
    )


def huber(seed: int, n: int = 10, m: int = 100) -> Problem:
    """Huber regression with 5% outliers. Variables: weights, then the quadratic and two linear residual parts."""
    rng = np.random.default_rng(seed)
    X, I = _sample_sparse_normal(rng, m, n, 0.5), sp.eye(m)
    noise = np.where(rng.random(m) < 0.95, 0.5 * rng.standard_normal(m), 10 * rng.random(m))
    return Problem(
        P=_build_diagonal(np.zeros(n), np.ones(m), np.zeros(2 * m)),
        q=np.r_[np.zeros(n + m), np.ones(2 * m)],
        A=sp.hstack([X, -I, -I, I], format="csc"),
        b=X @ rng.standard_normal(n) / np.sqrt(n) + noise,
        lb=_build_lower_bounds(n + m, 2 * m),
    )


def _build_regulator_problem(
    Ad: np.ndarray, Bd: np.ndarray, Q: np.ndarray, R: float, x0: np.ndarray, xmax: np.ndarray, umax: np.ndarray, T: int
) -> Problem:
    """Regulate x+ = Ad x + Bd u to zero. Variables are x_0, u_0, ..., x_T, and the first equalities fix x_0."""
    nx, nu = Bd.shape
    n = (T + 1) * nx + T * nu
    state, transition = sp.eye(nx, nx + nu), sp.csc_matrix(np.hstack([Ad, Bd]))
    A = (sp.kron(sp.eye(T + 1), state) - sp.kron(sp.eye(T + 1, k=-1), transition)).tocsc()[:, :n]
    A.eliminate_zeros()
    ub = np.resize(np.r_[xmax, umax], n)
    ub[:nx] = np.inf
    P = _build_diagonal(np.resize(np.r_[Q, np.full(nu, R)], n))
    return Problem(P, np.zeros(n), A=A, b=np.r_[x0, np.zeros(T * nx)], lb=-ub, ub=ub)


def linear_ocp(seed: int, nx: int = 8, T: int = 10) -> Problem:
    """Optimal control of a random stable system with `nx` states over `T` steps."""
    rng = np.random.default_rng(seed)
    Ad = np.eye(nx) + 0.1 * rng.standard_normal((nx, nx))
    Ad *= 0.99 / abs(np.linalg.eigvals(Ad)).max()
    xmax, Bd, Q = 1 + rng.random(nx), rng.standard_normal((nx, nx // 2)), 10 * rng.random(nx)
    x0 = xmax * rng.uniform(-0.5, 0.5, nx)
    return _build_regulator_problem(Ad, Bd, Q, 0.1, x0, xmax, 0.05 + 0.1 * rng.random(nx // 2), T)


def double_integrator(seed: int, T: int = 20) -> Problem:
    """Regulate a double integrator over `T` steps, with tight input bounds."""
    x0 = np.random.default_rng(seed).uniform([-3, -0.3], [3, 0.3])
    Ad, Bd = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[0.5], [1.0]])
    return _build_regulator_problem(Ad, Bd, np.ones(2), 1.0, x0, np.array([5.0, 1.0]), np.array([0.1]), T)


def masses_dynamics(k: int = 6) -> tuple[np.ndarray, np.ndarray]:
    """Return (Ad, Bd) for an even number `k` of masses joined by damped springs, with one actuator per pair."""
    stiffness = -2 * np.eye(k) + np.eye(k, k=1) + np.eye(k, k=-1)
    nx, nu = 2 * k, k // 2
    generator = np.zeros((nx + nu, nx + nu))
    generator[:k, k:nx] = np.eye(k)
    generator[k:nx] = np.hstack([stiffness, 0.1 * stiffness, np.kron(np.eye(nu), [[1.0], [-1.0]])])
    transition = scipy.linalg.expm(0.5 * generator)
    return transition[:nx, :nx], transition[:nx, nx:]


def masses(seed: int, k: int = 6, T: int = 10) -> Problem:
    """Regulate `k` oscillating masses over `T` steps. The first 2k entries of b are the initial state."""
    x0 = np.random.default_rng(seed).uniform(-1, 1, 2 * k)
    return _build_regulator_problem(
        *masses_dynamics(k), np.ones(2 * k), 1.0, x0, np.full(2 * k, 4.0), np.full(k // 2, 0.5), T
    )


FAMILIES: dict[str, Callable[..., Problem]] = {
    family.__name__: family
    for family in (random_qp, random_eq_qp, portfolio, svm, lasso, huber, linear_ocp, double_integrator, masses)
}

LARGE: dict[str, dict[str, Any]] = {
    "random_qp": {"n": 400, "m": 600},
    "random_eq_qp": {"n": 500},
    "portfolio": {"n": 5000, "k": 100},
    "svm": {"n": 100, "m": 4000, "density": 0.15},
    "lasso": {"n": 100, "m": 4000},
    "huber": {"n": 60, "m": 2000},
    "linear_ocp": {"nx": 40, "T": 30},
    "double_integrator": {"T": 500},
    "masses": {"k": 20, "T": 50},
}


def make_infeasible(problem: Problem, seed: int, conflicts: int = 3) -> Problem:
    """Return `problem` with up to `conflicts` more inequalities, each of which contradicts a random row or bound.

    A constraint c'x <= u gains the opposite c'x >= u + gap, with a gap between 0.1 and 1. The result is built from
    the cost, rows and bounds alone, so every row in it is hard, unnamed and of priority 1.

    Raises:
        ValueError: If `problem` has no finite row or variable bound.
    """
    rng = np.random.default_rng(seed)
    identity = sp.eye(problem.n, format="csr")
    upper_blocks = [(problem.G, problem.h), (problem.A, problem.b), (identity, problem.ub)]
    lower_blocks = [(problem.G, problem.h_lower), (identity, problem.lb)]
    blocks = [(sp.csr_matrix(C), u) for C, u in upper_blocks if u is not None]
    blocks += [(-sp.csr_matrix(C), -l) for C, l in lower_blocks if l is not None]
    upper = np.concatenate([u for _, u in blocks])
    if not (finite := np.flatnonzero(np.isfinite(upper))).size:
        raise ValueError("The problem has no row or bound to contradict.")
    selected = rng.choice(finite, min(conflicts, finite.size), replace=False)
    G = -sp.vstack([C for C, _ in blocks], format="csr")[selected]
    h = -upper[selected] - rng.uniform(0.1, 1.0, selected.size)
    if problem.G is not None:
        G, h = sp.vstack([sp.csr_matrix(problem.G), G]), np.r_[problem.h, h]
    return Problem(
        problem.P,
        problem.q,
        G.toarray() if isinstance(problem.P, np.ndarray) else G.tocsc(),
        h,
        problem.A,
        problem.b,
        problem.lb,
        problem.ub,
        h_lower=None if problem.h_lower is None else np.r_[problem.h_lower, np.full(selected.size, -np.inf)],
        offset=problem.offset,
        maximize=problem.maximize,
    )
