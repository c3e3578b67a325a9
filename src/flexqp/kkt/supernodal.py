"""The supernodal back end: the simplicial columns, then left-looking LDL' of the supernodes."""

from typing import Any

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import entry, formula, kernel
from flexqp._jit.simd import (
    Pointer,
    disable_loop_unrolling,
    flush_denormals,
    get_pointer,
    load_simd,
    restore_denormals,
    store_simd,
)
from flexqp.kkt.deadline import TIMED_OUT, Deadline, is_expired
from flexqp.kkt.dense_columns import substitute_dense_backward, substitute_dense_forward, subtract_dense_update
from flexqp.kkt.kernels import check_inertia
from flexqp.kkt.simplicial import (
    factorize_simplicial_columns,
    substitute_simplicial_backward,
    substitute_simplicial_forward,
)
from flexqp.kkt.symbolic import NONE, SparseSystem, get_tile_row_offset
from flexqp.kkt.tiles import (
    PACKED_SIZE,
    TILE_SIZE,
    add_weighted_rows,
    factorize_tiles,
    get_max_operand_count,
    get_packed_tile_row,
    multiply_panel,
    multiply_tile_row,
    pack_tile_row,
    substitute_backward,
)


@entry
def factorize(S: SparseSystem, shift: Vector, inverse_rho: Vector, deadline: Deadline) -> int:
    mode = flush_denormals()
    factorize_simplicial_columns(S, shift, inverse_rho)
    pivot = get_pointer(S.value, S.supernode_start[S.supernode_count])
    inverse_pivot = get_pointer(S.inverse_pivot, 0)
    list_head = get_pointer(S.index_scratch, 0)
    list_next = get_pointer(S.index_scratch, S.supernode_count)
    base = get_pointer(S.tile_row_offsets, 0)
    first = get_pointer(S.tile_row_offsets, S.max_height >> 1)
    for supernode in range(S.supernode_count):
        list_head[supernode] = NONE
    is_on_time = True
    for supernode in range(S.supernode_count):
        begin = get_pointer(S.supernode_column, 0)[supernode]
        end = get_pointer(S.supernode_column, 1)[supernode]
        tile_row_count = _locate_rows(S, supernode, base, first)
        _update_from_simplicial(S, begin, end)
        if end == S.size and S.first_dense_column < S.simplicial_count:
            subtract_dense_update(S, pivot, _get_row_addresses(S))
        while is_on_time and list_head[supernode] != NONE:
            source: Any = np.int64(list_head[supernode])
            list_head[supernode] = list_next[source]
            is_on_time = _update_from_supernode(S, source, begin, end, deadline)
            _enqueue_supernode(S, source)
        is_on_time = is_on_time and factorize_tiles(
            get_pointer(S.value, 0),
            base,
            first,
            tile_row_count,
            (end - begin) >> 2,
            get_pointer(inverse_pivot, begin),
            get_pointer(S.scratch, 0),
            deadline,
        )
        if not is_on_time:
            break
        for j in range(begin, end, 4):
            store_simd(pivot, j, 1.0 / load_simd(inverse_pivot, j))
        get_pointer(S.cursor, S.simplicial_count)[supernode] = get_pointer(S.row_start, S.simplicial_count)[supernode]
        _enqueue_supernode(S, supernode)
    restore_denormals(mode)
    return check_inertia(S.inverse_pivot, S.P.rows) if is_on_time else TIMED_OUT


@formula
def _get_row_addresses(S: SparseSystem) -> Pointer:
    """Return `address`: entry (i, j) of the current supernode is at address[i] + 4 (j - its first column)."""
    return get_pointer(S.index_scratch, 2 * S.supernode_count)


@kernel
def _locate_rows(S: SparseSystem, supernode: int, base: Pointer, first: Pointer) -> int:
    """Write the offsets of the tile rows and the rows of `supernode`. Return the tile row count."""
    segment = get_pointer(S.supernode_column, supernode)
    start = get_pointer(S.row_start, S.simplicial_count + supernode)
    address = _get_row_addresses(S)
    columns, below = segment[1] - segment[0], get_pointer(S.row, start[0])
    rows = columns + start[1] - start[0]
    for I in range((rows + 3) >> 2):
        base[I], first[I] = get_pointer(S.supernode_start, 0)[supernode] + get_tile_row_offset(I, columns >> 2), 0
    for r in range(rows):
        address[segment[0] + r if r < columns else below[r - columns]] = base[r >> 2] + (r & 3)
    return (rows + 3) >> 2


