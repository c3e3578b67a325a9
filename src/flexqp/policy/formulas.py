"""The formulas of the policies. Kernels evaluate them on scalars and SIMD vectors, and training on JAX arrays."""

from typing import Any

import numpy as np

from flexqp._jit.decorators import formula
from flexqp._jit.elementary import approximate_log2, clip

ROW_FEATURE_COUNT, GLOBAL_FEATURE_COUNT = 10, 4
FEATURE_COUNT = ROW_FEATURE_COUNT + GLOBAL_FEATURE_COUNT
ROW_OUTPUT_COUNT = 3
LOG_RHO_RANGE = 14.0
FREE_RHO = 1e-7  # The rho of a row without bounds. For a free variable it is the proximal weight sigma.
INITIAL_PENALTY_FACTOR = 1e3
MIN_RESIDUAL = 1e-11

# The indices in a policy's `start` vector of the rho outputs for a cold start and for a warm start.
COLD_INEQUALITY, COLD_EQUALITY, WARM_ACTIVE, WARM_INACTIVE = range(4)


@formula
def tanh(v: Any) -> Any:
    """Return a rational approximation of tanh(v), exactly ±1 for |v| >= 3."""
    v = clip(v, -3.0, 3.0)
    return v * (27.0 + v * v) / (27.0 + 9.0 * (v * v))


@formula
def exp(v: Any) -> Any:
    """Return a rational approximation of exp(v), valid for |v| up to about 15."""
    v = (64.0 + v) / (64.0 - v)
    v = v * v
    v = v * v
    v = v * v
    v = v * v
    return v * v


@formula
def compress_feature(feature: Any) -> Any:
    """Map a feature to a network input by a symmetric logarithm, which is linear near zero."""
    one, positive_part, negative_part = np.float32(1.0), clip(feature, 0.0, 1e9), clip(-feature, 0.0, 1e9)
    return np.float32(0.2) * (approximate_log2(one + positive_part) - approximate_log2(one + negative_part))


@formula
def encode_ratio(v: Any) -> Any:
    """Return a feature that `compress_feature` maps to approximately a multiple of log(v)."""
    return v - 1.0 / v


@formula
def _compute_margins(w: Any, y: Any, mu: Any, lower: Any, upper: Any) -> Any:
    """Return a row's signed slack, and the distance of its multiplier from the nearer of zero and `mu`."""
    return clip(clip(w - lower, -1e3, upper - w), -1e3, 1e3), clip(abs(y), 0.0, mu - abs(y))


@formula
def compute_row_features(
    w: Any,
    z: Any,
    dz: Any,
    y: Any,
    previous_y: Any,
    rho: Any,
    mu: Any,
    lower: Any,
    upper: Any,
    inverse_residual_scale: Any,
) -> Any:
    """Return the `ROW_FEATURE_COUNT` features of a row after a round, normalised by `inverse_residual_scale`."""
    slack, multiplier_margin = _compute_margins(w, y, mu, lower, upper)
    return (
        encode_ratio(rho),
        30.0 * (multiplier_margin > 0.0),
        30.0 * (abs(y) >= mu),
        3.0 * inverse_residual_scale * abs(slack),
        3.0 * inverse_residual_scale * multiplier_margin,
        20.0 * inverse_residual_scale * (w - z) * (1.0 - 2.0 * (w - lower < upper - w)),
        20.0 * inverse_residual_scale * abs(w - z),
        20.0 * inverse_residual_scale * abs(rho * dz),
        6.0 * inverse_residual_scale * abs(dz),
        6.0 * inverse_residual_scale * (abs(y) - abs(previous_y)),
    )


@formula
def compute_global_features(primal: Any, dual: Any, dual_primal_ratio: Any, residual_reduction: Any) -> Any:
    """Return the features that all rows share: both residuals, |y| / |z|, and the round's residual reduction."""
    return (
        encode_ratio(1e2 * primal**0.5),
        encode_ratio(1e2 * dual**0.5),
        encode_ratio(dual_primal_ratio),
        encode_ratio(residual_reduction**0.5),
    )


@formula
def update_lstm_cell(input_gate: Any, forget_gate: Any, cell_gate: Any, output_gate: Any, cell: Any) -> Any:
    """Return the next hidden state and cell state from the pre-activations of the four gates."""
    cell = 0.5 * ((1.0 + tanh(forget_gate)) * cell + (1.0 + tanh(input_gate)) * tanh(cell_gate))
    return 0.5 * (1.0 + tanh(output_gate)) * tanh(cell), cell


@formula
def decode_rho(output: Any) -> Any:
    return exp(LOG_RHO_RANGE * tanh(output * (5.0 / LOG_RHO_RANGE)))


@formula
def decode_row_parameters(rho_output: Any, relaxation_output: Any, penalty_output: Any) -> Any:
    """Map a row's network outputs to rho, the relaxation weight and the penalty factor."""
    return decode_rho(rho_output), tanh(relaxation_output), exp(4.0 + 3.0 * tanh(penalty_output))


@formula
def compute_working_penalty(y: Any, penalty_factor: Any) -> Any:
    return (1.0 + abs(y)) * penalty_factor


@formula
def decode_relaxation(output: Any) -> Any:
    """Map a network output to r, where alpha = 1 + r * relaxation_weight lies in (0, 2)."""
    return 0.95 * tanh(output)


@formula
def compute_adaptive_rho(w: Any, y: Any, rho: Any, mu: Any, lower: Any, upper: Any, primal: Any, dual: Any) -> Any:
    """Return the hand-written rule's rho: multiplier over slack, as in an interior-point method, with smoothing."""
    slack, multiplier_margin = _compute_margins(w, y, mu, lower, upper)
    smoothing = (primal * dual) ** 0.5
    target = (multiplier_margin + smoothing) / (abs(slack) + smoothing)
    return clip(clip(target, 1e-2 * rho, 1e2 * rho), 1e-6, 1e6)
