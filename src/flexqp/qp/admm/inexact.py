"""Rounds of FlexQP for a caller that needs only an inexact solution, and tests each round itself.

The optimality test and the policy run only between rounds, so the round that the caller accepts pays for neither.
Every row of C must have a finite penalty.
"""

import numpy as np

from flexqp._jit.arrays import unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp.policy.lstm import FIXED
from flexqp.qp import kkt_system
from flexqp.qp.admm import solver as rounds
from flexqp.qp.admm.iteration import compute_round_residuals, take_step
from flexqp.qp.admm.options import OPTIONS
from flexqp.qp.admm.parameter_update import update_parameters
from flexqp.qp.admm.state import AdmmState, reset_progress
from flexqp.qp.admm.step import should_use_priority_penalties
from flexqp.qp.context import NUMERICAL_ERROR, PAUSED, STALLED
from flexqp.qp.cost_model import estimate_admm_step_work
from flexqp.qp.workspace import Workspace, submit_scaled_iterate

_RESIDUAL_MARGIN = 0.3  # The residual that a step reports is only an estimate of that of the round.


@kernel
def _compute_norm_after_step(workspace: Workspace, state: AdmmState) -> float:
    w, dw, squared_norm = state.point.w, workspace.kkt.dw, 0.0
    for j in unsigned_range(0, workspace.scaled.n):
        squared_norm += (w[j] + dw[j]) ** 2
    return np.sqrt(squared_norm)


@kernel
def _take_steps(workspace: Workspace, state: AdmmState, forcing_term: float) -> None:
    target = workspace.monitor.termination_check_threshold
    for index in range(state.relaxation.size):
        take_step(workspace.scaled, state, workspace.kkt)
        workspace.context.work += estimate_admm_step_work(0.0, workspace.scaled.row_count)
        if index == 1:
            target = max(target, _RESIDUAL_MARGIN * forcing_term * _compute_norm_after_step(workspace, state))
        if state.step_residual < target:
            return


@kernel
def run_round(workspace: Workspace, state: AdmmState, stall_limit: int, forcing_term: float) -> int:
    """Take one round, which ends early once its residual is `forcing_term` times |x|. It is never SOLVED."""
    solver, method = workspace.kkt, workspace.context.method
    if solver.owner != method and not kkt_system.factorize(solver, state.rho, method, state.may_regularize):
        return NUMERICAL_ERROR
    _take_steps(workspace, state, forcing_term)
    was_cut_short = state.step_index < state.relaxation.size
    compute_round_residuals(workspace.scaled, state, solver)
    if not state.merit < OPTIONS.max_merit:
        return NUMERICAL_ERROR
    state.is_factor_outdated = state.merit_reduction >= OPTIONS.max_reuse_reduction or not (
        was_cut_short or rounds.should_reuse_factorization(workspace, state)
    )
    return STALLED if rounds.has_run_stalled(state, stall_limit) else PAUSED


@entry
def prepare_next_round(workspace: Workspace, state: AdmmState) -> bool:
    """Submit the iterate, and update the parameters. Return True instead if the iterate meets the tolerances."""
    if submit_scaled_iterate(workspace, state.point, state.merit, OPTIONS.max_refinement_rounds):
        return True
    has_history = state.penalty_parameter == 0.0 and state.stall_detector.iteration_count > 1
    if has_history and should_use_priority_penalties(False, state.merit_reduction):
        state.penalty_parameter = 1.0  # As in an exact solve, the first slow round restarts the stall test.
        reset_progress(state)
    if state.is_factor_outdated and state.weights.rule != FIXED:
        update_parameters(workspace.scaled, state)
        kkt_system.invalidate_factorization(workspace.kkt)
    return False
