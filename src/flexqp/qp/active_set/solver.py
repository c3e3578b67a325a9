"""A dense dual active-set method on the elastic problem.

A pass computes the residuals of the current point, removes them on the working set, and then adds violated rows until
there are none. Further passes are iterative refinement, or proximal iterations if P is singular.
"""

import numpy as np

from flexqp._jit.arrays import to_bool, to_signed, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import erase_type
from flexqp._jit.simd import get_pointer
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import compute_squared_norm, copy_vector, fill_vector
from flexqp.qp import cost_model
from flexqp.qp.active_set import priorities, steps
from flexqp.qp.active_set.options import OPTIONS
from flexqp.qp.active_set.state import ActiveSetState, create_active_set_state, update_allowed_values
from flexqp.qp.context import (
    CONFLICT_DETECTED,
    ELASTIC_SOLVED,
    ITERATION_LIMIT,
    NUMERICAL_ERROR,
    PAUSED,
    SOLVED,
    STALLED,
    is_at_iteration_limit,
    should_pause,
)
from flexqp.qp.options import AUTOMATIC_METHOD, STALL_LIMIT_SHORT
from flexqp.qp.preprocessing.hessian_factor import HessianFactor, transform_gradient
from flexqp.qp.preprocessing.scaled_problem import evaluate_point
from flexqp.qp.termination.monitor import has_passed, set_elastic_mode, update_best_and_check_termination
from flexqp.qp.workspace import (
    COLD_START,
    WARM_START_INFEASIBLE,
    Workspace,
    claim_iterate,
    regularize_hessian_factor,
    store_method_state,
    update_hessian_factor,
    update_scaling,
)


@entry
def create_state(workspace: Workspace) -> int:
    state = create_active_set_state(workspace.problem.q.size, workspace.problem.lower.size)
    store_method_state(workspace, erase_type(state))
    return 0


@kernel
def _clear_working_set(state: ActiveSetState) -> None:
    state.working_set.size = 0
    fill_vector(state.side, np.float64(0.0))


@kernel
def _load_best_iterate(workspace: Workspace, state: ActiveSetState) -> None:
    """Start from a point of another method. A multiplier counts only if its row is about at its bound or beyond."""
    problem, point = workspace.problem, state.point
    copy_vector(workspace.monitor.x, point.w)
    copy_vector(workspace.monitor.y, point.y)
    evaluate_point(problem.P, problem.C, problem.q, np.float64(1.0), point)
    max_multiplier = 0.0
    for i in unsigned_range(0, point.y.size):
        max_multiplier = max(max_multiplier, abs(point.y[i]))
    for i in unsigned_range(0, point.y.size):
        if abs(point.y[i]) < OPTIONS.warm_start_dependence_tolerance * max_multiplier:
            point.y[i] = 0.0


@kernel
def _initialize_state(workspace: Workspace, state: ActiveSetState) -> None:
    problem, point, is_continuation = workspace.problem, state.point, claim_iterate(workspace)
    y, mu, side, lower, upper = point.y, state.mu, state.side, problem.lower, problem.upper
    state.is_pass_running, state.is_at_origin = False, workspace.start_kind == COLD_START
    state.pass_count = state.penalty_increase_count = state.iteration_count = 0
    state.work = state.regularization = 0.0
    fill_vector(state.pending_step, np.float64(0.0))
    keeps_penalties = is_continuation and workspace.start_kind == WARM_START_INFEASIBLE
    if not is_continuation:
        _clear_working_set(state)
    if state.is_at_origin:
        fill_vector(point.w, np.float64(0.0))
        fill_vector(y, np.float64(0.0))
    elif not is_continuation:
        _load_best_iterate(workspace, state)
    if keeps_penalties and state.penalty_parameter < np.inf:
        for i in unsigned_range(0, y.size):
            mu[i] = problem.penalty[i] if problem.penalty[i] < np.inf or i < problem.q.size else mu[i]
        priorities.set_penalties(problem, state, state.penalty_parameter, state.next_top_weight)
    else:
        copy_vector(problem.penalty, mu)
        state.penalty_parameter = state.top_weight = np.inf
    if state.is_at_origin:
        return
    is_working_set_valid = True
    for i in unsigned_range(0, y.size):  # The bounds and the penalties may have changed.
        y[i] = clip(y[i], -mu[i] if lower[i] > -np.inf else 0.0, mu[i] if upper[i] < np.inf else 0.0)
        y[i] = y[i] if abs(y[i]) < np.inf else 0.0
        if side[i] != 0.0:
            side[i] = side[i] if y[i] == 0.0 else np.sign(y[i])
            is_working_set_valid &= abs(upper[i] if side[i] > 0.0 else lower[i]) < np.inf
    if not is_working_set_valid:
        _clear_working_set(state)


