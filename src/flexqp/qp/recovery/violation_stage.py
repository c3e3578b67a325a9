"""The stage that minimises the violation of each priority level in turn."""

import numpy as np

from flexqp._jit.arrays import to_bool, unsigned_range
from flexqp._jit.decorators import builder, entry
from flexqp.data.solution_layout import CERTIFICATE
from flexqp.data.vectors import copy_vector, create_filled
from flexqp.qp.fallback import discard_vertex_solution
from flexqp.qp.infeasibility import least_violation
from flexqp.qp.infeasibility.refinement import find_certificate
from flexqp.qp.recovery import auxiliary as auxiliary_solve
from flexqp.qp.recovery.ray_stage import start_ray_search
from flexqp.qp.recovery.state import OPTIONS, VIOLATION_STAGE, Recovery, has_conflict
from flexqp.qp.termination.optimality import OPTIONS as OPTIMALITY_OPTIONS
from flexqp.qp.termination.status import RUNNING
from flexqp.qp.termination.verification import FEASIBILITY_UNKNOWN, NO_CONFLICT_FOUND
from flexqp.qp.workspace import check_point


@entry
def _start_violation_solve(recovery: Recovery) -> int:
    main, face = recovery.main, recovery.face
    problem = least_violation.create_level_problem(main.problem, face, face.weight_floor)
    if recovery.pass_count > 1:  # The errors of the earlier levels can leave their face empty.
        least_violation.widen_settled_bounds(problem, face, recovery.x)
    transformed = auxiliary_solve.transform_problem(recovery.auxiliary, problem)
    recovery.required_tolerance = OPTIONS.weight_tolerance * least_violation.set_violation_weights(face, transformed)
    auxiliary_solve.start_auxiliary_solve(recovery.auxiliary, main, transformed, OPTIONS.violation_tolerance)
    recovery.stage = VIOLATION_STAGE
    return RUNNING


@entry
def start_next_level(recovery: Recovery) -> int:
    """Begin the next priority level, or the search for a ray after the last."""
    recovery.pass_count = 0
    if least_violation.select_next_level(recovery.main.problem, recovery.face, recovery.auxiliary.unit):
        return _start_violation_solve(recovery)
    return start_ray_search(recovery)


@builder
def _satisfies_level(recovery: Recovery, allows_rounding: bool) -> bool:
    """Return True if `recovery.x` satisfies the level's rows: absolutely, or else to the rounding error of the data."""
    main, check = recovery.main, recovery.main.monitor.check
    problem = least_violation.create_level_problem(main.problem, recovery.face, 0.0)
    if allows_rounding:
        check.data_rounding_error = 2.0 * OPTIMALITY_OPTIONS.data_rounding_factor * problem.data_epsilon
    check_point(main, problem, recovery.x, recovery.y)
    error = check.primal_error if allows_rounding else max(check.primal_error, check.absolute_primal_error)
    return error <= OPTIONS.max_feasible_error


@builder
def _find_level_certificate(recovery: Recovery) -> None:
    """Look for a certificate among the multipliers of the active and violated rows, then among all."""
    face, evidence, size = recovery.face, recovery.evidence, recovery.y.size
    estimate, weights = np.empty(size), create_filled(size, np.inf)
    for uses_all_rows in (False, True):
        for i in unsigned_range(0, size):
            is_used = uses_all_rows or face.row_state[i] != least_violation.INACTIVE
            estimate[i] = recovery.y[i] if is_used else 0.0
        if not has_conflict(recovery):
            if find_certificate(recovery.main, estimate, recovery.x, weights, to_bool(True), evidence) > 0.0:
                evidence.kind = CERTIFICATE


@entry
def finish_violation_solve(recovery: Recovery) -> int:
    """Improve the solution of the level's linear program if it is too inaccurate, and otherwise narrow the face."""
    auxiliary, face, workspace = recovery.auxiliary, recovery.face, recovery.auxiliary.workspace
    problem = least_violation.restrict_to_face(recovery.main.problem, face)
    auxiliary_solve.recover_point(auxiliary, problem, np.float64(1.0), recovery.x, recovery.y)
    is_tolerant = has_conflict(recovery) or not recovery.requires_exact_feasibility
    if is_tolerant and _satisfies_level(recovery, to_bool(False)):
        recovery.has_tolerated_violation |= recovery.main.monitor.check.primal_error > 0.0
        least_violation.settle_level(face)
        return start_next_level(recovery)
    is_solved = auxiliary_solve.has_converged(auxiliary, OPTIONS.violation_tolerance)
    relative_violation, is_ambiguous = least_violation.classify_rows(face, workspace.problem, workspace.monitor.check)
    is_slight = relative_violation < OPTIONS.min_relative_violation
    is_too_loose = auxiliary.tolerance > recovery.required_tolerance
    if (is_ambiguous or is_slight or is_too_loose) and auxiliary_solve.tighten_tolerance(auxiliary):
        return RUNNING
    has_gained = recovery.pass_count == 0 or relative_violation > OPTIONS.min_pass_gain * recovery.relative_violation
    if (is_slight and has_gained or not is_solved) and recovery.pass_count + 1 < OPTIONS.max_passes:
        recovery.pass_count, recovery.relative_violation = recovery.pass_count + 1, relative_violation
        copy_vector(recovery.x, auxiliary.origin)
        return _start_violation_solve(recovery)
    had_conflict = has_conflict(recovery)
    _find_level_certificate(recovery)
    if not (has_conflict(recovery) or is_slight) and discard_vertex_solution(workspace, auxiliary.fallback):
        return RUNNING
    if not has_conflict(recovery) or had_conflict and is_slight:
        is_satisfied = _satisfies_level(recovery, to_bool(True))
        if is_satisfied or not had_conflict:
            if not (is_satisfied and is_solved):
                recovery.feasibility = min(
                    recovery.feasibility, NO_CONFLICT_FOUND if is_solved else FEASIBILITY_UNKNOWN
                )
            least_violation.settle_level(face)
            return start_next_level(recovery)
    if least_violation.update_weight_window(face, workspace.monitor.check.point.y):
        recovery.pass_count = 0
        return _start_violation_solve(recovery)
    if not is_solved:
        recovery.feasibility = FEASIBILITY_UNKNOWN
    least_violation.narrow_face(face, recovery.y)
    return start_next_level(recovery)
