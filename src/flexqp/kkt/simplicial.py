"""The simplicial back end: left-looking LDL', one column at a time. The supernodal back end reuses its kernels."""

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.simd import disable_loop_unrolling, flush_denormals, get_pointer, restore_denormals
from flexqp.kkt.deadline import Deadline
from flexqp.kkt.kernels import check_inertia, scatter_entries
from flexqp.kkt.symbolic import SparseSystem
from flexqp.kkt.tiles import PADDING_PIVOT, fill_zeros


@entry
def reload_values(S: SparseSystem) -> int:
    """Do nothing: `factorize` reads the values of P and C directly."""
    return 0


@entry
def factorize(S: SparseSystem, shift: Vector, inverse_rho: Vector, deadline: Deadline) -> int:
    mode = flush_denormals()
    factorize_simplicial_columns(S, shift, inverse_rho)
    restore_denormals(mode)
    return check_inertia(S.inverse_pivot, S.P.rows)


@entry
def solve_system(S: SparseSystem, vector: Vector) -> int:
    mode = flush_denormals()
    substitute_simplicial_forward(S, vector)
    substitute_simplicial_backward(S, vector)
    restore_denormals(mode)
    return 0


@kernel
def factorize_simplicial_columns(S: SparseSystem, shift: Vector, inverse_rho: Vector) -> None:
    """Copy K into `value`, and factorise the simplicial columns. `cursor` ends at each one's first supernodal row."""
    n = S.P.rows
    value = get_pointer(S.value, 0)
    pivot = get_pointer(S.value, S.supernode_start[S.supernode_count])
    permutation = get_pointer(S.permutation, 0)
    fill_zeros(value, 0, S.value.size)
    for j in range(S.simplicial_count, S.size):
        pivot[j] = PADDING_PIVOT
    for j in range(n if S.supernode_count else 0):
        pivot[permutation[j]] = 0.0
    scatter_entries(S.P, S.C, S.slot, S.value)
    for j in range(n):
        pivot[permutation[j]] += get_pointer(shift, 0)[j]
    for i in range(S.C.rows):
        pivot[permutation[n + i]] = -get_pointer(inverse_rho, 0)[i]

    start = get_pointer(S.row_start, 0)
    row = get_pointer(S.row, 0)
    cursor = get_pointer(S.cursor, 0)
    y = get_pointer(S.x, 0)
    inverse_pivot = get_pointer(S.inverse_pivot, 0)
    update_start = get_pointer(S.update_start, 0)
    update = get_pointer(S.update, 0)
    fill_zeros(y, 0, S.size)
    t = entry_index = 0
    for j in range(S.simplicial_count):
        diagonal = pivot[j]
        last_update = update_start[j + 1]
        entry_end = start[j + 1]
        while t < last_update:
            k = update[t]
            p, end = cursor[k] + 1, start[k + 1]
            cursor[k], weight = p, value[p - 1] * pivot[k]
            diagonal -= weight * value[p - 1]
            while p < end:
                y[row[p]] -= weight * value[p]
                p += 1
                disable_loop_unrolling()
            t += 1
        scale = 1.0 / diagonal
        pivot[j], inverse_pivot[j], cursor[j] = diagonal, scale, entry_index
        while entry_index < entry_end:
            i = row[entry_index]
            value[entry_index], y[i] = (value[entry_index] + y[i]) * scale, 0.0
            entry_index += 1
            disable_loop_unrolling()


@kernel
def substitute_simplicial_forward(S: SparseSystem, vector: Vector) -> None:
    """Permute `vector` into `S.x`, and run forward substitution with the simplicial columns."""
    b = get_pointer(vector, 0)
    x = get_pointer(S.x, 0)
    permutation = get_pointer(S.permutation, 0)
    start = get_pointer(S.row_start, 0)
    row = get_pointer(S.row, 0)
    value = get_pointer(S.value, 0)
    fill_zeros(x, S.simplicial_count, S.size)
    for k in range(S.permutation.size):
        x[permutation[k]] = b[k]
    p = 0
    for j in range(S.first_dense_column):
        x_j, end = x[j], start[j + 1]
        while p < end:
            x[row[p]] -= value[p] * x_j
            p += 1
            disable_loop_unrolling()


@kernel
def substitute_simplicial_backward(S: SparseSystem, vector: Vector) -> None:
    """Run backward substitution with the simplicial columns, and permute `S.x` into `vector`."""
    b = get_pointer(vector, 0)
    x = get_pointer(S.x, 0)
    permutation = get_pointer(S.permutation, 0)
    inverse_pivot = get_pointer(S.inverse_pivot, 0)
    start = get_pointer(S.row_start, 0)
    row = get_pointer(S.row, 0)
    value = get_pointer(S.value, 0)
    p = start[S.first_dense_column]
    for j in range(S.first_dense_column - 1, -1, -1):
        x_j, begin = x[j] * inverse_pivot[j], start[j]
        while p > begin:
            p -= 1
            x_j -= value[p] * x[row[p]]
            disable_loop_unrolling()
        x[j] = x_j
    for k in range(S.permutation.size):
        b[k] = x[permutation[k]]
