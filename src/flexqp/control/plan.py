"""Compiled operations on the solver's point as a plan: its cold start, and the test of its dynamics."""

import numpy as np

from flexqp._jit.arrays import Array2D, Vector
from flexqp._jit.decorators import entry
from flexqp._jit.elementary import clip
from flexqp.control.warm_start import StageLayout
from flexqp.data.vectors import fill_vector

_DYNAMICS_TOLERANCE_FACTOR = 100.0  # A plan of least violation satisfies the dynamics less exactly than an optimal one.


@entry
def write_guess(
    layout: StageLayout, start: Vector, guess: tuple[Array2D, Array2D], collocation_times: Vector, final_time: float
) -> None:
    """Set a cold start from the states and inputs in `guess`. Without states, they equal `start`.

    `final_time` is its guess, or NaN if it is fixed.
    """
    (states, inputs), w, width, state_count = guess, layout.w, layout.width, layout.state_count
    input_count, bounds = inputs.shape[1], layout.first_bounds
    fill_vector(w, np.float64(0.0))
    fill_vector(layout.y, np.float64(0.0))
    for k in range(layout.horizon + 1):
        for j in range(state_count):
            w[k * width + j] = states[k, j] if len(states) and (k or layout.is_start_free[j]) else start[j]
        if not np.isnan(final_time):
            w[k * width + layout.augmented_count - 1] = final_time
    for k in range(layout.horizon):
        first_input = k * width + layout.augmented_count
        for j in range(input_count):
            low, high = (
                (layout.lower[first_input + j], layout.upper[first_input + j]) if k else (bounds[0, j], bounds[1, j])
            )
            w[first_input + j] = clip(inputs[k, j], low, high)
            if layout.has_rates:
                w[(k + 1) * width + state_count + j] = w[first_input + j]
                w[state_count + j] = w[layout.augmented_count + j]
        for point in range(collocation_times.size):
            for j in range(state_count):
                value, next_value = w[k * width + j], w[(k + 1) * width + j]
                index = first_input + input_count + point * state_count + j
                w[index] = value + collocation_times[point] * (next_value - value)


@entry
def violates_dynamics(layout: StageLayout, is_dynamics_row: Vector, tolerance: float) -> bool:
    """Return True if the solver's last iterate does. That is no conflict, since any simulation satisfies them."""
    w, max_residual, max_state = layout.w, 0.0, 1.0
    for k in range(layout.horizon + 1):
        for j in range(layout.state_count):
            max_state = max(max_state, abs(w[k * layout.width + j]))
        for i in range(layout.row_count if k < layout.horizon else 0):
            if is_dynamics_row[i]:
                max_residual = max(max_residual, abs(w[layout.variable_count + k * layout.row_count + i]))
    return max_residual > _DYNAMICS_TOLERANCE_FACTOR * tolerance * max_state
