"""A proximal interior-point method on the elastic problem, with Mehrotra's and Gondzio's correctors."""

import numpy as np

from flexqp._jit.arrays import to_bool, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import erase_type
from flexqp.data.vectors import compute_infinity_norm
from flexqp.qp import kkt_system
from flexqp.qp.context import (
    ITERATION_LIMIT,
    NUMERICAL_ERROR,
    PAUSED,
    SOLVED,
    STALLED,
    is_at_iteration_limit,
    should_pause,
)
from flexqp.qp.cost_model import estimate_ipm_iteration_work
from flexqp.qp.ipm import direction
from flexqp.qp.ipm.options import CONVERGED_STALL, LONG_STALL, OPTIONS, SHORT_STALL
from flexqp.qp.ipm.state import InteriorPointState, allocate_sides, initialize_cold, initialize_warm, recenter_iterate
from flexqp.qp.kkt_system import KKTSolver
from flexqp.qp.options import STALL_LIMIT_SHORT
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem, create_point, evaluate_scaled_point
from flexqp.qp.termination.monitor import disable_elastic_mode, has_passed
from flexqp.qp.termination.stall import create_stall_detector, has_stalled, record_merit, reset_stall_detector
from flexqp.qp.workspace import (
    Workspace,
    claim_iterate,
    scale_point,
    store_method_state,
    submit_scaled_iterate,
    update_scaling,
)


@entry
def create_state(workspace: Workspace) -> int:
    state, row_count = InteriorPointState(), workspace.problem.lower.size
    state.point, state.rho = create_point(workspace.problem.q.size, row_count), np.empty(row_count)
    state.stall_detector = create_stall_detector()
    store_method_state(workspace, erase_type(state))
    return 0


@entry
def start(workspace: Workspace, state: InteriorPointState, stall_limit: int) -> int:
    """Start near another method's best iterate if `stall_limit` is short, and otherwise at a least-squares point."""
    update_scaling(workspace)
    claim_iterate(workspace)
    scaled, monitor, solver = workspace.scaled, workspace.monitor, workspace.kkt
    disable_elastic_mode(monitor)
    allocate_sides(scaled, state)
    state.recentering_count = state.regularization_increase_count = 0
    state.uses_extended_precision = False
    scale_point(workspace, monitor.x, monitor.y, state.point.w, state.point.y)
    is_bounded = compute_infinity_norm(state.point.y) < OPTIONS.max_warm_start_multiplier
    if stall_limit == STALL_LIMIT_SHORT and monitor.score < OPTIONS.max_warm_start_merit and is_bounded:
        initialize_warm(scaled, state)
    else:
        initialize_cold(scaled, state, solver)
    kkt_system.set_regularization(solver, OPTIONS.initial_regularization, OPTIONS.initial_regularization)
    return 0


@kernel
def _compute_residuals(scaled: ScaledProblem, state: InteriorPointState) -> float:
    """Assemble y from the sides, compute the residuals and their norms, and return the merit."""
    w, y, residual, Px, q = state.point.w, state.point.y, state.point.residual, state.point.Px, scaled.q
    row, sign, bound, slack, dual, distance = (
        state.row,
        state.sign,
        state.bound,
        state.slack,
        state.dual,
        state.distance,
    )
    elastic_slack, elastic_dual = state.elastic_slack, state.elastic_dual
    for s in unsigned_range(0, row.size):
        y[row[s]] = 0.0
    for s in unsigned_range(0, row.size):
        y[row[s]] += sign[s] * dual[s]
    evaluate_scaled_point(scaled, state.point)
    primal_residual = dual_residual = complementarity = objective = 0.0
    primal_norm = gradient_norm = primal_gap = dual_gap = 0.0
    for s in unsigned_range(0, row.size):
        distance[s] = sign[s] * (bound[s] - w[row[s]])
        side_residual = slack[s] - elastic_slack[s] - distance[s]
        primal_residual = max(primal_residual, abs(side_residual) - OPTIONS.slack_rounding_error * slack[s])
        primal_gap += side_residual * dual[s]
        complementarity += slack[s] * dual[s] + elastic_slack[s] * elastic_dual[s]
    for s in unsigned_range(state.hard_count, row.size):
        objective += scaled.penalty[row[s]] * elastic_slack[s]
    for i in state.equality_rows:
        primal_residual = max(primal_residual, abs(w[i] - scaled.upper[i]))
        primal_gap += (w[i] - scaled.upper[i]) * y[i]
    for j in unsigned_range(0, scaled.n):
        dual_residual, dual_gap = max(dual_residual, abs(residual[j])), dual_gap + w[j] * residual[j]
        objective += w[j] * (0.5 * Px[j] + q[j])
        primal_norm, gradient_norm = max(primal_norm, abs(w[j])), max(gradient_norm, max(abs(Px[j]), abs(y[j])))
    state.primal_residual, state.dual_residual = primal_residual, dual_residual
    state.barrier_parameter = complementarity / max(2 * row.size - state.hard_count, 1)
    state.primal_norm, state.gradient_norm = 1.0 + primal_norm, 1.0 + gradient_norm
    state.objective_norm, state.residual_gap = 1.0 + abs(objective), abs(primal_gap) + abs(dual_gap)
    if not np.isfinite(objective + complementarity + state.residual_gap):
        return np.inf
    relative_gap = (complementarity + state.residual_gap) / state.objective_norm
    return max(primal_residual / state.primal_norm, dual_residual / state.gradient_norm, relative_gap)


