"""`flexqp generate FAMILY -o FOLDER`."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from flexqp import formats
from flexqp.cli.errors import report_input_errors
from flexqp.data.conversion import MAX_SIZE
from flexqp.families import FAMILIES, LARGE, make_infeasible
from flexqp.kkt import memory_limit
from flexqp.learn.episodes import create_output_directory

_MIN_SIZES = {("random_qp", "m"): 0, ("random_qp", "p"): 0, ("linear_ocp", "nx"): 2, ("masses", "k"): 2}
_ENTRY_ESTIMATES: dict[str, Callable[..., float]] = {  # The approximate count of numbers that a generator allocates.
    "random_qp": lambda n, m, p: n * (n + m + p),
    "random_eq_qp": lambda n: 2 * n * n,
    "portfolio": lambda n, k: n * (k + 3),
    "svm": lambda n, m, density: m * (n + 3),
    "lasso": lambda n, m: m * (n + 3),
    "huber": lambda n, m: m * (n + 9),
    "linear_ocp": lambda nx, T: 2 * nx * (nx + 3) * T,
    "double_integrator": lambda T: 20 * T,
    "masses": lambda k, T: 5 * k * (k + 3) * T,
}
_COPY_COUNT = 4  # Copies of the data that exist at once during generation, validation and writing.


def _get_default_sizes(family: str) -> dict[str, Any]:
    parameters = inspect.signature(FAMILIES[family]).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name != "seed"}


def _parse_size(family: str, text: str) -> tuple[str, Any]:
    """Parse the value NAME=VALUE of a --size option. NAME is case-insensitive."""
    defaults = _get_default_sizes(family)
    key, _, number = text.partition("=")
    if (name := {name.lower(): name for name in defaults}.get(key.strip().lower())) is None:
        raise ValueError(f"--size {text}: the sizes of {family} are {', '.join(defaults)}. Write NAME=VALUE.")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if isinstance(defaults[name], float):
        if not 0 < value <= 1:
            raise ValueError(f"--size {text}: {name} must be a number above 0, and at most 1.")
        return name, value
    min_size = _MIN_SIZES.get((family, name), 1)
    divisor, description = (2, "an even") if (family, name) == ("masses", "k") else (1, "a whole")
    if not (min_size <= value <= MAX_SIZE and value % divisor == 0):
        raise ValueError(f"--size {text}: {name} must be {description} number from {min_size} to {MAX_SIZE:,}.")
    return name, int(value)


def _check_memory(family: str, sizes: dict[str, Any]) -> None:
    entry_count = _ENTRY_ESTIMATES[family](**_get_default_sizes(family) | sizes)
    max_entries = memory_limit.get_max_entries() // _COPY_COUNT
    if entry_count > max_entries:
        raise ValueError(f"These sizes need about {entry_count:,} entries, but only {max_entries:,} fit in memory.")


def generate_problems(
    family: Annotated[str, typer.Argument(help=f"One of {', '.join(FAMILIES)}.")],
    output: Annotated[Path, Option("--output", "-o", help="A new or empty directory.")],
    count: Annotated[int, Option(min=1, help="The number of problems.")] = 100,
    seed: Annotated[int, Option(min=0, help="Different seeds give disjoint sets of problems.")] = 0,
    size: Annotated[list[str] | None, Option(help="NAME=VALUE, such as n=200. May be repeated.")] = None,
    large: Annotated[bool, Option("--large", help="Start from the benchmarks' large sizes.")] = False,
    conflicts: Annotated[int, Option(min=0, help="Add this many rows that contradict others.")] = 0,
    extension: Annotated[str, Option("--format", help="npz, json, mat or qps.")] = "npz",
) -> None:
    """Write random problems of FAMILY, one per file."""
    with report_input_errors():
        if (family := family.lower().replace("-", "_")) not in FAMILIES:
            raise ValueError(f"There is no family {family!r}. The families are {', '.join(FAMILIES)}.")
        if not formats.is_problem_file(Path(f"problem.{(extension := extension.lstrip('.'))}")):
            raise ValueError(f"--format is {extension!r}, but must be npz, json, mat or qps.")
        sizes = (LARGE[family] if large else {}) | dict(_parse_size(family, text) for text in size or [])
        _check_memory(family, sizes)
        create_output_directory(output)
        for k in range(count):
            problem_seed = (seed << 32) + k
            problem = FAMILIES[family](problem_seed, **sizes)
            if conflicts:
                problem = make_infeasible(problem, problem_seed, conflicts)
            formats.write(problem, output / f"{family}_{k:05}.{extension}")
    print(f"Wrote {count} of {problem}.")
