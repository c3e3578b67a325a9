"""The residual of a solver during its solve. Computing the residual is not timed."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import osqp

from benchmarks.baseline_solvers import OSQP
from benchmarks.check import StackedQP
from benchmarks.options import Options
from benchmarks.paper.baselines import Variant, VariantSolve
from flexqp import Problem
from flexqp.learn.residuals import compute_kkt_residual

ITERATIONS, FACTORIZATIONS, SECONDS, RESIDUAL = range(4)  # The columns of a trace.
MAX_ITERATIONS = 1000
TARGET_RESIDUAL, MIN_RESIDUAL = 1e-6, 1e-10
_NO_TERMINATION = {"eps_abs": 1e-14, "eps_rel": 1e-14}
_OSQP_INTERVAL = 25
_OSQP_GRID = {"rho": (0.01, 0.1, 1.0, 10.0), "alpha": (1.3, 1.6, 1.9), "adaptive_rho": (False, True)}

Iterates = Iterator[tuple[int, int, float, np.ndarray, np.ndarray]]
"""The total iterations, factorisations and seconds so far, then x and y."""


def iterate_variant(problem: Problem, variant: Variant, policy: Any) -> Iterates:
    start_time, seconds, is_running = time.perf_counter(), 0.0, True
    solve = VariantSolve(variant, problem, policy=policy, **_NO_TERMINATION)
    while is_running:
        is_running = solve.take_round()
        seconds += time.perf_counter() - start_time
        iteration_count, factorization_count, _ = solve.get_counts()
        yield iteration_count, factorization_count, seconds, *solve.get_best_point()
        start_time = time.perf_counter()


def iterate_osqp(peer: OSQP, settings: dict[str, Any]) -> Iterates:
    """The times are from OSQP's own clock, which excludes its Python wrapper."""
    solver = osqp.OSQP(algebra="builtin")
    intervals = {"max_iter": _OSQP_INTERVAL, "adaptive_rho_interval": _OSQP_INTERVAL}
    solver.setup(*peer.data, verbose=False, **intervals, **_NO_TERMINATION, **settings)
    iteration_count, factorization_count, seconds = 0, 1, 0.0
    while True:
        outcome = solver.solve(raise_error=False)
        (x, y), info = peer.get_solution(outcome), outcome.info
        seconds += info.solve_time + (0.0 if iteration_count else info.setup_time)
        iteration_count += info.iter
        factorization_count += info.rho_updates
        yield iteration_count, factorization_count, seconds, x, np.roll(y, peer.qp.n)


def record_trace(problem: Problem, iterates: Iterates, final_residual: float = MIN_RESIDUAL) -> np.ndarray:
    """Return one row per iterate: the totals, and the least residual so far relative to that of the origin."""
    initial_residual = compute_kkt_residual(problem.standard_form, np.zeros(problem.n), np.zeros(sum(problem.sizes)))
    rows, min_residual = [(0.0, 0.0, 0.0, 1.0)], 1.0
    for iteration_count, factorization_count, seconds, x, y in iterates:
        min_residual = min(min_residual, compute_kkt_residual(problem.standard_form, x, y) / initial_residual)
        rows.append((iteration_count, factorization_count, seconds, max(min_residual, MIN_RESIDUAL)))
        if min_residual <= final_residual or iteration_count >= MAX_ITERATIONS:
            break
    return np.array(rows)


def get_totals_at_target(trace: np.ndarray) -> np.ndarray:
    """Return the totals when the residual first reached `TARGET_RESIDUAL`, or infinities."""
    reached = trace[trace[:, RESIDUAL] <= TARGET_RESIDUAL]
    return reached[0, :RESIDUAL] if len(reached) else np.full(RESIDUAL, np.inf)


def create_osqp(problem: Problem) -> OSQP:
    return OSQP(StackedQP(problem), Options())


def tune_osqp(problems: Sequence[Problem]) -> dict[str, Any]:
    """Return the settings on a grid with the least geometric mean of the iteration counts."""
    peers = [create_osqp(problem) for problem in problems]

    def compute_log_cost(settings: dict[str, Any]) -> float:
        ends = np.array([record_trace(p.qp.problem, iterate_osqp(p, settings), TARGET_RESIDUAL)[-1] for p in peers])
        missing_digits = np.log10(np.maximum(ends[:, RESIDUAL] / TARGET_RESIDUAL, 1.0))
        return np.log(ends[:, ITERATIONS] * (1.0 + missing_digits)).sum()

    grid = (dict(zip(_OSQP_GRID, values, strict=True)) for values in itertools.product(*_OSQP_GRID.values()))
    return min(grid, key=compute_log_cost)
