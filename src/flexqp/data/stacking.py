"""Kernels that validate a user's matrices and copy them into the CSR matrices of the standard form."""

import numpy as np

from flexqp._jit.arrays import UInt32Vector, Vector, to_signed, to_unsigned, unsigned_range
from flexqp._jit.decorators import builder, entry, formula, kernel
from flexqp._jit.simd import Pointer, get_pointer
from flexqp.data.conversion import CSR, DENSE, Block
from flexqp.data.csr import Matrix, get_diagonal_entry

# The error codes of validation.
OK, INVALID_INDICES, NON_CANONICAL, NOT_FINITE, ASYMMETRIC, INVALID_BOUNDS, NOT_POSITIVE = range(7)

DenseBlock = tuple[Pointer, int, int, int]
"""A dense matrix as (data, row_count, row_stride, column_stride)."""

_MAX_ASYMMETRY = 2e-6  # What single-precision arithmetic leaves, relative to the diagonal.
_MAX_FLAT_ASYMMETRY = 1e-15  # For a variable without curvature, relative to the largest diagonal entry.
_MIN_DENSE_FRACTION = 0.4  # With a larger fraction of nonzeros, a dense matrix keeps its zeros.


@builder
def allocate_matrix(row_count: int, column_count: int, entry_count: int) -> Matrix:
    """Return a matrix whose rows are yet to be written by `append_block`."""
    M = Matrix()
    M.rows, M.columns = row_count, column_count
    M.start, M.run_end = np.empty(row_count + 1, np.uint32), np.empty(row_count, np.uint32)
    M.column, M.value = np.empty(entry_count, np.uint32), np.empty(entry_count)
    for i in unsigned_range(0, row_count + 1):
        M.start[i] = 0
    return M


@kernel
def count_dense_entries(block: DenseBlock, n: int) -> int:
    """Return the number of entries that `append_dense_block` stores."""
    data, row_count, row_stride, column_stride = block
    count, size = 0, row_count * n
    if column_stride == 1 and row_stride == n or row_stride == 1 and column_stride == row_count:
        for chunk_start in range(0, size, 256):  # Most dense matrices reach the threshold early.
            for k in range(chunk_start, min(chunk_start + 256, size)):
                count += data[k] != 0.0
            if count > _MIN_DENSE_FRACTION * size:
                break
    else:
        for i in range(row_count):
            for j in range(n):
                count += data[i * row_stride + j * column_stride] != 0.0
    return size if count > _MIN_DENSE_FRACTION * size else count


@formula
def _has_nonzero(eight_entries: Pointer) -> bool:
    has_nonzero = False
    for j in range(8):
        has_nonzero |= eight_entries[j] != 0.0
    return has_nonzero


@kernel
def append_dense_block(block: DenseBlock, entry_count: int, M: Matrix, first_row: int) -> None:
    """Write the rows of `block` to M from `first_row` on. The rows before it must have been written."""
    data, row_count, row_stride, column_stride = block
    n, start, column, value = (
        M.columns,
        get_pointer(M.start, first_row),
        get_pointer(M.column, 0),
        get_pointer(M.value, 0),
    )
    end = to_signed(start[0])
    for i in range(row_count):
        row = get_pointer(data, i * row_stride)
        if entry_count == row_count * n:
            for j in range(n):
                column[end + j] = j
            for j in range(n):
                value[end + j] = row[j * column_stride]
            end += n
        else:
            for block_start in range(0, n, 8):
                if column_stride == 1 and block_start + 8 <= n and not _has_nonzero(get_pointer(row, block_start)):
                    continue
                for j in range(block_start, min(block_start + 8, n)):
                    if row[j * column_stride] != 0.0:
                        column[end], value[end] = j, row[j * column_stride]
                        end += 1
        start[i + 1] = end


@kernel
def count_block_entries(block: Block, n: int) -> int:
    """Return the number of entries that `append_block` stores, or -1 if the index arrays are out of range."""
    layout, row_count, indptr, indices, data = block
    if layout == DENSE:
        return count_dense_entries((get_pointer(data, 0), row_count, n, to_signed(1)), n)
    outer_size, inner_size = (row_count, n) if layout == CSR else (n, row_count)
    if indptr.size != outer_size + 1 or indptr[0] != 0 or not 0 <= indptr[outer_size] <= min(indices.size, data.size):
        return -1
    error_count = 0
    for i in unsigned_range(0, outer_size):
        error_count += indptr[i] > indptr[i + to_unsigned(1)]
    for k in unsigned_range(0, indptr[outer_size]):
        error_count += (indices[k] < 0) | (indices[k] >= inner_size)
    return -1 if error_count else indptr[outer_size]


@kernel
def _append_csc_block(block: Block, entry_count: int, M: Matrix, first_row: int) -> None:
    _, row_count, indptr, indices, data = block
    start, column, value, one = M.start[first_row:], M.column, M.value, to_unsigned(1)
    for i in unsigned_range(0, row_count):
        start[i + one] = 0
    for k in unsigned_range(0, entry_count):
        start[to_unsigned(indices[k]) + one] += 1
    end = to_unsigned(start[0])
    for i in unsigned_range(0, row_count):  # start[i + 1] is the cursor of row i, and finishes at its end.
        start[i + one], end = end, end + start[i + one]
    for j in unsigned_range(0, M.columns):
        for k in unsigned_range(indptr[j], indptr[j + one]):
            cursor = to_unsigned(indices[k]) + one
            column[start[cursor]], value[start[cursor]] = j, data[k]
            start[cursor] += 1


