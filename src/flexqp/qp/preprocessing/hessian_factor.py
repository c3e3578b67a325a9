"""The dense Cholesky factorisation P + diag(shift) = R'R, stored as the upper triangular inverse J of R.

In the variables u = R x the Hessian is the identity. The explicit inverse turns each change of variables into a matrix
product, which has no chain of dependent operations.
"""

import numpy as np

from flexqp._jit.arrays import Vector, to_bool, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp._jit.simd import Pointer, get_pointer
from flexqp.data.csr import Matrix
from flexqp.data.vectors import create_filled
from flexqp.kkt.dense import (
    add_padded,
    clear_padded,
    compute_padded_dot,
    multiply_rows,
    round_up_to_four,
    scale_padded,
    subtract_row_combination,
)

MIN_RELATIVE_PIVOT = 1e-11  # A smaller fraction of the diagonal entry may be the rounding error of a singular matrix.


class HessianFactor(Record):
    n: int
    stride: int  # n, rounded up to a multiple of four.
    shift: Vector
    column_unit: Vector  # The reciprocal square roots of the diagonal.
    is_diagonal: bool
    R: Vector
    J: Vector
    version: int  # Incremented by each factorisation.


@builder
def create_hessian_factor(n: int) -> HessianFactor:
    factor, stride, zero = HessianFactor(), round_up_to_four(n), np.float64(0.0)
    factor.n, factor.stride = n, stride
    factor.shift, factor.column_unit = np.empty(n), create_filled(stride, zero)
    factor.R, factor.J = create_filled(stride * stride, zero), create_filled(stride * stride, zero)
    return factor


@kernel
def _load_upper_row(P: Matrix, row: int, stride: int, out: Pointer) -> bool:
    """Write `P[row, row:]` to `out`, with zero padding. Return True if only the diagonal entry is nonzero."""
    first, end, value = to_signed(P.start[row]), to_signed(P.start[row + 1]), get_pointer(P.value, 0)
    clear_padded(row & ~3, stride, out)
    if end - first == P.columns:
        for j in range(row, P.columns):
            out[j] = value[first + j]
        return row == P.columns - 1 or P.columns == 2 and out[1] == 0.0
    is_diagonal = True
    for k in unsigned_range(first, end):
        if P.column[k] >= row:
            out[P.column[k]] = value[k]
            is_diagonal &= P.column[k] == row
    return is_diagonal


@kernel
def _factorize_hessian(factor: HessianFactor, P: Matrix) -> bool:
    n, stride, R, J = factor.n, factor.stride, get_pointer(factor.R, 0), get_pointer(factor.J, 0)
    factor.version += 1
    first_coupled_row = n  # The rows above it are diagonal, and do not affect the others.
    for i in range(n):
        row, start = get_pointer(R, i * stride), i & ~3
        if not _load_upper_row(P, i, stride, row):
            first_coupled_row = min(first_coupled_row, i)
        diagonal = row[i] = row[i] + factor.shift[i]
        if first_coupled_row < i:
            rows = get_pointer(R, first_coupled_row * stride)
            subtract_row_combination(
                rows, stride, i - first_coupled_row, get_pointer(rows, i), stride, start, stride, row
            )
        if not row[i] > MIN_RELATIVE_PIVOT * abs(diagonal):
            return False
        inverse_pivot = 1.0 / np.sqrt(row[i])
        factor.column_unit[i] = 1.0 / np.sqrt(diagonal)
        scale_padded(inverse_pivot, row, start, stride, row)
        row[i] = inverse_pivot  # The entries before it are never used as weights, and do not reach J.
    factor.is_diagonal = first_coupled_row == n
    for i in range(n - 1, -1, -1):
        row, weights, start = get_pointer(J, i * stride), get_pointer(R, i * stride), i & ~3
        clear_padded(start, stride, row)
        row[i] = 1.0
        for block_start in range(start if i >= first_coupled_row else stride, stride, 16):
            block_stop = min(block_start + 16, stride)
            rows, row_count = get_pointer(J, (i + 1) * stride), min(block_stop, n) - i - 1
            subtract_row_combination(
                rows, stride, row_count, get_pointer(weights, i + 1), to_signed(1), block_start, block_stop, row
            )
        scale_padded(weights[i], row, start, stride, row)
    return True


@entry
def factorize_hessian(factor: HessianFactor, P: Matrix) -> bool:
    """Factorise P + diag(factor.shift). Return False if it is not safely positive definite."""
    return _factorize_hessian(factor, P)


@kernel
def is_safely_nonsingular(factor: HessianFactor) -> bool:
    """Return True if each pivot would also pass as the last one. Rounding can give a singular P positive pivots."""
    is_safe = True
    for i in range(0 if factor.is_diagonal else factor.n):
        start = i & ~3
        row = get_pointer(factor.J, i * factor.stride + start)
        is_safe &= MIN_RELATIVE_PIVOT * compute_padded_dot(row, row, factor.stride - start) < factor.column_unit[i] ** 2
    return is_safe


@kernel
def transform_gradient(factor: HessianFactor, gradient: Pointer, length: int, out: Pointer) -> None:
    """out = -J' gradient, where `gradient` has `length` entries."""
    stride, J = factor.stride, get_pointer(factor.J, 0)
    clear_padded(to_signed(0), stride, out)
    if factor.is_diagonal:
        for j in range(length):
            out[j] = -gradient[j] * factor.column_unit[j]
        return
    for start in range(0, stride, 16):
        stop = min(start + 16, stride)
        subtract_row_combination(J, stride, min(stop, length), gradient, to_signed(1), start, stop, out)


@kernel
def transform_row(factor: HessianFactor, C: Matrix, row: int, out: Pointer) -> None:
    """out = -J' c, where c is `row` of [I; C]."""
    n, stride, J = factor.n, factor.stride, get_pointer(factor.J, 0)
    if row < n:
        scale_padded(np.float64(-1.0), get_pointer(J, row * stride), to_signed(0), stride, out)
        return
    first, end = to_signed(C.start[row - n]), to_signed(C.start[row - n + 1])
    if end - first == n:
        transform_gradient(factor, get_pointer(C.value, first), n, out)
        return
    clear_padded(to_signed(0), stride, out)
    for k in unsigned_range(first, end):
        j = to_signed(C.column[k])
        start = j & ~3
        add_padded(-C.value[k], get_pointer(J, j * stride), start, start + 4 if factor.is_diagonal else stride, out)


@kernel
def transform_step(factor: HessianFactor, step: Pointer, out: Pointer) -> None:
    """out[:stride] = J step."""
    if factor.is_diagonal:
        for j in range(factor.n):
            out[j] = step[j] * factor.column_unit[j]
    else:
        multiply_rows(get_pointer(factor.J, 0), factor.stride, factor.n, to_bool(True), step, out)
