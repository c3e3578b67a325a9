"""The symbolic analysis of the condensed back end: the eliminated block of K and the envelope of its Schur complement.

The eliminated block is diagonal. It consists of the rows of C or, if P is diagonal, of the variables. The other nodes
form the Schur complement, and the coupling matrix B (Schur nodes by eliminated nodes) is C' or C. If the rows are
eliminated, the singleton columns (at most one entry in C, none off the diagonal of P) are eliminated before them.
"""

import numpy as np

from flexqp._jit.arrays import Int32Vector, Int64Vector, Vector
from flexqp._jit.decorators import builder, entry, formula, kernel
from flexqp._jit.record import Record, erase_type
from flexqp._jit.simd import Pointer, disable_loop_unrolling, get_pointer
from flexqp.data.csr import Matrix
from flexqp.kkt.kernels import estimate_total_work, rank_by_key
from flexqp.kkt.system import CONDENSED, KKTSystem
from flexqp.kkt.tiles import TILE_SIZE

# The layouts, named by the nodes of the Schur complement. Sorting the variables by their first row recovers
# the stages of an optimal control problem that lists all states before all inputs.
SCHUR_ROWS, SCHUR_VARIABLES, SCHUR_VARIABLES_BY_FIRST_ROW = range(3)


class CondensedSystem(Record):
    P: Matrix
    C: Matrix
    has_off_diagonal: bool
    first_row: Int32Vector  # The first row of C in which each variable occurs.
    # The index of each node: the eliminated block, the Schur complement (both padded to whole tiles), then the
    # singleton columns.
    permutation: Int32Vector
    eliminated_count: int
    tile_row_count: int
    singleton_count: int
    first: Int64Vector  # Tile row I of the Schur complement has the tiles first[I]:I + 1, at offset base[I].
    base: Int64Vector
    schur_size: int
    is_tiled: bool  # Whether B is stored in tiles, or as one list per eliminated node.
    low: Int64Vector  # Tile row I of B has the tiles low[I]:high[I], at offset[I].
    high: Int64Vector
    offset: Int64Vector
    length: Int32Vector  # The list length of each eliminated node.
    coupling_size: int
    factor_work: float
    solve_work: float

    # `allocate_factor` sets the remaining fields.
    # B, the off-diagonal of P in the layout of `schur`, the diagonal of P, the singleton entries, and one unused slot.
    data: Vector
    diagonal_start: int
    singleton_start: int  # The offset in `data` of the singleton columns' entries.
    slot: Int32Vector  # The index in `data` of each entry of P, then of C.
    singleton_row: Int32Vector  # The permuted row index of each singleton column.
    list_start: Int32Vector
    list_node: Int32Vector
    address: Int32Vector  # With lists, entry (i, j) of the Schur complement is at address[i] + 4 j.
    schur: Vector
    inverse_pivot: Vector
    x: Vector
    scaled: Vector
    scratch: Vector


class PatternStatistics(Record):
    """The column statistics and scratch arrays that all layouts share."""

    column_counts: Int32Vector
    first_row: Int32Vector
    is_singleton: Int32Vector
    singleton_count: int
    has_off_diagonal: bool

    # Scratch.
    key: Int32Vector
    counts: Int32Vector
    min_neighbor: Int32Vector  # The range of eliminated nodes adjacent to each Schur node.
    max_neighbor: Int32Vector


@formula
def split_row(M: Matrix, i: int) -> tuple[range, range]:
    """Return the columns of the contiguous run that begins row `i`, and the indices of its other entries."""
    begin = np.int64(get_pointer(M.start, 0)[i])
    middle = np.int64(get_pointer(M.run_end, 0)[i])
    end = np.int64(get_pointer(M.start, 1)[i])
    left = np.int64(get_pointer(M.column, 0)[begin]) if middle > begin else 0
    return range(left, left + middle - begin), range(middle, end)


