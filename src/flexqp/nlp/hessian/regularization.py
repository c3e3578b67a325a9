"""Inertia correction: P = H + shift * diagonal.

At shift 1, P is diagonally dominant. The diagonal is large only for the variables in indefinite terms, and for those at
an active bound rather than for their partners, so it damps the step only where the quadratic model is poor.
"""

from flexqp._jit.arrays import Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.record import Record
from flexqp.nlp.options import REGULARIZATION as OPTIONS
from flexqp.nlp.state import State, create_zeros


class Regularization(Record):
    diagonal: Vector
    is_dominant: bool  # Whether H is diagonally dominant, and so convex, without a shift.
    shift: float
    first_shift: float  # The value that follows zero.


@builder
def create_regularization(n: int) -> Regularization:
    regularization = Regularization()
    regularization.diagonal = create_zeros(n)
    return regularization


@kernel
def reset_shift(regularization: Regularization, shift: float) -> None:
    regularization.shift, regularization.first_shift = shift, OPTIONS.initial_shift


@kernel
def is_convex(regularization: Regularization) -> bool:
    """Return True if P is convex by construction."""
    return regularization.is_dominant or regularization.shift >= 1.0


@kernel
def compute_diagonal(regularization: Regularization, state: State, gradient_norm: float) -> None:
    H, w, diagonal, typical_step, slope = state.hessian, state.w, regularization.diagonal, state.scratch, gradient_norm
    for j in unsigned_range(0, state.n):
        typical_step[j] = max(1.0, OPTIONS.typical_step * abs(w[j]))
        slope = max(slope, state.objective_weight * abs(state.gradient[j]) * typical_step[j])
    for j in unsigned_range(0, state.n):
        diagonal[j] = OPTIONS.damping * slope / typical_step[j] ** 2
        if (w[j] == state.lower[j] or w[j] == state.upper[j]) and state.y[j] != 0.0:
            typical_step[j] *= OPTIONS.active_bound_step
    start, column, value, is_dominant = H.start, H.column, H.value, True
    for j in unsigned_range(0, state.n):
        row_sum, pivot = 0.0, value[state.diagonal_indices[j]]
        for k in unsigned_range(start[j], start[j + to_unsigned(1)]):
            row_sum += abs(value[k]) * typical_step[column[k]]
        deficit = row_sum / typical_step[j] - abs(pivot) - pivot
        diagonal[j] += max(deficit, 0.0)
        is_dominant &= deficit <= 0.0
    regularization.is_dominant = is_dominant


@kernel
def has_convex_bounded_model(regularization: Regularization, state: State, gradient_norm: float) -> bool:
    """Return True if H is convex, with positive curvature in each variable on which the objective has a slope."""
    compute_diagonal(regularization, state, gradient_norm)
    is_bounded = regularization.is_dominant
    for j in unsigned_range(0, state.n):
        is_bounded &= state.hessian.value[state.diagonal_indices[j]] > 0.0 or state.gradient[j] == 0.0
    return is_bounded


@kernel
def increase_shift(regularization: Regularization, has_correct_inertia: bool) -> None:
    """Raise the shift after wrong inertia or a step outside the trust region. It does not skip the value 1."""
    shift, factor = regularization.shift, OPTIONS.update_factor if has_correct_inertia else OPTIONS.increase_factor
    increased = shift * factor if shift else regularization.first_shift
    regularization.shift = 1.0 if shift < 1.0 < increased else increased


@kernel
def update_shift(regularization: Regularization, step_length: float) -> None:
    """Raise the shift after a short step, and lower it after a full one."""
    shift = regularization.shift
    if step_length < OPTIONS.short_step_length:
        factor = OPTIONS.update_factor if step_length else OPTIONS.increase_factor
        shift = factor * shift if shift else regularization.first_shift
    elif step_length >= 1.0 and shift:
        shift /= OPTIONS.update_factor
        if shift < OPTIONS.min_shift:
            shift, regularization.first_shift = 0.0, max(2.0 * shift, 1.0 / OPTIONS.max_shift**2)
    regularization.shift = shift
