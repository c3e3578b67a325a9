"""The points of least violation, found by linear programs and described as narrower bounds on the rows.

By complementary slackness with an optimal dual solution, a point has the least violation exactly if each row with a
nonzero multiplier is at its bound, or beyond it where the multiplier equals the row's weight. Those conditions define
a face, on which the next priority level, and finally the objective, is minimised.
"""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp.data.csr import compute_row_residual, create_empty_matrix
from flexqp.data.standard_form import StandardForm, copy_standard_form
from flexqp.data.vectors import compute_infinity_norm, copy_vector, create_filled
from flexqp.qp.termination.optimality import OptimalityCheck


class LeastViolationOptions(NamedTuple):
    """Weights and slacks are relative to the largest of their kind."""

    max_weight_range: float = 1e3  # A wider range makes a hard linear program, so large weights are capped first.
    cap_margin: float = 30.0  # The cap, in multiples of the weight that is known to be needed.
    resolution: float = 1e-7  # A smaller fraction of a violated row's weight is lost in the rounding error.
    saturation_tolerance: float = 1e-7
    min_violation: float = 1e-12
    min_multiplier: float = 1e-10  # A smaller one is within the error of the linear program's solution.
    multiplier_error_factor: float = 100.0  # The error of a multiplier, in tolerances of that solution.
    max_complementarity: float = 1e-8  # More leaves it open whether a row is active.


OPTIONS = LeastViolationOptions()
INACTIVE, ACTIVE, VIOLATED, DEFERRED = range(4)


class Face(Record):
    """All vectors have an entry for each row."""

    lower: Vector  # In the user's units.
    upper: Vector
    weight: Vector  # Per scaled unit. Positive for the rows of the present level, and otherwise zero.
    is_settled: Vector  # One for the variable bounds and for the rows of the finished levels.
    weight_cap: float
    weight_floor: float  # Rows with a smaller weight are left out of the linear program, and form the next level.
    row_state: Vector  # In the last solution.
    direction: Vector  # A certificate-like combination of the levels' multipliers, with their signs.


@builder
def create_face(problem: StandardForm) -> Face:
    face, row_count, zero = Face(), problem.lower.size, np.float64(0.0)
    face.lower, face.upper, face.row_state = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    face.weight, face.is_settled = create_filled(row_count, zero), create_filled(row_count, zero)
    face.direction = create_filled(row_count, zero)
    copy_vector(problem.lower, face.lower)
    copy_vector(problem.upper, face.upper)
    for j in unsigned_range(0, problem.q.size):
        face.is_settled[j] = 1.0
    return face


@kernel
def select_next_level(problem: StandardForm, face: Face, unit: Vector) -> bool:
    """Set the weights of the unsettled hard rows of infinite priority, or else of the others. Return False if none."""
    for selects_infinite in (True, False):
        min_weight, max_weight = np.inf, 0.0
        for i in unsigned_range(0, face.weight.size):
            is_bounded = problem.lower[i] > -np.inf or problem.upper[i] < np.inf
            is_pending = is_bounded and problem.penalty[i] == np.inf and not face.is_settled[i]
            face.weight[i] = 0.0
            if is_pending and (problem.priority[i] == np.inf) == selects_infinite:
                face.weight[i] = unit[i] * (1.0 if selects_infinite else problem.priority[i])
                min_weight, max_weight = min(min_weight, face.weight[i]), max(max_weight, face.weight[i])
        if max_weight > 0.0:
            face.weight_cap = max_weight if max_weight <= OPTIONS.max_weight_range * min_weight else min_weight
            face.weight_floor = 0.0
            return True
    return False


@kernel
def settle_level(face: Face) -> None:
    """Make the rows of the present level hard, because they can all be satisfied."""
    for i in unsigned_range(0, face.weight.size):
        face.is_settled[i] = face.is_settled[i] or face.weight[i] > 0.0


