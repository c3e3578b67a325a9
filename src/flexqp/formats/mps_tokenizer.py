"""Splits MPS text into batches of records. A record is one line, as a sequence of fields.

Each batch is processed with NumPy and string methods, so that Python does not loop over its lines.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np

from flexqp.formats.file_io import CHUNK_SIZE, MAX_TOKEN_LENGTH

# Replaces a space inside a name of a fixed-format file. It encodes to the byte 0xFF, which UTF-8 never uses.
_MASKED_SPACE = "\udcff"
_FIXED_FIELDS = (slice(1, 3), slice(4, 12), slice(14, 22), slice(24, 36), slice(39, 47), slice(49, 61))
_FIXED_GAPS = (slice(3, 4), slice(12, 14), slice(22, 24), slice(36, 39), slice(47, 49), slice(61, 72))

CONSTRAINT_SECTIONS = ("ROWS", "LAZYCONS", "DELAYEDROWS")
CUT_SECTIONS = ("USERCUTS", "MODELCUTS")
QUADRATIC_SECTIONS = ("QUADOBJ", "QUADS", "HESSIAN", "QMATRIX", "QSECTION")
_SECTIONS_WITH_ARGUMENT = ("OBJSENSE", "OBJNAME", "QSECTION")
_SECTIONS = {"NAME", "COLUMNS", "RHS", "RANGES", "BOUNDS", "ENDATA"}.union(
    CONSTRAINT_SECTIONS, CUT_SECTIONS, QUADRATIC_SECTIONS, _SECTIONS_WITH_ARGUMENT
)
_UNSUPPORTED_SECTIONS = {
    "SOS": "special ordered sets",
    "SETS": "special ordered sets",
    "QCMATRIX": "quadratic constraints",
    "CSECTION": "cones",
    "INDICATORS": "indicator constraints",
    "GENCONS": "general constraints",
    "PWLOBJ": "a piecewise-linear objective",
}
_KEYWORDS = np.array([*_SECTIONS, *_UNSUPPORTED_SECTIONS], "S12")


class LineError(ValueError):
    """An error at the one-based `line` of the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line = int(line)


class NotFixedFormatError(Exception):
    """A line has text outside the fixed columns."""


def decode_field(field: bytes) -> str:
    return field.replace(b"\xff", b" ").decode()


def quote_field(field: bytes) -> str:
    return repr(decode_field(field)[:60])


def _parse_number(field: bytes) -> float:
    """Parse `field`, which may have a Fortran exponent such as 1.5D+03. Return NaN if it is not a number."""
    try:
        return float(field.lower().replace(b"d", b"e"))
    except ValueError:
        return np.nan


