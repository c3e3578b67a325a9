"""`flexqp train FOLDER` and `flexqp certify FOLDER`."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flexqp import learn
from flexqp.cli.errors import report_input_errors
from flexqp.formats.json_file import format_json
from flexqp.settings import KKT_KINDS, METHODS, Settings

_GUARANTEES_VERSION = 1
_DEFAULT_SETTINGS = Settings()

ProblemDirectory = Annotated[
    Path,
    typer.Argument(metavar="FOLDER", help="Problem files, and subdirectories that each hold a warm-started sequence."),
]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]


def _check_output_path(output: Path) -> None:
    """Validate `output` before the training, which may be slow."""
    if output.is_dir() or output.suffix.lower() != ".safetensors":
        raise ValueError(f"--output {output} must name a file that ends in .safetensors.")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise ValueError(f"--output {output}: there is no writable directory {output.parent}.")


def train_policy(
    directory: ProblemDirectory,
    output: Annotated[Path, Option("--output", "-o", help="The policy file to write.")] = Path("policy.safetensors"),
    policy: Annotated[str, Option(help="The initial weights: default, scratch, or a file of weights.")] = "default",
    loss: Annotated[str, Option(help="residual, error (the paper's) or log_error.")] = "residual",
    updates: Annotated[int, Option(help="Steps of gradient descent.")] = 500,
    generations: Annotated[int | None, Option(help="Generations of evolution strategies.")] = None,
    rounds: Annotated[int | None, Option(help="Rounds to unroll. By default, what the problems need.")] = None,
    rate: Annotated[float, Option(help="The peak learning rate.")] = 0.01,
    validation: Annotated[float, Option(help="The fraction of the problems that is held out.")] = 0.2,
    seed: Seed = 0,
    checkpoint: Annotated[Path | None, Option(help="By default, the output's name with .checkpoint added.")] = None,
    eps_abs: Annotated[float, Option(help="The absolute tolerance you will solve to.")] = _DEFAULT_SETTINGS.eps_abs,
    eps_rel: Annotated[float, Option(help="The relative tolerance you will solve to.")] = _DEFAULT_SETTINGS.eps_rel,
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS[:2])}.")] = _DEFAULT_SETTINGS.method,
    kkt: Annotated[str, Option(help=f"The linear algebra: one of {', '.join(KKT_KINDS)}.")] = _DEFAULT_SETTINGS.kkt,
) -> None:
    """Tune a policy to the problems in FOLDER. If it is stopped, the same command resumes."""
    with report_input_errors():
        _check_output_path(output)
        checkpoint = checkpoint or output.with_name(output.name + ".checkpoint")
        if checkpoint.resolve() == output.resolve():
            raise ValueError("--checkpoint and --output name the same file. They must differ.")
        trained = learn.train(
            directory,
            policy=policy,
            loss=loss,
            updates=updates,
            generations=generations,
            rounds=rounds,
            rate=rate,
            validation=validation,
            seed=seed,
            checkpoint=checkpoint,
            eps_abs=eps_abs,
            eps_rel=eps_rel,
            method=method,
            kkt=kkt,
        )
        trained.save(output)
        checkpoint.unlink(missing_ok=True)


def certify_policy(
    directory: ProblemDirectory,
    policy: Annotated[str | None, Option(help="default, or a file of weights not trained on these problems.")] = None,
    rounds: Annotated[int, Option(help="K: the rounds after which the losses are bounded.")] = 2,
    factorizations: Annotated[int, Option(help="The budget within which a solve counts as a success.")] = 6,
    tolerance: Annotated[float, Option(help="The accuracy that a success must reach.")] = 1e-6,
    confidence: Annotated[float, Option(help="The probability that each statement holds.")] = 0.99,
    spread: Annotated[float, Option(help="The prior's standard deviation.")] = 0.005,
    updates: Annotated[int, Option(help="Steps of training on the bound.")] = 100,
    draws: Annotated[int, Option(help="Solves with sampled weights.")] = 20_000,
    seed: Seed = 0,
    json: Annotated[bool, Option("--json", help="Print the bounds as JSON instead of sentences.")] = False,
) -> None:
    """Bound how a policy does on new problems like those in FOLDER. Choose the options before you see them."""
    with report_input_errors():
        guarantees = learn.certify(
            directory,
            policy,
            rounds=rounds,
            factorizations=factorizations,
            tolerance=tolerance,
            confidence=confidence,
            spread=spread,
            updates=updates,
            draws=draws,
            seed=seed,
        )
    tree = {"flexqp_guarantees_format": _GUARANTEES_VERSION}
    tree |= {field.name: getattr(guarantees, field.name) for field in dataclasses.fields(guarantees) if field.repr}
    losses = {"log_loss": guarantees.log_loss._asdict(), "relative_error": guarantees.relative_error._asdict()}
    typer.echo(format_json(tree | losses) if json else f"{guarantees}\n", nl=False)
