"""Sequences of problems that differ in their vectors, solved by `update` and `solve`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import flexqp
from benchmarks.applied_families import generate_backtest
from benchmarks.baseline_solvers import WarmDAQP, generate_configurations
from benchmarks.check import StackedQP
from benchmarks.options import Options
from benchmarks.report import Table
from benchmarks.runners import ADMM_ONLY, find_first_error, validate_result
from benchmarks.timing import Runner, time_call
from flexqp.families import LARGE, masses, masses_dynamics

# The keywords of `masses`, and the step count.
SIZES: dict[str, tuple[dict[str, Any], int]] = {
    "small": ({"k": 6}, 100),
    "medium": ({"k": 10, "T": 20}, 50),
    "large": (LARGE["masses"], 30),
}
NOISE_LEVELS = (0.01, 0.1)
ASSET_COUNTS = (100, 500)


class _FlexQPAdapter:
    """A `flexqp.Solver` behind the interface of the baseline solvers."""

    def __init__(self, problem: flexqp.Problem, options: Options, **settings: Any) -> None:
        self.problem, self.settings = problem, options.get_flexqp_settings(problem.n) | settings

    def solve(self) -> flexqp.Result:
        self.solver = flexqp.Solver(self.problem, **self.settings)
        return self.solver.solve()

    def update_and_solve(self, b: np.ndarray) -> flexqp.Result:
        self.solver.update(b=b)
        return self.solver.solve()

    def update_cost_and_solve(self, q: np.ndarray, h: np.ndarray) -> flexqp.Result:
        self.solver.update(q=q, h=h)
        return self.solver.solve()

    def get_solution(self, outcome: flexqp.Result) -> flexqp.Result:
        return outcome


def _simulate_closed_loop(first: StackedQP, k: int, step_count: int, noise: float, options: Options) -> list[StackedQP]:
    """Return the problems of an MPC loop with additive noise on every state. All solvers replay this one run."""
    rng = np.random.default_rng(options.seed)
    transition = np.hstack(masses_dynamics(k))
    controller = _FlexQPAdapter(first.problem, options)
    plan, problems = controller.solve(), []
    for _ in range(step_count):
        b = first.b.copy()
        b[: 2 * k] = transition @ plan.x[: transition.shape[1]] + noise * rng.standard_normal(2 * k)
        problems.append(StackedQP(flexqp.Problem(first.P, first.q, A=first.A, b=b, lb=first.lb, ub=first.ub)))
        plan = controller.update_and_solve(b)
    return problems


def _replay_updates(solver: Any, method_name: str, updates: list[tuple[np.ndarray, ...]]) -> tuple[float, list[Any]]:
    """Return the mean duration of an update and a solve, and the solutions. The initial cold solve is not timed."""
    solver.solve()
    update_and_solve, total, solutions = getattr(solver, method_name), 0.0, []
    for vectors in updates:
        seconds, outcome = time_call(update_and_solve, *vectors)
        total += seconds
        solutions.append(solver.get_solution(outcome))
    return total / len(updates), solutions


def _create_runners(
    first: StackedQP,
    problems: list[StackedQP],
    peers: Sequence[tuple[str, str, Any]],
    options: Options,
    method_name: str,
    vector_names: Sequence[str],
) -> Iterator[Runner]:
    updates = [tuple(np.array(getattr(qp, name)) for name in vector_names) for qp in problems]
    for name, settings in (("flexqp", {}), (ADMM_ONLY, options.get_admm_settings())):
        replay = partial(_replay_updates, _FlexQPAdapter(first.problem, options, **settings), method_name, updates)
        yield Runner(name, "", replay, partial(find_first_error, validate_result, problems))
    for name, setup, solver in peers:
        replay = partial(_replay_updates, solver, method_name, updates)
        yield Runner(name, setup, replay, partial(find_first_error, StackedQP.validate_solution, problems))


def _create_mpc_peers(qp: StackedQP, options: Options) -> Iterator[tuple[str, str, Any]]:
    for name in options.select_peers("osqp", "piqp"):
        for setup, solver in generate_configurations(name, qp, options):
            if name == "osqp" or setup == "multistage":
                yield name, setup, solver
    if options.select_peers("daqp"):
        yield "daqp", "reduced", WarmDAQP(qp, options, eq_reduction=1)  # Eliminates the states: condensed MPC.
        if qp.n <= 1000:
            yield "daqp", "", WarmDAQP(qp, options)


def run_warm(options: Options) -> None:
    """one step of a noisy MPC loop on the masses, against warm-started OSQP, PIQP and DAQP"""
    table = Table("flexqp", options.select_peers("osqp", "piqp", "daqp"), options, variants=[ADMM_ONLY])
    for size, (sizes, step_count) in SIZES.items():
        for noise in NOISE_LEVELS:
            if options.is_selected(case := f"masses/{size}/noise={noise:g}"):
                first = StackedQP(masses(options.seed, **sizes))
                problems = _simulate_closed_loop(first, sizes["k"], step_count, noise, options)
                peers = list(_create_mpc_peers(first, options))
                table.run(case, _create_runners(first, problems, peers, options, "update_and_solve", ["b"]))
    table.summarize()


def run_backtest(options: Options) -> None:
    """one period of a portfolio backtest with a turnover limit, against PIQP, both updated in place"""
    names = options.select_peers("piqp")
    table = Table("flexqp", names, options, variants=[ADMM_ONLY])
    for asset_count in ASSET_COUNTS:
        if options.is_selected(case := f"assets={asset_count}"):
            first, *problems = map(StackedQP, generate_backtest(options.seed, asset_count=asset_count))
            configurations = [pair for name in names for pair in generate_configurations(name, first, options)]
            peers = [("piqp", setup, solver) for setup, solver in configurations]
            table.run(case, _create_runners(first, problems, peers, options, "update_cost_and_solve", ["q", "h"]))
    table.summarize()
