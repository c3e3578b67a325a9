"""The paper's experiments: seven solvers on the nine families, then fine-tuning for large problems."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.check import Solution
from benchmarks.options import Options
from benchmarks.paper import traces
from benchmarks.paper.baselines import LEARNED, Variant, VariantSolve, create_initial_policy
from benchmarks.protocol import generate_problems, load_or_train_policy
from benchmarks.suites import large
from flexqp import Policy, Problem
from flexqp.families import FAMILIES

_TUNING_PROBLEM_COUNT = 20
_FINE_TUNING_SIZES = {"portfolio": {"n": 2500, "k": 100}, "svm": {"n": 100, "m": 2500}}
_AXES = {  # For each of a trace's totals: its name, and where the curves are sampled.
    "iterations": np.geomspace(8, 1000, 60),
    "factorisations": np.arange(1, 21),
    "seconds": np.geomspace(1e-5, 1e-2, 60),
}


class Protocol(NamedTuple):
    training_count: int = 500
    test_count: int = 1000
    update_count: int = 400
    fine_tuning_count: int = 100


def train_small_policy(family: str, solver: str, options: Options, protocol: Protocol) -> Policy:
    def train() -> Policy:
        problems = generate_problems(FAMILIES[family], options, 1, protocol.training_count)
        return LEARNED[solver].train(create_initial_policy(), problems, "log_error", protocol.update_count, 0.02)[0]

    return load_or_train_policy(options, f"{family}-{solver}", train)


def _record_traces(family: str, options: Options, protocol: Protocol) -> dict[str, list[np.ndarray]]:
    settings = traces.tune_osqp(
        generate_problems(FAMILIES[family], options, 1, min(_TUNING_PROBLEM_COUNT, protocol.training_count))
    )
    solvers = {"FlexQP, fixed": (Variant(), "fixed"), "FlexQP, by rule": (Variant(), "adaptive")}
    solvers |= {
        name: (variant, train_small_policy(family, name, options, protocol)) for name, variant in LEARNED.items()
    }
    traces_by_solver: dict[str, list[np.ndarray]] = {name: [] for name in ("tuned OSQP", *solvers)}
    for problem in generate_problems(FAMILIES[family], options, 2, protocol.test_count):
        traces_by_solver["tuned OSQP"].append(
            traces.record_trace(problem, traces.iterate_osqp(traces.create_osqp(problem), settings))
        )
        for name, (variant, policy) in solvers.items():
            traces_by_solver[name].append(
                traces.record_trace(problem, traces.iterate_variant(problem, variant, policy))
            )
    print(f"\n{family}; OSQP has {settings}")
    for name, runs in traces_by_solver.items():
        totals = np.array([traces.get_totals_at_target(rows) for rows in runs])
        iterations, factorizations, seconds = np.quantile(totals, 0.5, axis=0, method="lower")
        figures = f"{np.isfinite(totals[:, 0]).mean():9.1%}{iterations:12g}{factorizations:16g}{1e3 * seconds:8.3f}"
        print(f"  {name:20}{figures}{_compute_median_residuals(runs, 0, np.array([25]))[0]:13.0e}", flush=True)
    return traces_by_solver


def _compute_median_residuals(runs: list[np.ndarray], column: int, budgets: np.ndarray) -> np.ndarray:
    return np.median([rows[np.searchsorted(rows[:, column], budgets, "right") - 1, -1] for rows in runs], axis=0)


def _compute_curve(runs: list[np.ndarray], column: int, budgets: np.ndarray) -> np.ndarray:
    """Interpolate between the recorded residuals, except over factorisations, each of which can have several."""
    if column == traces.FACTORIZATIONS:
        return _compute_median_residuals(runs, column, budgets)
    return np.exp(np.median([np.interp(budgets, rows[:, column], np.log(rows[:, -1])) for rows in runs], axis=0))


def _plot_curves(curves: dict[str, dict[str, np.ndarray]], axis: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 7), layout="constrained")
    panels = figure.subplots(3, 3, sharex=True, sharey=True).ravel()
    for panel, (family, by_solver) in zip(panels, curves.items(), strict=False):
        for name, residuals in by_solver.items():
            style = {"color": "black", "linewidth": 2} if name == "ours" else {"linewidth": 1.3}
            panel.plot(_AXES[axis], residuals, "-" if "Deep" in name or name == "ours" else "--", label=name, **style)
        panel.set(title=family, xscale="log", yscale="log", ylim=(1.5e-10, 1.5))
        panel.grid(alpha=0.3)
    if axis == "factorisations":
        panels[0].set_xticks(ticks := [1, 2, 3, 5, 10, 20], map(str, ticks))
    figure.supxlabel(axis.capitalize())
    figure.supylabel("Median residual, relative to the start")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def compare_solvers(options: Options, protocol: Protocol) -> None:
    print("Medians to reach 1e-6 of the first residual, and the residual within 25 iterations.")
    print(f"{'':22}{'reached':>9}{'iterations':>12}{'factorisations':>16}{'ms':>8}{'residual':>13}")
    curves: dict[str, dict[str, dict[str, np.ndarray]]] = {axis: {} for axis in _AXES}
    for family in (name for name in FAMILIES if options.is_selected(f"{name}/small")):
        traces_by_solver = _record_traces(family, options, protocol)
        for column, (axis, budgets) in enumerate(_AXES.items()):
            curves[axis][family] = {
                name: _compute_curve(runs, column, budgets) for name, runs in traces_by_solver.items()
            }
    for axis, by_family in curves.items():
        if options.output and by_family:
            _plot_curves(by_family, axis, options.output / f"paper-{axis}.png")


def _prepare_variant(
    solver: str, policy: Policy, kkt: str, problem: Problem, options: Options
) -> Callable[[], large.Run]:
    """The baselines have no interior-point fallback, so flexqp runs without it too."""

    def run() -> large.Run:
        solve = VariantSolve(LEARNED[solver], problem, policy=policy, kkt=kkt, eps_abs=options.eps, eps_rel=options.eps)
        deadline = time.perf_counter() + options.time_limit
        while solve.take_round() and time.perf_counter() < deadline:
            pass
        x, y = solve.get_best_point()
        return large.Run(Solution(x, np.roll(y, -problem.n)), *solve.get_counts())

    return run


def _fine_tune_policy(
    family: str, solver: str, kkt: str, initial_policy: Policy, options: Options, protocol: Protocol
) -> Policy:
    """Train for five epochs. At this size, each update has one problem."""
    problems = generate_problems(
        partial(FAMILIES[family], **_FINE_TUNING_SIZES[family]), options, 1, protocol.fine_tuning_count
    )
    policy, seconds = LEARNED[solver].train(
        initial_policy, problems, "residual", 5 * protocol.fine_tuning_count, 0.005, kkt == "cg"
    )
    print(f"  Fine-tuning took {seconds:.0f} CPU seconds.")
    return policy


def compare_fine_tuning(options: Options, protocol: Protocol) -> None:
    print(f"\nMeans over 3 problems of 10,000 variables.\n{large.HEADING}")
    for family in (name for name in _FINE_TUNING_SIZES if options.is_selected(f"{name}/large")):
        for solver, kkt in itertools.product(("ours", "Deep OSQP"), ("auto", "cg")):
            small, label = train_small_policy(family, solver, options, protocol), f"{family}, {solver}, {kkt}"
            tune = partial(_fine_tune_policy, family, solver, kkt, small, options, protocol)
            for stage, policy in (
                ("small", small),
                ("fine-tuned", load_or_train_policy(options, f"{family}-{solver}-{kkt}", tune)),
            ):
                prepare = partial(_prepare_variant, solver, policy, kkt)
                large.print_measurements(f"{label}, {stage}", large.PAPER_SIZES[family], prepare, options)