@builder
def restrict_to_face(problem: StandardForm, face: Face) -> StandardForm:
    restricted = copy_standard_form(problem)
    restricted.lower, restricted.upper = face.lower, face.upper
    return restricted


@kernel
def widen_settled_bounds(problem: StandardForm, face: Face, x: Vector) -> None:
    """Move the bounds of the settled rows just far enough to make x feasible. Equalities stay equalities."""
    n = x.size
    for i in range(n, problem.lower.size):
        if face.is_settled[i]:
            value = compute_row_residual(problem.C, i - n, x, np.float64(0.0))[0]
            is_equality = problem.lower[i] == problem.upper[i]
            problem.lower[i] = value if is_equality else min(problem.lower[i], value)
            problem.upper[i] = value if is_equality else max(problem.upper[i], value)


@entry
def create_level_problem(problem: StandardForm, face: Face, min_weight: float) -> StandardForm:
    """Return the feasibility problem of the settled rows and of the level's rows with at least `min_weight`."""
    level_problem, n, row_count = copy_standard_form(problem), problem.q.size, problem.lower.size
    level_problem.P, level_problem.q = create_empty_matrix(to_signed(n)), create_filled(n, np.float64(0.0))
    level_problem.lower, level_problem.upper = create_filled(row_count, -np.inf), create_filled(row_count, np.inf)
    level_problem.penalty, level_problem.offset = create_filled(row_count, np.inf), 0.0
    for i in unsigned_range(0, row_count):
        if face.is_settled[i] or face.weight[i] > min_weight:
            level_problem.lower[i], level_problem.upper[i] = face.lower[i], face.upper[i]
    return level_problem


@kernel
def set_violation_weights(face: Face, scaled_level_problem: StandardForm) -> float:
    """Turn the feasibility problem into the least-violation problem. Return the smallest weight; the largest is one."""
    min_weight = 1.0
    for i in unsigned_range(0, face.weight.size):
        if face.weight[i] > face.weight_floor:
            scaled_level_problem.penalty[i] = min(face.weight[i] / face.weight_cap, 1.0)
            min_weight = min(min_weight, scaled_level_problem.penalty[i])
    return min_weight


@kernel
def _get_slack(problem: StandardForm, check: OptimalityCheck, row: int) -> float:
    """Return the signed distance of `row` from the bound that its multiplier belongs to."""
    w, y = check.point.w[row], check.point.y[row]
    return problem.upper[row] - w if y > 0.0 else w - problem.lower[row] if y < 0.0 else np.inf


@kernel
def classify_rows(face: Face, problem: StandardForm, check: OptimalityCheck) -> tuple[float, bool]:
    """Write `row_state` for the solution in `check` of the least-violation `problem`.

    Returns the largest violation relative to the norm of x, and whether the state of some row is ambiguous.
    """
    y, penalty, state = check.point.y, problem.penalty, face.row_state
    x_norm, max_violation, max_violated_weight = compute_infinity_norm(check.point.w[: problem.q.size]), 0.0, 0.0
    for i in range(y.size):
        max_violation = max(max_violation, -_get_slack(problem, check, i))
    slack_scale = max(min(1.0, max(x_norm, max_violation)), np.finfo(np.float64).tiny)
    for i in range(y.size):
        slack = _get_slack(problem, check, i) / slack_scale
        is_saturated = penalty[i] < np.inf and 1.0 - abs(y[i]) / penalty[i] < max(-slack, OPTIONS.saturation_tolerance)
        state[i] = VIOLATED if is_saturated else INACTIVE
        if is_saturated and slack < -OPTIONS.min_violation:
            max_violated_weight = max(max_violated_weight, penalty[i])
    multiplier_scale = max_violated_weight if max_violated_weight > 0.0 else max(compute_infinity_norm(y), 1e-300)
    is_ambiguous = max_violated_weight == 0.0
    for i in range(y.size):
        slack, multiplier = _get_slack(problem, check, i) / slack_scale, abs(y[i]) / min(penalty[i], multiplier_scale)
        if 0.0 < face.weight[i] <= face.weight_floor:
            state[i] = DEFERRED
        else:
            is_ambiguous |= min(multiplier, slack) > OPTIONS.max_complementarity
            is_nonzero = abs(y[i]) > OPTIONS.min_multiplier * multiplier_scale
            if state[i] == INACTIVE and is_nonzero and multiplier > slack:
                state[i] = ACTIVE
                # At a vertex the slack is zero, so it cannot expose a multiplier that is only the solution's error.
                is_ambiguous |= abs(y[i]) < OPTIONS.multiplier_error_factor * check.eps_abs
    return max_violation / max(x_norm, np.finfo(np.float64).tiny), is_ambiguous


