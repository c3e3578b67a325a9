"""The condensed back end: eliminate the diagonal block E of K, then factorise the Schur complement S - B E^-1 B'.

It needs no fill-reducing ordering, and suits dense, tall, wide, banded and stage-wise problems. `envelope` defines the
terms.
"""

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.simd import (
    Pointer,
    disable_loop_unrolling,
    flush_denormals,
    gather_simd,
    get_pointer,
    load_simd,
    restore_denormals,
    store_simd,
)
from flexqp.kkt.deadline import TIMED_OUT, Deadline, is_expired
from flexqp.kkt.envelope import CondensedSystem
from flexqp.kkt.kernels import check_inertia, scatter_entries
from flexqp.kkt.storage import CHUNK_WIDTH
from flexqp.kkt.system import IGNORED_ROW_REGULARIZATION
from flexqp.kkt.tiles import (
    PACKED_SIZE,
    PADDING_PIVOT,
    TILE_SIZE,
    add_weighted_rows,
    count_operands,
    factorize_tiles,
    fill_zeros,
    get_max_operand_count,
    get_packed_tile_row,
    multiply_panel,
    multiply_tile_row,
    pack_tile_row,
    substitute_backward,
)


@entry
def reload_values(S: CondensedSystem) -> int:
    scatter_entries(S.P, S.C, S.slot, S.data)
    return 0


@entry
def factorize(S: CondensedSystem, shift: Vector, inverse_rho: Vector, deadline: Deadline) -> int:
    mode = flush_denormals()
    n = S.P.rows
    eliminated_count = S.eliminated_count
    end = S.eliminated_count + 4 * S.tile_row_count
    permutation = get_pointer(S.permutation, 0)
    pivot = get_pointer(S.x, 0)
    inverse_pivot = get_pointer(S.inverse_pivot, 0)
    schur = get_pointer(S.schur, 0)
    for boundary in (eliminated_count, end):
        if boundary > 0:
            store_simd(pivot, boundary - 4, PADDING_PIVOT)
    for j in range(n):
        pivot[permutation[j]] = get_pointer(S.data, S.diagonal_start)[j] + get_pointer(shift, 0)[j]
    # Otherwise the rows are eliminated, and B E^-1 B' is zero if all are ignored.
    needs_update = not S.has_off_diagonal
    for i in range(S.C.rows):
        pivot[permutation[n + i]] = -get_pointer(inverse_rho, 0)[i]
        needs_update |= get_pointer(inverse_rho, 0)[i] != IGNORED_ROW_REGULARIZATION
    singleton_row = get_pointer(S.singleton_row, -end)
    entries = get_pointer(S.data, S.singleton_start - end)
    for p in range(end, end + S.singleton_count):
        inverse_pivot[p] = 1.0 / pivot[p]
        pivot[singleton_row[p]] -= entries[p] * entries[p] * inverse_pivot[p]
    for p in range(0, eliminated_count, 4):
        store_simd(inverse_pivot, p, 1.0 / load_simd(pivot, p))

    if S.has_off_diagonal:
        off_diagonal = get_pointer(S.data, S.coupling_size)
        for k in range(0, S.schur_size, 4):
            store_simd(schur, k, load_simd(off_diagonal, k))
    else:
        fill_zeros(schur, 0, S.schur_size)
    base = get_pointer(S.base, 0)
    for p in range(end - eliminated_count):
        schur[base[p >> 2] + (p & 3) + 4 * p] = pivot[eliminated_count + p]
    is_on_time = True
    if needs_update and S.is_tiled:
        is_on_time = _condense_tiles(S, deadline)
    elif needs_update:
        is_on_time = _condense_lists(S, deadline)
    is_on_time = is_on_time and factorize_tiles(
        schur,
        base,
        get_pointer(S.first, 0),
        S.tile_row_count,
        S.tile_row_count,
        get_pointer(inverse_pivot, eliminated_count),
        get_pointer(S.scratch, 0),
        deadline,
    )
    restore_denormals(mode)
    return check_inertia(S.inverse_pivot, n) if is_on_time else TIMED_OUT


