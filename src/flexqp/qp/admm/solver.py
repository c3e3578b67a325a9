"""FlexQP: rounds of ADMM steps on the elastic problem, each round on one factorisation."""

import numpy as np

from flexqp._jit.arrays import to_bool, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import erase_type
from flexqp.data.vectors import copy_vector, fill_vector
from flexqp.kkt.system import CG
from flexqp.policy.lstm import FIXED, LEARNED
from flexqp.qp import kkt_system
from flexqp.qp.admm import options
from flexqp.qp.admm.decision import evaluate_decisions
from flexqp.qp.admm.iteration import compute_round_residuals, take_step
from flexqp.qp.admm.options import OPTIONS
from flexqp.qp.admm.parameter_update import freeze_parameters, update_parameters
from flexqp.qp.admm.polishing import begin_polishing, cancel_polishing, continue_polishing
from flexqp.qp.admm.state import (
    AdmmState,
    classify_rows,
    create_admm_state,
    initialize_iterate,
    initialize_penalties,
    reset_progress,
    set_priority_penalties,
)
from flexqp.qp.admm.step import should_use_priority_penalties
from flexqp.qp.context import (
    ELASTIC_SOLVED,
    ITERATION_LIMIT,
    NUMERICAL_ERROR,
    PAUSED,
    SOLVED,
    STALLED,
    is_at_iteration_limit,
    should_pause,
)
from flexqp.qp.cost_model import estimate_admm_round_work, estimate_admm_step_work, estimate_iterate_test_work
from flexqp.qp.kkt_system import NO_OWNER
from flexqp.qp.options import STALL_LIMIT_NONE, STALL_LIMIT_SHORT
from flexqp.qp.preprocessing.scaled_problem import evaluate_point
from flexqp.qp.termination.monitor import disable_elastic_mode, has_passed, reset_monitor, set_elastic_mode
from flexqp.qp.termination.stall import has_stalled
from flexqp.qp.workspace import (
    COLD_START,
    WARM_START,
    WARM_START_INFEASIBLE,
    Workspace,
    claim_iterate,
    scale_point,
    store_method_state,
    submit_scaled_iterate,
    unscale_multipliers,
    update_scaling,
)


@entry
def create_state(workspace: Workspace) -> int:
    problem = workspace.problem
    state = create_admm_state(problem.q.size, problem.lower.size, workspace.options.weights)
    store_method_state(workspace, erase_type(state))
    return 0


@kernel
def _use_priority_penalties(workspace: Workspace, state: AdmmState) -> None:
    set_priority_penalties(workspace.scaled, state, workspace.problem.priority)
    unscale_multipliers(workspace, state.mu, workspace.monitor.check.elastic_penalty)


@kernel
def disable_elastic_penalties(workspace: Workspace, state: AdmmState) -> None:
    """Set `mu` to the penalties of the problem, which are infinite on hard rows, and reset the stall history."""
    copy_vector(workspace.scaled.penalty, state.mu)
    reset_progress(state)
    state.penalty_parameter = np.inf
    disable_elastic_mode(workspace.monitor)


@kernel
def _initialize_state(workspace: Workspace, state: AdmmState, start_kind: int, is_continuation: bool) -> None:
    scaled, solver, point, method = workspace.scaled, workspace.kkt, state.point, workspace.context.method
    is_warm = start_kind != COLD_START
    keeps_factor = is_continuation and solver.owner == method
    if keeps_factor:
        ratio, w, y = state.primal_scale / scaled.primal_scale, point.w, point.y
        for i in unsigned_range(0, scaled.row_count):
            w[i], y[i] = ratio * w[i], ratio * y[i]
    elif is_warm:
        scale_point(workspace, workspace.monitor.x, workspace.monitor.y, point.w, point.y)
    else:
        fill_vector(point.w, np.float64(0.0))
        fill_vector(point.y, np.float64(0.0))
    state.primal_scale = scaled.primal_scale
    keeps_factor &= not classify_rows(scaled, state)
    initialize_penalties(scaled, state)
    if start_kind == WARM_START_INFEASIBLE:
        _use_priority_penalties(workspace, state)
    initialize_iterate(scaled, state, is_warm, keeps_factor)
    if not keeps_factor:
        kkt_system.invalidate_factorization(solver)
        kkt_system.set_regularization(solver, np.float64(0.0), np.float64(0.0))


