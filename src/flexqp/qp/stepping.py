"""Round-by-round control of a driver, for callers that stop a solve by a test of their own: SQP and training.

Nothing here returns a status. P may be indefinite, and the problem may change in place between solves.
"""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, to_bool, to_signed, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import is_null, restore_type
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import compute_squared_norm, copy_vector
from flexqp.qp import kkt_system
from flexqp.qp import workspace as workspaces
from flexqp.qp.admm import inexact
from flexqp.qp.admm.state import EQUALITY, AdmmState, set_priority_penalties
from flexqp.qp.context import reset_counters, set_work_limit
from flexqp.qp.driver import Driver, allocate_workspace
from flexqp.qp.method import FLEXQP, INTERIOR, run_method, start_method
from flexqp.qp.options import STALL_LIMIT_SHORT
from flexqp.qp.workspace import COLD_START, HESSIAN_CHANGED, WARM_START, Workspace


class SteppingOptions(NamedTuple):
    """Magnitudes are in scaled units."""

    active_rho: float = 1e6  # With this on the active rows, the inertia is that of P on their null space.
    inactive_rho: float = 1e-7
    min_active_multiplier: float = 1e-5
    saturation_fraction: float = 0.999  # Of mu, from which a multiplier counts as saturated.
    min_violation: float = 1e-6  # A saturated row with a smaller violation is still active.


OPTIONS = SteppingOptions()
EXPORTED_PART_COUNT = 12


@builder
def get_admm_state(workspace: Workspace) -> AdmmState:
    return restore_type(workspace.method_states[FLEXQP], AdmmState)


@entry
def load_step_problem(driver: Driver, problem: StandardForm, step_bound: float, keeps_scales: bool) -> int:
    """Load a problem whose x is a step of about `step_bound` at most. Its pattern must be that of the earlier ones.

    With `keeps_scales`, x keeps the scales of the last problem. Returns zero, or the entry count of a factor that does
    not fit in memory.
    """
    if is_null(driver.workspace):
        allocate_workspace(driver, problem)
    workspaces.set_step_bound(driver.workspace, step_bound, keeps_scales)
    workspaces.load_problem(driver.workspace, problem, to_signed(HESSIAN_CHANGED), to_bool(True))
    workspaces.update_scaling(driver.workspace)
    return driver.workspace.rejected_entry_count


@entry
def start_rounds(driver: Driver, is_warm: bool, x: Vector, y: Vector, may_regularize: bool) -> None:
    """Start FlexQP, from (x, y) if `is_warm`. Without `may_regularize`, wrong inertia gives `NUMERICAL_ERROR`."""
    workspace, options = driver.workspace, driver.options
    if is_warm:
        workspaces.set_best_point(workspace, x, y)
    reset_counters(driver.context, options.max_iterations)
    workspaces.begin_solve(workspace, WARM_START if is_warm else COLD_START, options.eps_abs, options.eps_rel)
    start_method(workspace, to_signed(FLEXQP), to_signed(STALL_LIMIT_SHORT))
    state = get_admm_state(workspace)
    state.may_regularize, state.uses_decisions = may_regularize, False


@entry
def restart_rounds_at_best_iterate(driver: Driver) -> None:
    """Make the best iterate of any method the current iterate of FlexQP."""
    start_rounds(driver, True, driver.workspace.monitor.x, driver.workspace.monitor.y, True)


@entry
def start_interior_point(driver: Driver) -> None:
    """Switch to the interior-point method, which starts near the best iterate."""
    start_method(driver.workspace, to_signed(INTERIOR), to_signed(STALL_LIMIT_SHORT))


@entry
def run_current_method(driver: Driver, stall_limit: int, work_limit: float) -> tuple[int, int, int, float]:
    """Run the method that was started last, for one round if `work_limit` is zero.

    Returns its outcome, and the iterations, factorisations and estimated nanoseconds of this call.
    """
    context = driver.context
    iteration_count, factorization_count = context.iterations, context.factorizations
    set_work_limit(context, work_limit)
    outcome = run_method(driver.workspace, context.method, stall_limit)
    return outcome, context.iterations - iteration_count, context.factorizations - factorization_count, context.work


@entry
def run_inexact_round(
    driver: Driver, stall_limit: int, forcing_term: float, inequality_rho: float
) -> tuple[int, int, float]:
    """Run one round as in `admm.inexact`, after `_raise_active_rho`. Call `prepare_next_round` before another.

    Returns its outcome, and the factorisations and estimated nanoseconds of this call.
    """
    workspace, state, context = driver.workspace, get_admm_state(driver.workspace), driver.context
    factorization_count = context.factorizations
    set_work_limit(context, np.inf)
    _raise_active_rho(workspace, state, inequality_rho)
    outcome = inexact.run_round(workspace, state, stall_limit, forcing_term)
    return outcome, context.factorizations - factorization_count, context.work


@entry
def prepare_next_round(driver: Driver) -> bool:
    """Return True if the iterate meets the tolerances, so that no other round is needed."""
    return inexact.prepare_next_round(driver.workspace, get_admm_state(driver.workspace))


@entry
def get_last_merit(driver: Driver) -> float:
    """Return the scaled residual of the iterate that a method submitted last."""
    return driver.workspace.monitor.merit