@kernel
def _condense_tiles(S: CondensedSystem, deadline: Deadline) -> bool:
    """Subtract B E^-1 B' from `schur`, one panel at a time. Return False if it stopped at `deadline`."""
    first = get_pointer(S.first, 0)
    base = get_pointer(S.base, 0)
    low = get_pointer(S.low, 0)
    high = get_pointer(S.high, 0)
    offset = get_pointer(S.offset, 0)
    B = get_pointer(S.data, 0)
    schur = get_pointer(S.schur, 0)
    product = get_pointer(S.scratch, 0)
    top = 0
    while top < S.tile_row_count:
        length = high[top] - low[top]
        operands = count_operands(
            top, S.tile_row_count, get_max_operand_count(min(length, CHUNK_WIDTH)), length >> 2, low, high
        )
        bottom = min(top + 2 * operands, S.tile_row_count)
        leftmost = top
        begin = S.eliminated_count
        stop = 0
        for I in range(top, bottom):
            disable_loop_unrolling()
            leftmost, stop = min(leftmost, first[I]), max(stop, high[I])
            begin = min(begin, low[I]) if high[I] else begin
        if is_expired(deadline, (bottom - leftmost) * ((stop - begin) >> 2)):
            return False
        while begin < stop:
            # The chunk grows with the row length, so that the cost of the subtraction is not quadratic in it.
            end = min(stop, begin + max(CHUNK_WIDTH, (top - leftmost) >> 3))
            packed = get_pointer(product, PACKED_SIZE * (1 - begin))
            step = PACKED_SIZE * (1 + end - begin)
            fill_zeros(product, 0, operands * step)
            for I in range(top, bottom):
                half = get_packed_tile_row(packed, step, I - top)
                pack_tile_row(
                    get_pointer(B, offset[I]),
                    max(begin, low[I]),
                    min(end, high[I]),
                    get_pointer(S.inverse_pivot, 0),
                    half,
                )
            for J in range(leftmost, bottom):
                left = max(begin, low[J])
                right = min(end, high[J])
                above = max(J - top, 0) >> 1
                if left < right:
                    panel = get_pointer(packed, above * step)
                    out = get_pointer(product, above * step)
                    multiply_panel(panel, operands - above, step, get_pointer(B, offset[J]), left, right, out)
                    for I in range(max(top, J), bottom):
                        if J >= first[I]:
                            tile = get_pointer(schur, base[I] + TILE_SIZE * J)
                            half = get_packed_tile_row(product, step, I - top)
                            for k in range(4):
                                store_simd(tile, 4 * k, load_simd(tile, 4 * k) - load_simd(half, 8 * k))
            begin = end
        top = bottom
    return True


@kernel
def _condense_lists(S: CondensedSystem, deadline: Deadline) -> bool:
    """Subtract B E^-1 B' from `schur`, one rank-one update at a time. Return False if it stopped at `deadline`."""
    start = get_pointer(S.list_start, 0)
    node = get_pointer(S.list_node, 0)
    B = get_pointer(S.data, 0)
    address = get_pointer(S.address, 0)
    schur = get_pointer(S.schur, 0)
    inverse_pivot = get_pointer(S.inverse_pivot, 0)
    for eliminated in range(S.eliminated_count):
        begin = start[eliminated >> 2] + (eliminated & 3)
        scale, length = inverse_pivot[eliminated], get_pointer(S.length, 0)[eliminated]
        if is_expired(deadline, length * length >> 3):
            return False
        for p in range(begin, begin + 4 * length, 4):
            row, weight, q = get_pointer(schur, address[node[p]]), B[p] * scale, begin
            while q <= p:
                row[4 * node[q]] -= weight * B[q]
                q += 4
    return True


