"""Warm steps of exported solvers, timed in C."""

import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flexqp
from benchmarks.cases import read_cases
from benchmarks.check import StackedQP
from benchmarks.exported_solvers import ExportedFlexQP, GeneratedOSQP, Updates
from benchmarks.options import Options
from benchmarks.report import Table
from benchmarks.runners import find_first_error, validate_result
from benchmarks.suites.warm import NOISE_LEVELS, SIZES
from benchmarks.timing import Runner, time_call
from flexqp.families import masses, masses_dynamics

LONG_RUN_STEP_COUNT = 100_000  # For the small masses.
_MPC_SEQUENCES = ("LIPMWALK", "WHLIPBAL", "QUADCMPC")
_FREQUENT_CHECKS = {"check_termination": 5, "adaptive_rho_interval": 25}
OSQP_CONFIGURATIONS: dict[str, tuple[str, dict[str, int]]] = {
    "vectors": ("vectors", {}),
    "vectors, check 5": ("vectors", _FREQUENT_CHECKS),
    "matrices": ("matrices", {}),
    "matrices, check 5": ("matrices", _FREQUENT_CHECKS),
}


def _simulate_masses(problem: flexqp.Problem, k: int, step_count: int, noise: float, seed: int) -> Updates:
    """Return b at each step of a closed loop with additive noise on every state."""
    rng, transition, solver = np.random.default_rng(seed), np.hstack(masses_dynamics(k)), flexqp.Solver(problem)
    table = np.tile(problem.b, (step_count, 1))
    for b in table:
        b[: 2 * k] = transition @ solver.solve().x[: transition.shape[1]] + noise * rng.standard_normal(2 * k)
        solver.update(b=b)
    return {"b": table}


def _read_sequence(options: Options, name: str) -> tuple[flexqp.Problem, Updates]:
    """Return the files of one controller as consecutive steps. A single file gets 1% noise on its cost."""
    cases = read_cases(Options(data=options.data), f"mpc/{name}*.npz")
    first, *others = (qp for _, qp in sorted(cases, key=lambda case: int(re.sub(r"\D", "", case[0]))))
    if not others:
        return first.problem, {"q": first.q * np.random.default_rng(options.seed).normal(1.0, 0.01, (14, first.n))}
    tables = {field: np.array([getattr(qp, field) for qp in others]) for field in "qbh"}
    return first.problem, {field: table for field, table in tables.items() if (table != getattr(first, field)).any()}


def _generate_cases(options: Options) -> Iterator[tuple[str, flexqp.Problem, Updates, int]]:
    """Yield the name, the first problem, the updates, and how many of them all the solvers are compared on."""
    for size, (sizes, step_count) in SIZES.items():
        for noise in NOISE_LEVELS:
            if options.is_selected(case := f"masses/{size}/noise={noise:g}"):
                problem, total_count = (
                    masses(options.seed, **sizes),
                    LONG_RUN_STEP_COUNT if size == "small" else step_count,
                )
                yield case, problem, _simulate_masses(problem, sizes["k"], total_count, noise, options.seed), step_count
    for name in filter(options.is_selected, _MPC_SEQUENCES if options.data else ()):
        problem, updates = _read_sequence(options, name)
        yield name, problem, updates, len(next(iter(updates.values())))


def _replay_in_python(problem: flexqp.Problem, steps: list[dict[str, Any]], settings: dict[str, Any]) -> Any:
    solver = flexqp.Solver(problem, **settings)
    solver.solve()
    seconds, results = time_call(lambda: [solver.update(**changes) or solver.solve() for changes in steps])
    return seconds / len(steps), results


def _create_c_runner(name: str, setup: str, solver: Any, problems: list[StackedQP]) -> Runner:
    def replay() -> tuple[float, Any]:
        seconds, *outcome = solver.library.run_steps(solver.rows[: len(problems)], len(problems))
        return seconds.mean(), outcome

    def validate(outcome: Any) -> str:
        solutions, failure_count = outcome
        if failure_count:
            return f"{failure_count} steps are not optimal"
        return find_first_error(StackedQP.validate_solution, problems, list(map(solver.get_solution, solutions)))

    return Runner(name, setup, replay, validate)


def _describe_export(case: str, solver: ExportedFlexQP, export_seconds: float) -> str:
    """Each step counts with its least time in three identical runs, which removes preemption by the system."""
    runs = [solver.library.run_steps(solver.rows, 0) for _ in range(3)]
    microseconds = 1e6 * np.min([seconds for seconds, _, _ in runs], axis=0)
    sizes = f"{export_seconds:9.1f}{solver.object_size / 1e3:11.0f}{solver.workspace_size / 1e3:14.0f}"
    times = f"{np.median(microseconds):11.1f}{microseconds.max():10.1f}"
    return f"{case:26}{sizes}{microseconds.size:8}{runs[0][2]:13}{times}"


def run_export(options: Options) -> None:
    """a warm step of the exported C solver, against Python and OSQP's generated code; its sizes and worst time"""
    peers, settings, lines = options.select_peers("osqp"), options.get_flexqp_settings(0), []
    table = Table("Python", peers, options, variants=["C"])
    with tempfile.TemporaryDirectory() as root:
        for case, problem, updates, step_count in _generate_cases(options):
            steps = [{name: rows[k] for name, rows in updates.items()} for k in range(step_count)]
            first, *problems = (StackedQP(problem.replace(**changes)) for changes in ({}, *steps))
            seconds, exported = time_call(ExportedFlexQP, first, updates, Path(tempfile.mkdtemp(dir=root)), settings)
            replay = partial(_replay_in_python, problem, steps, settings)
            runners = [
                Runner("Python", "", replay, partial(find_first_error, validate_result, problems)),
                _create_c_runner("C", "", exported, problems),
            ]
            for setup, (mode, keywords) in OSQP_CONFIGURATIONS.items() if peers else ():
                directory = Path(tempfile.mkdtemp(dir=root))
                peer = GeneratedOSQP([first, *problems], list(updates), directory, options, mode, **keywords)
                runners.append(_create_c_runner("osqp", setup, peer, problems))
            table.run(case, runners)
            lines.append(_describe_export(case, exported, seconds))
    for name, label in (("Python", "Python"), *zip(peers, ["OSQP's generated code"], strict=False)):
        ratios = {case: row[name].score / row["C"].score for case, row in table.rows.items() if not row["C"].error}
        print(f"C against {label}:", ", ".join(f"{case} {ratio:.2f}x" for case, ratio in ratios.items()))
    print(f"\n{'':26} export s  object kB  workspace kB   steps  not optimal  median µs  worst µs", *lines, sep="\n")
