"""The problems and policies of the suites that train."""

from collections.abc import Callable

from benchmarks.options import Options
from flexqp import Policy, Problem


def generate_problems(family: Callable[..., Problem], options: Options, part: int, count: int) -> list[Problem]:
    """Return `count` problems, disjoint from other values of `part` or the seed and from the pretraining set."""
    return [family((options.seed << 24) + (part << 20) + k) for k in range(count)]


def load_or_train_policy(options: Options, name: str, train: Callable[[], Policy]) -> Policy:
    """Return the policy `name` from the output directory, calling `train` and saving it if it is missing."""
    if options.output is None:
        return train()
    (directory := options.output / "policies").mkdir(parents=True, exist_ok=True)
    if not (path := directory / f"{name.replace(' ', '_')}-{options.seed}.safetensors").exists():
        train().save(path)
    return Policy.load(path)
