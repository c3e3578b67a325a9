"""The cost of a policy for the compiled solver."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp._jit.calls import get_entry_point
from flexqp.learn.episodes import Episode, Example
from flexqp.policy.weights import Policy
from flexqp.qp import training_access
from flexqp.qp.cost_model import COSTS
from flexqp.qp.driver import Driver
from flexqp.qp.inspection import get_back_end_work
from flexqp.qp.solver import Solver
from flexqp.result import Result, Status

FINAL_STATUSES = (Status.optimal, Status.infeasible, Status.unbounded)
_MAX_TIMING_RUNS = 7
_TIMING_BUDGET = 2.0  # Seconds.


class SolveCost(NamedTuple):
    """Means over a set of problems, independent of the clock. The field names are keys in `Policy.recipe`."""

    failures: float
    factorizations: float
    iterations: float
    cg_iterations: float
    work: float  # Modelled nanoseconds.
    exact_penalties: float  # The fraction of the optimal results that FlexQP reached with the policy's own mu.


def replay_episode(episode: Episode, **settings: Any) -> Iterator[Solver]:
    """Yield one solver, loaded with each problem of `episode` in turn. The caller calls `solve`."""
    solver = Solver(episode[0], **settings)
    yield solver
    for problem in episode[1:]:
        solver.load(problem)
        yield solver


def load_example(example: Example, policy: Policy, settings: Mapping[str, Any]) -> Solver:
    """Return a solver that is loaded with the example's problem, and has solved its predecessor if there is one."""
    previous, problem = example
    solver = Solver(previous or problem, policy=policy, **settings)
    if previous is not None:
        solver.solve()
        solver.load(problem)
    return solver


def estimate_setup_work(solver: Solver) -> float:
    """Return the modelled nanoseconds of the scaling, the analysis and the verification, which no policy changes."""
    factor_work, solve_work, iteration_work = get_entry_point(get_back_end_work)(solver.driver)
    return COSTS.setup_constant + 0.5 * factor_work + 8 * (iteration_work or solve_work)


def solve_and_estimate_work(solver: Solver, on_round: Callable[[Driver], None] | None = None) -> tuple[Result, float]:
    """Solve the loaded problem. Return the result, and the nanoseconds that the cost model assigns to the solve."""
    run_works: list[float] = []

    def record_work(driver: Driver) -> bool:
        run_works.append(get_entry_point(training_access.get_work_since_resume)(driver))
        if on_round is not None and len(run_works) > 1:
            on_round(driver)
        return False

    result = solver.solve_with_callback(record_work, on_round is not None)
    run_works.append(get_entry_point(training_access.get_work_since_resume)(solver.driver))
    return result, sum(run_works[1:])  # The first entry belongs to the previous solve.


def _measure_solve(solver: Solver) -> tuple[float, ...]:
    """Return the fields of `SolveCost` for one solve, followed by whether its status is optimal."""
    result, work = solve_and_estimate_work(solver)
    is_optimal = result.status == Status.optimal
    is_exact = is_optimal and result.method == "flexqp"
    is_exact = is_exact and get_entry_point(training_access.get_penalty_parameter)(solver.driver) == 0.0
    counts = result.factorizations, result.iterations, result.cg_iterations
    return result.status not in FINAL_STATUSES, *counts, work, is_exact, is_optimal


def evaluate_policy(
    policy: Policy, episodes: Sequence[Episode], settings: Mapping[str, Any]
) -> tuple[SolveCost, Vector]:
    """Solve every problem of `episodes` with `policy` and `settings`. Return the mean costs, and each one's work."""
    solvers = (solver for episode in episodes for solver in replay_episode(episode, policy=policy, **settings))
    table = np.array([_measure_solve(solver) for solver in solvers], float)
    *means, exact_fraction, optimal_fraction = table.mean(axis=0).tolist()
    cost = SolveCost._make([*means, exact_fraction / optimal_fraction if optimal_fraction else 0.0])
    return cost, table[:, SolveCost._fields.index("work")]


def time_policies(
    policies: Sequence[Policy | None],
    episodes: Sequence[Episode],
    settings: Mapping[str, Any],
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Return each policy's mean seconds per set-up and solve, from the fastest of several interleaved runs."""
    min_seconds, deadline = np.full((len(policies), len(episodes)), math.inf), clock() + _TIMING_BUDGET
    for run_count in range(1, _MAX_TIMING_RUNS + 1):
        for episode_index, episode in enumerate(episodes):
            for policy_index, policy in enumerate(policies):
                start_time = clock()
                for solver in replay_episode(episode, policy=policy, **settings):
                    solver.solve()
                cell = policy_index, episode_index
                min_seconds[cell] = min(min_seconds[cell], clock() - start_time)
        if run_count > 1 and clock() > deadline:  # The first run can include compilation.
            break
    return (min_seconds.sum(axis=1) / sum(map(len, episodes))).tolist()