@entry
def solve_system(S: CondensedSystem, vector: Vector) -> int:
    mode = flush_denormals()
    eliminated_count = S.eliminated_count
    tile_row_count = S.tile_row_count
    end = S.eliminated_count + 4 * S.tile_row_count
    is_tiled = S.is_tiled
    b = get_pointer(vector, 0)
    permutation = get_pointer(S.permutation, 0)
    x = get_pointer(S.x, 0)
    y = get_pointer(S.x, eliminated_count)
    scaled = get_pointer(S.scaled, 0)
    first = get_pointer(S.first, 0)
    base = get_pointer(S.base, 0)
    low = get_pointer(S.low, 0)
    high = get_pointer(S.high, 0)
    offset = get_pointer(S.offset, 0)
    B = get_pointer(S.data, 0)
    schur = get_pointer(S.schur, 0)
    inverse_pivot = get_pointer(S.inverse_pivot, 0)
    singleton_row = get_pointer(S.singleton_row, -end)
    entries = get_pointer(S.data, S.singleton_start - end)
    for boundary in (eliminated_count, end):
        if boundary > 0:
            store_simd(x, boundary - 4, 0.0)
    for k in range(S.permutation.size):
        x[permutation[k]] = b[k]
    for p in range(end, end + S.singleton_count):
        x[singleton_row[p]] -= entries[p] * inverse_pivot[p] * x[p]

    for p in range(0, eliminated_count, 4):
        store_simd(scaled, p, load_simd(x, p) * load_simd(inverse_pivot, p))
    if not is_tiled:
        _subtract_lists(S, scaled, y)
    for I in range(tile_row_count):
        if is_tiled:
            store_simd(
                y, 4 * I, load_simd(y, 4 * I) - multiply_tile_row(get_pointer(B, offset[I]), low[I], high[I], scaled)
            )
        store_simd(y, 4 * I, multiply_tile_row(get_pointer(schur, base[I]), first[I], I + 1, y))
    for p in range(eliminated_count, end, 4):
        store_simd(x, p, load_simd(x, p) * load_simd(inverse_pivot, p))
    for I in range(tile_row_count - 1, -1, -1):
        substitute_backward(get_pointer(schur, base[I]), first[I], I, y)
        if is_tiled:
            add_weighted_rows(
                get_pointer(B, offset[I]), low[I], high[I], (-y[4 * I], -y[4 * I + 1], -y[4 * I + 2], -y[4 * I + 3]), x
            )
    if not is_tiled:
        _subtract_lists_transposed(S, y, x)
    for p in range(0, eliminated_count, 4):
        store_simd(x, p, load_simd(x, p) * load_simd(inverse_pivot, p))

    for p in range(end, end + S.singleton_count):
        x[p] = (x[p] - entries[p] * x[singleton_row[p]]) * inverse_pivot[p]
    for k in range(S.permutation.size):
        b[k] = x[permutation[k]]
    restore_denormals(mode)
    return 0


@kernel
def _subtract_lists(S: CondensedSystem, x: Pointer, y: Pointer) -> None:
    """Compute y -= B x."""
    start = get_pointer(S.list_start, 0)
    node = get_pointer(S.list_node, 0)
    B = get_pointer(S.data, 0)
    p = 0
    for eliminated in range(0, S.eliminated_count, 4):
        a = x[eliminated]
        b = x[eliminated + 1]
        c = x[eliminated + 2]
        d = x[eliminated + 3]
        end = start[(eliminated >> 2) + 1]
        while p < end:
            i, j, k, l = node[p], node[p + 1], node[p + 2], node[p + 3]
            y[i] -= B[p] * a
            y[j] -= B[p + 1] * b
            y[k] -= B[p + 2] * c
            y[l] -= B[p + 3] * d
            p += 4
            disable_loop_unrolling()


@kernel
def _subtract_lists_transposed(S: CondensedSystem, y: Pointer, x: Pointer) -> None:
    """Compute x -= B' y."""
    start = get_pointer(S.list_start, 0)
    node = get_pointer(S.list_node, 0)
    B = get_pointer(S.data, 0)
    p = 0
    for eliminated in range(0, S.eliminated_count, 4):
        values, end = load_simd(x, eliminated), start[(eliminated >> 2) + 1]
        while p < end:
            values -= load_simd(B, p) * gather_simd(y, get_pointer(node, p))
            p += 4
            disable_loop_unrolling()
        store_simd(x, eliminated, values)
