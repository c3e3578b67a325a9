"""Dense LDL' on 4 x 4 tiles, shared by the condensed and the supernodal back ends.

A tile row is four matrix rows, stored as consecutive tiles. A pointer to it addresses tile column 0, even if that tile
is not stored. Tiles are assembled column-major, and `factorize_tiles` leaves them row-major for the solves. A packed
operand is two tile rows, column-major: entry (i, j) is at 8 j + i. A panel is several operands that share each load of
the other factor of a product.

With G the unit lower triangular diagonal tile of L, a factorised tile row holds -G^-1 L left of the diagonal and G^-1
on it. Forward substitution is then one product per tile row, with no dependency among its four rows.
"""

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import builder, formula, kernel
from flexqp._jit.simd import (
    Pointer,
    SimdVector,
    broadcast_scalar,
    create_wide_zero,
    disable_loop_unrolling,
    get_pointer,
    has_avx512,
    load_simd,
    load_simd_like,
    store_simd,
    sum_lanes_of_four,
    transpose_tile,
)
from flexqp.kkt.deadline import Deadline, is_expired

TILE_SIZE = 16
PACKED_SIZE = 32
PADDING_PIVOT = -1.0  # Negative, so that padding does not change the count of positive pivots.


@formula
def _load_tile(source: Pointer, step: int) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    return load_simd(source, 0), load_simd(source, step), load_simd(source, 2 * step), load_simd(source, 3 * step)


@formula
def _store_tile(target: Pointer, step: int, rows: tuple[SimdVector, SimdVector, SimdVector, SimdVector]) -> None:
    store_simd(target, 0, rows[0])
    store_simd(target, step, rows[1])
    store_simd(target, 2 * step, rows[2])
    store_simd(target, 3 * step, rows[3])


@formula
def multiply_tile_row(tile_row: Pointer, begin: int, end: int, x: Pointer) -> SimdVector:
    """Return the product of the tiles `begin:end` of `tile_row` and `x`."""
    a = b = c = d = broadcast_scalar(0.0)
    for J in range(begin, end):
        disable_loop_unrolling()
        rows = _load_tile(get_pointer(tile_row, TILE_SIZE * J), 4)
        segment = load_simd(x, 4 * J)
        a = a + rows[0] * segment
        b = b + rows[1] * segment
        c = c + rows[2] * segment
        d = d + rows[3] * segment
    return sum_lanes_of_four(a, b, c, d)


@formula
def add_weighted_rows(
    tile_row: Pointer, begin: int, end: int, weights: tuple[float, float, float, float], x: Pointer
) -> None:
    """Add the four rows of the tiles `begin:end` of `tile_row`, times `weights`, to `x`."""
    for J in range(end - 1, begin - 1, -1):
        disable_loop_unrolling()
        a, b, c, d = _load_tile(get_pointer(tile_row, TILE_SIZE * J), 4)
        store_simd(x, 4 * J, load_simd(x, 4 * J) + a * weights[0] + b * weights[1] + c * weights[2] + d * weights[3])


@formula
def substitute_backward(tile_row: Pointer, begin: int, I: int, x: Pointer) -> None:
    """Run one step of backward substitution with the factorised tile row `I`, whose first tile is `begin`."""
    weights = x[4 * I], x[4 * I + 1], x[4 * I + 2], x[4 * I + 3]
    add_weighted_rows(tile_row, begin, I, weights, x)
    a, b, c, d = _load_tile(get_pointer(tile_row, TILE_SIZE * I), 4)
    store_simd(x, 4 * I, a * weights[0] + b * weights[1] + c * weights[2] + d * weights[3])


@kernel
def pack_tile_row(tile_row: Pointer, begin: int, end: int, scale: Pointer, packed: Pointer) -> None:
    """Write the tiles `begin:end` of `tile_row`, with columns multiplied by `scale`, as half of a packed operand."""
    for J in range(begin, end):
        disable_loop_unrolling()
        a, b, c, d = _load_tile(get_pointer(tile_row, TILE_SIZE * J), 4)
        factors = load_simd(scale, 4 * J)
        _store_tile(
            get_pointer(packed, PACKED_SIZE * J), 8, transpose_tile(a * factors, b * factors, c * factors, d * factors)
        )


@formula
def get_packed_tile_row(panel: Pointer, step: int, tile_row: int) -> Pointer:
    """Return a pointer to the tile row with index `tile_row` in `panel`, whose operands are `step` apart."""
    return get_pointer(panel, step * (tile_row >> 1) + 4 * (tile_row & 1))


