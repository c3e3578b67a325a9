"""The two measures of progress. The subproblem models cost + penalty_parameter * violation."""

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import kernel
from flexqp._jit.record import Record
from flexqp.nlp.options import TERMINATION
from flexqp.nlp.state import State, compute_violation


class Progress(Record):
    cost: float  # The objective and the penalties of the soft rows. It is zero during restoration.
    violation: float  # The weighted l1 violation of the hard rows.
    cost_error: float  # Bounds on the rounding errors of the two.
    violation_error: float
    trial_cost: float
    trial_violation: float


@kernel
def _compute_measures(state: State, w: Vector, objective: float) -> tuple[float, float]:
    penalty, soft_penalty, lower, upper = state.row_penalty, state.soft_penalty, state.lower, state.upper
    soft_sum = hard_sum = 0.0
    for i in unsigned_range(state.n, state.row_count):
        term, is_hard = penalty[i] * compute_violation(w[i], lower[i], upper[i]), soft_penalty[i] == np.inf
        soft_sum, hard_sum = soft_sum + (0.0 if is_hard else term), hard_sum + (term if is_hard else 0.0)
    return state.objective_weight * (objective + soft_sum), hard_sum / state.penalty_parameter


@kernel
def measure_current_point(progress: Progress, state: State) -> None:
    progress.cost, progress.violation = _compute_measures(state, state.w, state.objective)
    penalty, soft_penalty, w, row_size = state.row_penalty, state.soft_penalty, state.w, state.row_size
    soft_sum, hard_sum = abs(state.objective), 0.0
    for i in unsigned_range(state.n, state.row_count):
        term, is_hard = penalty[i] * (abs(w[i]) + row_size[i]), soft_penalty[i] == np.inf
        soft_sum, hard_sum = soft_sum + (0.0 if is_hard else term), hard_sum + (term if is_hard else 0.0)
    progress.cost_error = TERMINATION.rounding_error * state.objective_weight * soft_sum
    progress.violation_error = TERMINATION.rounding_error * hard_sum / state.penalty_parameter


@kernel
def measure_trial_point(progress: Progress, state: State) -> None:
    progress.trial_cost, progress.trial_violation = _compute_measures(state, state.trial, state.trial_objective)


@kernel
def compute_penalty_reduction(progress: Progress, state: State) -> tuple[float, float]:
    """Return the reduction of the l1 penalty function at the trial point, and a bound on its rounding error."""
    parameter = state.penalty_parameter
    reduction = progress.cost - progress.trial_cost + parameter * (progress.violation - progress.trial_violation)
    return reduction, progress.cost_error + parameter * progress.violation_error
