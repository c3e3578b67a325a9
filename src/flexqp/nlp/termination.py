"""The decision at each iterate: stop, leave a saddle point, change the phase, or solve the next subproblem."""

import numpy as np

from flexqp._jit.decorators import entry, kernel
from flexqp.nlp.context import (
    CONTINUE,
    EVALUATE_TRIAL,
    INACCURATE,
    ITERATION_LIMIT,
    OPTIMAL,
    SOLVE_SUBPROBLEM,
    UNBOUNDED,
    SQPContext,
    begin_phase,
    has_iterations_left,
    is_resumed,
    record_best_point,
)
from flexqp.nlp.globalization import restoration
from flexqp.nlp.globalization.line_search import begin_curvature_search
from flexqp.nlp.globalization.steering import is_step_blocked, steer_after_step
from flexqp.nlp.hessian.negative_curvature import find_negative_curvature
from flexqp.nlp.optimality import passes_relative_test
from flexqp.nlp.options import TERMINATION as OPTIONS


@kernel
def _try_negative_curvature(context: SQPContext) -> bool:
    """Begin a search along a direction of negative curvature, if there is one. Each point is examined once."""
    is_trusted = is_resumed(context) and not context.last_shift
    if context.is_saddle_excluded or is_trusted or not (context.has_exact_hessian and has_iterations_left(context)):
        return False
    context.is_saddle_excluded = True
    curvature = find_negative_curvature(context.subproblem, context.state, context.metrics.gradient_norm)
    if curvature:
        begin_curvature_search(context.search, context.state, curvature)
        context.resume_point = EVALUATE_TRIAL
    return curvature < 0.0


@kernel
def _needs_refinement(context: SQPContext) -> bool:
    """Return True if a point that meets the tolerances fails the scale-invariant test, and more iterations can help."""
    if not context.refinement_count:
        context.reference_objective = context.state.objective
    if passes_relative_test(context.state, context.metrics, context.reference_objective):
        return False
    context.refinement_count += 1
    can_continue = has_iterations_left(context) and not context.detector.is_stalled
    return can_continue and context.refinement_count <= OPTIONS.max_refinement_iterations


@kernel
def is_objective_stationary(context: SQPContext) -> bool:
    """Return True if zero multipliers satisfy the optimality conditions, as in a system of equations."""
    has_slope = context.metrics.soft_cost > 0.0
    for slope in context.state.gradient:
        has_slope |= slope != 0.0
    return not has_slope


@kernel
def _request_step(context: SQPContext) -> int:
    context.resume_point = SOLVE_SUBPROBLEM
    return CONTINUE if has_iterations_left(context) else ITERATION_LIMIT


@kernel
def _check_optimality_phase(context: SQPContext) -> int:
    metrics, is_penalty_exhausted = context.metrics, False
    is_feasible = metrics.primal_error <= 1.0
    if context.has_new_step:
        if is_step_blocked(context) and _try_negative_curvature(context):
            return CONTINUE
        context.has_new_step, is_penalty_exhausted = False, steer_after_step(context)
    if is_feasible and metrics.dual_error <= 1.0:
        if _needs_refinement(context):
            return _request_step(context)
        return CONTINUE if _try_negative_curvature(context) else OPTIMAL
    if is_feasible and context.has_multipliers and is_objective_stationary(context):
        return begin_phase(context, np.float64(1.0), np.float64(0.0))
    if is_feasible and context.state.objective < -OPTIONS.infinity and metrics.x_norm > OPTIONS.infinity:
        return UNBOUNDED
    if not has_iterations_left(context):
        return ITERATION_LIMIT
    if not is_feasible and (is_penalty_exhausted or context.detector.is_stalled):
        return restoration.begin_restoration(context)
    if context.detector.is_stalled:
        return INACCURATE if is_resumed(context) else restoration.retry_from_best_point(context)
    return _request_step(context)


@kernel
def _check_restoration_phase(context: SQPContext) -> int:
    if restoration.is_restored(context):
        return restoration.leave_restoration(context)
    if restoration.is_locally_infeasible(context) or context.detector.is_stalled:
        return CONTINUE if _try_negative_curvature(context) else restoration.end_restoration(context)
    return _request_step(context)


@entry
def check_iterate(context: SQPContext) -> int:
    """Return the outcome of the solve, or CONTINUE with a new `resume_point`."""
    record_best_point(context)
    return _check_optimality_phase(context) if context.state.objective_weight else _check_restoration_phase(context)
