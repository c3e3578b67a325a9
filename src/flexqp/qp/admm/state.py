"""The state of ADMM, and its initialisation."""

import numpy as np

from flexqp._jit.arrays import Float32Vector, UInt32Vector, Vector, to_signed, to_unsigned, unsigned_range
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.elementary import approximate_log2, clip
from flexqp._jit.record import Record
from flexqp.data.vectors import copy_vector
from flexqp.policy import formulas
from flexqp.policy.decision import DECISION_FEATURE_COUNT
from flexqp.policy.lstm import FIXED, LANE_COUNT, Weights
from flexqp.qp.admm.options import OPTIONS
from flexqp.qp.preprocessing.scaled_problem import PrimalDualPoint, ScaledProblem, create_point, evaluate_scaled_point
from flexqp.qp.termination.stall import StallDetector, create_stall_detector, reset_stall_detector

FREE, INEQUALITY, EQUALITY = range(3)


class AdmmState(Record):
    point: PrimalDualPoint  # During a round, `w` and `residual` remain those of its start.
    z: Vector
    y0: Vector  # y at the start of the round.
    dz: Vector  # The change over the last step.
    rho: Vector
    mu: Vector
    relaxation_weight: Vector  # For each row: alpha = 1 + relaxation[step] relaxation_weight[row].
    relaxation: Vector
    row_kind: UInt32Vector
    constrained_rows: UInt32Vector  # The inequality rows, then the equality rows.
    inequality_count: int
    equality_count: int
    primal_scale: float  # Of the scaled problem to which `point` belongs.

    weights: Weights
    lstm_state: Float32Vector
    lstm_buffer: Float32Vector
    is_lstm_state_uninitialized: bool

    uses_decisions: bool  # False gives rounds of fixed length, without polishing.
    decision_features: Vector
    decision_state: Float32Vector
    decision_count: int
    is_warm: bool
    follows_fallback: bool  # Another method produced the warm start.

    is_polishing: bool
    has_polished: bool  # The last completed round polished.
    saved_iterate: Vector
    polishing_change_count: int  # The rows that changed state in the last step.
    remaining_polishing_factorizations: int
    failed_polishing_count: int

    is_initial_round_pending: bool
    has_completed_round: bool
    is_factor_inherited: bool  # The factor is that of the previous solve, and the policy could replace it.
    is_factor_outdated: bool  # The inherited factor converges slowly.
    is_frozen: bool  # The parameters no longer change.
    may_regularize: bool  # False makes a factorisation with the wrong inertia end the run.
    step_index: int  # Within the round,
    step_count: int  # which has at most this many.
    step_residual: float  # An estimate of the merit after the last step.
    mid_round_residual: float
    primal_residual: float
    dual_residual: float
    dual_primal_ratio: float
    merit: float
    best_merit: float
    has_saturated_row: bool  # The multiplier of a hard row has reached mu.
    merit_reduction: float  # The factor over the last round.
    stall_detector: StallDetector
    penalty_parameter: float  # t in mu = t priority. Zero while the policy sets mu, and infinite for hard rows.
    objective_weight: float  # Zero while the violation alone is minimised, and otherwise one.


@builder
def create_admm_state(n: int, row_count: int, weights: Weights) -> AdmmState:
    state, step_count = AdmmState(), weights.relaxation.outputs
    state.point, state.weights, state.stall_detector = create_point(n, row_count), weights, create_stall_detector()
    state.z, state.y0, state.dz = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    state.rho, state.mu, state.relaxation_weight = np.empty(row_count), np.empty(row_count), np.empty(row_count)
    state.row_kind, state.constrained_rows = np.empty(row_count, np.uint32), np.empty(row_count, np.uint32)
    state.relaxation = np.empty(step_count)
    hidden_count = max(weights.inequality.hidden, weights.equality.hidden, weights.relaxation.hidden)
    decision_hidden_count = weights.schedule.hidden + weights.fallback.hidden
    state.decision_state = np.empty(2 * decision_hidden_count * LANE_COUNT, np.float32)
    state.decision_features, state.saved_iterate = np.empty(DECISION_FEATURE_COUNT), np.empty(5 * row_count)
    state.lstm_state = np.empty(2 * hidden_count * (row_count + 3 * LANE_COUNT), np.float32)
    buffer_rows = formulas.FEATURE_COUNT + hidden_count + formulas.ROW_OUTPUT_COUNT + step_count
    buffer_rows = max(buffer_rows, DECISION_FEATURE_COUNT + decision_hidden_count + weights.schedule.outputs)
    state.lstm_buffer = np.empty(buffer_rows * LANE_COUNT, np.float32)
    return state


@kernel
def classify_rows(scaled: ScaledProblem, state: AdmmState) -> bool:
    """Fill `row_kind` and `constrained_rows`. Return True if the kind of a row has changed."""
    lower, upper, row_kind, constrained_rows = scaled.lower, scaled.upper, state.row_kind, state.constrained_rows
    has_changed, count = False, to_unsigned(0)
    for i in unsigned_range(0, scaled.row_count):
        is_bounded = (lower[i] > -np.inf) | (upper[i] < np.inf)
        kind = np.uint32(is_bounded) + np.uint32(lower[i] == upper[i])
        has_changed |= kind != row_kind[i]
        row_kind[i] = kind
    for selected_kind in (INEQUALITY, EQUALITY):
        state.inequality_count = count
        for i in unsigned_range(0, scaled.row_count):
            if row_kind[i] == selected_kind:
                constrained_rows[count] = i
                count += to_unsigned(1)
    state.equality_count = to_signed(count) - state.inequality_count
    return has_changed


