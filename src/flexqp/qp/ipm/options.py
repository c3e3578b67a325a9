"""The tuning constants of the interior-point method. Magnitudes are in scaled units."""

from typing import NamedTuple

from flexqp.qp.termination.stall import StallCriterion


class InteriorPointOptions(NamedTuple):
    max_refinement_iterations: int = 6  # Iterations spent on the accuracy of an iterate that already passes.
    min_rho: float = 1e-20  # For a row without bounds.
    slack_rounding_error: float = 1e-14  # A residual below this fraction of its slack is ignored.

    # The proximal regularisation keeps the factor stable. It falls only as far as the residuals require.
    initial_regularization: float = 1e-9
    min_regularization: float = 1e-18
    max_regularization_reduction: float = 0.01  # Per iteration.
    regularization_error_fraction: float = 3e-3  # The residual that it may cause, relative to the merit.
    max_retry_sigma: float = 1e-7  # Above this, a direction is used even if iterative refinement failed.
    max_regularization_increases: int = 2  # After more, a run without a stall limit switches to extended precision,
    extended_regularization: float = 1e-11  # with at most this regularisation.

    forcing_term: float = 1e-3  # The error allowed in a direction, relative to the residuals that it removes.
    direction_rounding_error: float = 1e-15

    min_boundary_fraction: float = 0.99  # The fraction-to-the-boundary rule: 1 - merit, within these limits.
    max_boundary_fraction: float = 0.9999
    max_correctors: int = 2  # Gondzio's centrality correctors,
    corrector_step_target: float = 0.9  # which are tried while a step is shorter than this.
    corrector_step_factor: float = 1.5  # A corrector aims at the step length factor alpha + increment,
    corrector_step_increment: float = 0.2
    min_corrector_gain: float = 1.02  # and is kept if the product of the step lengths grows by this factor.
    centrality_range: float = 10.0  # It moves products into this factor around the barrier parameter.
    min_barrier_gap_ratio: float = 1e-3  # Products far below the residuals' part of the gap block the steps,
    max_barrier_floor: float = 0.3  # but that floor still lets the barrier parameter fall by this factor.
    second_order_step: float = 0.1  # Mehrotra's second-order term is damped after a shorter predictor step.

    short_step: float = 0.1  # This many consecutive shorter steps mean that the start was too near the boundary.
    max_short_steps: int = 4
    max_recenterings: int = 2
    far_solution_ratio: float = 30.0  # Recentre on x if it has grown by this factor,
    dual_recentering_factor: float = 1e3  # and otherwise raise the multipliers by this one.

    max_warm_start_merit: float = 1e3
    max_warm_start_multiplier: float = 1e6  # Dependent rows would keep a diverged y, which ruins stationarity.
    warm_start_residual_factor: float = 10.0  # A warm start moves inside by this multiple of its residuals,
    min_warm_start_slack: float = 1e-5  # plus this.
    cold_start_equality_rho: float = 1e7
    cold_start_sigma: float = 1e-6

    infeasibility_ratio: float = 1e3  # The support of y over its residual, at which y suggests infeasibility.
    max_primal_norm: float = 1e8  # A larger x with little curvature suggests unboundedness.
    max_ray_curvature: float = 1e-3
    converged_merit: float = 1e-9  # Below this, slow progress is rounding error, so `CONVERGED_STALL` applies.


OPTIONS = InteriorPointOptions()

SHORT_STALL = StallCriterion(window=16, reduction=0.9, min_iterations=0, max_iterations=500)
LONG_STALL = StallCriterion(window=41, reduction=0.9, min_iterations=0, max_iterations=500)
CONVERGED_STALL = StallCriterion(window=9, reduction=0.9, min_iterations=0, max_iterations=500)
