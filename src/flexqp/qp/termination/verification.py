"""The verification of `optimal`, `infeasible` and `unbounded` on the user's data. No other module returns them."""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_signed, unsigned_range
from flexqp._jit.compensated import add_product, round_sum
from flexqp._jit.decorators import entry, formula, kernel
from flexqp.data.csr import compute_row_residual, multiply_transposed_compensated
from flexqp.data.solution_layout import CERTIFICATE, NO_EVIDENCE, RAY, STATUS_NAMES
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import MACHINE_EPSILON, compute_infinity_norm
from flexqp.qp.termination.optimality import OptimalityCheck
from flexqp.qp.termination.status import INACCURATE, Evidence

_OPTIMAL, _INFEASIBLE, _UNBOUNDED = map(STATUS_NAMES.index, ("optimal", "infeasible", "unbounded"))


# What the least-violation problem has shown. With `NO_CONFLICT_FOUND` it converged, but to neither a feasible point nor
# a certificate, which happens if every feasible point is very large.
FEASIBILITY_UNKNOWN, NO_CONFLICT_FOUND, FEASIBLE_POINT_FOUND = range(3)


class VerificationOptions(NamedTuple):
    computation_rounding_factor: float = 128.0  # The error of a computed certificate or ray, in machine epsilons.
    data_rounding_factor: float = 4.0  # The rounding error of the data, in multiples of its machine epsilon.
    slope_margin: float = 1e3  # Multipliers of this size, times the errors of a ray, must not explain its slope.
    saturation_tolerance: float = 1e-5  # How far a violated row's multiplier may be below its priority.
    min_violation_tolerance: float = 1e-7  # Relative, for the total violation.
    activity_tolerance_factor: float = 100.0  # The slack of a row in the certificate, in row tolerances.
    violation_resolution: float = 5e-4  # An x at which rounding hides more of the conflict has no least violation.
    violation_tolerance_factor: float = 3.0  # It collects the errors of the point and of the certificate.


OPTIONS = VerificationOptions()


@formula
def is_optimal(status: int) -> bool:
    return status == _OPTIMAL


@formula
def is_infeasible(status: int) -> bool:
    return status == _INFEASIBLE


@kernel
def get_rounding_tolerance(problem: StandardForm) -> float:
    """Return the fraction of its terms within which a residual of a certificate or a ray counts as zero."""
    return OPTIONS.computation_rounding_factor * MACHINE_EPSILON + OPTIONS.data_rounding_factor * problem.data_epsilon


@kernel
def _is_feasible(check: OptimalityCheck, feasibility: int) -> bool:
    error = check.absolute_primal_error if feasibility == FEASIBILITY_UNKNOWN else check.rounding_primal_error
    return check.primal_error <= 1.0 and (feasibility == FEASIBLE_POINT_FOUND or error <= 1.0)


@kernel
def verify_optimal(check: OptimalityCheck, feasibility: int, has_no_ray: bool) -> int:
    """Return the status of the point in `check`.

    Relative tolerances grow with x, so they could hide a conflict or a ray. A point that needs them counts only with
    separate evidence: what is known of `feasibility`, and a search that found no ray.
    """
    is_feasible = _is_feasible(check, feasibility)
    is_bounded = has_no_ray or check.absolute_dual_error <= 1.0
    return _OPTIMAL if not check.is_elastic and check.error <= 1.0 and is_feasible and is_bounded else INACCURATE


@kernel
def _complete_certificate(problem: StandardForm, y: Vector, x: Vector, scratch: Vector) -> float:
    n, lower, upper, tolerance = problem.q.size, problem.lower, problem.upper, get_rounding_tolerance(problem)
    for i in unsigned_range(n, y.size):
        if y[i] != 0.0 and (problem.penalty[i] < np.inf or not abs(upper[i] if y[i] > 0.0 else lower[i]) < np.inf):
            return 0.0
    terms = scratch[:n]
    multiply_transposed_compensated(problem.C, y[n:], y, terms, scratch[n:])
    support = support_error = data_terms = residual_effect = 0.0
    for j in unsigned_range(0, n):
        if abs(y[j]) <= tolerance * terms[j] and lower[j] != upper[j]:
            residual_effect += abs(y[j] * x[j])
            y[j] = 0.0
        else:
            y[j] = -y[j]
            if not abs(upper[j] if y[j] > 0.0 else lower[j]) < np.inf:
                return 0.0
        data_terms += terms[j] * abs(x[j])
    for i in unsigned_range(0, y.size):
        if y[i] != 0.0:
            bound = upper[i] if y[i] > 0.0 else lower[i]
            support, support_error = add_product(support, support_error, y[i], bound)
            data_terms += abs(y[i] * bound)
    conflict = -round_sum(support, support_error)
    return (
        conflict
        if conflict > OPTIONS.data_rounding_factor * problem.data_epsilon * data_terms + residual_effect
        else 0.0
    )


@entry
def complete_certificate(problem: StandardForm, y: Vector, x: Vector, scratch: Vector) -> float:
    """Write the multipliers of the bounds to `y[:n]`. Return minus the support value, or zero if y is no certificate.

    C'y must vanish in each column to the rounding error of that column's terms, and the support value must be negative
    by more than the rounding error of the rows near `x`. `scratch` has at least 2n entries.
    """
    return _complete_certificate(problem, y, x, scratch)


@kernel
def is_conflict_above_rounding(problem: StandardForm, x: Vector, certificate: Vector, conflict: float) -> bool:
    """Return True if the rows of `certificate` can be evaluated at x with rounding errors well below `conflict`."""
    C, n, total = problem.C, problem.q.size, 0.0
    for i in unsigned_range(0, C.rows):
        if certificate[n + i] != 0.0:
            for k in unsigned_range(C.start[i], C.start[i + 1]):
                total += abs(certificate[n + i] * C.value[k] * x[C.column[k]])
    return MACHINE_EPSILON * total <= OPTIONS.violation_resolution * conflict