@kernel
def are_entries_finite(M: Matrix, first_row: int, row_count: int) -> bool:
    value, nan_accumulator = M.value, 0.0
    for k in unsigned_range(M.start[first_row], M.start[first_row + row_count]):
        nan_accumulator += 0.0 * value[k]
    return nan_accumulator == 0.0


@kernel
def append_block(block: Block, entry_count: int, M: Matrix, first_row: int) -> int:
    """Like `append_dense_block`, for any layout. Return an error code."""
    layout, row_count, indptr, indices, data = block
    one, is_canonical = to_unsigned(1), True
    if layout == DENSE:
        append_dense_block((get_pointer(data, 0), row_count, M.columns, to_signed(1)), entry_count, M, first_row)
    elif layout == CSR:
        start, column, value, first = M.start[first_row:], M.column, M.value, to_unsigned(M.start[first_row])
        for i in unsigned_range(0, row_count):
            start[i + one] = first + to_unsigned(indptr[i + one])
        for k in unsigned_range(0, entry_count):
            column[first + k], value[first + k] = indices[k], data[k]
    else:
        _append_csc_block(block, entry_count, M, first_row)
    for i in unsigned_range(0, 0 if layout == DENSE else indptr.size - 1):
        for k in unsigned_range(indptr[i] + 1, indptr[i + one]):
            is_canonical &= indices[k] > indices[k - one]
    return NOT_FINITE if not are_entries_finite(M, first_row, row_count) else OK if is_canonical else NON_CANONICAL


@kernel
def append_matrix_rows(source: Matrix, first_row: int, row_count: int, M: Matrix) -> None:
    """Copy rows of `source` to the same rows of M. The rows of M before them must have been written."""
    source_first, first = to_signed(source.start[first_row]), to_signed(M.start[first_row])
    for i in range(first_row + 1, first_row + row_count + 1):
        M.start[i] = to_signed(source.start[i]) - source_first + first
    column, value = get_pointer(M.column, first - source_first), get_pointer(M.value, first - source_first)
    for k in unsigned_range(source_first, source.start[first_row + row_count]):
        column[k], value[k] = source.column[k], source.value[k]


@entry
def _symmetrize_sparse(P: Matrix, sense: float) -> tuple[int, int, int]:
    cursor, root_diagonal = np.empty(P.rows, np.uint32), np.empty(P.rows)
    return _symmetrize_entries(P, sense, cursor, root_diagonal)


@kernel
def _symmetrize_entries(P: Matrix, sense: float, cursor: UInt32Vector, root_diagonal: Vector) -> tuple[int, int, int]:
    start, column, value, max_diagonal = P.start, P.column, P.value, 0.0
    for i in range(P.rows):
        diagonal = abs(get_diagonal_entry(P, i))
        cursor[i], root_diagonal[i], max_diagonal = start[i], np.sqrt(diagonal), max(max_diagonal, diagonal)
    for i in unsigned_range(0, P.rows):
        for k in unsigned_range(cursor[i], start[i + 1]):
            j = column[k]
            mirror = cursor[j]
            if j < i or mirror == start[j + 1] or column[mirror] != i:
                return NON_CANONICAL, 0, 0
            asymmetry, scale = abs(value[k] - value[mirror]), root_diagonal[i] * root_diagonal[j]
            if asymmetry > _MAX_ASYMMETRY * max(scale, abs(value[k])):
                if asymmetry > _MAX_FLAT_ASYMMETRY * max_diagonal or scale > 0.0:
                    return ASYMMETRIC, to_signed(i), to_signed(j)
            value[k] = value[mirror] = 0.5 * sense * (value[k] + value[mirror])
            cursor[j] += 1
    return OK, 0, 0


@kernel
def symmetrize_matrix(P: Matrix, sense: float) -> tuple[int, int, int]:
    """Replace P by sense (P + P') / 2. Return an error code and, for `ASYMMETRIC`, the indices of an entry."""
    n, value = P.rows, get_pointer(P.value, 0)
    if P.value.size == n * n:
        total_asymmetry, min_diagonal = 0.0, np.inf
        for i in range(n):
            min_diagonal = min(min_diagonal, abs(value[i * n + i]))
            for j in range(i):
                total_asymmetry += abs(value[i * n + j] - value[j * n + i])
        if total_asymmetry <= _MAX_ASYMMETRY * min_diagonal:
            for i in range(n if total_asymmetry > 0.0 or sense < 0.0 else 0):
                for j in range(i + 1):
                    value[i * n + j] = value[j * n + i] = 0.5 * sense * (value[i * n + j] + value[j * n + i])
            return OK, 0, 0
    elif P.value.size == n and sense > 0.0:
        is_diagonal = True
        for i in unsigned_range(0, n):
            is_diagonal &= (P.start[i] == i) & (P.column[i] == i)
        if is_diagonal:
            return OK, 0, 0
    return _symmetrize_sparse(P, sense)
