"""The second-order test of a stationary point, for a P that is positive semidefinite only up to rounding."""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp.data.csr import multiply_vector
from flexqp.data.vectors import compute_infinity_norm, fill_vector
from flexqp.qp import kkt_system
from flexqp.qp.kkt_system import KKTSolver
from flexqp.qp.preprocessing.convexity import fill_generic_vector
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem
from flexqp.qp.workspace import Workspace, check_best_point, scale_point, update_scaling


class CurvatureOptions(NamedTuple):
    initial_shift: float = 1e-12  # Relative to the diagonal of P. It grows until the inertia is correct.
    shift_growth_factor: float = 10.0
    max_shift: float = 1e3
    flat_diagonal: float = 1e-6  # In place of a zero on the scaled diagonal.
    active_rho: float = 1e4  # In scaled units. More would bury the negative curvature in rounding error.
    inverse_iterations: int = 30
    relative_tolerance: float = 1e-3  # The decrease of the objective that counts as another answer.
    absolute_tolerance: float = 1e-6


OPTIONS = CurvatureOptions()


@kernel
def _find_negative_curvature(
    scaled: ScaledProblem, solver: KKTSolver, is_active: Vector, rho: Vector, out: Vector
) -> bool:
    """Write a direction of about the most negative curvature that keeps the active rows. Return False if none."""
    n, diagonal, shift = scaled.n, scaled.hessian_diagonal, OPTIONS.initial_shift
    kkt_system.set_regularization(solver, np.float64(0.0), np.float64(0.0))
    while shift < OPTIONS.max_shift:
        for i in unsigned_range(0, scaled.row_count):
            weight = (diagonal[i] if diagonal[i] > 0.0 else OPTIONS.flat_diagonal) if i < n else 1e-30
            rho[i] = OPTIONS.active_rho if is_active[i] else shift * weight
        if kkt_system.try_factorize(solver, rho):
            break
        shift *= OPTIONS.shift_growth_factor
    if shift == OPTIONS.initial_shift:
        return False
    fill_generic_vector(out)
    fill_vector(solver.row_rhs, np.float64(0.0))
    for _ in range(OPTIONS.inverse_iterations):
        for j in unsigned_range(0, n):
            out[j] *= 0.0 if is_active[j] else rho[j]
        kkt_system.solve_kkt(solver, out[:n])
        norm = compute_infinity_norm(solver.dw[:n])
        for i in unsigned_range(0, scaled.row_count):
            out[i] = solver.dw[i] / norm
    return True


@entry
def has_better_point(workspace: Workspace) -> bool:
    """Return True if a feasible step along negative curvature clearly improves on the best iterate.

    A direction that no row blocks is taken for rounding error in the null space of P.
    """
    update_scaling(workspace)
    check_best_point(workspace)
    scaled, check, size = workspace.scaled, workspace.monitor.check, workspace.scaled.row_count
    w, y, is_active, direction, scratch = np.empty(size), np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    scale_point(workspace, check.point.w, check.point.y, w, y)
    multiply_vector(scaled.C, w, w[scaled.n :])
    for i in unsigned_range(0, size):
        slack = min(w[i] - scaled.lower[i], scaled.upper[i] - w[i])
        is_active[i] = scaled.lower[i] == scaled.upper[i] or abs(y[i]) > max(slack, check.eps_abs)
    if not _find_negative_curvature(scaled, workspace.kkt, is_active, scratch, direction):
        return False
    multiply_vector(scaled.P, direction, scratch)
    curvature, max_step = 0.0, 0.0
    for j in unsigned_range(0, scaled.n):
        curvature += direction[j] * scratch[j]
    for sign in (1.0, -1.0):
        step = np.inf
        for i in unsigned_range(0, size):
            change = sign * direction[i]
            if change != 0.0 and not is_active[i]:
                step = min(step, max(((scaled.upper[i] if change > 0.0 else scaled.lower[i]) - w[i]) / change, 0.0))
        max_step = max(max_step, step if step < np.inf else 0.0)
    decrease = -0.5 * curvature * max_step**2 * check.cost_unit
    return decrease > OPTIONS.absolute_tolerance + OPTIONS.relative_tolerance * abs(check.objective)
