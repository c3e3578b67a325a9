"""The first-order optimality conditions, with each row and column tested against its own scale."""

import numpy as np

from flexqp._jit.arrays import Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import builder, entry, formula, kernel
from flexqp._jit.record import Record
from flexqp.nlp.options import TERMINATION
from flexqp.nlp.state import State, compute_violation, create_zeros

_TINY = 1e-300  # Prevents a division by zero.


class Metrics(Record):
    """They describe the current point. An error is a ratio to its tolerance, so it passes if it is at most 1."""

    soft_cost: float
    violation: float  # The sum over the hard rows.
    penalty_cost: float  # The same, weighted by the penalties of the subproblem.
    infeasibility: float  # The largest violation of a hard row, in units of its size.
    stationarity: float  # In the user's units.
    primal_error: float
    dual_error: float
    gradient_norm: float  # Of the minimised function, and at least `objective_scale`.
    objective_scale: float  # The largest derivative of the objective in this phase, if that is below 1.
    x_norm: float  # At least 1.
    residual: Vector  # The gradient of the Lagrangian.
    term_sum: Vector  # The sum of the magnitudes of its terms.
    rounding_error: Vector  # A bound on its rounding error.


@builder
def create_metrics(n: int) -> Metrics:
    metrics = Metrics()
    metrics.residual, metrics.term_sum, metrics.rounding_error = create_zeros(n), create_zeros(n), create_zeros(n)
    return metrics


@formula
def _get_slack(w: float, y: float, lower: float, upper: float) -> float:
    """Return the distance of `w` from the bound that its multiplier `y` belongs to."""
    return upper - w if y > 0.0 else w - lower if y < 0.0 else 0.0


@kernel
def _add_constraint_terms(state: State, metrics: Metrics) -> float:
    """Add J'y to the residual, and compute the primal metrics. Return the largest violation of complementarity."""
    J, n, w, y, residual, term_sum = state.jacobian, state.n, state.w, state.y, metrics.residual, metrics.term_sum
    start, column, value, is_restoring = J.start, J.column, J.value, state.objective_weight == 0.0
    lower, upper = state.lower, state.upper
    soft_cost = total = penalty_cost = error = infeasibility = complementarity = 0.0
    for row in unsigned_range(0, J.rows):
        i = row + to_unsigned(n)
        size, magnitude, multiplier = state.row_size[i], abs(w[i]), y[i]
        for k in unsigned_range(start[row], start[row + to_unsigned(1)]):
            j, term = column[k], multiplier * value[k]
            residual[j], term_sum[j] = residual[j] + term, term_sum[j] + abs(term)
            size, magnitude = max(size, abs(value[k])), magnitude + abs(value[k] * w[j])
        violation, noise = compute_violation(w[i], lower[i], upper[i]), TERMINATION.rounding_error * magnitude
        slack = _get_slack(w[i], multiplier, lower[i], upper[i]) - noise
        state.row_size[i], is_hard = size, state.soft_penalty[i] == np.inf
        complementarity = max(complementarity, abs(multiplier) * min(slack, max(size, 1.0)))
        if violation == 0.0:
            continue
        if is_hard:
            total, penalty_cost = total + violation, penalty_cost + state.row_penalty[i] * violation
            infeasibility = max(infeasibility, violation / size if size > 0.0 else 0.0)
            tolerance = state.eps_abs * (min(size, 1.0) if size > 0.0 else 1.0)
            error += max(violation - noise, 0.0) / (tolerance + noise + _TINY)
        else:
            soft_cost += state.soft_penalty[i] * violation
        if is_hard == is_restoring:  # The multiplier of a violated elastic row must equal its penalty.
            penalty = state.row_penalty[i] if is_hard else state.soft_penalty[i]
            deficit = (1.0 - 1e-9) * penalty - (multiplier if w[i] > state.upper[i] else -multiplier)
            complementarity = max(complementarity, deficit * min(violation - noise, max(size, 1.0)))
    metrics.soft_cost, metrics.violation, metrics.penalty_cost = soft_cost, total, penalty_cost
    metrics.primal_error, metrics.infeasibility = error, infeasibility
    return complementarity


@kernel
def _update_gradient_norm(state: State, metrics: Metrics) -> float:
    """Return the norm in the user's units. During restoration, the violated rows take the place of the objective."""
    norm = user_norm = curvature = 0.0
    if state.objective_weight > 0.0:
        for j in unsigned_range(0, state.n):
            norm = max(norm, abs(state.gradient[j]))
            user_norm = max(user_norm, abs(state.gradient[j]) * state.inverse_scale[j])
        for j in unsigned_range(0, state.n if metrics.objective_scale < 1.0 else 0):
            curvature = max(curvature, abs(state.hessian.value[state.diagonal_indices[j]]))
        metrics.objective_scale = min(max(metrics.objective_scale, norm, curvature), 1.0)
    else:
        for i in unsigned_range(state.n, state.row_count):
            if state.soft_penalty[i] == np.inf and compute_violation(state.w[i], state.lower[i], state.upper[i]) > 0.0:
                norm = user_norm = max(norm, min(state.row_penalty[i], 1.0) * state.row_size[i])
        metrics.objective_scale = min(norm, 1.0)
    floor = metrics.objective_scale if metrics.objective_scale > 0.0 else 1.0
    metrics.gradient_norm = max(norm, floor)
    return max(user_norm, floor)


