"""The standard form, read straight from float64 NumPy arrays and scalars in compiled code.

These functions only say whether the arguments are valid. If not, `Problem` converts them or raises the error.
"""

import numpy as np

from flexqp._jit.arguments import ABSENT, ArrayArgument
from flexqp._jit.arrays import Vector, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, formula, kernel
from flexqp._jit.record import is_null
from flexqp._jit.simd import get_pointer
from flexqp.data.conversion import Block
from flexqp.data.csr import Matrix, update_run_ends
from flexqp.data.stacking import (
    OK,
    DenseBlock,
    allocate_matrix,
    append_dense_block,
    append_matrix_rows,
    are_entries_finite,
    count_dense_entries,
    symmetrize_matrix,
)
from flexqp.data.standard_form import (
    StandardForm,
    allocate_default_vectors,
    copy_standard_form,
    stack_matrices,
    validate_vectors,
    write_bounds,
)
from flexqp.data.vectors import MACHINE_EPSILON, copy_vector, fill_vector

MAX_ENTRY_COUNT = 1 << 18  # Of the dense matrices. The overhead of `Problem` is negligible for larger ones.

Arguments = tuple[
    ArrayArgument,
    ArrayArgument,
    ArrayArgument,
    ArrayArgument,
    ArrayArgument,
    ArrayArgument,
    ArrayArgument,
    ArrayArgument,
    ArrayArgument,
]
"""P, q, G, h, A, b, lb, ub and h_lower."""


@formula
def _get_dense_block(matrix: ArrayArgument) -> DenseBlock:
    return matrix.data, matrix.row_count, matrix.row_stride, matrix.column_stride


@formula
def _is_matrix(matrix: ArrayArgument, row_count: int, n: int) -> bool:
    return matrix.ndim == ABSENT or matrix.ndim == 2 and matrix.row_count == row_count and matrix.column_count == n


@formula
def _is_vector(vector: ArrayArgument, size: int) -> bool:
    return vector.ndim == ABSENT or vector.ndim == 0 and size > 0 or vector.ndim == 1 and vector.column_count == size


@kernel
def _have_shapes(arguments: Arguments, n: int, equality_count: int, inequality_count: int) -> bool:
    P, q, G, h, A, b, lb, ub, h_lower = arguments
    return (
        _is_matrix(P, n, n)
        and _is_matrix(A, equality_count, n)
        and _is_matrix(G, inequality_count, n)
        and (q.ndim == ABSENT or q.ndim == 1 and q.column_count == n)
        and _is_vector(b, equality_count)
        and _is_vector(h, inequality_count)
        and _is_vector(h_lower, inequality_count)
        and _is_vector(lb, n)
        and _is_vector(ub, n)
    )


@kernel
def _have_bounds(arguments: Arguments, equality_count: int, inequality_count: int) -> bool:
    _, _, _, h, _, b, _, _, h_lower = arguments
    has_inequality_bounds = h.ndim != ABSENT or h_lower.ndim != ABSENT
    return (b.ndim != ABSENT or equality_count == 0) and (has_inequality_bounds or inequality_count == 0)


@kernel
def _write_section(vector: ArrayArgument, target: Vector, start: int, stop: int) -> None:
    section = get_pointer(target, start)
    if vector.ndim == 1:
        write_bounds(vector.data, vector.column_stride, stop - start, section)
    elif vector.ndim == 0:
        section[0] = vector.scalar
        write_bounds(section, to_signed(0), stop - start, section)


@kernel
def _write_vectors(arguments: Arguments, problem: StandardForm) -> bool:
    _, q, _, h, _, b, lb, ub, h_lower = arguments
    n, row_count = problem.q.size, problem.lower.size
    for j in range(q.column_count):
        problem.q[j] = problem.sense * q.data[j * q.column_stride]
    for target, bound, row_bound in ((problem.lower, lb, h_lower), (problem.upper, ub, h)):
        _write_section(bound, target, to_signed(0), n)
        _write_section(b, target, n, n + problem.equality_count)
        _write_section(row_bound, target, n + problem.equality_count, row_count)
    return validate_vectors(problem)[0] == OK


@kernel
def _write_hessian(P: ArrayArgument, entry_count: int, M: Matrix, sense: float) -> bool:
    if P.ndim == ABSENT:
        for i in unsigned_range(0, M.rows + 1):
            M.start[i] = 0
    append_dense_block(_get_dense_block(P), entry_count, M, to_signed(0))
    update_run_ends(M)
    return are_entries_finite(M, to_signed(0), M.rows) and symmetrize_matrix(M, sense)[0] == OK


@entry
def _allocate_problem(problem: StandardForm, n: int, m: int, hessian_entry_count: int, entry_count: int) -> None:
    if is_null(problem.P) or problem.P.rows != n or problem.P.value.size != hessian_entry_count:
        problem.P = allocate_matrix(n, n, hessian_entry_count)
    if problem.q.size != n or problem.lower.size != n + m:
        allocate_default_vectors(problem, n, n + m)
    problem.C = allocate_matrix(m, n, entry_count)
    problem.sense, problem.data_epsilon = 1.0, MACHINE_EPSILON


