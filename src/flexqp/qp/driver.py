"""The compiled driver, which takes a validated problem to a verified status.

`run_driver` returns after a work limit and can be resumed. That is how Python reads the clock, logs and sees Ctrl-C.
"""

import numpy as np

from flexqp._jit.arrays import Vector, to_bool, to_signed, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.record import Record, is_null
from flexqp.data.solution_layout import CERTIFICATE, METRIC_COUNT, NO_EVIDENCE, SIZE_COUNT
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import compute_infinity_norm, copy_vector
from flexqp.qp import fallback
from flexqp.qp import workspace as workspaces
from flexqp.qp.context import (
    ELASTIC_SOLVED,
    ITERATION_LIMIT,
    PAUSED,
    SOLVED,
    SolveContext,
    reset_counters,
    set_work_limit,
)
from flexqp.qp.fallback import FallbackState
from flexqp.qp.infeasibility.refinement import find_certificate
from flexqp.qp.method import ACTIVE_SET, FLEXQP
from flexqp.qp.options import AUTOMATIC_METHOD, SolverOptions
from flexqp.qp.preprocessing.convexity import CONVEX, INDEFINITE, NEARLY_CONVEX, classify_convexity
from flexqp.qp.recovery.runner import create_recovery, run_recovery
from flexqp.qp.recovery.state import Recovery
from flexqp.qp.termination import verification
from flexqp.qp.termination.curvature import has_better_point
from flexqp.qp.termination.monitor import disable_elastic_mode, recheck_best_iterate
from flexqp.qp.termination.status import (
    INACCURATE,
    NOT_CONVEX,
    RUNNING,
    STOPPED_AT_ITERATION_LIMIT,
    STOPPED_AT_TIME_LIMIT,
    Evidence,
    create_evidence,
)
from flexqp.qp.workspace import COLD_START, PATTERN_CHANGED, VECTORS_CHANGED, WARM_START, Workspace

# The result of `load_problem`. A positive value is the entry count of a factor that would not fit in memory.
LOADED, REJECTED_AS_NOT_CONVEX, REJECTED_AS_TOO_LARGE = 0, -1, -2

MAX_ACTIVE_SET_VARIABLES = 5000  # Its four dense matrices then take 800 MB.


class Driver(Record):
    options: SolverOptions
    context: SolveContext
    workspace: Workspace
    convexity: int
    fallback: FallbackState
    recovery: Recovery
    is_recovering: bool
    evidence: Evidence
    status: int
    next_start_kind: int
    output: Vector  # Space for `write_solution`.


@entry
def create_driver(options: SolverOptions) -> Driver:
    """Return a driver without a problem. Call `load_problem` next."""
    driver = Driver()
    driver.options, driver.context, driver.fallback = options, SolveContext(), FallbackState()
    return driver


@entry
def allocate_workspace(driver: Driver, problem: StandardForm) -> None:
    n, row_count = problem.q.size, problem.lower.size
    driver.workspace = workspaces.create_workspace(problem, driver.options, driver.context)
    driver.evidence, driver.next_start_kind = create_evidence(n, row_count), COLD_START
    driver.output = np.empty(3 * row_count + METRIC_COUNT + SIZE_COUNT)


@kernel
def _has_same_sizes(driver: Driver, problem: StandardForm) -> bool:
    if is_null(driver.workspace):
        return False
    monitor = driver.workspace.monitor
    return monitor.x.size == problem.q.size and monitor.y.size == problem.lower.size


@kernel
def _prepare_problem(driver: Driver, problem: StandardForm, change: int, has_new_hessian: bool) -> int:
    """Load `problem` into the workspace, and do the set-up that can reject it."""
    workspace = driver.workspace
    workspaces.load_problem(workspace, problem, change, has_new_hessian)
    uses_active_set = fallback.prefers_active_set(problem, driver.options)
    is_factorized = uses_active_set and workspaces.update_hessian_factor(workspace)
    if change > VECTORS_CHANGED:
        workspaces.presolve_constraints(workspace)
    if is_factorized:
        driver.convexity = CONVEX
        return LOADED
    workspaces.update_scaling(workspace)
    if workspace.rejected_entry_count:
        return workspace.rejected_entry_count
    if has_new_hessian:
        driver.convexity = classify_convexity(workspace.problem, workspace.scaled, workspace.kkt)
    return REJECTED_AS_NOT_CONVEX if driver.convexity == INDEFINITE else LOADED