@kernel
def _is_diverging(scaled: ScaledProblem, state: InteriorPointState) -> bool:
    """Return True if y resembles a certificate of infeasibility, or x a ray. The driver looks for the evidence."""
    w, y, residual, Px, q = state.point.w, state.point.y, state.point.residual, state.point.Px, scaled.q
    sign, dual, bound = state.sign, state.dual, state.bound
    support = certificate_residual = slope = curvature = 0.0
    for s in unsigned_range(0, state.row.size):
        support += sign[s] * dual[s] * bound[s]
    for i in state.equality_rows:
        support += y[i] * scaled.upper[i]
    for j in unsigned_range(0, scaled.n):
        certificate_residual += abs(residual[j] - Px[j] - q[j]) * (1.0 + abs(w[j]))
        slope, curvature = slope + q[j] * w[j], curvature + Px[j] * w[j]
    if -support > OPTIONS.infeasibility_ratio * certificate_residual + 1.0:
        return True
    return state.primal_norm > OPTIONS.max_primal_norm and curvature < -OPTIONS.max_ray_curvature * slope


@kernel
def _reduce_regularization(scaled: ScaledProblem, state: InteriorPointState, solver: KKTSolver, merit: float) -> None:
    """Lower sigma and delta until the residuals that they cause in a step are small relative to `merit`."""
    w, y, dw, dy = state.point.w, state.point.y, solver.dw, solver.dy
    x_step = y_step = x_gap = y_gap = 0.0
    for j in unsigned_range(0, scaled.n):
        x_step, x_gap = max(x_step, abs(dw[j])), x_gap + w[j] * dw[j]
    for i in unsigned_range(0, scaled.row_count):
        y_step, y_gap = max(y_step, abs(dy[i])), y_gap + y[i] * dy[i]
    allowed_error, reduction = OPTIONS.regularization_error_fraction * merit, OPTIONS.max_regularization_reduction
    sigma = allowed_error / max(x_step / state.gradient_norm, abs(x_gap) / state.objective_norm)
    delta = allowed_error / max(y_step / state.primal_norm, abs(y_gap) / state.objective_norm)
    sigma = clip(sigma, max(reduction * solver.sigma, OPTIONS.min_regularization), solver.sigma)
    delta = clip(delta, max(reduction * solver.delta, OPTIONS.min_regularization), solver.delta)
    kkt_system.set_regularization(solver, sigma, delta)


@kernel
def _choose_barrier_parameter(state: InteriorPointState, primal_step: float, dual_step: float) -> float:
    """Apply Mehrotra's rule to the step lengths of the predictor."""
    current = state.barrier_parameter
    reduction = min(direction.predict_barrier_parameter(state, primal_step, dual_step) / current, 1.0)
    floor = min(
        OPTIONS.min_barrier_gap_ratio * state.residual_gap / state.row.size, OPTIONS.max_barrier_floor * current
    )
    return max(current * reduction**3, floor)


