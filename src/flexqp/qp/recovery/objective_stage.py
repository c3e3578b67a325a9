"""The stage that minimises the objective on the face of least violation."""

import numpy as np

from flexqp._jit.arrays import Vector, to_signed, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp.data.csr import compute_row_residual
from flexqp.data.standard_form import StandardForm, copy_standard_form
from flexqp.data.vectors import copy_vector
from flexqp.qp import fallback
from flexqp.qp.infeasibility import least_violation
from flexqp.qp.recovery import auxiliary as auxiliary_solve
from flexqp.qp.recovery.state import OBJECTIVE_STAGE, OPTIONS, RESUME_STAGE, Recovery, has_conflict, measure_conflict
from flexqp.qp.termination import monitor as monitoring
from flexqp.qp.termination import verification
from flexqp.qp.termination.status import INACCURATE, RUNNING
from flexqp.qp.termination.verification import FEASIBLE_POINT_FOUND
from flexqp.qp.workspace import check_point, set_best_point


@kernel
def _verify_best_point(recovery: Recovery, problem: StandardForm) -> int:
    """Return the status of the best iterate as a solution of `problem`, which is the main problem on the face."""
    monitor = recovery.main.monitor
    monitoring.recheck_best_iterate(monitor, problem)
    return verification.verify_optimal(monitor.check, recovery.feasibility, recovery.has_no_ray)


@entry
def start_objective_stage(recovery: Recovery) -> int:
    """Accept the best iterate if the earlier stages have supplied its missing evidence. Otherwise go on solving."""
    main = recovery.main
    if has_conflict(recovery):
        monitoring.reset_monitor(main.monitor)
    else:
        status = _verify_best_point(recovery, main.problem)
        if status != INACCURATE:
            return status
        if recovery.can_resume:
            recovery.can_resume, recovery.stage = False, RESUME_STAGE
            fallback.resume_last_method(recovery.main_fallback)
            return RUNNING
    recovery.pass_count = 0
    auxiliary_solve.reset_origin(recovery.auxiliary)
    return _start_objective_solve(recovery)


@entry
def _start_objective_solve(recovery: Recovery) -> int:
    main, face = recovery.main, recovery.face
    problem = copy_standard_form(main.problem)
    problem.lower, problem.upper = np.empty(face.lower.size), np.empty(face.lower.size)
    copy_vector(face.lower, problem.lower)
    copy_vector(face.upper, problem.upper)
    may_conflict = recovery.pass_count == 1 or main.monitor.check.data_rounding_error > 0.0
    if may_conflict and recovery.feasibility == FEASIBLE_POINT_FOUND:  # A conflict within the tolerance stops a method.
        least_violation.widen_settled_bounds(problem, face, recovery.x)
    transformed = auxiliary_solve.transform_problem(recovery.auxiliary, problem)
    auxiliary_solve.start_auxiliary_solve(recovery.auxiliary, main, transformed, OPTIONS.objective_tolerance)
    recovery.stage = OBJECTIVE_STAGE
    return RUNNING


@kernel
def _sum_violations(problem: StandardForm, x: Vector, selects_infinite: bool) -> float:
    """Return the weighted violation of the hard rows of infinite priority, or of the others."""
    n, total = x.size, 0.0
    for i in range(n, problem.lower.size):
        if problem.penalty[i] == np.inf and (problem.priority[i] == np.inf) == selects_infinite:
            value = compute_row_residual(problem.C, i - n, x, np.float64(0.0))[0]
            weight = 1.0 if selects_infinite else problem.priority[i]
            total += weight * max(problem.lower[i] - value, value - problem.upper[i], 0.0)
    return total


@kernel
def _has_violation_excess(recovery: Recovery, x: Vector) -> bool:
    problem, has_excess = recovery.main.problem, False
    for selects_infinite in (True, False):
        least = _sum_violations(problem, recovery.x, selects_infinite)
        has_excess |= 0.0 < (1.0 + OPTIONS.max_violation_excess) * least < _sum_violations(problem, x, selects_infinite)
    return has_excess


@kernel
def _has_least_violation(recovery: Recovery, face_problem: StandardForm, x: Vector) -> bool:
    main, evidence, problem = recovery.main, recovery.evidence, recovery.main.problem
    conflict = measure_conflict(recovery)
    if not verification.is_conflict_above_rounding(problem, x, evidence.vector, conflict):
        return False
    check_point(main, face_problem, x, recovery.y)
    return main.monitor.check.absolute_primal_error <= 1.0 or not _has_violation_excess(recovery, x)


@kernel
def _restore_least_violation(recovery: Recovery, face_problem: StandardForm) -> None:
    """Write the best iterate to `candidate_x`, moved towards `recovery.x` as far as its rounding errors require."""
    best_x, x, weight, blend = recovery.main.monitor.x, recovery.candidate_x, 1.0, OPTIONS.initial_blend
    copy_vector(best_x, x)
    while weight > 0.0 and not _has_least_violation(recovery, face_problem, x):
        weight = weight * (1.0 - blend) if weight > OPTIONS.initial_blend else 0.0
        blend = min(OPTIONS.blend_growth_factor * blend, 1.0 / OPTIONS.blend_growth_factor)
        for j in unsigned_range(0, x.size):
            x[j] = recovery.x[j] + weight * (best_x[j] - recovery.x[j])


@entry
def finish_objective_solve(recovery: Recovery) -> int:
    """Verify the solution on the user's data. Refine it if that fails, and otherwise return the final status."""
    main, auxiliary, monitor = recovery.main, recovery.auxiliary, recovery.main.monitor
    problem, candidate = least_violation.restrict_to_face(main.problem, recovery.face), monitor.check.point
    auxiliary_solve.recover_point(auxiliary, problem, auxiliary.cost_unit, candidate.w, candidate.y)
    monitoring.update_best_and_check_termination(monitor, problem, np.float64(0.0), to_signed(0))
    set_best_point(main, monitor.x, monitor.y)
    status = _verify_best_point(recovery, problem)
    is_inaccurate = status == INACCURATE or monitor.check.forward_error > 1.0
    is_inaccurate |= has_conflict(recovery) and _has_violation_excess(recovery, monitor.x)
    if is_inaccurate and auxiliary_solve.tighten_tolerance(auxiliary):
        return RUNNING
    is_finished = status != INACCURATE or recovery.is_objective_unresolvable
    if not is_finished and fallback.discard_vertex_solution(auxiliary.workspace, auxiliary.fallback):
        return RUNNING
    if not is_finished and recovery.pass_count + 1 < OPTIONS.max_passes:
        recovery.pass_count += 1
        auxiliary_solve.recenter_variables(auxiliary, problem, monitor.x)
        return _start_objective_solve(recovery)
    if not has_conflict(recovery):
        return status
    _restore_least_violation(recovery, problem)
    copy_vector(monitor.y, recovery.y)
    least_violation.add_sign_correction(recovery.y, recovery.face.direction, np.float64(1.0))
    set_best_point(main, recovery.candidate_x, recovery.y)
    is_best_x = is_finished and recovery.feasibility == FEASIBLE_POINT_FOUND
    return verification.verify_infeasible(recovery.evidence, measure_conflict(recovery), is_best_x)
