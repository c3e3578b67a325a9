"""The arrays of the condensed back end, and the slot in them of each entry of P and C."""

import numpy as np

from flexqp._jit.arrays import Int32Vector
from flexqp._jit.decorators import entry, formula, kernel
from flexqp._jit.simd import disable_loop_unrolling, get_pointer
from flexqp.kkt.envelope import CondensedSystem, split_row
from flexqp.kkt.kernels import rank_by_key
from flexqp.kkt.tiles import TILE_SIZE, allocate_scratch, fill_zeros

CHUNK_WIDTH = 64  # The tile columns of B that are packed at a time, so that they stay in the L1 cache.


@entry
def allocate_factor(S: CondensedSystem) -> int:
    """Allocate the arrays of the selected layout, and map the entries of P and C to slots."""
    size = S.eliminated_count + 4 * S.tile_row_count + S.singleton_count
    max_width = min(CHUNK_WIDTH, S.eliminated_count >> 2)
    for I in range(S.tile_row_count):
        max_width = max(max_width, I - S.first[I])
    S.diagonal_start = S.coupling_size + S.schur_size * S.has_off_diagonal
    S.singleton_start = S.diagonal_start + S.P.rows
    S.data = np.empty(S.singleton_start + S.singleton_count + 1)
    S.schur = np.empty(S.schur_size)
    S.inverse_pivot = np.empty(size)
    S.x = np.empty(size)
    S.scaled = np.empty(S.eliminated_count)
    S.scratch = allocate_scratch(max_width)
    S.address = np.empty(size, np.int32)
    S.slot = np.empty(S.P.column.size + S.C.column.size, np.int32)
    S.singleton_row = np.empty(S.singleton_count, np.int32)
    fill_zeros(get_pointer(S.data, 0), 0, S.data.size)
    _assign_hessian_slots(S)
    if S.is_tiled:
        _assign_tile_slots(S)
    else:
        S.list_start = np.empty(S.eliminated_count // 4 + 1, np.int32)
        S.list_node = np.empty(S.coupling_size + 2, np.int32)
        _sort_eliminated_by_length(S, np.empty(S.eliminated_count, np.int32))
        _assign_list_slots(S)
    end = size - S.singleton_count
    for j in range(S.P.rows if S.singleton_count else 0):
        if S.permutation[j] >= end:  # A column without entries refers to itself, with a zero entry.
            S.singleton_row[S.permutation[j] - end] = S.permutation[
                S.P.rows + S.first_row[j] if S.first_row[j] < S.C.rows else j
            ]
    return 0


@formula
def _select_slot(column_index: int, row_index: int, row: int, diagonal: int, unused: int) -> int:
    return row + 4 * column_index if column_index < row_index else diagonal if column_index == row_index else unused


@kernel
def _assign_hessian_slots(S: CondensedSystem) -> None:
    eliminated_count, unused = S.eliminated_count, S.data.size - 1
    permutation = get_pointer(S.permutation, 0)
    slot = get_pointer(S.slot, 0)
    column = get_pointer(S.P.column, 0)
    for j in range(S.P.rows):
        row_index = permutation[j]
        diagonal = S.diagonal_start + j
        row = 0
        run, rest = split_row(S.P, j)
        if S.has_off_diagonal and row_index < eliminated_count + 4 * S.tile_row_count:
            row = (
                S.coupling_size
                + get_pointer(S.base, 0)[(row_index - eliminated_count) >> 2]
                + (row_index & 3)
                - 4 * eliminated_count
            )
        run_slot = get_pointer(slot, rest.start - run.stop)
        for i in run:
            run_slot[i] = _select_slot(permutation[i], row_index, row, diagonal, unused)
        for k in rest:
            slot[k] = _select_slot(permutation[column[k]], row_index, row, diagonal, unused)
            disable_loop_unrolling()


@kernel
def _assign_tile_slots(S: CondensedSystem) -> None:
    """Write the slot of each entry of C: the sum of the addresses of its row and its column."""
    n = S.P.rows
    m = S.C.rows
    eliminated_count = S.eliminated_count
    end = S.eliminated_count + 4 * S.tile_row_count
    permutation = get_pointer(S.permutation, 0)
    slot = get_pointer(S.slot, S.P.column.size)
    column = get_pointer(S.C.column, 0)
    address = get_pointer(S.address, 0)
    for k in range(n + m - 1, -1, -1):
        p = permutation[k]
        if p < eliminated_count:
            address[k] = TILE_SIZE * (p >> 2) + (p & 3)
        elif p < end:
            address[k] = get_pointer(S.offset, 0)[(p - eliminated_count) >> 2] + 4 * (p & 3)
        elif get_pointer(S.first_row, 0)[k] < m:
            address[k] = S.singleton_start + p - end - address[n + get_pointer(S.first_row, 0)[k]]
    for i in range(m):
        row, (run, rest) = address[n + i], split_row(S.C, i)
        run_slot = get_pointer(slot, rest.start - run.stop)
        for j in run:
            run_slot[j] = row + address[j]
        for k in rest:
            slot[k] = row + address[column[k]]
            disable_loop_unrolling()


@kernel
def _sort_eliminated_by_length(S: CondensedSystem, ranks: Int32Vector) -> None:
    """Sort by decreasing list length, which minimises the padding of interleaved lists and keeps padding nodes last."""
    permutation = get_pointer(S.permutation, 0)
    length = get_pointer(S.length, 0)
    key = get_pointer(S.address, 0)
    rank = get_pointer(ranks, 0)
    max_length = 0
    for eliminated in range(S.eliminated_count):
        max_length = max(max_length, length[eliminated])
    for eliminated in range(S.eliminated_count):
        key[eliminated] = max_length - length[eliminated]
    rank_by_key(key, S.eliminated_count, max_length, get_pointer(S.list_node, 0), rank)
    for eliminated in range(S.eliminated_count):
        length[rank[eliminated]] = max_length - key[eliminated]
    for k in range(S.permutation.size):
        if permutation[k] < S.eliminated_count:
            permutation[k] = rank[permutation[k]]


@kernel
def _assign_list_slots(S: CondensedSystem) -> None:
    """Write the slot of each entry of C. Lists are interleaved in groups of four, and zero-padded to equal length."""
    n = S.P.rows
    eliminated_count = S.eliminated_count
    schur_dimension = 4 * S.tile_row_count
    permutation = get_pointer(S.permutation, 0)
    slot = get_pointer(S.slot, S.P.column.size)
    start = get_pointer(S.C.start, 0)
    column = get_pointer(S.C.column, 0)
    list_start = get_pointer(S.list_start, 0)
    node = get_pointer(S.list_node, 0)
    cursor = get_pointer(S.address, 0)
    list_start[0] = 0
    for eliminated in range(0, eliminated_count, 4):
        list_start[(eliminated >> 2) + 1] = list_start[eliminated >> 2] + 4 * get_pointer(S.length, 0)[eliminated]
        for k in range(4):
            cursor[eliminated + k] = list_start[eliminated >> 2] + k
    for p in range(S.coupling_size):
        node[p] = p & 3
    for i in range(S.C.rows):
        row_index = permutation[n + i]
        for k in range(np.int64(start[i]), np.int64(start[i + 1])):
            column_index = permutation[column[k]]
            if column_index >= eliminated_count + schur_dimension:
                slot[k] = S.singleton_start + column_index - eliminated_count - schur_dimension
            else:
                p = slot[k] = cursor[min(row_index, column_index)]
                cursor[min(row_index, column_index)], node[p] = p + 4, max(row_index, column_index) - eliminated_count
    for p in range(schur_dimension):
        get_pointer(S.address, 0)[p] = get_pointer(S.base, 0)[p >> 2] + (p & 3)
