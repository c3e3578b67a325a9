"""`flexqp export FILE -o DIRECTORY`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flexqp._util.text import escape_control_characters
from flexqp.cli.errors import report_input_errors
from flexqp.codegen.targets import HOST, TARGET_NAMES
from flexqp.formats import read
from flexqp.settings import KKT_KINDS, METHODS, Settings

_DEFAULTS = Settings()


def export_problem(
    file: Annotated[Path, typer.Argument(help="A .json, .npz, .mat, .mps, .qps or .sif file (also .gz).")],
    output: Annotated[Path, Option("--output", "-o", help="The directory for the four files.")],
    name: Annotated[str, Option(help="The prefix of the C identifiers.")] = "solver",
    target: Annotated[str, Option(help=f"One of {', '.join(TARGET_NAMES)}.")] = HOST,
    cpu: Annotated[str | None, Option(help="The processor, such as x86-64-v3 or cortex-a72.")] = None,
    eps_abs: Annotated[float, Option(help="Absolute tolerance.")] = _DEFAULTS.eps_abs,
    eps_rel: Annotated[float, Option(help="Relative tolerance.")] = _DEFAULTS.eps_rel,
    max_iterations: Annotated[int, Option(help="The iteration limit of a solve.")] = _DEFAULTS.max_iterations,
    policy: Annotated[str | None, Option(help="default, adaptive, fixed, or a file of weights.")] = None,
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS)}.")] = _DEFAULTS.method,
    kkt: Annotated[str, Option(help=f"The linear algebra: one of {', '.join(KKT_KINDS)}.")] = _DEFAULTS.kkt,
) -> None:
    """Write the solver for the problem in FILE as an object file with a C header."""
    from flexqp.codegen.export import export

    limits = {"eps_abs": eps_abs, "eps_rel": eps_rel, "max_iterations": max_iterations}
    with report_input_errors():
        export(read(file), output, name=name, target=target, cpu=cpu, policy=policy, method=method, kkt=kkt, **limits)
    print(escape_control_characters(f"Wrote {name}.h, {name}.o, example.c and CMakeLists.txt to {output}."))