@entry
def _restart(workspace: Workspace, state: AdmmState, start_kind: int, is_continuation: bool) -> None:
    _initialize_state(workspace, state, start_kind, is_continuation)


@entry
def start(workspace: Workspace, state: AdmmState, stall_limit: int) -> int:
    """Initialise the iterate. A run without a stall limit is for a feasible problem, so it keeps hard rows hard."""
    update_scaling(workspace)
    if state.is_polishing:  # The last solve was stopped.
        cancel_polishing(state, workspace.kkt)
    is_foreign_iterate = workspace.iterate_owner not in (NO_OWNER, workspace.context.method)
    state.follows_fallback = is_foreign_iterate and workspace.start_kind != COLD_START
    # Conjugate gradients cannot solve the ill-conditioned systems of polishing, and the multipliers of an auxiliary
    # problem should be strictly complementary, which those of a vertex are not.
    may_polish = workspace.kkt.system.back_end != CG and stall_limit != STALL_LIMIT_NONE
    state.uses_decisions = may_polish and state.weights.rule != FIXED
    _restart(workspace, state, workspace.start_kind, claim_iterate(workspace))
    if stall_limit == STALL_LIMIT_NONE:
        disable_elastic_penalties(workspace, state)
    return 0


@kernel
def has_run_stalled(state: AdmmState, stall_limit: int) -> bool:
    is_short = stall_limit == STALL_LIMIT_SHORT or state.objective_weight == 0.0
    if state.weights.rule == FIXED:
        criterion = options.FIXED_RHO_SHORT_STALL if is_short else options.FIXED_RHO_LONG_STALL
    else:
        criterion = options.SHORT_STALL if is_short else options.LONG_STALL
    return has_stalled(state.stall_detector, criterion)


@kernel
def _get_target_merit(workspace: Workspace, state: AdmmState) -> float:
    if state.objective_weight == 0.0:
        return OPTIONS.violation_tolerance
    return workspace.monitor.termination_check_threshold


@kernel
def _estimate_steps_per_factorization(workspace: Workspace) -> float:
    system, row_count = workspace.kkt.system, workspace.scaled.row_count
    return estimate_admm_round_work(system.factor_work, row_count) / estimate_admm_step_work(
        system.solve_work, row_count
    )


@kernel
def should_reuse_factorization(workspace: Workspace, state: AdmmState) -> bool:
    """Return True if more rounds on this factor should converge sooner than a new factor would."""
    factorization_rounds = _estimate_steps_per_factorization(workspace) / state.step_count
    round_count = clip(OPTIONS.reuse_round_offset + factorization_rounds, 1.0, OPTIONS.max_reuse_rounds)
    half_round_rate = min(state.step_residual / state.mid_round_residual, 1.0)
    return state.merit * half_round_rate ** (2.0 * round_count) < _get_target_merit(workspace, state)


@kernel
def _is_inherited_factor_outdated(workspace: Workspace, state: AdmmState, previous_residual: float) -> bool:
    """Return True if the previous solve's factor converges too slowly. It suits a problem at once or not at all."""
    if not (state.is_factor_inherited and state.step_index > 1):
        return False
    step_count = OPTIONS.inherited_step_offset + _estimate_steps_per_factorization(workspace)
    rate = min(state.step_residual / previous_residual, 1.0)
    predicted_residual = state.step_residual * rate ** min(step_count, OPTIONS.max_inherited_steps)
    return predicted_residual > _get_target_merit(workspace, state)


