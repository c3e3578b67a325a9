"""The cost model against the clock. The model selects the back end and the trained weights, so it must be accurate."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from typing import Any

from benchmarks import unseen_families
from benchmarks.cases import generate_cases, read_cases
from benchmarks.options import Options
from flexqp import Problem, Solver
from flexqp.learn.evaluation import solve_and_estimate_work

_SETTINGS: dict[str, dict[str, Any]] = {
    "learned": {"policy": "default"},
    "adaptive": {"policy": "adaptive"},
    "interior": {"method": "interior"},
}
_MIN_REPEAT_COUNT = 2


def _measure_solve(problem: Problem, settings: dict[str, Any], budget: float) -> tuple[float, float]:
    """Return the least CPU seconds of a cold `solve`, without set-up, and the modelled seconds."""
    _, work = solve_and_estimate_work(Solver(problem, **settings))
    seconds, end_time = math.inf, time.perf_counter() + budget
    for repeat in itertools.count():
        if repeat >= _MIN_REPEAT_COUNT and time.perf_counter() >= end_time:
            break
        solver = Solver(problem, **settings)
        start_time = time.thread_time()
        solver.solve()
        seconds = min(seconds, time.thread_time() - start_time)
    return seconds, 1e-9 * work


def _format_distribution(ratios: list[float]) -> str:
    spread = math.exp(statistics.pstdev(map(math.log, ratios)))
    mean = statistics.geometric_mean(ratios)
    return f"geometric mean {mean:.2f}, geometric deviation {spread:.2f}, range {min(ratios):.2f} to {max(ratios):.2f}"


def run_cost_model(options: Options) -> None:
    """measured over modelled time on the families and (with --data) the Maros-Meszaros files"""
    sources = [generate_cases(options), generate_cases(options, unseen_families.FAMILIES, unseen_families.LARGE)]
    sources += [read_cases(options, "maros_meszaros/*.mat")] if options.data else []
    ratios = defaultdict(list)
    print(f"{'measured ms, and over modelled':32}", *(f"{name:>17}" for name in _SETTINGS))
    for case, qp in itertools.chain(*sources):
        cells = []
        for name, settings in _SETTINGS.items():
            settings = options.get_flexqp_settings(qp.n) | settings
            seconds, modelled_seconds = _measure_solve(qp.problem, settings, options.budget)
            ratios[name].append(seconds / modelled_seconds)
            cells.append(f"{1e3 * seconds:11.3f}{ratios[name][-1]:6.2f}")
        print(f"{case:32}", *cells, flush=True)
    if not ratios:
        raise SystemExit(f"No case matches {options.only!r}.")
    for name, values in ratios.items():
        print(f"{name}: {_format_distribution(values)}")
    errors = [learned / adaptive for learned, adaptive in zip(ratios["learned"], ratios["adaptive"], strict=True)]
    print(f"measured over modelled speed-up of one policy against the other: {_format_distribution(errors)}")