@kernel
def _update_from_simplicial(S: SparseSystem, begin: int, end: int) -> None:
    """Write the diagonal of the supernode in columns `begin:end`, and subtract the simplicial columns' updates."""
    value = get_pointer(S.value, 0)
    pivot = get_pointer(S.value, S.supernode_start[S.supernode_count])
    address = _get_row_addresses(S)
    start = get_pointer(S.row_start, 0)
    row = get_pointer(S.row, 0)
    cursor = get_pointer(S.cursor, 0)
    update_start = get_pointer(S.update_start, 0)
    update = get_pointer(S.update, 0)
    for j in range(begin, end):
        column = get_pointer(value, 4 * (j - begin))
        column[address[j]] = pivot[j]
        for t in range(update_start[j], update_start[j + 1]):
            k = update[t]
            p = cursor[k]
            cursor[k], weight = p + 1, value[p] * pivot[k]
            for q in range(p, start[k + 1]):
                disable_loop_unrolling()
                column[address[row[q]]] -= weight * value[q]


@kernel
def _enqueue_supernode(S: SparseSystem, supernode: int) -> None:
    """Insert a factorised supernode into the linked list of the next supernode that it updates."""
    list_head = get_pointer(S.index_scratch, 0)
    list_next = get_pointer(S.index_scratch, S.supernode_count)
    p = get_pointer(S.cursor, S.simplicial_count)[supernode]
    if p < get_pointer(S.row_start, S.simplicial_count + 1)[supernode]:
        target = get_pointer(S.column_supernode, 0)[get_pointer(S.row, 0)[p]]
        list_next[supernode], list_head[target] = list_head[target], supernode


@kernel
def _update_from_supernode(S: SparseSystem, supernode: int, begin: int, end: int, deadline: Deadline) -> bool:
    """Subtract the update of the factorised `supernode` from the supernode in columns `begin:end`.

    Returns False if it stopped at `deadline`.
    """
    start = get_pointer(S.row_start, S.simplicial_count + supernode)
    cursor = get_pointer(S.cursor, S.simplicial_count + supernode)
    segment = get_pointer(S.supernode_column, supernode)
    row = get_pointer(S.row, start[0])
    rows = start[1] - start[0]
    width = (segment[1] - segment[0]) >> 2
    value = get_pointer(S.value, 0)
    address = _get_row_addresses(S)
    pivot = get_pointer(S.value, S.supernode_start[S.supernode_count] + segment[0])
    below = get_pointer(value, get_pointer(S.supernode_start, 0)[supernode] + get_tile_row_offset(width, width))
    step = TILE_SIZE * width
    product = get_pointer(S.scratch, 0)
    packed = get_pointer(S.scratch, PACKED_SIZE)
    operand_stride = PACKED_SIZE * (width + 1)
    zero: Any = np.int64(0)  # A literal would compile the callees again.
    low = high = cursor[0] - start[0]
    while high < rows and row[high] < end:
        high += 1
    cursor[0] = start[0] + high
    height = 8 * get_max_operand_count(width)
    for head in range(low & ~3, high, height):
        if is_expired(deadline, ((rows - head) >> 1) * width):
            return False
        operands = (min(height, high - head) + 7) >> 3
        for k in range(2 * operands):
            disable_loop_unrolling()
            pack_tile_row(
                get_pointer(below, step * (min(head + 4 * k, high - 1) >> 2)),
                zero,
                width,
                pivot,
                get_packed_tile_row(packed, operand_stride, k),
            )
        for top in range(head, rows, 4):
            operand_count = min(operands, ((top - head) >> 3) + 1)
            multiply_panel(
                packed, operand_count, operand_stride, get_pointer(below, step * (top >> 2)), zero, width, product
            )
            for k in range(operand_count):
                disable_loop_unrolling()
                ends = low, high, rows
                _subtract_product(
                    get_pointer(product, operand_stride * k),
                    get_pointer(value, -4 * begin),
                    address,
                    row,
                    head + 8 * k,
                    top,
                    ends,
                )
    return True


