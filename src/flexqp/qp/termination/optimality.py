"""The residuals of the optimality conditions on the user's data, each relative to its tolerance.

An absolute tolerance is multiplied by the unit of its row or column where that is below one, so that neither a tiny
row nor a tiny objective hides an error. Without a scaling the units are zero, which makes the test purely relative.
"""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_signed, to_unsigned, unsigned_range
from flexqp._jit.decorators import builder, entry, formula, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import Record
from flexqp.data.csr import Matrix, compute_row_residual
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import MACHINE_EPSILON, create_filled
from flexqp.qp.preprocessing.scaled_problem import PrimalDualPoint, create_point, evaluate_point


class OptimalityOptions(NamedTuple):
    rounding_error: float = 1e-14  # No residual has to be below this fraction of its terms,
    max_rounding_error: float = 1e-6  # unless the terms cancel so far that this fraction of the sum is smaller.
    unit_rounding_weight: float = 0.1  # The rounding error of terms that are all zero, in units.
    accuracy_factor: float = 100.0  # The tolerance on the forward error of x, in multiples of the tolerances.
    min_solution_scale: float = 1e-4  # Row tolerances shrink with the scaled magnitude of x, down to this factor.
    max_unbalanced_cost: float = 1e-2  # Without curvature, a residual of this fraction of its terms is never accepted.
    bound_snap_factor: float = 1e-3  # A bound within this times eps_rel times the residual absorbs the residual.
    max_penalty_leak: float = 0.3  # The penalty cost of satisfied rows, in tolerances of the total penalty cost.
    absolute_tolerance_factor: float = 10.0  # How far relative tolerances may extend the absolute ones unchecked.
    data_rounding_factor: float = 4.0  # The rounding error of the data, in multiples of its machine epsilon.


OPTIONS = OptimalityOptions()


class OptimalityCheck(Record):
    """A candidate point in the user's units, the tolerances, and the results of `check_optimality`."""

    point: PrimalDualPoint
    eps_abs: float
    eps_rel: float
    is_elastic: bool  # Whether `elastic_penalty` replaces the penalties of the problem.
    elastic_penalty: Vector
    data_rounding_error: float  # An additional relative row tolerance, for a conflict that is only rounding.
    uses_full_row_tolerance: bool  # Whether a tiny x leaves the row tolerances as they are, to judge a conflict.

    # Properties of the problem, which the workspace sets.
    row_unit: Vector
    column_unit: Vector
    cost_unit: float
    hessian_diagonal: Vector
    max_constraint_entry: float
    is_strictly_convex: bool

    row_tolerance: Vector  # Each of these three first holds the magnitudes of the terms.
    column_tolerance: Vector
    curvature_terms: Vector

    # Each error is the largest ratio of a residual to its tolerance, so at most one passes.
    error: float  # Feasibility, stationarity and the duality gap.
    primal_error: float  # Feasibility alone.
    forward_error: float  # Accuracy of x, which small residuals do not imply under large multipliers.
    absolute_primal_error: float  # Feasibility, by a tolerance that does not grow with x and so hides no conflict.
    rounding_primal_error: float  # The same tolerance, plus the rounding error of each row.
    absolute_dual_error: float  # Stationarity, by such a tolerance, which hides no unbounded ray.
    objective: float
    gap: float


@builder
def create_optimality_check(n: int, row_count: int) -> OptimalityCheck:
    check, zero = OptimalityCheck(), np.float64(0.0)
    check.point = create_point(n, row_count)
    check.row_unit, check.column_unit = create_filled(row_count, zero), create_filled(n, zero)
    check.hessian_diagonal = create_filled(n, zero)
    check.elastic_penalty, check.row_tolerance = np.empty(row_count), np.empty(row_count)
    check.column_tolerance, check.curvature_terms = np.empty(n), np.empty(n)
    return check


@formula
def _estimate_rounding_error(terms: float, remainder: float, unit: float) -> float:
    """Return the rounding error of a sum with magnitudes `terms`, of which `remainder` does not cancel."""
    return min(
        OPTIONS.rounding_error * (terms + OPTIONS.unit_rounding_weight * unit),
        OPTIONS.max_rounding_error * (remainder + min(unit, 1.0)),
    )


@formula
def _compute_error_ratio(residual: float, tolerance: float) -> float:
    return 0.0 if residual <= 0.0 else residual / tolerance