@kernel
def _take_step(scaled: ScaledProblem, state: InteriorPointState, solver: KKTSolver, merit: float) -> bool:
    """Take a predictor-corrector step, or raise the regularisation instead. Return False if that is at its limit."""
    direction.compute_row_weights(state)
    if state.uses_extended_precision:
        has_wrong_inertia = not kkt_system.try_factorize_extended(solver, state.rho)
    else:
        has_wrong_inertia = not kkt_system.try_factorize(solver, state.rho)
    boundary_fraction = clip(1.0 - merit, OPTIONS.min_boundary_fraction, OPTIONS.max_boundary_fraction)
    barrier_parameter = second_order_weight = primal_step = dual_step = 0.0
    for stage in range(2 + OPTIONS.max_correctors):
        is_predictor, is_centrality_corrector = stage == 0, stage >= 2
        if not is_centrality_corrector:
            direction.set_mehrotra_targets(state, barrier_parameter, second_order_weight)
        elif min(primal_step, dual_step) < OPTIONS.corrector_step_target:
            direction.copy_direction(state, solver, to_bool(False))
            factor, increment = OPTIONS.corrector_step_factor, OPTIONS.corrector_step_increment
            trial_steps = min(factor * primal_step + increment, 1.0), min(factor * dual_step + increment, 1.0)
            direction.add_gondzio_targets(state, barrier_parameter, trial_steps[0], trial_steps[1])
        else:
            break
        is_usable = direction.compute_direction(scaled, state, solver, not is_predictor or has_wrong_inertia)
        if not (is_centrality_corrector or is_usable) and (has_wrong_inertia or solver.sigma < OPTIONS.max_retry_sigma):
            state.regularization_increase_count += 1
            return kkt_system.increase_regularization(solver)
        steps = direction.compute_step_lengths(state, 1.0 if is_predictor else boundary_fraction)
        is_improvement = is_usable and steps[0] * steps[1] > OPTIONS.min_corrector_gain * primal_step * dual_step
        if is_centrality_corrector and not is_improvement:
            direction.copy_direction(state, solver, to_bool(True))
            break
        primal_step, dual_step = steps
        if is_predictor and state.row.size:
            barrier_parameter = _choose_barrier_parameter(state, primal_step, dual_step)
            second_order_weight = min(1.0, min(primal_step, dual_step) / OPTIONS.second_order_step)
    direction.apply_step(state, solver, primal_step, dual_step)
    _reduce_regularization(scaled, state, solver, merit)
    state.short_step_count = state.short_step_count + 1 if max(primal_step, dual_step) < OPTIONS.short_step else 0
    return True


@kernel
def _update_precision(workspace: Workspace, state: InteriorPointState) -> None:
    """Switch to extended precision if rounding errors have repeatedly forced the regularisation up."""
    solver, maximum = workspace.kkt, OPTIONS.extended_regularization
    if state.regularization_increase_count > OPTIONS.max_regularization_increases and not state.uses_extended_precision:
        if kkt_system.enable_extended_precision(solver, workspace.scaled, workspace.options.max_factor_entries):
            state.uses_extended_precision = True
            kkt_system.set_regularization(solver, min(solver.sigma, maximum), min(solver.delta, maximum))
            reset_stall_detector(state.stall_detector)


@kernel
def _is_stalled(scaled: ScaledProblem, state: InteriorPointState, stall_limit: int) -> bool:
    detector = state.stall_detector
    criterion = SHORT_STALL if stall_limit == STALL_LIMIT_SHORT else LONG_STALL
    if has_stalled(detector, CONVERGED_STALL if detector.best_merit < OPTIONS.converged_merit else criterion):
        return True
    return stall_limit == STALL_LIMIT_SHORT and _is_diverging(scaled, state)


@kernel
def _iterate(workspace: Workspace, state: InteriorPointState, stall_limit: int) -> int:
    scaled, solver, context = workspace.scaled, workspace.kkt, workspace.context
    while True:
        if stall_limit != STALL_LIMIT_SHORT:
            _update_precision(workspace, state)
        merit = _compute_residuals(scaled, state)
        record_merit(state.stall_detector, merit)
        if submit_scaled_iterate(workspace, state.point, merit, OPTIONS.max_refinement_iterations):
            return SOLVED
        if is_at_iteration_limit(context):
            return ITERATION_LIMIT
        if not merit < np.inf or _is_stalled(scaled, state, stall_limit):
            return STALLED
        if state.short_step_count >= OPTIONS.max_short_steps and state.recentering_count < OPTIONS.max_recenterings:
            if state.primal_norm > OPTIONS.far_solution_ratio * state.initial_slack:
                recenter_iterate(scaled, state, state.primal_norm, state.initial_dual)
            else:
                recenter_iterate(
                    scaled, state, state.initial_slack, OPTIONS.dual_recentering_factor * state.initial_dual
                )
            state.recentering_count += 1
            continue
        if not _take_step(scaled, state, solver, merit):
            return NUMERICAL_ERROR
        context.iterations += 1
        context.work += estimate_ipm_iteration_work(0.0, 0.0, scaled.row_count)
        if should_pause(context, to_bool(True)):
            return PAUSED


@entry
def run(workspace: Workspace, state: InteriorPointState, stall_limit: int) -> int:
    """Iterate until the work limit or a final outcome. With a short `stall_limit`, divergence counts as a stall."""
    outcome = _iterate(workspace, state, stall_limit)
    return SOLVED if outcome != PAUSED and has_passed(workspace.monitor) else outcome