@entry
def start(workspace: Workspace, state: ActiveSetState, stall_limit: int) -> int:
    """Initialise the multipliers. A warm start keeps the working set, and its factor if the matrices are the same."""
    _initialize_state(workspace, state)
    return 0


@entry
def _regularize_hessian(workspace: Workspace, state: ActiveSetState) -> bool:
    """Factorise a singular P with a proximal term, which shrinks as the passes go on. Return False on failure."""
    reduction_count = state.pass_count // OPTIONS.passes_per_regularization
    regularization = OPTIONS.initial_regularization * OPTIONS.regularization_reduction**reduction_count
    regularization = max(regularization, OPTIONS.min_regularization)
    if regularization == state.regularization:
        return True
    state.regularization = regularization
    while not regularize_hessian_factor(workspace, regularization):
        regularization /= OPTIONS.regularization_reduction
        if regularization > 1.0:
            return False
    return True


@kernel
def _compute_newton_rhs(problem: StandardForm, factor: HessianFactor, state: ActiveSetState) -> None:
    """Write `gradient` and `row_residual` for the current point."""
    point, working_set, residual = state.point, state.working_set, problem.q
    if not state.is_at_origin:
        evaluate_point(problem.P, problem.C, problem.q, np.float64(1.0), point)
        residual = point.residual
    transform_gradient(factor, get_pointer(residual, 0), factor.n, get_pointer(state.gradient, 0))
    for k in unsigned_range(0, working_set.size):
        row = working_set.rows[k]
        state.row_residual[k] = point.w[row] - (problem.upper[row] if state.side[row] > 0.0 else problem.lower[row])
    state.is_at_origin = False


@kernel
def _begin_pass(workspace: Workspace, state: ActiveSetState) -> bool:
    """Return False if P cannot be factorised."""
    if not (update_hessian_factor(workspace) or _regularize_hessian(workspace, state)):
        return False
    problem, factor = workspace.problem, workspace.hessian_factor
    if state.factor_version != factor.version or state.matrix_version != workspace.matrix_version:
        _clear_working_set(state)
        workspace.context.factorizations += 1
        state.factor_version, state.matrix_version = factor.version, workspace.matrix_version
    steps.complete_working_set(problem, factor, state)
    copy_vector(problem.lower, state.allowed_lower)
    copy_vector(problem.upper, state.allowed_upper)
    y, side = state.point.y, state.side
    for i in unsigned_range(0, y.size):
        if y[i] != 0.0 or side[i] != 0.0:
            update_allowed_values(problem, state, to_signed(i))
    _compute_newton_rhs(problem, factor, state)
    steps.take_newton_steps(problem, state)
    state.is_pass_running = True
    return True


@kernel
def _submit_iterate(workspace: Workspace, state: ActiveSetState, merit: float) -> bool:
    problem, candidate, w = workspace.problem, workspace.monitor.check.point, state.point.w
    for k in unsigned_range(0, state.working_set.size):
        row = state.working_set.rows[k]
        if row < problem.q.size:
            w[row] = problem.upper[row] if state.side[row] > 0.0 else problem.lower[row]
    if not np.isfinite(compute_squared_norm(w)):
        return False
    copy_vector(w[: problem.q.size], candidate.w)
    copy_vector(state.point.y, candidate.y)
    if state.pass_count == 1:  # A row whose terms are all rounding errors would fail the relative test.
        unit, rounding_error = workspace.hessian_factor.column_unit, OPTIONS.zero_tolerance * state.step_norm
        for j in unsigned_range(0, problem.q.size):
            candidate.w[j] = w[j] if abs(w[j]) > rounding_error * unit[j] else 0.0
    return update_best_and_check_termination(workspace.monitor, problem, merit, OPTIONS.max_refinement_passes)


