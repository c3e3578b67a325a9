"""The one matrix format of compiled code, and its products."""

import numpy as np

from flexqp._jit.arrays import UInt32Vector, Vector, to_signed, unsigned_range
from flexqp._jit.compensated import add_product, round_sum
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.record import Record
from flexqp._jit.simd import broadcast_scalar, load_simd, store_simd, sum_lanes


class Matrix(Record):
    """Compressed rows with sorted, distinct columns. A symmetric matrix stores both triangles.

    Row i is at `start[i]:start[i + 1]`. Its entries before `run_end[i]`, a multiple of four, lie in consecutive
    columns, so products treat them as a dense vector. If every entry is stored, `value` is the row-major matrix.
    """

    rows: int
    columns: int
    start: UInt32Vector
    run_end: UInt32Vector
    column: UInt32Vector
    value: Vector


@builder
def create_matrix(columns: int, start: UInt32Vector, column: UInt32Vector, value: Vector) -> Matrix:
    """A matrix on the given arrays, which it shares. `column` and `value` have exactly `start[-1]` entries."""
    M = Matrix()
    M.rows, M.columns, M.start, M.column, M.value = start.size - 1, columns, start, column, value
    M.run_end = np.empty(M.rows, np.uint32)
    update_run_ends(M)
    return M


@kernel
def update_run_ends(M: Matrix) -> None:
    """Compute `run_end` from `start` and `column`."""
    start, column, run_end = M.start, M.column, M.run_end
    for i in unsigned_range(0, M.rows):
        first, count = to_signed(start[i]), to_signed(start[i + 1]) - to_signed(start[i])
        run = count & ~3
        if run > 0 and column[first + run - 1] - column[first] != run - 1:
            run = 0
            while column[first + run + 3] - column[first] == run + 3:
                run += 4
        run_end[i] = first + run


@kernel
def multiply_vector(M: Matrix, x: Vector, out: Vector) -> None:
    """out[:rows] = M x."""
    start, run_end, column, value = M.start, M.run_end, M.column, M.value
    for i in unsigned_range(0, M.rows):
        first, middle, dot = to_signed(start[i]), to_signed(run_end[i]), 0.0
        if middle > first:
            shift, lanes = to_signed(column[start[i]]) - first, broadcast_scalar(0.0)
            for k in range(first, middle, 4):
                lanes += load_simd(value, k) * load_simd(x, k + shift)
            dot = sum_lanes(lanes)
        for k in unsigned_range(middle, start[i + 1]):
            dot += value[k] * x[column[k]]
        out[i] = dot


@kernel
def add_transposed_product(M: Matrix, y: Vector, out: Vector) -> None:
    """out[:columns] += M' y."""
    start, run_end, column, value = M.start, M.run_end, M.column, M.value
    for i in unsigned_range(0, M.rows):
        first, middle, weight = to_signed(start[i]), to_signed(run_end[i]), y[i]
        if weight == 0.0:
            continue
        if middle > first:
            shift = to_signed(column[start[i]]) - first
            for k in range(first, middle, 4):
                store_simd(out, k + shift, load_simd(out, k + shift) + weight * load_simd(value, k))
        for k in unsigned_range(middle, start[i + 1]):
            out[column[k]] += weight * value[k]


@kernel
def compute_row_residual(M: Matrix, row: int, x: Vector, constant: float) -> tuple[float, float]:
    """Return (M x)[row] - constant in compensated arithmetic, and (|M| |x|)[row]."""
    total, error, magnitude = -constant, 0.0, 0.0
    for k in unsigned_range(M.start[row], M.start[row + 1]):
        total, error = add_product(total, error, M.value[k], x[M.column[k]])
        magnitude += abs(M.value[k] * x[M.column[k]])
    return round_sum(total, error), magnitude


@kernel
def multiply_transposed_compensated(M: Matrix, y: Vector, out: Vector, magnitudes: Vector, scratch: Vector) -> None:
    """out[:columns] = M' y in compensated arithmetic, and magnitudes[:columns] = |M|' |y|."""
    for j in unsigned_range(0, M.columns):
        out[j] = magnitudes[j] = scratch[j] = 0.0
    for i in unsigned_range(0, M.rows):
        if y[i] != 0.0:
            for k in unsigned_range(M.start[i], M.start[i + 1]):
                j = M.column[k]
                out[j], scratch[j] = add_product(out[j], scratch[j], M.value[k], y[i])
                magnitudes[j] += abs(M.value[k] * y[i])
    for j in unsigned_range(0, M.columns):
        out[j] = round_sum(out[j], scratch[j])


@kernel
def get_diagonal_entry(M: Matrix, row: int) -> float:
    """Return M[row, row] of a square matrix, which is zero if it is not stored."""
    k, end = to_signed(M.start[row]), to_signed(M.start[row + 1])
    if end - k == M.columns:
        return M.value[k + row]
    while k < end and M.column[k] < row:
        k += 1
    return M.value[k] if k < end and M.column[k] == row else 0.0


@builder
def create_matrix_like(M: Matrix) -> Matrix:
    """Return a matrix that shares the sparsity pattern of M and has uninitialised values."""
    copy = Matrix()
    copy.rows, copy.columns = M.rows, M.columns
    copy.start, copy.run_end, copy.column = M.start, M.run_end, M.column
    copy.value = np.empty(M.value.size)
    return copy


@builder
def create_empty_matrix(n: int) -> Matrix:
    """Return the zero matrix of order `n`, with no stored entries."""
    start = np.empty(n + 1, np.uint32)
    for i in unsigned_range(0, n + 1):
        start[i] = 0
    return create_matrix(n, start, np.empty(0, np.uint32), np.empty(0))