@formula
def fill_zeros(values: Pointer, begin: int, end: int) -> None:
    for k in range(begin, end):
        values[k] = 0.0


@formula
def _multiply_register_block(
    zero: SimdVector, packed: Pointer, stride: int, tile_row: Pointer, begin: int, end: int, out: Pointer
) -> None:
    """Multiply two SIMD columns, `stride` apart in both `packed` and `out`, by the transpose of `tile_row`."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero
    for J in range(begin, end):
        for k in range(4):
            a = load_simd_like(packed, PACKED_SIZE * J + 8 * k, zero)
            b = load_simd_like(packed, PACKED_SIZE * J + 8 * k + stride, zero)
            column = get_pointer(tile_row, TILE_SIZE * J + k)
            a0, b0 = a0 + a * column[0], b0 + b * column[0]
            a1, b1 = a1 + a * column[4], b1 + b * column[4]
            a2, b2 = a2 + a * column[8], b2 + b * column[8]
            a3, b3 = a3 + a * column[12], b3 + b * column[12]
    _store_tile(out, 8, (a0, a1, a2, a3))
    _store_tile(get_pointer(out, stride), 8, (b0, b1, b2, b3))


@kernel
def multiply_packed(packed: Pointer, tile_row: Pointer, begin: int, end: int, out: Pointer) -> None:
    """Compute out = packed tile_row' over the tile columns `begin:end`. `out` may alias a tile column of `packed`."""
    _multiply_register_block(broadcast_scalar(0.0), packed, 4, tile_row, begin, end, out)


@kernel
def _multiply_packed_pair(packed: Pointer, step: int, tile_row: Pointer, begin: int, end: int, out: Pointer) -> None:
    _multiply_register_block(create_wide_zero(), packed, step, tile_row, begin, end, out)


@formula
def multiply_panel(
    panel: Pointer, operands: int, step: int, tile_row: Pointer, begin: int, end: int, out: Pointer
) -> None:
    """Apply `multiply_packed` to each operand of `panel`. Operands and results are `step` apart."""
    while operands > 0:
        disable_loop_unrolling()
        if has_avx512() and operands > 1:
            _multiply_packed_pair(panel, step, tile_row, begin, end, out)
            panel = get_pointer(panel, 2 * step)
            out = get_pointer(out, 2 * step)
            operands = operands - 2
        else:
            multiply_packed(panel, tile_row, begin, end, out)
            panel = get_pointer(panel, step)
            out = get_pointer(out, step)
            operands = operands - 1


@formula
def get_max_operand_count(length: int) -> int:
    """Return the operand limit for a panel of `length` tile columns: short rows gain nothing, long ones exceed the
    cache.
    """
    min_length, max_count = (4, 8) if has_avx512() else (64, 4)
    return 1 if length < min_length else max_count if length <= 256 else 4 if length <= 640 else 2


@formula
def count_operands(top: int, tile_row_count: int, max_count: int, max_offset: int, low: Pointer, high: Pointer) -> int:
    """Return the operand count of the panel at tile row `top`, whose extents differ by at most `max_offset` tiles."""
    I = top + 1
    end = min(tile_row_count, top + 2 * max_count) if max_count > 1 else top
    while I < end and abs(low[I] - low[top]) + abs(high[I] - high[top]) <= max_offset:
        disable_loop_unrolling()
        I += 1
    return max((I - top + (I == tile_row_count)) >> 1, 1)


@builder
def allocate_scratch(max_length: int) -> Vector:
    """Allocate cache-line-aligned scratch for any panel with rows of up to `max_length` tiles."""
    extent = max_length + (max_length >> 3) + 18
    block = np.empty(PACKED_SIZE * max(2 * extent, 8 * min(extent, 400)) + 8)
    return block[(-np.int64(block.ctypes.data) >> 3) & 7 :]


