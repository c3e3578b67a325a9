"""The compiled functions behind the C interface of an exported QP. Each returns one of the `error_codes`."""

import numpy as np

from flexqp._jit.arrays import Int32Vector, Int64Vector, UInt32Vector, Vector, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp.codegen import error_codes
from flexqp.codegen.error_codes import OK
from flexqp.data import stacking
from flexqp.data.csr import Matrix, create_matrix_like
from flexqp.data.solution_layout import CERTIFICATE, METRIC_COUNT, METRIC_NAMES, RAY
from flexqp.data.standard_form import StandardForm, replace_vectors
from flexqp.data.vectors import copy_vector, create_filled
from flexqp.nlp.scaling import is_finite_vector
from flexqp.qp import driver as drivers
from flexqp.qp.driver import Driver
from flexqp.qp.options import SolverOptions
from flexqp.qp.termination.status import RUNNING
from flexqp.qp.workspace import COLD_START, WARM_START

REAL_METRIC_COUNT = METRIC_NAMES.index("status")
INTEGER_METRIC_COUNT = METRIC_NAMES.index("evidence_kind") - REAL_METRIC_COUNT
RESULT_POINTER_COUNT = 10

Matrices = tuple[Vector, Vector, Vector]
"""The caller's values of P, A and G. An empty array keeps its matrix."""

Vectors = tuple[Vector, Vector, Vector, Vector, Vector, Vector, Vector, Vector, Vector, Vector]
"""The vectors of `replace_vectors`."""


class ExportedQP(Record):
    options: SolverOptions
    problem: StandardForm  # The exported instance.
    hessian_sources: UInt32Vector  # For each stored entry of P, its index in the caller's array.
    constraint_sources: UInt32Vector  # The same for A, and then for G.
    driver: Driver
    output: Vector


@entry
def create_exported_qp(
    options: SolverOptions, problem: StandardForm, hessian_sources: UInt32Vector, constraint_sources: UInt32Vector
) -> ExportedQP:
    qp = ExportedQP()
    qp.options, qp.problem = options, problem
    qp.hessian_sources, qp.constraint_sources = hessian_sources, constraint_sources
    return qp


@entry
def initialize_qp(qp: ExportedQP) -> int:
    qp.driver, qp.output = drivers.create_driver(qp.options), np.empty(3 * qp.problem.lower.size + METRIC_COUNT)
    return OK if drivers.load_new_problem(qp.driver, qp.problem) == drivers.LOADED else error_codes.NOT_CONVEX


@kernel
def _gather_entries(values: Vector, sources: UInt32Vector, start: int, stop: int, M: Matrix) -> int:
    """Set the stored entries of M from `start` to `stop` from the caller's `values`, unless that is empty."""
    if not is_finite_vector(values):
        return error_codes.NOT_FINITE
    unstored_count, stored = 0, M.value
    for k in unsigned_range(0, values.size):
        unstored_count += values[k] != 0.0
    for k in unsigned_range(start, stop if values.size else start):
        stored[k] = values[sources[k]]
        unstored_count -= stored[k] != 0.0
    return error_codes.OUTSIDE_PATTERN if unstored_count else OK


@builder
def _replace_matrices(qp: ExportedQP, problem: StandardForm, matrices: Matrices) -> int:
    P, A, G = matrices
    if P.size:
        problem.P = create_matrix_like(problem.P)
        error_code = _gather_entries(P, qp.hessian_sources, to_signed(0), problem.P.value.size, problem.P)
        if error_code != OK:
            return error_code
        if stacking.symmetrize_matrix(problem.P, problem.sense)[0] != stacking.OK:
            return error_codes.NOT_SYMMETRIC
    if A.size or G.size:
        old, problem.C = problem.C, create_matrix_like(problem.C)
        copy_vector(old.value, problem.C.value)
        boundary = to_signed(old.start[problem.equality_count])
        error_code = _gather_entries(A, qp.constraint_sources, to_signed(0), boundary, problem.C)
        if error_code != OK:
            return error_code
        return _gather_entries(G, qp.constraint_sources, boundary, old.value.size, problem.C)
    return OK


