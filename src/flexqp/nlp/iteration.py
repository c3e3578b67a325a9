"""The SQP iteration: elastic subproblems and a line search in a funnel, as a compiled state machine.

`run_iteration` returns when its work limit is reached, and whenever the caller has to evaluate a model that compiled
code cannot (reverse communication). The next call resumes at the same point.
"""

import numpy as np

from flexqp._jit.arrays import Array2D, UInt32Vector, Vector, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import copy_vector
from flexqp.nlp import context as codes
from flexqp.nlp import scaling
from flexqp.nlp.context import CONTINUE, SQPContext, begin_phase, is_resumed
from flexqp.nlp.globalization import line_search, stall
from flexqp.nlp.globalization.penalty import Penalty, initialize_penalty, switch_to_priorities, write_row_penalties
from flexqp.nlp.globalization.steering import steer_before_step
from flexqp.nlp.hessian import quasi_newton
from flexqp.nlp.hessian.regularization import has_convex_bounded_model, reset_shift, update_shift
from flexqp.nlp.models.compiled import CompiledModel, evaluate_derivatives, evaluate_values
from flexqp.nlp.optimality import compute_metrics, create_metrics
from flexqp.nlp.options import LINE_SEARCH, STALL, SUBPROBLEM, TERMINATION
from flexqp.nlp.qp_solver import QPSolver
from flexqp.nlp.state import MULTIPLIERS, POINT, Patterns, State, compute_violation, create_state
from flexqp.nlp.subproblem import advance_subproblem, begin_subproblem, create_problem, create_subproblem
from flexqp.nlp.termination import check_iterate, is_objective_stationary
from flexqp.qp.context import PAUSED, STALLED


@entry
def create_problem_state(model: CompiledModel, patterns: Patterns, table: Array2D) -> tuple[State, StandardForm]:
    """Return the state, and the subproblem's data for `create_qp_solver`."""
    state = create_state(model, patterns, table)
    return state, create_problem(state)


@entry
def create_context(
    parts: tuple[State, StandardForm, QPSolver],
    outputs: tuple[Array2D, Vector],
    tolerances: tuple[float, float],
    groups: tuple[UInt32Vector, int],
    flags: tuple[bool, bool],
) -> SQPContext:
    """`groups` are the blocks of the quasi-Newton Hessian and their count, which is 0 if the model has a Hessian."""
    context, state = SQPContext(), parts[0]
    state.eps_abs, state.eps_rel = tolerances
    state.has_model_hessian = groups[1] == 0
    context.state, context.subproblem = state, create_subproblem(parts[1], parts[2])
    context.metrics, context.search = create_metrics(state.n), line_search.create_line_search()
    context.penalty, context.detector = Penalty(), stall.StallDetector()
    context.secant = quasi_newton.create_quasi_newton(groups[0], groups[1])
    context.log, context.report = outputs
    context.has_exact_hessian, context.records_subproblems = flags
    return context


@entry
def start_iteration(context: SQPContext, kind: int, max_iterations: int, factor: float) -> None:
    """Start from the point and the bounds in the table.

    `factor` is that of the initial penalty or, for RESTORATION_ONLY, of the inequalities. That kind and the
    later ones continue the last solve: they keep its counters and its best point.
    """
    state, subproblem = context.state, context.subproblem
    context.kind, context.max_iterations, context.penalty_factor = kind, max_iterations, factor
    scaling.load_problem(state)
    if kind < codes.RESTORATION_ONLY:
        context.iteration_count = context.restoration_count = context.initial_factorizations = 0
        context.retry_count = 0
        subproblem.qp.factorizations, context.has_conflict, context.last_shift = 0, False, 1.0
        context.best_violation = context.restoration_target = context.search.funnel.max_width = np.inf
        subproblem.qp.inequality_rho *= is_resumed(context)
    subproblem.is_warm = is_resumed(context)
    for i in unsigned_range(0, state.row_count):
        subproblem.is_warm |= state.y[i] != 0.0
        if kind != codes.RESTORATION_ONLY:
            state.row_size[i] = min(state.row_size[i], np.float64(kind >= codes.AFTER_RESTORATION))
    if kind == codes.RESTORATION_ONLY:
        switch_to_priorities(context.penalty, state)
        context.penalty.inequality_factor, context.restoration_target = factor, 0.0
    begin_phase(context, np.float64(kind != codes.RESTORATION_ONLY), np.float64(1.0))


