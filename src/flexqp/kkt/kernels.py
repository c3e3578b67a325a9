"""Kernels that the back ends share."""

import numpy as np

from flexqp._jit.arrays import Int32Vector, Vector
from flexqp._jit.decorators import formula, kernel
from flexqp._jit.simd import Pointer, get_pointer
from flexqp.data.csr import Matrix


@formula
def estimate_total_work(factor_work: float, solve_work: float) -> float:
    """Return the work of the factorisations and solves of a typical QP, by which back ends are compared."""
    return 6.0 * factor_work + 32.0 * solve_work


@kernel
def scatter_entries(P: Matrix, C: Matrix, slots: Int32Vector, target: Vector) -> None:
    """Copy the entries of P, then those of C, to their slots in `target`."""
    slot, out = get_pointer(slots, 0), get_pointer(target, 0)
    for M in (P, C):
        value = get_pointer(M.value, 0)
        for k in range(M.value.size):
            out[slot[k]] = value[k]
        slot = get_pointer(slot, M.value.size)


@kernel
def check_inertia(inverse_pivots: Vector, expected_count: int) -> int:
    """Return 1 if all pivots are finite and nonzero and exactly `expected_count` are positive; otherwise 0."""
    inverse_pivot = get_pointer(inverse_pivots, 0)
    positive_count = 0
    finite_count = 0
    for k in range(inverse_pivots.size):
        positive_count += inverse_pivot[k] > 0.0
        finite_count += (abs(inverse_pivot[k]) > 0.0) & (abs(inverse_pivot[k]) < np.inf)
    return int(positive_count == expected_count and finite_count == inverse_pivots.size)


@kernel
def rank_by_key(key: Pointer, count: int, max_key: int, counts: Pointer, rank: Pointer) -> None:
    """Write each key's `rank` in a stable counting sort. `counts` is scratch for `max_key + 2` integers."""
    for k in range(max_key + 2):
        counts[k] = 0
    for k in range(count):
        counts[key[k] + 1] += 1
    prefix_sum = 0
    for k in range(max_key + 1):
        prefix_sum += counts[k]
        counts[k] = prefix_sum
    for k in range(count):
        position = counts[key[k]]
        counts[key[k]] = position + 1
        rank[k] = position