@dataclass(frozen=True)
class Records:
    """Record i consists of `fields[start[i] : start[i] + count[i]]`, and is on line `line[i]` of the file."""

    fields: np.ndarray
    has_dollar_prefix: np.ndarray  # For each entry of `fields`.
    start: np.ndarray
    count: np.ndarray
    line: np.ndarray

    def __len__(self) -> int:
        return self.start.size

    def __getitem__(self, index: Any) -> Records:
        return Records(self.fields, self.has_dollar_prefix, self.start[index], self.count[index], self.line[index])

    def skip_fields(self, count: int | np.ndarray) -> Records:
        """Return the records without their first `count` fields."""
        return Records(self.fields, self.has_dollar_prefix, self.start + count, self.count - count, self.line)

    def strip_comments(self, is_name: Callable[[bytes], bool]) -> Records:
        """Truncate each record at a field that starts with $, from the third on, unless `is_name` accepts it."""
        first, end = self.start[0], self.start[-1] + self.count[-1]
        candidates = first + np.flatnonzero(self.has_dollar_prefix[first:end])
        candidates = candidates[~np.fromiter(map(is_name, self.fields[candidates]), bool, candidates.size)]
        record = np.searchsorted(self.start, candidates, side="right") - 1
        field_index, count = candidates - self.start[record], self.count.copy()
        np.minimum.at(count, record[field_index >= 2], field_index[field_index >= 2])
        return Records(self.fields, self.has_dollar_prefix, self.start, count, self.line)

    def get_fields(self, index: int) -> np.ndarray:
        return self.fields[self.start + index]

    def get_keywords(self) -> np.ndarray:
        """Return the first field of each record in upper case, truncated so that a long field needs no memory."""
        return np.strings.upper(self.get_fields(0).astype("S12"))

    def quote(self, record: int, field_index: int = 0) -> str:
        return quote_field(self.fields[self.start[record] + field_index])

    def reject(self, is_invalid: np.ndarray, format_cause: Callable[[int], str]) -> None:
        """Raise a `LineError` for the first record where `is_invalid` holds. `format_cause` receives its index."""
        if is_invalid.any():
            record = int(is_invalid.argmax())
            raise LineError(self.line[record], format_cause(record))

    def check_field_counts(self, counts: tuple[int, ...], description: str) -> None:
        is_invalid = ~np.isin(self.count, counts)
        self.reject(is_invalid, lambda i: f"expected {description}, but found {self.count[i]} field(s).")

    def parse_numbers(self, index: int) -> np.ndarray:
        fields = self.get_fields(index).tolist()
        try:
            values = np.fromiter(map(float, fields), float, len(fields))
        except ValueError:
            values = np.fromiter(map(_parse_number, fields), float, len(fields))
        self.reject(
            np.isnan(values), lambda i: f"{self.quote(i, index)} is not a number. Write it like -1234.5 or 1e-3."
        )
        return values

    def split_pairs(self) -> tuple[Records, np.ndarray]:
        """Return one record for each (name, value) pair, and the index of the record that contained it."""
        origin = np.repeat(np.arange(len(self)), self.count // 2)
        is_second_pair = np.diff(origin, prepend=-1) == 0
        return self[origin].skip_fields(2 * is_second_pair), origin


def read_chunks(stream: TextIO) -> Iterator[str]:
    """Yield the text of `stream` in chunks of complete lines. Only a line that exceeds the limit is split."""
    while text := stream.read(CHUNK_SIZE):
        text += stream.readline(MAX_TOKEN_LENGTH + 1)
        yield text.replace("\N{NO-BREAK SPACE}", " ").replace("\x1a", " ")  # DOS ends a text file with 0x1A.


def convert_fixed_to_free(text: str) -> str:
    """Return `text` with the spaces inside its names masked, or raise `NotFixedFormatError`."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if line.startswith(" "):
            kind, name, *rest = (line[field].strip().replace(" ", _MASKED_SPACE) for field in _FIXED_FIELDS)
            # Only a ROWS record ends with its first name. Any other such record is in free format.
            is_free_format = _MASKED_SPACE in name and len(kind) != 1 and not any(rest)
            if is_free_format or any(line[gap].strip() for gap in _FIXED_GAPS):
                raise NotFixedFormatError
            lines[index] = " ".join(["", kind, name, *rest])
    return "\n".join(lines)


def _tokenize_chunk(text: str, first_line: int) -> tuple[Records, np.ndarray]:
    """Return the lines that are neither blank nor comments, and whether each starts in the first column."""
    content = text.encode(errors="surrogateescape")
    codes = np.frombuffer(b"\n" + content + b"\n", np.uint8)
    newlines = np.flatnonzero(codes == ord("\n"))
    if (is_too_long := np.diff(newlines) - 1 > MAX_TOKEN_LENGTH).any():
        cause = f"the line is longer than the limit of {MAX_TOKEN_LENGTH:,} bytes."
        raise LineError(first_line + int(is_too_long.argmax()), cause)
    is_space = (codes == 32) | ((codes >= 9) & (codes <= 13))  # The separators of `bytes.split`.
    field_offsets = np.flatnonzero(is_space[:-1] > is_space[1:]) + 1
    fields = np.fromiter(content.split(), object, field_offsets.size)
    line_starts = np.searchsorted(field_offsets, newlines)
    field_counts = np.diff(line_starts)
    lines = np.flatnonzero(field_counts)
    records = Records(
        fields, codes[field_offsets] == ord("$"), line_starts[lines], field_counts[lines], first_line + lines
    )
    offsets = field_offsets[records.start]
    is_unindented = codes[offsets - 1] == ord("\n")
    is_comment = (codes[offsets] == ord("*")) & (is_unindented | is_space[offsets + 1])
    return records[~is_comment], is_unindented[~is_comment]


class SectionSplitter:
    """Assigns the records of a file to its sections. `seen` holds the keywords of the sections so far."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self._section = ""

    def iterate_batches(self, chunks: Iterable[str]) -> Iterator[tuple[str, Records]]:
        """Yield (keyword, records). The argument of a header, as in `OBJSENSE MAX`, is the section's first record."""
        first_line, last_line = 1, 0
        for text in chunks:
            records, is_unindented = _tokenize_chunk(text, first_line)
            first_line += text.count("\n")
            if len(records):
                last_line = records.line[-1]
                yield from self._split_chunk(records, is_unindented)
        if not self._section:
            raise ValueError("the file contains only comments and blank lines.")
        if self._section != "ENDATA":
            raise LineError(last_line, "the file ends without ENDATA, so it may be truncated.")

    def _split_chunk(self, records: Records, is_unindented: np.ndarray) -> Iterator[tuple[str, Records]]:
        is_candidate = is_unindented | (records.count <= 2)
        is_candidate[0] |= not self._section
        candidates = np.flatnonzero(is_candidate)
        keywords = records[candidates].get_keywords()
        is_keyword = np.isin(keywords, _KEYWORDS)
        start = 0
        for index, encoded in zip(candidates[is_keyword].tolist(), keywords[is_keyword].tolist(), strict=True):
            keyword = encoded.decode()
            if not self._is_header(keyword, records.count[index], is_unindented[index]):
                continue
            yield from self._check_body(records[start:index], is_unindented[start:index])
            if keyword in _UNSUPPORTED_SECTIONS:
                cause = f"{keyword} declares {_UNSUPPORTED_SECTIONS[keyword]}, which a QP cannot have."
                raise LineError(records.line[index], cause)
            if keyword in self.seen and keyword != "ENDATA":
                raise LineError(records.line[index], f"there is already a {keyword} section.")
            self.seen.add(keyword)
            self._section, start = keyword, index + 1
            if keyword in _SECTIONS_WITH_ARGUMENT and records.count[index] == 2:
                yield keyword, records[index:start].skip_fields(1)
        yield from self._check_body(records[start:], is_unindented[start:])

    def _is_header(self, keyword: str, field_count: int, is_unindented: bool) -> bool:
        # Text after ENDATA is ignored, except for more sections: some writers put the quadratic terms there.
        has_ended = self._section == "ENDATA"
        if keyword in _UNSUPPORTED_SECTIONS:
            return field_count == 1 or (is_unindented and (field_count == 2 or not has_ended))
        if keyword == "NAME":
            return "ROWS" not in self.seen and not has_ended
        if keyword == "ENDATA" and has_ended:
            return False
        return field_count == 1 or (field_count == 2 and keyword in _SECTIONS_WITH_ARGUMENT)

    def _check_body(self, records: Records, is_unindented: np.ndarray) -> Iterator[tuple[str, Records]]:
        """Yield `records` as a batch of the current section, unless they are ignored or contain an unknown header."""
        if not len(records) or self._section == "ENDATA":
            return
        if self._section in ("", "NAME"):
            is_unknown_header = np.ones(len(records), bool)
        else:
            is_unknown_header = is_unindented & (records.count == 1) & (self._section not in ("OBJSENSE", "OBJNAME"))
        records.reject(
            is_unknown_header, lambda i: f"{records.quote(i)} is not a section of an MPS file. A comment starts with *."
        )
        yield self._section, records
