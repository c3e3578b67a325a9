"""Least violation, as the limit of the elastic problem with mu = t weight for large t.

On a fixed working set the solution is affine in t. It has reached the limit when x no longer depends on t, and the
derivative of y keeps every multiplier within its bounds. That derivative solves the dual least-violation problem.

A row's weight is its priority. If the rows of infinite priority conflict, they share a finite weight, which is raised
to its own limit in the same way.
"""

import numpy as np

from flexqp._jit.arrays import Vector, to_signed, unsigned_range
from flexqp._jit.decorators import kernel
from flexqp._jit.elementary import clip
from flexqp._jit.simd import get_pointer
from flexqp.data.csr import multiply_transposed_compensated
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import fill_vector
from flexqp.kkt.dense import add_padded, clear_padded, compute_padded_dot
from flexqp.qp.active_set.options import OPTIONS
from flexqp.qp.active_set.state import ActiveSetState, get_multiplier_range
from flexqp.qp.active_set.steps import compute_newton_direction, sum_direction_terms
from flexqp.qp.preprocessing.hessian_factor import HessianFactor, transform_gradient, transform_row


@kernel
def find_max_priority(problem: StandardForm) -> float:
    """Return the largest finite priority of a hard row of C, or zero if there is none."""
    maximum = 0.0
    for i in unsigned_range(problem.q.size, problem.lower.size):
        if problem.penalty[i] == np.inf and problem.priority[i] < np.inf:
            maximum = max(maximum, problem.priority[i])
    return maximum


@kernel
def _get_weight(problem: StandardForm, state: ActiveSetState, row: int, is_top_level: bool) -> float:
    """Return the derivative of mu in t, or with `is_top_level` that of the weight in `state.top_weight`."""
    if row < problem.q.size:
        return np.inf
    if problem.penalty[row] < np.inf:
        return 0.0
    if is_top_level:
        return 1.0 if problem.priority[row] == np.inf else 0.0
    return problem.priority[row] if problem.priority[row] < np.inf else state.top_weight


@kernel
def set_penalties(problem: StandardForm, state: ActiveSetState, penalty_parameter: float, top_weight: float) -> None:
    """Set mu on the hard rows of C. Saturated multipliers follow it."""
    y, mu, side, priority = state.point.y, state.mu, state.side, problem.priority
    for i in unsigned_range(problem.q.size, y.size):
        if problem.penalty[i] == np.inf:
            new_mu = penalty_parameter * (priority[i] if priority[i] < np.inf else top_weight)
            if side[i] == 0.0 and abs(y[i]) >= mu[i]:
                y[i] = 0.0 if new_mu == np.inf else new_mu if y[i] > 0.0 else -new_mu
            mu[i] = new_mu
    state.penalty_parameter, state.top_weight = penalty_parameter, top_weight


@kernel
def relax_hard_rows(problem: StandardForm, state: ActiveSetState, row: int, multiplier: float) -> bool:
    """After the dual became unbounded at `row`, give the next level of hard rows a mu well above their multipliers.

    `multiplier` is a typical magnitude for that row. Returns False if no such level remains.
    """
    y, max_priority, is_first_level = state.point.y, find_max_priority(problem), state.penalty_parameter == np.inf
    top_weight = 1.0 if max_priority == 0.0 else np.inf
    ratio = multiplier / max(max_priority, 1.0) if is_first_level else multiplier
    for i in range(problem.q.size, y.size):
        if problem.penalty[i] == np.inf and (is_first_level or problem.priority[i] == np.inf):
            weight = 1.0 if not is_first_level else problem.priority[i] if problem.priority[i] < np.inf else top_weight
            ratio = max(ratio, (multiplier if i == row else abs(y[i])) / weight)
    ratio *= OPTIONS.penalty_growth_factor
    if not (0.0 < ratio < np.inf and (is_first_level or state.top_weight == np.inf)):
        return False
    if is_first_level:
        set_penalties(problem, state, ratio, top_weight)
    else:
        top_weight = max(ratio / state.penalty_parameter, OPTIONS.penalty_margin * max_priority)
        set_penalties(problem, state, state.penalty_parameter, top_weight)
    return True


