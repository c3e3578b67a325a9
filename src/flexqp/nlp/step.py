"""What the subproblem predicts for a step."""

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import kernel
from flexqp._jit.record import Record
from flexqp.data.csr import multiply_vector
from flexqp.data.standard_form import StandardForm
from flexqp.nlp.options import SUBPROBLEM as OPTIONS
from flexqp.nlp.state import State, compute_violation


class Step(Record):
    cost_reduction: float  # Of the objective and the soft rows, by the quadratic model.
    predicted_reduction: float  # The same for the penalty function, with penalties just above the multipliers.
    duality_gap: float  # The part of that reduction that the QP's inaccuracy could account for.
    residual_reduction: float  # The further reduction that the QP's dual residual promises, over the same length.
    dual_residual: float  # The largest entry of that residual.
    penalty_before: float  # The penalty term of the hard rows at the current point,
    penalty_after: float  # and after the step, by the linearisation.
    saturated_penalty: float  # The part of `penalty_after` whose multipliers are at their penalties.
    relative_norm: float  # |dx| / (1 + |x|).
    is_curvature_limited: bool


@kernel
def analyze_step(step: Step, state: State, problem: StandardForm, residual: Vector) -> None:
    """Complete `state.step` by the change of g, and fill `step`. `residual` is the QP's dual residual."""
    n, d, y, lower, upper, Pd = state.n, state.step, state.step_y, problem.lower, problem.upper, state.scratch
    multiply_vector(problem.C, d, d[n:])
    multiply_vector(problem.P, d, Pd)
    reduction = curvature = norm = x_norm = gap = residual_reduction = dual_residual = before = after = saturated = 0.0
    saturated_violation = 0.0
    for j in unsigned_range(0, n):
        reduction, curvature = reduction - problem.q[j] * d[j], curvature + d[j] * Pd[j]
        norm, x_norm = max(norm, abs(d[j])), max(x_norm, abs(state.w[j]))
        residual_reduction += abs(residual[j] * d[j])
        dual_residual = max(dual_residual, abs(residual[j]))
    cost_reduction = reduction
    step.is_curvature_limited = curvature > OPTIONS.min_curvature_fraction * abs(reduction)
    for i in unsigned_range(0, state.row_count):
        gap += y[i] * (upper[i] - d[i] if y[i] > 0.0 else lower[i] - d[i] if y[i] < 0.0 else 0.0)
    for i in unsigned_range(n, state.row_count):
        old, new = compute_violation(0.0, lower[i], upper[i]), compute_violation(d[i], lower[i], upper[i])
        merit_penalty = penalty = state.row_penalty[i]
        if state.soft_penalty[i] < np.inf:
            merit_penalty *= state.objective_weight
            cost_reduction += merit_penalty * (old - new)
        elif state.objective_weight:
            merit_penalty = min(penalty, OPTIONS.penalty_margin * abs(y[i]))  # It gives the same step.
        reduction, gap = reduction + merit_penalty * (old - new), gap + merit_penalty * new
        if state.soft_penalty[i] == np.inf:
            before, after = before + penalty * old, after + penalty * new
            if abs(y[i]) >= OPTIONS.saturation * penalty:
                saturated += penalty * new
                saturated_violation += new / min(state.row_size[i] if state.row_size[i] else 1.0, 1.0)
    # A higher penalty for a violation within the tolerance would only make degenerate multipliers diverge.
    saturated *= saturated_violation > OPTIONS.negligible_violation * state.eps_abs
    step.predicted_reduction, step.duality_gap = reduction - 0.5 * max(curvature, 0.0), gap
    step.residual_reduction, step.dual_residual, step.relative_norm = (
        residual_reduction,
        dual_residual,
        norm / (1.0 + x_norm),
    )
    step.cost_reduction = cost_reduction - 0.5 * max(curvature, 0.0)
    step.penalty_before, step.penalty_after, step.saturated_penalty = before, after, saturated
