"""The state and the options that the recovery stages share."""

from typing import NamedTuple

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import kernel
from flexqp._jit.record import Record
from flexqp.data.solution_layout import CERTIFICATE
from flexqp.qp.fallback import FallbackState
from flexqp.qp.infeasibility.least_violation import Face
from flexqp.qp.recovery.auxiliary import AuxiliarySolve
from flexqp.qp.termination.status import Evidence
from flexqp.qp.termination.verification import complete_certificate
from flexqp.qp.workspace import Workspace


class RecoveryOptions(NamedTuple):
    """The tolerances do not depend on the user's, because these solves decide the status."""

    violation_tolerance: float = 1e-9
    weight_tolerance: float = 1e-6  # It is then tightened to this fraction of the smallest weight.
    ray_tolerance: float = 1e-12
    objective_tolerance: float = 1e-9
    max_passes: int = 3  # A problem is solved again with the origin at its solution, as iterative refinement.
    min_relative_violation: float = 1e-5  # A smaller violation, relative to x, needs such a pass to be accurate.
    min_pass_gain: float = 10.0  # The next pass is taken only if the last one raised that ratio by this factor.
    max_feasible_error: float = 0.5  # Leaves part of the tolerance to the solve with the objective.
    max_feasible_norm: float = 1e3  # In scaled units. A diverging iterate is a poor start for a ray.
    min_ray_slope: float = 1e-11  # The error of the ray problem's solution can explain a smaller one.
    max_bounded_slope: float = 1e-6  # A steeper descent that is no valid ray leaves boundedness open.
    max_violation_excess: float = 1e-6  # Relative to the least violation.
    initial_blend: float = 1e-12  # The weight of the least-violation point in `_restore_least_violation`,
    blend_growth_factor: float = 2.0  # and its growth.


OPTIONS = RecoveryOptions()
NO_STAGE, VIOLATION_STAGE, RAY_STAGE, RESUME_STAGE, OBJECTIVE_STAGE = range(5)


class Recovery(Record):
    main: Workspace
    main_fallback: FallbackState
    evidence: Evidence
    auxiliary: AuxiliarySolve
    face: Face
    stage: int
    pass_count: int
    required_tolerance: float
    relative_violation: float  # After the previous pass.
    has_tolerated_violation: bool  # Whether a level counted as satisfied by the tolerances.
    requires_exact_feasibility: bool
    x: Vector  # A point of least violation.
    y: Vector
    candidate_x: Vector
    feasibility: int  # Of the face, as in `verification`. `FEASIBLE_POINT_FOUND` refers to x.
    has_no_ray: bool
    is_objective_unresolvable: bool  # It falls until x is so large that rounding hides the conflict.
    can_resume: bool  # Whether the main interior-point run is worth continuing.


@kernel
def has_conflict(recovery: Recovery) -> bool:
    return recovery.evidence.kind == CERTIFICATE


@kernel
def measure_conflict(recovery: Recovery) -> float:
    """Return minus the support value of the certificate on the main problem, or zero if it is not valid."""
    return complete_certificate(recovery.main.problem, recovery.evidence.vector, recovery.x, recovery.evidence.scratch)
