"""The Newton direction of the interior-point method, and steps along it.

Eliminating the sides leaves the system of `kkt_system`, where a row's rho is the sum over its sides of
1 / (slack / dual + elastic_slack / elastic_dual).
"""

import numpy as np

from flexqp._jit.arrays import unsigned_range
from flexqp._jit.decorators import kernel
from flexqp._jit.elementary import clip
from flexqp.data.vectors import copy_vector
from flexqp.qp import kkt_system
from flexqp.qp.ipm.options import OPTIONS
from flexqp.qp.ipm.state import InteriorPointState
from flexqp.qp.kkt_system import KKTSolver
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem


@kernel
def compute_row_weights(state: InteriorPointState) -> None:
    """Write `rho` for the current slacks and duals, and set the direction to zero."""
    rho, row, weight, row_fraction, sign = state.rho, state.row, state.weight, state.row_fraction, state.sign
    slack, dual, d_slack, d_dual = state.slack, state.dual, state.d_slack, state.d_dual
    for i in unsigned_range(0, rho.size):
        rho[i] = OPTIONS.min_rho
    for s in unsigned_range(0, row.size):
        weight[s], d_slack[s], d_dual[s] = dual[s] / slack[s], 0.0, 0.0
    for s in unsigned_range(state.hard_count, row.size):
        weight[s] = 1.0 / (slack[s] / dual[s] + state.elastic_slack[s] / state.elastic_dual[s])
        state.d_elastic_slack[s] = 0.0
    for s in unsigned_range(0, row.size):
        rho[row[s]] += weight[s]
    for s in unsigned_range(0, row.size):
        row_fraction[s] = sign[s] * weight[s] / rho[row[s]]
    for i in state.equality_rows:
        rho[i] = np.inf


@kernel
def set_mehrotra_targets(state: InteriorPointState, barrier_parameter: float, second_order_weight: float) -> None:
    """Set each complementarity target to `barrier_parameter`, less the weighted second-order term of the direction."""
    target, d_slack, d_dual = state.complementarity_target, state.d_slack, state.d_dual
    for s in unsigned_range(0, target.size):
        target[s] = barrier_parameter - second_order_weight * d_slack[s] * d_dual[s]
    for s in unsigned_range(state.hard_count, target.size):
        second_order_term = state.d_elastic_slack[s] * d_dual[s]
        state.elastic_complementarity_target[s] = barrier_parameter + second_order_weight * second_order_term


@kernel
def add_gondzio_targets(
    state: InteriorPointState, barrier_parameter: float, primal_step: float, dual_step: float
) -> None:
    """Correct the targets of the products that these step lengths would leave far from `barrier_parameter`."""
    target, slack, dual, d_slack, d_dual = (
        state.complementarity_target,
        state.slack,
        state.dual,
        state.d_slack,
        state.d_dual,
    )
    low, high = barrier_parameter / OPTIONS.centrality_range, barrier_parameter * OPTIONS.centrality_range
    for s in unsigned_range(0, target.size):
        product = (slack[s] + primal_step * d_slack[s]) * (dual[s] + dual_step * d_dual[s])
        target[s] += clip(clip(product, low, high) - product, -high, np.inf)
    for s in unsigned_range(state.hard_count, target.size):
        elastic_slack = state.elastic_slack[s] + primal_step * state.d_elastic_slack[s]
        product = elastic_slack * (state.elastic_dual[s] - dual_step * d_dual[s])
        state.elastic_complementarity_target[s] += clip(clip(product, low, high) - product, -high, np.inf)