@kernel
def _estimate_rounding_errors(state: State, metrics: Metrics, gradient_norm: float) -> None:
    """Bound the error of each entry of the residual that comes from rounding its terms, and from rounding x."""
    start, column, value, w, error = (
        state.hessian.start,
        state.hessian.column,
        state.hessian.value,
        state.w,
        metrics.rounding_error,
    )
    largest_term = 0.0
    for i in unsigned_range(state.n, state.row_count):
        largest_term = max(largest_term, abs(state.y[i]) * state.row_size[i])
    limit = TERMINATION.max_cancellation_error * max(state.eps_abs, state.eps_rel) * gradient_norm
    limit = limit if largest_term > TERMINATION.large_multiplier_term * metrics.gradient_norm else np.inf
    for j in unsigned_range(0, state.n):
        magnitude = metrics.term_sum[j]
        for k in unsigned_range(start[j], start[j + to_unsigned(1)]):
            magnitude += abs(value[k] * w[column[k]])
        error[j] = min(TERMINATION.rounding_error * magnitude, limit * state.scale[j])


@entry
def compute_metrics(state: State, metrics: Metrics) -> None:
    """Evaluate the optimality conditions at the current point, of the violation alone during restoration."""
    w, y, gradient, weight, scale = state.w, state.y, state.gradient, state.objective_weight, state.scale
    residual, term_sum, rounding_error = metrics.residual, metrics.term_sum, metrics.rounding_error
    for j in unsigned_range(0, state.n):
        residual[j], term_sum[j], rounding_error[j] = (
            weight * gradient[j] + y[j],
            weight * abs(gradient[j]) + abs(y[j]),
            0.0,
        )
    complementarity = _add_constraint_terms(state, metrics)
    gradient_norm = _update_gradient_norm(state, metrics)
    if metrics.primal_error <= 1.0 or not weight:  # At any other point, no test can pass.
        _estimate_rounding_errors(state, metrics, gradient_norm)
    absolute_tolerance = state.eps_abs * (metrics.objective_scale if metrics.objective_scale > 0.0 else 1.0)
    inverse_scale, lower, upper, eps_rel = state.inverse_scale, state.lower, state.upper, state.eps_rel
    stationarity = dual_error = x_norm = 0.0
    for j in unsigned_range(0, state.n):
        magnitude, size = max(abs(w[j]), 1.0), abs(residual[j])
        tolerance = max(
            absolute_tolerance * min(1.0 / magnitude, scale[j]), eps_rel * min(term_sum[j], gradient_norm * scale[j])
        )
        dual_error = max(dual_error, size / (tolerance + rounding_error[j] + _TINY))
        stationarity, x_norm = max(stationarity, size * inverse_scale[j]), max(x_norm, magnitude)
        slack = _get_slack(w[j], y[j], lower[j], upper[j]) - TERMINATION.rounding_error * abs(w[j])
        complementarity = max(complementarity, abs(y[j]) * min(slack, magnitude))
    minimized_value = abs(state.objective) if weight > 0.0 else metrics.violation
    tolerance = max(absolute_tolerance, eps_rel * min(gradient_norm, minimized_value)) + _TINY
    metrics.stationarity, metrics.x_norm = stationarity, x_norm
    metrics.dual_error = max(dual_error, complementarity / tolerance)


@kernel
def passes_relative_test(state: State, metrics: Metrics, reference_objective: float) -> bool:
    """Return True if, for each variable, a Newton step or its effect on the objective is relatively small.

    The absolute tolerance alone accepts any point if the objective is tiny. This test does not depend on its units.
    """
    tolerance = max(state.eps_abs, state.eps_rel) ** TERMINATION.relative_test_exponent
    for j in unsigned_range(0, state.n):
        magnitude, residual = max(abs(state.w[j]), 1.0), min(abs(metrics.residual[j]), abs(state.gradient[j]))
        curvature = state.model.objective_curvature[j] * state.scale[j] ** 2
        if state.has_model_hessian:
            curvature = state.hessian.value[state.diagonal_indices[j]]
        reference = max(abs(reference_objective) / magnitude, abs(curvature) * magnitude, metrics.term_sum[j])
        if residual > tolerance * reference + metrics.rounding_error[j]:
            return False
    return True


@kernel
def is_violation_stationary(state: State, metrics: Metrics, is_relaxed: bool) -> bool:
    """Return True if the multipliers of restoration show that no nearby point has less violation.

    A small residual is no evidence if it still predicts a reduction over the length of x, as in an endless valley.
    """
    relaxation = TERMINATION.infeasibility_tolerance / max(state.eps_abs, state.eps_rel) if is_relaxed else 1.0
    for j in unsigned_range(0, state.n):
        reduction = (abs(metrics.residual[j]) - metrics.rounding_error[j]) * max(abs(state.w[j]), 1.0)
        if reduction > TERMINATION.infeasibility_tolerance * metrics.penalty_cost:
            return False
    return metrics.dual_error <= max(relaxation, 1.0)