@entry
def get_scaled_norms(driver: Driver) -> tuple[float, float, float]:
    """Return the merit of FlexQP's iterate, and the 2-norms of its dual residual and of its x, in scaled units."""
    state = get_admm_state(driver.workspace)
    residual = state.point.residual
    return (
        state.merit,
        np.sqrt(compute_squared_norm(residual)),
        np.sqrt(compute_squared_norm(state.point.w[: residual.size])),
    )


@entry
def read_iterate(driver: Driver, x: Vector, y: Vector, dual_residual: Vector) -> None:
    """Write FlexQP's current iterate in the user's units, with x inside its bounds."""
    workspace, point = driver.workspace, get_admm_state(driver.workspace).point
    workspaces.unscale_variables(workspace, point.w, x)
    workspaces.unscale_multipliers(workspace, point.y, y)
    workspaces.unscale_gradient(workspace, point.residual, dual_residual)


@kernel
def _raise_active_rho(workspace: Workspace, state: AdmmState, inequality_rho: float) -> None:
    """Before a factorisation, give equalities `active_rho`, so that the inertia tests P on their null space.

    If wrong inertia ends the run, active inequalities get at least `inequality_rho`.
    """
    y, mu, rho, kind = state.point.y, state.mu, state.rho, state.row_kind
    for i in unsigned_range(0, 0 if workspace.kkt.owner == FLEXQP else y.size):
        if abs(y[i]) < OPTIONS.saturation_fraction * mu[i]:
            if kind[i] == EQUALITY:
                rho[i] = max(rho[i], OPTIONS.active_rho)
            elif not state.may_regularize and abs(y[i]) > OPTIONS.min_active_multiplier:
                rho[i] = max(rho[i], inequality_rho)


@kernel
def _is_active(workspace: Workspace, state: AdmmState, row: int) -> bool:
    multiplier, z = abs(state.point.y[row]), state.z[row]
    violation = max(workspace.scaled.lower[row] - z, z - workspace.scaled.upper[row])
    is_violated = multiplier >= OPTIONS.saturation_fraction * state.mu[row] and violation > OPTIONS.min_violation
    return (multiplier > OPTIONS.min_active_multiplier or state.row_kind[row] == EQUALITY) and not is_violated


@entry
def factorize_active_set(driver: Driver) -> tuple[bool, int]:
    """Factorise for the active rows of FlexQP's iterate. Return whether the inertia is correct, and the count."""
    workspace, state, count = driver.workspace, get_admm_state(driver.workspace), driver.context.factorizations
    for i in unsigned_range(0, state.rho.size):
        state.rho[i] = OPTIONS.active_rho if _is_active(workspace, state, i) else OPTIONS.inactive_rho
    is_correct = kkt_system.factorize(workspace.kkt, state.rho, to_signed(kkt_system.NO_OWNER), state.may_regularize)
    return is_correct, driver.context.factorizations - count


@entry
def solve_active_set_system(driver: Driver, rhs: Vector, row_change: Vector, out: Vector) -> None:
    """Minimise ½d'Pd - rhs'd while each active row changes by `row_change`, on the last factorisation."""
    _solve_active_set_system(driver.workspace, get_admm_state(driver.workspace), rhs, row_change, out)


@kernel
def _solve_active_set_system(
    workspace: Workspace, state: AdmmState, rhs: Vector, row_change: Vector, out: Vector
) -> None:
    solver, check, n = workspace.kkt, workspace.monitor.check, workspace.scaled.n
    for i in unsigned_range(0, solver.row_rhs.size):
        solver.row_rhs[i] = row_change[i] / check.row_unit[i] if _is_active(workspace, state, i) else 0.0
    for j in unsigned_range(0, n):
        out[j] = -rhs[j] / check.column_unit[j]
    kkt_system.solve_kkt(solver, out[:n])
    for j in unsigned_range(0, n):
        out[j] = solver.dw[j] * check.row_unit[j]


@entry
def export_initial_state(driver: Driver, vectors: Vector, P: Vector, C: Vector) -> None:
    """After `start_rounds`, write the scaled problem and the state of FlexQP. The rounds cannot continue afterwards.

    `P` and `C` receive the values of the matrices. `vectors` has `EXPORTED_PART_COUNT` parts with an entry for each
    row: q, lower, upper, penalty, the priority penalties, z, mu, rho, the relaxation weights, the diagonal of P, and
    the units of w and of y.
    """
    workspace, state = driver.workspace, get_admm_state(driver.workspace)
    scaled, row_count = workspace.scaled, workspace.scaled.row_count
    copy_vector(scaled.P.value, P)
    copy_vector(scaled.C.value, C)
    for i in range(row_count):
        q, curvature = (scaled.q[i], scaled.hessian_diagonal[i]) if i < scaled.n else (0.0, 0.0)
        problem_values = (q, scaled.lower[i], scaled.upper[i], scaled.penalty[i], 0.0)
        state_values = (state.z[i], state.mu[i], state.rho[i], state.relaxation_weight[i])
        unit = workspace.monitor.check.row_unit[i]
        for part, value in enumerate(
            problem_values + state_values + (curvature, unit, workspace.monitor.check.cost_unit / unit)
        ):
            vectors[part * row_count + i] = value
    set_priority_penalties(scaled, state, workspace.problem.priority)
    copy_vector(state.mu, vectors[4 * row_count :])
