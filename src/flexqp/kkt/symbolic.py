"""The symbolic analysis of a sparse LDL' factorisation.

The simplicial columns of L come first, stored as lists. The supernodes follow, padded to whole tiles and stored as tile
rows. No simplicial column depends on a supernode. A unit is a simplicial column or a supernode.
"""

import numpy as np

from flexqp._jit.arrays import Int32Vector, Int64Vector, Vector
from flexqp._jit.decorators import entry, formula, kernel
from flexqp._jit.record import Record, erase_type
from flexqp._jit.simd import get_pointer
from flexqp.data.csr import Matrix
from flexqp.kkt.dense import round_up_to_four
from flexqp.kkt.kernels import rank_by_key
from flexqp.kkt.system import SIMPLICIAL, SUPERNODAL, KKTSystem
from flexqp.kkt.tiles import TILE_SIZE, allocate_scratch

NONE = -1
MAX_WIDTH = 256  # The columns of a supernode, limited so that a packed operand stays in the L1 cache.
DENSE_CHUNK_SIZE = 48  # The rows of `dense_block` that are multiplied at a time, for the same reason.
MIN_DENSE_COLUMN_COUNT = 8  # A shorter column is faster as a list, and so is one that fills under a third of the block.


class SparseSystem(Record):
    P: Matrix
    C: Matrix

    # Indexed by elimination step. `allocate_factor` frees these.
    node: Int32Vector
    edge_start: Int32Vector  # The edges to earlier steps, and the index of each edge's entry in P or C.
    edge_step: Int32Vector
    edge_source: Int32Vector
    parent: Int32Vector
    count: Int32Vector  # The column count: entries below the diagonal.
    unit: Int32Vector
    column: Int32Vector

    simplicial_count: int
    first_dense_column: int  # The simplicial columns from here on are those of `dense_columns`.
    supernode_count: int
    size: int  # Columns, with padding.
    max_height: int  # The maximum row count of a supernode.
    permutation: Int32Vector  # The column of each node.
    row_start: Int64Vector  # For each unit, the start in `row` of the rows below its diagonal block.
    row: Int32Vector
    supernode_column: Int64Vector
    supernode_start: Int64Vector  # The offset in `value`.
    column_supernode: Int32Vector
    update_start: Int32Vector  # For each row of L, the start in `update` of its simplicial columns.
    update: Int32Vector
    slot: Int32Vector  # The index in `value` of each entry of P, then of C.
    value: Vector  # The simplicial columns, the supernodes, the pivots, and one slot for unused entries.
    dense_block: Vector
    inverse_pivot: Vector
    x: Vector

    # Scratch.
    cursor: Int32Vector  # For each unit, the index of its next unprocessed row.
    index_scratch: Int32Vector
    tile_row_offsets: Int64Vector
    scratch: Vector
    dense_scratch: Vector


@formula
def get_tile_row_offset(I: int, width: int) -> int:
    """Return the offset of tile row `I` in a supernode of `width` tile columns."""
    triangle = min(I, width)
    return TILE_SIZE * ((triangle * (triangle + 1) >> 1) + (I - triangle) * width)


@entry
def analyze_pattern(P: Matrix, C: Matrix, order: Int32Vector, min_height: int) -> KKTSystem:
    """Return the unallocated system for `order`. Supernodes start at columns with at least `min_height` entries."""
    N, entries = order.size, P.column.size + C.column.size
    S, system = SparseSystem(), KKTSystem()
    S.P, S.C, S.node, S.permutation = P, C, order, np.empty(N, np.int32)
    S.edge_start = np.empty(N + 1, np.int32)
    S.edge_step = np.empty(entries, np.int32)
    S.edge_source = np.empty(entries, np.int32)
    S.parent = np.empty(N, np.int32)
    S.count = np.empty(N, np.int32)
    S.unit = np.empty(N, np.int32)
    S.column = np.empty(N, np.int32)
    S.index_scratch = np.empty(6 * N + 64, np.int32)
    _collect_edges(S)
    _compute_column_counts(S)
    _find_supernodes(S, min_height)
    S.row_start = np.empty(S.simplicial_count + S.supernode_count + 1, np.int64)
    S.supernode_column = np.empty(S.supernode_count + 1, np.int64)
    S.supernode_start = np.empty(S.supernode_count + 1, np.int64)
    _number_columns(S, system)
    system.state = erase_type(S)
    system.back_end = SUPERNODAL if S.supernode_count else SIMPLICIAL
    system.entry_count += S.supernode_start[S.supernode_count] + S.size + 1
    return system


