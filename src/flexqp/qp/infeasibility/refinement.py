"""Refinement of an approximate certificate or ray until its residuals are rounding errors.

Each step is a weighted projection. A residual is measured relative to its own terms, and a change relative to the
entry that it changes, so the result does not depend on units, and zeros and signs are preserved.
"""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import entry, formula, kernel
from flexqp.data.csr import compute_row_residual, multiply_transposed_compensated
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import compute_infinity_norm, copy_vector
from flexqp.qp import kkt_system
from flexqp.qp.termination.status import Evidence
from flexqp.qp.termination.verification import complete_certificate, get_rounding_tolerance, is_unbounded_ray
from flexqp.qp.workspace import Workspace, update_scaling


class RefinementOptions(NamedTuple):
    drop_tolerances: tuple[float, ...] = (
        1e-7,
        1e-10,
        1e-13,
        0.0,
    )  # The support should be small, so drop all that can go.
    max_factorizations: int = 4  # For each drop tolerance,
    max_support_reductions: int = 20  # and in addition for those that follow a step which removed entries.
    max_steps: int = 6  # For each factorisation.
    regularization: float = 1e-13  # The weight of the change, relative to that of the residual.
    extended_regularization: float = 1e-22  # The same in extended precision, which is tried last.
    min_step_reduction: float = 0.5
    cancellation_ratio: float = 1e-4  # An entry that a projection shrinks by this factor is zero.
    fixed_row_weight: float = 1e-8  # For the multiplier of a violated row, which its priority determines.
    weight_scale: float = 1e60  # Makes the P in the KKT matrix negligible.
    rigid_weight: float = 1e30  # Relative to `weight_scale`, for an entry that must not change.
    ray_activity_tolerance: float = 1e-6  # A row whose relative change along a ray is smaller keeps its value.


OPTIONS = RefinementOptions()


@formula
def _get_regularization(is_extended: bool) -> float:
    return OPTIONS.extended_regularization if is_extended else OPTIONS.regularization


@kernel
def _factorize(workspace: Workspace, rho: Vector, is_extended: bool) -> None:
    kkt_system.set_regularization(workspace.kkt, np.float64(0.0), np.float64(0.0))
    if is_extended:
        kkt_system.try_factorize_extended(workspace.kkt, rho)
    else:
        kkt_system.try_factorize(workspace.kkt, rho)


@kernel
def _is_available(workspace: Workspace, is_extended: bool) -> bool:
    max_entries = workspace.options.max_factor_entries
    return not is_extended or kkt_system.enable_extended_precision(workspace.kkt, workspace.scaled, max_entries)


@kernel
def _factorize_for_certificate(
    workspace: Workspace, y: Vector, terms: Vector, is_fixed: Vector, is_extended: bool, rho: Vector
) -> None:
    """Columns with a nonzero entry in `y[:n]` have a bound that absorbs their residual."""
    row_scale, n = workspace.scaled.row_scale, workspace.scaled.n
    for j in unsigned_range(0, n):
        is_free = y[j] == 0.0 and terms[j] > 0.0
        rho[j] = _get_regularization(is_extended) * (terms[j] / row_scale[j]) ** 2 if is_free else OPTIONS.rigid_weight
    for i in unsigned_range(n, y.size):
        weight = (y[i] / row_scale[i]) ** 2 * (OPTIONS.fixed_row_weight if is_fixed[i] else 1.0)
        rho[i] = max(weight, 1.0 / (OPTIONS.weight_scale * OPTIONS.rigid_weight))
    for i in unsigned_range(0, y.size):
        rho[i] *= OPTIONS.weight_scale
    _factorize(workspace, rho, is_extended)


