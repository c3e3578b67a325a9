"""The stage that looks for a ray along which the objective falls without bound."""

import numpy as np

from flexqp._jit.arrays import unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp.data.vectors import MACHINE_EPSILON, copy_vector, fill_vector
from flexqp.qp.fallback import discard_vertex_solution
from flexqp.qp.infeasibility import least_violation
from flexqp.qp.infeasibility.refinement import find_ray
from flexqp.qp.infeasibility.unboundedness import create_ray_problem
from flexqp.qp.recovery import auxiliary as auxiliary_solve
from flexqp.qp.recovery.objective_stage import start_objective_stage
from flexqp.qp.recovery.state import OPTIONS, RAY_STAGE, Recovery, has_conflict, measure_conflict
from flexqp.qp.termination import verification
from flexqp.qp.termination.status import RUNNING
from flexqp.qp.workspace import check_best_point, check_point, set_best_point


@kernel
def _get_resolvable_magnitude(recovery: Recovery) -> float:
    """Return the scaled magnitude of x from which rounding errors hide the conflict."""
    main, unit, max_violation = recovery.main, recovery.auxiliary.unit, 0.0
    check_point(main, main.problem, recovery.x, recovery.y)
    w, lower, upper = main.monitor.check.point.w, main.problem.lower, main.problem.upper
    for i in unsigned_range(0, w.size):
        if recovery.evidence.vector[i] != 0.0:
            max_violation = max(max_violation, max(lower[i] - w[i], w[i] - upper[i]) / unit[i])
    return OPTIONS.max_violation_excess * max_violation / MACHINE_EPSILON


@entry
def start_ray_search(recovery: Recovery) -> int:
    """Begin the linear program for a ray, or the objective stage if there can be no ray."""
    auxiliary = recovery.auxiliary
    auxiliary_solve.reset_origin(auxiliary)
    if not recovery.has_no_ray:
        problem = least_violation.restrict_to_face(recovery.main.problem, recovery.face)
        transformed = auxiliary_solve.transform_problem(auxiliary, problem)
        if has_conflict(recovery):
            least_violation.remove_unresolvable_bounds(transformed, _get_resolvable_magnitude(recovery))
        ray_problem, has_descent_direction = create_ray_problem(transformed)
        if has_descent_direction:
            auxiliary_solve.start_auxiliary_solve(auxiliary, recovery.main, ray_problem, OPTIONS.ray_tolerance)
            recovery.stage = RAY_STAGE
            return RUNNING
        recovery.has_no_ray = True
    return start_objective_stage(recovery)


@entry
def finish_ray_search(recovery: Recovery) -> int:
    """Return the final status if there is a ray, and otherwise begin the objective stage."""
    main, auxiliary, evidence, ray = recovery.main, recovery.auxiliary, recovery.evidence, recovery.candidate_x
    is_solved = auxiliary_solve.has_converged(auxiliary, OPTIONS.violation_tolerance)
    has_descent = auxiliary.workspace.monitor.check.objective < -OPTIONS.max_bounded_slope
    problem = least_violation.restrict_to_face(main.problem, recovery.face)
    may_be_ray = auxiliary.workspace.monitor.check.objective < -OPTIONS.min_ray_slope
    if not (may_be_ray and find_ray(problem, auxiliary.workspace, auxiliary.unit, ray)):
        if has_descent and discard_vertex_solution(auxiliary.workspace, auxiliary.fallback):
            return RUNNING  # A ray in the interior of the cone is easier to refine.
        recovery.has_no_ray = is_solved and not has_descent
        recovery.is_objective_unresolvable = is_solved and has_descent and has_conflict(recovery)
        return start_objective_stage(recovery)
    fill_vector(recovery.y, np.float64(0.0))
    set_best_point(main, recovery.x, recovery.y)
    if has_conflict(recovery):  # Every point of least violation is as good as any other.
        is_least = recovery.feasibility == verification.FEASIBLE_POINT_FOUND
        return verification.verify_infeasible(evidence, measure_conflict(recovery), is_least)
    check_best_point(main)
    copy_vector(ray, evidence.vector)
    return verification.verify_unbounded(main.problem, main.monitor.check, evidence, recovery.feasibility)
