"""The tuning constants of FlexQP. Magnitudes are in scaled units."""

from typing import NamedTuple

from flexqp.qp.termination.stall import StallCriterion


class AdmmOptions(NamedTuple):
    priority_penalty_scale: float = 1e3  # The typical mu = t priority, where multipliers have magnitude one.
    cg_forcing_term: float = 1e-2  # The residual that conjugate gradients may leave, relative to ADMM's own.
    max_refinement_rounds: int = 2  # Rounds spent on the accuracy of an iterate that already passes.
    max_merit: float = 1e100  # A larger residual means that the iteration has diverged.
    min_merit: float = 1e-14  # Keeps the ratio of two merits finite.

    # A factorisation is kept for another round if it should converge sooner than a new one would.
    max_reuse_reduction: float = 0.3  # The last round must have reduced the merit by this factor.
    reuse_round_offset: float = 0.7  # A new factor costs its own work, plus this many rounds,
    max_reuse_rounds: float = 4.0  # and at most this many.
    inherited_step_offset: float = 3.0  # The same in steps, for the factor of the previous solve.
    max_inherited_steps: float = 20.0

    # With a wider range of rho, the factorisation of a singular P often has the wrong inertia.
    polishing_active_rho: float = 1e7
    polishing_inactive_rho: float = 1e-7
    max_polishing_reduction: float = 0.1  # Slower steps on one active set show that its rows are inconsistent.
    max_polishing_steps: int = 16

    near_change_steps: float = 2.0  # Decisions see how many rows would change state in this many steps,
    unsettled_steps: float = 10.0  # and in this many.
    max_steps_per_factorization: float = 64.0  # The largest ratio of work that they see in training.
    max_step_count_factor: int = 2  # The longest round, relative to the policy's sequence of relaxations.
    max_initial_rho_factor: float = 100.0
    max_rounds_before_fallback: int = 40

    # A warm start treats a row as active if its multiplier exceeds these fractions of itself or of the row's slack.
    own_iterate_activity_tolerance: float = 1e-9
    foreign_iterate_activity_tolerance: float = 1e-3  # An interior point has small multipliers everywhere.

    violation_tolerance: float = 1e-7  # For the multipliers of the least-violation problem, which are refined later.
    max_feasibility_residual: float = 0.05  # More, without the objective, means that the violation was not minimal.

    adaptive_equality_rho: float = 1e4  # The minimum for an equality under the hand-written rule.
    frozen_rho_range: float = 1e2  # After a stall, rho is clipped to this factor around |y| / |z|,
    frozen_ratio_range: float = 1e3  # which is itself clipped to this factor around one.
    frozen_equality_factor: float = 1e3
    frozen_relaxation: float = 0.6  # alpha = 1.6, the usual value for ADMM.


OPTIONS = AdmmOptions()

# In rounds. With a fixed rho a round is cheap and converges slowly, so only the count applies.
SHORT_STALL = StallCriterion(window=4, reduction=0.1, min_iterations=0, max_iterations=20)
LONG_STALL = StallCriterion(window=4, reduction=0.7, min_iterations=24, max_iterations=60)
FIXED_RHO_SHORT_STALL = StallCriterion(window=4, reduction=1.0, min_iterations=40, max_iterations=40)
FIXED_RHO_LONG_STALL = StallCriterion(window=4, reduction=1.0, min_iterations=400, max_iterations=400)