@kernel
def compute_direction(scaled: ScaledProblem, state: InteriorPointState, solver: KKTSolver, refines: bool) -> bool:
    """Compute the Newton direction for the complementarity targets. Return False if iterative refinement fails."""
    row, sign, weight, row_fraction, side_rhs = state.row, state.sign, state.weight, state.row_fraction, state.side_rhs
    slack, dual, d_slack, d_dual, distance = state.slack, state.dual, state.d_slack, state.d_dual, state.distance
    target, row_rhs, dy = state.complementarity_target, solver.row_rhs, solver.dy
    for s in unsigned_range(0, row.size):  # At first, the slack steps hold the new slacks for an unchanged dual.
        d_slack[s] = target[s] / dual[s]
        side_rhs[s] = distance[s] - d_slack[s]
    for s in unsigned_range(state.hard_count, row.size):
        state.d_elastic_slack[s] = state.elastic_complementarity_target[s] / state.elastic_dual[s]
        side_rhs[s] += state.d_elastic_slack[s]
    for i in unsigned_range(0, scaled.row_count):
        row_rhs[i] = 0.0
    for s in unsigned_range(0, row.size):
        row_rhs[row[s]] += row_fraction[s] * side_rhs[s]
    for i in state.equality_rows:
        row_rhs[i] = scaled.upper[i] - state.point.w[i]
    kkt_system.solve_kkt(solver, state.point.residual)
    is_usable = True
    if refines:
        forcing_term, rounding_error = OPTIONS.forcing_term, OPTIONS.direction_rounding_error
        floor = forcing_term * min(state.barrier_parameter, 1.0)
        primal_tolerance = forcing_term * state.primal_residual + floor + rounding_error * state.primal_norm
        dual_tolerance = forcing_term * state.dual_residual + floor + rounding_error * state.gradient_norm
        is_usable = kkt_system.refine_solution(solver, scaled, state.point.residual, primal_tolerance, dual_tolerance)
    for s in unsigned_range(0, row.size):
        d_dual[s] = weight[s] * (sign[s] * row_rhs[row[s]] - side_rhs[s]) + row_fraction[s] * dy[row[s]]
    for s in unsigned_range(0, row.size):
        d_slack[s] -= slack[s] * (1.0 + d_dual[s] / dual[s])
    for s in unsigned_range(state.hard_count, row.size):
        state.d_elastic_slack[s] -= state.elastic_slack[s] * (1.0 - d_dual[s] / state.elastic_dual[s])
    return is_usable


@kernel
def copy_direction(state: InteriorPointState, solver: KKTSolver, restores: bool) -> None:
    """Copy the direction to `saved_direction`, or back from it if `restores` is True."""
    offset = 0
    for part in (solver.dw, solver.dy, state.d_slack, state.d_dual, state.d_elastic_slack):
        saved_part = state.saved_direction[offset : offset + part.size]
        copy_vector(saved_part if restores else part, part if restores else saved_part)
        offset += part.size


@kernel
def compute_step_lengths(state: InteriorPointState, boundary_fraction: float) -> tuple[float, float]:
    """Return the primal and dual step lengths by the fraction-to-the-boundary rule. Each is at most one."""
    slack, dual, d_slack, d_dual = state.slack, state.dual, state.d_slack, state.d_dual
    primal_step = dual_step = 1.0 / boundary_fraction
    for s in unsigned_range(0, slack.size):
        if slack[s] + primal_step * d_slack[s] < 0.0:
            primal_step = -slack[s] / d_slack[s]
        if dual[s] + dual_step * d_dual[s] < 0.0:
            dual_step = -dual[s] / d_dual[s]
    for s in unsigned_range(state.hard_count, slack.size):
        if state.elastic_slack[s] + primal_step * state.d_elastic_slack[s] < 0.0:
            primal_step = -state.elastic_slack[s] / state.d_elastic_slack[s]
        if state.elastic_dual[s] - dual_step * d_dual[s] < 0.0:
            dual_step = state.elastic_dual[s] / d_dual[s]
    return boundary_fraction * primal_step, boundary_fraction * dual_step


@kernel
def predict_barrier_parameter(state: InteriorPointState, primal_step: float, dual_step: float) -> float:
    """Return the mean complementarity product after steps of these lengths."""
    slack, dual, d_slack, d_dual, total = state.slack, state.dual, state.d_slack, state.d_dual, 0.0
    for s in unsigned_range(0, slack.size):
        total += (slack[s] + primal_step * d_slack[s]) * (dual[s] + dual_step * d_dual[s])
    for s in unsigned_range(state.hard_count, slack.size):
        elastic_slack = state.elastic_slack[s] + primal_step * state.d_elastic_slack[s]
        total += elastic_slack * (state.elastic_dual[s] - dual_step * d_dual[s])
    return total / max(2 * slack.size - state.hard_count, 1)


@kernel
def apply_step(state: InteriorPointState, solver: KKTSolver, primal_step: float, dual_step: float) -> None:
    w, y, dw = state.point.w, state.point.y, solver.dw
    slack, dual, d_slack, d_dual = state.slack, state.dual, state.d_slack, state.d_dual
    for j in unsigned_range(0, state.point.residual.size):
        w[j] += primal_step * dw[j]
    for i in state.equality_rows:
        y[i] += dual_step * solver.dy[i]
    for s in unsigned_range(0, slack.size):
        slack[s], dual[s] = slack[s] + primal_step * d_slack[s], dual[s] + dual_step * d_dual[s]
    for s in unsigned_range(state.hard_count, slack.size):
        state.elastic_slack[s] += primal_step * state.d_elastic_slack[s]
        state.elastic_dual[s] -= dual_step * d_dual[s]
