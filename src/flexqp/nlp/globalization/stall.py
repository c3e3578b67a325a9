"""The detection of a lack of progress."""

import numpy as np

from flexqp._jit.decorators import kernel
from flexqp._jit.record import Record
from flexqp.nlp.options import STALL as OPTIONS


class StallDetector(Record):
    least_error: float
    cost: float  # At the last iterate that made progress.
    violation: float
    idle_count: int  # The iterations since then.
    failed_step_count: int  # Consecutive steps that did not move x.
    is_stalled: bool


@kernel
def reset_stall_detector(detector: StallDetector) -> None:
    detector.least_error = detector.cost = detector.violation = np.inf
    detector.idle_count, detector.failed_step_count, detector.is_stalled = 0, 0, False


@kernel
def record_iterate(detector: StallDetector, error: float, cost: float, violation: float, has_moved: bool) -> None:
    """Progress is a reduction of the least optimality `error` or of the `violation`, or a change of the `cost`."""
    has_less_error = error < OPTIONS.error_reduction * detector.least_error
    has_new_cost = abs(cost - detector.cost) > OPTIONS.cost_change * abs(cost)
    detector.idle_count += 1
    if has_less_error or has_new_cost or violation < OPTIONS.violation_reduction * detector.violation:
        detector.cost, detector.violation, detector.idle_count = cost, min(violation, detector.violation), 0
    detector.least_error = error if has_less_error else detector.least_error
    detector.failed_step_count = 0 if has_moved or has_less_error else detector.failed_step_count + 1
    detector.is_stalled |= detector.idle_count > OPTIONS.window or detector.failed_step_count > OPTIONS.max_failed_steps
