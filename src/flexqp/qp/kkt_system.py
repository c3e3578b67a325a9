"""The KKT system of the scaled problem, with its regularisation and iterative refinement.

    (P + sigma I) dx + [I; C]' dy = -residual,        dw - dy / rho = row_rhs,        dw = [I; C] dx

For ADMM, rho is the step size. For the interior-point method it is multiplier / slack. The rows of the variable bounds
are eliminated into the diagonal.
"""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record, is_null
from flexqp.data.csr import add_transposed_product, multiply_vector
from flexqp.kkt import system as kkt
from flexqp.kkt.deadline import TIMED_OUT
from flexqp.kkt.extended import create_extended_system
from flexqp.qp.context import SolveContext
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem

NO_OWNER = -1
_MAIN_SYSTEM, _INITIAL_SYSTEM, _EXTENDED_SYSTEM = range(3)


class RegularizationOptions(NamedTuple):
    growth_factor: float = 30.0  # For sigma and delta, after a factorisation with the wrong inertia.
    initial_sigma: float = 1e-10
    initial_delta: float = 1e-11
    max_sigma: float = 1e2  # More would dominate the scaled problem.
    max_delta: float = 1e-5
    max_refinement_steps: int = 6
    min_refinement_reduction: float = 0.3  # Refinement stops if a step reduces the error by less than this factor.
    max_usable_error: float = 1e3  # In multiples of the requested tolerance.
    max_extended_work: float = 2e9  # Nanoseconds for one factorisation in extended precision.


OPTIONS = RegularizationOptions()


class KKTSolver(Record):
    system: kkt.KKTSystem
    context: SolveContext
    sigma: float  # The primal regularisation.
    delta: float  # The dual regularisation, which is added to 1 / rho.
    inverse_rho: Vector  # As factorised, with delta.
    effective_rho: Vector  # Its reciprocal.
    shift: Vector  # The diagonal that is added to P.
    row_rhs: Vector
    dw: Vector
    dy: Vector
    owner: int  # The method whose rho is factorised, or `NO_OWNER`.

    # Cold starts on the same matrices have the same first factor. If `initial_system` exists, it keeps that factor.
    initial_system: kkt.KKTSystem
    initial_inverse_rho: Vector
    has_initial_factor: bool

    extended_system: kkt.KKTSystem  # In double-double arithmetic, created on demand.
    current_system: int  # Which of the three holds the last factor.


@builder
def create_kkt_solver(system: kkt.KKTSystem, context: SolveContext, n: int, row_count: int) -> KKTSolver:
    solver = KKTSolver()
    solver.system, solver.context, solver.owner = system, context, NO_OWNER
    solver.inverse_rho, solver.effective_rho, solver.shift = np.empty(row_count), np.empty(row_count), np.empty(n)
    solver.row_rhs, solver.dw, solver.dy = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    return solver


@kernel
def invalidate_factorization(solver: KKTSolver) -> None:
    solver.owner = NO_OWNER


@kernel
def reload_matrices(solver: KKTSolver) -> None:
    """Notify the back end that the values of the scaled P or C have changed."""
    kkt.reload_values(solver.system)
    solver.owner, solver.has_initial_factor = NO_OWNER, False


@kernel
def set_regularization(solver: KKTSolver, sigma: float, delta: float) -> None:
    solver.sigma, solver.delta = sigma, delta


@kernel
def increase_regularization(solver: KKTSolver) -> bool:
    """Raise sigma and delta. Return False if sigma has reached its maximum, or if the time is up."""
    if solver.context.has_timed_out:
        return False
    solver.sigma = max(OPTIONS.growth_factor * solver.sigma, OPTIONS.initial_sigma)
    solver.delta = min(max(OPTIONS.growth_factor * solver.delta, OPTIONS.initial_delta), OPTIONS.max_delta)
    return solver.sigma < OPTIONS.max_sigma


@kernel
def _set_diagonal(solver: KKTSolver, rho: Vector) -> None:
    inverse_rho, effective_rho, shift = solver.inverse_rho, solver.effective_rho, solver.shift
    sigma, delta = solver.sigma, solver.delta
    for i in unsigned_range(0, rho.size):
        inverse_rho[i] = 1.0 / rho[i] + delta
        effective_rho[i] = 1.0 / inverse_rho[i]
    for j in unsigned_range(0, shift.size):
        shift[j] = effective_rho[j] + sigma


@kernel
def _factorize_diagonal(solver: KKTSolver, system: kkt.KKTSystem) -> bool:
    """Factorise `system` for the present `shift` and `inverse_rho`. Return True if its inertia is correct."""
    context = solver.context
    context.work += system.factor_work
    solver.owner, solver.current_system = NO_OWNER, _MAIN_SYSTEM
    if context.has_timed_out:
        return False
    outcome, context.factorization_timeout = kkt.factorize_within(
        system,
        solver.shift,
        solver.inverse_rho[solver.shift.size :],
        context.clock_address,
        context.factorization_timeout,
    )
    context.factorizations += 1
    context.has_timed_out = outcome == TIMED_OUT
    return outcome > 0


@kernel
def try_factorize(solver: KKTSolver, rho: Vector) -> bool:
    """Factorise for `rho`. Return False if the inertia is wrong; iterative refinement may then still converge."""
    _set_diagonal(solver, rho)
    return _factorize_diagonal(solver, solver.system)


