"""Products with a block of a dense row-major matrix. Column ranges are multiples of four, so rows are padded."""

from flexqp._jit.decorators import formula, kernel
from flexqp._jit.simd import (
    Pointer,
    broadcast_scalar,
    disable_loop_unrolling,
    get_pointer,
    load_simd,
    store_simd,
    sum_lanes,
    sum_lanes_of_four,
)


@formula
def round_up_to_four(count: int) -> int:
    return (count + 3) & ~3


@kernel
def subtract_row_combination(
    rows: Pointer,
    stride: int,
    row_count: int,
    weights: Pointer,
    weight_stride: int,
    start: int,
    stop: int,
    out: Pointer,
) -> None:
    """out[start:stop] -= sum over k < row_count of weights[k weight_stride] rows[k, start:stop]."""
    j = start
    while j + 16 <= stop:
        a, b, c, d = load_simd(out, j), load_simd(out, j + 4), load_simd(out, j + 8), load_simd(out, j + 12)
        for k in range(row_count):
            weight, row = broadcast_scalar(weights[k * weight_stride]), get_pointer(rows, k * stride + j)
            a, b = a - weight * load_simd(row, 0), b - weight * load_simd(row, 4)
            c, d = c - weight * load_simd(row, 8), d - weight * load_simd(row, 12)
            disable_loop_unrolling()
        store_simd(out, j, a)
        store_simd(out, j + 4, b)
        store_simd(out, j + 8, c)
        store_simd(out, j + 12, d)
        j += 16
    if j + 8 <= stop:  # Separate sums of the even and the odd rows hide the latency of the multiply-add.
        a, b, c, d, k = (
            load_simd(out, j),
            load_simd(out, j + 4),
            broadcast_scalar(0.0),
            broadcast_scalar(0.0),
            row_count & 1,
        )
        if k:
            c, d = c - weights[0] * load_simd(rows, j), d - weights[0] * load_simd(rows, j + 4)
        while k < row_count:
            row, first, second = (
                get_pointer(rows, k * stride + j),
                weights[k * weight_stride],
                weights[(k + 1) * weight_stride],
            )
            a, b = a - first * load_simd(row, 0), b - first * load_simd(row, 4)
            c, d = c - second * load_simd(row, stride), d - second * load_simd(row, stride + 4)
            k += 2
            disable_loop_unrolling()
        store_simd(out, j, a + c)
        store_simd(out, j + 4, b + d)
        j += 8
    if j < stop:
        even, odd, k = load_simd(out, j), broadcast_scalar(0.0), row_count & 1
        if k:
            odd = odd - weights[0] * load_simd(rows, j)
        while k < row_count:
            even = even - weights[k * weight_stride] * load_simd(rows, k * stride + j)
            odd = odd - weights[(k + 1) * weight_stride] * load_simd(rows, (k + 1) * stride + j)
            k += 2
            disable_loop_unrolling()
        store_simd(out, j, even + odd)


@kernel
def multiply_rows(rows: Pointer, stride: int, row_count: int, is_upper: bool, vector: Pointer, out: Pointer) -> None:
    """out[:row_count] = rows vector, four rows at a time. `is_upper` skips the zeros of an upper triangular matrix.

    The matrix and `out` must be allocated up to a multiple of four rows.
    """
    for i in range(0, row_count, 4):
        row = get_pointer(rows, i * stride)
        a = b = c = d = broadcast_scalar(0.0)
        for j in range(i if is_upper else 0, stride, 4):
            values = load_simd(vector, j)
            a, b = a + load_simd(row, j) * values, b + load_simd(row, stride + j) * values
            c, d = c + load_simd(row, 2 * stride + j) * values, d + load_simd(row, 3 * stride + j) * values
            disable_loop_unrolling()
        store_simd(out, i, sum_lanes_of_four(a, b, c, d))


@kernel
def compute_padded_dot(a: Pointer, b: Pointer, length: int) -> float:
    total = broadcast_scalar(0.0)
    for j in range(0, length, 4):
        total = total + load_simd(a, j) * load_simd(b, j)
        disable_loop_unrolling()
    return sum_lanes(total)


@kernel
def scale_padded(factor: float, source: Pointer, start: int, stop: int, out: Pointer) -> None:
    """out[start:stop] = factor source[start:stop]."""
    for j in range(start, stop, 4):
        store_simd(out, j, factor * load_simd(source, j))
        disable_loop_unrolling()


@kernel
def add_padded(factor: float, source: Pointer, start: int, stop: int, out: Pointer) -> None:
    """out[start:stop] += factor source[start:stop]."""
    for j in range(start, stop, 4):
        store_simd(out, j, load_simd(out, j) + factor * load_simd(source, j))
        disable_loop_unrolling()


@kernel
def clear_padded(start: int, stop: int, out: Pointer) -> None:
    for j in range(start, stop, 4):
        store_simd(out, j, 0.0)
        disable_loop_unrolling()
