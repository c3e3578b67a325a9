"""Inverse kinematics with task priorities, by `update` and `solve`, against DAQP's `break_points`."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import daqp
import numpy as np
import scipy.optimize

import flexqp
from benchmarks.applied_families import (
    TASK_PRIORITIES,
    KinematicsStep,
    create_prioritized_ik,
    generate_kinematics_steps,
)
from benchmarks.check import TOLERANCE
from benchmarks.options import Options
from benchmarks.report import Table
from benchmarks.runners import find_first_error
from benchmarks.timing import Runner

JOINT_COUNTS = (7, 20, 40)
STEP_COUNT = 2000
_LATENCY_REPLAY_COUNT = 3

Replay = Callable[[], tuple[np.ndarray, list[Any]]]
"""Runs all steps on a new solver, and returns the duration and the outcome of each."""


def _replay_flexqp(steps: Sequence[KinematicsStep], options: Options) -> tuple[np.ndarray, list[Any]]:
    solver = flexqp.Solver(create_prioritized_ik(steps[0]), **options.get_flexqp_settings(steps[0].lb.size))
    solver.solve()
    durations, results = np.empty(len(steps)), []
    for index, (jacobian, velocity, lb, ub) in enumerate(steps):
        start_time = time.perf_counter()
        solver.update(A=jacobian, b=velocity, lb=lb, ub=ub)
        result = solver.solve()
        durations[index] = time.perf_counter() - start_time
        results.append(result)
    return durations, results


def _replay_daqp(steps: Sequence[KinematicsStep], is_warm: bool) -> tuple[np.ndarray, list[Any]]:
    """The bounds are the hard level, and each task is one further level. Stacking the limits is not timed."""
    n = steps[0].lb.size
    H, f, sense = np.eye(n), np.zeros(n), np.zeros(n + TASK_PRIORITIES.size, np.intc)
    break_points = np.arange(n, sense.size + 1, 3, dtype=np.intc)
    data = [(jacobian, np.r_[ub, velocity], np.r_[lb, velocity]) for jacobian, velocity, lb, ub in steps]
    model = daqp.Model()
    model.setup(H, f, *data[0], sense.copy(), break_points)
    model.solve()
    durations, outcomes = np.empty(len(steps)), []
    for index, (A, upper, lower) in enumerate(data):
        start_time = time.perf_counter()
        if is_warm:
            model.update(None, None, A, upper, lower)
            outcome = model.solve()
        else:
            outcome = daqp.solve(H, f, A, upper, lower, sense, break_points)
        durations[index] = time.perf_counter() - start_time
        outcomes.append((np.array(outcome[0]), outcome[2]))
    return durations, outcomes


def solve_lexicographic_lp(step: KinematicsStep) -> np.ndarray:
    """Return the least l1 violation of the rows of infinite priority, and then the least weighted one of the others."""
    n, m = step.lb.size, step.velocity.size
    A = np.c_[step.jacobian, np.eye(m), -np.eye(m)]
    bounds = np.c_[np.r_[step.lb, np.zeros(2 * m)], np.r_[step.ub, np.full(2 * m, np.inf)]]
    first_cost, second_cost = (np.r_[np.zeros(n), weights, weights] for weights in _get_level_weights())
    tolerances = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    solve = partial(scipy.optimize.linprog, A_eq=A, b_eq=step.velocity, bounds=bounds, options=tolerances)
    first = solve(first_cost).fun
    return np.array([first, solve(second_cost, first_cost[None], [first + 1e-12]).fun], float)


def _get_level_weights() -> np.ndarray:
    is_infinite = np.isinf(TASK_PRIORITIES)
    return np.array([is_infinite, np.where(is_infinite, 0.0, TASK_PRIORITIES)])


def validate_priorities(step: KinematicsStep, result: flexqp.Result) -> str:
    """Return an error message unless `result` has the status and the violations of the lexicographic LP."""
    expected = solve_lexicographic_lp(step)
    if result.status != "infeasible" and (result.status != "optimal" or expected.sum() > TOLERANCE):
        return str(result.status)
    if (abs(result.x - result.x.clip(step.lb, step.ub)) > 1e-7).any():
        return "a bound is violated"
    violations = _get_level_weights() @ abs(step.jacobian @ result.x - step.velocity)
    errors = abs(violations - expected) / np.maximum(1.0, expected)
    return "" if (errors <= TOLERANCE).all() else f"violation errors {errors[0]:.0e} and {errors[1]:.0e}"


def _validate_daqp(step: KinematicsStep, outcome: tuple[np.ndarray, int]) -> str:
    """DAQP minimises the 2-norm within a level, so only its exit flag and its bounds are checked."""
    x, exit_flag = outcome
    if exit_flag <= 0:
        return f"exit flag {exit_flag}"
    return "" if (abs(x - x.clip(step.lb, step.ub)) <= TOLERANCE).all() else "a bound is violated"


def _compute_mean_duration(replay: Replay) -> tuple[float, list[Any]]:
    durations, outcomes = replay()
    return durations.mean(), outcomes


def _format_latencies(case: str, replays: dict[tuple[str, str], Replay]) -> Iterator[str]:
    for (solver, setup), replay in replays.items():
        microseconds = 1e6 * np.array([replay()[0] for _ in range(_LATENCY_REPLAY_COUNT)])
        median, tail = np.percentile(microseconds, [50, 99.9])
        filtered_tail = np.percentile(microseconds.min(axis=0), 99.9)
        yield f"{case:14}{f'{solver} {setup}':12}{median:10.1f}{tail:10.1f}{filtered_tail:22.1f}"


def run_priorities(options: Options) -> None:
    """a step of inverse kinematics with three priority levels, against DAQP, checked against HiGHS"""
    peers = options.select_peers("daqp")
    table, latency_lines = Table("flexqp", peers, options), []
    for joint_count in JOINT_COUNTS:
        if not options.is_selected(case := f"joints={joint_count}"):
            continue
        steps = list(generate_kinematics_steps(options.seed, joint_count, STEP_COUNT))
        replays: dict[tuple[str, str], Replay] = {("flexqp", ""): partial(_replay_flexqp, steps, options)}
        if peers:
            replays["daqp", "warm"] = partial(_replay_daqp, steps, True)
            replays["daqp", "cold"] = partial(_replay_daqp, steps, False)
        runners = []
        for (solver, setup), replay in replays.items():
            validate = partial(find_first_error, _validate_daqp if solver == "daqp" else validate_priorities, steps)
            runners.append(Runner(solver, setup, partial(_compute_mean_duration, replay), validate))
        table.run(case, runners)
        latency_lines += _format_latencies(case, replays)
    table.summarize()
    print(f"\nThe last column takes each step's minimum over {_LATENCY_REPLAY_COUNT} runs, which excludes preemption.")
    print(
        f"{'microseconds per step':26}{'median':>10}{'99.9%':>10}{'99.9% of the minima':>22}", *latency_lines, sep="\n"
    )
