"""The backtracking line search, with second-order corrections. It proposes trial points, and evaluates none itself."""

import numpy as np

from flexqp._jit.arrays import unsigned_range
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.elementary import clip
from flexqp._jit.record import Record
from flexqp.nlp.globalization import funnel
from flexqp.nlp.globalization.progress import (
    Progress,
    compute_penalty_reduction,
    measure_current_point,
    measure_trial_point,
)
from flexqp.nlp.optimality import Metrics
from flexqp.nlp.options import FUNNEL, NEGATIVE_CURVATURE
from flexqp.nlp.options import LINE_SEARCH as OPTIONS
from flexqp.nlp.scaling import write_trial_point
from flexqp.nlp.state import State
from flexqp.nlp.step import Step
from flexqp.nlp.subproblem import Subproblem
from flexqp.qp.stepping import solve_active_set_system

# What the search follows. The funnel tests an optimality step, and Armijo's rule on the penalty function the others.
OPTIMALITY_STEP, RESTORATION_STEP, CURVATURE_STEP = range(3)


class LineSearch(Record):
    funnel: funnel.Funnel
    progress: Progress
    step_kind: int
    predicted_reduction: float  # For the full step: of the cost if the funnel tests it, or of the penalty function.
    length: float
    trial_count: int
    correction_count: int  # At the current length.
    uncorrected_violation: float  # Of the trial point before the last correction.


@builder
def create_line_search() -> LineSearch:
    search = LineSearch()
    search.funnel, search.progress = funnel.Funnel(), Progress()
    return search


@kernel
def set_trial_point(search: LineSearch, state: State, length: float) -> None:
    w, step, trial, lower, upper = state.w, state.step, state.trial, state.lower, state.upper
    for j in unsigned_range(0, state.n):
        trial[j] = clip(w[j] + length * step[j], lower[j], upper[j])
    write_trial_point(state, np.float64(0.0))
    search.length, search.trial_count, search.correction_count = length, search.trial_count + 1, 0
    search.uncorrected_violation = np.inf


@kernel
def begin_search(search: LineSearch, state: State, metrics: Metrics, step: Step, is_restoration_step: bool) -> None:
    """Search along the subproblem's step."""
    measure_current_point(search.progress, state)
    funnel.prepare_funnel(search.funnel, search.progress, metrics)
    search.trial_count = 0
    search.step_kind = RESTORATION_STEP if is_restoration_step else OPTIMALITY_STEP
    search.predicted_reduction = max(step.predicted_reduction, 0.0) if is_restoration_step else step.cost_reduction
    set_trial_point(search, state, np.float64(1.0))


@kernel
def begin_curvature_search(search: LineSearch, state: State, curvature: float) -> None:
    """Search in both directions along `state.step`, in which the Hessian has this negative `curvature`."""
    measure_current_point(search.progress, state)
    search.step_kind, search.predicted_reduction, search.trial_count = CURVATURE_STEP, -0.5 * curvature, 0
    weighted_sum = norm = 0.0
    for j in unsigned_range(0, state.n):
        weighted_sum, norm = weighted_sum + abs(state.w[j] * state.step[j]), norm + abs(state.step[j])
    set_trial_point(search, state, max(1.0, weighted_sum / norm))


@kernel
def is_trial_acceptable(search: LineSearch, state: State) -> bool:
    progress, predicted_reduction = search.progress, search.length * search.predicted_reduction
    measure_trial_point(progress, state)
    if search.step_kind == OPTIMALITY_STEP:
        return funnel.is_acceptable(search.funnel, progress, predicted_reduction)
    reduction, error = compute_penalty_reduction(progress, state)
    if search.step_kind == CURVATURE_STEP:
        required = FUNNEL.armijo_fraction * search.length * predicted_reduction
        return reduction >= required + NEGATIVE_CURVATURE.rounding_margin * error
    return reduction >= FUNNEL.armijo_fraction * predicted_reduction - error


@kernel
def finish_search(search: LineSearch) -> None:
    """Call this when the trial point has become the iterate."""
    if search.step_kind == OPTIMALITY_STEP:
        funnel.update_funnel(search.funnel, search.progress, search.length * search.predicted_reduction)


@kernel
def correct_trial_point(search: LineSearch, state: State, subproblem: Subproblem) -> bool:
    """Move the trial point back onto the active rows, while that reduces its violation. Return True if it has moved."""
    violation = search.progress.trial_violation
    if search.correction_count == OPTIONS.max_corrections or not state.jacobian.rows:
        return False
    is_short = search.length < OPTIONS.min_corrected_length and search.step_kind != CURVATURE_STEP
    if is_short or violation > search.uncorrected_violation:
        return False
    search.correction_count, search.uncorrected_violation = search.correction_count + 1, violation
    trial, row_change, correction, nan_accumulator = state.trial, subproblem.row_change, state.scratch, 0.0
    for i in unsigned_range(0, state.row_count):
        row_change[i], correction[i] = state.w[i] + search.length * state.step[i] - trial[i], 0.0
    solve_active_set_system(subproblem.qp.driver, correction, row_change, correction)
    for j in unsigned_range(0, state.n):
        trial[j] = clip(trial[j] + correction[j], state.lower[j], state.upper[j])
        nan_accumulator += 0.0 * correction[j]
    write_trial_point(state, np.float64(0.0))
    return nan_accumulator == 0.0


@kernel
def backtrack(search: LineSearch, state: State) -> bool:
    """Propose the next trial point. Return False if the search has failed."""
    length = OPTIONS.backtracking_factor * search.length
    if search.step_kind == CURVATURE_STEP:
        length = -length
    if search.trial_count >= OPTIONS.max_trials:
        return False
    set_trial_point(search, state, length)
    return True
