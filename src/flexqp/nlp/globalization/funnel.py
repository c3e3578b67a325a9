"""The funnel method of Kiessling, Leyffer and Vanaret, which decides whether a trial point is progress.

The width of the funnel bounds the violation. A step that predicts enough reduction of the cost must achieve a fraction
of it (f-type). Any other step must end strictly inside the funnel, which then contracts (h-type).
"""

import numpy as np

from flexqp._jit.decorators import kernel
from flexqp._jit.record import Record
from flexqp.nlp.globalization.progress import Progress
from flexqp.nlp.optimality import Metrics
from flexqp.nlp.options import FUNNEL as OPTIONS


class Funnel(Record):
    width: float  # Infinite until a search sets it for the current measure of the violation.
    max_width: float  # Finite once a solve has had to return to a feasible point.
    cost_unit: float  # It makes the switching condition independent of the units of the objective.


@kernel
def prepare_funnel(funnel: Funnel, progress: Progress, metrics: Metrics) -> None:
    funnel.cost_unit = metrics.gradient_norm
    funnel.width = max(funnel.width, OPTIONS.min_width * metrics.x_norm)
    if funnel.width == np.inf:
        funnel.width = max(OPTIONS.initial_width * metrics.x_norm, OPTIONS.initial_margin * progress.violation)
    funnel.width = min(funnel.width, funnel.max_width)


@kernel
def _is_f_type(funnel: Funnel, progress: Progress, cost_reduction: float) -> bool:
    """Return True if the predicted `cost_reduction` meets the switching condition."""
    return cost_reduction >= funnel.cost_unit * progress.violation**2


@kernel
def is_acceptable(funnel: Funnel, progress: Progress, cost_reduction: float) -> bool:
    """Test the trial point in `progress`, for which the subproblem predicts `cost_reduction`."""
    violation = progress.trial_violation - progress.violation_error
    if violation > max(funnel.width, progress.violation):
        return False
    if _is_f_type(funnel, progress, cost_reduction):
        return progress.trial_cost <= progress.cost - OPTIONS.armijo_fraction * cost_reduction + progress.cost_error
    return violation <= OPTIONS.h_type_fraction * max(funnel.width, progress.violation)


@kernel
def update_funnel(funnel: Funnel, progress: Progress, cost_reduction: float) -> None:
    """Contract the funnel towards the accepted trial point, if its step is h-type."""
    if not _is_f_type(funnel, progress, cost_reduction):
        funnel.width -= OPTIONS.contraction * max(funnel.width - progress.trial_violation, 0.0)