@kernel
def _add_row_magnitudes(M: Matrix, row: int, x: Vector, weight: float, column_terms: Vector) -> float:
    """Return (|M| |x|)[row], and add `weight` times |M[row]| to `column_terms`."""
    column, value, terms = M.column, M.value, 0.0
    first, run_end = to_unsigned(M.start[row]), to_unsigned(M.run_end[row])
    if run_end > first:
        shift = to_unsigned(column[first]) - first
        for k in unsigned_range(first, run_end):
            terms += abs(value[k] * x[k + shift])
            column_terms[k + shift] += abs(value[k]) * weight
    for k in unsigned_range(run_end, M.start[row + 1]):
        terms += abs(value[k] * x[column[k]])
        column_terms[column[k]] += abs(value[k]) * weight
    return terms


@kernel
def _compute_terms(problem: StandardForm, check: OptimalityCheck, is_exact: bool) -> None:
    """Store the magnitudes of the terms of each row and column, or their lower bounds from the sums."""
    w, y, Px, n = check.point.w, check.point.y, check.point.Px, problem.q.size
    row_terms, column_terms, curvature_terms = check.row_tolerance, check.column_tolerance, check.curvature_terms
    for i in unsigned_range(0, w.size):
        row_terms[i] = abs(w[i])
    for j in unsigned_range(0, n):
        column_terms[j], curvature_terms[j] = abs(y[j]), abs(Px[j])
    if is_exact:
        for j in range(n):
            curvature_terms[j] = _add_row_magnitudes(problem.P, j, w, np.float64(0.0), column_terms)
        for i in range(n, w.size):
            if y[i] != 0.0 or not problem.lower[i] <= w[i] <= problem.upper[i]:
                row_terms[i] = _add_row_magnitudes(problem.C, i - n, w, abs(y[i]), column_terms)


@kernel
def _check_columns(problem: StandardForm, check: OptimalityCheck) -> None:
    """Test stationarity. Replaces the terms in `column_tolerance` by the residual that is too small to change x."""
    Px, residual, q, diagonal = check.point.Px, check.point.residual, problem.q, check.hessian_diagonal
    tolerance, curvature_terms = check.column_tolerance, check.curvature_terms
    eps_abs, eps_rel, start = check.eps_abs, check.eps_rel, problem.P.start
    x, gradient_norm, objective = check.point.w, 0.0, 0.0
    error = forward_error = absolute_error = 0.0
    has_descent_direction = False
    for j in unsigned_range(0, q.size):
        gradient_norm = max(gradient_norm, max(abs(Px[j]), abs(q[j])))
        objective += x[j] * (0.5 * Px[j] + q[j])
    check.objective = objective
    for j in unsigned_range(0, q.size):
        terms, unit, magnitude = tolerance[j] + curvature_terms[j] + abs(q[j]), check.column_unit[j], abs(residual[j])
        # A residual may also be large if its effect on the objective, over the magnitude of its variable, is small.
        objective_slope = abs(objective) / max(abs(x[j]), check.row_unit[j]) if unit > 0.0 else 0.0
        rounding_error = _estimate_rounding_error(terms, max(gradient_norm, objective_slope), unit)
        allowed = eps_abs * min(1.0, unit) + eps_rel * min(terms, gradient_norm)
        forward_allowed = np.inf
        if diagonal[j] > 0.0:  # The residual divided by the curvature is an error in x.
            forward_allowed = eps_abs * diagonal[j] * min(1.0, check.row_unit[j]) + eps_rel * curvature_terms[j]
            forward_error = max(forward_error, magnitude / (OPTIONS.accuracy_factor * forward_allowed + rounding_error))
        elif q[j] != 0.0:
            allowed = min(allowed, OPTIONS.max_unbalanced_cost * terms)
        error = max(error, _compute_error_ratio(magnitude, allowed + rounding_error))
        tolerance[j] = min(allowed, forward_allowed) + rounding_error
        # A ray has no curvature, and moves no variable towards a finite bound.
        if not (check.is_strictly_convex or diagonal[j] > 0.0 and start[j + to_unsigned(1)] - start[j] == 1):
            can_increase, can_decrease = problem.upper[j] == np.inf, problem.lower[j] == -np.inf
            has_descent_direction |= can_increase if q[j] < 0.0 else can_decrease and q[j] > 0.0
            if can_increase if residual[j] < 0.0 else can_decrease:
                absolute_allowed = _compute_absolute_tolerance(eps_abs, unit, terms) + eps_rel * abs(q[j])
                absolute_error = max(absolute_error, _compute_error_ratio(magnitude, absolute_allowed))
    check.error, check.forward_error = error, forward_error
    check.absolute_dual_error = absolute_error if has_descent_direction else 0.0


