"""The paper's central experiment: one SQP method, in which only the subproblem solver changes."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import casadi as ca
import numpy as np

import flexqp
from benchmarks.baseline_solvers import OSQP
from benchmarks.check import StackedQP
from benchmarks.nonlinear.trajectories import FAMILIES, INCONSISTENT_STARTS
from benchmarks.options import Options
from benchmarks.paper.baselines import LEARNED, VariantSolve, create_initial_policy
from benchmarks.paper.sqp import Limits, LineSearchSQP, SubproblemSolver
from benchmarks.protocol import load_or_train_policy
from flexqp import Policy, Problem
from flexqp.demos import driving

MAX_QP_ITERATIONS = 4000  # OSQP's default.
MAX_SQP_ITERATIONS = 200
MAX_FILTER_ITERATIONS = 5
_TRAINING_SEED_OFFSET = 1 << 20
_MAX_EXAMPLES_PER_RUN = 20
_INPUT_WEIGHTS = np.r_[1.0, 1.0, np.full(2 * driving.HORIZON - 2, 0.1)]
_TRAJECTORY_FAMILIES = FAMILIES | INCONSISTENT_STARTS

Task = Callable[[int, SubproblemSolver], bool]
"""Runs the instance of a seed on a subproblem solver, and returns True if it succeeds."""


class Protocol(NamedTuple):
    training_count: int = 10
    test_count: int = 10
    update_count: int = 150


def _optimize_trajectory(family: str, seed: int, solve_subproblem: SubproblemSolver) -> bool:
    case = _TRAJECTORY_FAMILIES[family](seed)
    sqp = LineSearchSQP(case.nlp, Limits(case.lbx, case.ubx, case.lbg, case.ubg))
    return sqp.solve(case.x0, solve_subproblem, MAX_SQP_ITERATIONS)[1]


def _drive_course(seed: int, solve_subproblem: SubproblemSolver) -> bool:
    """Drive with a predictive safety filter, and return True if the car reaches its goal without a collision."""
    course, horizon = driving.Course(seed), driving.HORIZON
    inputs, reference, start = ca.SX.sym("inputs", 2 * horizon), ca.SX.sym("reference", 2 * horizon), ca.SX.sym("s", 3)
    state, conditions = start, []
    for u in ca.vertsplit(inputs, 2):
        next_state = driving.step(state, u)
        conditions.append(course.barrier(next_state) - (1 - driving.DECAY) * course.barrier(state))
        state = next_state
    g, cost = ca.vertcat(*conditions), 0.5 * ca.dot(ca.DM(_INPUT_WEIGHTS), (inputs - reference) ** 2)
    input_limits = np.tile(driving.U_MIN, horizon), np.tile(driving.U_MAX, horizon)
    limits = Limits(*input_limits, np.zeros(g.numel()), np.full(g.numel(), np.inf))
    sqp = LineSearchSQP({"x": inputs, "p": ca.vertcat(start, reference), "f": cost, "g": g}, limits)
    plan = None

    def filter_input(measured_state: np.ndarray, nominal_input: np.ndarray) -> np.ndarray:
        nonlocal plan
        target = np.r_[nominal_input, np.tile([nominal_input[0], 0.0], horizon - 1)]
        guess = target if plan is None else np.r_[plan[2:], plan[-2:]]
        plan, _ = sqp.solve(guess, solve_subproblem, MAX_FILTER_ITERATIONS, np.r_[measured_state, target])
        return plan[:2]

    return course.drive(filter_input).finished


TASKS: dict[str, Task] = {name: partial(_optimize_trajectory, name) for name in _TRAJECTORY_FAMILIES}
TASKS["safety_filter"] = _drive_course

Preparation = Callable[[Problem], Callable[[], np.ndarray | None]]
"""Converts a subproblem, and returns the timed function that solves it."""


def _prepare_osqp(options: Options, problem: Problem) -> Callable[[], np.ndarray | None]:
    solver = OSQP(StackedQP(problem), options)
    solver.settings["max_iter"] = MAX_QP_ITERATIONS

    def solve() -> np.ndarray | None:
        outcome = solver.solve()
        return None if "infeasible" in outcome.info.status else outcome.x

    return solve


def _prepare_admm(policy: Policy | str, is_hard: bool, options: Options, problem: Problem) -> Callable[[], np.ndarray]:
    settings = {"policy": policy, "eps_abs": options.eps, "eps_rel": options.eps, "max_iterations": MAX_QP_ITERATIONS}
    if is_hard:
        return lambda: VariantSolve(LEARNED["Deep OSQP-Improved"], problem, **settings).finish()[0]
    return lambda: flexqp.solve(problem, method="flexqp", **settings).x


def _record_subproblems(task: Task, seeds: Iterable[int]) -> list[Problem]:
    """Return a sample of the subproblems of each seed's run on the default solver."""
    rng, examples, recorded = np.random.default_rng(0), [], list[Problem]()

    def solve_and_record(problem: Problem) -> np.ndarray:
        recorded.append(problem)
        return flexqp.solve(problem).x

    for seed in seeds:
        task(seed, solve_and_record)
        examples += [recorded[index] for index in rng.permutation(len(recorded))[:_MAX_EXAMPLES_PER_RUN]]
        recorded.clear()
    return examples


def _create_solvers(name: str, options: Options, protocol: Protocol) -> dict[str, Preparation]:
    def train(variant: str) -> Policy:
        first_seed = options.seed + _TRAINING_SEED_OFFSET
        problems = _record_subproblems(TASKS[name], range(first_seed, first_seed + protocol.training_count))
        if LEARNED[variant].has_hard_rows:  # Its residual cannot converge on an infeasible problem.
            problems = [problem for problem in problems if flexqp.solve(problem).status == "optimal"]
        return LEARNED[variant].train(create_initial_policy(), problems, "residual", protocol.update_count, 0.02)[0]

    hard_policy, elastic_policy = (
        load_or_train_policy(options, f"subproblems-{name}-{variant}", partial(train, variant))
        for variant in ("Deep OSQP-Improved", "ours")
    )
    return {
        "OSQP": partial(_prepare_osqp, options),
        "FlexQP, fixed": partial(_prepare_admm, "fixed", False, options),
        "Deep OSQP-Improved": partial(_prepare_admm, hard_policy, True, options),
        "Deep FlexQP": partial(_prepare_admm, elastic_policy, False, options),
    }


def _measure_solver(task: Task, prepare: Preparation, seeds: range) -> str:
    durations, is_infeasible = [], []

    def solve_subproblem(problem: Problem) -> np.ndarray | None:
        solve, start_time = prepare(problem), time.thread_time()
        step = solve()
        durations.append(time.thread_time() - start_time)
        is_infeasible.append(flexqp.solve(problem).status == "infeasible")
        return step

    success_count = sum(task(seed, solve_subproblem) for seed in seeds)
    median, tail = 1e3 * np.percentile(durations, [50, 95])
    counts = f"{success_count:4} of {len(seeds):<3}{len(durations):12}{np.mean(is_infeasible):12.1%}"
    return f"{counts}{median:11.2f}{tail:8.2f}"


def compare_subproblem_solvers(options: Options, protocol: Protocol) -> None:
    print(f"{'':22}{'succeeded':>11}{'subproblems':>12}{'infeasible':>12}{'median ms':>11}{'95% ms':>8}")
    seeds = range(options.seed, options.seed + protocol.test_count)
    for name in filter(options.is_selected, TASKS):
        print(name)
        for label, prepare in _create_solvers(name, options, protocol).items():
            print(f"  {label:20}{_measure_solver(TASKS[name], prepare, seeds)}", flush=True)
