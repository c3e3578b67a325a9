"""The checks and the progress bar that `train` and `certify` share."""

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from flexqp.learn.episodes import Episode
from flexqp.policy.weights import Policy
from flexqp.qp.solver import Solver

MAX_ROUNDS = 100


def check_count(name: str, value: Any, minimum: int, maximum: int) -> None:
    if not (isinstance(value, numbers.Integral) and minimum <= int(value) <= maximum):
        raise ValueError(f"{name} is {value!r}, but must be an integer from {minimum} to {maximum:,}.")


def check_fraction(name: str, value: Any) -> None:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ValueError(f"{name} is {value!r}, but must be a number above 0 and below 1.")


def resolve_policy(policy: Any, builtin_names: str = "default") -> Policy:
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str) and policy == "default":
        return Policy.default()
    if not (isinstance(policy, str | os.PathLike) and os.path.isfile(policy)):
        raise ValueError(f"policy is {policy!r}, but must be {builtin_names}, a Policy or a policy file.")
    return Policy.load(policy)


def check_convex(episodes: Sequence[Episode], settings: Mapping[str, Any]) -> None:
    """Raise `ValueError` before the run for any problem that `Solver` would reject during it."""
    for episode_index, episode in enumerate(episodes):
        solver = None
        for step, problem in enumerate(episode):
            try:
                solver = solver or Solver(problem, **settings)
                solver.load(problem)
            except ValueError as error:
                location = f"Episode {episode_index}, step {step}" if episode[1:] else f"Problem {episode_index}"
                raise ValueError(f"{location}: {error}") from None


def create_progress_bar(is_enabled: bool) -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=console, transient=True, disable=not (is_enabled and console.is_terminal))