@kernel
def violates_top_level(problem: StandardForm, check: OptimalityCheck) -> bool:
    """Return True if the point in `check` violates a hard row of infinite priority, and other hard rows rank lower."""
    w, is_violated, has_lower_level = check.point.w, False, False
    for i in unsigned_range(problem.q.size, w.size):
        if problem.penalty[i] == np.inf:
            violation = max(problem.lower[i] - w[i], w[i] - problem.upper[i])
            is_violated |= problem.priority[i] == np.inf and violation > check.row_tolerance[i]
            has_lower_level |= problem.priority[i] < np.inf
    return is_violated and has_lower_level


@kernel
def has_least_violation(
    problem: StandardForm, check: OptimalityCheck, certificate: Vector, conflict: float, is_top_level: bool
) -> bool:
    """Return True if `certificate` proves by duality that the point in `check` has the least weighted violation.

    The weights are `check.elastic_penalty`. With `is_top_level`, only the rows of infinite priority count. `conflict`
    is from `complete_certificate`.
    """
    w, weight, n = check.point.w, check.elastic_penalty, problem.q.size
    max_ratio, min_violated_ratio, total_violation, resolution = 0.0, np.inf, 0.0, np.inf
    for i in unsigned_range(n, w.size):
        if is_top_level and problem.priority[i] < np.inf:
            max_ratio = np.inf if certificate[i] != 0.0 else max_ratio
            continue
        if problem.penalty[i] == np.inf and weight[i] < np.inf:
            max_ratio = max(max_ratio, abs(certificate[i]) / weight[i])
            violation = max(problem.lower[i] - w[i], w[i] - problem.upper[i], 0.0)
            total_violation += weight[i] * violation
            resolution = min(resolution, weight[i] * check.row_tolerance[i])
            if violation > check.row_tolerance[i]:
                signed_multiplier = certificate[i] if w[i] > problem.upper[i] else -certificate[i]
                min_violated_ratio = min(min_violated_ratio, signed_multiplier / weight[i])
    for i in unsigned_range(0, w.size):  # The total hardly shows a row of small weight, so test each row's share.
        slack = problem.upper[i] - w[i] if certificate[i] > 0.0 else w[i] - problem.lower[i]
        is_inactive = certificate[i] != 0.0 and slack > OPTIONS.activity_tolerance_factor * check.row_tolerance[i]
        if is_inactive and not abs(certificate[i]) * slack <= max_ratio * resolution:
            return False
    if not is_conflict_above_rounding(problem, w, certificate, conflict):
        return False
    tolerance = OPTIONS.violation_tolerance_factor * max(check.eps_abs, check.eps_rel, OPTIONS.min_violation_tolerance)
    is_complementary = (1.0 - OPTIONS.saturation_tolerance) * max_ratio <= min_violated_ratio < np.inf
    return is_complementary and 0.0 < total_violation * max_ratio <= (1.0 + tolerance) * conflict


@kernel
def verify_infeasible(evidence: Evidence, conflict: float, is_best_x: bool) -> int:
    """Normalise the certificate in `evidence`, whose `complete_certificate` gave `conflict`, and return the status.

    `is_best_x` says whether the solution was verified to have the least violation, and then the least objective.
    """
    is_valid = conflict > 0.0
    evidence.kind = CERTIFICATE if is_valid else NO_EVIDENCE
    normalize_vector(evidence.vector)
    return _INFEASIBLE if is_valid and is_best_x else INACCURATE


@kernel
def normalize_vector(vector: Vector) -> None:
    norm = compute_infinity_norm(vector)
    for i in unsigned_range(0, vector.size):
        vector[i] = vector[i] / norm if abs(vector[i]) < norm else np.sign(vector[i])


@entry
def is_unbounded_ray(problem: StandardForm, ray: Vector) -> bool:
    """Return True if `ray` has no curvature, keeps the hard rows, and reduces the objective beyond rounding error."""
    n, tolerance, zero = problem.q.size, get_rounding_tolerance(problem), np.float64(0.0)
    slope = slope_terms = 0.0
    is_valid = True
    for i in range(problem.lower.size):
        change, terms = (ray[i], abs(ray[i])) if i < n else compute_row_residual(problem.C, i - n, ray, zero)
        if abs(change) > tolerance * terms and abs(problem.upper[i] if change > 0.0 else problem.lower[i]) < np.inf:
            slope, slope_terms = slope + problem.penalty[i] * abs(change), slope_terms + problem.penalty[i] * terms
    for j in range(n):
        change, terms = compute_row_residual(problem.P, to_signed(j), ray, zero)
        is_valid &= abs(change) <= tolerance * terms
        slope, slope_terms = slope + problem.q[j] * ray[j], slope_terms + abs(problem.q[j] * ray[j])
    margin = OPTIONS.slope_margin * OPTIONS.computation_rounding_factor * MACHINE_EPSILON + tolerance
    return is_valid and -slope > margin * slope_terms


@kernel
def verify_unbounded(problem: StandardForm, check: OptimalityCheck, evidence: Evidence, feasibility: int) -> int:
    """Check and normalise the ray in `evidence`, and return the status. `check` holds the point where it starts."""
    ray = evidence.vector[: problem.q.size]
    is_feasible = _is_feasible(check, feasibility)
    is_valid = is_feasible and is_unbounded_ray(problem, ray)
    evidence.kind = RAY if is_valid else NO_EVIDENCE
    normalize_vector(ray)
    return _UNBOUNDED if is_valid else INACCURATE
