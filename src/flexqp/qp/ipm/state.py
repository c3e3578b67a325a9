"""The state of the interior-point method, and its starting points.

Each finite bound is a side,  sign (w - bound) + slack - elastic_slack = 0. At the optimum, slack dual = 0 and
elastic_slack elastic_dual = 0, where dual + elastic_dual = penalty. A hard side has no elastic slack, and a hard
equality has no sides.
"""

import numpy as np

from flexqp._jit.arrays import UInt32Vector, Vector, to_bool, to_signed, unsigned_range
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.elementary import approximate_log2, clip
from flexqp._jit.record import Record
from flexqp.data.vectors import compute_infinity_norm, copy_vector, fill_vector
from flexqp.qp import kkt_system
from flexqp.qp.ipm.options import OPTIONS
from flexqp.qp.kkt_system import NO_OWNER, KKTSolver
from flexqp.qp.preprocessing.scaled_problem import PrimalDualPoint, ScaledProblem, evaluate_scaled_point
from flexqp.qp.termination.stall import StallDetector, reset_stall_detector


class InteriorPointState(Record):
    """Arrays have an entry for each side, with the hard sides first, unless they state otherwise."""

    point: PrimalDualPoint
    rho: Vector  # For each row.
    equality_rows: UInt32Vector  # The hard equalities.
    hard_count: int
    row: UInt32Vector
    sign: Vector
    bound: Vector
    slack: Vector
    dual: Vector
    elastic_slack: Vector
    elastic_dual: Vector

    # The direction and its intermediate values.
    distance: Vector  # sign (bound - w)
    weight: Vector
    row_fraction: Vector  # sign weight / rho[row]
    complementarity_target: Vector
    elastic_complementarity_target: Vector
    side_rhs: Vector
    d_slack: Vector
    d_dual: Vector
    d_elastic_slack: Vector
    saved_direction: Vector

    # Norms at the current point.
    primal_residual: float
    dual_residual: float
    barrier_parameter: float  # The mean of the complementarity products.
    residual_gap: float  # The part of the duality gap that the residuals cause.
    primal_norm: float
    gradient_norm: float
    objective_norm: float

    initial_slack: float  # Of the last recentring.
    initial_dual: float
    stall_detector: StallDetector
    short_step_count: int
    recentering_count: int
    regularization_increase_count: int
    uses_extended_precision: bool


@builder
def allocate_sides(scaled: ScaledProblem, state: InteriorPointState) -> None:
    """Find the sides and the hard equalities of `scaled`, and allocate the arrays that depend on their counts."""
    row_count = scaled.row_count
    row, sign = np.empty(2 * row_count, np.uint32), np.empty(2 * row_count)
    equality_rows = np.empty(row_count, np.uint32)
    count = equality_count = 0
    for is_hard in (True, False):
        state.hard_count = count
        for i in unsigned_range(0, row_count):
            if (scaled.penalty[i] == np.inf) != is_hard:
                continue
            if is_hard and scaled.upper[i] == scaled.lower[i]:
                equality_rows[equality_count] = i
                equality_count += 1
                continue
            for side_sign, bound in ((1.0, scaled.upper[i]), (-1.0, scaled.lower[i])):
                if abs(bound) < np.inf:
                    row[count], sign[count] = i, side_sign
                    count += 1
    state.equality_rows, state.row, state.sign = equality_rows[:equality_count], row[:count], sign
    state.bound, state.slack, state.dual = np.empty(count), np.empty(count), np.empty(count)
    state.elastic_slack, state.elastic_dual, state.distance = np.empty(count), np.empty(count), np.empty(count)
    state.weight, state.row_fraction, state.side_rhs = np.empty(count), np.empty(count), np.empty(count)
    state.complementarity_target, state.elastic_complementarity_target = np.empty(count), np.empty(count)
    state.d_slack, state.d_dual, state.d_elastic_slack = np.empty(count), np.empty(count), np.empty(count)
    state.saved_direction = np.empty(2 * row_count + 3 * count)
    for s in unsigned_range(0, count):
        state.bound[s] = scaled.upper[row[s]] if sign[s] > 0.0 else scaled.lower[row[s]]


