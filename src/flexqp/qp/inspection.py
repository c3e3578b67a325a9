"""Read-only views of a running solve, for logs, plots and cost estimates."""

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import entry
from flexqp._jit.record import is_null
from flexqp.data.vectors import compute_infinity_norm
from flexqp.qp import cost_model
from flexqp.qp.driver import Driver
from flexqp.qp.workspace import Workspace, check_best_point, update_scaling


@entry
def get_workspace(driver: Driver) -> Workspace:
    return driver.workspace


@entry
def get_progress(driver: Driver) -> tuple[int, int, int, float]:
    """Return the last method, the factorisation and iteration counts, and the merit of the last iterate."""
    is_auxiliary = driver.is_recovering and not is_null(driver.recovery.auxiliary.workspace)
    workspace = driver.recovery.auxiliary.workspace if is_auxiliary else driver.workspace
    context = driver.context
    return context.method, context.factorizations, context.iterations, workspace.monitor.merit


@entry
def get_round_state(driver: Driver, rho: Vector) -> tuple[int, int, float, float, float]:
    """Write the scaled rho of the last factorisation on the main problem to `rho`, or NaN if there was none.

    Returns the number of iterates on that problem, the last method, and the best iterate's three residuals.
    """
    workspace = driver.workspace
    problem, check = workspace.problem, workspace.monitor.check
    check_best_point(workspace)
    primal_residual = 0.0
    for i in unsigned_range(0, rho.size):
        rho[i] = np.nan if is_null(workspace.kkt) else workspace.kkt.effective_rho[i]
        if problem.penalty[i] == np.inf:
            w = check.point.w[i]
            primal_residual = max(primal_residual, problem.lower[i] - w, w - problem.upper[i])
    dual_residual = compute_infinity_norm(check.point.residual)
    return workspace.monitor.iterate_count, driver.context.method, primal_residual, dual_residual, abs(check.gap)


@entry
def get_back_end_work(driver: Driver) -> tuple[float, float, float]:
    """Return the estimated nanoseconds of a factorisation, of a solve and, for conjugate gradients, of an iteration."""
    update_scaling(driver.workspace)
    system = driver.workspace.kkt.system
    return system.factor_work, system.solve_work, system.iteration_work


@entry
def estimate_solve_work(driver: Driver) -> float:
    """Return the estimated nanoseconds of a typical cold solve of the loaded problem."""
    workspace, problem = driver.workspace, driver.workspace.problem
    if is_null(workspace.kkt):
        return cost_model.predict_flexqp_work(
            problem.q.size, problem.C.rows, problem.P.value.size, problem.C.value.size
        )
    system, entry_count = workspace.kkt.system, problem.P.value.size + problem.C.value.size
    return cost_model.estimate_flexqp_work(system.factor_work, system.solve_work, problem.lower.size, entry_count)
