"""Problem files. The extension selects the format, and an additional `.gz` selects gzip compression."""

import functools
import gzip
import os
from pathlib import Path
from types import ModuleType

from flexqp._util.atomic_write import write_atomically
from flexqp._util.text import escape_control_characters
from flexqp.data.labels import get_explicit_names
from flexqp.formats import json_file, mat_file, mps_file, npz_file
from flexqp.formats.fields import UnsupportedFieldError
from flexqp.formats.file_io import open_stream
from flexqp.problem import Problem

_FORMATS = {
    ".json": json_file,
    ".npz": npz_file,
    ".mat": mat_file,
    ".mps": mps_file,
    ".qps": mps_file,
    ".sif": mps_file,
}


def _get_extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _get_format(path: Path) -> tuple[ModuleType, bool]:
    """Return the module that implements the format of `path`, and whether the file is gzipped."""
    if (module := _FORMATS.get(_get_extension(path))) is None:
        raise ValueError(f"the name must end in one of {', '.join(_FORMATS)}, with or without .gz after it.")
    return module, path.name.lower().endswith(".gz")


def is_problem_file(path: Path) -> bool:
    """Return True if `read` supports the extension of `path`."""
    return _get_extension(path) in _FORMATS


def read(path: str | os.PathLike[str]) -> Problem:
    """Read the problem in a .json, .npz, .mat, .mps, .qps or .sif file, which may be gzipped.

    Raises:
        ValueError: If the content is invalid or exceeds a size limit. The message gives `path` and the cause.
        OSError: If the file cannot be opened.
    """
    try:
        module, is_gzipped = _get_format(Path(path))
        with open_stream(Path(path), is_gzipped) as stream:
            return module.read_problem(stream)
    except ValueError as error:
        raise ValueError(escape_control_characters(f"{path}: {error}")) from None


def write(problem: Problem, path: str | os.PathLike[str], *, fixed: bool = False) -> None:
    """Write `problem` to `path` atomically, in the format that the extension selects.

    `fixed=True` selects MPS in fixed columns, which rounds numbers to 12 characters. Names that come from pandas
    labels are omitted if the format cannot store them.

    Raises:
        ValueError: If the format cannot store a part of the problem.
        OSError: If the file cannot be written. An existing file is then unchanged.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"write takes a Problem and then a path, but its first argument is a {type(problem).__name__}.")
    try:
        module, is_gzipped = _get_format(Path(path))
        if fixed and module is not mps_file:
            raise ValueError("fixed=True is for .mps, .qps and .sif files only.")
        encode_problem = functools.partial(module.encode_problem, fixed=True) if fixed else module.encode_problem
        try:
            content = encode_problem(problem)
        except UnsupportedFieldError:
            content = encode_problem(problem.replace(names=get_explicit_names(problem.names, problem._labels)))
    except ValueError as error:
        raise ValueError(escape_control_characters(f"{path}: {error}")) from None
    write_atomically(Path(path), gzip.compress(content, compresslevel=6, mtime=0) if is_gzipped else content)
