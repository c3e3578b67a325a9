"""`flexqp demo NAME`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from flexqp.cli.errors import report_input_errors
from flexqp.cli.output import IMAGE_EXTENSIONS, save_figure


class Demo(StrEnum):
    dubins = "dubins"
    quadrotor = "quadrotor"
    safety_filter = "safety-filter"


def run_demo(
    name: Annotated[Demo, typer.Argument(help="The scenario to solve.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The image file. [default: NAME.png]")] = None,
) -> None:
    """Plan a trajectory or run the safety filter, and save a plot of it."""
    with report_input_errors():
        path = output or Path(f"{name}.png")
        if path.suffix.lower() not in IMAGE_EXTENSIONS:
            raise ValueError(f"--output is {path}, but must end in .png, .svg or .pdf.")
        from flexqp.demos import scenes

        summary, figure = getattr(scenes, f"run_{name.name}")()
        save_figure(figure, path, dpi=90)
    print(f"{summary}\nWrote {path}.")