@formula
def _compute_absolute_tolerance(eps_abs: float, unit: float, terms: float) -> float:
    """Return a tolerance that is bounded however large `terms` is."""
    return OPTIONS.absolute_tolerance_factor * eps_abs * min(1.0, max(unit, OPTIONS.min_solution_scale * terms))


@kernel
def _compute_multiplier_sensitivity(problem: StandardForm, check: OptimalityCheck, row: int) -> float:
    """Return the largest change of a dual residual, in tolerances, per unit of the multiplier of `row`."""
    n, C = problem.q.size, problem.C
    if row < n:
        return 1.0 / check.column_tolerance[row]
    sensitivity = 0.0
    for k in unsigned_range(C.start[row - n], C.start[row - n + 1]):
        sensitivity = max(sensitivity, _compute_error_ratio(abs(C.value[k]), check.column_tolerance[C.column[k]]))
    return sensitivity


@kernel
def _check_rows(problem: StandardForm, check: OptimalityCheck) -> None:
    """Test feasibility, complementarity and the gap. Replaces the terms in `row_tolerance` by the tolerances."""
    w, y, q, lower, upper, n = check.point.w, check.point.y, problem.q, problem.lower, problem.upper, problem.q.size
    penalty = check.elastic_penalty if check.is_elastic else problem.penalty
    tolerance, row_unit, eps_abs, eps_rel = check.row_tolerance, check.row_unit, check.eps_abs, check.eps_rel
    objective = check.objective
    gap = gap_terms = absolute_gap = solution_scale = constraint_norm = 0.0
    soft_penalty_cost = penalty_cost = leaked_penalty_cost = primal_error = absolute_error = rounding_error = 0.0
    for j in unsigned_range(0, n):
        gap += w[j] * check.point.residual[j]
        gap_terms += abs(w[j]) * (check.curvature_terms[j] + abs(q[j]))
        if abs(w[j]) > solution_scale * row_unit[j]:
            solution_scale = abs(w[j]) / row_unit[j]
    objective_terms, forward_error = gap_terms, check.forward_error
    min_scale = 1.0 if check.uses_full_row_tolerance else OPTIONS.min_solution_scale
    solution_scale = clip(solution_scale, min_scale, 1.0)  # The units only estimate the size of x.
    for i in unsigned_range(n, w.size):
        if abs(lower[i]) < np.inf or abs(upper[i]) < np.inf:
            constraint_norm = max(constraint_norm, abs(w[i]))
    bound_rounding_error = OPTIONS.data_rounding_factor * MACHINE_EPSILON + check.data_rounding_error
    for i in unsigned_range(0, w.size):
        terms, unit = tolerance[i], row_unit[i]
        relative_scale = terms if i < n else min(terms, constraint_norm)
        allowed = eps_abs * min(solution_scale * unit, 1.0) + eps_rel * relative_scale
        allowed += _estimate_rounding_error(terms, relative_scale, unit) + check.data_rounding_error * terms
        tolerance[i] = allowed
        violation = max(lower[i] - w[i], w[i] - upper[i])
        if y[i] == 0.0 and violation <= 0.0:
            continue
        slack = upper[i] - w[i] if y[i] > 0.0 else w[i] - lower[i] if y[i] < 0.0 else 0.0
        complementarity, multiplier_error, distance = abs(y[i]) * slack, abs(y[i]), slack
        if penalty[i] == np.inf:
            if violation > 0.0:
                primal_error = max(primal_error, violation / allowed)
                absolute_allowed = _compute_absolute_tolerance(eps_abs, unit, terms)
                absolute_allowed += bound_rounding_error * abs(upper[i] if w[i] > upper[i] else lower[i])
                absolute_error = max(absolute_error, violation / absolute_allowed)
                rounding_error = max(rounding_error, violation / (absolute_allowed + OPTIONS.rounding_error * terms))
        elif violation > allowed:
            cost = penalty[i] * violation
            complementarity, penalty_cost = complementarity + cost, penalty_cost + cost
            soft_penalty_cost += cost if problem.penalty[i] < np.inf else 0.0
            multiplier_error, distance = penalty[i] - (y[i] if w[i] > upper[i] else -y[i]), violation
        elif violation > OPTIONS.rounding_error * terms:
            leaked_penalty_cost += penalty[i] * violation
        gap, absolute_gap = gap + complementarity, absolute_gap + abs(complementarity)
        gap_terms += abs(y[i]) * terms
        if distance > OPTIONS.accuracy_factor * allowed and multiplier_error > 0.0:
            # Away from its bound, the error of a row's multiplier must be too small to affect any column.
            dual_effect = multiplier_error * _compute_multiplier_sensitivity(problem, check, to_signed(i))
            forward_error = max(forward_error, min(distance / allowed, dual_effect) / OPTIONS.accuracy_factor)
    allowed = eps_abs * min(1.0, check.cost_unit)
    allowed += _estimate_rounding_error(gap_terms, objective_terms + penalty_cost, check.cost_unit)
    allowed += check.data_rounding_error * gap_terms
    if problem.offset != 0.0:  # An offset that cancels the other terms leaves less room for error.
        offset_allowed = allowed + eps_rel * abs(objective + soft_penalty_cost + problem.offset)
        forward_error = max(forward_error, _compute_error_ratio(abs(gap), offset_allowed))
    if check.is_elastic and penalty_cost > 0.0:
        leak_allowed = OPTIONS.max_penalty_leak * max(eps_abs, eps_rel) * penalty_cost
        forward_error = max(forward_error, leaked_penalty_cost / leak_allowed)
    allowed += eps_rel * abs(objective + soft_penalty_cost)
    check.gap = gap
    check.primal_error, check.absolute_primal_error, check.rounding_primal_error = (
        primal_error,
        absolute_error,
        rounding_error,
    )
    check.error = max(check.error, primal_error, _compute_error_ratio(abs(gap), allowed))
    check.forward_error = max(forward_error, _compute_error_ratio(absolute_gap, OPTIONS.accuracy_factor * allowed))
    if not np.isfinite(gap + gap_terms):
        check.error = check.primal_error = check.absolute_primal_error = np.inf