@entry
def analyze_pattern(P: Matrix, C: Matrix) -> tuple[KKTSystem, bool]:
    """Return the unallocated system of the least work, and whether no sparse back end can be much faster."""
    n, m = P.rows, C.rows
    pattern = PatternStatistics()
    block = np.empty((6, max(n, m) + 8), np.int32)
    pattern.column_counts = block[0]
    pattern.is_singleton = block[1]
    pattern.key = block[2]
    pattern.counts = block[3]
    pattern.min_neighbor = block[4]
    pattern.max_neighbor = block[5]
    pattern.first_row = np.empty(n, np.int32)
    _compute_pattern_statistics(P, C, pattern)

    # A lower bound on the work of a sparse back end: no fill-in. Work is in nanoseconds, fitted to measurements.
    edge_count = C.column.size + 0.5 * P.column.size
    size = n + m + 1.0
    min_sparse_work = 5000.0 + 90.0 * size + 12.0 * edge_count
    min_sparse_work += estimate_total_work(
        6.0 * size + edge_count * (2.5 + 0.03 * edge_count / size), 3.0 * size + 0.7 * edge_count
    )

    # The analysis of a layout has a cost too, so stop at the first one below the bound.
    system, best_work = KKTSystem(), np.inf
    system.back_end = CONDENSED
    first_layout = SCHUR_VARIABLES if pattern.has_off_diagonal or m > n - pattern.singleton_count else SCHUR_ROWS
    for layout in range(first_layout, SCHUR_VARIABLES_BY_FIRST_ROW + 1):
        S = _create_layout(P, C, pattern, layout)
        if layout == SCHUR_ROWS:
            _permute_rows_into_schur(S, pattern)
        else:
            _permute_variables_into_schur(S, pattern, layout == SCHUR_VARIABLES_BY_FIRST_ROW)
        _estimate_layout_work(S, pattern, layout)
        work = estimate_total_work(S.factor_work, S.solve_work)
        if work < best_work:
            system.state = erase_type(S)
            system.factor_work = S.factor_work
            system.solve_work = S.solve_work
            system.entry_count = S.schur_size * (1 + S.has_off_diagonal) + S.coupling_size + 2 * n
            best_work = work
        if best_work < (0.7 if layout == SCHUR_ROWS else 1.0) * min_sparse_work:
            break
    return system, best_work < 1.3 * min_sparse_work


@kernel
def _compute_pattern_statistics(P: Matrix, C: Matrix, pattern: PatternStatistics) -> None:
    column_counts = get_pointer(pattern.column_counts, 0)
    first_row = get_pointer(pattern.first_row, 0)
    is_singleton = get_pointer(pattern.is_singleton, 0)
    for j in range(P.rows):
        column_counts[j], first_row[j] = 0, C.rows
    column = get_pointer(C.column, 0)
    for i in range(C.rows - 1, -1, -1):
        run, rest = split_row(C, i)
        for j in run:
            column_counts[j] += 1
            first_row[j] = i
        for k in rest:
            disable_loop_unrolling()
            column_counts[column[k]] += 1
            first_row[column[k]] = i
    start = get_pointer(P.start, 0)
    column = get_pointer(P.column, 0)
    singleton_count = 0
    has_off_diagonal = False
    for j in range(P.rows):
        is_diagonal = start[j + 1] == start[j] or (start[j + 1] == start[j] + 1 and column[start[j]] == j)
        is_singleton[j] = is_diagonal and column_counts[j] <= 1
        singleton_count += is_singleton[j]
        has_off_diagonal |= not is_diagonal
    pattern.singleton_count = singleton_count
    pattern.has_off_diagonal = has_off_diagonal


@builder
def _create_layout(P: Matrix, C: Matrix, pattern: PatternStatistics, layout: int) -> CondensedSystem:
    S = CondensedSystem()
    S.P = P
    S.C = C
    S.has_off_diagonal = pattern.has_off_diagonal
    S.permutation = np.empty(P.rows + C.rows, np.int32)
    S.first_row = pattern.first_row
    S.singleton_count = 0 if layout == SCHUR_ROWS else pattern.singleton_count
    S.eliminated_count = ((P.rows if layout == SCHUR_ROWS else C.rows) + 3) & ~3
    S.tile_row_count = tile_row_count = ((C.rows if layout == SCHUR_ROWS else P.rows - S.singleton_count) + 3) >> 2
    S.length = np.empty(S.eliminated_count, np.int32)
    S.first = np.empty(tile_row_count, np.int64)
    S.base = np.empty(tile_row_count, np.int64)
    S.low = np.empty(tile_row_count, np.int64)
    S.high = np.empty(tile_row_count, np.int64)
    S.offset = np.empty(tile_row_count, np.int64)
    return S


@kernel
def _permute_rows_into_schur(S: CondensedSystem, pattern: PatternStatistics) -> None:
    """Write `permutation`, with the eliminated variables sorted by their first row, and the envelope of B."""
    n = S.P.rows
    m = S.C.rows
    permutation = get_pointer(S.permutation, 0)
    column = get_pointer(S.C.column, 0)
    min_neighbor = get_pointer(pattern.min_neighbor, 0)
    max_neighbor = get_pointer(pattern.max_neighbor, 0)
    rank_by_key(get_pointer(S.first_row, 0), n, m, get_pointer(pattern.counts, 0), permutation)
    for i in range(m):
        low, high, (run, rest) = np.int32(n), np.int32(-1), split_row(S.C, i)
        for j in run:
            low, high = min(low, permutation[j]), max(high, permutation[j])
        for k in rest:
            low = min(low, permutation[column[k]])
            high = max(high, permutation[column[k]])
            disable_loop_unrolling()
        permutation[n + i], min_neighbor[i], max_neighbor[i] = S.eliminated_count + i, low, high
    _find_envelopes(S, pattern, get_pointer(permutation, n), m, permutation, get_pointer(S.first_row, 0), n)


