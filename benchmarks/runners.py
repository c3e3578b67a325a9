"""Runners for a cold solve by flexqp and by the baseline solvers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import flexqp
from benchmarks.baseline_solvers import BaselineSolver, generate_configurations
from benchmarks.check import Solution, StackedQP
from benchmarks.options import Options
from benchmarks.timing import Runner, time_call

ADMM_ONLY = "ADMM only"  # The column of method="flexqp".


def validate_result(qp: StackedQP, result: flexqp.Result) -> str:
    """Return the error message for flexqp's result on a feasible problem, or "" if it is optimal."""
    if result.status != "optimal":
        return str(result.status)
    return qp.validate_solution(Solution(result.x, np.r_[result.y_eq, result.y_ineq, result.y_bound]))


def create_flexqp_runner(qp: StackedQP, options: Options, name: str = "flexqp", **settings: Any) -> Runner:
    """Return a runner of `solve_qp` on the arrays, so that the time includes input validation and set-up."""
    problem, keywords = qp.problem, options.get_flexqp_settings(qp.n) | settings
    if np.isfinite(qp.h_lower).any():
        keywords["h_lower"] = qp.h_lower
    arrays = problem.P, problem.q, problem.G, problem.h, problem.A, problem.b, problem.lb, problem.ub
    return Runner(
        name, "", partial(time_call, partial(flexqp.solve_qp, *arrays, **keywords)), partial(validate_result, qp)
    )


def create_flexqp_runners(qp: StackedQP, options: Options) -> list[Runner]:
    """Return the runners of the default method and of method="flexqp" alone."""
    admm_runner = create_flexqp_runner(qp, options, ADMM_ONLY, **options.get_admm_settings())
    return [create_flexqp_runner(qp, options), admm_runner]


def _validate_peer_outcome(qp: StackedQP, peer: BaselineSolver, outcome: Any) -> str:
    return qp.validate_solution(peer.get_solution(outcome))


def create_peer_runners(qp: StackedQP, names: Iterable[str], options: Options) -> Iterator[Runner]:
    for name in names:
        for setup, peer in generate_configurations(name, qp, options):
            yield Runner(name, setup, partial(time_call, peer.solve), partial(_validate_peer_outcome, qp, peer))


def find_first_error(validate: Callable[[Any, Any], str], problems: Sequence[Any], outcomes: Sequence[Any]) -> str:
    """Return the first error message of `validate(problem, outcome)` with its index, or "" if all are valid."""
    errors = map(validate, problems, outcomes, strict=True)
    return next((f"problem {index}: {error}" for index, error in enumerate(errors) if error), "")


def combine_runners(runners: Sequence[Runner]) -> Runner:
    """Return a runner of one configuration on several problems, whose duration is the mean of theirs."""

    def run() -> tuple[float, list[Any]]:
        durations, outcomes = zip(*[runner.run() for runner in runners], strict=True)
        return sum(durations) / len(durations), list(outcomes)

    validate = partial(find_first_error, lambda runner, outcome: runner.validate(outcome), runners)
    return Runner(runners[0].solver, runners[0].setup, run, validate)