@entry
def load_new_problem(driver: Driver, problem: StandardForm) -> int:
    """Load `problem` for a cold start that is independent of earlier solves. Return `LOADED` or the rejection."""
    return _load_new_problem(driver, problem)


@kernel
def _load_new_problem(driver: Driver, problem: StandardForm) -> int:
    if driver.options.method == ACTIVE_SET and problem.q.size > MAX_ACTIVE_SET_VARIABLES:
        return REJECTED_AS_TOO_LARGE
    if not _has_same_sizes(driver, problem):
        allocate_workspace(driver, problem)
    driver.next_start_kind = COLD_START
    return _prepare_problem(driver, problem, to_signed(PATTERN_CHANGED), to_bool(True))


@entry
def load_problem(driver: Driver, problem: StandardForm) -> int:
    """Replace the problem, and keep as much of the set-up and of the last solution as still applies.

    Returns `LOADED`, or why `problem` was rejected. The previous problem then stays loaded.
    """
    if not _has_same_sizes(driver, problem) or driver.workspace.problem.equality_count != problem.equality_count:
        replacement = create_driver(driver.options)
        replacement.context = driver.context
        error_code = load_new_problem(replacement, problem)
        if error_code == LOADED:
            driver.workspace, driver.evidence, driver.output = (
                replacement.workspace,
                replacement.evidence,
                replacement.output,
            )
            driver.convexity, driver.next_start_kind = replacement.convexity, COLD_START
        return error_code
    previous_problem = driver.workspace.input_problem
    change, has_new_hessian = workspaces.detect_change(driver.workspace, problem)
    if problem.data_epsilon != previous_problem.data_epsilon:
        change = max(change, workspaces.CONSTRAINTS_CHANGED)
    error_code = _prepare_problem(driver, problem, change, has_new_hessian)
    if error_code != LOADED:
        _prepare_problem(driver, previous_problem, change, has_new_hessian)
    return error_code


@entry
def load_batch_member(driver: Driver, problem: StandardForm, keeps_scaling: bool, has_new_hessian: bool) -> int:
    """Load a problem with the sparsity pattern of the last one, for a cold start unless `keeps_scaling` is True."""
    if not keeps_scaling:
        driver.next_start_kind = COLD_START
    return _prepare_problem(
        driver, problem, VECTORS_CHANGED if keeps_scaling else workspaces.HESSIAN_CHANGED, has_new_hessian
    )


@entry
def cache_initial_factorization(driver: Driver) -> None:
    """Let the cold starts of FlexQP share their first factorisation while the matrices stay the same."""
    if not fallback.prefers_active_set(driver.workspace.problem, driver.options):
        workspaces.cache_initial_factorization(driver.workspace)


@entry
def get_problem(driver: Driver) -> StandardForm:
    return driver.workspace.input_problem


@entry
def set_initial_point(driver: Driver, start_kind: int, x: Vector, y: Vector) -> None:
    """Start the next solve from (x, y) in the user's units. A cold start ignores them."""
    driver.next_start_kind = start_kind
    if start_kind != COLD_START:
        workspaces.set_best_point(driver.workspace, x, y)


@entry
def get_initial_point(driver: Driver) -> tuple[int, Vector, Vector]:
    """Return the arguments of `set_initial_point` for the next solve. The arrays are not copies."""
    return driver.next_start_kind, driver.workspace.monitor.x, driver.workspace.monitor.y


