"""The test that P is positive semidefinite up to the rounding of its entries, by the inertia of the KKT system."""

import math
from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_unsigned, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp.data.csr import Matrix, get_diagonal_entry, multiply_vector
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import compute_infinity_norm
from flexqp.kkt import system as kkt
from flexqp.qp.kkt_system import KKTSolver, invalidate_factorization
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem

CONVEX, NEARLY_CONVEX, INDEFINITE = range(3)


class ConvexityOptions(NamedTuple):
    double_noise: float = 1e-12  # The negative curvature that double precision leaves, relative to the diagonal.
    single_noise: float = 5e-6  # The same for single precision, relative to the largest eigenvalue at unit diagonal.
    flat_noise: float = 2e-9  # For a variable that should have no curvature, relative to the largest diagonal entry,
    max_flat_noise: float = 1e-6  # and at most this fraction of the largest scaled one.
    negative_diagonal_noise: float = 1e-13  # Rounding an entry never changes its sign; only cancellation does.
    power_iterations: int = 20
    max_decimals: int = 14
    min_diagonal_steps: float = 100.0  # Entries on a decimal grid count as rounded if the diagonal has this many steps.
    decimal_noise_factor: float = 1.0  # In steps of the grid, times the square root of the row's length.


OPTIONS = ConvexityOptions()


@kernel
def _classify_diagonal(problem: StandardForm, scaled: ScaledProblem) -> tuple[bool, float, float]:
    """Return whether the scaled P is diagonally dominant, and the extremes of the diagonal in the user's units."""
    start, value, diagonal = scaled.P.start, scaled.P.value, scaled.hessian_diagonal
    is_dominant, minimum, maximum = True, 0.0, 0.0
    for j in range(scaled.n):
        row_sum, user_entry = 0.0, get_diagonal_entry(problem.P, j)
        for k in unsigned_range(start[j], start[j + 1]):
            row_sum += abs(value[k])
        is_dominant &= row_sum <= (2.0 + OPTIONS.double_noise) * diagonal[j]
        minimum, maximum = min(minimum, user_entry), max(maximum, user_entry)
    return is_dominant, minimum, maximum


@kernel
def fill_generic_vector(vector: Vector) -> None:
    """Write a fixed vector that has no reason to be orthogonal to an eigenvector."""
    for j in unsigned_range(0, vector.size):
        vector[j] = 1.0 + 0.9 * np.sin(np.float64(j))


@kernel
def _estimate_largest_eigenvalue(scaled: ScaledProblem, vector: Vector, product: Vector) -> float:
    """Return a lower bound for P scaled to a unit diagonal, by the power method."""
    diagonal, eigenvalue = scaled.hessian_diagonal, 1.0
    fill_generic_vector(vector)
    for j in unsigned_range(0, scaled.n):
        vector[j] = vector[j] / np.sqrt(diagonal[j]) if diagonal[j] > 0.0 else 0.0
    for _ in range(OPTIONS.power_iterations):
        multiply_vector(scaled.P, vector, product)
        curvature = squared_norm = 0.0
        for j in unsigned_range(0, scaled.n):
            curvature, squared_norm = curvature + vector[j] * product[j], squared_norm + vector[j] ** 2 * diagonal[j]
        eigenvalue = max(eigenvalue, curvature / squared_norm)
        for j in unsigned_range(0, scaled.n):
            vector[j] = product[j] / (diagonal[j] * np.sqrt(squared_norm)) if diagonal[j] > 0.0 else 0.0
    return eigenvalue


@kernel
def _find_rounding_step(P: Matrix) -> float:
    """Return the step of the decimal grid to which the entries of P have been rounded, or zero if there is none."""
    max_entry = compute_infinity_norm(P.value)
    for decimals in range(OPTIONS.max_decimals + 1):
        scale, divisor = 10.0**decimals, 0
        if scale * max_entry * OPTIONS.double_noise > 1.0:  # The grid would be finer than double precision can show.
            break
        for k in unsigned_range(0, P.value.size):
            steps = abs(P.value[k]) * scale
            if abs(steps - np.rint(steps)) > 1e-3 * OPTIONS.double_noise * steps:
                divisor = 0
                break
            divisor = math.gcd(divisor, np.int64(np.rint(steps)))  # The matrix may have been multiplied since.
        if divisor:
            step, resolved_count = divisor / scale, 0
            for j in range(P.rows):
                diagonal = get_diagonal_entry(P, j)
                resolved_count += 1 if diagonal >= OPTIONS.min_diagonal_steps * step else -1 if diagonal > 0.0 else 0
            return step if resolved_count > 0 else 0.0
    return 0.0


@kernel
def _is_positive_definite(scaled: ScaledProblem, solver: KKTSolver) -> bool:
    """Test P + diag(solver.shift). This replaces the factorisation."""
    for i in unsigned_range(scaled.n, scaled.row_count):
        solver.inverse_rho[i] = kkt.IGNORED_ROW_REGULARIZATION
    invalidate_factorization(solver)
    return kkt.factorize(solver.system, solver.shift, solver.inverse_rho[scaled.n :])


@entry
def classify_convexity(problem: StandardForm, scaled: ScaledProblem, solver: KKTSolver) -> int:
    """Return `CONVEX`; `NEARLY_CONVEX` if rounding of the entries explains the negative curvature; or `INDEFINITE`."""
    is_dominant, min_diagonal, max_diagonal = _classify_diagonal(problem, scaled)
    if min_diagonal < -OPTIONS.negative_diagonal_noise * max_diagonal:
        return INDEFINITE
    if is_dominant:
        return CONVEX if min_diagonal == 0.0 else NEARLY_CONVEX
    diagonal, shift, start = scaled.hessian_diagonal, solver.shift, scaled.P.start
    max_flat_shift = OPTIONS.max_flat_noise * compute_infinity_norm(diagonal)
    for j in unsigned_range(0, scaled.n):
        shift[j] = OPTIONS.double_noise * (diagonal[j] if diagonal[j] > 0.0 else max_flat_shift)
    if _is_positive_definite(scaled, solver):
        return CONVEX
    eigenvalue = _estimate_largest_eigenvalue(scaled, solver.dw[: scaled.n], solver.dy)
    rounding_step = _find_rounding_step(problem.P)
    for j in unsigned_range(0, scaled.n):
        to_scaled = scaled.cost_scale / scaled.row_scale[j] ** 2
        row_length = start[j + to_unsigned(1)] - start[j]
        shift[j] = OPTIONS.single_noise * eigenvalue * diagonal[j]
        shift[j] += min(OPTIONS.flat_noise * max_diagonal * to_scaled, max_flat_shift)
        shift[j] += OPTIONS.decimal_noise_factor * rounding_step * np.sqrt(np.float64(row_length)) * to_scaled
    return NEARLY_CONVEX if _is_positive_definite(scaled, solver) else INDEFINITE
