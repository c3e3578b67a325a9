"""The working set, as an updatable factorisation M = T Q of its rows in the variables of `HessianFactor`.

Q has orthonormal rows and T is lower triangular. Unlike a Cholesky factor of M M', this does not square the condition
number, so nearly parallel rows can be told from dependent ones.
"""

import numpy as np

from flexqp._jit.arrays import Int64Vector, Vector, to_bool, to_signed
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.record import Record
from flexqp._jit.simd import Pointer, disable_loop_unrolling, get_pointer, load_simd, store_simd
from flexqp.data.vectors import create_filled
from flexqp.kkt.dense import compute_padded_dot, multiply_rows, round_up_to_four, scale_padded, subtract_row_combination
from flexqp.qp.active_set.options import OPTIONS


class WorkingSet(Record):
    size: int
    stride: int  # Of Q and T.
    rows: Int64Vector  # The indices in [I; C].
    row_norms: Vector
    Q: Vector
    T: Vector
    inverse_diagonal: Vector  # Of T.
    coefficients: Vector  # After `orthogonalize`, the projection of the vector on the rows of Q.
    correction: Vector


@builder
def create_working_set(n: int) -> WorkingSet:
    working_set, stride, zero = WorkingSet(), round_up_to_four(n), np.float64(0.0)
    working_set.stride, working_set.rows = stride, np.empty(stride, np.int64)
    working_set.Q, working_set.T = create_filled(stride * stride, zero), create_filled(stride * stride, zero)
    working_set.row_norms, working_set.inverse_diagonal = np.empty(stride), np.empty(stride)
    working_set.coefficients, working_set.correction = np.empty(stride), np.empty(stride)
    return working_set


@kernel
def project_on_basis(working_set: WorkingSet, vector: Pointer, out: Pointer) -> None:
    """out = Q vector."""
    multiply_rows(get_pointer(working_set.Q, 0), working_set.stride, working_set.size, to_bool(False), vector, out)


@kernel
def subtract_basis_combination(working_set: WorkingSet, weights: Pointer, vector: Pointer) -> None:
    """vector -= Q' weights."""
    Q, stride = get_pointer(working_set.Q, 0), working_set.stride
    subtract_row_combination(Q, stride, working_set.size, weights, to_signed(1), to_signed(0), stride, vector)


@kernel
def orthogonalize(working_set: WorkingSet, vector: Pointer) -> tuple[float, float]:
    """Remove the span of the working set from `vector` by Gram-Schmidt. Return its squared norm before and after."""
    stride, coefficients = working_set.stride, get_pointer(working_set.coefficients, 0)
    squared_norm = compute_padded_dot(vector, vector, stride)
    if working_set.size == 0:
        return squared_norm, squared_norm
    project_on_basis(working_set, vector, coefficients)
    subtract_basis_combination(working_set, coefficients, vector)
    remainder = compute_padded_dot(vector, vector, stride)
    if remainder < OPTIONS.reorthogonalization_ratio * squared_norm:
        correction = get_pointer(working_set.correction, 0)
        project_on_basis(working_set, vector, correction)
        subtract_basis_combination(working_set, correction, vector)
        for k in range(0, working_set.size, 4):
            store_simd(coefficients, k, load_simd(coefficients, k) + load_simd(correction, k))
        remainder = compute_padded_dot(vector, vector, stride)
    return squared_norm, remainder


@kernel
def append_row(working_set: WorkingSet, row: int, vector: Pointer, squared_norm: float, remainder: float) -> None:
    """Add `row`, for which `orthogonalize` has just produced `vector` and the two squared norms."""
    size, stride, diagonal = working_set.size, working_set.stride, np.sqrt(remainder)
    T_row, coefficients = get_pointer(working_set.T, size * stride), get_pointer(working_set.coefficients, 0)
    for k in range(0, size, 4):
        store_simd(T_row, k, load_simd(coefficients, k))
        disable_loop_unrolling()
    T_row[size] = diagonal
    get_pointer(working_set.inverse_diagonal, 0)[size] = inverse = 1.0 / diagonal
    scale_padded(inverse, vector, to_signed(0), stride, get_pointer(working_set.Q, size * stride))
    get_pointer(working_set.rows, 0)[size], get_pointer(working_set.row_norms, 0)[size] = row, np.sqrt(squared_norm)
    working_set.size = size + 1


@kernel
def remove_row(working_set: WorkingSet, position: int) -> None:
    """Delete the row at `position`, and restore the triangular form of T by Givens rotations."""
    size, stride, T = working_set.size - 1, working_set.stride, get_pointer(working_set.T, 0)
    rows, row_norms = get_pointer(working_set.rows, 0), get_pointer(working_set.row_norms, 0)
    for k in range(position, size):
        rows[k], row_norms[k] = rows[k + 1], row_norms[k + 1]
        for j in range(0, k + 2, 4):
            store_simd(T, k * stride + j, load_simd(T, (k + 1) * stride + j))
            disable_loop_unrolling()
    for k in range(position, size):
        a, b = T[k * stride + k], T[k * stride + k + 1]
        inverse_norm = 1.0 / np.sqrt(a * a + b * b)
        cosine, sine = a * inverse_norm, b * inverse_norm
        for i in range(k, size):
            pair = get_pointer(T, i * stride + k)
            pair[0], pair[1] = cosine * pair[0] + sine * pair[1], cosine * pair[1] - sine * pair[0]
            disable_loop_unrolling()
        get_pointer(working_set.inverse_diagonal, 0)[k] = inverse_norm
        first, second = get_pointer(working_set.Q, k * stride), get_pointer(working_set.Q, (k + 1) * stride)
        for j in range(0, stride, 4):
            upper, lower = load_simd(first, j), load_simd(second, j)
            store_simd(first, j, cosine * upper + sine * lower)
            store_simd(second, j, cosine * lower - sine * upper)
            disable_loop_unrolling()
    working_set.size = size


@kernel
def solve_lower(working_set: WorkingSet, vector: Pointer) -> None:
    """vector = T^-1 vector."""
    inverse_diagonal = get_pointer(working_set.inverse_diagonal, 0)
    for k in range(working_set.size):
        T_row, value = get_pointer(working_set.T, k * working_set.stride), vector[k]
        for j in range(k):
            value -= T_row[j] * vector[j]
        vector[k] = value * inverse_diagonal[k]


@kernel
def solve_upper(working_set: WorkingSet, vector: Pointer, out: Pointer) -> None:
    """out = T'^-1 vector. Overwrites `vector`."""
    inverse_diagonal = get_pointer(working_set.inverse_diagonal, 0)
    for k in range(working_set.size - 1, -1, -1):
        T_row = get_pointer(working_set.T, k * working_set.stride)
        out[k] = value = vector[k] * inverse_diagonal[k]
        for j in range(0, k, 4):  # This may also change entries from k on, which are no longer needed.
            store_simd(vector, j, load_simd(vector, j) - value * load_simd(T_row, j))
            disable_loop_unrolling()
