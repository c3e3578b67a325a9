"""Compiled loops that run the driver on the problems of a batch.

Each call starts cold, so its results do not depend on what its thread solved before.
"""

import numpy as np

from flexqp._jit.arrays import Array2D, Int32Vector, Int64Vector, Vector
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp.data import standard_form
from flexqp.data.csr import Matrix, create_matrix
from flexqp.data.solution_layout import METRIC_NAMES
from flexqp.data.standard_form import StandardForm
from flexqp.qp import derivatives, stepping
from flexqp.qp import driver as drivers
from flexqp.qp.driver import LOADED, Driver
from flexqp.qp.inspection import get_workspace
from flexqp.qp.workspace import COLD_START, WARM_START

MatrixTable = tuple[int, int, Int32Vector, Int32Vector, Array2D]  # A `Block` with a row of values for each problem.
MatrixTables = tuple[MatrixTable, MatrixTable, MatrixTable]
VectorTables = tuple[Array2D, Array2D, Array2D, Array2D, Array2D, Array2D, Array2D, Array2D, Array2D, Array2D]

UNSOLVED = -1.0  # In the status column of a table of results.
HAS_INITIAL_POINT = -2.0  # The row holds x and y to start from, and the counts that they took.
SKIPPED, FEASIBLE, INFEASIBLE = range(3)

_STATUS, _ITERATIONS, _FACTORIZATIONS = map(METRIC_NAMES.index, ("status", "iterations", "factorizations"))
_MAX_WARM_START_DISTANCE = 0.2  # Between two problems, relative to the entries that differ.


class BatchWorkspace(Record):
    """One thread's driver, and the tables that it is loaded from. A table of one row serves every problem."""

    driver: Driver
    template: StandardForm
    matrices: MatrixTables
    vectors: VectorTables
    offsets: Array2D
    data_epsilon: float
    has_varying_matrices: bool
    has_varying_hessian: bool
    loaded_index: int  # The problem in the driver, or -1.


@builder
def _copy_matrix(M: Matrix) -> Matrix:
    return create_matrix(M.columns, M.start.copy(), M.column.copy(), M.value.copy())


@entry
def create_private_copy(problem: StandardForm) -> StandardForm:
    """Copy `problem` for another thread. Contended reference counts would cost a small solve a third of its time."""
    copy = standard_form.copy_standard_form(problem)
    copy.P, copy.C, copy.q = _copy_matrix(problem.P), _copy_matrix(problem.C), problem.q.copy()
    copy.lower, copy.upper = problem.lower.copy(), problem.upper.copy()
    copy.penalty, copy.priority = problem.penalty.copy(), problem.priority.copy()
    return copy


@entry
def create_batch_workspace(
    driver: Driver,
    matrices: MatrixTables,
    vectors: VectorTables,
    offsets: Array2D,
    data_epsilon: float,
    has_varying_matrices: bool,
    has_varying_hessian: bool,
    loaded_index: int,
) -> BatchWorkspace:
    """`driver` must hold the template of the batch."""
    batch = BatchWorkspace()
    batch.driver, batch.template, batch.loaded_index = driver, drivers.get_problem(driver), loaded_index
    batch.matrices, batch.vectors, batch.offsets, batch.data_epsilon = matrices, vectors, offsets, data_epsilon
    batch.has_varying_matrices, batch.has_varying_hessian = has_varying_matrices, has_varying_hessian
    return batch


@builder
def _get_row(table: Array2D, index: int) -> Vector:
    return table[min(index, table.shape[0] - 1)]


@entry
def load_member(batch: BatchWorkspace, index: int, keeps_scaling: bool) -> bool:
    """Load problem `index` into the driver. Return False if its data is invalid."""
    problem, (P, A, G), tables = batch.template, batch.matrices, batch.vectors
    batch.loaded_index = -1
    if batch.has_varying_matrices:
        problem, error_code, _, _ = standard_form.stack_matrices(
            problem.q.size,
            P[:4] + (_get_row(P[4], index),),
            A[:4] + (_get_row(A[4], index),),
            G[:4] + (_get_row(G[4], index),),
            problem.sense,
        )
        if error_code:
            return False
    offset = _get_row(batch.offsets, index)[0]
    problem, error_code, _ = standard_form.replace_vectors(
        problem,
        offset,
        batch.data_epsilon,
        _get_row(tables[0], index),
        _get_row(tables[1], index),
        _get_row(tables[2], index),
        _get_row(tables[3], index),
        _get_row(tables[4], index),
        _get_row(tables[5], index),
        _get_row(tables[6], index),
        _get_row(tables[7], index),
        _get_row(tables[8], index),
        _get_row(tables[9], index),
    )
    if error_code or not np.isfinite(offset):
        return False
    if drivers.load_batch_member(batch.driver, problem, keeps_scaling, batch.has_varying_hessian) != LOADED:
        return False
    batch.loaded_index = index
    return True


