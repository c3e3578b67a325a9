"""`train`: fit a policy to a set of problems, and return the weights with the least validation cost."""

import hashlib
import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from flexqp.learn import checkpoints
from flexqp.learn.arguments import (
    MAX_ROUNDS,
    check_convex,
    check_count,
    check_fraction,
    create_progress_bar,
    resolve_policy,
)
from flexqp.learn.episodes import Episode, Example, collect_episodes, compute_fingerprint, convert_to_examples
from flexqp.learn.evolution import EvolutionOptions, EvolutionStrategy
from flexqp.learn.losses import LOSSES, SUPERVISED_LOSSES
from flexqp.learn.optimizer import GradientDescent, create_adam, create_initial_policy, create_objective
from flexqp.learn.schedule import TrainingSchedule
from flexqp.learn.selection import PolicySelection
from flexqp.policy.weights import ROUND_NETWORK_NAMES, Policy, load_version_1_policy
from flexqp.settings import Settings

_MAX_VALIDATION_SIZE = 500  # Problems. More would add time but little precision.
_EVOLUTION_OPTIONS = EvolutionOptions()
_MAX_EVOLUTION_WORK = 8e10  # Modelled nanoseconds: about two minutes in all.
_MIN_GENERATION_COUNT = 20  # Fewer generations rarely give a significant gain.
_BATCH_ROW_COUNT = 3072
_AUTOMATIC_ROUND_COUNTS = range(4, 13)
_MAX_ITERATIONS = 5000  # Bounds the time that poor weights take in validation.