@kernel
def _move_to_trial_point(context: SQPContext, length: float) -> None:
    state = context.state
    w, y, trial, step_y, state.objective = state.w, state.y, state.trial, state.step_y, state.trial_objective
    for i in unsigned_range(0, state.row_count):
        w[i], y[i] = trial[i], y[i] + length * (step_y[i] - y[i])
    context.is_saddle_excluded = False


@kernel
def _initialize_penalty(context: SQPContext, is_first_phase: bool) -> None:
    state, subproblem, gradient_norm = context.state, context.subproblem, context.metrics.gradient_norm
    is_cold = is_first_phase and state.has_model_hessian and not subproblem.is_warm
    reduces_inequality_penalty = is_cold and has_convex_bounded_model(subproblem.regularization, state, gradient_norm)
    initialize_penalty(context.penalty, state, context.penalty_factor * gradient_norm, reduces_inequality_penalty)


@entry
def _initialize_phase(context: SQPContext) -> None:
    """Accept the first point of a phase, or the point that a search along negative curvature has found."""
    state, metrics, subproblem = context.state, context.metrics, context.subproblem
    is_first = context.iteration_count == 0 and context.best_violation == np.inf
    scaling.read_derivatives(state)
    _move_to_trial_point(context, np.float64(0.0))
    if not state.has_model_hessian:
        quasi_newton.reset_hessian(context.secant, state, 0.0)
    if not state.objective_weight:
        write_row_penalties(context.penalty, state)
    metrics.objective_scale = 0.0
    compute_metrics(state, metrics)
    if not state.has_model_hessian:
        quasi_newton.reset_hessian(context.secant, state, metrics.gradient_norm / metrics.x_norm)
    if context.is_phase_start:
        reset_shift(
            subproblem.regularization,
            np.float64(not is_first and not (state.objective_weight and context.kind == codes.AFTER_CONFLICT)),
        )
        if state.objective_weight:
            _initialize_penalty(context, is_first)
    write_row_penalties(context.penalty, state)
    context.search.funnel.width = subproblem.scale_drift = np.inf
    stall.reset_stall_detector(context.detector)
    context.is_phase_start = context.has_new_step = context.has_multipliers = False
    context.unproductive_step_count = context.objective_step_count = context.refinement_count = 0


@kernel
def _begin_subproblem(context: SQPContext) -> None:
    state = context.state
    write_row_penalties(context.penalty, state)
    begin_subproblem(context.subproblem, state, state.step_y, context.metrics.gradient_norm)


@kernel
def _get_error(context: SQPContext) -> float:
    """Return the optimality error of the current phase, as a ratio to its tolerance."""
    return max(context.metrics.dual_error, context.state.objective_weight * context.metrics.primal_error)


@kernel
def _begin_iteration(context: SQPContext) -> None:
    """Choose the accuracy of the next subproblem, and start it."""
    state, subproblem = context.state, context.subproblem
    tolerance = max(state.eps_abs, state.eps_rel)
    largest = SUBPROBLEM.real_time_forcing_term if context.kind == codes.REAL_TIME else SUBPROBLEM.max_forcing_term
    is_slow = context.detector.idle_count > STALL.max_inexact_steps
    subproblem.forcing_term = 0.0 if is_slow else min(_get_error(context) * tolerance, largest)
    _begin_subproblem(context)