@kernel
def _collect_edges(S: SparseSystem) -> None:
    n, N = S.P.rows, S.node.size
    step = get_pointer(S.permutation, 0)
    start = get_pointer(S.edge_start, 0)
    earlier = get_pointer(S.edge_step, 0)
    source = get_pointer(S.edge_source, 0)
    for k in range(N):
        step[get_pointer(S.node, 0)[k]], start[k] = k, 0
    start[N] = 0
    for is_writing in range(2):
        for i in range(N):
            M, r, offset = (S.P, i, 0) if i < n else (S.C, i - n, S.P.column.size)
            column, own_step = get_pointer(M.column, 0), step[i]
            for k in range(np.int64(M.start[r]), np.int64(M.start[r + 1])):
                if column[k] > i:
                    break
                later = max(own_step, step[column[k]])
                p = start[later] = start[later] + 1 - 2 * is_writing
                if is_writing:
                    earlier[p], source[p] = min(own_step, step[column[k]]), offset + k
        for k in range(0 if is_writing else N):
            start[k + 1] += start[k]


@kernel
def _compute_column_counts(S: SparseSystem) -> None:
    """Write the elimination tree and the column counts. Row i of L is the union of the paths from its edges to i."""
    start = get_pointer(S.edge_start, 0)
    earlier = get_pointer(S.edge_step, 0)
    parent = get_pointer(S.parent, 0)
    count = get_pointer(S.count, 0)
    mark = get_pointer(S.index_scratch, 0)
    for i in range(S.node.size):
        parent[i], count[i], mark[i] = NONE, 0, i
        for p in range(start[i], start[i + 1]):
            j = earlier[p]
            while mark[j] != i:
                if parent[j] == NONE:
                    parent[j] = i
                mark[j] = i
                count[j] += 1
                j = parent[j]


@formula
def _get_max_explicit_zeros(count: int, width: int) -> int:
    """Return the number of explicit zeros that amalgamation may add to a column; more if it replaces padding."""
    return 2 * count + 8 if width & 3 else min(count >> 1, 24 + (count >> 4)) + 6


@kernel
def _find_supernodes(S: SparseSystem, min_height: int) -> None:
    """Write to `unit` the last step of each step's supernode, or NONE, and to `column` the width of that supernode."""
    N = S.node.size
    parent = get_pointer(S.parent, 0)
    count = get_pointer(S.count, 0)
    root = get_pointer(S.unit, 0)
    width = get_pointer(S.column, 0)
    is_supernodal = get_pointer(S.index_scratch, 0)
    for j in range(N):
        is_supernodal[j], root[j] = False, NONE
    # A supernode starts where a column of `min_height` has nearly the pattern of a child, and includes all ancestors.
    for j in range(N):
        parent_step = parent[j]
        if parent_step != NONE:
            is_supernodal[parent_step] |= is_supernodal[j] | (
                (count[parent_step] >= min_height) & (8 * count[j] >= 7 * count[parent_step])
            )
    S.simplicial_count = N
    for j in range(N - 1, -1, -1):
        t = root[max(parent[j], j)]
        if (
            t != NONE
            and width[t] < MAX_WIDTH
            and width[t] + count[t] - count[j] <= _get_max_explicit_zeros(count[j], width[t])
        ):
            root[j] = t
            width[t] += 1
        elif is_supernodal[j]:
            root[j], width[j] = j, 1
            S.supernode_count += 1
        S.simplicial_count -= root[j] != NONE


