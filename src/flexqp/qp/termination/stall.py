"""Stall detection, for every method."""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.record import Record

MAX_WINDOW = 64


class StallCriterion(NamedTuple):
    """A run has stalled if its best merit did not fall by the factor `reduction` over the last `window` iterations."""

    window: int  # Less than `MAX_WINDOW`.
    reduction: float
    min_iterations: int  # No run stalls before this many iterations,
    max_iterations: int  # and every run stalls after this many.


class StallDetector(Record):
    history: Vector  # A ring buffer of the best merit after each iteration.
    iteration_count: int
    best_merit: float


@builder
def create_stall_detector() -> StallDetector:
    detector = StallDetector()
    detector.history = np.empty(MAX_WINDOW)
    reset_stall_detector(detector)
    return detector


@kernel
def reset_stall_detector(detector: StallDetector) -> None:
    detector.iteration_count, detector.best_merit = 0, np.inf


@kernel
def record_merit(detector: StallDetector, merit: float) -> None:
    detector.best_merit = min(detector.best_merit, merit)
    detector.iteration_count += 1
    detector.history[detector.iteration_count % MAX_WINDOW] = detector.best_merit


@kernel
def compute_window_reduction(detector: StallDetector, window: int) -> float:
    """Return the factor on the best merit over the last `window` iterations, or zero if there were not that many."""
    count = detector.iteration_count
    if count <= window:
        return 0.0
    earlier_merit = detector.history[(count - window) % MAX_WINDOW]
    return detector.best_merit / earlier_merit if detector.best_merit < earlier_merit else 1.0


@kernel
def has_stalled(detector: StallDetector, criterion: StallCriterion) -> bool:
    count = detector.iteration_count
    if count >= criterion.max_iterations:
        return True
    return (
        count >= criterion.min_iterations
        and compute_window_reduction(detector, criterion.window) >= criterion.reduction
    )
