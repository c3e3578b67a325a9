"""The checks that the problems of a certificate are distinct, and that the policy was not trained on them."""

import hashlib
from collections.abc import Sequence

import numpy as np

from flexqp.data import standard_form
from flexqp.learn.episodes import Episode, compute_fingerprint
from flexqp.policy.weights import Policy
from flexqp.problem import Problem

MIN_SAMPLE_SIZE = 8  # Required by Maurer's form of the PAC-Bayes theorem.


def check_sample(episodes: Sequence[Episode], policy: Policy) -> None:
    """Raise `ValueError` if `episodes` are too few, repeat each other, or were used to train `policy`."""
    if len(episodes) < MIN_SAMPLE_SIZE:
        raise ValueError(
            f"A certificate requires at least {MIN_SAMPLE_SIZE} independent problems, got {len(episodes)}. "
            "A sequence counts as one, because its steps depend on each other."
        )
    _check_distinct(episodes)
    if trained_on := set(policy.recipe.get("trained_on", [])):
        overlap_count = sum(_is_mostly_in(set(map(compute_fingerprint, episode)), trained_on) for episode in episodes)
        if overlap_count:
            raise ValueError(
                f"The policy was trained on {overlap_count} of these {len(episodes)} problems or episodes, so a "
                "certificate from them would be invalid. Certify on new problems."
            )


def _is_mostly_in(steps: set[str], known: set[str]) -> bool:
    """Return True if most of an episode's `steps` are `known`. Independent episodes can share a first step."""
    return 2 * len(steps & known) > len(steps)


def _check_distinct(episodes: Sequence[Episode]) -> None:
    known: set[str] = set()
    duplicates = []
    for index, episode in enumerate(episodes):
        steps = set(map(_compute_digest, episode))
        if _is_mostly_in(steps, known):
            duplicates.append(index)
        known |= steps
    if duplicates:
        raise ValueError(
            f"A certificate requires independent problems, but {len(duplicates)} of these {len(episodes)} problems or "
            f"episodes are duplicates of earlier ones; the first has index {duplicates[0]}. Draw each one separately."
        )


def _compute_digest(problem: Problem) -> str:
    """Extend the fingerprint, whose definition policy files fix, by the priorities and the sparsity patterns."""
    data = problem.standard_form
    digest = hashlib.sha256(compute_fingerprint(problem).encode() + data.priority.tobytes())
    for is_hessian in (True, False):
        starts, columns, values = standard_form.get_csr_arrays(data, is_hessian)
        rows = np.repeat(np.arange(starts.size - 1), np.diff(starts))
        digest.update(np.stack([rows, columns])[:, values != 0].tobytes())
    return digest.hexdigest()
