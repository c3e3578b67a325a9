"""Simplicial columns that fill much of the last supernode's rows, as in a problem with a few dense constraints.

They are copied to the rows of one dense block, so that their update and their substitutions need no indices.
"""

from flexqp._jit.arrays import to_bool, to_signed
from flexqp._jit.decorators import formula, kernel
from flexqp._jit.simd import Pointer, get_pointer
from flexqp.kkt.dense import clear_padded, multiply_rows, scale_padded, subtract_row_combination
from flexqp.kkt.symbolic import DENSE_CHUNK_SIZE, SparseSystem


@formula
def _get_block_shape(S: SparseSystem) -> tuple[int, int]:
    return S.simplicial_count - S.first_dense_column, S.size - S.supernode_column[S.supernode_count - 1]


@kernel
def subtract_dense_update(S: SparseSystem, pivot: Pointer, address: Pointer) -> None:
    """Fill the block B, and subtract B' D B from the last supernode, whose rows are at `address` in `S.value`."""
    count, width = _get_block_shape(S)
    first_row, value, row = S.size - width, get_pointer(S.value, 0), get_pointer(S.row, 0)
    start, product = get_pointer(S.row_start, S.first_dense_column), get_pointer(S.dense_scratch, 0)
    weighted = get_pointer(product, width * width)
    clear_padded(to_signed(0), width * width, product)
    for first in range(0, count, DENSE_CHUNK_SIZE):
        chunk, chunk_size = get_pointer(S.dense_block, first * width), min(DENSE_CHUNK_SIZE, count - first)
        for k in range(chunk_size):
            block_row = get_pointer(chunk, k * width)
            for p in range(start[first + k], start[first + k + 1]):
                block_row[row[p] - first_row] = value[p]
            diagonal = pivot[S.first_dense_column + first + k]
            scale_padded(diagonal, block_row, to_signed(0), width, get_pointer(weighted, k * width))
        for j in range(width):
            weights, out = get_pointer(weighted, j), get_pointer(product, j * width)
            subtract_row_combination(chunk, width, chunk_size, weights, width, j & ~3, width, out)
    for j in range(width):
        for i in range(j, width):
            value[address[first_row + i] + 4 * j] += product[j * width + i]


@kernel
def substitute_dense_forward(S: SparseSystem) -> None:
    count, width = _get_block_shape(S)
    block, weights = get_pointer(S.dense_block, 0), get_pointer(S.x, S.first_dense_column)
    out = get_pointer(S.x, S.size - width)
    subtract_row_combination(block, width, count, weights, to_signed(1), to_signed(0), width, out)


@kernel
def substitute_dense_backward(S: SparseSystem) -> None:
    count, width = _get_block_shape(S)
    x, inverse_pivot = get_pointer(S.x, S.first_dense_column), get_pointer(S.inverse_pivot, S.first_dense_column)
    product = get_pointer(S.dense_scratch, 0)
    multiply_rows(
        get_pointer(S.dense_block, 0), width, count, to_bool(False), get_pointer(S.x, S.size - width), product
    )
    for k in range(count):
        x[k] = x[k] * inverse_pivot[k] - product[k]
