"""An up-looking sparse LDL' factorisation in double-double arithmetic.

Without pivoting, K is stable in double precision only while the product of its two regularisations is well above the
machine epsilon. Degenerate linear programs can need much less, which twice the precision allows at about twenty times
the work. The back end reads the values of P and C in each factorisation.
"""

import numpy as np

from flexqp._jit.arrays import MAX_INDEX, Int32Vector, Int64Vector, Vector, to_signed, unsigned_range
from flexqp._jit.calls import get_address
from flexqp._jit.compensated import add_product, round_sum
from flexqp._jit.decorators import builder, entry, formula, kernel
from flexqp._jit.record import Record, erase_type
from flexqp.data.csr import Matrix, get_diagonal_entry
from flexqp.kkt.deadline import Deadline
from flexqp.kkt.kernels import check_inertia
from flexqp.kkt.ordering import compute_ordering
from flexqp.kkt.system import SIMPLICIAL, KKTSystem

_MULTIPLY_ADD_WORK = 2.5  # Nanoseconds.


class ExtendedFactor(Record):
    """A double-double number is the unevaluated sum of a high and a low part."""

    P: Matrix
    C: Matrix
    order: Int32Vector
    start: Int64Vector  # The strict lower triangle of the permuted K, by rows.
    column: Int32Vector
    source: Int64Vector  # The index of each entry in P.value, followed by C.value.
    parent: Int32Vector  # The elimination tree.
    factor_start: Int64Vector  # L, by columns.
    factor_end: Int64Vector
    factor_row: Int32Vector
    factor_high: Vector
    factor_low: Vector
    inverse_pivot_high: Vector
    inverse_pivot_low: Vector
    high: Vector  # A dense work vector.
    low: Vector
    last_visit: Int32Vector
    stack: Int32Vector


@formula
def _normalize(high: float, low: float) -> tuple[float, float]:
    return add_product(high, 0.0, low, 1.0)


@formula
def _add_extended_product(
    high: float, low: float, a: tuple[float, float], b: tuple[float, float]
) -> tuple[float, float]:
    """Return (high, low) + a b, not normalised."""
    return add_product(high, low + (a[0] * b[1] + a[1] * b[0]), a[0], b[0])


