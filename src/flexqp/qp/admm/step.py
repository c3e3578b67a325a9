"""The arithmetic of FlexQP's step, written once for the compiled solver and for JAX.

A round works in differences from its first point (w0, y0), whose residuals are exact. So a step is one linear solve
with no matrix product, and each round corrects the rounding error of the previous one.
"""

from typing import Any

from flexqp._jit.decorators import formula
from flexqp._jit.elementary import clip
from flexqp.policy.formulas import MIN_RESIDUAL

_MIN_MEAN_SQUARE = 1e-4  # Keeps |y| / |z| near one while both are near zero.
_SLOW_REDUCTION = 0.6  # A round that reduces the merit by less suggests a conflict.


@formula
def compute_row_rhs(z: Any, y: Any, w0: Any, y0: Any, inverse_rho: Any) -> Any:
    """Return a row's right-hand side in the system of `kkt_system`."""
    return (z - w0) - (y - y0) * inverse_rho


@formula
def update_row(w: Any, z: Any, y: Any, rho: Any, inverse_rho: Any, alpha: Any, mu: Any, lower: Any, upper: Any) -> Any:
    """Return the next (z, y): relax by alpha, then apply the proximal map of (mu / rho) dist(., [lower, upper])."""
    v = z + alpha * (w - z) + y * inverse_rho
    # Bounding y avoids forming mu / rho, so a hard row (mu = inf) needs no branch.
    y = clip(rho * (v - clip(v, lower, upper)), -mu, mu)
    return v - y * inverse_rho, y


@formula
def compute_residual_norms(primal_squares: Any, dual_squares: Any, y_squares: Any, z_squares: Any, count: Any) -> Any:
    """Return (primal residual, dual residual, |y| / |z|, merit) from sums of squares over `count` constrained rows."""
    primal, dual = primal_squares**0.5 + MIN_RESIDUAL, dual_squares**0.5 + MIN_RESIDUAL
    y_mean, z_mean = y_squares / (count + 1.0), z_squares / (count + 1.0)
    merit = (primal_squares + dual_squares / (1.0 + y_mean)) ** 0.5
    return primal, dual, ((y_mean + _MIN_MEAN_SQUARE) / (z_mean + _MIN_MEAN_SQUARE)) ** 0.5, merit


@formula
def should_use_priority_penalties(is_saturated: Any, merit_reduction: Any) -> Any:
    """Return True if a hard row has reached its working penalty, or if the last round made little progress."""
    return is_saturated | (merit_reduction > _SLOW_REDUCTION)