@kernel
def _permute_variables_into_schur(S: CondensedSystem, pattern: PatternStatistics, sort_by_first_row: bool) -> None:
    """Write `permutation`, with the eliminated rows sorted by their first variable, and the envelopes of B and P."""
    n = S.P.rows
    m = S.C.rows
    eliminated_count = S.eliminated_count
    end = S.eliminated_count + 4 * S.tile_row_count
    permutation = get_pointer(S.permutation, 0)
    is_singleton = get_pointer(pattern.is_singleton, 0)
    key = get_pointer(pattern.key, 0)
    counts = get_pointer(pattern.counts, 0)
    start = get_pointer(S.C.start, 0)
    column = get_pointer(S.C.column, 0)
    min_neighbor = get_pointer(pattern.min_neighbor, 0)
    max_neighbor = get_pointer(pattern.max_neighbor, 0)
    if sort_by_first_row:
        for j in range(n):
            key[j] = m + 1 if is_singleton[j] else get_pointer(S.first_row, 0)[j]
        rank_by_key(key, n, m + 1, counts, permutation)
    schur_count = 0
    for j in range(n):
        permutation[j] = (
            end + j - schur_count
            if is_singleton[j]
            else eliminated_count + (permutation[j] if sort_by_first_row else schur_count)
        )
        min_neighbor[j], max_neighbor[j] = m, -1
        schur_count += 1 - is_singleton[j]
    for i in range(m):
        key[i] = _find_first_schur_index(S, start, column, i, sort_by_first_row)
    rank_by_key(key, m, end - eliminated_count, counts, get_pointer(permutation, n))
    for i in range(m):
        eliminated, (run, rest) = permutation[n + i], split_row(S.C, i)
        for j in run:
            min_neighbor[j], max_neighbor[j] = min(min_neighbor[j], eliminated), max(max_neighbor[j], eliminated)
        for k in rest:
            j = column[k]
            min_neighbor[j], max_neighbor[j] = min(min_neighbor[j], eliminated), max(max_neighbor[j], eliminated)
            disable_loop_unrolling()
    _find_envelopes(S, pattern, permutation, n, get_pointer(permutation, n), key, m)
    start = get_pointer(S.P.start, 0)
    column = get_pointer(S.P.column, 0)
    first = get_pointer(S.first, 0)
    for j in range(n if S.has_off_diagonal else 0):
        if permutation[j] < end:
            I = (permutation[j] - eliminated_count) >> 2
            first[I] = min(first[I], _find_first_schur_index(S, start, column, j, sort_by_first_row) >> 2)


@formula
def _find_first_schur_index(S: CondensedSystem, start: Pointer, column: Pointer, i: int, is_permuted: bool) -> int:
    """Return the least Schur index of the variables in row `i`, or the padded dimension if it has none."""
    min_index = end = S.eliminated_count + 4 * S.tile_row_count
    for k in range(np.int64(start[i]), np.int64(start[i + 1])):
        min_index = min(min_index, get_pointer(S.permutation, 0)[column[k]])
        if min_index < end and not is_permuted:
            break
    return min_index - S.eliminated_count


@kernel
def _find_envelopes(
    S: CondensedSystem,
    pattern: PatternStatistics,
    schur_permutation: Pointer,
    schur_node_count: int,
    eliminated_permutation: Pointer,
    key: Pointer,
    eliminated_count: int,
) -> None:
    """Write `low`, `high` and `first`. The eliminated nodes are sorted by `key`, their first neighbour."""
    min_neighbor = get_pointer(pattern.min_neighbor, 0)
    max_neighbor = get_pointer(pattern.max_neighbor, 0)
    first_neighbor = get_pointer(pattern.counts, 0)
    first = get_pointer(S.first, 0)
    low = get_pointer(S.low, 0)
    high = get_pointer(S.high, 0)
    for k in range(eliminated_count):
        first_neighbor[eliminated_permutation[k]] = key[k]
    for I in range(S.tile_row_count):
        first[I], low[I], high[I] = I, S.eliminated_count >> 2, 0
    for k in range(schur_node_count):
        I = (schur_permutation[k] - S.eliminated_count) >> 2
        if I < S.tile_row_count and max_neighbor[k] >= 0:
            first[I] = min(first[I], first_neighbor[min_neighbor[k]] >> 2)
            low[I], high[I] = min(low[I], min_neighbor[k] >> 2), max(high[I], (max_neighbor[k] >> 2) + 1)


