"""Steering: the penalty rises whenever a step does too little for feasibility (Byrd, Nocedal and Waltz, 2008)."""

import numpy as np

from flexqp._jit.decorators import kernel
from flexqp.nlp.context import AFTER_CONFLICT, RESUMED, SQPContext, is_resumed
from flexqp.nlp.globalization.penalty import assume_conflict, can_increase_penalty, increase_penalty
from flexqp.nlp.options import PENALTY as OPTIONS


@kernel
def _increase_penalty(context: SQPContext) -> None:
    penalty = context.penalty
    weights = penalty.inequality_factor, penalty.uses_priorities
    increase_penalty(penalty, context.state, context.metrics.primal_error > 1.0)
    if weights != (penalty.inequality_factor, penalty.uses_priorities):  # The violation has a new measure.
        context.search.funnel.width = np.inf


@kernel
def steer_before_step(context: SQPContext) -> bool:
    """Raise the penalty if the step would increase the linearised violation. Return True to replace the step."""
    step, penalty = context.subproblem.step, context.penalty
    if not (context.state.objective_weight and step.saturated_penalty):
        penalty.increase_count *= penalty.uses_priorities  # The linearised rows do not conflict.
        return False
    if (is_resumed(context) or context.kind == AFTER_CONFLICT) and not penalty.uses_priorities:
        assume_conflict(penalty, context.state)
        context.search.funnel.width = np.inf
        return True
    context.has_conflict = True
    is_excessive = step.saturated_penalty > OPTIONS.max_violation_growth * step.penalty_before
    if is_excessive and can_increase_penalty(penalty) and penalty.inequality_factor == 1.0:
        _increase_penalty(context)
        return True
    return False


@kernel
def is_step_blocked(context: SQPContext) -> bool:
    """Return True if the last step started at a stationary point of the penalty function that is infeasible."""
    step = context.subproblem.step
    is_negligible = abs(step.predicted_reduction) < OPTIONS.blocked_reduction_fraction * step.penalty_before
    return is_negligible and context.metrics.primal_error > 1.0


@kernel
def steer_after_step(context: SQPContext) -> bool:
    """Raise the penalty if the last step gained little relative to the violation that it left.

    Return True if the penalty is at its limit, so that only restoration can help.
    """
    step, metrics, penalty = context.subproblem.step, context.metrics, context.penalty
    keeps_violation = step.saturated_penalty > step.penalty_before * OPTIONS.unproductive_fraction
    context.unproductive_step_count = context.unproductive_step_count + 1 if keeps_violation else 0
    is_poor = step.predicted_reduction < OPTIONS.min_reduction_fraction * step.saturated_penalty
    if not (step.saturated_penalty and is_poor or context.unproductive_step_count > OPTIONS.max_unproductive_steps):
        return False
    context.unproductive_step_count = 0
    if can_increase_penalty(penalty):
        _increase_penalty(context)
        return False
    # Restoration ignores the objective, which therefore converges first. A cold solve does that after its restarts.
    context.objective_step_count += 1
    max_steps = OPTIONS.max_objective_steps if context.kind == AFTER_CONFLICT else 0
    max_steps = OPTIONS.max_resumed_objective_steps if context.kind == RESUMED else max_steps
    has_converged = (
        metrics.stationarity < OPTIONS.objective_tolerance * metrics.gradient_norm and not context.last_shift
    )
    return has_converged or context.objective_step_count >= max_steps