@kernel
def update_weight_window(face: Face, y: Vector) -> bool:
    """Move the cap and the floor to the weights that the multipliers `y` make relevant. Return True on a change."""
    is_cap_binding, needed_weight, max_violated_weight = False, np.inf, 0.0
    for i in unsigned_range(0, y.size):
        if face.weight[i] > 0.0 and (face.row_state[i] == ACTIVE or face.row_state[i] == VIOLATED):
            needed_weight = min(needed_weight, face.weight[i] / abs(y[i]))
            if face.row_state[i] == VIOLATED:
                is_cap_binding |= face.weight[i] > face.weight_cap
                max_violated_weight = max(max_violated_weight, face.weight[i])
    if is_cap_binding:
        needed_weight = max(needed_weight, face.weight_cap)
        face.weight_cap, face.weight_floor = OPTIONS.cap_margin * needed_weight, OPTIONS.resolution * needed_weight
        return True
    floor, is_floor_binding = OPTIONS.resolution * max_violated_weight, False
    for i in unsigned_range(0, y.size):
        is_floor_binding |= floor < face.weight[i] <= face.weight_floor
    if is_floor_binding:
        face.weight_floor = floor
    return is_floor_binding


@kernel
def remove_unresolvable_bounds(scaled_problem: StandardForm, max_magnitude: float) -> None:
    """Make the inequality bounds beyond `max_magnitude` infinite."""
    lower, upper = scaled_problem.lower, scaled_problem.upper
    for i in unsigned_range(0, lower.size):
        if lower[i] < upper[i]:
            lower[i] = -np.inf if lower[i] < -max_magnitude else lower[i]
            upper[i] = np.inf if upper[i] > max_magnitude else upper[i]


@kernel
def add_sign_correction(y: Vector, direction: Vector, margin: float) -> None:
    """Add `margin` times the smallest multiple of `direction` that gives y its signs where it is nonzero."""
    step = 0.0
    for i in unsigned_range(0, y.size):
        if direction[i] != 0.0:
            step = max(step, -y[i] / direction[i])
    for i in unsigned_range(0, y.size):
        y[i] += margin * step * direction[i]


@kernel
def narrow_face(face: Face, y: Vector) -> None:
    """Finish the level, given its multipliers `y` in the user's units, which are overwritten."""
    for i in unsigned_range(0, y.size):
        state = face.row_state[i]
        if state == ACTIVE or state == VIOLATED:
            bound = face.upper[i] if y[i] > 0.0 else face.lower[i]
            face.lower[i] = -np.inf if state == VIOLATED and y[i] < 0.0 else bound
            face.upper[i] = np.inf if state == VIOLATED and y[i] > 0.0 else bound
        else:
            y[i] = 0.0
        face.is_settled[i] = face.is_settled[i] or face.weight[i] > 0.0 and state != DEFERRED
    add_sign_correction(y, face.direction, np.float64(2.0))
    for i in unsigned_range(0, y.size):
        face.direction[i] = y[i] if y[i] != 0.0 else face.direction[i]