@kernel
def _project_certificate(workspace: Workspace, y: Vector, is_fixed: Vector, is_extended: bool, scratch: Vector) -> None:
    """Change the nonzero entries of `y[n:]` so that C'y vanishes on the columns where `y[:n]` is zero."""
    problem, solver, row_scale, n = workspace.problem, workspace.kkt, workspace.scaled.row_scale, workspace.scaled.n
    residual, terms, rest = scratch[:n], scratch[n : 2 * n], scratch[2 * n :]
    tolerance = 0.25 * get_rounding_tolerance(problem)
    factorization_count = reduction_count = step_count = 0
    previous_error, needs_factorization = np.inf, True
    while True:
        multiply_transposed_compensated(problem.C, y[n:], residual, terms, rest)
        error = 0.0
        for j in unsigned_range(0, n):
            if y[j] * residual[j] > 0.0 and problem.lower[j] != problem.upper[j]:  # The multiplier would change sign.
                y[j], needs_factorization = 0.0, True
            if y[j] == 0.0 and residual[j] != 0.0:
                error = max(error, abs(residual[j]) / terms[j])
            residual[j] = residual[j] / row_scale[j] if y[j] == 0.0 else 0.0
        if not error > tolerance:
            return
        is_slow = step_count == OPTIONS.max_steps or error > OPTIONS.min_step_reduction * previous_error
        if needs_factorization or is_slow:
            if factorization_count == OPTIONS.max_factorizations or reduction_count == OPTIONS.max_support_reductions:
                return
            _factorize_for_certificate(workspace, y, terms, is_fixed, is_extended, rest[: y.size])
            factorization_count += not needs_factorization
            reduction_count, step_count = reduction_count + needs_factorization, 0
        for i in unsigned_range(0, y.size):
            solver.row_rhs[i] = 0.0
        kkt_system.solve_kkt(solver, residual)
        previous_error, step_count, needs_factorization = error, step_count + 1, False
        for i in unsigned_range(n, y.size):
            if y[i] != 0.0:
                value = y[i] + row_scale[i] * solver.dy[i]
                has_valid_sign = value * y[i] > 0.0 or problem.lower[i] == problem.upper[i]
                y[i] = value if has_valid_sign and abs(value) > OPTIONS.cancellation_ratio * abs(y[i]) else 0.0
                needs_factorization |= y[i] == 0.0


@kernel
def _select_support(
    workspace: Workspace, estimate: Vector, is_fixed: Vector, drop_tolerance: float, norm: float, out: Vector
) -> int:
    """Write the significant entries of `estimate` on hard rows, divided by `norm`, to `out`. Return their number."""
    problem, row_scale, count = workspace.problem, workspace.scaled.row_scale, 0
    for i in unsigned_range(0, out.size):
        is_kept = abs(estimate[i]) > drop_tolerance * norm * row_scale[i] or is_fixed[i] != 0.0
        out[i] = estimate[i] / norm if is_kept and problem.penalty[i] == np.inf else 0.0
        if i < problem.q.size and problem.lower[i] == problem.upper[i]:
            out[i] = 1.0
        count += out[i] != 0.0
    return count


@entry
def _refine_certificate(
    workspace: Workspace, estimate: Vector, x: Vector, weights: Vector, is_last_resort: bool, out: Vector
) -> float:
    update_scaling(workspace)
    problem, row_scale, n = workspace.problem, workspace.scaled.row_scale, workspace.scaled.n
    scratch, is_fixed = np.empty(3 * n + out.size), np.empty(out.size)
    norm, max_ratio, conflict = 0.0, 0.0, 0.0
    for i in unsigned_range(n, out.size):
        norm, max_ratio = max(norm, abs(estimate[i]) / row_scale[i]), max(max_ratio, abs(estimate[i]) / weights[i])
    for i in unsigned_range(0, out.size):
        is_fixed[i] = (
            max_ratio > 0.0 and abs(estimate[i]) / weights[i] >= (1.0 - OPTIONS.drop_tolerances[0]) * max_ratio
        )
    for is_extended in (False, True):
        previous_count = -1
        for drop_tolerance in OPTIONS.drop_tolerances:
            if conflict > 0.0 or not (0.0 < norm < np.inf and _is_available(workspace, is_extended)):
                break
            count = _select_support(workspace, estimate, is_fixed, drop_tolerance, norm, out)
            if count != previous_count:
                _project_certificate(workspace, out, is_fixed, is_extended, scratch)
                conflict = complete_certificate(problem, out, x, scratch)
            previous_count = count
        if not is_last_resort:
            break
    return conflict


