"""The tuning constants of SQP, with one record for each mechanism. Magnitudes are in scaled units."""

from typing import NamedTuple


class TerminationOptions(NamedTuple):
    rounding_error: float = 1e-14  # No residual has to be smaller than this fraction of its terms.
    large_multiplier_term: float = 100.0  # Relative to the gradient. The rounding error of larger terms
    max_cancellation_error: float = 5.0  # excuses at most this multiple of the tolerance.
    relative_test_exponent: float = 2 / 3  # The scale-invariant test has the tolerance to this power,
    max_refinement_iterations: int = 25  # and gets this many iterations after the absolute test has passed.
    infinity: float = 1e20  # An unbounded problem passes this with both x and the objective.
    infeasibility_margin: float = 10.0  # A violation within this factor of the tolerance is no evidence of a conflict.
    infeasibility_tolerance: float = 1e-4  # On the relative change of the violation that a step of length |x| predicts.


class StallOptions(NamedTuple):
    window: int = 50  # Iterations without progress, which is
    error_reduction: float = 0.5  # this reduction of the least optimality error,
    violation_reduction: float = 0.98  # this reduction of the violation,
    cost_change: float = 1e-4  # or this relative change of the cost.
    max_failed_steps: int = 4  # In a row, that do not move x,
    negligible_reduction: float = 1e-9  # or in restoration predict only this relative reduction of the violation.
    max_inexact_steps: int = 5  # After this many iterations without progress, the subproblems are solved exactly.
    max_retries: int = 3  # From the best feasible point, after a stall or a failed restoration.


class SubproblemOptions(NamedTuple):
    # The QP's residual, relative to its step, is proportional to the error, which preserves quadratic convergence.
    max_forcing_term: float = 0.1
    real_time_forcing_term: float = 1e-3  # No later iteration corrects the step,
    max_real_time_iterations: int = 4  # unless rows conflict.
    interior_point_factor: float = 1e-2  # On the squared forcing term, for the residual of the interior-point method.
    tolerance: float = 2e-10  # The QP's own, for a step that is too short to judge by its length.
    penalty_margin: float = 1.5  # Of the penalties in the predicted reduction, over the multipliers.
    max_gap_fraction: float = 0.5  # Of the predicted reduction.
    max_residual_fraction: float = 0.3  # The same for the reduction that the dual residual still promises,
    dual_residual_reduction: float = 0.5  # unless that residual has decreased by this factor.
    max_objective_residual: float = 1e-3  # Relative to the objective's gradient, which high penalties can hide.
    saturation: float = 0.999  # A multiplier at this fraction of its penalty belongs to a violated row,
    negligible_violation: float = 0.5  # unless the violation is below this fraction of the tolerance.

    # A trust region on the step, relative to 1 + |x|, which is enforced by raising the shift.
    max_step: float = 100.0
    max_shifted_step: float = 5.0  # A Hessian that needs a shift is trusted less.
    min_curvature_fraction: float = 0.1  # Of the linear term. With more, the Hessian is what bounds the step.
    short_step: float = 0.02  # Below it, the active set is assumed to be final.
    max_scale_drift: float = 2.0  # After steps of this total length, the QP is equilibrated again.


class RegularizationOptions(NamedTuple):
    """P = H + shift * diagonal, where the diagonal makes P diagonally dominant at shift 1."""

    initial_shift: float = 0.1
    min_shift: float = 1e-2  # A smaller shift is dropped, and is tried again first if one is needed.
    max_shift: float = 1e12
    increase_factor: float = 10.0  # After wrong inertia or a failed line search.
    update_factor: float = 4.0  # Down after a full step. Up after one outside the trust region, or of a length below
    short_step_length: float = 0.3
    damping: float = 0.01  # The diagonal's part for every variable, relative to the gradient.
    typical_step: float = 0.1  # Relative to |x|, where that is above 1.
    active_bound_step: float = 0.1  # The expected step of a variable at an active bound, relative to a free one.


class NegativeCurvatureOptions(NamedTuple):
    inverse_iterations: int = 40
    min_curvature: float = 1e-6  # Relative to the regularisation diagonal.
    rounding_margin: float = 100.0  # The reduction must exceed this multiple of its rounding error.


class LineSearchOptions(NamedTuple):
    backtracking_factor: float = 0.5
    max_trials: int = 20
    max_corrections: int = 3  # Second-order corrections of a trial point,
    min_corrected_length: float = 0.2  # if the step length is at least this.
    bound_offset: float = 1e-8  # Derivatives that are not finite on a bound are taken this far inside it.


class FunnelOptions(NamedTuple):
    initial_width: float = 2.0  # Relative to |x|,
    initial_margin: float = 1.25  # or to the violation if that is larger.
    min_width: float = 1e-4  # Relative to |x|, with which the error of an inexact step grows.
    retry_fraction: float = 0.5  # Of the violation at which restoration failed, for the width of a retry.
    armijo_fraction: float = 1e-2
    h_type_fraction: float = 0.9999  # Of the width. An h-type step must end within it.
    contraction: float = 0.2  # The fraction of its distance from the new violation by which the width then falls.


class PenaltyOptions(NamedTuple):
    initial_factor: float = 10.0  # On the objective's gradient,
    warm_margin: float = 3.0  # or this factor on the initial multipliers,
    conflict_factor: float = 1e2  # up to this factor on the former. It also applies once the rows conflict.
    growth_factor: float = 10.0
    max_factor: float = 1e14  # On the initial value.
    initial_inequality_factor: float = 1e-4  # On the inequalities, while the equalities are being satisfied first.
    inequality_growth_factor: float = 100.0
    infinite_priority: float = 1e3  # The finite weight that stands for it, which may then be squared and cubed.

    # Steering: the penalty rises if a step predicts too little reduction, or does not reduce the violation.
    min_reduction_fraction: float = 0.4  # Of the penalty term that the step leaves.
    max_violation_growth: float = 2.0  # In one step.
    max_unproductive_steps: int = 3  # In a row, whose linearisation leaves
    unproductive_fraction: float = 0.99  # this fraction of the violation.
    blocked_reduction_fraction: float = 1e-6  # With less, the point may be a saddle point of the violation.

    # Restoration follows this many increases at infeasible points,
    max_increases: int = 5
    objective_tolerance: float = 1e-4  # once the objective has converged to this relative stationarity,
    max_objective_steps: int = 12  # or has had this many steps,
    max_resumed_objective_steps: int = 4  # or this many in a resumed solve.
    restored_violation: float = 1e-2  # It ends at this fraction of its initial violation,
    restored_factor: float = 1e3  # and the penalty then starts at this factor on the objective's gradient.


TERMINATION = TerminationOptions()
STALL = StallOptions()
SUBPROBLEM = SubproblemOptions()
REGULARIZATION = RegularizationOptions()
NEGATIVE_CURVATURE = NegativeCurvatureOptions()
LINE_SEARCH = LineSearchOptions()
FUNNEL = FunnelOptions()
PENALTY = PenaltyOptions()
