"""Rounds on a JAX device, from a cold start until nearly all problems are solved. Requires JAX's 64-bit mode."""

import functools
from time import perf_counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flexqp.policy import formulas
from flexqp.unfolded import linalg, rounds
from flexqp.unfolded.linalg import HybridMatrix, Pattern
from flexqp.unfolded.rounds import Rows, State, Tensors

_MAX_ROUNDS = 24
_STALL_ROUND_COUNT = 4  # A problem is stalled if its merit does not decrease tenfold in this many rounds.
_MIN_ACTIVE_FRACTION = 0.01  # A round's cost does not depend on the number of unsolved problems.
_CG_RELATIVE_TOLERANCE = 1e-4  # Relative to the merit at the start of the round.


class InitialState(NamedTuple):
    """The scaled problems and the compiled solver's initial parameters, one row per problem. NaN skips a problem."""

    q: Any  # The fields up to `relaxation_weight` have one entry per bound and per row of C.
    lower: Any
    upper: Any
    penalty: Any
    priority_mu: Any
    z: Any
    mu: Any
    rho: Any
    relaxation_weight: Any
    P_diagonal: Any
    P: Any  # The stored entries.
    C: Any


class BestIterate(NamedTuple):
    """The iterate of least merit of each problem. It is not updated once the merit meets the tolerance."""

    w: Any
    y: Any
    merit: Any
    rounds: Any
    is_elastic: Any  # Whether a hard row's multiplier is at its penalty, so that only the elastic problem is solved.


class _System(NamedTuple):
    P: HybridMatrix
    C: HybridMatrix
    P_diagonal: Array
    is_eliminated: Array


@functools.partial(jax.jit, static_argnames="n")
def _create_initial_state(start: InitialState, tensors: Tensors, n: int) -> tuple[Rows, State, BestIterate]:
    count, size = start.q.shape
    flat = jax.tree.map(jnp.ravel, start)
    rows = Rows(jnp.tile(jnp.arange(size) < n, count), flat.q, flat.lower, flat.upper, flat.penalty, flat.priority_mu)
    zero = jnp.zeros(count * size)
    all_false = jnp.zeros(count, bool)
    zero_counts = jnp.zeros(count, int)
    state = State(
        w=zero,
        z=flat.z,
        y=zero,
        residual=flat.q,
        rho=flat.rho,
        mu=flat.mu,
        relaxation_weight=flat.relaxation_weight,
        relaxation=formulas.decode_relaxation(tensors["first_relaxation"][0].astype(float))[:, None].repeat(count, 1),
        uses_priority_mu=all_false,
        rounds=zero_counts,
        merit=jnp.ones(count),
        lstm_state=rounds.create_lstm_state(tensors, count * size, count),
    )
    return rows, state, BestIterate(zero, zero, jnp.full(count, jnp.inf, float), zero_counts, all_false)


@functools.partial(jax.jit, static_argnames="linear_solver")
def _take_round(
    system: _System, rows: Rows, tensors: Tensors, state: State, best: BestIterate, tolerance: float, linear_solver: str
) -> tuple[State, BestIterate]:
    algebra: rounds.Algebra = linalg.CholeskyAlgebra(system.P, system.C)
    if linear_solver != "factor":
        cg_tolerance = jnp.where(best.merit > tolerance, _CG_RELATIVE_TOLERANCE * state.merit, jnp.inf)
        algebra = linalg.CGAlgebra(*system, linear_solver == "rows", cg_tolerance)
    state, statistics = rounds.take_round(algebra, rows, state)
    is_better = (state.merit < best.merit) & (best.merit > tolerance)
    is_elastic = algebra.sum_by_problem(jnp.isinf(rows.penalty) & (abs(state.y) >= state.mu)) > 0
    candidate = BestIterate(state.w, state.y, state.merit, state.rounds, is_elastic)
    mask = BestIterate(
        algebra.broadcast_to_rows(is_better), algebra.broadcast_to_rows(is_better), is_better, is_better, is_better
    )
    best = jax.tree.map(jnp.where, mask, candidate, best)
    return rounds.update_parameters(
        algebra, rows, tensors, state, statistics, lambda outputs, is_per_row: outputs
    ), best


def run_rounds(
    start: InitialState,
    P: Pattern,
    C: Pattern,
    uses_cg: bool,
    tensors: Any,
    tolerance: float,
    max_rounds: int,
    deadline: float,
) -> BestIterate:
    """Run at most `max_rounds` rounds on JAX's default device. Python checks `deadline` and Ctrl-C between rounds."""
    count, n = start.P_diagonal.shape
    start, tensors = jax.tree.map(jnp.asarray, (start, tensors))
    is_eliminated, solves_for_multipliers = linalg.select_eliminated_variables(P, C)
    linear_solver = "factor" if not uses_cg else "rows" if solves_for_multipliers else "variables"
    hybrid_matrices = (
        linalg.create_hybrid_matrix(P, start.P, n, not uses_cg),
        linalg.create_hybrid_matrix(C, start.C, n, not uses_cg),
    )
    system = _System(*hybrid_matrices, start.P_diagonal, jnp.asarray(is_eliminated))
    rows, state, best = _create_initial_state(start._replace(P=None, C=None), tensors, n)
    merits = [np.full(count, np.inf)] * _STALL_ROUND_COUNT
    for _ in range(min(max_rounds, _MAX_ROUNDS)):
        if perf_counter() >= deadline:
            break
        state, best = _take_round(system, rows, tensors, state, best, tolerance, linear_solver)
        merits.append(np.asarray(best.merit))
        is_converging = (tolerance < merits[-1]) & (merits[-1] < 0.1 * merits[-1 - _STALL_ROUND_COUNT])
        if np.count_nonzero(is_converging) <= _MIN_ACTIVE_FRACTION * count:
            break
    best = jax.device_get(best)
    return best._replace(w=best.w.reshape(count, -1), y=best.y.reshape(count, -1))