@kernel
def _compute_row_offsets(
    tile_row_count: int, begin: Pointer, end: Pointer, base: Pointer, columns: int, height_change: Pointer
) -> tuple[int, float]:
    """Write the offsets of consecutive tile rows to `base`. Return the tile count and the count of tile products."""
    for J in range(columns + 1):
        height_change[J] = 0
    tile_count, height, pair_count = 0, 0, 0.0
    for I in range(tile_row_count):
        base[I] = TILE_SIZE * (tile_count - begin[I])
        tile_count += end[I] - begin[I]
        height_change[begin[I]] += 1
        height_change[end[I]] -= 1
    for J in range(columns):
        height += height_change[J]
        pair_count += 0.5 * height * (height + 2)
    return tile_count, pair_count


@kernel
def _compute_list_lengths(S: CondensedSystem, pattern: PatternStatistics, layout: int) -> tuple[float, int]:
    """Write `length`. Return the count of products in B B', and an upper bound on the storage of the lists."""
    n = S.P.rows
    m = S.C.rows
    permutation = get_pointer(S.permutation, 0)
    length = get_pointer(S.length, 0)
    start = get_pointer(S.C.start, 0)
    for eliminated in range(max(S.eliminated_count - 4, 0), S.eliminated_count):
        length[eliminated] = 0
    if layout == SCHUR_ROWS:
        for j in range(n):
            length[permutation[j]] = get_pointer(pattern.column_counts, 0)[j]
    else:
        for i in range(m):
            length[permutation[n + i]] = start[i + 1] - start[i]
    for j in range(n if S.singleton_count else 0):
        if get_pointer(pattern.is_singleton, 0)[j] and get_pointer(pattern.column_counts, 0)[j]:
            length[permutation[n + get_pointer(pattern.first_row, 0)[j]]] -= 1
    pair_count, entry_count, max_length = 0.0, 0, 0
    for eliminated in range(S.eliminated_count):
        pair_count = pair_count + 0.5 * length[eliminated] ** 2
        entry_count = entry_count + length[eliminated]
        max_length = max(max_length, length[eliminated])
    return pair_count, (entry_count + 3 * max_length + 3) & ~3


@kernel
def _estimate_layout_work(S: CondensedSystem, pattern: PatternStatistics, layout: int) -> None:
    """Compute the tile offsets, select the storage format of B, and estimate `factor_work` and `solve_work`."""
    n = S.P.rows
    m = S.C.rows
    tile_row_count = S.tile_row_count
    height_change = get_pointer(pattern.counts, 0)
    low = get_pointer(S.low, 0)
    high = get_pointer(S.high, 0)
    offset = get_pointer(S.offset, 0)
    end = offset  # `offset` is scratch until the layout of B is computed.
    for I in range(tile_row_count):
        low[I], end[I] = min(low[I], high[I]), I + 1
    tile_count, pair_count = _compute_row_offsets(
        tile_row_count, get_pointer(S.first, 0), end, get_pointer(S.base, 0), tile_row_count, height_change
    )
    S.schur_size = TILE_SIZE * tile_count
    S.factor_work = 60.0 + 1.5 * (n + m) + 60.0 * tile_row_count + 12.0 * tile_count + 2.8 * pair_count
    S.solve_work = 30.0 + 0.8 * (n + m) + 1.5 * S.singleton_count + 10.0 * tile_row_count + 2.5 * tile_count

    tile_count, pair_count = _compute_row_offsets(
        tile_row_count, low, high, offset, S.eliminated_count >> 2, height_change
    )
    product_count, entry_count = _compute_list_lengths(S, pattern, layout)
    tiled_work = 6.0 * tile_count + 2.8 * pair_count, 3.0 * tile_count
    list_work = 2.0 * entry_count + 0.5 * product_count, 0.7 * S.eliminated_count + 0.85 * entry_count
    # Lists require sorted columns, which sorting the variables by first row does not preserve.
    S.is_tiled = layout == SCHUR_VARIABLES_BY_FIRST_ROW or estimate_total_work(*tiled_work) < estimate_total_work(
        *list_work
    )
    S.coupling_size = TILE_SIZE * tile_count if S.is_tiled else entry_count
    S.factor_work += tiled_work[0] if S.is_tiled else list_work[0]
    S.solve_work += tiled_work[1] if S.is_tiled else list_work[1]
