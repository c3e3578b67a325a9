"""Error reporting for all commands."""

import contextlib
import sys
from collections.abc import Iterator

import typer

from flexqp._util.text import escape_control_characters

BAD_INPUT = 2  # The exit code that Typer uses for an invalid option.


@contextlib.contextmanager
def report_input_errors() -> Iterator[None]:
    """Convert an error that user input can cause into one line on stderr and the exit code `BAD_INPUT`."""
    try:
        yield
    except (OSError, ValueError, MemoryError, ModuleNotFoundError) as error:
        message = str(error) or "Out of memory."
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        print("Error:", escape_control_characters(message.replace("\n", " ")), file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None