@entry
def update_qp(qp: ExportedQP, matrices: Matrices, vectors: Vectors, offset: Vector) -> int:
    """Replace the arrays that are not empty. After an error, the previous problem stays loaded."""
    old = drivers.get_problem(qp.driver)
    new_offset = offset[0] if offset.size else old.sense * old.offset
    problem, vector_error, _ = replace_vectors(old, new_offset, old.data_epsilon, *vectors)
    if vector_error == stacking.NOT_FINITE or not is_finite_vector(offset):
        return error_codes.NOT_FINITE
    if vector_error != stacking.OK:
        return error_codes.INVALID_BOUNDS if vector_error == stacking.INVALID_BOUNDS else error_codes.NOT_POSITIVE
    error_code = _replace_matrices(qp, problem, matrices)
    if error_code != OK:
        return error_code
    return OK if drivers.load_problem(qp.driver, problem) == drivers.LOADED else error_codes.NOT_CONVEX


@entry
def warm_start_qp(qp: ExportedQP, x: Vector, y_eq: Vector, y_ineq: Vector, y_bound: Vector) -> int:
    """An empty part is zero. If all are empty, the next solve starts cold."""
    n, row_count, given_count = qp.problem.q.size, qp.problem.lower.size, 0
    point = create_filled(n + row_count, np.float64(0.0))
    for part, start in ((x, to_signed(0)), (y_bound, n), (y_eq, 2 * n), (y_ineq, 2 * n + qp.problem.equality_count)):
        copy_vector(part, point[start:])
        given_count += part.size
    if not is_finite_vector(point):
        return error_codes.NOT_FINITE
    drivers.set_initial_point(qp.driver, WARM_START if given_count else COLD_START, point[:n], point[n:])
    return OK


@entry
def set_qp_iteration_limit(qp: ExportedQP, max_iterations: int) -> int:
    if max_iterations < 1:
        return error_codes.NOT_POSITIVE
    qp.options.max_iterations = max_iterations
    return OK


@kernel
def _write_result(qp: ExportedQP, pointers: Int64Vector, reals: Vector, integers: Int32Vector) -> None:
    output, n, row_count = qp.output, qp.problem.q.size, qp.problem.lower.size
    first_inequality, metrics = n + qp.problem.equality_count, qp.output[2 * row_count :]
    drivers.write_solution(qp.driver, output)
    drivers.write_evidence(qp.driver, metrics[METRIC_COUNT:])
    for k in range(REAL_METRIC_COUNT):
        reals[k] = metrics[k]
    for k in range(INTEGER_METRIC_COUNT):
        integers[k] = min(metrics[REAL_METRIC_COUNT + k], np.iinfo(np.int32).max)
    address, evidence_kind = to_signed(output.ctypes.data), metrics[METRIC_COUNT - 1]
    y, violations, evidence = address + 8 * n, address + 8 * row_count, address + 8 * (2 * row_count + METRIC_COUNT)
    pointers[0], pointers[4], pointers[5] = address, violations + 8 * n, violations + 8 * first_inequality
    for k, first_row in enumerate((n, first_inequality, to_signed(0))):
        pointers[1 + k] = y + 8 * first_row
        pointers[6 + k] = evidence + 8 * first_row if evidence_kind == CERTIFICATE else 0
    pointers[9] = evidence if evidence_kind == RAY else 0


@entry
def solve_qp(qp: ExportedQP, pointers: Int64Vector, reals: Vector, integers: Int32Vector) -> int:
    """The arrays are the three groups of fields of the header's result struct."""
    status = drivers.run_driver(qp.driver, True, np.inf)
    while status == RUNNING:
        status = drivers.run_driver(qp.driver, False, np.inf)
    if status < 0:
        return error_codes.NOT_CONVEX
    _write_result(qp, pointers, reals, integers)
    return OK
