"""MPS and QPS files, in free or fixed format."""

import io

from flexqp.formats.mps_reader import parse_problem
from flexqp.formats.mps_tokenizer import LineError, NotFixedFormatError, convert_fixed_to_free, read_chunks
from flexqp.formats.mps_writer import generate_lines
from flexqp.problem import Problem


def read_problem(stream: io.BufferedReader) -> Problem:
    # Invalid UTF-8 is harmless in comments, and escaping it keeps distinct names distinct.
    with io.TextIOWrapper(stream, "utf-8-sig", "backslashreplace") as text:
        try:
            return parse_problem(read_chunks(text))
        except LineError as error:
            if not text.seekable():
                raise
            free_format_error = error.with_traceback(None)  # The traceback would keep the parsed data in memory.
        # A fixed-format file is also valid free format, unless it has spaces in names or numbers in the margin.
        text.seek(0)
        try:
            return parse_problem(map(convert_fixed_to_free, read_chunks(text)))
        except NotFixedFormatError:
            raise free_format_error from None
        except LineError as fixed_format_error:
            raise max(free_format_error, fixed_format_error, key=lambda error: error.line) from None


def encode_problem(problem: Problem, fixed: bool = False) -> bytes:
    return ("\n".join(generate_lines(problem, fixed)) + "\n").encode()