@kernel
def _solve_subproblem(context: SQPContext) -> int:
    state, subproblem = context.state, context.subproblem
    subproblem.checks_objective_residual = state.objective_weight > 0.0 and context.penalty.uses_priorities
    outcome = advance_subproblem(subproblem, state)
    if outcome == PAUSED:
        return CONTINUE
    if outcome == STALLED:
        context.detector.is_stalled, context.resume_point = True, codes.CHECK_ITERATE
        return CONTINUE
    if steer_before_step(context):
        _begin_subproblem(context)
        return CONTINUE
    is_elastic = subproblem.step.saturated_penalty > 0.0
    if state.objective_weight and not is_elastic and is_objective_stationary(context):
        for i in unsigned_range(0, state.row_count):  # The QP's multipliers come from the shift alone.
            state.step_y[i] = state.y[i] = 0.0
    is_restoration_step = not state.objective_weight or is_elastic and context.penalty.uses_priorities
    if state.objective_weight and is_restoration_step:  # A short step needs the curvature of the violated rows too.
        copy_vector(state.step_y, state.y)
    line_search.begin_search(context.search, state, context.metrics, subproblem.step, is_restoration_step)
    context.resume_point = codes.EVALUATE_TRIAL
    return codes.HAS_STEP if context.records_subproblems else CONTINUE


@kernel
def _log_iteration(context: SQPContext, length: float) -> None:
    state, metrics, qp = context.state, context.metrics, context.subproblem.qp
    row = context.log[int(context.report[codes.LOG_SIZE])]
    row[0], row[1], row[2], row[3] = state.objective, metrics.violation, metrics.stationarity, length
    row[4], row[5] = context.last_shift, context.penalty.parameter if state.objective_weight else np.inf
    row[6], row[7] = qp.factorizations - context.initial_factorizations, qp.is_interior
    context.report[codes.LOG_SIZE] += 1
    context.iteration_count, context.initial_factorizations = context.iteration_count + 1, qp.factorizations


@entry
def _end_iteration(context: SQPContext, length: float) -> None:
    """Take `length` of the step, which is zero if the line search has failed, and update the parameters."""
    state, metrics, subproblem = context.state, context.metrics, context.subproblem
    if length:
        line_search.finish_search(context.search)
        if not state.has_model_hessian:
            quasi_newton.record_previous_point(context.secant, state)
        scaling.read_derivatives(state)
        _move_to_trial_point(context, length)
        compute_metrics(state, metrics)
        if not state.has_model_hessian:
            quasi_newton.update_hessian(context.secant, state)
    context.last_shift, context.has_new_step, context.has_multipliers = subproblem.regularization.shift, True, True
    update_shift(subproblem.regularization, length)
    step = subproblem.step
    has_moved = step.relative_norm * length > TERMINATION.rounding_error
    if not state.objective_weight:
        has_moved &= step.predicted_reduction > STALL.negligible_reduction * step.penalty_before
    cost = state.objective_weight * (state.objective + metrics.soft_cost)
    violation = metrics.violation if state.objective_weight else metrics.penalty_cost
    stall.record_iterate(
        context.detector, _get_error(context), cost, violation * (metrics.primal_error > 1.0), has_moved
    )
    _log_iteration(context, length)


@kernel
def _reject_trial_point(context: SQPContext) -> int:
    if context.is_phase_start:
        return codes.UNDEFINED_START if context.best_violation == np.inf else codes.INACCURATE
    context.resume_point = codes.EVALUATE_TRIAL
    if not line_search.backtrack(context.search, context.state):
        if context.search.step_kind != line_search.CURVATURE_STEP:
            _end_iteration(context, 0.0)
        context.resume_point = codes.CHECK_ITERATE
    return CONTINUE


@kernel
def _end_real_time_step(context: SQPContext) -> bool:
    """Accept the trial point of a real-time step without its derivatives, if its violation excludes optimality."""
    state, search = context.state, context.search
    if context.kind != codes.REAL_TIME or context.is_phase_start or context.has_conflict or context.iteration_count:
        return False
    if not state.objective_weight or search.step_kind == line_search.CURVATURE_STEP:
        return False
    violation = 0.0
    for i in unsigned_range(state.n, state.row_count):
        violation += compute_violation(state.trial[i], state.lower[i], state.upper[i]) * (
            state.soft_penalty[i] == np.inf
        )
    if violation <= TERMINATION.infeasibility_margin * state.eps_abs:
        return False
    _move_to_trial_point(context, search.length)
    context.metrics.violation, context.metrics.stationarity = violation, np.inf
    context.last_shift = context.subproblem.regularization.shift
    _log_iteration(context, search.length)
    return True