@kernel
def _divide_by_diagonal(S: Pointer, tile_row: Pointer, begin: int, end: int, inverse_pivot: Pointer) -> None:
    """Factorise the packed tile S as G D G'. Write 1 / D, and multiply the tiles `begin:end` of `tile_row` by G^-1."""
    i0 = 1.0 / S[0]
    g10, g20, g30 = S[1] * i0, S[2] * i0, S[3] * i0
    i1 = 1.0 / (S[9] - g10 * S[1])
    s21, s31 = S[10] - g20 * S[1], S[11] - g30 * S[1]
    g21, g31 = s21 * i1, s31 * i1
    i2 = 1.0 / (S[18] - g20 * S[2] - g21 * s21)
    s32 = S[19] - g30 * S[2] - g31 * s21
    g32 = s32 * i2
    inverse_pivot[0], inverse_pivot[1], inverse_pivot[2], inverse_pivot[3] = (
        i0,
        i1,
        i2,
        1.0 / (S[27] - g30 * S[3] - g31 * s31 - g32 * s32),
    )
    for J in range(end - 1, begin - 1, -1):
        disable_loop_unrolling()
        a, b, c, d = _load_tile(get_pointer(tile_row, TILE_SIZE * J), 4)
        b = b - a * g10
        c = c - a * g20 - b * g21
        _store_tile(get_pointer(tile_row, TILE_SIZE * J), 4, (a, b, c, d - a * g30 - b * g31 - c * g32))


@kernel
def factorize_tiles(
    tiles: Pointer,
    base: Pointer,
    first: Pointer,
    tile_row_count: int,
    width: int,
    inverse_pivot: Pointer,
    scratch: Pointer,
    deadline: Deadline,
) -> bool:
    """Factorise the first `width` tile columns in place, one panel at a time, and write the reciprocal pivots.

    Tile row I is at `base[I]`, and begins with tile `first[I]`. Tile rows from `width` on end with tile `width - 1`,
    and are overwritten with -L. `scratch` comes from `allocate_scratch`. Returns False if it stopped at `deadline`.
    """
    zero, top = broadcast_scalar(0.0), 0
    while top < tile_row_count:
        length = min(top, width) - first[top]
        if is_expired(deadline, length * length):
            return False
        operands = count_operands(top, tile_row_count, get_max_operand_count(length), length >> 2, first, first)
        end, begin = top + 2 * operands, first[top]
        for I in range(top + 1, min(end, tile_row_count)):
            disable_loop_unrolling()
            begin = min(begin, first[I])
        # U is overwritten with L D.
        U, step = get_pointer(scratch, -PACKED_SIZE * begin), PACKED_SIZE * (min(end, width) - begin)
        for I in range(top, end):
            low, high = (first[I], I) if I < tile_row_count else (1, 0)
            half = get_packed_tile_row(U, step, I - top)
            for J in range(begin, min((I | 1) + 1, width)):
                disable_loop_unrolling()
                tile = (
                    _load_tile(get_pointer(tiles, base[I] + TILE_SIZE * J), 4)
                    if low <= J <= high
                    else (zero, zero, zero, zero)
                )
                _store_tile(get_pointer(half, PACKED_SIZE * J), 8, tile)
        for pair_start in range(top, end, 2):
            for J in range(begin if pair_start == top else pair_start - 2, min(pair_start, width)):
                disable_loop_unrolling()
                tile_row = get_pointer(tiles, base[J])
                multiply_panel(
                    U,
                    (end - pair_start) >> 1,
                    step,
                    tile_row,
                    max(begin, first[J]),
                    J + 1,
                    get_pointer(U, PACKED_SIZE * J),
                )
            for I in range(pair_start, min(pair_start + 2, tile_row_count)):
                tile_row = get_pointer(tiles, base[I])
                half = get_pointer(U, 4 * (I - pair_start))
                for J in range(first[I], min(I, width)):
                    disable_loop_unrolling()
                    a, b, c, d = _load_tile(get_pointer(half, PACKED_SIZE * J), 8)
                    a, b, c, d = transpose_tile(a, b, c, d)
                    factors = zero - load_simd(inverse_pivot, 4 * J)
                    _store_tile(
                        get_pointer(tile_row, TILE_SIZE * J), 4, (a * factors, b * factors, c * factors, d * factors)
                    )
                if I < width:
                    for k in range(TILE_SIZE):
                        tile_row[TILE_SIZE * I + k] = k % 5 == 0
                    multiply_packed(U, tile_row, first[I], I + 1, get_pointer(U, PACKED_SIZE * I))
                    _divide_by_diagonal(
                        get_pointer(half, PACKED_SIZE * I), tile_row, first[I], I + 1, get_pointer(inverse_pivot, 4 * I)
                    )
                    if I == pair_start and I + 1 < tile_row_count:
                        multiply_packed(U, tile_row, I, I + 1, get_pointer(U, PACKED_SIZE * I))
            U = get_pointer(U, step)
        top = end
    return True
