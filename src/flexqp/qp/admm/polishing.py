"""Polishing: a round that solves the equality-constrained problem of the iterate's active set.

Its rho is extreme on every row and it has no relaxation, so one step is that solve. The step's projection also yields
the next active set of the primal-dual active-set method, which is followed while fewer and fewer rows change. If that
does not converge, the iterate is restored.
"""

import numpy as np

from flexqp._jit.arrays import to_bool, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp.data.vectors import copy_vector
from flexqp.qp.admm.options import OPTIONS
from flexqp.qp.admm.state import EQUALITY, AdmmState
from flexqp.qp.kkt_system import KKTSolver, invalidate_factorization


@kernel
def _copy_iterate(state: AdmmState, restores: bool) -> None:
    """Copy the vectors that polishing changes to `saved_iterate`, or back from it if `restores` is True."""
    offset = 0
    for part in (state.point.y, state.y0, state.z, state.dz, state.rho):
        saved_part = state.saved_iterate[offset : offset + part.size]
        copy_vector(saved_part if restores else part, part if restores else saved_part)
        offset += part.size


@kernel
def _set_active_set_rho(state: AdmmState) -> int:
    """Set rho for the active set of the iterate. Return the number of rows whose rho has changed."""
    y, mu, rho, kind, change_count = state.point.y, state.mu, state.rho, state.row_kind, 0
    for i in unsigned_range(0, rho.size):
        is_active = ((y[i] != 0.0) | (kind[i] == EQUALITY)) & (abs(y[i]) < mu[i])
        new_rho = OPTIONS.polishing_active_rho if is_active else OPTIONS.polishing_inactive_rho
        change_count += new_rho != rho[i]
        rho[i] = new_rho
    return change_count


@entry
def begin_polishing(state: AdmmState, solver: KKTSolver) -> None:
    """Make the next round polish. It keeps the last factor if that belongs to the same active set."""
    _copy_iterate(state, to_bool(False))
    _set_active_set_rho(state)
    rho, inverse_rho, is_factor_current = state.rho, solver.inverse_rho, state.has_polished
    for i in unsigned_range(0, rho.size * is_factor_current):
        is_factor_current &= (inverse_rho[i] < 1.0) == (rho[i] > 1.0)
    if not is_factor_current:
        invalidate_factorization(solver)
    state.is_polishing, state.polishing_change_count = True, rho.size + 1


@entry
def continue_polishing(state: AdmmState, solver: KKTSolver, previous_residual: float) -> bool:
    """Adopt the active set of a step that did not converge. Return False if convergence is unlikely."""
    if state.step_index >= OPTIONS.max_polishing_steps or not state.step_residual < np.inf:
        return False
    change_count, previous_change_count = _set_active_set_rho(state), state.polishing_change_count
    if change_count == 0:
        return state.step_residual < OPTIONS.max_polishing_reduction * previous_residual
    invalidate_factorization(solver)
    state.polishing_change_count = change_count
    state.remaining_polishing_factorizations -= 1
    return change_count < previous_change_count and state.remaining_polishing_factorizations > 0


@entry
def cancel_polishing(state: AdmmState, solver: KKTSolver) -> None:
    """Return to the iterate before `begin_polishing`."""
    _copy_iterate(state, to_bool(True))
    invalidate_factorization(solver)
    state.is_polishing, state.step_index = False, 0
    state.failed_polishing_count += 1
