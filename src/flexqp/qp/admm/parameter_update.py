"""The update of rho, alpha and the working penalties between rounds."""

import numpy as np

from flexqp._jit.arrays import to_signed, to_unsigned, unsigned_range
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.simd import load_simd, store_simd
from flexqp.data.vectors import fill_vector
from flexqp.policy import formulas, lstm
from flexqp.policy.formulas import FEATURE_COUNT, GLOBAL_FEATURE_COUNT, ROW_FEATURE_COUNT
from flexqp.policy.lstm import LANE_COUNT, LEARNED
from flexqp.qp.admm.options import OPTIONS
from flexqp.qp.admm.state import EQUALITY, FREE, AdmmState
from flexqp.qp.preprocessing.scaled_problem import ScaledProblem


@kernel
def _apply_learned_policy(scaled: ScaledProblem, state: AdmmState) -> None:
    """The two row networks set rho, the relaxation weights and mu. The third network sets the relaxation."""
    weights, buffer, lstm_state, rows = state.weights, state.lstm_buffer, state.lstm_state, state.constrained_rows
    w, y, z, dz, y0, rho, mu = state.point.w, state.point.y, state.z, state.dz, state.y0, state.rho, state.mu
    lower, upper, penalty, relaxation_weight = scaled.lower, scaled.upper, scaled.penalty, state.relaxation_weight
    sets_penalties, is_first_call = state.penalty_parameter == 0.0, state.is_lstm_state_uninitialized
    global_features = formulas.compute_global_features(
        state.primal_residual, state.dual_residual, state.dual_primal_ratio, state.merit_reduction
    )
    inverse_residual_scale = 1.0 / np.sqrt(state.primal_residual * state.dual_residual)
    state_offset = first_row = 0
    for network, count in ((weights.inequality, state.inequality_count), (weights.equality, state.equality_count)):
        output_offset = (FEATURE_COUNT + network.hidden) * LANE_COUNT
        for block_start in range(first_row, first_row + count, LANE_COUNT):
            lane_count = min(LANE_COUNT, first_row + count - block_start)
            for lane in unsigned_range(0, LANE_COUNT):
                i = rows[to_unsigned(block_start + min(to_signed(lane), lane_count - 1))]
                features = formulas.compute_row_features(
                    w[i], z[i], dz[i], y[i], y0[i], rho[i], mu[i], lower[i], upper[i], inverse_residual_scale
                )
                for k in unsigned_range(0, ROW_FEATURE_COUNT):
                    buffer[k * to_unsigned(LANE_COUNT) + lane] = features[k]
            for k in range(GLOBAL_FEATURE_COUNT):
                store_simd(buffer, (ROW_FEATURE_COUNT + k) * LANE_COUNT, global_features[k])
            state_offset = lstm.run_lstm_step(network, buffer, lstm_state, state_offset, is_first_call)
            parameters = formulas.decode_row_parameters(
                load_simd(buffer, output_offset),
                load_simd(buffer, output_offset + LANE_COUNT),
                load_simd(buffer, output_offset + 2 * LANE_COUNT),
            )
            for k in range(formulas.ROW_OUTPUT_COUNT):
                store_simd(buffer, k * LANE_COUNT, parameters[k])
            for lane in unsigned_range(0, lane_count):
                i = rows[to_unsigned(block_start) + lane]
                rho[i], relaxation_weight[i] = buffer[lane], buffer[lane + to_unsigned(LANE_COUNT)]
                if sets_penalties and i >= scaled.n and penalty[i] == np.inf:
                    mu[i] = formulas.compute_working_penalty(y[i], buffer[lane + to_unsigned(2 * LANE_COUNT)])
        first_row += count
    for k in range(GLOBAL_FEATURE_COUNT):
        store_simd(buffer, k * LANE_COUNT, global_features[k])
    lstm.run_lstm_step(weights.relaxation, buffer, lstm_state, state_offset, is_first_call)
    for k in range(state.relaxation.size):
        output = buffer[(GLOBAL_FEATURE_COUNT + weights.relaxation.hidden + k) * LANE_COUNT]
        state.relaxation[k] = formulas.decode_relaxation(np.float64(output))
    state.is_lstm_state_uninitialized = False


@kernel
def _apply_adaptive_rule(scaled: ScaledProblem, state: AdmmState) -> None:
    w, y, rho, mu = state.point.w, state.point.y, state.rho, state.mu
    for i in unsigned_range(0, scaled.row_count):
        if state.row_kind[i] != FREE:
            rho[i] = formulas.compute_adaptive_rho(
                w[i], y[i], rho[i], mu[i], scaled.lower[i], scaled.upper[i], state.primal_residual, state.dual_residual
            )
            if state.row_kind[i] == EQUALITY and abs(y[i]) < mu[i]:
                rho[i] = max(rho[i], OPTIONS.adaptive_equality_rho)


@entry
def update_parameters(scaled: ScaledProblem, state: AdmmState) -> None:
    """Apply the learned policy or the hand-written rule. The caller must factorise again."""
    if state.weights.rule == LEARNED:
        _apply_learned_policy(scaled, state)
    else:
        _apply_adaptive_rule(scaled, state)


@kernel
def freeze_parameters(scaled: ScaledProblem, state: AdmmState) -> None:
    """Fix the parameters at moderate values, which restores the convergence guarantee of ADMM."""
    typical_rho = clip(state.dual_primal_ratio, 1.0 / OPTIONS.frozen_ratio_range, OPTIONS.frozen_ratio_range)
    min_rho, max_rho = typical_rho / OPTIONS.frozen_rho_range, typical_rho * OPTIONS.frozen_rho_range
    for i in unsigned_range(0, scaled.row_count):
        if state.row_kind[i] != FREE:
            state.rho[i], state.relaxation_weight[i] = clip(state.rho[i], min_rho, max_rho), 1.0
        if state.row_kind[i] == EQUALITY:
            state.rho[i] = OPTIONS.frozen_equality_factor * typical_rho
    fill_vector(state.relaxation, OPTIONS.frozen_relaxation)
    state.is_frozen, state.step_count = True, state.relaxation.size
