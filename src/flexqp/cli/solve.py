"""`flexqp solve PATHS`."""

import collections
import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from flexqp._util.atomic_write import write_atomically
from flexqp._util.text import escape_control_characters
from flexqp.batch.many import solve_many
from flexqp.batch.threads import count_usable_cores
from flexqp.cli.errors import BAD_INPUT, report_input_errors
from flexqp.cli.output import IMAGE_EXTENSIONS, save_figure, write_stdout
from flexqp.explanation import format_result
from flexqp.formats import is_problem_file, read
from flexqp.formats.json_file import format_json
from flexqp.qp import solver
from flexqp.qp.history import History, solve_with_history
from flexqp.result import Result, Status
from flexqp.settings import KKT_KINDS, METHODS, Settings

EXIT_CODES = {
    Status.optimal: 0,
    Status.infeasible: 3,
    Status.unbounded: 4,
    Status.inaccurate: 5,
    Status.iteration_limit: 6,
    Status.time_limit: 7,
    Status.numerical_error: 8,
}
_RESULT_VERSION = 1
_RESULT_SUFFIX = ".result.json"
_DEFAULT_SETTINGS = Settings()


def _convert_to_tree(result: Result) -> dict[str, Any]:
    """Return the content of the JSON result."""
    tree = {"flexqp_result_format": _RESULT_VERSION}
    tree |= {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    certificate = None if result.certificate is None else result.certificate._asdict()
    return tree | {"names": dataclasses.asdict(result.names), "certificate": certificate}


def _check_output_path(output: Path, file: Path) -> None:
    """Validate `output` before the solve, which may be slow."""
    if output.is_dir():
        raise ValueError(f"--output {output} is a directory. Give the name of a file.")
    if not output.parent.is_dir():
        raise ValueError(f"--output {output}: there is no directory {output.parent}.")
    if output.exists() and output.samefile(file):
        raise ValueError(f"--output {output} is the problem file itself. Give another name.")
    if output.suffix.lower() in (".npz", ".mat", ".mps", ".qps", ".sif", ".gz", ".csv", ".safetensors"):
        raise ValueError(f"--output writes JSON, so {output} would be misnamed. End the name in .json.")


def _save_overview(history: History, path: Path) -> None:
    from flexqp import plots

    save_figure(plots.overview(history), path)


def _create_output_paths(option: str, directory: Path, files: list[Path], suffix: str) -> list[Path]:
    """Create `directory`, and return the path in it for each of `files`, with `suffix` appended to its name."""
    has_file_extension = directory.suffix.lower() in (".json", *IMAGE_EXTENSIONS)
    if directory.is_file() or (has_file_extension and not directory.exists()):
        raise ValueError(f"{option} {directory} must be a directory, which gets a file for each problem.")
    targets = [directory / (file.name + suffix) for file in files]
    name, count = collections.Counter(target.name.lower() for target in targets).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{option} would write {name} for {count} problems. Solve files of the same name separately.")
    if overwritten := {file.resolve() for file in files}.intersection(target.resolve() for target in targets):
        raise ValueError(f"{option} would overwrite {min(overwritten)}, which is one of the problem files.")
    directory.mkdir(parents=True, exist_ok=True)
    return targets


def _resolve_plot_path(plot: Path, file: Path) -> Path:
    """Return the image path for one problem `file`. `plot` is an image path or a directory."""
    if plot.suffix.lower() not in IMAGE_EXTENSIONS:
        if plot.suffix and not plot.is_dir():
            raise ValueError(f"--plot {plot} must be a directory, or end in {', '.join(IMAGE_EXTENSIONS)}.")
        return _create_output_paths("--plot", plot, [file], ".png")[0]
    if not plot.parent.is_dir():
        raise ValueError(f"--plot {plot}: there is no directory {plot.parent}.")
    return plot


def _solve_file(file: Path, settings: dict[str, Any], json: bool, output: Path | None, plot: Path | None) -> int:
    """Solve one problem, print its summary, and return the exit code."""
    if output is not None:
        _check_output_path(output, file)
    problem = read(file)
    plot = plot and _resolve_plot_path(plot, file)
    history = None if plot is None else solve_with_history(problem, **settings)
    result = solver.solve(problem, **settings) if history is None else history.result
    document = format_json(_convert_to_tree(result)) if json or output else ""
    try:
        if output is not None:
            write_atomically(output, document.encode())
    finally:  # The result is printed even if it could not be saved.
        write_stdout(document if json else format_result(result, is_explanation_first=True) + "\n")
    if history is not None and plot is not None:
        _save_overview(history, plot)
    return EXIT_CODES[result.status]


def _list_problem_files(paths: list[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by the problem files directly in it."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        children = [
            file
            for file in sorted(path.iterdir())
            if is_problem_file(file)
            and not (file.is_dir() or file.name.endswith(_RESULT_SUFFIX) or file.name.startswith("."))
        ]
        if not children:
            raise ValueError(f"The directory {path} has no problem files.")
        files += children
    return files


def _solve_and_plot_files(files: list[Path], image_paths: list[Path], settings: dict[str, Any]) -> Iterator[Result]:
    """Process `files` sequentially, because Matplotlib is not thread-safe."""
    for file, image_path in zip(files, image_paths, strict=True):
        try:
            history = solve_with_history(read(file), **settings)
        except (ValueError, OSError, MemoryError) as error:
            yield Result.from_invalid_input(str(error) or "Out of memory.")
        else:
            yield history.result
            _save_overview(history, image_path)


def _format_result_line(result: Result) -> str:
    if result.error is not None:
        return f"{'error':15}  {escape_control_characters(result.error)}"
    return f"{result.status:15}  objective {result.objective:<17.10g} violation {result.violation:.3g}"


def _solve_files(
    files: list[Path], settings: dict[str, Any], json: bool, output: Path | None, plot: Path | None, jobs: int | None
) -> int:
    """Solve several problems, print one line for each, and return the first nonzero exit code."""
    exit_code, status_counts = 0, collections.Counter[str]()
    labels = [escape_control_characters(str(file)) for file in files]
    label_width = max(map(len, labels))
    with ThreadPoolExecutor(1 if settings["verbose"] else jobs or count_usable_cores()) as pool:
        stream = solve_many(files, pool, chunk_size=1, max_pending=64, **settings)
        output_paths = [] if output is None else _create_output_paths("--output", output, files, _RESULT_SUFFIX)
        results: Iterator[Result] = stream
        if plot is not None:
            results = _solve_and_plot_files(files, _create_output_paths("--plot", plot, files, ".png"), settings)
        with contextlib.closing(stream):
            for index, result in enumerate(results):
                document = ""
                if json or output_paths:
                    document = format_json({"file": str(files[index])} | _convert_to_tree(result))
                summary = f"{labels[index]:{label_width}}  {_format_result_line(result)}"
                write_stdout((document.replace("\n", "") if json else summary) + "\n")
                if output_paths:
                    write_atomically(output_paths[index], document.encode())
                is_invalid = result.error is not None
                status_counts["error" if is_invalid else result.status] += 1
                exit_code = exit_code or (BAD_INPUT if is_invalid else EXIT_CODES[result.status])
    print(", ".join(f"{count} {status}" for status, count in status_counts.items()), file=sys.stderr)
    return exit_code


def solve_problems(
    paths: Annotated[
        list[Path], typer.Argument(help="Directories, or .json, .npz, .mat, .mps, .qps or .sif files (also .gz).")
    ],
    json: Annotated[bool, Option("--json", help="Print the whole result as JSON instead of a summary.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", help="A file or directory for the JSON.")] = None,
    plot: Annotated[Path | None, Option(help="Plot the solve in this .png, .svg or .pdf file, or directory.")] = None,
    jobs: Annotated[int | None, Option("--jobs", "-j", min=1, help="Parallel solves.  [default: all cores]")] = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Log each round on stderr.")] = False,
    eps_abs: Annotated[float, Option(help="Absolute tolerance.")] = _DEFAULT_SETTINGS.eps_abs,
    eps_rel: Annotated[float, Option(help="Relative tolerance.")] = _DEFAULT_SETTINGS.eps_rel,
    time_limit: Annotated[float | None, Option(help="Stop after this many seconds.")] = _DEFAULT_SETTINGS.time_limit,
    max_iterations: Annotated[int, Option(help="Stop after this many iterations.")] = _DEFAULT_SETTINGS.max_iterations,
    policy: Annotated[str | None, Option(help="default, adaptive, fixed, or a file of weights.")] = None,
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS)}.")] = _DEFAULT_SETTINGS.method,
    kkt: Annotated[str, Option(help=f"The linear algebra: one of {', '.join(KKT_KINDS)}.")] = _DEFAULT_SETTINGS.kkt,
) -> None:
    """Solve the problem in a file, or those in several files and directories.

    Exit codes: 0 optimal, 2 bad input, 3 infeasible, 4 unbounded, 5 inaccurate, 6 iteration limit, 7 time limit,
    8 numerical error. With several problems, the first that is not optimal decides.
    """
    with report_input_errors():
        settings = dataclasses.asdict(
            Settings(
                eps_abs=eps_abs,
                eps_rel=eps_rel,
                time_limit=time_limit,
                max_iterations=max_iterations,
                verbose=verbose,
                policy=policy,
                method=method,
                kkt=kkt,
            )
        )
        if plot is not None:
            importlib.import_module("flexqp.plots")
        if len(paths) == 1 and not paths[0].is_dir():
            exit_code = _solve_file(paths[0], settings, json, output, plot)
        else:
            exit_code = _solve_files(_list_problem_files(paths), settings, json, output, plot, jobs)
    raise typer.Exit(exit_code)