@kernel
def _begin_violation_phase(workspace: Workspace, state: AdmmState) -> None:
    """Continue from the elastic solution without the objective. The P in the factor becomes a proximal term.

    If x has the least violation it stays in place, and y converges to a certificate of infeasibility.
    """
    scaled = workspace.scaled
    for i in unsigned_range(scaled.n, scaled.row_count):
        if scaled.penalty[i] < np.inf:
            state.mu[i] = state.point.y[i] = 0.0
    state.objective_weight = 0.0
    evaluate_point(scaled.P, scaled.C, scaled.q, state.objective_weight, state.point)
    reset_progress(state)
    state.step_count = state.relaxation.size
    if state.has_polished and _may_polish(workspace, state):
        begin_polishing(state, workspace.kkt)


@kernel
def _end_violation_phase(workspace: Workspace, state: AdmmState) -> int:
    if state.merit <= OPTIONS.max_feasibility_residual:
        unscale_multipliers(workspace, state.point.y, workspace.violation_multipliers)
        return ELASTIC_SOLVED
    # The penalties were too small to be exact, so the problem may well be feasible.
    _restart(workspace, state, WARM_START, False)
    disable_elastic_penalties(workspace, state)
    reset_monitor(workspace.monitor)
    return PAUSED


@entry
def _update_rho(workspace: Workspace, state: AdmmState) -> None:
    """Set the parameters of an ordinary round. The first round keeps the initial ones."""
    row_count, context = workspace.scaled.row_count, workspace.context
    if state.is_polishing:
        cancel_polishing(state, workspace.kkt)
    if state.has_completed_round:
        update_parameters(workspace.scaled, state)
        context.work += estimate_admm_round_work(0.0, row_count) if state.weights.rule == LEARNED else 0.0
    context.work += estimate_admm_step_work(0.0, row_count)
    kkt_system.invalidate_factorization(workspace.kkt)


@kernel
def _evaluate_decisions(workspace: Workspace, state: AdmmState, can_keep_factor: bool) -> tuple[bool, bool]:
    target_merit, step_count = _get_target_merit(workspace, state), _estimate_steps_per_factorization(workspace)
    return evaluate_decisions(workspace.scaled, state, target_merit, step_count, can_keep_factor)


@kernel
def _may_polish(workspace: Workspace, state: AdmmState) -> bool:
    """The iteration limit must not interrupt polishing, or a sequence of short solves could make no progress."""
    context = workspace.context
    return state.uses_decisions and context.iterations + OPTIONS.max_polishing_steps < context.max_iterations


@kernel
def _prepare_initial_round(workspace: Workspace, state: AdmmState) -> None:
    state.is_initial_round_pending, should_polish = False, state.has_polished  # The same active set costs one step.
    if state.uses_decisions:
        should_polish |= _evaluate_decisions(workspace, state, state.is_factor_inherited or state.has_polished)[0]
    if should_polish and _may_polish(workspace, state):
        state.is_factor_inherited = False
        begin_polishing(state, workspace.kkt)
    elif state.has_polished:
        kkt_system.invalidate_factorization(workspace.kkt)
    if not state.is_warm:
        kkt_system.load_initial_factorization(workspace.kkt, state.rho, workspace.context.method)