@kernel
def find_certificate(
    workspace: Workspace, estimate: Vector, x: Vector, weights: Vector, is_last_resort: bool, evidence: Evidence
) -> float:
    """Write a certificate near the multipliers `estimate` to `evidence`. Return minus its support value, or zero.

    The multipliers with the largest ratio to `weights` keep that ratio. `x` is a point of about the least violation.
    `is_last_resort` allows extended precision.
    """
    copy_vector(estimate, evidence.vector)
    conflict = complete_certificate(workspace.problem, evidence.vector, x, evidence.scratch)
    if conflict > 0.0:
        return conflict
    return _refine_certificate(workspace, estimate, x, weights, is_last_resort, evidence.vector)


@kernel
def _project_ray(workspace: Workspace, ray: Vector, is_extended: bool, rho: Vector) -> None:
    """Change the nonzero entries of `ray` so that the nearly active rows of the ray problem have no change along it."""
    problem, solver, row_scale, n = workspace.problem, workspace.kkt, workspace.scaled.row_scale, workspace.scaled.n
    zero, tolerance = np.float64(0.0), 0.25 * get_rounding_tolerance(problem)
    for _ in range(OPTIONS.max_factorizations * OPTIONS.max_steps):
        error = 0.0
        for j in unsigned_range(0, n):
            rho[j] = 1.0 / (ray[j] * row_scale[j]) ** 2 if ray[j] != 0.0 else OPTIONS.weight_scale
            solver.row_rhs[j] = 0.0
        for i in range(n, rho.size):
            change, terms = compute_row_residual(problem.C, i - n, ray, zero)
            is_blocked = abs(problem.upper[i] if change > 0.0 else problem.lower[i]) < np.inf
            is_bounded = problem.lower[i] > -np.inf or problem.upper[i] < np.inf
            is_hard = problem.penalty[i] == np.inf and terms > 0.0
            is_active = is_hard and (is_blocked or is_bounded and abs(change) < OPTIONS.ray_activity_tolerance * terms)
            rho[i] = 1.0 / (
                _get_regularization(is_extended) * (terms * row_scale[i]) ** 2 if is_active else OPTIONS.weight_scale
            )
            solver.row_rhs[i] = -change * row_scale[i] if is_active else 0.0
            error = max(error, abs(change) / terms if is_active and is_blocked else 0.0)
        if not error > tolerance:
            return
        _factorize(workspace, rho, is_extended)
        for j in unsigned_range(0, n):
            rho[j] = 0.0
        kkt_system.solve_kkt(solver, rho[:n])
        for j in unsigned_range(0, n):
            value = ray[j] + solver.dw[j] / row_scale[j]
            ray[j] = value if value * ray[j] > OPTIONS.cancellation_ratio * ray[j] ** 2 else 0.0


@entry
def find_ray(problem: StandardForm, ray_workspace: Workspace, unit: Vector, out: Vector) -> bool:
    """Write a ray of `problem` near the solution of its ray problem to `out`. Return True if it is valid.

    The variables of the ray problem are those of the user divided by `unit`.
    """
    update_scaling(ray_workspace)
    estimate, rho = ray_workspace.monitor.x, np.empty(ray_workspace.scaled.row_count)
    norm, is_valid = compute_infinity_norm(estimate), False
    for is_extended in (False, True):
        for drop_tolerance in OPTIONS.drop_tolerances:
            if is_valid or not _is_available(ray_workspace, is_extended):
                break
            for j in unsigned_range(0, out.size):
                out[j] = estimate[j] / norm if abs(estimate[j]) > drop_tolerance * norm else 0.0
            _project_ray(ray_workspace, out, is_extended, rho)
            for j in unsigned_range(0, out.size):
                out[j] *= unit[j]
            is_valid = is_unbounded_ray(problem, out)
    return is_valid
