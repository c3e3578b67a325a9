"""The scaling of the variables, and every transfer between the user's units and the iteration's.

Rows and objective need no explicit scaling: penalties and tolerances follow the sizes of their gradients.
"""

import numpy as np

from flexqp._jit.arrays import Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import formula, kernel
from flexqp._jit.elementary import clip
from flexqp.data.csr import Matrix
from flexqp.data.vectors import fill_vector
from flexqp.nlp.state import LOWER, MULTIPLIERS, POINT, UPPER, State

_UNSCALED_RANGE = 16.0  # A variable whose estimated magnitude is within this factor of 1 keeps the user's units.
_LARGE_START = 100.0  # A smaller start, such as a position along a path, says little about the units.
_MAX_GUESS = 1e3


@formula
def _estimate_magnitude(x: float, lower: float, upper: float) -> float:
    """Estimate |x| at the solution from the start `x` and the bounds. Wide bounds alone are often arbitrary."""
    if lower == upper:
        return 1.0
    largest, guess = max(upper, -lower), abs(x) if abs(x) > _LARGE_START else 1.0
    if x == 0.0 and lower * upper == 0.0:  # A physical quantity between zero and a finite bound, without a guess.
        guess = min(np.sqrt(largest), _MAX_GUESS)
    return clip(guess, max(lower, -upper, 0.0), largest)


@kernel
def load_problem(state: State) -> None:
    """Choose the scale of each variable, a power of 2, and load the bounds and the start from the caller's table."""
    table, scale, inverse_scale, is_scaled = state.table, state.scale, state.inverse_scale, False
    x, lower, upper, scaled_lower, scaled_upper = table[POINT], table[LOWER], table[UPPER], state.lower, state.upper
    fill_vector(scale, np.float64(1.0))
    for j in unsigned_range(0, state.n):
        magnitude = _estimate_magnitude(x[j], lower[j], upper[j])
        if not 1.0 / _UNSCALED_RANGE <= magnitude <= _UNSCALED_RANGE:
            scale[j], is_scaled = 2.0 ** np.rint(np.log2(magnitude)), True
    for i in unsigned_range(0, state.row_count):
        inverse_scale[i] = factor = 1.0 / scale[i]
        scaled_lower[i], scaled_upper[i] = lower[i] * factor, upper[i] * factor
    state.is_scaled = is_scaled
    load_point(state, x, table[MULTIPLIERS])


@kernel
def load_point(state: State, w: Vector, y: Vector) -> None:
    scale, inverse_scale, scaled_w, scaled_y, lower, upper = (
        state.scale,
        state.inverse_scale,
        state.w,
        state.y,
        state.lower,
        state.upper,
    )
    for j in unsigned_range(0, state.n):
        scaled_w[j] = clip(w[j] * inverse_scale[j], lower[j], upper[j])
    for i in unsigned_range(0, state.row_count):
        scaled_y[i] = y[i] * scale[i]


@kernel
def store_point(state: State, w: Vector, y: Vector) -> None:
    scale, inverse_scale, scaled_w, scaled_y = state.scale, state.inverse_scale, state.w, state.y
    for i in unsigned_range(0, state.row_count):
        w[i], y[i] = scaled_w[i] * scale[i], scaled_y[i] * inverse_scale[i]


@kernel
def write_trial_point(state: State, offset: float) -> None:
    """Give the model the trial point, with each variable that is on a bound moved inside by `offset`."""
    trial, point, scale, lower, upper = state.trial, state.model.point, state.scale, state.lower, state.upper
    for j in unsigned_range(0, state.n):
        point[j] = trial[j] * scale[j]
    for j in unsigned_range(0, state.n if offset else 0):
        distance = min(offset * max(abs(trial[j]), 1.0), 0.5 * (upper[j] - lower[j]))
        point[j] = clip(trial[j], lower[j] + distance, upper[j] - distance) * scale[j]


@kernel
def write_multipliers(state: State, length: float) -> None:
    """Give the model the weights of the Lagrangian at `length` along the step."""
    y, step_y, multipliers = state.y[state.n :], state.step_y[state.n :], state.model.multipliers
    for i in unsigned_range(0, y.size):
        multipliers[i] = y[i] + length * (step_y[i] - y[i])
    state.model.objective_weight[0] = state.objective_weight


@kernel
def is_finite_vector(vector: Vector) -> bool:
    nan_accumulator = 0.0
    for k in unsigned_range(0, vector.size):
        nan_accumulator += 0.0 * vector[k]
    return nan_accumulator == 0.0


@kernel
def read_values(state: State) -> bool:
    """Read f and g at the trial point from the model. Return True if all are finite."""
    terms, point, trial, objective = state.model.objective, state.model.point, state.trial, 0.0
    for k in unsigned_range(0, terms.size):
        objective += terms[k]
    for i in unsigned_range(state.n, state.row_count):
        trial[i] = point[i]
    state.trial_objective = objective
    return abs(objective) < np.inf and is_finite_vector(trial)


@kernel
def has_finite_derivatives(state: State) -> bool:
    """Return True if the first derivatives are finite, after zeroing the others where the variable is fixed."""
    gradient, jacobian, column = state.model.gradient, state.model.jacobian, state.jacobian.column
    if is_finite_vector(gradient) and is_finite_vector(jacobian):
        return True
    for j in unsigned_range(0, state.n):
        if state.lower[j] == state.upper[j] and not abs(gradient[j]) < np.inf:
            gradient[j] = 0.0
    for k in unsigned_range(0, jacobian.size):
        if state.lower[column[k]] == state.upper[column[k]] and not abs(jacobian[k]) < np.inf:
            jacobian[k] = 0.0
    return is_finite_vector(gradient) and is_finite_vector(jacobian)


@kernel
def _read_matrix(state: State, source: Vector, matrix: Matrix, row_scale: Vector) -> None:
    """An entry that is not finite becomes zero: a point such as x = 0 of x^1.5 is usable without its curvature."""
    value, start, column, scale = matrix.value, matrix.start, matrix.column, state.scale
    for k in unsigned_range(0, value.size):
        value[k] = source[k] if abs(source[k]) < np.inf else 0.0
    for i in unsigned_range(0, matrix.rows if state.is_scaled else 0):
        for k in unsigned_range(start[i], start[i + to_unsigned(1)]):
            value[k] *= row_scale[i] * scale[column[k]]


@kernel
def read_derivatives(state: State) -> None:
    model, scale = state.model, state.scale
    for j in unsigned_range(0, state.n):
        state.gradient[j] = model.gradient[j] * scale[j]
    _read_matrix(state, model.jacobian, state.jacobian, scale[state.n :])
    if state.has_model_hessian:
        _read_matrix(state, model.hessian, state.hessian, scale)
