"""Time several solvers on one case, interleaved, so that a drift in the machine's speed affects them equally."""

import gc
import math
import resource
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from numba.core import event

ROUND_COUNT = 5
SLOW_SOLVE_SECONDS = 5.0  # After a valid solve of this duration, a solver's other configurations are skipped.


@dataclass
class Runner:
    """One configuration of one solver on one case."""

    solver: str
    setup: str
    run: Callable[[], tuple[float, Any]]
    """Solves once, and returns the duration in seconds and the outcome."""
    validate: Callable[[Any], str]
    """Returns the error message for an outcome, or "" if it is valid."""
    seconds: float = math.inf
    """The minimum duration so far."""
    outcome: Any = None
    error: str = ""

    @property
    def score(self) -> float:
        """The minimum duration, or infinity if the outcome is invalid."""
        return math.inf if self.error else self.seconds


def time_call(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Return the wall time of `call(*arguments)` in seconds, and its result."""
    start = time.perf_counter()
    outcome = call(*arguments)
    return time.perf_counter() - start, outcome


def get_peak_megabytes() -> float:
    """Return the peak resident memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _run_and_validate(runner: Runner) -> None:
    with event.install_recorder("numba:compiler_lock") as compiler_events:
        runner.seconds, runner.outcome = runner.run()
    if compiler_events.buffer:
        runner.outcome = None  # Release it, so that it does not count towards the peak memory.
        runner.seconds, runner.outcome = runner.run()
    runner.error = runner.validate(runner.outcome)


def _repeat_runs(runner: Runner, seconds: float) -> None:
    end = time.perf_counter() + seconds
    while True:
        runner.seconds = min(runner.seconds, runner.run()[0])
        if time.perf_counter() >= end:
            return


def compare_solvers(candidates: Iterable[Runner], budget: float) -> dict[str, Runner]:
    """Return the fastest valid configuration of each solver, timed for about `budget` seconds of repetitions."""
    runners: list[Runner] = []
    for candidate in candidates:
        if not any(
            runner.solver == candidate.solver and SLOW_SOLVE_SECONDS < runner.score < math.inf for runner in runners
        ):
            _run_and_validate(candidate)
            runners.append(candidate)

    def get_fastest(solver: str) -> Runner:
        return min((runner for runner in runners if runner.solver == solver), key=lambda runner: runner.score)

    gc.disable()
    try:
        for round_number in range(1, ROUND_COUNT + 1):
            for runner in runners:
                # Cache misses dominate the first run of a short solve, so all short solves are repeated.
                is_competitive = runner.score <= 1.5 * get_fastest(runner.solver).score or (
                    round_number == 1 and runner.score < 0.01
                )
                if is_competitive and runner.score * round_number <= 3 * budget:
                    _repeat_runs(runner, budget / ROUND_COUNT)
    finally:
        gc.enable()
    return {runner.solver: get_fastest(runner.solver) for runner in runners}