@kernel
def start_solve(driver: Driver) -> None:
    options, context = driver.options, driver.context
    reset_counters(context, options.max_iterations)
    context.method = FLEXQP if options.method == AUTOMATIC_METHOD else options.method
    workspaces.begin_solve(driver.workspace, driver.next_start_kind, options.eps_abs, options.eps_rel)
    fallback.begin_sequence(driver.fallback, to_signed(fallback.QUICK_SEQUENCE))
    driver.status, driver.is_recovering, driver.evidence.kind = RUNNING, False, NO_EVIDENCE
    driver.next_start_kind = COLD_START  # An abandoned solve must not seed the next one.


@kernel
def _prove_least_violation(workspace: Workspace, evidence: Evidence, is_top_level: bool) -> float:
    """Write a certificate that the best iterate has the least violation. Return its conflict, or zero."""
    check = workspace.monitor.check
    estimate = workspace.top_level_multipliers if is_top_level else workspace.violation_multipliers
    conflict = find_certificate(
        workspace, estimate, workspace.monitor.x, check.elastic_penalty, to_bool(False), evidence
    )
    workspaces.check_best_point(workspace)
    is_proved = conflict > 0.0 and verification.has_least_violation(
        workspace.problem, check, evidence.vector, conflict, is_top_level
    )
    return conflict if is_proved else 0.0


@kernel
def _verify_least_violation(workspace: Workspace, evidence: Evidence) -> int:
    check, conflict = workspace.monitor.check, _prove_least_violation(workspace, evidence, to_bool(False))
    if conflict > 0.0 and verification.violates_top_level(workspace.problem, check):
        conflict = _prove_least_violation(workspace, evidence, to_bool(True))
    return verification.verify_infeasible(evidence, conflict, check.error <= 1.0 and check.absolute_primal_error <= 1.0)


@entry
def _verify_elastic_solution(driver: Driver) -> int:
    """A point that solves the elastic problem and also has the least violation has the least objective among those."""
    return _verify_least_violation(driver.workspace, driver.evidence)


@entry
def _start_recovery(driver: Driver) -> None:
    driver.evidence.kind = NO_EVIDENCE
    driver.recovery, driver.is_recovering = create_recovery(driver.workspace, driver.fallback, driver.evidence), True


@entry
def _release_recovery(driver: Driver) -> None:
    driver.recovery = Recovery()


@kernel
def _run_quick_sequence(driver: Driver) -> int:
    """Return the status, or `RUNNING` after a pause or if the recovery stages have taken over."""
    workspace, status = driver.workspace, INACCURATE
    outcome = fallback.run_sequence(workspace, driver.fallback)
    if outcome == PAUSED:
        return RUNNING
    if outcome == ITERATION_LIMIT:
        return STOPPED_AT_ITERATION_LIMIT
    if outcome == SOLVED:
        workspaces.check_best_point(workspace)
        status = verification.verify_optimal(
            workspace.monitor.check, to_signed(verification.FEASIBILITY_UNKNOWN), to_bool(False)
        )
    elif outcome == ELASTIC_SOLVED:
        status = _verify_elastic_solution(driver)
    if status != INACCURATE:
        return status
    _start_recovery(driver)
    return RUNNING


@kernel
def _finish_solve(driver: Driver, status: int) -> None:
    driver.context.clock_address, driver.context.has_timed_out = 0, False  # Later factorisations have no time limit.
    is_stopped = status == STOPPED_AT_ITERATION_LIMIT or status == STOPPED_AT_TIME_LIMIT
    if driver.is_recovering:
        recheck_best_iterate(driver.workspace.monitor, driver.workspace.problem)
        _release_recovery(driver)
    if is_stopped:
        disable_elastic_mode(driver.workspace.monitor)
    if is_stopped and driver.evidence.kind == CERTIFICATE:
        verification.normalize_vector(driver.evidence.vector)
    if verification.is_infeasible(status):
        driver.next_start_kind = workspaces.WARM_START_INFEASIBLE
    elif is_stopped or verification.is_optimal(status):
        driver.next_start_kind = WARM_START
    is_refuted = (
        verification.is_optimal(status) and driver.convexity == NEARLY_CONVEX and has_better_point(driver.workspace)
    )
    driver.status, driver.is_recovering = NOT_CONVEX if is_refuted else status, False