@kernel
def _recompute_cancelling_rows(problem: StandardForm, check: OptimalityCheck) -> None:
    """Recompute Cx in compensated arithmetic if x is so large that rounding could hide a violation."""
    w, n, x_norm = check.point.w, problem.q.size, 0.0
    for j in unsigned_range(0, n):
        x_norm += abs(w[j])
    if MACHINE_EPSILON * check.max_constraint_entry * x_norm > check.eps_abs:
        for i in range(problem.C.rows):
            w[n + i] = compute_row_residual(problem.C, i, w, np.float64(0.0))[0]


@kernel
def get_worst_error(check: OptimalityCheck) -> float:
    """Return the largest of the error ratios. At most one means that no further iteration or test is needed."""
    return max(check.error, check.forward_error, check.absolute_primal_error, check.absolute_dual_error)


@kernel
def _check_optimality(problem: StandardForm, check: OptimalityCheck) -> None:
    point, lower, upper, n = check.point, problem.lower, problem.upper, problem.q.size
    w, y, residual = point.w, point.y, point.residual
    penalty = check.elastic_penalty if check.is_elastic else problem.penalty
    for j in unsigned_range(0, n):
        w[j] = clip(w[j], lower[j], upper[j])
    for i in unsigned_range(0, y.size):
        y[i] = clip(y[i], -penalty[i] if lower[i] > -np.inf else 0.0, penalty[i] if upper[i] < np.inf else 0.0)
    evaluate_point(problem.P, problem.C, problem.q, np.float64(1.0), point)
    _recompute_cancelling_rows(problem, check)
    for j in unsigned_range(0, n):  # At a bound, the multiplier of the bound can absorb the whole residual.
        multiplier = y[j] - residual[j]
        slack = upper[j] - w[j] if multiplier > 0.0 else w[j] - lower[j]
        max_slack = OPTIONS.bound_snap_factor * check.eps_rel * check.row_unit[j]
        if slack <= 0.0 or slack * check.column_unit[j] < max_slack * abs(multiplier):
            y[j], residual[j] = multiplier, 0.0
    for is_exact in (False, True):  # The lower bounds on the terms often suffice, and cost no matrix product.
        _compute_terms(problem, check, is_exact)
        _check_columns(problem, check)
        _check_rows(problem, check)
        if get_worst_error(check) <= 1.0:
            break


@entry
def check_optimality(problem: StandardForm, check: OptimalityCheck) -> None:
    """Project the x and y in `check.point` onto their bounds, and compute the errors of that point."""
    _check_optimality(problem, check)