@kernel
def _number_columns(S: SparseSystem, system: KKTSystem) -> None:
    """Write `unit`, `column`, `permutation` and the storage offsets, and estimate the work.

    Simplicial columns are sorted by height in the elimination tree, then by length, so that consecutive columns are
    independent and their loop counts are predictable.
    """
    N = S.node.size
    simplicial_count = S.simplicial_count
    parent = get_pointer(S.parent, 0)
    count = get_pointer(S.count, 0)
    unit = get_pointer(S.unit, 0)
    column = get_pointer(S.column, 0)
    row_start = get_pointer(S.row_start, 0)
    height = get_pointer(S.index_scratch, 0)
    key = get_pointer(S.index_scratch, N)
    rank = get_pointer(S.index_scratch, 2 * N)
    counts = get_pointer(S.index_scratch, 3 * N)
    sorted_level_count, max_key = (N >> 5) + 1, 0
    for j in range(N):
        height[j] = 0
    for j in range(N):
        if parent[j] != NONE:
            height[parent[j]] = max(height[parent[j]], height[j] + 1)
        key[j] = (
            32 * height[j] + min(count[j], 31)
            if height[j] < sorted_level_count
            else 31 * sorted_level_count + height[j]
        )
        max_key = max(max_key, key[j] if unit[j] == NONE else 0)
    last_width, dense_count = (column[N - 1] + 3) & ~3 if unit[N - 1] != NONE else 0, 0
    for j in range(N):
        is_dense = (
            unit[j] == NONE and count[j] >= max(MIN_DENSE_COLUMN_COUNT, last_width // 3) and unit[parent[j]] == N - 1
        )
        key[j] = max_key + 1 if is_dense else key[j] if unit[j] == NONE else max_key + 2
        dense_count += is_dense
    rank_by_key(key, N, max_key + 2, counts, rank)
    S.first_dense_column, system.entry_count = simplicial_count - dense_count, dense_count * last_width

    supernode_of, next_column = key, height
    supernode = 0
    size = simplicial_count
    stored_count = 0
    factor_work = 50.0
    solve_work = 30.0
    for j in range(N):
        rows = np.int64(count[j])
        if unit[j] == NONE and rank[j] >= S.first_dense_column:
            row_start[rank[j] + 1] = rows
            factor_work += 10.0 + 3.0 * rows + 0.05 * last_width * last_width
            solve_work += 2.0 + 0.25 * last_width
        elif unit[j] == NONE:
            row_start[rank[j] + 1] = rows
            factor_work += 6.0 + rows * (2.5 + 0.45 * rows)
            solve_work += 3.0 + 0.8 * rows
        elif unit[j] == j:
            width, below = (column[j] + 3) >> 2, (rows + 3) >> 2
            supernode_of[j], next_column[supernode], row_start[simplicial_count + supernode + 1] = supernode, size, rows
            S.supernode_column[supernode], S.supernode_start[supernode] = size, stored_count
            S.max_height = max(S.max_height, 4 * (width + below))
            entries = get_tile_row_offset(width + below, width)
            supernode = supernode + 1
            size = size + 4 * width
            stored_count = stored_count + entries
            products = width * (width * width / 3.0 + below * (width + below))
            factor_work += 150.0 + 1.5 * entries + 1.5 * products + 6.0 * below * below
            solve_work += 20.0 + 2.0 * rows + 0.25 * entries
    S.supernode_column[supernode], S.supernode_start[supernode], S.size, row_start[0] = size, stored_count, size, 0
    system.factor_work, system.solve_work = factor_work, solve_work
    for u in range(simplicial_count + supernode):
        row_start[u + 1] += row_start[u]
    for b in range(supernode + 1):
        S.supernode_start[b] += (row_start[simplicial_count] + 3) & ~3
    for j in range(N):
        if unit[j] == NONE:
            unit[j] = column[j] = rank[j]
        else:
            b = supernode_of[unit[j]]
            unit[j], column[j] = simplicial_count + b, next_column[b]
            next_column[b] += 1
        get_pointer(S.permutation, 0)[get_pointer(S.node, 0)[j]] = column[j]


@entry
def allocate_factor(S: SparseSystem) -> int:
    """Allocate the factor, compute its row indices, and free the arrays of the analysis."""
    units = S.simplicial_count + S.supernode_count
    S.row = np.empty(S.row_start[units], np.int32)
    S.update = np.empty(S.row_start[S.simplicial_count] + 1, np.int32)
    S.update_start = np.empty(S.size + 1, np.int32)
    S.column_supernode = np.empty(S.size, np.int32)
    S.slot = np.empty(S.edge_step.size, np.int32)
    S.cursor = np.empty(units, np.int32)
    S.index_scratch = np.empty(2 * units + S.size, np.int32)
    _fill_structure(S)
    S.node = S.edge_start = S.edge_step = S.edge_source = S.parent = S.count = S.unit = S.column = np.empty(0, np.int32)
    S.index_scratch = np.empty(2 * S.supernode_count + S.size if S.supernode_count else 0, np.int32)
    S.value = np.empty(S.supernode_start[S.supernode_count] + S.size + 1)
    S.inverse_pivot = np.empty(S.size)
    S.x = np.empty(S.size)
    dense_count = round_up_to_four(S.simplicial_count - S.first_dense_column)
    width = S.size - S.supernode_column[S.supernode_count - 1] if dense_count else 0
    S.dense_block = np.zeros(dense_count * width)
    S.dense_scratch = np.empty(max(width * (width + DENSE_CHUNK_SIZE), dense_count))
    S.tile_row_offsets = np.empty(S.max_height, np.int64)
    S.scratch = allocate_scratch(min(S.max_height, MAX_WIDTH) >> 2)
    return 0


@kernel
def _fill_structure(S: SparseSystem) -> None:
    """Write the rows of each unit, the updates of each column and the slots, by traversing the tree of units."""
    simplicial_count = S.simplicial_count
    units = S.simplicial_count + S.supernode_count
    pivots = S.supernode_start[S.supernode_count]
    start = get_pointer(S.edge_start, 0)
    earlier = get_pointer(S.edge_step, 0)
    source = get_pointer(S.edge_source, 0)
    unit = get_pointer(S.unit, 0)
    column = get_pointer(S.column, 0)
    row_start = get_pointer(S.row_start, 0)
    row = get_pointer(S.row, 0)
    cursor = get_pointer(S.cursor, 0)
    update = get_pointer(S.update, 0)
    slot = get_pointer(S.slot, 0)
    supernode_column = get_pointer(S.supernode_column, -simplicial_count)
    parent_unit = get_pointer(S.index_scratch, 0)
    mark = get_pointer(S.index_scratch, units)
    step_at = get_pointer(S.index_scratch, 2 * units)
    for k in range(S.P.column.size):
        slot[k] = pivots + S.size
    for u in range(units):
        cursor[u], mark[u] = row_start[u], NONE
    for i in range(S.size):
        step_at[i] = NONE
    for j in range(S.node.size):
        step_at[column[j]], parent_unit[unit[j]] = j, unit[max(get_pointer(S.parent, 0)[j], j)]
    update_count = 0
    for i in range(S.size):
        get_pointer(S.update_start, 0)[i], step = update_count, step_at[i]
        if step == NONE:
            continue
        own_unit = unit[step]
        mark[own_unit], get_pointer(S.column_supernode, 0)[i] = i, own_unit - simplicial_count
        for p in range(start[step], start[step + 1]):
            j = earlier[p]
            u = unit[j]
            while mark[u] != i:
                mark[u], row[cursor[u]], update[update_count] = i, i, u
                cursor[u] += 1
                update_count += u < S.first_dense_column
                u = parent_unit[u]
            u = unit[j]
            if j == step:
                slot[source[p]] = pivots + i
            elif u < simplicial_count:
                slot[source[p]] = cursor[u] - 1
            else:
                begin = supernode_column[u]
                width = supernode_column[u + 1] - supernode_column[u]
                r = i - begin if u == own_unit else width + cursor[u] - 1 - row_start[u]
                tile_row = get_pointer(S.supernode_start, -simplicial_count)[u] + get_tile_row_offset(
                    r >> 2, width >> 2
                )
                slot[source[p]] = tile_row + (r & 3) + 4 * (column[j] - begin)
    S.update_start[S.size] = update_count
