"""Feasibility restoration: the same iteration on the l1 violation alone, for when no penalty achieves feasibility."""

import numpy as np

from flexqp._jit.arrays import to_bool, unsigned_range
from flexqp._jit.decorators import kernel
from flexqp.nlp.context import (
    FEASIBLE,
    INACCURATE,
    INFEASIBLE,
    RESTORATION_ONLY,
    SQPContext,
    begin_phase,
    is_resumed,
    restart_optimality_phase,
)
from flexqp.nlp.globalization.penalty import get_priority_weight, increase_infinite_priority, switch_to_priorities
from flexqp.nlp.optimality import is_violation_stationary
from flexqp.nlp.options import FUNNEL, PENALTY, STALL, TERMINATION


@kernel
def begin_restoration(context: SQPContext) -> int:
    state, penalty, multiplier_norm = context.state, context.penalty, 0.0
    switch_to_priorities(penalty, state)
    context.restoration_count += 1
    violation = min(context.restoration_target, context.metrics.violation)
    context.restoration_target = PENALTY.restored_violation * violation
    for i in unsigned_range(state.n, state.row_count):
        multiplier_norm = max(multiplier_norm, abs(state.y[i]) / get_priority_weight(penalty, state, i))
    return begin_phase(context, np.float64(0.0), 1.0 / multiplier_norm if multiplier_norm else 1.0)


@kernel
def _get_penalty_factor(context: SQPContext) -> float:
    """Each restoration ends with a higher penalty than the last, so that the two phases cannot cycle."""
    return min(PENALTY.restored_factor * PENALTY.growth_factor ** (context.restoration_count - 1), PENALTY.max_factor)


@kernel
def is_restored(context: SQPContext) -> bool:
    return context.metrics.primal_error <= 1.0 or context.metrics.violation <= context.restoration_target


@kernel
def leave_restoration(context: SQPContext) -> int:
    if context.kind == RESTORATION_ONLY:
        return FEASIBLE
    return restart_optimality_phase(context, _get_penalty_factor(context), to_bool(False))


@kernel
def is_locally_infeasible(context: SQPContext) -> bool:
    is_relaxed = context.detector.is_stalled or is_resumed(context)
    return context.has_multipliers and is_violation_stationary(context.state, context.metrics, is_relaxed)


@kernel
def end_restoration(context: SQPContext) -> int:
    """Decide the outcome at a point where the violation is stationary, or where restoration has stalled."""
    state, metrics = context.state, context.metrics
    margin = TERMINATION.infeasibility_margin
    if increase_infinite_priority(context.penalty, state, margin * max(state.eps_abs, state.eps_rel)):
        return begin_phase(context, np.float64(0.0), np.float64(1.0))
    if context.best_violation > 0.0:
        return INFEASIBLE if is_locally_infeasible(context) and metrics.primal_error > margin else INACCURATE
    if context.retry_count:  # A higher penalty did not help, so the funnel must exclude this point.
        funnel, infeasibility = context.search.funnel, max(metrics.infeasibility, FUNNEL.min_width)
        funnel.max_width = FUNNEL.retry_fraction * min(funnel.max_width, infeasibility)
    return retry_from_best_point(context)


@kernel
def retry_from_best_point(context: SQPContext) -> int:
    """Return to the best feasible point without its multipliers, which diverge where the active rows are dependent."""
    context.retry_count += 1
    if context.retry_count > STALL.max_retries:
        return INACCURATE
    factor = PENALTY.initial_factor if context.state.objective_weight else _get_penalty_factor(context)
    return restart_optimality_phase(context, factor, to_bool(True))