@kernel
def _check_values(context: SQPContext) -> int:
    state, search = context.state, context.search
    if not scaling.read_values(state):
        return _reject_trial_point(context)
    if context.is_phase_start or line_search.is_trial_acceptable(search, state):
        if _end_real_time_step(context):
            return codes.ITERATION_LIMIT
        context.resume_point = codes.DIFFERENTIATE_TRIAL
    elif line_search.correct_trial_point(search, state, context.subproblem):
        context.resume_point = codes.EVALUATE_TRIAL
    else:
        return _reject_trial_point(context)
    return CONTINUE


@kernel
def _check_derivatives(context: SQPContext) -> int:
    """Accept the trial point. If its derivatives are not finite, as for sqrt(0), use those just inside the bounds."""
    was_off_bounds, context.is_off_bounds = context.is_off_bounds, False
    if not scaling.has_finite_derivatives(context.state):
        if was_off_bounds or context.best_violation == np.inf:
            return _reject_trial_point(context)
        scaling.write_trial_point(context.state, LINE_SEARCH.bound_offset)
        context.is_off_bounds, context.resume_point = True, codes.EVALUATE_TRIAL
        return CONTINUE
    if context.is_phase_start or context.search.step_kind == line_search.CURVATURE_STEP:
        _initialize_phase(context)
    else:
        _end_iteration(context, context.search.length)
    context.resume_point = codes.CHECK_ITERATE
    return CONTINUE


@kernel
def _advance(context: SQPContext) -> int:
    """Do the work of `resume_point`. Return CONTINUE, a request or an outcome."""
    point, model, qp = context.resume_point, context.state.model, context.subproblem.qp
    if point == codes.EVALUATE_TRIAL:
        context.resume_point = codes.DIFFERENTIATE_TRIAL if context.is_off_bounds else codes.CHECK_VALUES
        if not model.program_count:
            return codes.NEEDS_VALUES
        qp.work += evaluate_values(model)
    elif point == codes.DIFFERENTIATE_TRIAL:
        scaling.write_multipliers(context.state, context.search.length)
        context.resume_point = codes.CHECK_DERIVATIVES
        if not model.program_count:
            return codes.NEEDS_DERIVATIVES
        qp.work += evaluate_derivatives(model)
    elif point == codes.CHECK_VALUES:
        return _check_values(context)
    elif point == codes.CHECK_DERIVATIVES:
        return _check_derivatives(context)
    elif point == codes.SOLVE_SUBPROBLEM:
        return _solve_subproblem(context)
    else:
        outcome = check_iterate(context)
        if outcome == CONTINUE and context.resume_point == codes.SOLVE_SUBPROBLEM:
            _begin_iteration(context)
        return outcome
    return CONTINUE


@entry
def run_iteration(context: SQPContext, work_limit: float) -> int:
    """Advance the solve by about `work_limit` nanoseconds. With a negative limit, stop before the next QP round.

    Returns a request or an outcome. The table has the current point after an outcome or a logged iteration.
    """
    state, report, qp, result = context.state, context.report, context.subproblem.qp, CONTINUE
    report[codes.LOG_SIZE] = qp.work = 0.0
    while result == CONTINUE:
        if context.resume_point == codes.SOLVE_SUBPROBLEM and qp.work > work_limit:
            result = codes.PAUSED if work_limit >= 0.0 else codes.TIME_LIMIT
        elif report[codes.LOG_SIZE] == len(context.log):
            result = codes.PAUSED
        else:
            result = _advance(context)
    if result >= codes.OPTIMAL and result != codes.UNDEFINED_START or report[codes.LOG_SIZE]:
        scaling.store_point(state, state.table[POINT], state.table[MULTIPLIERS])
    report[codes.FACTORIZATIONS], report[codes.OBJECTIVE] = qp.factorizations, state.objective
    report[codes.WEIGHTED_VIOLATION], report[codes.BEST_VIOLATION] = (
        context.metrics.penalty_cost,
        context.best_violation,
    )
    return result