@kernel
def overwrite_problem(arguments: Arguments, problem: StandardForm) -> bool:
    """Write a whole problem into `problem`, which nothing else may share, and reuse its arrays where they fit."""
    P, q, G, _, A, _, _, _, _ = arguments
    n, m = q.column_count, A.row_count + G.row_count
    has_bounds = _have_bounds(arguments, A.row_count, G.row_count)
    if not (0 < n * (n + m) <= MAX_ENTRY_COUNT and has_bounds and _have_shapes(arguments, n, A.row_count, G.row_count)):
        return False
    hessian_entry_count = count_dense_entries(_get_dense_block(P), n)
    A_entry_count, G_entry_count = (
        count_dense_entries(_get_dense_block(A), n),
        count_dense_entries(_get_dense_block(G), n),
    )
    if not (
        problem.q.size == n
        and problem.C.rows == m
        and problem.P.value.size == hessian_entry_count
        and problem.C.value.size == A_entry_count + G_entry_count
    ):
        _allocate_problem(problem, n, m, hessian_entry_count, A_entry_count + G_entry_count)
    problem.equality_count = A.row_count
    append_dense_block(_get_dense_block(A), A_entry_count, problem.C, to_signed(0))
    append_dense_block(_get_dense_block(G), G_entry_count, problem.C, A.row_count)
    update_run_ends(problem.C)
    fill_vector(problem.lower, -np.inf)
    fill_vector(problem.upper, np.inf)
    return (
        are_entries_finite(problem.C, to_signed(0), m)
        and _write_hessian(P, hessian_entry_count, problem.P, problem.sense)
        and _write_vectors(arguments, problem)
    )


@builder
def create_problem_from_blocks(blocks: tuple[Block, Block, Block], arguments: Arguments) -> tuple[StandardForm, bool]:
    """Like `overwrite_problem`, into a new problem. `blocks` has P, A and G, which must be None in `arguments`."""
    (P, A, G), n = blocks, arguments[1].column_count
    problem, error_code, _, _ = stack_matrices(n, P, A, G, 1.0)
    is_valid = error_code == OK and _have_bounds(arguments, A[1], G[1]) and _have_shapes(arguments, n, A[1], G[1])
    return problem, is_valid and _write_vectors(arguments, problem)


@builder
def _create_copy(vector: Vector) -> Vector:
    copy = np.empty(vector.size)
    copy_vector(vector, copy)
    return copy


@kernel
def _count_updated_entries(matrix: ArrayArgument, old: Matrix, first_row: int, row_count: int) -> int:
    if matrix.ndim == ABSENT:
        return to_signed(old.start[first_row + row_count]) - to_signed(old.start[first_row])
    return count_dense_entries(_get_dense_block(matrix), old.columns)


@kernel
def _append_updated_rows(
    matrix: ArrayArgument, entry_count: int, old: Matrix, first_row: int, row_count: int, M: Matrix
) -> None:
    if matrix.ndim == ABSENT:
        append_matrix_rows(old, first_row, row_count, M)
    else:
        append_dense_block(_get_dense_block(matrix), entry_count, M, first_row)


@builder
def create_updated_problem(arguments: Arguments, old: StandardForm) -> tuple[StandardForm, bool]:
    """Return a copy of `old` with the arguments that are not None, which must keep its sizes, and its validity."""
    P, q, G, _, A, _, _, _, _ = arguments
    n, equality_count, zero = old.q.size, old.equality_count, to_signed(0)
    inequality_count = old.C.rows - equality_count
    if not _have_shapes(arguments, n, equality_count, inequality_count):
        return old, False
    problem, is_valid = copy_standard_form(old), True
    if P.ndim != ABSENT or A.ndim != ABSENT or G.ndim != ABSENT:
        if n * old.lower.size > MAX_ENTRY_COUNT:
            return old, False
    if P.ndim != ABSENT:
        entry_count = count_dense_entries(_get_dense_block(P), n)
        problem.P = allocate_matrix(n, n, entry_count)
        is_valid = _write_hessian(P, entry_count, problem.P, problem.sense)
    if A.ndim != ABSENT or G.ndim != ABSENT:
        A_entry_count = _count_updated_entries(A, old.C, zero, equality_count)
        G_entry_count = _count_updated_entries(G, old.C, equality_count, inequality_count)
        problem.C = allocate_matrix(old.C.rows, n, A_entry_count + G_entry_count)
        _append_updated_rows(A, A_entry_count, old.C, zero, equality_count, problem.C)
        _append_updated_rows(G, G_entry_count, old.C, equality_count, inequality_count, problem.C)
        update_run_ends(problem.C)
        is_valid &= are_entries_finite(problem.C, zero, old.C.rows)
    if q.ndim != ABSENT:
        problem.q = np.empty(n)
    problem.lower, problem.upper = _create_copy(old.lower), _create_copy(old.upper)
    return problem, is_valid and _write_vectors(arguments, problem)
