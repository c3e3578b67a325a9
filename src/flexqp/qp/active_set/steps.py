"""The steps of the dual active-set method of Goldfarb and Idnani, with multipliers bounded by mu.

Every step keeps the point stationary and the multipliers within their bounds, and increases the dual objective.
"""

import numpy as np

from flexqp._jit.arrays import to_signed, unsigned_range
from flexqp._jit.decorators import kernel
from flexqp._jit.elementary import clip
from flexqp._jit.simd import get_pointer
from flexqp.data.csr import multiply_vector
from flexqp.data.standard_form import StandardForm
from flexqp.kkt.dense import add_padded, clear_padded, compute_padded_dot, scale_padded
from flexqp.qp.active_set import working_set as basis
from flexqp.qp.active_set.options import OPTIONS
from flexqp.qp.active_set.state import ActiveSetState, get_multiplier_range, update_allowed_values
from flexqp.qp.preprocessing.hessian_factor import HessianFactor, transform_row, transform_step


@kernel
def apply_pending_step(factor: HessianFactor, state: ActiveSetState) -> None:
    step, w, step_in_x = get_pointer(state.pending_step, 0), state.point.w, state.step_in_x
    transform_step(factor, step, get_pointer(step_in_x, 0))
    for j in unsigned_range(0, factor.n):
        w[j] += step_in_x[j]
    clear_padded(to_signed(0), factor.stride, step)


@kernel
def find_most_violated_row(state: ActiveSetState) -> tuple[int, int]:
    """Return the row that is farthest outside its allowed values, or -1, and the number of such rows."""
    w, lower, upper = state.point.w, state.allowed_lower, state.allowed_upper
    worst_row, max_violation, count = -1, 0.0, 0
    for i in unsigned_range(0, w.size):
        violation = max(w[i] - upper[i], lower[i] - w[i])
        count += violation > 0.0
        if violation > max_violation:
            worst_row, max_violation = to_signed(i), violation
    return worst_row, count


@kernel
def update_row_values(problem: StandardForm, factor: HessianFactor, state: ActiveSetState) -> None:
    apply_pending_step(factor, state)
    multiply_vector(problem.C, state.point.w, state.point.w[factor.n :])


@kernel
def sum_direction_terms(state: ActiveSetState) -> float:
    """Return the sum of the norms of the working set's rows, weighted by `multiplier_direction`."""
    direction, row_norms, total = state.multiplier_direction, state.working_set.row_norms, 0.0
    for k in unsigned_range(0, state.working_set.size):
        total += abs(direction[k]) * row_norms[k]
    return total


@kernel
def _find_blocking_row(
    problem: StandardForm, state: ActiveSetState, max_step: float, terms: float
) -> tuple[int, float]:
    """Apply the ratio test to `multiplier_direction`. Return the blocking position, or -1, and the step length."""
    working_set, y, direction = state.working_set, state.point.y, state.multiplier_direction
    blocking_position, threshold = -1, OPTIONS.pivot_tolerance * terms
    for k in unsigned_range(0, working_set.size):
        row = working_set.rows[k]
        minimum, maximum = get_multiplier_range(problem, row, state.side[row], state.mu[row])
        distance = max(maximum - y[row] if direction[k] > 0.0 else y[row] - minimum, 0.0)
        if distance < max_step * abs(direction[k]) and abs(direction[k]) * working_set.row_norms[k] > threshold:
            blocking_position, max_step = to_signed(k), distance / abs(direction[k])
    return blocking_position, max_step


@kernel
def move_multipliers(state: ActiveSetState, step_length: float) -> None:
    y, rows, direction = state.point.y, state.working_set.rows, state.multiplier_direction
    for k in unsigned_range(0, state.working_set.size):
        y[rows[k]] += step_length * direction[k]