@kernel
def _are_problems_near(batch: BatchWorkspace, index: int, other_index: int) -> bool:
    for table in batch.vectors:
        squared_distance = squared_norm = 0.0
        for i in range(table.shape[1] if table.shape[0] > 1 else 0):
            if table[index, i] != table[other_index, i]:
                squared_distance += (table[index, i] - table[other_index, i]) ** 2
                squared_norm += table[index, i] ** 2
        if not squared_distance <= _MAX_WARM_START_DISTANCE**2 * squared_norm < np.inf:
            return False
    return True


@entry
def _solve_member(batch: BatchWorkspace, index: int, previous_index: int, work_limit: float, row: Vector) -> bool:
    driver, n, metrics = batch.driver, batch.template.q.size, row[2 * batch.template.lower.size :]
    has_initial_point = metrics[_STATUS] == HAS_INITIAL_POINT
    iteration_count, factorization_count = metrics[_ITERATIONS], metrics[_FACTORIZATIONS]
    keeps_scaling = previous_index >= 0 and not (has_initial_point or batch.has_varying_matrices)
    if not load_member(batch, index, keeps_scaling):
        return False
    if has_initial_point:
        drivers.set_initial_point(driver, WARM_START, row[:n], row[n : n + batch.template.lower.size])
    elif not (keeps_scaling and _are_problems_near(batch, index, previous_index)):
        drivers.set_initial_point(driver, COLD_START, row, row)
    if not (has_initial_point and drivers.verify_initial_point(driver)):
        if work_limit <= 0.0 or drivers.run_driver(driver, True, work_limit) < 0:
            return False
    drivers.write_solution(driver, row)
    metrics[_ITERATIONS] += iteration_count
    metrics[_FACTORIZATIONS] += factorization_count
    return True


@entry
def solve_range(
    batch: BatchWorkspace, indices: Int64Vector, work_limit: float, table: Array2D, evidence: Array2D
) -> None:
    """Solve the problems in `indices` into their rows of `table`, and write any certificate or ray to `evidence`.

    A problem that is invalid, or needs more than `work_limit`, keeps its negative status. With shared matrices a
    problem keeps the scaling of the one before, and starts from its solution if the two are near.
    """
    previous_index = -1
    for index in indices:
        is_solved = _solve_member(batch, index, previous_index, work_limit, table[index])
        if is_solved:
            drivers.write_evidence(batch.driver, evidence[index])
        previous_index = index if is_solved else -1


@entry
def export_range(batch: BatchWorkspace, first_index: int, vectors: Array2D, P: Array2D, C: Array2D) -> None:
    """Call `export_initial_state` for a cold start of each problem from `first_index` on, except invalid ones."""
    for k in range(len(vectors)):
        if load_member(batch, first_index + k, False):
            stepping.start_rounds(batch.driver, False, P[k], P[k], True)
            stepping.export_initial_state(batch.driver, vectors[k], P[k], C[k])


@entry
def differentiate_range(
    batch: BatchWorkspace,
    start: int,
    stop: int,
    options: tuple[float, float, bool],
    kinds: Int64Vector,
    points: Array2D,
    seeds: Array2D,
    out: Array2D,
) -> None:
    """Call `compute_derivative` for each problem of the range. The one that is still loaded keeps its factor."""
    tolerance, smoothing, is_forward = options
    for k in range(start, stop):
        if kinds[k] != SKIPPED:
            if batch.loaded_index != k and not load_member(batch, k, False):
                raise ValueError("The data of a problem changed between its solve and its derivative.")
            workspace, is_infeasible = get_workspace(batch.driver), kinds[k] == INFEASIBLE
            derivatives.compute_derivative(
                workspace, points[k], seeds[k], is_infeasible, tolerance, smoothing, is_forward, out[k]
            )