@kernel
def recenter_iterate(scaled: ScaledProblem, state: InteriorPointState, min_slack: float, max_dual: float) -> None:
    """Give every side a slack of at least `min_slack` and a dual of at most `max_dual`, with equal products."""
    for s in unsigned_range(0, state.row.size):
        penalty = scaled.penalty[state.row[s]]
        state.slack[s] = max(state.sign[s] * (state.bound[s] - state.point.w[state.row[s]]), 0.0) + min_slack
        state.dual[s], state.elastic_slack[s], state.elastic_dual[s] = max_dual * min_slack / state.slack[s], 0.0, 1.0
        if penalty < np.inf:
            state.dual[s] = min(state.dual[s], 0.5 * penalty)
            state.elastic_dual[s] = penalty - state.dual[s]
            state.elastic_slack[s] = state.slack[s] * state.dual[s] / state.elastic_dual[s]
    state.initial_slack, state.initial_dual, state.short_step_count = min_slack, max_dual, 0
    reset_stall_detector(state.stall_detector)


@kernel
def initialize_cold(scaled: ScaledProblem, state: InteriorPointState, solver: KKTSolver) -> None:
    """Start at a least-squares point. Each row's target is its value nearest zero, so loose bounds have no effect."""
    w, y, side_count = state.point.w, state.point.y, state.row.size
    for i in unsigned_range(0, scaled.row_count):
        state.rho[i], solver.row_rhs[i] = OPTIONS.min_rho, clip(0.0, scaled.lower[i], scaled.upper[i])
    for s in unsigned_range(0, side_count):
        state.rho[state.row[s]] = 1.0
    for i in state.equality_rows:
        state.rho[i] = OPTIONS.cold_start_equality_rho
    kkt_system.set_regularization(solver, OPTIONS.cold_start_sigma, np.float64(0.0))
    kkt_system.factorize(solver, state.rho, to_signed(NO_OWNER), to_bool(True))  # The first iteration reports failure.
    kkt_system.solve_kkt(solver, scaled.q)
    copy_vector(solver.dw, w)
    fill_vector(y, np.float64(0.0))
    for i in state.equality_rows:
        y[i] = solver.dy[i]
    max_violation = max_dual = log2_distance = 0.0
    for s in unsigned_range(0, side_count):
        distance = state.sign[s] * (state.bound[s] - w[state.row[s]])
        max_violation, max_dual = max(max_violation, -distance), max(max_dual, abs(solver.dy[state.row[s]]))
        log2_distance += approximate_log2(1.0 + abs(distance))
    typical_distance = 2.0 ** (0.5 * log2_distance / max(side_count, 1))
    recenter_iterate(scaled, state, max_violation + typical_distance, max_dual + 1.0)


@kernel
def initialize_warm(scaled: ScaledProblem, state: InteriorPointState) -> None:
    """Move into the interior from the x and y in `state.point`, by a multiple of their residuals."""
    w, y, max_violation = state.point.w, state.point.y, 0.0
    evaluate_scaled_point(scaled, state.point)
    for i in unsigned_range(0, scaled.row_count):
        max_violation = max(max_violation, scaled.lower[i] - w[i], w[i] - scaled.upper[i])
    factor, minimum = OPTIONS.warm_start_residual_factor, OPTIONS.min_warm_start_slack
    dual_residual = compute_infinity_norm(state.point.residual)
    recenter_iterate(scaled, state, factor * max_violation + minimum, factor * dual_residual + minimum)
    for s in unsigned_range(0, state.hard_count):
        state.dual[s] += max(state.sign[s] * y[state.row[s]], 0.0)
