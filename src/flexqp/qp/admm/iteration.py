"""The steps of a round, and the residuals at its end."""

import numpy as np

from flexqp._jit.arrays import unsigned_range
from flexqp._jit.decorators import kernel
from flexqp._jit.elementary import clip
from flexqp.data.vectors import copy_vector
from flexqp.kkt.system import set_residual_tolerance
from flexqp.qp import kkt_system
from flexqp.qp.admm.options import OPTIONS
from flexqp.qp.admm.state import FREE, AdmmState
from flexqp.qp.admm.step import compute_residual_norms, compute_row_rhs, update_row
from flexqp.qp.kkt_system import KKTSolver
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem, evaluate_point
from flexqp.qp.termination.stall import record_merit


@kernel
def take_step(scaled: ScaledProblem, state: AdmmState, solver: KKTSolver) -> None:
    w0, y, y0, z, dz, mu = state.point.w, state.point.y, state.y0, state.z, state.dz, state.mu
    rho, inverse_rho, row_rhs, dw, dy = solver.effective_rho, solver.inverse_rho, solver.row_rhs, solver.dw, solver.dy
    lower, upper, relaxation_weight = scaled.lower, scaled.upper, state.relaxation_weight
    row_gap = dz  # Holds w0 - z until the new dz is known.
    if state.step_index == 0:
        copy_vector(y, y0)
    for i in unsigned_range(0, scaled.row_count):
        row_gap[i] = w0[i] - z[i]  # Stored, so that the compiler cannot reassociate the sums below.
        row_rhs[i] = compute_row_rhs(0.0, y[i], row_gap[i], y0[i], inverse_rho[i])
    residual = min(state.step_residual, state.merit) if state.step_index else state.merit
    set_residual_tolerance(solver.system, OPTIONS.cg_forcing_term * residual)
    kkt_system.solve_kkt(solver, state.point.residual)
    relaxation = 0.0 if state.is_polishing else state.relaxation[state.step_index % state.relaxation.size]
    primal_squares = dual_squares = 0.0
    for i in unsigned_range(0, scaled.row_count):
        # With the origin at z, a large rho does not amplify the rounding error of w.
        w, alpha = row_gap[i] + dw[i], 1.0 + relaxation * relaxation_weight[i]
        z_step, y_next = update_row(
            w, 0.0, y[i], rho[i], inverse_rho[i], alpha, mu[i], lower[i] - z[i], upper[i] - z[i]
        )
        primal_squares += (w - z_step) ** 2
        # The multiplier y0 + dy of the linear solve is exactly stationary, so the distance to it is the dual residual.
        dual_squares += (y_next - y0[i] - dy[i]) ** 2
        dz[i], z[i], y[i] = z_step, z[i] + z_step, y_next
    state.step_index += 1
    state.step_residual = np.sqrt(primal_squares + dual_squares / (1.0 + state.dual_primal_ratio**2))
    if state.step_index <= (state.step_count + 1) // 2:
        state.mid_round_residual = state.step_residual


@kernel
def compute_round_residuals(scaled: ScaledProblem, state: AdmmState, solver: KKTSolver) -> None:
    """Move x to the last step and compute the residuals."""
    w, y, z, mu, residual, dw = state.point.w, state.point.y, state.z, state.mu, state.point.residual, solver.dw
    lower, upper, penalty, kind = scaled.lower, scaled.upper, scaled.penalty, state.row_kind
    has_working_penalties = state.penalty_parameter == 0.0
    primal_squares = dual_squares = y_squares = z_squares = saturated_count = 0.0
    for j in unsigned_range(0, scaled.n):
        w[j] += dw[j]
    evaluate_point(scaled.P, scaled.C, scaled.q, state.objective_weight, state.point)
    for j in unsigned_range(0, scaled.n):
        dual_squares += residual[j] ** 2
    for i in unsigned_range(0, scaled.row_count):
        is_hard, is_constrained = penalty[i] == np.inf, np.float64(kind[i] != FREE)
        target = clip(z[i], lower[i], upper[i]) if is_hard & has_working_penalties else z[i]
        primal_squares += is_constrained * (w[i] - target) ** 2
        y_squares += y[i] ** 2
        z_squares += is_constrained * z[i] ** 2
        saturated_count += np.float64(is_hard & (abs(y[i]) >= mu[i]))
    previous_merit, constrained_count = state.merit, np.float64(state.inequality_count + state.equality_count)
    state.primal_residual, state.dual_residual, state.dual_primal_ratio, state.merit = compute_residual_norms(
        primal_squares, dual_squares, y_squares, z_squares, constrained_count
    )
    state.merit_reduction = (state.merit + OPTIONS.min_merit) / (previous_merit + OPTIONS.min_merit)
    state.step_index, state.has_completed_round = 0, True
    state.has_polished, state.is_polishing = state.is_polishing, False
    record_merit(state.stall_detector, state.merit)
    state.best_merit, state.has_saturated_row = min(state.best_merit, state.merit), saturated_count > 0.0
