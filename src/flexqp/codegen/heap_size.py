"""The size of an exported heap, measured by creating every structure that a solve can allocate at once.

The allocations depend on the sparsity pattern and on which bounds are finite, and not on the other values.
"""

import threading
import tracemalloc
from collections.abc import Callable

import numpy as np

from flexqp._jit.arrays import to_bool, to_signed, unsigned_range
from flexqp._jit.calls import call_at, get_entry_point
from flexqp._jit.decorators import builder, entry
from flexqp.codegen.reachability import SQP_METHODS
from flexqp.data.csr import Matrix, create_empty_matrix, create_matrix_like
from flexqp.data.standard_form import StandardForm, allocate_default_vectors, copy_standard_form, get_csr_arrays
from flexqp.data.vectors import create_filled, fill_vector
from flexqp.qp import workspace as workspaces
from flexqp.qp.context import SolveContext
from flexqp.qp.infeasibility.unboundedness import create_ray_problem
from flexqp.qp.kkt_system import enable_extended_precision
from flexqp.qp.method import ACTIVE_SET, FLEXQP, INTERIOR, start_method
from flexqp.qp.options import STALL_LIMIT_SHORT, SolverOptions
from flexqp.qp.workspace import Workspace

_FRAGMENTATION_FACTOR = 1.25
_TRANSIENT_VECTOR_COUNT = 64  # The faces, the evidence, and the copies of the vectors in the recovery stages.
_TRANSIENT_MATRIX_COUNT = 6  # Copies of P and C: from updates, presolve, and changes of variables.
_SMALL_BLOCK_BYTE_COUNT = 16_384  # The records and the headers of those vectors and matrices.

_TRACING_LOCK = threading.Lock()


@builder
def _create_generic_matrix(M: Matrix) -> Matrix:
    """Return a matrix with the pattern of M and no stored zero."""
    generic = create_matrix_like(M)
    fill_vector(generic.value, np.float64(1.0))
    return generic


@entry
def create_full_workspace(pattern: StandardForm, options: SolverOptions, methods: int) -> Workspace:
    """Return a workspace in which the bit set `methods` has started, with every row soft and two-sided."""
    problem, row_count = copy_standard_form(pattern), pattern.lower.size
    problem.lower, problem.upper = create_filled(row_count, np.float64(-1.0)), create_filled(row_count, np.float64(1.0))
    problem.penalty = create_filled(row_count, np.inf)
    for i in unsigned_range(problem.q.size, row_count):
        problem.penalty[i] = 1.0
    workspace = workspaces.create_workspace(problem, options, SolveContext())
    workspaces.load_problem(workspace, problem, to_signed(workspaces.PATTERN_CHANGED), to_bool(True))
    workspaces.measure_constraints(workspace)
    workspaces.begin_solve(workspace, to_signed(workspaces.COLD_START), options.eps_abs, options.eps_rel)
    workspaces.update_scaling(workspace)
    system = workspace.kkt.system
    if system.reselect_address:  # A slow run of conjugate gradients switches to a factor.
        system.cg_work = np.inf
        call_at(system.reselect_address, (system, system.state))
    for method in (ACTIVE_SET, FLEXQP, INTERIOR, INTERIOR):  # A restart allocates before it frees.
        if methods >> method & 1:
            start_method(workspace, to_signed(method), to_signed(STALL_LIMIT_SHORT))
    enable_extended_precision(workspace.kkt, workspace.scaled, options.max_factor_entries)
    if methods >> ACTIVE_SET & 1:
        workspaces.update_hessian_factor(workspace)
    return workspace


@entry
def _create_auxiliary_patterns(problem: StandardForm) -> tuple[StandardForm, StandardForm]:
    """Return the problem of least violation, and the largest problem for a ray."""
    level, generic = copy_standard_form(problem), copy_standard_form(problem)
    level.P = create_empty_matrix(problem.q.size)
    generic.P, generic.C = _create_generic_matrix(problem.P), _create_generic_matrix(problem.C)
    allocate_default_vectors(generic, problem.q.size, problem.lower.size)
    return level, create_ray_problem(generic)[0]


def measure_peak_allocation(function: Callable[[], object]) -> int:
    """Return the most bytes that `function` holds at once. Compiled code allocates through Python, so it is traced."""
    function()  # This loads the kernels.
    with _TRACING_LOCK:
        was_tracing, peaks = tracemalloc.is_tracing(), []
        tracemalloc.start()
        try:
            for _ in range(3):  # Other threads can add to a measurement.
                tracemalloc.reset_peak()
                initial_size = tracemalloc.get_traced_memory()[0]
                function()
                peaks.append(tracemalloc.get_traced_memory()[1] - initial_size)
        finally:
            if not was_tracing:
                tracemalloc.stop()
    return min(peaks)


def _measure_workspace(pattern: StandardForm, options: SolverOptions, methods: int) -> int:
    return measure_peak_allocation(lambda: get_entry_point(create_full_workspace)(pattern, options, methods))


def _add_margin(byte_count: int, problem: StandardForm) -> int:
    """Add space for short-lived copies of `problem` and for fragmentation, and round up to whole pages."""
    P, C = (get_entry_point(get_csr_arrays)(problem, is_hessian) for is_hessian in (True, False))
    row_count, entry_count = P[0].size + C[0].size, P[2].size + C[2].size
    byte_count += 8 * (_TRANSIENT_VECTOR_COUNT * row_count + _TRANSIENT_MATRIX_COUNT * entry_count)
    return -(-int(_FRAGMENTATION_FACTOR * (byte_count + _SMALL_BLOCK_BYTE_COUNT)) // 4096) * 4096


def measure_qp_heap(problem: StandardForm, options: SolverOptions, methods: int) -> int:
    """Return the heap size for a solve of any data with the pattern of `problem`."""
    patterns = problem, *get_entry_point(_create_auxiliary_patterns)(problem)
    sizes = [_measure_workspace(pattern, options, methods) for pattern in patterns]
    return _add_margin(sizes[0] + max(sizes), problem)


def measure_sqp_heap(subproblem: StandardForm, options: SolverOptions) -> int:
    """Return the heap size for SQP, whose subproblems are elastic and so need no auxiliary problem."""
    return _add_margin(_measure_workspace(subproblem, options, SQP_METHODS), subproblem)
