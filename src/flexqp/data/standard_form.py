"""The standard form  lower <= [I; A; G] x <= upper  of a problem, and the validation of its vectors.

The functions return an error code and its location, and leave the message to `errors`.
"""

import numpy as np

from flexqp._jit.arrays import UInt32Vector, Vector, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp._jit.simd import Pointer, get_pointer
from flexqp.data.conversion import Block
from flexqp.data.csr import Matrix, update_run_ends
from flexqp.data.stacking import (
    INVALID_BOUNDS,
    INVALID_INDICES,
    NOT_FINITE,
    NOT_POSITIVE,
    OK,
    allocate_matrix,
    append_block,
    count_block_entries,
    symmetrize_matrix,
)
from flexqp.data.vectors import MACHINE_EPSILON, copy_vector, create_filled

# A bound or a penalty of this magnitude or more is infinite. Arithmetic on the usual 1e20 can leave it just under.
INFINITE = 0.999e20


class StandardForm(Record):
    """A problem to minimise. It is immutable once Python has it, so problems can share their parts."""

    equality_count: int
    P: Matrix
    C: Matrix  # The rows of A, then those of G.
    q: Vector
    lower: Vector  # The variable bounds, then the rows of C.
    upper: Vector
    penalty: Vector
    priority: Vector
    offset: float
    sense: float  # -1 if the user maximises, in which case P, q and offset have been negated.
    data_epsilon: float  # The machine epsilon of the format in which the constraints arrived.


@builder
def copy_standard_form(problem: StandardForm) -> StandardForm:
    """Return a shallow copy."""
    copy = StandardForm()
    copy.equality_count, copy.P, copy.C, copy.q = problem.equality_count, problem.P, problem.C, problem.q
    copy.lower, copy.upper = problem.lower, problem.upper
    copy.penalty, copy.priority = problem.penalty, problem.priority
    copy.offset, copy.sense, copy.data_epsilon = problem.offset, problem.sense, problem.data_epsilon
    return copy


@builder
def allocate_default_vectors(problem: StandardForm, n: int, row_count: int) -> None:
    """Give `problem` no cost, no bounds, hard rows and equal priorities."""
    problem.q = create_filled(n, np.float64(0.0))
    problem.lower, problem.upper = create_filled(row_count, -np.inf), create_filled(row_count, np.inf)
    problem.penalty, problem.priority = create_filled(row_count, np.inf), create_filled(row_count, np.float64(1.0))


@entry
def stack_matrices(n: int, P: Block, A: Block, G: Block, sense: float) -> tuple[StandardForm, int, int, int]:
    """Return a problem with default vectors, an error code, and the index of the invalid block among P, A and G.

    For `ASYMMETRIC`, the last two values are the indices of an entry of P instead.
    """
    problem, blocks = StandardForm(), (P, A, G)
    entry_counts = (count_block_entries(P, n), count_block_entries(A, n), count_block_entries(G, n))
    if min(entry_counts) < 0:
        return problem, INVALID_INDICES, 0 if entry_counts[0] < 0 else 1 if entry_counts[1] < 0 else 2, 0
    problem.equality_count, problem.sense, problem.data_epsilon = A[1], sense, MACHINE_EPSILON
    problem.P = allocate_matrix(n, n, entry_counts[0])
    problem.C = allocate_matrix(A[1] + G[1], n, entry_counts[1] + entry_counts[2])
    error_code, index = OK, -1
    while error_code == OK and index < 2:
        index += 1
        target, first_row = problem.C if index else problem.P, A[1] if index == 2 else 0
        error_code = append_block(blocks[index], entry_counts[index], target, first_row)
    if error_code != OK:
        return problem, error_code, index, 0
    update_run_ends(problem.P)
    update_run_ends(problem.C)
    allocate_default_vectors(problem, n, n + problem.C.rows)
    error_code, i, j = symmetrize_matrix(problem.P, sense)
    return problem, error_code, i, j


@kernel
def write_bounds(source: Pointer, stride: int, count: int, target: Pointer) -> None:
    """Copy `count` bounds or penalties, turning huge ones into infinities. A `stride` of zero repeats one value."""
    for i in range(count):
        value = source[i * stride]
        target[i] = value * np.inf if abs(value) >= INFINITE else value


@builder
def _replace_sections(
    old: Vector, sections: tuple[Vector, Vector, Vector], starts: tuple[int, int, int, int]
) -> Vector:
    """Return `old` with its three sections replaced. An empty section is kept, and a single entry is repeated."""
    if sections[0].size + sections[1].size + sections[2].size == 0:
        return old
    new = np.empty(old.size)
    copy_vector(old, new)
    for index in range(3):
        section, count = sections[index], starts[index + 1] - starts[index]
        if section.size:
            write_bounds(get_pointer(section, 0), to_signed(section.size > 1), count, get_pointer(new, starts[index]))
    return new


@kernel
def validate_vectors(problem: StandardForm) -> tuple[int, int]:
    """Return an error code, and the entry of q or the row in which the first error is."""
    q, lower, upper, penalty, priority = problem.q, problem.lower, problem.upper, problem.penalty, problem.priority
    for j in unsigned_range(0, q.size):
        if not abs(q[j]) < np.inf:
            return NOT_FINITE, to_signed(j)
    for i in unsigned_range(0, lower.size):
        if not (lower[i] <= upper[i] and lower[i] < np.inf and upper[i] > -np.inf):
            return INVALID_BOUNDS, to_signed(i)
        if not (penalty[i] > 0.0 and priority[i] > 0.0):
            return NOT_POSITIVE, to_signed(i)
    return OK, 0


@entry
def replace_vectors(
    old: StandardForm,
    offset: float,
    data_epsilon: float,
    q: Vector,
    b: Vector,
    h_lower: Vector,
    h: Vector,
    lb: Vector,
    ub: Vector,
    penalty_eq: Vector,
    penalty_ineq: Vector,
    priority_eq: Vector,
    priority_ineq: Vector,
) -> tuple[StandardForm, int, int]:
    """Return a copy of `old` with the vectors that are not empty, and the result of `validate_vectors`."""
    problem, n, empty = copy_standard_form(old), old.q.size, q[:0]
    problem.offset, problem.data_epsilon = old.sense * offset, data_epsilon
    starts = (to_signed(0), n, n + old.equality_count, old.lower.size)
    problem.lower = _replace_sections(old.lower, (lb, b, h_lower), starts)
    problem.upper = _replace_sections(old.upper, (ub, b, h), starts)
    problem.penalty = _replace_sections(old.penalty, (empty, penalty_eq, penalty_ineq), starts)
    problem.priority = _replace_sections(old.priority, (empty, priority_eq, priority_ineq), starts)
    if q.size:
        problem.q = cost = np.empty(n)
        for j in range(n):
            cost[j] = old.sense * q[j if q.size > 1 else 0]
    error_code, index = validate_vectors(problem)
    return problem, error_code, index


@entry
def share_vectors(source: StandardForm, target: StandardForm) -> None:
    target.q, target.lower, target.upper = source.q, source.lower, source.upper
    target.penalty, target.priority = source.penalty, source.priority


@entry
def get_csr_arrays(problem: StandardForm, is_hessian: bool) -> tuple[UInt32Vector, UInt32Vector, Vector]:
    """Return the index and value arrays of P, or else of C."""
    M = problem.P if is_hessian else problem.C
    return M.start, M.column, M.value