@kernel
def finish_round(workspace: Workspace, state: AdmmState, stall_limit: int) -> int:
    """Test the iterate, and set the parameters of the next round. Return `PAUSED` to continue."""
    scaled, monitor = workspace.scaled, workspace.monitor
    was_cut_short = state.is_polishing or state.step_index < state.step_count and not state.is_factor_outdated
    compute_round_residuals(scaled, state, workspace.kkt)
    workspace.context.work += estimate_iterate_test_work(scaled.row_count)
    if not state.merit < OPTIONS.max_merit:
        return NUMERICAL_ERROR
    is_stalled = has_run_stalled(state, stall_limit) and not state.is_frozen
    is_converged = should_polish = False
    if state.objective_weight == 0.0:
        has_moved = state.merit > OPTIONS.max_feasibility_residual
        if state.merit < OPTIONS.violation_tolerance or is_stalled or has_moved:
            return _end_violation_phase(workspace, state)
    else:
        set_elastic_mode(monitor, state.has_saturated_row and state.penalty_parameter > 0.0)
        is_converged = submit_scaled_iterate(workspace, state.point, state.merit, OPTIONS.max_refinement_rounds)
    keeps_factor = (
        not is_converged
        and state.merit_reduction < OPTIONS.max_reuse_reduction
        and (was_cut_short or not state.is_factor_outdated and should_reuse_factorization(workspace, state))
    )
    if state.uses_decisions and state.objective_weight > 0.0 and not (is_converged or state.is_frozen):
        should_polish, should_fall_back = _evaluate_decisions(workspace, state, keeps_factor)
        if stall_limit == STALL_LIMIT_SHORT:
            is_stalled = should_fall_back
    if is_converged or is_stalled and stall_limit != STALL_LIMIT_NONE:
        if not (has_passed(monitor) and monitor.check.is_elastic):
            return SOLVED if has_passed(monitor) else STALLED
        _begin_violation_phase(workspace, state)
        return PAUSED
    if is_stalled:
        freeze_parameters(scaled, state)
        kkt_system.invalidate_factorization(workspace.kkt)
    has_working_penalties = state.penalty_parameter == 0.0 and state.stall_detector.iteration_count > 1
    if has_working_penalties and should_use_priority_penalties(state.has_saturated_row, state.merit_reduction):
        _use_priority_penalties(workspace, state)
        reset_progress(state)
    state.is_factor_inherited = state.is_factor_outdated = False
    if state.is_frozen or state.weights.rule == FIXED:
        return PAUSED
    if (should_polish or keeps_factor and state.has_polished) and _may_polish(workspace, state):
        begin_polishing(state, workspace.kkt)
    elif state.has_polished or not keeps_factor:
        _update_rho(workspace, state)
    return PAUSED


@kernel
def _run_rounds(workspace: Workspace, state: AdmmState, stall_limit: int) -> int:
    scaled, solver, context = workspace.scaled, workspace.kkt, workspace.context
    while not is_at_iteration_limit(context):
        if state.is_initial_round_pending:
            _prepare_initial_round(workspace, state)
        if solver.owner != context.method:
            may_regularize = state.may_regularize and not state.is_polishing
            if not kkt_system.factorize(solver, state.rho, context.method, may_regularize):
                if not state.is_polishing:
                    return NUMERICAL_ERROR
                _update_rho(workspace, state)
            if should_pause(context, to_bool(False)):
                return PAUSED
            continue
        previous_residual = state.step_residual if state.step_index else state.merit
        take_step(scaled, state, solver)
        context.iterations += 1
        context.work += estimate_admm_step_work(0.0, scaled.row_count)
        state.is_factor_outdated = _is_inherited_factor_outdated(workspace, state, previous_residual)
        is_round_complete = state.step_residual < _get_target_merit(workspace, state)
        if not state.is_polishing:
            is_round_complete |= (
                state.step_index >= state.step_count or state.is_factor_outdated or is_at_iteration_limit(context)
            )
        elif not is_round_complete:
            context.work += estimate_admm_step_work(0.0, scaled.row_count)
            if not continue_polishing(state, solver, previous_residual):
                _update_rho(workspace, state)
        outcome = finish_round(workspace, state, stall_limit) if is_round_complete else PAUSED
        if outcome != PAUSED:
            return outcome
        if should_pause(context, is_round_complete):
            return PAUSED
    return ITERATION_LIMIT


@entry
def run(workspace: Workspace, state: AdmmState, stall_limit: int) -> int:
    """Take rounds until the work limit or a final outcome."""
    return _run_rounds(workspace, state, stall_limit)