@entry
def enable_extended_precision(solver: KKTSolver, scaled: ScaledProblem, max_entries: int) -> bool:
    """Prepare `try_factorize_extended`. Return False if it would take too much memory or time."""
    if is_null(solver.extended_system):
        is_too_large = solver.system.back_end == kkt.CG or solver.system.factor_work > OPTIONS.max_extended_work
        limit = 0 if is_too_large else max_entries // 2
        solver.extended_system = create_extended_system(scaled.P, scaled.C, limit, OPTIONS.max_extended_work)
    return solver.extended_system.factor_address != 0


@kernel
def try_factorize_extended(solver: KKTSolver, rho: Vector) -> bool:
    """Like `try_factorize`, in double-double arithmetic."""
    _set_diagonal(solver, rho)
    has_correct_inertia = _factorize_diagonal(solver, solver.extended_system)
    solver.current_system = _EXTENDED_SYSTEM
    return has_correct_inertia


@kernel
def factorize(solver: KKTSolver, rho: Vector, owner: int, may_regularize: bool) -> bool:
    """Factorise for `rho` on behalf of `owner`, raising the regularisation until the inertia is correct."""
    while not try_factorize(solver, rho):
        if not (may_regularize and increase_regularization(solver)):
            return False
    solver.owner = owner
    return True


@kernel
def load_initial_factorization(solver: KKTSolver, rho: Vector, owner: int) -> bool:
    """Switch to the cached factor of a cold start, computing it if `rho` has changed. Return False if there is none."""
    if is_null(solver.initial_system):
        return False
    _set_diagonal(solver, rho)
    inverse_rho, cached_inverse_rho, is_cached = (
        solver.inverse_rho,
        solver.initial_inverse_rho,
        solver.has_initial_factor,
    )
    for i in unsigned_range(0, rho.size):
        is_cached &= inverse_rho[i] == cached_inverse_rho[i]
        cached_inverse_rho[i] = inverse_rho[i]
    if not is_cached:
        kkt.reload_values(solver.initial_system)
        solver.has_initial_factor = _factorize_diagonal(solver, solver.initial_system)
    solver.current_system = _INITIAL_SYSTEM
    solver.owner = owner if solver.has_initial_factor else NO_OWNER
    return solver.has_initial_factor


@kernel
def solve_in_place(solver: KKTSolver, vector: Vector) -> None:
    """Overwrite `vector` with the solution of the back end's system, whose unknowns are dx and the dy of C's rows."""
    system = (solver.system, solver.initial_system, solver.extended_system)[solver.current_system]
    kkt.solve_system(system, vector)
    solver.context.work += system.solve_work
    solver.context.cg_iterations += system.iterations
    system.iterations = 0


@kernel
def solve_kkt(solver: KKTSolver, residual: Vector) -> None:
    """Write `dw` and `dy` for `residual` and `solver.row_rhs`."""
    n, row_rhs, dw, dy = residual.size, solver.row_rhs, solver.dw, solver.dy
    inverse_rho, effective_rho = solver.inverse_rho, solver.effective_rho
    for j in unsigned_range(0, n):
        dy[j] = effective_rho[j] * row_rhs[j] - residual[j]
    for i in unsigned_range(n, dy.size):
        dy[i] = row_rhs[i]
    solve_in_place(solver, dy)
    for j in unsigned_range(0, n):
        dw[j] = dy[j]
        dy[j] = effective_rho[j] * (dy[j] - row_rhs[j])
    for i in unsigned_range(n, dy.size):
        dw[i] = row_rhs[i] + inverse_rho[i] * dy[i]


@kernel
def refine_solution(
    solver: KKTSolver, scaled: ScaledProblem, residual: Vector, primal_tolerance: float, dual_tolerance: float
) -> bool:
    """Apply iterative refinement to `dw` and `dy` after `solve_kkt`. Return True if the result is usable."""
    n, row_rhs, dw, dy, error = scaled.n, solver.row_rhs, solver.dw, solver.dy, scaled.scratch
    inverse_rho, effective_rho = solver.inverse_rho, solver.effective_rho
    previous_error_norm, error_norm = np.inf, 0.0
    for _ in range(OPTIONS.max_refinement_steps):
        multiply_vector(scaled.P, dw, error)
        multiply_vector(scaled.C, dw, error[n:])
        add_transposed_product(scaled.C, dy[n:], error)
        dual_error = primal_error = 0.0
        for j in unsigned_range(0, n):
            error[j] = -(error[j] + solver.sigma * dw[j] + dy[j] + residual[j])
            dual_error += error[j] ** 2
        for i in unsigned_range(n, scaled.row_count):
            error[i] = dw[i] - error[i]
            primal_error += error[i] ** 2 * min(1.0, effective_rho[i] ** 2)
        error_norm = np.sqrt(primal_error / primal_tolerance**2 + dual_error / dual_tolerance**2)
        if error_norm <= 1.0 or not error_norm < OPTIONS.min_refinement_reduction * previous_error_norm:
            break
        previous_error_norm = error_norm
        solve_in_place(solver, error)
        for j in unsigned_range(0, n):
            dw[j] += error[j]
            dy[j] += effective_rho[j] * error[j]
        for i in unsigned_range(n, scaled.row_count):
            dy[i] += error[i]
            dw[i] = row_rhs[i] + inverse_rho[i] * dy[i]
    return error_norm < OPTIONS.max_usable_error
