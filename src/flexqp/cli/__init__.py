"""The `flexqp` command. Each subcommand has a module, which imports optional packages only when it runs."""

from typing import Annotated

import typer

from flexqp.cli import demo, export, generate, learn, solve, warmup

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("solve")(solve.solve_problems)
app.command("export")(export.export_problem)
app.command("generate")(generate.generate_problems)
app.command("train")(learn.train_policy)
app.command("certify")(learn.certify_policy)
app.command("demo")(demo.run_demo)
app.command("warmup")(warmup.compile_kernels)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import distributions

        print("flexqp", next((package.version for package in distributions(name="flexqp")), "(not installed)"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Solve quadratic programs, and get a usable point even when the constraints conflict."""
