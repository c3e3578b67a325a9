"""The best iterate of a solve, and the decision of when an iterate is worth testing."""

from typing import NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import builder, kernel
from flexqp._jit.record import Record
from flexqp.data.standard_form import StandardForm
from flexqp.data.vectors import copy_vector, create_filled
from flexqp.qp.termination.optimality import (
    OptimalityCheck,
    check_optimality,
    create_optimality_check,
    get_worst_error,
)


class MonitorOptions(NamedTuple):
    initial_threshold_factor: float = 3.0  # The merit at which a method expects to pass, in tolerances.
    check_margin: float = 10.0  # Iterates are tested from this multiple of that threshold.
    threshold_safety_factor: float = 0.7  # After a test, the threshold becomes this fraction of the merit that passes,
    max_threshold_reduction: float = 1e-3  # but it falls by at most this factor,
    min_threshold: float = 1e-14  # and never below the rounding error.
    tested_score_factor: float = 1e-20  # Ranks tested iterates before those that are known only by their merit.


OPTIONS = MonitorOptions()


class Monitor(Record):
    check: OptimalityCheck
    x: Vector  # The best iterate, in the user's units.
    y: Vector
    score: float  # Lower is better. It is negative if the best iterate passed the optimality test.
    is_best_checked: bool  # Whether `check` holds the results for the best iterate.
    termination_check_threshold: float
    refinement_count: int  # The iterates since one first passed.
    merit: float  # Of the last iterate.
    iterate_count: int


@builder
def create_monitor(n: int, row_count: int) -> Monitor:
    monitor, zero = Monitor(), np.float64(0.0)
    monitor.check = create_optimality_check(n, row_count)
    monitor.x, monitor.y = create_filled(n, zero), create_filled(row_count, zero)
    return monitor


@kernel
def reset_check_threshold(monitor: Monitor) -> None:
    monitor.refinement_count = 0
    tolerance = max(monitor.check.eps_abs, monitor.check.eps_rel)
    monitor.termination_check_threshold = OPTIONS.initial_threshold_factor * tolerance


@kernel
def reset_monitor(monitor: Monitor) -> None:
    """Let any iterate replace the best one, because the problem or the tolerances have changed."""
    monitor.score, monitor.is_best_checked = np.inf, False
    reset_check_threshold(monitor)


@kernel
def set_tolerances(monitor: Monitor, eps_abs: float, eps_rel: float) -> None:
    monitor.check.eps_abs, monitor.check.eps_rel = eps_abs, eps_rel
    reset_monitor(monitor)


@kernel
def set_elastic_mode(monitor: Monitor, is_elastic: bool) -> None:
    """Choose whether iterates are tested with `check.elastic_penalty`, or with the penalties of the problem."""
    if is_elastic != monitor.check.is_elastic:
        monitor.check.is_elastic = is_elastic
        reset_monitor(monitor)


@kernel
def disable_elastic_mode(monitor: Monitor) -> None:
    """Test against the problem itself. A best iterate of the elastic problem stays, as a starting point only."""
    if monitor.check.is_elastic:
        monitor.check.is_elastic = monitor.is_best_checked = False
        monitor.score = max(monitor.score, 1.0)
    reset_check_threshold(monitor)


@kernel
def has_passed(monitor: Monitor) -> bool:
    """Return True if the best iterate meets the tolerances on feasibility, stationarity and the gap."""
    return monitor.score < 0.0


@kernel
def set_best_iterate(monitor: Monitor, x: Vector, y: Vector) -> None:
    for j in unsigned_range(0, monitor.x.size):
        monitor.x[j] = x[j]
    copy_vector(y, monitor.y)
    monitor.is_best_checked = False


@kernel
def check_best_iterate(monitor: Monitor, problem: StandardForm) -> None:
    """Make `monitor.check` hold the best iterate and its errors."""
    if not monitor.is_best_checked:
        copy_vector(monitor.x, monitor.check.point.w)
        copy_vector(monitor.y, monitor.check.point.y)
        check_optimality(problem, monitor.check)
        monitor.is_best_checked = True


@kernel
def recheck_best_iterate(monitor: Monitor, problem: StandardForm) -> None:
    """Like `check_best_iterate`, for a `problem` that may differ from the one of the last check."""
    monitor.is_best_checked = False
    check_best_iterate(monitor, problem)


@kernel
def update_best_and_check_termination(
    monitor: Monitor, problem: StandardForm, merit: float, max_refinements: int
) -> bool:
    """Consider the iterate in `monitor.check.point`, whose scaled residual norm is `merit`.

    Returns True once an iterate passes every test, or `max_refinements` iterates after the first that `has_passed`.
    """
    check, threshold = monitor.check, monitor.termination_check_threshold
    monitor.merit = score = merit
    monitor.iterate_count += 1
    is_checked = merit < OPTIONS.check_margin * threshold or monitor.refinement_count > 0
    is_accurate = False
    if is_checked:
        check_optimality(problem, check)
        worst_error = get_worst_error(check)
        is_accurate = worst_error <= 1.0
        if not is_accurate:
            estimate = min(OPTIONS.threshold_safety_factor * merit / worst_error, threshold)
            min_threshold = max(OPTIONS.max_threshold_reduction * threshold, OPTIONS.min_threshold)
            monitor.termination_check_threshold = max(estimate, min_threshold)
        score = OPTIONS.tested_score_factor * check.error
        if check.error <= 1.0:
            score = -1.0 / worst_error - OPTIONS.tested_score_factor
        elif merit > 0.0:
            score = min(merit, score)
    monitor.is_best_checked = False
    if score < monitor.score:
        set_best_iterate(monitor, check.point.w, check.point.y)
        monitor.score, monitor.is_best_checked = score, is_checked
    monitor.refinement_count += has_passed(monitor)
    return is_accurate or monitor.refinement_count > max_refinements