@formula
def _subtract_product(
    product: Pointer, value: Pointer, address: Pointer, row: Pointer, left: int, top: int, ends: tuple[int, int, int]
) -> None:
    """Subtract the product of a supernode's rows `left:left + 8`, within `low:high`, and its rows `top:top + 4`."""
    low, high, rows = ends
    if low <= left and left + 8 <= min(top, high) and top + 4 <= rows:  # The whole 8 x 4 product is in range.
        a = address[row[top]]
        b = address[row[top + 1]]
        c = address[row[top + 2]]
        d = address[row[top + 3]]
        for k in range(8):
            column = get_pointer(value, 4 * row[left + k])
            column[a] -= product[k]
            column[b] -= product[k + 8]
            column[c] -= product[k + 16]
            column[d] -= product[k + 24]
    else:
        for r in range(max(top, low), min(top + 4, rows)):
            target = get_pointer(value, address[row[r]])
            source = get_pointer(product, 8 * (r - top) - left)
            for k in range(max(left, low), min(left + 8, high, r + 1)):
                disable_loop_unrolling()
                target[4 * row[k]] -= source[k]


@entry
def solve_system(S: SparseSystem, vector: Vector) -> int:
    mode = flush_denormals()
    substitute_simplicial_forward(S, vector)
    substitute_dense_forward(S)
    x = get_pointer(S.x, 0)
    row = get_pointer(S.row, 0)
    start = get_pointer(S.row_start, S.simplicial_count)
    columns = get_pointer(S.supernode_column, 0)
    partial_product = get_pointer(S.scratch, 0)
    for supernode in range(S.supernode_count):
        segment = get_pointer(x, columns[supernode])
        width = (columns[supernode + 1] - columns[supernode]) >> 2
        tile_row = get_pointer(S.value, get_pointer(S.supernode_start, 0)[supernode])
        for I in range(width):
            disable_loop_unrolling()
            store_simd(segment, 4 * I, multiply_tile_row(tile_row, 0, I + 1, segment))
            tile_row = get_pointer(tile_row, TILE_SIZE * (I + 1))
        last = start[supernode + 1] - 1
        for p in range(start[supernode], last + 1, 4):
            store_simd(partial_product, 0, multiply_tile_row(tile_row, 0, width, segment))
            for k in range(4):  # Padding rows are zero.
                x[row[min(p + k, last)]] += partial_product[k]
            tile_row = get_pointer(tile_row, TILE_SIZE * width)
        for I in range(width):
            disable_loop_unrolling()
            store_simd(
                segment, 4 * I, load_simd(segment, 4 * I) * load_simd(S.inverse_pivot, columns[supernode] + 4 * I)
            )
    for supernode in range(S.supernode_count - 1, -1, -1):
        segment = get_pointer(x, columns[supernode])
        width = (columns[supernode + 1] - columns[supernode]) >> 2
        tile_row = get_pointer(S.value, get_pointer(S.supernode_start, 1)[supernode])
        last = start[supernode + 1] - 1
        for p in range(start[supernode] + ((last - start[supernode]) & ~3), start[supernode] - 1, -4):
            tile_row = get_pointer(tile_row, -TILE_SIZE * width)
            solved = x[row[p]], x[row[min(p + 1, last)]], x[row[min(p + 2, last)]], x[row[min(p + 3, last)]]
            add_weighted_rows(tile_row, 0, width, solved, segment)
        for I in range(width - 1, -1, -1):
            disable_loop_unrolling()
            tile_row = get_pointer(tile_row, -TILE_SIZE * (I + 1))
            substitute_backward(tile_row, 0, I, segment)
    substitute_dense_backward(S)
    substitute_simplicial_backward(S, vector)
    restore_denormals(mode)
    return 0
