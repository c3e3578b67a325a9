"""The scaled problem and the current iterate. A vector over rows has the variables first and then g, as in the QP."""

import numpy as np

from flexqp._jit.arrays import Array2D, UInt32Vector, Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import builder, formula
from flexqp._jit.record import Record
from flexqp.data.csr import Matrix, create_matrix
from flexqp.data.vectors import create_filled
from flexqp.nlp.models.compiled import CompiledModel

# The rows of the table that the caller shares with the iteration, in the user's units.
LOWER, UPPER, SOFT_PENALTY, PRIORITY, POINT, MULTIPLIERS, BEST_POINT, BEST_MULTIPLIERS = range(8)
TABLE_ROW_COUNT = 8
Patterns = tuple[UInt32Vector, UInt32Vector, UInt32Vector, UInt32Vector]
"""The row starts and the columns of the Jacobian, and then those of the Hessian."""


class State(Record):
    n: int
    row_count: int
    model: CompiledModel
    table: Array2D
    eps_abs: float
    eps_rel: float
    has_model_hessian: bool  # False if quasi-Newton updates write `hessian`.

    scale: Vector  # The user's x is `scale` times the iteration's. It is 1 on the rows of g.
    inverse_scale: Vector
    is_scaled: bool
    lower: Vector
    upper: Vector
    soft_penalty: Vector  # Infinite on a hard row.
    row_penalty: Vector  # Of each row in the subproblem.
    penalty_parameter: float  # The common factor in the penalties of the hard rows.
    row_size: Vector  # The largest entry that the row's gradient has had in this solve.
    objective_weight: float  # 1, or 0 during feasibility restoration.

    w: Vector  # x, then g(x).
    y: Vector
    objective: float
    gradient: Vector
    jacobian: Matrix
    hessian: Matrix
    diagonal_indices: UInt32Vector  # Into `hessian.value`.

    step: Vector  # dx, then the linearised change of g.
    step_y: Vector  # The subproblem's multipliers.
    trial: Vector  # Like `w`, at the point that the model last evaluated.
    trial_objective: float
    scratch: Vector


@formula
def compute_violation(value: float, lower: float, upper: float) -> float:
    return max(lower - value, value - upper, 0.0)


@builder
def create_zeros(size: int) -> Vector:
    return create_filled(size, np.float64(0.0))


@builder
def create_state(model: CompiledModel, patterns: Patterns, table: Array2D) -> State:
    state, n, row_count = State(), model.gradient.size, model.point.size
    state.n, state.row_count, state.model, state.table = n, row_count, model, table
    state.scale, state.lower, state.upper = create_zeros(row_count), create_zeros(row_count), create_zeros(row_count)
    state.soft_penalty, state.row_penalty = table[SOFT_PENALTY], create_filled(row_count, np.inf)
    state.row_size, state.w, state.y = create_zeros(row_count), create_zeros(row_count), create_zeros(row_count)
    state.step, state.step_y, state.trial = create_zeros(row_count), create_zeros(row_count), create_zeros(row_count)
    state.inverse_scale = create_zeros(row_count)
    state.gradient, state.scratch = create_zeros(n), create_zeros(row_count)
    state.jacobian = create_matrix(n, patterns[0], patterns[1], create_zeros(model.jacobian.size))
    state.hessian = create_matrix(n, patterns[2], patterns[3], create_zeros(model.hessian.size))
    state.diagonal_indices = diagonal_indices = np.empty(n, np.uint32)
    start, column = patterns[2], patterns[3]
    for j in unsigned_range(0, n):
        for k in unsigned_range(start[j], start[j + to_unsigned(1)]):
            if column[k] == j:
                diagonal_indices[j] = k
    return state
