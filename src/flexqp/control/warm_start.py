"""The compiled work between two solves of a transcription: the shift of the solution, and the initial conditions."""

import numpy as np

from flexqp._jit.arrays import Array2D, Vector, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import Record
from flexqp.data.vectors import copy_vector
from flexqp.nlp.scaling import is_finite_vector


class StageLayout(Record):
    """The sizes of a transcription, and the arrays that it shares with its solver and its model."""

    horizon: int
    state_count: int
    augmented_count: int  # The size of the augmented state, which the input follows.
    width: int  # The number of variables of a stage.
    row_count: int  # Of a stage.
    variable_count: int  # Of the whole problem.
    has_rates: bool

    lower: Vector
    upper: Vector
    w: Vector
    y: Vector
    parameters: Array2D
    is_start_free: Vector
    first_bounds: Array2D  # At the first stage: the lower and upper bounds of the input, and then of its rate.
    first_input_window: Array2D  # The lower and upper bounds of the first input, narrowed by those of the rate.

    # The arguments and the result of the function that computes the next state.
    stage_variables: Vector
    stage_parameters: Vector
    next_state: Vector


@entry
def create_layout(
    sizes: tuple[int, int, int, int, int, int],
    has_rates: bool,
    solver_vectors: tuple[Vector, Vector, Vector, Vector],
    tables: tuple[Array2D, Array2D, Array2D],
    vectors: tuple[Vector, Vector, Vector, Vector],
) -> StageLayout:
    layout = StageLayout()
    layout.horizon, layout.state_count, layout.augmented_count = sizes[:3]
    layout.width, layout.row_count, layout.variable_count = sizes[3:]
    layout.has_rates = has_rates
    layout.lower, layout.upper, layout.w, layout.y = solver_vectors
    layout.parameters, layout.first_bounds, layout.first_input_window = tables
    layout.is_start_free, layout.stage_variables, layout.stage_parameters, layout.next_state = vectors
    return layout


@kernel
def _shift_left(vector: Vector, offset: int) -> None:
    source = vector[offset:]
    for k in unsigned_range(0, source.size):
        vector[k] = source[k]


@entry
def load_stage(layout: StageLayout, stage: int) -> None:
    """Write the arguments of the function that computes the state after `stage`."""
    copy_vector(layout.w[stage * layout.width : (stage + 1) * layout.width], layout.stage_variables)
    copy_vector(layout.parameters[stage], layout.stage_parameters)


@entry
def store_next_state(layout: StageLayout, stage: int) -> bool:
    """Make the result of that function the state after `stage`. Returns False, and does not, if it is not finite."""
    is_finite = is_finite_vector(layout.next_state)
    if is_finite:
        copy_vector(layout.next_state, layout.w[(stage + 1) * layout.width :])
    return is_finite


@entry
def shift_stages(layout: StageLayout) -> None:
    """Give each stage the variables and multipliers of its successor, and load the last, which keeps its input."""
    y, n, end = layout.y, layout.variable_count, layout.horizon * layout.width + layout.augmented_count
    _shift_left(layout.w[:end], layout.width)
    _shift_left(y[:end], layout.width)
    copy_vector(y[n : n + layout.augmented_count], y)  # The bounds that fix the new start replace the dynamics.
    _shift_left(y[n : n + layout.horizon * layout.row_count], layout.row_count)
    load_stage(layout, layout.horizon - 1)


@entry
def set_previous_input(layout: StageLayout, previous_input: Vector) -> None:
    """Set the bounds of the first input and of its predecessor. If `previous_input` is empty, the first rate is free.

    The rate bounds narrow the bounds of the first input, as far as the two are compatible.
    """
    bounds, window, lower, upper = layout.first_bounds, layout.first_input_window, layout.lower, layout.upper
    for j in range(bounds.shape[1]):
        low, high = (previous_input[j], previous_input[j]) if previous_input.size else (-np.inf, np.inf)
        if layout.has_rates:
            lower[layout.state_count + j], upper[layout.state_count + j] = low, high
        window[0, j] = lower[layout.augmented_count + j] = clip(low + bounds[2, j], bounds[0, j], bounds[1, j])
        window[1, j] = upper[layout.augmented_count + j] = clip(high + bounds[3, j], bounds[0, j], bounds[1, j])


@entry
def set_initial_conditions(layout: StageLayout, start: Vector, previous_input: Vector) -> bool:
    """Fix the initial state, except for its free entries. Returns False, and leaves it, if `start` is not finite."""
    set_previous_input(layout, previous_input)
    is_finite = is_finite_vector(start)
    for j in unsigned_range(0, start.size if is_finite else 0):
        if not layout.is_start_free[j]:
            layout.lower[j] = layout.upper[j] = layout.w[j] = start[j]
    return is_finite