@kernel
def _move_to_limit(workspace: Workspace, state: ActiveSetState, violation_gradient_norm: float) -> None:
    """Recompute x without the large terms in t, then choose a small t that is still exact."""
    problem, factor, derivative = workspace.problem, workspace.hessian_factor, workspace.violation_multipliers
    y, old_parameter = state.point.y, state.penalty_parameter
    for i in unsigned_range(0, y.size):
        if derivative[i] != 0.0:
            y[i] = 0.0
    _compute_newton_rhs(problem, factor, state)
    balanced_parameter = np.sqrt(compute_squared_norm(state.gradient)) / violation_gradient_norm
    steps.compute_newton_direction(state)
    copy_vector(state.direction, state.pending_step)
    steps.apply_pending_step(factor, state)
    steps.move_multipliers(state, np.float64(1.0))
    exact_parameter = OPTIONS.penalty_margin * priorities.find_smallest_exact_parameter(
        problem, state, to_bool(False), y, np.float64(0.0), derivative
    )
    parameter = min(max(exact_parameter, balanced_parameter), old_parameter)
    priorities.set_penalties(problem, state, parameter if parameter > 0.0 else old_parameter, state.top_weight)
    for i in unsigned_range(0, y.size):
        if derivative[i] != 0.0:
            is_violated = state.side[i] == 0.0
            y[i] = (
                np.sign(derivative[i]) * state.mu[i] if is_violated else y[i] + state.penalty_parameter * derivative[i]
            )
    copy_vector(state.mu, workspace.monitor.check.elastic_penalty)


@kernel
def _advance_top_weight(workspace: Workspace, state: ActiveSetState) -> bool:
    """Return True if the weight of the rows of infinite priority has reached its limit, and otherwise raise it."""
    problem, derivative, weight = workspace.problem, workspace.top_level_multipliers, state.top_weight
    state.next_top_weight, max_priority = weight, priorities.find_max_priority(problem)
    if weight == np.inf or max_priority == 0.0:
        return True
    is_at_limit, _ = priorities.compute_limit_multipliers(
        problem, workspace.hessian_factor, state, to_bool(True), derivative
    )
    if is_at_limit:
        exact_weight = priorities.find_smallest_exact_parameter(
            problem, state, to_bool(True), workspace.violation_multipliers, weight, derivative
        )
        state.next_top_weight = min(OPTIONS.penalty_margin * max(exact_weight, max_priority), weight)
    else:
        priorities.set_penalties(problem, state, state.penalty_parameter, OPTIONS.penalty_growth_factor * weight)
    return is_at_limit


@kernel
def _advance_to_limit(workspace: Workspace, state: ActiveSetState) -> tuple[bool, bool]:
    problem = workspace.problem
    is_at_limit, gradient_norm = priorities.compute_limit_multipliers(
        problem, workspace.hessian_factor, state, to_bool(False), workspace.violation_multipliers
    )
    if gradient_norm == 0.0:
        return False, False
    if not is_at_limit:
        priorities.set_penalties(
            problem, state, OPTIONS.penalty_growth_factor * state.penalty_parameter, state.top_weight
        )
    is_at_limit = is_at_limit and _advance_top_weight(workspace, state)
    if is_at_limit and state.pass_count:  # The last solution was not accurate enough.
        priorities.refine_limit_multipliers(problem, workspace.hessian_factor, state, workspace.violation_multipliers)
    if is_at_limit:
        old_parameter = state.penalty_parameter
        _move_to_limit(workspace, state, gradient_norm)
        is_at_limit = old_parameter <= OPTIONS.max_penalty_reduction * state.penalty_parameter
    state.penalty_increase_count += not is_at_limit
    return True, is_at_limit


@entry
def _advance_penalties(workspace: Workspace, state: ActiveSetState) -> tuple[bool, bool]:
    """Raise mu, or move to its limit. Return whether hard rows are violated, and whether the limit is reached."""
    return _advance_to_limit(workspace, state)


@kernel
def _is_conflict_below_tolerance(workspace: Workspace, state: ActiveSetState) -> bool:
    """Return True if the elastic solution satisfies the hard rows absolutely. It is then submitted as a solution."""
    problem, w, check = workspace.problem, state.point.w, workspace.monitor.check
    for i in unsigned_range(problem.q.size, w.size):
        if problem.penalty[i] == np.inf and max(problem.lower[i] - w[i], w[i] - problem.upper[i]) > check.eps_abs:
            return False
    update_scaling(workspace)
    set_elastic_mode(workspace.monitor, to_bool(False))
    check.uses_full_row_tolerance = True
    _submit_iterate(workspace, state, np.float64(0.0))
    return check.absolute_primal_error <= 1.0