@formula
def _multiply(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    high, low = _add_extended_product(0.0, 0.0, a, b)
    return _normalize(high, low)


@builder
def _permute_pattern(factor: ExtendedFactor) -> None:
    P, C, size = factor.P, factor.C, factor.order.size
    position, cursor = np.empty(size, np.int64), np.zeros(size + 1, np.int64)
    for k in range(size):
        position[factor.order[k]] = k
    for is_filling in (False, True):
        for i in range(size):
            M, row, offset = (P, i, 0) if i < P.rows else (C, i - P.rows, P.value.size)
            for k in range(np.int64(M.start[row]), np.int64(M.start[row + 1])):
                if M.column[k] < i:
                    first, second = position[i], position[M.column[k]]
                    later = max(first, second)
                    if is_filling:
                        factor.column[cursor[later]], factor.source[cursor[later]] = min(first, second), offset + k
                    cursor[later + (not is_filling)] += 1
        if not is_filling:
            factor.start = np.zeros(size + 1, np.int64)
            for k in range(size):
                factor.start[k + 1] = cursor[k + 1] = cursor[k + 1] + cursor[k]
            factor.column, factor.source = np.empty(cursor[size], np.int32), np.empty(cursor[size], np.int64)


@kernel
def _count_columns(factor: ExtendedFactor) -> float:
    """Write the elimination tree and `factor_start`. Return the multiply-adds of a factorisation."""
    parent, last_visit, counts, flop_count = factor.parent, factor.last_visit, factor.factor_end, 0.0
    for k in range(parent.size):
        parent[k], last_visit[k], counts[k] = -1, k, 0
        for entry_index in range(factor.start[k], factor.start[k + 1]):
            j = factor.column[entry_index]
            while last_visit[j] != k:
                parent[j] = k if parent[j] < 0 else parent[j]
                last_visit[j], counts[j] = k, counts[j] + 1
                j = parent[j]
    factor.factor_start[0] = 0
    for j in range(parent.size):
        factor.factor_start[j + 1] = factor.factor_start[j] + counts[j]
        flop_count += 0.5 * counts[j] * (counts[j] + 3.0)
    return flop_count


@entry
def create_extended_system(P: Matrix, C: Matrix, max_entries: int, max_factor_work: float) -> KKTSystem:
    """Return a system for P and C. It has no `factor_address` if it would exceed one of the two limits."""
    system, factor, size = KKTSystem(), ExtendedFactor(), P.rows + C.rows
    factor.order, entry_count = compute_ordering(P, C, max_entries, MAX_INDEX)
    if factor.order.size != size or entry_count > max_entries:
        return system
    factor.P, factor.C = P, C
    factor.parent, factor.last_visit, factor.stack = (
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.empty(size, np.int32),
    )
    factor.factor_start, factor.factor_end = np.empty(size + 1, np.int64), np.empty(size, np.int64)
    _permute_pattern(factor)
    system.factor_work, system.entry_count = _MULTIPLY_ADD_WORK * _count_columns(factor), factor.factor_start[size]
    if system.entry_count > max_entries or system.factor_work > max_factor_work:
        return system
    factor.factor_row = np.empty(system.entry_count, np.int32)
    factor.factor_high, factor.factor_low = np.empty(system.entry_count), np.empty(system.entry_count)
    factor.inverse_pivot_high, factor.inverse_pivot_low = np.empty(size), np.empty(size)
    factor.high, factor.low = np.empty(size), np.empty(size)
    system.back_end, system.state = SIMPLICIAL, erase_type(factor)
    system.solve_work = 2.0 * _MULTIPLY_ADD_WORK * (system.entry_count + size)
    system.factor_address, system.solve_address = get_address(factorize), get_address(solve_system)
    return system


@kernel
def _scatter_row(factor: ExtendedFactor, k: int) -> int:
    """Load row k of K into the work vector. Its pattern in L is `stack[top:]`, in topological order; return top."""
    P_value, C_value, stack, last_visit, top = (
        factor.P.value,
        factor.C.value,
        factor.stack,
        factor.last_visit,
        factor.stack.size,
    )
    last_visit[k] = k
    for entry_index in range(factor.start[k], factor.start[k + 1]):
        j, source, length = factor.column[entry_index], factor.source[entry_index], 0
        factor.high[j] = P_value[source] if source < P_value.size else C_value[source - P_value.size]
        while last_visit[j] != k:
            stack[length], last_visit[j] = j, k
            j, length = factor.parent[j], length + 1
        while length > 0:
            top, length = top - 1, length - 1
            stack[top] = stack[length]
    return top


@kernel
def _subtract_column(factor: ExtendedFactor, j: int, multiplier: tuple[float, float]) -> None:
    """Subtract `multiplier` times column j of L from the work vector."""
    high, low, rows, factor_high, factor_low = (
        factor.high,
        factor.low,
        factor.factor_row,
        factor.factor_high,
        factor.factor_low,
    )
    negated = (-multiplier[0], -multiplier[1])
    for p in unsigned_range(factor.factor_start[j], factor.factor_end[j]):
        i = np.uint32(rows[p])
        high[i], low[i] = _add_extended_product(high[i], low[i], negated, (factor_high[p], factor_low[p]))


@kernel
def _factorize(factor: ExtendedFactor, shift: Vector, inverse_rho: Vector) -> int:
    high, low, n = factor.high, factor.low, factor.P.rows
    for k in range(high.size):
        high[k] = low[k] = 0.0
        factor.factor_end[k], node = factor.factor_start[k], factor.order[k]
        pivot = (
            (get_diagonal_entry(factor.P, to_signed(node)), shift[node]) if node < n else (-inverse_rho[node - n], 0.0)
        )
        pivot = _normalize(pivot[0], pivot[1])
        for j in factor.stack[_scatter_row(factor, k) :]:
            value = _normalize(high[j], low[j])
            high[j] = low[j] = 0.0
            _subtract_column(factor, to_signed(j), value)
            multiplier = _multiply(value, (factor.inverse_pivot_high[j], factor.inverse_pivot_low[j]))
            pivot = _add_extended_product(pivot[0], pivot[1], (-value[0], -value[1]), multiplier)
            p = factor.factor_end[j]
            factor.factor_row[p], factor.factor_high[p], factor.factor_low[p] = k, multiplier[0], multiplier[1]
            factor.factor_end[j] = p + 1
        pivot = _normalize(pivot[0], pivot[1])
        inverse = 1.0 / pivot[0]
        residual = _add_extended_product(1.0, 0.0, (-inverse, 0.0), pivot)  # One Newton step on the reciprocal.
        factor.inverse_pivot_high[k], factor.inverse_pivot_low[k] = (
            inverse,
            inverse * round_sum(residual[0], residual[1]),
        )
    return check_inertia(factor.inverse_pivot_high, n)


@entry
def factorize(factor: ExtendedFactor, shift: Vector, inverse_rho: Vector, deadline: Deadline) -> int:
    return _factorize(factor, shift, inverse_rho)


@kernel
def _solve_system(factor: ExtendedFactor, vector: Vector) -> None:
    high, low, rows, factor_high, factor_low = (
        factor.high,
        factor.low,
        factor.factor_row,
        factor.factor_high,
        factor.factor_low,
    )
    for k in range(high.size):
        high[k], low[k] = vector[factor.order[k]], 0.0
    for j in range(high.size):
        value = _normalize(high[j], low[j])
        _subtract_column(factor, j, value)
        high[j], low[j] = _multiply(value, (factor.inverse_pivot_high[j], factor.inverse_pivot_low[j]))
    for j in range(high.size - 1, -1, -1):
        total = (high[j], low[j])
        for p in unsigned_range(factor.factor_start[j], factor.factor_end[j]):
            i = np.uint32(rows[p])
            total = _add_extended_product(total[0], total[1], (-high[i], -low[i]), (factor_high[p], factor_low[p]))
        high[j], low[j] = _normalize(total[0], total[1])
        vector[factor.order[j]] = high[j]


@entry
def solve_system(factor: ExtendedFactor, vector: Vector) -> int:
    _solve_system(factor, vector)
    return 0
