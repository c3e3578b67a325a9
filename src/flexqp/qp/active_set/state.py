"""The state of the active-set method.

Each row is inactive (y = 0), in the working set (at a bound, with 0 <= |y| <= mu), or saturated (|y| = mu).
"""

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.record import Record
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import create_filled
from flexqp.kkt.dense import round_up_to_four
from flexqp.qp.active_set.working_set import WorkingSet, create_working_set
from flexqp.qp.preprocessing.scaled_problem import PrimalDualPoint, create_point


class ActiveSetState(Record):
    """The point is in the user's units. Steps are in the variables u of `HessianFactor`."""

    point: PrimalDualPoint
    working_set: WorkingSet
    mu: Vector
    side: Vector  # For each row: +1 or -1 if it is in the working set at its upper or lower bound, else zero.
    allowed_lower: Vector  # The values of each row that agree with its multiplier.
    allowed_upper: Vector

    pending_step: Vector  # The step in u that has not been applied to x.
    gradient: Vector
    direction: Vector
    step_in_x: Vector
    row_residual: Vector  # This and the next two have an entry for each row of the working set.
    projection: Vector
    multiplier_direction: Vector
    step_norm: float  # The largest norm in u during this pass, which bounds the rounding error of x.

    penalty_parameter: float  # t in mu = t priority, or infinity while the hard rows are hard.
    top_weight: float  # In place of an infinite priority.
    next_top_weight: float  # For a warm start: a smaller one that would have sufficed.
    regularization: float
    factor_version: int  # Of the Hessian factor and of the matrices, for which the working set is factorised.
    matrix_version: int
    is_pass_running: bool
    is_at_origin: bool
    pass_count: int
    penalty_increase_count: int
    iteration_count: int
    work: float


@builder
def create_active_set_state(n: int, row_count: int) -> ActiveSetState:
    state, stride, zero = ActiveSetState(), round_up_to_four(n), np.float64(0.0)
    state.point, state.working_set = create_point(n, row_count), create_working_set(n)
    state.mu, state.side = np.empty(row_count), np.empty(row_count)
    state.allowed_lower, state.allowed_upper = np.empty(row_count), np.empty(row_count)
    state.pending_step, state.gradient = create_filled(stride, zero), create_filled(stride, zero)
    state.direction, state.step_in_x = create_filled(stride, zero), create_filled(stride, zero)
    state.row_residual, state.projection = create_filled(stride, zero), create_filled(stride, zero)
    state.multiplier_direction = create_filled(stride, zero)
    state.penalty_parameter = state.top_weight = np.inf
    return state


@kernel
def get_multiplier_range(problem: StandardForm, row: int, side: float, mu: float) -> tuple[float, float]:
    """Return the interval of the multiplier of `row` while it is at the bound on `side`."""
    if problem.lower[row] == problem.upper[row]:
        return -mu, mu
    return (0.0, mu) if side > 0.0 else (-mu, 0.0)


@kernel
def update_allowed_values(problem: StandardForm, state: ActiveSetState, row: int) -> None:
    """Set the values of `row` at which it need not enter the working set."""
    y, lower, upper = state.point.y[row], problem.lower[row], problem.upper[row]
    if state.side[row] != 0.0:
        lower, upper = -np.inf, np.inf
    elif y >= state.mu[row]:
        lower, upper = upper, np.inf
    elif y <= -state.mu[row]:
        lower, upper = -np.inf, lower
    state.allowed_lower[row], state.allowed_upper[row] = lower, upper