@kernel
def set_priority_penalties(scaled: ScaledProblem, state: AdmmState, priority: Vector) -> None:
    """Give the hard rows mu = t priority, so that the violation that remains is the one that the user ranked."""
    penalty, mu, log2_sum, count, has_finite_priority = scaled.penalty, state.mu, 0.0, 0, False
    for i in unsigned_range(scaled.n, scaled.row_count):
        has_finite_priority |= penalty[i] == np.inf and priority[i] < np.inf
    for i in unsigned_range(scaled.n, scaled.row_count):
        if penalty[i] == np.inf:
            mu[i] = (priority[i] if has_finite_priority else 1.0) / scaled.row_scale[i]
            if state.row_kind[i] != FREE and mu[i] < np.inf and not scaled.is_zero_row[i]:
                log2_sum, count = log2_sum + approximate_log2(mu[i]), count + 1
    state.penalty_parameter = OPTIONS.priority_penalty_scale / 2.0 ** (log2_sum / max(count, 1))
    for i in unsigned_range(scaled.n, scaled.row_count):
        mu[i] *= state.penalty_parameter if penalty[i] == np.inf else 1.0


@kernel
def reset_progress(state: AdmmState) -> None:
    reset_stall_detector(state.stall_detector)
    state.step_index = 0


@kernel
def initialize_penalties(scaled: ScaledProblem, state: AdmmState) -> None:
    """Give the hard rows of C working penalties that are well above their multipliers."""
    penalty, mu, y = scaled.penalty, state.mu, state.point.y
    # Hard equalities alone converge in one round, and need no working penalty.
    penalty_factor = formulas.INITIAL_PENALTY_FACTOR if state.inequality_count else np.inf
    for i in unsigned_range(0, scaled.row_count):
        is_given = penalty[i] < np.inf or i < scaled.n
        mu[i] = penalty[i] if is_given else formulas.compute_working_penalty(y[i], penalty_factor)
    state.penalty_parameter = 0.0


@kernel
def initialize_iterate(scaled: ScaledProblem, state: AdmmState, is_warm: bool, keeps_factor: bool) -> None:
    """Set z, rho and the relaxation for `state.point`. `keeps_factor` keeps the rho of an ordinary round."""
    point, weights, z, rho, mu, kind = state.point, state.weights, state.z, state.rho, state.mu, state.row_kind
    w, y, lower, upper, relaxation_weight = point.w, point.y, scaled.lower, scaled.upper, state.relaxation_weight
    if is_warm:
        for i in unsigned_range(0, scaled.row_count):
            y[i] = clip(y[i], -mu[i] if lower[i] > -np.inf else 0.0, mu[i] if upper[i] < np.inf else 0.0)
        evaluate_scaled_point(scaled, point)
    else:
        copy_vector(scaled.q, point.residual)
    cold_rho = formulas.decode_rho(weights.start[formulas.COLD_INEQUALITY])
    equality_rho = formulas.decode_rho(weights.start[formulas.COLD_EQUALITY])
    active_rho = formulas.decode_rho(weights.start[formulas.WARM_ACTIVE]) if is_warm else cold_rho
    inactive_rho = formulas.decode_rho(weights.start[formulas.WARM_INACTIVE]) if is_warm else cold_rho
    keeps_rho = keeps_factor and not state.has_polished
    state.is_factor_inherited, state.is_factor_outdated = keeps_rho and weights.rule != FIXED, False
    state.has_polished &= keeps_factor
    for i in unsigned_range(0, scaled.row_count):
        bound, magnitude = upper[i] if y[i] > 0.0 else lower[i], abs(y[i])
        if keeps_factor:
            threshold = OPTIONS.own_iterate_activity_tolerance * magnitude
        else:
            threshold = OPTIONS.foreign_iterate_activity_tolerance * abs(w[i] - bound)
        is_active, is_saturated = min(magnitude, mu[i] - magnitude) > threshold, magnitude > 0.5 * mu[i]
        z[i] = bound if is_active else w[i] if is_saturated else clip(w[i], lower[i], upper[i])
        relaxation_weight[i] = kind[i] == INEQUALITY and not state.is_factor_inherited  # A tuned rho needs none.
        if not keeps_rho:
            is_equality = kind[i] == EQUALITY and (is_active or not is_saturated)
            constrained_rho = equality_rho if is_equality else active_rho if is_active else inactive_rho
            rho[i] = formulas.FREE_RHO if kind[i] == FREE else constrained_rho
    step_count = state.relaxation.size
    for k in unsigned_range(0, step_count):
        state.relaxation[k] = formulas.decode_relaxation(
            weights.first_relaxation[k + to_unsigned(step_count * is_warm)]
        )
    reset_progress(state)
    state.decision_count, state.failed_polishing_count, state.step_count = 0, 0, step_count
    state.is_polishing = state.has_saturated_row = state.has_completed_round = False
    state.is_warm, state.is_initial_round_pending, state.best_merit = is_warm, True, np.inf
    state.merit = state.dual_primal_ratio = state.objective_weight = 1.0
    state.is_frozen, state.may_regularize, state.is_lstm_state_uninitialized = False, True, True
