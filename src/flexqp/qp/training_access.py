"""What training and the paper's experiments read and change in a driver, beyond `stepping`."""

import numpy as np

from flexqp._jit.arrays import Array2D, Vector, to_signed, unsigned_range
from flexqp._jit.decorators import entry
from flexqp.data.csr import Matrix
from flexqp.data.vectors import copy_vector
from flexqp.kkt.system import KKTSystem
from flexqp.qp import workspace as workspaces
from flexqp.qp.admm import solver as admm
from flexqp.qp.admm.state import FREE, AdmmState, set_priority_penalties
from flexqp.qp.driver import Driver, start_solve
from flexqp.qp.kkt_system import KKTSolver, invalidate_factorization
from flexqp.qp.method import FLEXQP, start_method
from flexqp.qp.options import STALL_LIMIT_LONG, STALL_LIMIT_NONE, SolverOptions
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem
from flexqp.qp.stepping import get_admm_state

# The rows of the table that `export_state` writes. All are in scaled units.
STATE_FIELDS = ("q", "lower", "upper", "penalty", "w", "z", "y", "mu", "rho", "priority_mu")


@entry
def start_next_solve(driver: Driver) -> None:
    """Start FlexQP on the loaded problem, warm or cold as `Solver.solve` would. Continue with `stepping`."""
    start_solve(driver)
    start_method(driver.workspace, to_signed(FLEXQP), to_signed(STALL_LIMIT_LONG))
    get_admm_state(driver.workspace).uses_decisions = False


@entry
def replace_options(driver: Driver, options: SolverOptions) -> None:
    """Change the tolerances and the iteration limit, and keep the warm start. The other options must be the same."""
    driver.options = driver.workspace.options = options


@entry
def get_work_since_resume(driver: Driver) -> float:
    """Return the estimated nanoseconds of the factorisations and iterations in the last call of `run_driver`."""
    return driver.context.work


@entry
def scale_factorization_work(driver: Driver, factor: float) -> None:
    """Multiply the modelled work of a factorisation, so that a small problem has the trade-offs of a large one."""
    workspaces.update_scaling(driver.workspace)
    driver.workspace.kkt.system.factor_work *= factor


@entry
def read_decision_features(driver: Driver, features: Vector) -> int:
    """Write the features of FlexQP's last decision. Return its index, or zero unless FlexQP is running."""
    if driver.is_recovering or not driver.fallback.is_running or driver.fallback.method != FLEXQP:
        return 0
    state = get_admm_state(driver.workspace)
    copy_vector(state.decision_features, features)
    return state.decision_count - 1


@entry
def request_fallback(driver: Driver) -> None:
    """Make a paused solve continue with the next method."""
    driver.fallback.is_running = False


@entry
def get_penalty_parameter(driver: Driver) -> float:
    """Return zero while the policy sets mu, t for mu = t priority, and infinity once the hard rows are hard."""
    return get_admm_state(driver.workspace).penalty_parameter


@entry
def export_state(driver: Driver, table: Array2D, offset: int) -> None:
    """Write the `STATE_FIELDS` of row i to `table[:, offset + i]`. `priority_mu` is mu under the priority penalties."""
    scaled, state = driver.workspace.scaled, get_admm_state(driver.workspace)
    for i in range(scaled.row_count):
        data = (scaled.q[i] if i < scaled.n else 0.0, scaled.lower[i], scaled.upper[i], scaled.penalty[i])
        for field, value in enumerate(
            data + (state.point.w[i], state.z[i], state.point.y[i], state.mu[i], state.rho[i])
        ):
            table[field, offset + i] = value
    mu, penalty_parameter = np.empty(scaled.row_count), state.penalty_parameter
    copy_vector(state.mu, mu)
    set_priority_penalties(scaled, state, driver.workspace.problem.priority)
    copy_vector(state.mu, table[len(STATE_FIELDS) - 1, offset:])
    copy_vector(mu, state.mu)
    state.penalty_parameter = penalty_parameter


@entry
def scale_solution(driver: Driver, x: Vector, y: Vector, scaled_x: Vector, scaled_y: Vector) -> None:
    workspaces.scale_point(driver.workspace, x, y, scaled_x, scaled_y)


@entry
def release_kkt_system(driver: Driver) -> tuple[Matrix, Matrix, KKTSystem]:
    """Return the scaled P and C and their system, which the caller may factorise."""
    workspace = driver.workspace
    invalidate_factorization(workspace.kkt)
    return workspace.scaled.P, workspace.scaled.C, workspace.kkt.system


@entry
def use_hard_rows(driver: Driver) -> None:
    """Remove the working penalties of the hard rows."""
    admm.disable_elastic_penalties(driver.workspace, get_admm_state(driver.workspace))


@entry
def relax_all_rows(driver: Driver) -> None:
    """Give the equalities the same relaxation as the inequalities, until the next parameter update."""
    state = get_admm_state(driver.workspace)
    for i in unsigned_range(0, state.row_kind.size):
        state.relaxation_weight[i] = state.row_kind[i] != FREE


@entry
def get_step_data(driver: Driver) -> tuple[ScaledProblem, AdmmState, KKTSolver]:
    """Return the records on which a variant of the ADMM step can take a round. That ends with `finish_round`."""
    return driver.workspace.scaled, get_admm_state(driver.workspace), driver.workspace.kkt


@entry
def finish_round(driver: Driver) -> int:
    """Count a whole round of steps, test its iterate and update the parameters. Return the outcome."""
    state = get_admm_state(driver.workspace)
    state.step_index = state.relaxation.size
    state.step_residual = state.mid_round_residual = 1.0  # No evidence of convergence, so the factor is not reused.
    driver.workspace.context.iterations += state.step_index
    return admm.finish_round(driver.workspace, state, to_signed(STALL_LIMIT_NONE))


@entry
def get_counts(driver: Driver) -> tuple[int, int, int]:
    """Return the iterations, the factorisations and the CG iterations since `start_next_solve`."""
    context = driver.workspace.context
    return context.iterations, context.factorizations, context.cg_iterations