def train(
    problems: Any,
    *,
    policy: Any = "default",
    loss: str = "residual",
    updates: int = 500,
    generations: int | None = None,
    rounds: int | None = None,
    rate: float = 0.01,
    validation: float = 0.2,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Policy:
    """Fit a policy to `problems`.

    Args:
        problems: A directory, a `Recorder`, or a collection of problems and of lists, which are warm-started episodes.
        policy: The initial weights: "default", "scratch", a `Policy` or its file.
        loss: "residual", "error" or "log_error".
        updates: The number of Adam steps.
        generations: The generations of evolution strategies that follow them. By default as many as `updates`, but
            fewer if they would take more than about two minutes.
        rounds: The number of unrolled rounds. By default it follows from the initial policy's factorisation count.
        rate: The peak learning rate.
        validation: The fraction of the episodes that is held out.
        seed: The seed of the split and of the batches.
        checkpoint: A file to save the run to. If it exists, the run resumes from it.
        progress: Whether to show a progress bar, and to print the validation results.
        settings: The `Solver` settings that the policy will be used with.

    Returns:
        The weights with the least validation cost: the initial ones, unless others are significantly faster.

    Raises:
        ValueError: An option is invalid, `problems` are too few or non-convex, or `checkpoint` is of another run.
    """
    checkpoint_path = None if checkpoint is None else Path(checkpoint)
    _check_options(loss, updates, rounds, rate, validation, seed, checkpoint_path)
    check_count("generations", generations or 0, 0, 10**9)
    settings = {"max_iterations": _MAX_ITERATIONS} | settings
    solver_settings = Settings(**settings)
    if solver_settings.method not in ("auto", "flexqp"):
        raise ValueError(f"method is {solver_settings.method!r}, which uses no policy. Train for 'auto' or 'flexqp'.")
    initial_policy, episodes = _resolve_initial_policy(policy, seed), collect_episodes(problems)
    check_convex(episodes, settings)
    examples, validation_episodes = _split_episodes(episodes, validation, seed)
    fingerprints = [[compute_fingerprint(problem) for problem in episode] for episode in episodes]

    def create_recipe(round_count: int) -> dict[str, Any]:
        return {
            "loss": loss,
            "updates": int(updates),
            "rounds": int(round_count),
            "rate": float(rate),
            "seed": int(seed),
        }

    def compute_run_id(start: Policy, round_count: int) -> str:
        weights = b"".join(tensor.tobytes() for _, tensor in sorted(start.tensors.items()))
        inputs = [fingerprints, create_recipe(round_count), validation, sorted(settings.items())]
        inputs += [] if generations is None else [int(generations)]
        return hashlib.sha256(weights + json.dumps(inputs, default=str).encode()).hexdigest()

    if checkpoint_path is not None and checkpoint_path.exists():
        # The bundled weights and the automatic round count depend on the release. A resumed run keeps its own.
        stored_id, _ = checkpoints.read_progress(checkpoint_path)
        is_bundled = isinstance(policy, str) and policy == "default"
        starts = [initial_policy, load_version_1_policy()] if is_bundled else [initial_policy]
        runs = itertools.product(starts, [rounds] if rounds else _AUTOMATIC_ROUND_COUNTS)
        initial_policy, rounds = next((run for run in runs if compute_run_id(*run) == stored_id), (starts[0], rounds))
    selection = PolicySelection(initial_policy, validation_episodes, settings)
    uses_cg = selection.initial_cost.cg_iterations > 0
    rounds = rounds or _select_round_count(selection.initial_cost.factorizations, uses_cg)

    residual_floor = 0.1 * max(solver_settings.eps_abs, solver_settings.eps_rel, 1e-10)
    descent = GradientDescent(
        create_objective(loss, rounds, residual_floor, uses_cg),
        create_adam(rate, updates),
        initial_policy.tensors,
        examples,
        seed,
        _BATCH_ROW_COUNT,
        is_supervised=loss in SUPERVISED_LOSSES,
        settings=settings,
    )
    schedule = TrainingSchedule(selection, checkpoint_path, compute_run_id(initial_policy, rounds))
    if generations is None:
        generations = _select_generation_count(updates, selection.initial_cost.work, examples)
    with create_progress_bar(progress) as bar:
        task = bar.add_task("Gradient descent", total=updates + generations)
        for step_count in schedule.run_gradient_descent(descent, updates):
            bar.update(task, completed=step_count)
        strategy = EvolutionStrategy(selection.best_policy, examples, settings, generations, seed, _EVOLUTION_OPTIONS)
        for step_count in schedule.run_evolution(strategy, updates, generations):
            bar.update(task, completed=step_count, description="Evolution strategies")

    recipe = create_recipe(rounds) | {"generations": int(generations)}
    recipe |= {"before": selection.initial_cost._asdict(), "after": selection.best_cost._asdict()}
    recipe["trained_on"] = sorted(set(initial_policy.recipe.get("trained_on", [])).union(*fingerprints))
    if progress:
        print("\n".join(selection.format_summary()))
    return Policy(selection.best_policy.tensors, recipe)


def _check_options(
    loss: Any, updates: Any, rounds: Any, rate: Any, validation: Any, seed: Any, checkpoint: Path | None
) -> None:
    if loss not in LOSSES:
        raise ValueError(f"loss is {loss!r}, but must be one of {', '.join(LOSSES)}.")
    check_count("updates", updates, 1, 10**9)
    check_count("rounds", 1 if rounds is None else rounds, 1, MAX_ROUNDS)
    check_count("seed", seed, 0, 2**32 - 1)
    check_fraction("rate", rate)
    check_fraction("validation", validation)
    if checkpoint is not None and (checkpoint.is_dir() or not checkpoint.parent.is_dir()):
        raise ValueError(f"checkpoint is {checkpoint}, but must be a file path in an existing directory.")


def _resolve_initial_policy(policy: Any, seed: int) -> Policy:
    if isinstance(policy, str) and policy == "scratch":
        tensors = Policy.default().tensors
        hidden_sizes = tuple(len(tensors[f"{name}.gates"]) for name in ROUND_NETWORK_NAMES)
        return create_initial_policy(seed, hidden_sizes, tensors["first_relaxation"].shape[1])
    return resolve_policy(policy, "default, scratch")


def _select_round_count(mean_factorizations: float, uses_cg: bool) -> int:
    margin = 4 if uses_cg else 1  # Under CG, more rounds with a narrower range of rho can cost less.
    return min(max(math.ceil(mean_factorizations) + margin, _AUTOMATIC_ROUND_COUNTS[0]), _AUTOMATIC_ROUND_COUNTS[-1])


def _select_generation_count(update_count: int, mean_work: float, examples: list[Example]) -> int:
    # A warm example also needs a cold solve of its predecessor, which costs about two warm ones.
    solves_per_example = 1 + 2 * np.mean([previous is not None for previous, _ in examples])
    generation_work = 2 * _EVOLUTION_OPTIONS.pair_count * solves_per_example * max(mean_work, 1.0)
    max_count = int(_MAX_EVOLUTION_WORK / generation_work)
    return min(update_count, max_count) if max_count >= _MIN_GENERATION_COUNT else 0


def _split_episodes(episodes: list[Episode], fraction: float, seed: int) -> tuple[list[Example], list[Episode]]:
    """Return the training examples and the validation episodes.

    Whole episodes are held out, because their steps are correlated. Of a single episode, the last steps are held out.
    """
    if len(episodes) == 1:
        if len(episode := episodes[0]) < 2:
            raise ValueError("Training requires at least two problems, one of them for validation, got one.")
        count = min(math.ceil(fraction * len(episode)), len(episode) - 1, _MAX_VALIDATION_SIZE)
        return convert_to_examples([episode[:-count]]), [episode[-count:]]
    shuffled = [episodes[index] for index in np.random.default_rng(seed).permutation(len(episodes))]
    count = min(math.ceil(fraction * len(episodes)), len(episodes) - 1, _MAX_VALIDATION_SIZE)
    max_length = max(_MAX_VALIDATION_SIZE // count, 10)
    return convert_to_examples(shuffled[count:]), [episode[:max_length] for episode in shuffled[:count]]