@kernel
def compute_limit_multipliers(
    problem: StandardForm, factor: HessianFactor, state: ActiveSetState, is_top_level: bool, out: Vector
) -> tuple[bool, float]:
    """Write the derivative of y in t to `out`, or with `is_top_level` the derivative of that in `state.top_weight`.

    Returns whether the solution has reached its limit, and the magnitude of the violated rows' gradient, which is zero
    if there are none.
    """
    stride, gradient, direction = factor.stride, get_pointer(state.gradient, 0), get_pointer(state.direction, 0)
    working_set, y, gradient_terms = state.working_set, state.point.y, 0.0
    fill_vector(out, np.float64(0.0))
    clear_padded(to_signed(0), stride, gradient)
    for i in range(factor.n, out.size):
        weight = _get_weight(problem, state, i, is_top_level)
        if state.side[i] == 0.0 and abs(y[i]) >= state.mu[i] and weight > 0.0:
            out[i] = weight if y[i] > 0.0 else -weight
            transform_row(factor, problem.C, i, direction)
            add_padded(out[i], direction, to_signed(0), stride, gradient)
            gradient_terms += weight * max(
                np.sqrt(compute_padded_dot(direction, direction, stride)), OPTIONS.min_row_norm
            )
    if gradient_terms == 0.0:
        return True, 0.0
    clear_padded(to_signed(0), stride, get_pointer(state.row_residual, 0))
    compute_newton_direction(state)
    rounding_error = OPTIONS.invariance_tolerance * (gradient_terms + sum_direction_terms(state))
    is_at_limit = compute_padded_dot(direction, direction, stride) <= rounding_error**2
    for k in range(working_set.size):
        row, derivative = working_set.rows[k], state.multiplier_direction[k]
        weight = _get_weight(problem, state, row, is_top_level)
        minimum, maximum = get_multiplier_range(problem, row, state.side[row], weight)
        tolerance = rounding_error / working_set.row_norms[k]
        is_at_limit &= minimum - tolerance <= derivative <= maximum + tolerance
        out[row] = clip(derivative, minimum, maximum) if abs(derivative) > tolerance else 0.0
    return is_at_limit, gradient_terms


@kernel
def refine_limit_multipliers(problem: StandardForm, factor: HessianFactor, state: ActiveSetState, y: Vector) -> None:
    """Apply a step of iterative refinement to the nonzero entries of `y`, a result of `compute_limit_multipliers`."""
    n, residual = factor.n, state.step_in_x
    multiply_transposed_compensated(problem.C, y[n:], residual, state.projection, state.direction)
    for j in unsigned_range(0, n):
        residual[j] += y[j]
    transform_gradient(factor, get_pointer(residual, 0), n, get_pointer(state.gradient, 0))
    compute_newton_direction(state)
    for k in range(state.working_set.size):
        row = state.working_set.rows[k]
        y[row] += state.multiplier_direction[k] if y[row] != 0.0 else 0.0


@kernel
def find_smallest_exact_parameter(
    problem: StandardForm, state: ActiveSetState, is_top_level: bool, y: Vector, parameter: float, derivative: Vector
) -> float:
    """Return the smallest s for which y + (s - `parameter`) `derivative` is within its bounds on the working set."""
    smallest = 0.0
    for k in range(state.working_set.size):
        row = state.working_set.rows[k]
        weight, intercept = _get_weight(problem, state, row, is_top_level), y[row] - parameter * derivative[row]
        minimum, maximum = get_multiplier_range(problem, row, state.side[row], weight)
        margin = maximum - derivative[row] if intercept > 0.0 else derivative[row] - minimum
        if margin > (OPTIONS.invariance_tolerance * weight if weight < np.inf else 0.0):
            smallest = max(smallest, abs(intercept) / margin)
    return smallest
