"""The loop over the recovery stages."""

import numpy as np

from flexqp._jit.arrays import unsigned_range
from flexqp._jit.decorators import entry
from flexqp.data.vectors import copy_vector, create_filled
from flexqp.qp import fallback
from flexqp.qp.context import ITERATION_LIMIT, PAUSED, STALLED
from flexqp.qp.fallback import FallbackState
from flexqp.qp.infeasibility.least_violation import create_face
from flexqp.qp.method import INTERIOR
from flexqp.qp.recovery.auxiliary import create_auxiliary_solve, reset_origin
from flexqp.qp.recovery.objective_stage import finish_objective_solve, start_objective_stage
from flexqp.qp.recovery.ray_stage import finish_ray_search, start_ray_search
from flexqp.qp.recovery.state import NO_STAGE, OPTIONS, RAY_STAGE, RESUME_STAGE, VIOLATION_STAGE, Recovery, has_conflict
from flexqp.qp.recovery.violation_stage import finish_violation_solve, start_next_level
from flexqp.qp.termination.monitor import disable_elastic_mode
from flexqp.qp.termination.status import INACCURATE, RUNNING, STOPPED_AT_ITERATION_LIMIT, Evidence
from flexqp.qp.termination.verification import FEASIBLE_POINT_FOUND
from flexqp.qp.workspace import Workspace, check_best_point, drop_equilibrated_entries


@entry
def create_recovery(main: Workspace, main_fallback: FallbackState, evidence: Evidence) -> Recovery:
    recovery, problem = Recovery(), main.problem
    recovery.main, recovery.main_fallback, recovery.evidence = main, main_fallback, evidence
    recovery.auxiliary, recovery.face = create_auxiliary_solve(main), create_face(problem)
    recovery.x, recovery.candidate_x = np.empty(problem.q.size), np.empty(problem.q.size)
    recovery.y = create_filled(problem.lower.size, np.float64(0.0))
    recovery.can_resume = main_fallback.method == INTERIOR and main_fallback.outcome == STALLED
    recovery.feasibility = FEASIBLE_POINT_FOUND
    return recovery


@entry
def _start_first_stage(recovery: Recovery) -> int:
    """Skip the stages that the best iterate of the main problem makes unnecessary."""
    main, check, scaled_norm = recovery.main, recovery.main.monitor.check, 0.0
    disable_elastic_mode(main.monitor)
    check_best_point(main)
    copy_vector(check.point.w[: recovery.x.size], recovery.x)
    recovery.has_no_ray = check.is_strictly_convex or check.error <= 1.0 and check.absolute_dual_error <= 1.0
    for j in unsigned_range(0, recovery.x.size):
        scaled_norm = max(scaled_norm, abs(recovery.x[j]) / recovery.auxiliary.unit[j])
    is_feasible = max(check.primal_error, check.absolute_primal_error) <= OPTIONS.max_feasible_error
    if is_feasible and (scaled_norm <= OPTIONS.max_feasible_norm or check.error <= 1.0 and recovery.has_no_ray):
        recovery.has_tolerated_violation = check.primal_error > 0.0
        return start_ray_search(recovery)
    drop_equilibrated_entries(main)  # Variables in very different units can disguise rounding errors as data.
    check.uses_full_row_tolerance = True
    return start_next_level(recovery)


@entry
def _restart_with_exact_feasibility(recovery: Recovery) -> int:
    """Look for a conflict below the tolerances, which leaves the problem without multipliers that pass."""
    recovery.face, recovery.requires_exact_feasibility = create_face(recovery.main.problem), True
    reset_origin(recovery.auxiliary)
    return start_next_level(recovery)


@entry
def run_recovery(recovery: Recovery) -> int:
    """Run the stages until the work limit or a final status. The result is the best iterate of the main workspace."""
    status = _start_first_stage(recovery) if recovery.stage == NO_STAGE else RUNNING
    while status == RUNNING:
        if recovery.stage == RESUME_STAGE:
            outcome = fallback.run_sequence(recovery.main, recovery.main_fallback)
        else:
            outcome = fallback.run_sequence(recovery.auxiliary.workspace, recovery.auxiliary.fallback)
        if outcome == PAUSED:
            break
        if outcome == ITERATION_LIMIT:
            status = STOPPED_AT_ITERATION_LIMIT
        elif recovery.stage == VIOLATION_STAGE:
            status = finish_violation_solve(recovery)
        elif recovery.stage == RAY_STAGE:
            status = finish_ray_search(recovery)
        elif recovery.stage == RESUME_STAGE:
            status = start_objective_stage(recovery)
        else:
            status = finish_objective_solve(recovery)
        if status == INACCURATE and recovery.has_tolerated_violation and not has_conflict(recovery):
            status = status if recovery.requires_exact_feasibility else _restart_with_exact_feasibility(recovery)
    return status
