"""The decisions between rounds: the kind and length of the next round, and whether to fall back."""

import numpy as np

from flexqp._jit.arrays import to_signed, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.simd import store_simd
from flexqp.policy import decision, lstm
from flexqp.policy.formulas import encode_ratio, tanh
from flexqp.policy.lstm import LANE_COUNT, Network
from flexqp.qp.admm.options import OPTIONS, SHORT_STALL
from flexqp.qp.admm.state import EQUALITY, FREE, AdmmState
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem
from flexqp.qp.termination.stall import compute_window_reduction

_TRUE_FEATURE = 31.0  # `compress_feature` maps this to one.


@kernel
def _count_row_states(scaled: ScaledProblem, state: AdmmState) -> tuple[float, float, float]:
    """Count the active rows, and the rows that would change state soon or eventually at the rate of the last step."""
    w, y, z, dz, rho, mu, kind = state.point.w, state.point.y, state.z, state.dz, state.rho, state.mu, state.row_kind
    lower, upper, active_count, near_count, unsettled_count = scaled.lower, scaled.upper, 0.0, 0.0, 0.0
    for i in unsigned_range(0, scaled.row_count):
        magnitude, is_constrained = abs(y[i]), kind[i] != FREE
        is_active = (magnitude > 0.0) & (magnitude < mu[i])
        multiplier_margin = min(np.inf if kind[i] == EQUALITY else magnitude, mu[i] - magnitude)
        margin = multiplier_margin if is_active else abs(min(z[i] - lower[i], upper[i] - z[i]))
        step_length = (abs(w[i] - z[i]) + abs(dz[i])) * (rho[i] if is_active else 1.0)
        active_count += np.float64(is_active)
        near_count += np.float64(is_constrained & (margin < OPTIONS.near_change_steps * step_length))
        unsettled_count += np.float64(is_constrained & (margin < OPTIONS.unsettled_steps * step_length))
    return active_count, near_count, unsettled_count


@kernel
def _compute_features(
    scaled: ScaledProblem, state: AdmmState, target_merit: float, steps_per_factorization: float, can_keep_factor: bool
) -> None:
    """Write `decision_features` in the order of `policy.decision`. The constants centre each on a typical value."""
    detector, tiny, is_first = state.stall_detector, OPTIONS.min_merit, not state.has_completed_round
    active_count, near_count, unsettled_count = (0.0, 0.0, 0.0) if is_first else _count_row_states(scaled, state)
    merit, window_reduction = state.merit + tiny, compute_window_reduction(detector, SHORT_STALL.window)
    features = (
        encode_ratio(1e2 * merit),
        encode_ratio(1e-2 * (merit / (target_merit + tiny)) ** 0.5),
        0.0 if is_first else encode_ratio(10.0 * state.merit_reduction),
        0.0 if is_first else encode_ratio(3.0 * (state.step_residual + tiny) / (state.mid_round_residual + tiny)),
        encode_ratio(max(window_reduction / SHORT_STALL.reduction, 0.1)),
        merit / min(state.best_merit + tiny, merit) - 1.0,
        encode_ratio((min(steps_per_factorization, OPTIONS.max_steps_per_factorization) / 8.0) ** 2),
        (0.5 * state.inequality_count / max(scaled.n, 1)) ** 2,
        _TRUE_FEATURE ** min(state.equality_count / max(scaled.n, 1), 1.0) - 1.0,
        0.0 if is_first else encode_ratio(((1.0 + active_count) / (1.0 + scaled.n)) ** 2),
        near_count,
        unsettled_count,
        2.0 ** (0.25 * min(state.decision_count, OPTIONS.max_rounds_before_fallback)) - 1.0,
        4.0 ** min(state.failed_polishing_count, 10) - 1.0,
        _TRUE_FEATURE * is_first,
        _TRUE_FEATURE * state.is_warm,
        _TRUE_FEATURE * state.follows_fallback,
        _TRUE_FEATURE * state.has_saturated_row,
        _TRUE_FEATURE * can_keep_factor,
    )
    for k in range(decision.DECISION_FEATURE_COUNT):
        state.decision_features[k] = features[k]


@kernel
def _run_network(network: Network, state: AdmmState, offset: int, resets_state: bool) -> int:
    """Advance `network`, whose state is at `offset` of `decision_state`. Return the offset after that state."""
    for k in range(decision.DECISION_FEATURE_COUNT):
        store_simd(state.lstm_buffer, k * LANE_COUNT, state.decision_features[k])
    return lstm.run_lstm_step(network, state.lstm_buffer, state.decision_state, offset, resets_state)


@kernel
def _get_output(network: Network, state: AdmmState, index: int) -> float:
    return state.lstm_buffer[(network.inputs + network.hidden + index) * LANE_COUNT]


@kernel
def _decode_count(output: float, typical_count: int, max_count: int) -> int:
    count = typical_count * 2.0**output + 0.5
    return int(min(count, max_count)) if count >= 1.0 else 1  # The comparison is False for NaN.


@kernel
def _scale_inequality_rho(state: AdmmState, output: float) -> None:
    factor = OPTIONS.max_initial_rho_factor ** tanh(0.5 * output) if abs(output) > 0.0 else 1.0  # Also for NaN.
    for k in unsigned_range(0, state.inequality_count):
        state.rho[state.constrained_rows[k]] *= factor


@entry
def evaluate_decisions(
    scaled: ScaledProblem, state: AdmmState, target_merit: float, steps_per_factorization: float, can_keep_factor: bool
) -> tuple[bool, bool]:
    """Set the limits of the next round. Return whether it should polish, and whether to fall back."""
    schedule, fallback, typical_count = state.weights.schedule, state.weights.fallback, state.relaxation.size
    _compute_features(scaled, state, target_merit, steps_per_factorization, can_keep_factor)
    offset = _run_network(schedule, state, to_signed(0), state.decision_count == 0)
    state.step_count = _decode_count(
        _get_output(schedule, state, to_signed(decision.STEP_COUNT_FACTOR)),
        typical_count,
        OPTIONS.max_step_count_factor * typical_count,
    )
    state.remaining_polishing_factorizations = _decode_count(
        _get_output(schedule, state, to_signed(decision.MAX_POLISHING_FACTORIZATIONS)),
        to_signed(1),
        OPTIONS.max_polishing_steps,
    )
    should_polish, should_fall_back = _get_output(schedule, state, to_signed(decision.POLISH)) > 0.0, False
    if not (state.has_completed_round or state.is_warm):
        _scale_inequality_rho(state, _get_output(schedule, state, to_signed(decision.INITIAL_RHO_FACTOR)))
    if state.has_completed_round:
        _run_network(fallback, state, offset, state.decision_count == 1)
        should_fall_back = _get_output(fallback, state, to_signed(0)) > 0.0
    state.decision_count += 1
    return should_polish, should_fall_back or state.decision_count > OPTIONS.max_rounds_before_fallback
