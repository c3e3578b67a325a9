"""The problem in units where rows, columns, x and y all have a magnitude of about one.

With a hat on scaled quantities, a row's value is w = primal_scale w^ / row_scale, and the objective is
f = primal_scale² f^ / cost_scale. `primal_scale` scales x^ and y^ alike and does not change the matrices, so it can
follow an update of the vectors without a new factorisation.
"""

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.record import Record
from flexqp.data.csr import Matrix, add_transposed_product, create_matrix_like, multiply_vector
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import create_filled


class ScaledProblem(Record):
    """The first n rows are the variable bounds. Their `row_scale` is the reciprocal of the column scale."""

    n: int
    row_count: int
    P: Matrix
    C: Matrix
    hessian_diagonal: Vector  # Magnitudes.
    q: Vector
    lower: Vector
    upper: Vector
    penalty: Vector  # Infinite on a hard row.
    row_scale: Vector
    is_zero_row: Vector  # One on a row without nonzeros, which keeps the user's units.
    cost_scale: float
    primal_scale: float
    mean_curvature: float
    uses_log_least_squares: bool  # Whether the scales started from `fit_log_scales`.
    scratch: Vector  # row_count + n entries.


class PrimalDualPoint(Record):
    w: Vector  # x, then Cx.
    y: Vector  # The multipliers of the bounds, then of the rows of C.
    Px: Vector
    residual: Vector  # Px + q + C'y, with the bounds included in C.


@builder
def create_scaled_problem(problem: StandardForm) -> ScaledProblem:
    """Allocate a scaled problem that shares the sparsity pattern of `problem`."""
    scaled, n, row_count = ScaledProblem(), problem.q.size, problem.lower.size
    scaled.n, scaled.row_count = n, row_count
    scaled.P, scaled.C = create_matrix_like(problem.P), create_matrix_like(problem.C)
    scaled.hessian_diagonal, scaled.q = np.empty(n), np.empty(n)
    scaled.lower, scaled.upper, scaled.penalty = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    scaled.row_scale, scaled.is_zero_row = np.empty(row_count), np.empty(row_count)
    scaled.scratch = np.empty(row_count + n)
    return scaled


@builder
def create_point(n: int, row_count: int) -> PrimalDualPoint:
    point, zero = PrimalDualPoint(), np.float64(0.0)
    point.w, point.y = create_filled(row_count, zero), create_filled(row_count, zero)
    point.Px, point.residual = np.empty(n), np.empty(n)
    return point


@kernel
def evaluate_point(P: Matrix, C: Matrix, q: Vector, objective_weight: float, point: PrimalDualPoint) -> None:
    """Compute Cx, Px and the dual residual from the x and y in `point`."""
    w, y, Px, residual, n = point.w, point.y, point.Px, point.residual, q.size
    multiply_vector(C, w, w[n:])
    multiply_vector(P, w, Px)
    for j in unsigned_range(0, n):
        residual[j] = objective_weight * (Px[j] + q[j]) + y[j]
    add_transposed_product(C, y[n:], residual)


@kernel
def evaluate_scaled_point(scaled: ScaledProblem, point: PrimalDualPoint) -> None:
    evaluate_point(scaled.P, scaled.C, scaled.q, np.float64(1.0), point)