@kernel
def _remove_blocking_row(problem: StandardForm, state: ActiveSetState, position: int) -> None:
    """Remove the row whose multiplier has reached zero or mu."""
    row = state.working_set.rows[position]
    minimum, maximum = get_multiplier_range(problem, row, state.side[row], state.mu[row])
    state.point.y[row] = maximum if state.multiplier_direction[position] > 0.0 else minimum
    state.side[row] = 0.0
    update_allowed_values(problem, state, row)
    basis.remove_row(state.working_set, position)
    state.iteration_count += 1


@kernel
def compute_newton_direction(state: ActiveSetState) -> None:
    """Solve the equality-constrained problem for `gradient` and `row_residual`, both negated.

    Writes `direction` and `multiplier_direction`.
    """
    working_set, gradient, direction = (
        state.working_set,
        get_pointer(state.gradient, 0),
        get_pointer(state.direction, 0),
    )
    projection, multipliers = get_pointer(state.projection, 0), get_pointer(state.multiplier_direction, 0)
    scale_padded(np.float64(1.0), gradient, to_signed(0), working_set.stride, direction)
    if working_set.size == 0:
        return
    for k in range(working_set.size):
        multipliers[k] = get_pointer(state.row_residual, 0)[k]
    basis.solve_lower(working_set, multipliers)
    basis.project_on_basis(working_set, gradient, projection)
    for k in range(working_set.size):
        projection[k] -= multipliers[k]
    basis.subtract_basis_combination(working_set, projection, direction)
    for k in range(working_set.size):
        projection[k] = -projection[k]
    basis.solve_upper(working_set, projection, multipliers)


@kernel
def take_newton_steps(problem: StandardForm, state: ActiveSetState) -> None:
    """Remove `gradient` and `row_residual`, and drop each row whose multiplier reaches a bound on the way."""
    stride, gradient, direction = (
        state.working_set.stride,
        get_pointer(state.gradient, 0),
        get_pointer(state.direction, 0),
    )
    row_residual = get_pointer(state.row_residual, 0)
    state.step_norm = np.sqrt(compute_padded_dot(gradient, gradient, stride))
    while True:
        compute_newton_direction(state)
        state.step_norm = max(state.step_norm, np.sqrt(compute_padded_dot(direction, direction, stride)))
        position, step_length = _find_blocking_row(problem, state, np.float64(1.0), sum_direction_terms(state))
        add_padded(step_length, direction, to_signed(0), stride, get_pointer(state.pending_step, 0))
        move_multipliers(state, step_length)
        if position < 0:
            return
        _remove_blocking_row(problem, state, position)
        scale_padded(1.0 - step_length, gradient, to_signed(0), stride, gradient)
        for k in range(state.working_set.size):
            row_residual[k] = (1.0 - step_length) * row_residual[k + (k >= position)]


@kernel
def _sum_row_terms(problem: StandardForm, state: ActiveSetState, row: int) -> float:
    C, w, n, total = problem.C, state.point.w, problem.q.size, 0.0
    if row < n:
        return abs(w[row])
    for k in unsigned_range(C.start[row - n], C.start[row - n + 1]):
        total += abs(C.value[k] * w[C.column[k]])
    return total


@kernel
def _estimate_implied_rounding_error(problem: StandardForm, state: ActiveSetState, terms: float) -> float:
    """Return the magnitudes in the value of a row that is a combination of the working set."""
    total = terms * state.step_norm
    for k in unsigned_range(0, state.working_set.size):
        total += abs(state.multiplier_direction[k]) * _sum_row_terms(problem, state, state.working_set.rows[k])
    return total


@kernel
def _tolerate_violation(state: ActiveSetState, row: int, violation: float) -> None:
    """Let `row` keep a violation that is only rounding error for the rest of this pass."""
    state.allowed_lower[row] -= 2.0 * violation + np.finfo(np.float64).eps * abs(state.point.w[row])
    state.allowed_upper[row] += 2.0 * violation + np.finfo(np.float64).eps * abs(state.point.w[row])


