"""A pull parser for JSON, whose memory use is independent of the size of the document.

It finds the extent of each value or batch of array elements, and leaves the decoding to the `json` module.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from flexqp.formats.file_io import CHUNK_SIZE, MAX_TOKEN_LENGTH

_MAX_DEPTH = 100
_WHITESPACE = re.compile(r"[ \t\n\r]*")
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_DECODER = json.JSONDecoder()


@functools.cache
def _compile_batch_pattern() -> re.Pattern[str]:
    """Return a pattern for consecutive array elements that are each followed by a comma. It only balances brackets."""
    alternatives = _STRING
    for _ in range(_MAX_DEPTH):
        alternatives = rf'{_STRING}|[\[{{](?:[^\[\]{{}}"]++|{alternatives})*+[\]}}]'
    unquoted_scalars = r'[^\[\]{}",\s][^\[\]{}"]*'  # A whole run, up to its last comma, in one step.
    return re.compile(rf"(?:\s*+(?:{unquoted_scalars}|{alternatives})\s*+,)++")


class JSONParser:
    """Reads the values in `stream` in document order. A syntax error raises a ValueError with its line and column."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._buffer, self._position = stream, "", 0
        self._is_exhausted, self._depth = False, 0
        self._line_offset = self._column_offset = 0  # The location of the buffer's start in the document.

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the document."""
        while True:
            if whitespace := _WHITESPACE.match(self._buffer, self._position):
                self._position = whitespace.end()
            if self._is_exhausted or len(self._buffer) - self._position > MAX_TOKEN_LENGTH:
                return self._buffer[self._position : self._position + 1]
            self._refill_buffer()

    def read_scalar(self) -> Any:
        """Read a string, a number, a Boolean or null."""
        self.peek_character()
        start = self._position
        try:
            value, self._position = _DECODER.raw_decode(self._buffer, start)
        except json.JSONDecodeError as error:
            if self._is_exhausted or not error.msg.startswith("Unterminated"):
                raise self._create_syntax_error(error.msg, error.pos) from None
            value, self._position = None, len(self._buffer)
        if self._position - start > MAX_TOKEN_LENGTH:
            raise ValueError(f"a string or number is longer than the limit of {MAX_TOKEN_LENGTH:,} characters.")
        return value

    def iterate_keys(self) -> Iterator[str]:
        """Yield each key of an object. The caller must consume the value before it requests the next key."""
        for _ in self._iterate_items("}"):
            if self.peek_character() != '"':
                raise self._create_syntax_error("Expecting property name enclosed in double quotes", self._position)
            key = self.read_scalar()
            self._consume_delimiter(":")
            yield key

    def iterate_batches(self) -> Iterator[list[Any] | None]:
        """Yield the elements of an array in lists. None means that the caller must consume one element itself."""
        for _ in self._iterate_items("]"):
            while self.peek_character() and (
                batch := _compile_batch_pattern().match(self._buffer, self._position, self._position + CHUNK_SIZE)
            ):
                try:
                    elements = json.loads(f"[{batch[0][:-1]}]")
                except json.JSONDecodeError as error:
                    raise self._create_syntax_error(error.msg, self._position + error.pos - 1) from None
                self._position = batch.end()
                yield elements
            yield None

    def skip_value(self) -> None:
        character = self.peek_character()
        if character == "{":
            for _ in self.iterate_keys():
                self.skip_value()
        elif character == "[":
            for batch in self.iterate_batches():
                if batch is None:
                    self.skip_value()
        else:
            self.read_scalar()

    def check_end(self) -> None:
        if self.peek_character():
            raise self._create_syntax_error("Extra data", self._position)

    def _iterate_items(self, closing_bracket: str) -> Iterator[None]:
        """Consume the brackets and commas of the container at the current position, and yield before each item."""
        self._position, self._depth = self._position + 1, self._depth + 1
        if self._depth > _MAX_DEPTH:
            raise ValueError(f"the brackets are nested deeper than the limit of {_MAX_DEPTH} levels.")
        if self.peek_character() != closing_bracket:
            yield
            while self.peek_character() != closing_bracket:
                self._consume_delimiter(",")
                yield
        self._position, self._depth = self._position + 1, self._depth - 1

    def _consume_delimiter(self, delimiter: str) -> None:
        if self.peek_character() != delimiter:
            raise self._create_syntax_error(f"Expecting {delimiter!r} delimiter", self._position)
        self._position += 1

    def _refill_buffer(self) -> None:
        self._line_offset, self._column_offset = self._get_location(self._position)
        text = self._stream.read(MAX_TOKEN_LENGTH + CHUNK_SIZE)
        self._buffer, self._position, self._is_exhausted = self._buffer[self._position :] + text, 0, not text

    def _get_location(self, position: int) -> tuple[int, int]:
        """Return the zero-based line and column of the buffer's `position` in the document."""
        newline_count = self._buffer.count("\n", 0, position)
        if not newline_count:
            return self._line_offset, self._column_offset + position
        return self._line_offset + newline_count, position - self._buffer.rfind("\n", 0, position) - 1

    def _create_syntax_error(self, cause: str, position: int) -> ValueError:
        line, column = self._get_location(position)
        context = self._buffer[max(0, position - 20) : position + 20]
        return ValueError(
            f"line {line + 1}, column {column + 1}: not valid JSON near {context!r}: {cause}. "
            "JSON has double quotes, no comments and no comma after the last item."
        )
