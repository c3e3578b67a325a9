"""Transformations of a problem that keep its sizes: removal of negligible entries, and a change of variables."""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp.data.csr import Matrix, compute_row_residual, create_matrix_like, get_diagonal_entry
from flexqp.data.standard_form import StandardForm, copy_standard_form
from flexqp.data.vectors import copy_vector, create_filled


class PresolveOptions(NamedTuple):
    drop_factor: float = 4.0  # The rounding error of a row, in machine epsilons of its largest entry.
    min_bound_fraction: float = 1e-3  # A term that can reach this fraction of its row's bound is significant.


OPTIONS = PresolveOptions()


@kernel
def get_drop_tolerance(problem: StandardForm) -> float:
    return OPTIONS.drop_factor * problem.data_epsilon


@kernel
def find_entry_range(M: Matrix) -> tuple[float, float]:
    """Return the smallest and the largest nonzero magnitude in M, or (inf, 0)."""
    # The bit patterns of magnitudes have the same order, and integer reductions vectorise.
    bits = M.value.view(np.int64)
    mask = np.int64(0x7FFF_FFFF_FFFF_FFFF)
    min_bits, max_bits = np.float64(np.inf).view(np.int64) - 1, np.int64(0)
    for k in unsigned_range(0, bits.size):
        magnitude = bits[k] & mask
        min_bits, max_bits = min(min_bits, (magnitude - 1) & mask), max(max_bits, magnitude)
    return np.int64(min_bits + 1).view(np.float64), np.int64(max_bits).view(np.float64)


@builder
def replace_constraint_matrix(problem: StandardForm, C: Matrix) -> StandardForm:
    copy = copy_standard_form(problem)
    copy.C = C
    return copy


@kernel
def _find_row_maximum(M: Matrix, row: int) -> float:
    maximum = 0.0
    for k in unsigned_range(M.start[row], M.start[row + 1]):
        maximum = max(maximum, abs(M.value[k]))
    return maximum


@kernel
def _get_bound_magnitude(problem: StandardForm, row: int) -> float:
    """Return the smaller magnitude of the finite bounds of `row`, or zero if it has none."""
    magnitude = min(abs(problem.lower[row]), abs(problem.upper[row]))
    return magnitude if magnitude < np.inf else 0.0


@builder
def copy_constraint_matrix(problem: StandardForm) -> StandardForm:
    """Return `problem` with its own copy of the values of C."""
    C = create_matrix_like(problem.C)
    copy_vector(problem.C.value, C.value)
    return replace_constraint_matrix(problem, C)


@builder
def drop_unscaled_columns(problem: StandardForm) -> None:
    """Set the columns of C that consist only of rounding errors to zero.

    A variable with a cost, a curvature or a large bound has a scale, so it is left to `drop_negligible_entries`.
    """
    C, tolerance = problem.C, get_drop_tolerance(problem)
    has_scale = np.empty(C.columns, np.bool_)
    for j in range(C.columns):
        has_scale[j] = problem.q[j] != 0.0 or get_diagonal_entry(problem.P, j) != 0.0
    for i in range(C.rows):
        threshold = tolerance * _find_row_maximum(C, i)
        min_term = OPTIONS.min_bound_fraction * _get_bound_magnitude(problem, C.columns + i)
        for k in unsigned_range(C.start[i], C.start[i + 1]):
            magnitude, j = abs(C.value[k]), to_signed(C.column[k])
            has_scale[j] |= magnitude > threshold or 0.0 < min_term < magnitude * _get_bound_magnitude(problem, j)
    for k in unsigned_range(0, C.value.size):
        C.value[k] *= has_scale[C.column[k]]


@kernel
def drop_negligible_entries(problem: StandardForm, column_unit: Vector) -> bool:
    """Set the entries of C that are below the rounding error of their row to zero. Return True if there were any.

    An entry is kept if its variable's magnitude in `column_unit` makes it significant.
    """
    C, tolerance, has_dropped = problem.C, get_drop_tolerance(problem), False
    for i in range(C.rows):
        entries, max_term = unsigned_range(C.start[i], C.start[i + 1]), 0.0
        for k in entries:
            max_term = max(max_term, abs(C.value[k]) * column_unit[C.column[k]])
        entry_threshold, term_threshold = tolerance * _find_row_maximum(C, i), np.sqrt(tolerance) * max_term
        for k in entries:
            magnitude = abs(C.value[k])
            if 0.0 < magnitude <= entry_threshold and magnitude * column_unit[C.column[k]] <= term_threshold:
                C.value[k], has_dropped = 0.0, True
    return has_dropped


@kernel
def drop_equilibrated_entries(C: Matrix, equilibrated: Matrix, tolerance: float) -> bool:
    """Zero the entries of C that are below `tolerance` of their row in `equilibrated`. Return True if there are any."""
    has_dropped = False
    for i in range(C.rows):
        threshold = tolerance * _find_row_maximum(equilibrated, i)
        for k in unsigned_range(C.start[i], C.start[i + 1]):
            if 0.0 < abs(equilibrated.value[k]) <= threshold:
                C.value[k], has_dropped = 0.0, True
    return has_dropped


@builder
def round_to_powers_of_two(values: Vector) -> Vector:
    """Return scale factors near `values` by which multiplication is exact."""
    powers = np.empty(values.size)
    for i in unsigned_range(0, values.size):
        powers[i] = np.exp2(np.rint(np.log2(values[i])))
    return powers


@builder
def _substitute_matrix(M: Matrix, row_factor: Vector, column_factor: Vector) -> Matrix:
    result = create_matrix_like(M)
    for i in range(M.rows):
        for k in unsigned_range(M.start[i], M.start[i + 1]):
            result.value[k] = M.value[k] * (row_factor[i] * column_factor[M.column[k]])
    return result


@entry
def change_variables(problem: StandardForm, origin: Vector, unit: Vector, cost_unit: float) -> StandardForm:
    """Return `problem` in the variables (x - origin) / unit[:n], with row i divided by unit[i].

    The objective is divided by `cost_unit`, and loses its value at `origin`. Fixed variables must have their values in
    `origin`, and are removed from the matrices. The units must be powers of two, and the new vectors are computed in
    compensated arithmetic, so a conflict between rows stays visible however large `origin` is.
    """
    result, n, row_count = copy_standard_form(problem), problem.q.size, problem.lower.size
    column_factor, hessian_factor, row_factor = np.empty(n), np.empty(n), np.empty(row_count)
    result.q, result.penalty, result.offset = np.empty(n), np.empty(row_count), 0.0
    result.lower, result.upper = create_filled(row_count, -np.inf), create_filled(row_count, np.inf)
    for j in range(n):
        column_factor[j] = 0.0 if problem.lower[j] == problem.upper[j] else unit[j]
        hessian_factor[j] = column_factor[j] / cost_unit
        result.q[j] = compute_row_residual(problem.P, j, origin, -problem.q[j])[0] * hessian_factor[j]
    for i in range(row_count):
        row_factor[i] = 1.0 / unit[i]
        result.penalty[i] = problem.penalty[i] * unit[i] / cost_unit
        for bounds, new_bounds in ((problem.lower, result.lower), (problem.upper, result.upper)):
            if abs(bounds[i]) < np.inf:
                residual = (
                    origin[i] - bounds[i] if i < n else compute_row_residual(problem.C, i - n, origin, bounds[i])[0]
                )
                new_bounds[i] = -residual * row_factor[i]
    result.P = _substitute_matrix(problem.P, hessian_factor, column_factor)
    result.C = _substitute_matrix(problem.C, row_factor[n:], column_factor)
    return result