@kernel
def _run_driver(driver: Driver, work_limit: float) -> int:
    set_work_limit(driver.context, work_limit)
    status = RUNNING if driver.is_recovering else _run_quick_sequence(driver)
    if driver.is_recovering:
        status = run_recovery(driver.recovery)
    if driver.context.has_timed_out:
        status = STOPPED_AT_TIME_LIMIT
    if status != RUNNING:
        _finish_solve(driver, status)
    return driver.status


@entry
def run_driver(driver: Driver, starts_solve: bool, work_limit: float) -> int:
    """Start or resume a solve, and return its status code, which is `RUNNING` after a pause.

    `work_limit` is the estimated nanoseconds until the pause. Zero pauses after one round, and a negative value stops
    the solve with the status `time_limit`.
    """
    if starts_solve:
        start_solve(driver)
    if work_limit >= 0.0:
        return _run_driver(driver, work_limit)
    _finish_solve(driver, to_signed(STOPPED_AT_TIME_LIMIT))
    return driver.status


@entry
def verify_initial_point(driver: Driver) -> bool:
    """Finish a solve without iterating if its warm start passes every test. Otherwise keep that start."""
    start_kind, check = driver.next_start_kind, driver.workspace.monitor.check
    start_solve(driver)
    workspaces.update_scaling(driver.workspace)
    workspaces.check_best_point(driver.workspace)
    status = verification.verify_optimal(check, to_signed(verification.FEASIBILITY_UNKNOWN), to_bool(False))
    _finish_solve(driver, status if check.forward_error <= 1.0 else INACCURATE)
    driver.next_start_kind = start_kind
    return verification.is_optimal(driver.status)


@kernel
def _write_solution(driver: Driver, out: Vector) -> None:
    workspace, context = driver.workspace, driver.context
    workspaces.check_best_point(workspace)
    problem, check = workspace.problem, workspace.monitor.check
    w, lower, upper, n, row_count = check.point.w, problem.lower, problem.upper, problem.q.size, problem.lower.size
    copy_vector(w[:n], out)
    copy_vector(check.point.y, out[n:])
    violations, total_violation, primal_residual = out[row_count:], 0.0, 0.0
    for i in unsigned_range(n, row_count):
        violations[i] = violation = max(lower[i] - w[i], w[i] - upper[i], 0.0)
        if violation > 0.0:
            total_violation += violation
            primal_residual = max(primal_residual, violation if problem.penalty[i] == np.inf else 0.0)
    objective, dual_residual = (
        problem.sense * (check.objective + problem.offset),
        compute_infinity_norm(check.point.residual),
    )
    metrics = out[2 * row_count :]
    for k, value in enumerate((objective, total_violation, primal_residual, dual_residual, abs(check.gap))):
        metrics[k] = value
    counters = (context.iterations, context.factorizations, context.cg_iterations)
    for k, count in enumerate((driver.status, context.method) + counters + (driver.evidence.kind,)):
        metrics[5 + k] = count


@entry
def write_solution(driver: Driver, out: Vector) -> None:
    """Write the best iterate and its metrics to `out`, as in `solution_layout`, without a certificate or a ray."""
    _write_solution(driver, out)


@entry
def write_evidence(driver: Driver, out: Vector) -> int:
    """Write any certificate or ray to `out`, which has an entry for each row. Return the number of entries written."""
    if driver.evidence.kind == NO_EVIDENCE:
        return 0
    copy_vector(driver.evidence.vector, out)
    return driver.evidence.vector.size


@kernel
def write_output(driver: Driver) -> int:
    """Write the whole array of `solution_layout` to `driver.output`, and return its length."""
    problem, output = driver.workspace.problem, driver.output
    write_solution(driver, output)
    length = 2 * problem.lower.size + METRIC_COUNT
    if driver.evidence.kind != NO_EVIDENCE:
        length += write_evidence(driver, output[length:])
    output[length], output[length + 1], output[length + 2] = problem.q.size, problem.equality_count, problem.lower.size
    return length + SIZE_COUNT
