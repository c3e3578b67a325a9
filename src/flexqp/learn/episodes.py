"""Problems for training and certifying, as episodes: sequences in which each solution warm-starts the next solve."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flexqp import formats
from flexqp.data import standard_form
from flexqp.problem import Problem

Episode = list[Problem]
Example = tuple[Problem | None, Problem]
"""The problem whose solution is the warm start, or None for a cold start, and the problem to solve."""


class Recorder:
    """Records the QPs of a `Solver`, `SQP`, `MPC` or `SafetyFilter` that receives it as `recorder=`.

    Solvers may use it one after another, but not interleaved or concurrently.

    Attributes:
        episodes: The recorded lists of problems.
    """

    def __init__(self) -> None:
        self.episodes: list[Episode] = []

    def add(self, problem: Problem, warm: bool = False) -> None:
        """Append `problem` to the last episode if `warm`, or begin an episode. Raises `TypeError` for other types."""
        if not isinstance(problem, Problem):
            raise TypeError(f"problem must be a flexqp.Problem, not {type(problem).__name__}.")
        if warm and self.episodes:
            self.episodes[-1].append(problem)
        else:
            self.episodes.append([problem])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write one subdirectory per episode into the directory `folder`. Raises `ValueError` if that is not empty."""
        directory = create_output_directory(folder)
        for index, episode in enumerate(self.episodes):
            subdirectory = create_output_directory(directory / f"episode_{index:05}")
            for step, problem in enumerate(episode):
                formats.write(problem, subdirectory / f"{step:05}.npz")

    def __len__(self) -> int:
        return sum(map(len, self.episodes))

    def __bool__(self) -> bool:
        return True  # `__len__` would make an empty recorder false.

    def __repr__(self) -> str:
        return f"Recorder({len(self)} problems in {len(self.episodes)} episodes)"


def create_output_directory(directory: str | os.PathLike[str]) -> Path:
    """Create `directory` if necessary. Raises `ValueError` if it has entries, which would mix with the new files."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    if entry_count := len(list(directory.iterdir())):
        raise ValueError(f"Output directory '{directory}' is not empty: it has {entry_count} entries. Pass a new one.")
    return directory


def _list_entries(directory: Path) -> list[Path]:
    """Return the subdirectories and problem files in natural sort order: step9 precedes step10."""

    def compute_sort_key(path: Path) -> tuple[list[Any], str]:
        return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", path.name.lower()))], path.name

    visible = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted((path for path in visible if path.is_dir() or formats.is_problem_file(path)), key=compute_sort_key)


def _read_episodes(path: Path) -> Iterator[Episode]:
    if not path.is_dir():
        path.stat()  # Report a missing path as missing, and not as an unknown file format.
        yield [formats.read(path)]
        return
    for entry in _list_entries(path):
        steps = _list_entries(entry) if entry.is_dir() else [entry]
        if nested := [step for step in steps if step.is_dir()]:
            raise ValueError(f"{nested[0]} is a directory in the episode {entry}, which must contain only files.")
        yield [formats.read(step) for step in steps]


def _iterate_episodes(source: Any, label: str, is_outermost: bool) -> Iterator[Episode]:
    if isinstance(source, Problem):
        yield [source]
    elif isinstance(source, Recorder):
        yield from map(list, source.episodes)
    elif isinstance(source, str | os.PathLike):
        yield from _read_episodes(Path(source))
    elif is_outermost and isinstance(source, Iterable):
        for k, item in enumerate(source):
            yield from _iterate_episodes(item, f"{label}[{k}]", False)
    elif isinstance(source, list | tuple) and all(isinstance(item, Problem) for item in source):
        yield list(source)
    else:
        raise TypeError(f"{label} must be a flexqp.Problem, a list of them, a Recorder or a path, not {source!r:.60}.")


def collect_episodes(problems: Any) -> list[Episode]:
    """Return the episodes of a `Recorder`, a directory, or a collection of those, files, problems and lists."""
    episodes = [episode for episode in _iterate_episodes(problems, "problems", True) if episode]
    if not episodes:
        reason = (
            f"{problems} contains no problem file" if isinstance(problems, str | os.PathLike) else "problems is empty"
        )
        raise ValueError(f"There are no problems: {reason}.")
    return episodes


def convert_to_examples(episodes: Iterable[Episode]) -> list[Example]:
    return [
        (previous if previous is not None and previous.sizes == problem.sizes else None, problem)
        for episode in episodes
        for previous, problem in zip([None, *episode], episode, strict=False)
    ]


def compute_fingerprint(problem: Problem) -> str:
    """Return a digest of the problem's values, independent of dense or sparse storage. Policy files store these."""
    data, digest = problem.standard_form, hashlib.sha256()
    for values in (standard_form.get_csr_arrays(data, True)[2], standard_form.get_csr_arrays(data, False)[2]):
        digest.update(values[values != 0])
    for vector in (data.q, data.lower, data.upper, data.penalty):
        digest.update((vector + 0.0).tobytes())
    return digest.hexdigest()[:16]