@kernel
def _finish_pass(workspace: Workspace, state: ActiveSetState) -> int:
    """Test the point of a completed pass. Return `PAUSED` to take another."""
    monitor, is_elastic = workspace.monitor, False
    state.is_pass_running = False
    if state.penalty_parameter < np.inf:
        is_elastic, is_at_limit = _advance_penalties(workspace, state)
        if is_elastic and not is_at_limit:
            return PAUSED if state.penalty_increase_count <= OPTIONS.max_penalty_increases else CONFLICT_DETECTED
    if is_elastic and _is_conflict_below_tolerance(workspace, state):
        return SOLVED if has_passed(monitor) else STALLED
    set_elastic_mode(monitor, is_elastic)
    if is_elastic:  # An earlier solution belongs to other penalties.
        monitor.score = np.inf
    if state.pass_count == 1:  # The purely relative test has failed, which zero rows of a solution can cause.
        update_scaling(workspace)
    state.pass_count += 1
    is_converged = _submit_iterate(workspace, state, np.float64(0.0))
    max_passes = OPTIONS.max_passes if monitor.check.is_strictly_convex else OPTIONS.max_proximal_passes
    if not is_converged and state.pass_count < max_passes:
        return PAUSED
    if has_passed(monitor):
        return ELASTIC_SOLVED if is_elastic else SOLVED
    return CONFLICT_DETECTED if is_elastic else STALLED


@kernel
def _account_iterations(workspace: Workspace, state: ActiveSetState, previous_count: int) -> float:
    """Add the iterations since `previous_count` to the counters. Return the work of a typical further one."""
    problem, context, count = workspace.problem, workspace.context, state.iteration_count - previous_count
    n = problem.q.size
    update_work = cost_model.estimate_working_set_update_work(n, state.working_set.size)
    pricing_work = cost_model.estimate_pricing_work(n, problem.lower.size, problem.C.value.size)
    context.iterations = min(context.iterations + count, context.max_iterations)
    context.work += count * update_work + pricing_work
    state.work += count * update_work + pricing_work
    return update_work + pricing_work


@kernel
def _iterate(workspace: Workspace, state: ActiveSetState, stall_limit: int) -> int:
    problem, context = workspace.problem, workspace.context
    max_work, max_iterations = np.inf, OPTIONS.max_iterations_per_row * problem.lower.size
    if stall_limit == STALL_LIMIT_SHORT and workspace.options.method == AUTOMATIC_METHOD:
        max_work = cost_model.predict_flexqp_work(
            problem.q.size, problem.C.rows, problem.P.value.size, problem.C.value.size
        )
    previous_count = state.iteration_count
    while True:
        if not (state.is_pass_running or _begin_pass(workspace, state)):
            return NUMERICAL_ERROR
        steps.update_row_values(problem, workspace.hessian_factor, state)
        row, violated_count = steps.find_most_violated_row(state)
        iteration_work = _account_iterations(workspace, state, previous_count)
        previous_count = state.iteration_count
        if row < 0:
            outcome = _finish_pass(workspace, state)
            if outcome != PAUSED:
                return outcome
            continue
        remaining_work = (
            min(violated_count, problem.q.size) * iteration_work * cost_model.COSTS.iterations_per_violation
        )
        work_factor = cost_model.COSTS.recovery_factor if state.penalty_parameter < np.inf else 1.0
        if (
            max(state.work / OPTIONS.overrun_factor, remaining_work) > work_factor * max_work
            or state.iteration_count > max_iterations
        ):
            return STALLED
        if is_at_iteration_limit(context) or should_pause(context, to_bool(False)):
            _submit_iterate(workspace, state, OPTIONS.unfinished_merit / (1.0 + state.work))
            return ITERATION_LIMIT if is_at_iteration_limit(context) else PAUSED
        multiplier = steps.add_violated_row(problem, workspace.hessian_factor, state, row)
        if multiplier != 0.0 and not priorities.relax_hard_rows(problem, state, row, multiplier):
            return CONFLICT_DETECTED


@entry
def run(workspace: Workspace, state: ActiveSetState, stall_limit: int) -> int:
    """Iterate until the work limit or a final outcome. A short `stall_limit` is the predicted work of FlexQP."""
    return _iterate(workspace, state, stall_limit)
