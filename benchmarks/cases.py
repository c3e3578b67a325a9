"""The named problems of a suite, generated or read lazily."""

from collections.abc import Callable, Iterator
from typing import Any

import flexqp
from benchmarks.check import StackedQP
from benchmarks.options import Options
from flexqp.families import FAMILIES, LARGE

Cases = Iterator[tuple[str, StackedQP]]


def generate_cases(
    options: Options,
    families: dict[str, Callable[..., flexqp.Problem]] = FAMILIES,
    large: dict[str, dict[str, Any]] = LARGE,
) -> Cases:
    for size in ("small", "large"):
        for name, family in families.items():
            if options.is_selected(case := f"{name}/{size}"):
                yield case, StackedQP(family(options.seed, **(large[name] if size == "large" else {})))


def read_cases(options: Options, pattern: str) -> Cases:
    if not (paths := sorted(options.data.glob(pattern)) if options.data else []):
        raise SystemExit(f"This suite requires --data DIR, a directory with files that match {pattern}.")
    names = (path.name.partition(".")[0] for path in paths)
    selected = ((name, path) for name, path in zip(names, paths, strict=True) if options.is_selected(name))
    return ((name, StackedQP(flexqp.read(path))) for name, path in selected)