@kernel
def add_violated_row(problem: StandardForm, factor: HessianFactor, state: ActiveSetState, row: int) -> float:
    """Change the multiplier of `row` until the row is satisfied or the multiplier reaches a bound.

    Returns zero; or, if the dual is unbounded because the hard rows conflict, a typical magnitude of the multiplier.
    """
    working_set, y, stride, value = state.working_set, state.point.y, factor.stride, state.point.w[row]
    sign = 1.0 if value > state.allowed_upper[row] else -1.0
    side = -sign if abs(y[row]) >= state.mu[row] else sign
    violation = sign * (value - (problem.upper[row] if side > 0.0 else problem.lower[row]))
    minimum, maximum = get_multiplier_range(problem, row, side, state.mu[row])
    transformed_row, direction = get_pointer(state.gradient, 0), get_pointer(state.direction, 0)
    transform_row(factor, problem.C, row, transformed_row)
    is_first_step = True
    while True:
        scale_padded(np.float64(1.0), transformed_row, to_signed(0), stride, direction)
        squared_norm, remainder = basis.orthogonalize(working_set, direction)
        projection = get_pointer(state.projection, 0)
        scale_padded(-sign, get_pointer(working_set.coefficients, 0), to_signed(0), working_set.size, projection)
        basis.solve_upper(working_set, projection, get_pointer(state.multiplier_direction, 0))
        norm = np.sqrt(squared_norm)
        terms = norm + sum_direction_terms(state)
        is_dependent = working_set.size == factor.n or remainder <= (OPTIONS.dependence_tolerance * terms) ** 2
        if is_first_step:
            magnitude = _sum_row_terms(problem, state, row) + norm * state.step_norm
            if is_dependent:
                magnitude += _estimate_implied_rounding_error(problem, state, terms)
            if violation <= OPTIONS.violation_tolerance * magnitude:
                _tolerate_violation(state, row, violation)
                return 0.0
            is_first_step = False
        full_step = np.inf if is_dependent else max(violation, 0.0) / remainder
        bound_step = maximum - y[row] if sign > 0.0 else y[row] - minimum
        position, step_length = _find_blocking_row(problem, state, min(full_step, bound_step), terms)
        if not step_length < np.inf:
            return max(abs(y[row]), violation / squared_norm if squared_norm > 0.0 else violation)
        move_multipliers(state, step_length)
        y[row] = clip(y[row] + sign * step_length, minimum, maximum)
        if not is_dependent:
            add_padded(sign * step_length, direction, to_signed(0), stride, get_pointer(state.pending_step, 0))
            violation -= step_length * remainder
            state.step_norm = max(state.step_norm, step_length * np.sqrt(remainder))
        if position < 0:
            break
        _remove_blocking_row(problem, state, position)
    if full_step <= bound_step:
        basis.append_row(working_set, row, direction, squared_norm, remainder)
        state.side[row] = side
    else:
        y[row] = maximum if sign > 0.0 else minimum
    update_allowed_values(problem, state, row)
    state.iteration_count += 1
    return 0.0


@kernel
def complete_working_set(problem: StandardForm, factor: HessianFactor, state: ActiveSetState) -> None:
    """Add the equalities, then the other rows with a multiplier, unless they are saturated or dependent."""
    working_set, y, side, mu = state.working_set, state.point.y, state.side, state.mu
    lower, upper, direction = problem.lower, problem.upper, get_pointer(state.direction, 0)
    for adds_equalities in (True, False):
        for i in unsigned_range(0, y.size):
            if not (
                (lower[i] == upper[i] if adds_equalities else y[i] != 0.0) and side[i] == 0.0 and abs(y[i]) < mu[i]
            ):
                continue
            transform_row(factor, problem.C, to_signed(i), direction)
            squared_norm, remainder = basis.orthogonalize(working_set, direction)
            if working_set.size < factor.n and remainder > OPTIONS.warm_start_dependence_tolerance**2 * squared_norm:
                basis.append_row(working_set, to_signed(i), direction, squared_norm, remainder)
                side[i] = -1.0 if y[i] < 0.0 else 1.0
            else:
                y[i] = 0.0
