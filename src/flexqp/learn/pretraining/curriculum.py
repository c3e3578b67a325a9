"""The generated problems that the bundled policy is trained on."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.random import Generator

from flexqp import families
from flexqp.learn.episodes import Example
from flexqp.learn.pretraining import degenerate_problems
from flexqp.learn.pretraining.sampling import generate_hessian, sample_log_uniform, sample_seed, sample_size
from flexqp.problem import Problem
from flexqp.qp.solver import solve


def _generate_box_qp(rng: Generator) -> Problem:
    n = sample_size(rng, 5, 120)
    P = generate_hessian(rng, n, sample_size(rng, n / 3, 2 * n), sample_log_uniform(rng, 1, 1e5))
    budget: dict[str, Any] = (
        {"A": np.sign(rng.standard_normal(n) + rng.integers(2) * 9), "b": [0.1]} if rng.random() < 0.5 else {}
    )
    q = rng.standard_normal(n) * sample_log_uniform(rng, 0.01, 3)
    return Problem(P, q, lb=-rng.random(n) * rng.integers(2), ub=0.5 + rng.random(n), **budget)


def _generate_network_flow(rng: Generator) -> Problem:
    nodes = sample_size(rng, 6, 100)
    arcs = nodes * sample_size(rng, 2, 5)
    tail = rng.integers(nodes, size=arcs)
    head = (tail + rng.integers(1, min(nodes, 8), size=arcs)) % nodes
    A = sp.csc_array((np.repeat([1.0, -1.0], arcs), (np.r_[tail, head], np.tile(np.arange(arcs), 2))), (nodes, arcs))
    flow = rng.random(arcs)
    P = sp.diags_array(rng.random(arcs) * sample_log_uniform(rng, 0.01, 10))
    return Problem(P, rng.random(arcs), A=A, b=A @ flow, lb=0.0, ub=flow + rng.random(arcs))


def _generate_banded_qp(rng: Generator) -> Problem:
    n, order = sample_size(rng, 20, 300), int(rng.integers(1, 3))
    signal = np.cumsum(rng.standard_normal(n)) / np.sqrt(n) + 0.2 * rng.standard_normal(n)
    D = sp.csc_array(np.diff(np.eye(n), order, axis=0))
    limit = sample_log_uniform(rng, 0.01, 0.3)
    P = sp.eye_array(n) + sample_log_uniform(rng, 0.01, 30) * D.T @ D
    return Problem(P, -signal, D, limit, h_lower=-limit if order == 2 or rng.random() < 0.5 else None)


def _generate_with_known_solution(rng: Generator, hessian_scale: float, degenerate_fraction: float) -> Problem:
    """Return a QP in which `degenerate_fraction` of the active rows have a zero multiplier, and some are redundant."""
    n = sample_size(rng, 4, 70)
    m, p = sample_size(rng, n / 2, 4 * n), int(rng.integers(n // 2) * rng.integers(2))
    C = rng.standard_normal((p + m, n)) * (rng.random((p + m, n)) < sample_log_uniform(rng, min(4 / n, 1), 1))
    x, active = (
        rng.standard_normal(n),
        rng.random(m) < min(0.9, rng.uniform(0.1, 1 + degenerate_fraction) * (n - p) / m),
    )
    y = np.r_[rng.standard_normal(p), active * rng.random(m) * (rng.random(m) >= degenerate_fraction)]
    P = hessian_scale * generate_hessian(rng, n, sample_size(rng, 1 + n / 4, 2 * n), sample_log_uniform(rng, 1, 1e3))
    h = C[p:] @ x + ~active * rng.random(m)
    return Problem(P, -P @ x - C.T @ y, C[p:], h, C[:p], C[:p] @ x, x - 1 - rng.random(n), x + 1 + rng.random(n))


def _generate_near_lp(rng: Generator) -> Problem:
    problem = _generate_with_known_solution(rng, sample_log_uniform(rng, 1e-4, 0.1), 0.0)
    return problem.replace(q=problem.q + 0.3 * rng.standard_normal(problem.n))


def _generate_condensed_mpc(rng: Generator) -> Problem:
    nx, nu, horizon = sample_size(rng, 2, 6), sample_size(rng, 1, 3), sample_size(rng, 5, 30)
    Ad = np.eye(nx) + 0.1 * (np.eye(nx, k=1) + 0.3 * rng.standard_normal((nx, nx)))
    Bd, free = 0.1 * rng.standard_normal((nx, nu)), [rng.standard_normal(nx)]
    forced = [np.zeros((nx, nu * horizon))]
    for k in range(horizon):
        free.append(Ad @ free[-1])
        forced.append(Ad @ forced[-1] + Bd @ np.eye(nu, nu * horizon, k * nu))
    S, drift = np.vstack(forced[1:]), np.concatenate(free[1:])
    reachable = (drift + S @ np.repeat(rng.uniform(-0.7, 0.7, nu), horizon))[::nx]
    band = sample_log_uniform(rng, 0.02, 1)
    rows = {"G": S[::nx], "h": reachable + band - drift[::nx], "h_lower": reachable - band - drift[::nx]}
    P = S.T @ S + sample_log_uniform(rng, 1e-4, 1) * np.eye(nu * horizon)
    return Problem(P, S.T @ drift, lb=-1.0, ub=1.0, **rows if rng.random() < 0.6 else {})


def _generate_random_qp(rng: Generator) -> Problem:
    n = sample_size(rng, 5, 130)
    return families.random_qp(sample_seed(rng), n, sample_size(rng, n / 2, 2.5 * n))


_GENERATORS: list[Callable[[Generator], Problem]] = [
    _generate_random_qp,
    _generate_random_qp,
    lambda rng: families.random_eq_qp(sample_seed(rng), sample_size(rng, 10, 130)),
    lambda rng: families.portfolio(sample_seed(rng), sample_size(rng, 30, 1200), sample_size(rng, 3, 25)),
    lambda rng: families.svm(sample_seed(rng), sample_size(rng, 4, 30), sample_size(rng, 40, 600), rng.uniform(0.2, 1)),
    lambda rng: families.lasso(sample_seed(rng), sample_size(rng, 8, 40), sample_size(rng, 50, 400)),
    lambda rng: families.huber(sample_seed(rng), sample_size(rng, 3, 20), sample_size(rng, 30, 200)),
    lambda rng: families.linear_ocp(sample_seed(rng), sample_size(rng, 2, 14), sample_size(rng, 5, 25)),
    lambda rng: families.double_integrator(sample_seed(rng), sample_size(rng, 8, 80)),
    lambda rng: families.masses(sample_seed(rng), 2 * sample_size(rng, 1, 7), sample_size(rng, 5, 30)),
    _generate_box_qp,
    _generate_network_flow,
    _generate_banded_qp,
    _generate_condensed_mpc,
    _generate_near_lp,
    lambda rng: _generate_with_known_solution(rng, 1.0, 0.0),
    lambda rng: _generate_with_known_solution(rng, 1.0, 0.3),
    *degenerate_problems.GENERATORS,
]

_LARGE_GENERATORS: list[Callable[[Generator], Problem]] = [
    lambda rng: degenerate_problems.generate_sparse_near_lp(rng, 6.0),
    lambda rng: degenerate_problems.generate_sparse_near_lp(rng, 12.0),
    lambda rng: degenerate_problems.generate_shape_constrained_fit(rng, 12.0),
    lambda rng: families.portfolio(sample_seed(rng), sample_size(rng, 1000, 4000), sample_size(rng, 10, 40)),
    lambda rng: families.svm(sample_seed(rng), sample_size(rng, 20, 50), sample_size(rng, 600, 2500), 0.3),
    lambda rng: families.huber(sample_seed(rng), sample_size(rng, 10, 30), sample_size(rng, 300, 1000)),
    lambda rng: families.masses(sample_seed(rng), 2 * sample_size(rng, 4, 8), sample_size(rng, 25, 60)),
    lambda rng: families.random_qp(sample_seed(rng), n := sample_size(rng, 130, 300), sample_size(rng, n, 2 * n)),
]


def _rescale_problem(rng: Generator, problem: Problem) -> Problem:
    """Scale each variable and the quadratic term by random factors."""
    d, fields = sample_log_uniform(rng, 0.1, 10, problem.n) * sample_log_uniform(rng, 0.01, 100), problem.fields()
    D = sp.diags_array(d)
    matrices = {name: fields[name] @ D for name in "AG" if fields[name] is not None}
    P = sample_log_uniform(rng, 0.2, 5) * (D @ fields["P"] @ D)
    return problem.replace(P=P, q=d * problem.q, lb=problem.lb / d, ub=problem.ub / d, **matrices)


def _perturb_problem(rng: Generator, problem: Problem) -> Problem:
    """Return `problem` with relative noise on its data, as the next step of an episode."""
    noise_level = sample_log_uniform(rng, 0.003, 0.3)
    names = [name for name in ("q", "b") if np.any(getattr(problem, name))] + ["A", "G"] * (rng.random() < 0.25)
    changes = {name: getattr(problem, name) for name in names}
    for name, value in changes.items():
        if value is not None:
            entries = value.data if sp.issparse(value) else value
            entries *= 1 + noise_level * (0.1 if name in "AG" else 1.0) * rng.standard_normal(entries.shape)
    if problem.b is not None and np.count_nonzero(problem.b) > 0.5 * problem.b.size:
        changes.pop("b", None)  # A perturbed dense right-hand side is usually inconsistent.
    return problem.replace(**changes)


def _generate_closed_loop_example(rng: Generator) -> Example:
    """Return two consecutive steps of a noisy MPC loop, between which the active set shifts along the horizon."""
    half, horizon = sample_size(rng, 1, 7), sample_size(rng, 6, 30)
    problem, states, inputs = (
        (families.masses(sample_seed(rng), 2 * half, horizon), 4 * half, half),
        (families.linear_ocp(sample_seed(rng), 2 * half, horizon), 2 * half, half),
        (families.double_integrator(sample_seed(rng), 2 * horizon), 2, 1),
    )[rng.choice(3, p=[0.5, 0.35, 0.15])]
    noise = sample_log_uniform(rng, 0.003, 0.1)
    for _ in range(sample_size(rng, 1, 12)):
        previous, b, plan = problem, problem.b, solve(problem, policy="adaptive").x
        b[:states] = plan[states + inputs :][:states] + noise * rng.standard_normal(states)
        problem = problem.replace(b=b)
    return previous, problem


def generate_example(seed: int) -> Example:
    """Return an example of random family, size and scaling: feasible, infeasible or soft; cold or warm-started."""
    rng = np.random.default_rng(seed)
    if (draw := rng.random()) < 0.06:
        return _generate_closed_loop_example(rng)
    if draw < 0.12:
        return degenerate_problems.generate_l1_proximal_example(rng)
    problem = _GENERATORS[seed % len(_GENERATORS)](rng)
    if rng.random() < 0.25:
        problem = _rescale_problem(rng, problem)
    if rng.random() < 0.15:
        problem = families.make_infeasible(problem, sample_seed(rng), sample_size(rng, 1, 6))
        if rng.random() < 0.3:
            problem = problem.replace(penalty_ineq=sample_log_uniform(rng, 1, 1e4))
    return (problem, _perturb_problem(rng, problem)) if rng.random() < 0.25 else (None, problem)


def generate_large_example(seed: int) -> Example:
    """Return an example with thousands of rows. Half are degenerate, so that size alone does not predict a stall."""
    rng = np.random.default_rng([seed, 1])
    if seed % 5 == 0:
        return degenerate_problems.generate_l1_proximal_example(rng, 8.0)
    problem = _LARGE_GENERATORS[rng.integers(len(_LARGE_GENERATORS))](rng)
    return (problem, _perturb_problem(rng, problem)) if rng.random() < 0.2 else (None, problem)
