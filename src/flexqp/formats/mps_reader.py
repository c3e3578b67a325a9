"""Builds a `Problem` from the records of an MPS file, one batch at a time."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from flexqp.formats.mps_tokenizer import (
    CONSTRAINT_SECTIONS,
    CUT_SECTIONS,
    QUADRATIC_SECTIONS,
    LineError,
    Records,
    SectionSplitter,
    decode_field,
    quote_field,
)
from flexqp.formats.rows import convert_infinities, mirror_triangle, split_rows
from flexqp.names import Names
from flexqp.problem import Problem

_CONTINUOUS_ONLY = "but only continuous variables are supported."
_DISCRETE_BOUNDS = {
    b"BV": "binary",
    b"LI": "an integer",
    b"UI": "an integer",
    b"SC": "semi-continuous",
    b"SI": "semi-integer",
}
_MARKERS = {quote + word + quote for word in (b"MARKER", b"marker", b"Marker") for quote in (b"", b"'", b'"')}
_SENSES = (b"MIN", b"MINIMIZE", b"MINIMISE", b"MAX", b"MAXIMIZE", b"MAXIMISE")
_SENSE_COMMENT = re.compile(r"^[ \t]*\*[ \t]*SENSE[ \t]*:[ \t]*(MAX|MIN)", re.IGNORECASE | re.MULTILINE)
# PuLP 4 negates the costs under *SENSE:Maximize, and earlier versions do not. Only the number format tells them
# apart: version 4 writes 1.000000000000e0, and the others write 1.000000000000e+00.
_PULP_4_NUMBER = re.compile(rb"-?\d\.\d{12}e(\d+|-\d)")


class _Entries(NamedTuple):
    """Matrix entries in coordinate form, with their lines in the file."""

    row: np.ndarray
    column: np.ndarray
    value: np.ndarray
    line: np.ndarray

    def reject(self, is_invalid: np.ndarray, format_cause: Callable[[int, int], str]) -> None:
        """Raise a `LineError` for the first entry where `is_invalid` holds, with `format_cause(row, column)`."""
        if is_invalid.any():
            k = is_invalid.argmax()
            raise LineError(self.line[k], format_cause(self.row[k], self.column[k]))


def _concatenate_entries(batches: list[_Entries]) -> _Entries:
    empty = _Entries(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0), np.empty(0, np.intp))
    return _Entries(*map(np.concatenate, zip(empty, *batches, strict=True)))


def _find_duplicates(major: np.ndarray, minor: np.ndarray | int = 0) -> np.ndarray:
    """Return True for each index pair that has an earlier occurrence."""
    keys = major.astype(np.int64) << 32 | minor
    if np.diff(np.sort(keys)).all():
        return np.zeros(keys.size, bool)
    is_duplicate = np.ones(keys.size, bool)
    is_duplicate[np.unique(keys, return_index=True)[1]] = False
    return is_duplicate


def _register_names(indices: dict[bytes, int], fields: np.ndarray) -> np.ndarray:
    """Append the new names among `fields` to `indices`, and return the index of each field."""
    names = fields.tolist()
    new_names = list(itertools.filterfalse(indices.__contains__, dict.fromkeys(names)))
    indices.update(zip(new_names, itertools.count(len(indices))))
    return np.fromiter(map(indices.__getitem__, names), np.intp, len(names))


def _test_membership(fields: np.ndarray, container: dict[bytes, int] | set[bytes]) -> np.ndarray:
    return np.fromiter(map(container.__contains__, fields.tolist()), bool, fields.size)


def _expand_values(values: dict[int, float], size: int, default: float) -> np.ndarray:
    vector = np.full(size, default)
    vector[list(values)] = list(values.values())
    return vector


def _parse_coefficients(pairs: Records) -> np.ndarray:
    values = pairs.parse_numbers(1)
    pairs.reject(np.isinf(values), lambda i: "a coefficient must be finite.")
    return values


class _ProblemBuilder:
    """Accumulates the sections of one file. `comment_sense` is "MAX" or "MIN" from PuLP's comment, or None."""

    def __init__(self, comment_sense: str | None) -> None:
        self._comment_sense, self._has_pulp_4_numbers = comment_sense, False
        self._arguments: dict[str, Records] = {}  # The one-field records of OBJSENSE, OBJNAME and QSECTION.
        self._set_names: dict[str, bytes] = {}
        self._rows: dict[bytes, int] = {}
        self._row_types: list[bytes] = []
        self._columns: dict[bytes, int] = {}
        self._is_in_integer_block = False
        self._linear_batches: list[_Entries] = []
        self._quadratic_batches: list[_Entries] = []
        self._row_values: dict[str, dict[int, float]] = {"RHS": {}, "RANGES": {}}
        self._lower_bounds: dict[int, float] = {}
        self._upper_bounds: dict[int, float] = {}
        self._bound_lines: dict[int, int] = {}

    def add_records(self, section: str, records: Records) -> None:
        records = records.strip_comments(lambda field: field in self._rows or field in self._columns)
        if section in ("OBJSENSE", "OBJNAME"):
            self._add_argument(section, records)
        elif section in CONSTRAINT_SECTIONS + CUT_SECTIONS:
            self._add_rows(section, records)
        elif section == "COLUMNS":
            self._add_columns(records)
        elif section == "BOUNDS":
            self._add_bounds(records)
        elif section in QUADRATIC_SECTIONS:
            self._add_quadratic_entries(section, records)
        else:
            self._add_row_values(section, records)

    def _quote_row(self, index: int) -> str:
        return quote_field(list(self._rows)[index])

    def _quote_column(self, index: int) -> str:
        return quote_field(list(self._columns)[index])

    def _look_up_rows(self, records: Records) -> np.ndarray:
        names = records.get_fields(0).tolist()
        try:
            return np.fromiter(map(self._rows.__getitem__, names), np.intp, len(names))
        except KeyError as error:
            index = names.index(error.args[0])
            raise LineError(records.line[index], f"row {records.quote(index)} is not declared in ROWS.") from None

    def _add_argument(self, section: str, records: Records) -> None:
        is_extra = np.arange(len(records)) >= (section not in self._arguments)
        records.reject(is_extra | (records.count != 1), lambda i: f"{section} takes a single word.")
        self._arguments[section] = records

    def _add_rows(self, section: str, records: Records) -> None:
        records.check_field_counts((2,), "a row's type and its name")
        types = records.get_keywords()
        is_known = np.isin(types, [b"N", b"E", b"L", b"G"])
        records.reject(~is_known, lambda i: f"the row type {records.quote(i)} is not N, E, L or G.")
        expected_indices = len(self._rows) + np.arange(len(records))
        is_duplicate = _register_names(self._rows, records.get_fields(1)) != expected_indices
        records.reject(is_duplicate, lambda i: f"row {records.quote(i, 1)} is declared twice.")
        # A cut is a hint for an integer solver, and is not part of the model.
        self._row_types += [b"CUT"] * len(records) if section in CUT_SECTIONS else types.tolist()

    def _remove_markers(self, records: Records) -> Records:
        """Return `records` without the integer markers, or raise a `LineError` if they enclose a variable."""
        is_marker = _test_membership(records.get_fields(1), {name for name in _MARKERS if name not in self._rows})
        markers = records[is_marker]
        types = np.strings.strip(markers.skip_fields(2).get_keywords(), b"'\"") if len(markers) else np.empty(0, "S1")
        markers.reject(~np.isin(types, [b"INTORG", b"INTEND"]), lambda i: "the marker is not INTORG or INTEND.")
        states = np.r_[self._is_in_integer_block, types == b"INTORG"]
        is_integer = states[np.cumsum(is_marker)] & ~is_marker
        records.reject(is_integer, lambda i: f"variable {records.quote(i)} is an integer, {_CONTINUOUS_ONLY}")
        self._is_in_integer_block = states[-1]
        return records[~is_marker]

    def _add_columns(self, records: Records) -> None:
        records.check_field_counts((3, 5), "a variable and one or two pairs of a row and a value")
        records = self._remove_markers(records)
        pairs, origin = records.skip_fields(1).split_pairs()
        columns = _register_names(self._columns, records.get_fields(0))[origin]
        entries = _Entries(self._look_up_rows(pairs), columns, _parse_coefficients(pairs), pairs.line)
        self._check_linear_entries(entries)
        self._linear_batches.append(entries)
        if self._comment_sense == "MAX" and not self._has_pulp_4_numbers:
            self._has_pulp_4_numbers = any(map(_PULP_4_NUMBER.fullmatch, pairs.get_fields(1)))

    def _check_linear_entries(self, entries: _Entries) -> None:
        entries.reject(
            _find_duplicates(entries.column, entries.row),
            lambda i, j: f"{self._quote_column(j)} already has an entry in row {self._quote_row(i)}.",
        )

    def _select_first_set(self, section: str, records: Records, has_set_name: np.ndarray) -> np.ndarray:
        """Return True for each record of the section's first set. A record without a set name belongs to it."""
        names = records[has_set_name].get_fields(0).tolist()
        is_selected = np.ones(len(records), bool)
        if names:
            first_name = self._set_names.setdefault(section, names[0])
            is_selected[has_set_name] = list(map(first_name.__eq__, names))
        return is_selected

    def _add_row_values(self, section: str, records: Records) -> None:
        """Add records of RHS or RANGES. An odd field count means that the set has a name."""
        records.check_field_counts((2, 3, 4, 5), "a set's name and one or two pairs of a row and a value")
        has_set_name = records.count % 2 == 1
        pairs, origin = records.skip_fields(has_set_name).split_pairs()
        rows, values = self._look_up_rows(pairs), convert_infinities(pairs.parse_numbers(1))
        is_selected = self._select_first_set(section, records, has_set_name)[origin]
        pairs, rows, values = pairs[is_selected], rows[is_selected], values[is_selected]
        stored = self._row_values[section]
        is_duplicate = _find_duplicates(rows) | np.fromiter(map(stored.__contains__, rows.tolist()), bool, rows.size)
        pairs.reject(is_duplicate, lambda i: f"row {pairs.quote(i)} already has a value in {section}.")
        for i in np.flatnonzero(np.isinf(values) & (section == "RHS")):
            if self._row_types[rows[i]] in (b"E", b"G" if values[i] > 0 else b"L"):
                raise LineError(pairs.line[i], f"no finite point meets the right-hand side {values[i]:g}.")
        stored.update(zip(rows.tolist(), values.tolist(), strict=True))

    def _add_bounds(self, records: Records) -> None:
        records.check_field_counts((2, 3, 4), "a bound's type, a set's name, a variable and a value")
        types = records.get_keywords()
        is_known = np.isin(types, [b"LO", b"UP", b"FX", b"FR", b"MI", b"PL", *_DISCRETE_BOUNDS])
        records.reject(~is_known, lambda i: f"the bound type {records.quote(i)} is not LO, UP, FX, FR, MI or PL.")
        has_value = ~np.isin(types, [b"FR", b"MI", b"PL", b"BV"])
        records.reject(has_value & (records.count == 2), lambda i: "the bound has no value.")
        has_set_name, records = records.count > 2 + has_value, records.skip_fields(1)
        is_selected = self._select_first_set("BOUNDS", records, has_set_name)
        records, types, has_value = (
            records.skip_fields(has_set_name)[is_selected],
            types[is_selected],
            has_value[is_selected],
        )
        records.reject(
            np.isin(types, list(_DISCRETE_BOUNDS)),
            lambda i: f"variable {records.quote(i)} is {_DISCRETE_BOUNDS[types[i]]}, {_CONTINUOUS_ONLY}",
        )
        columns, values = _register_names(self._columns, records.get_fields(0)), np.zeros(len(records))
        values[has_value] = convert_infinities(records[has_value].parse_numbers(1))
        for bounds, side_types, infinity in (
            (self._lower_bounds, [b"LO", b"FX", b"FR", b"MI"], -np.inf),
            (self._upper_bounds, [b"UP", b"FX", b"FR", b"PL"], np.inf),
        ):
            is_side = np.isin(types, side_types)
            side_values = np.where(has_value, values, infinity)[is_side]
            bounds.update(zip(columns[is_side].tolist(), side_values.tolist(), strict=True))
        for column, line in zip(columns.tolist(), records.line.tolist(), strict=True):
            self._bound_lines.setdefault(column, line)

    def _add_quadratic_entries(self, section: str, records: Records) -> None:
        if section == "QSECTION" and not self._quadratic_batches and records.count[0] == 1:
            self._add_argument(section, records[:1])
            if not len(records := records[1:]):
                return
        records.check_field_counts((3, 5), "two variables and a value")
        pairs, origin = records.skip_fields(1).split_pairs()
        # A variable without linear coefficients may be absent from COLUMNS.
        rows = _register_names(self._columns, records.get_fields(0))[origin]
        columns = _register_names(self._columns, pairs.get_fields(0))
        entries = _Entries(rows, columns, _parse_coefficients(pairs), pairs.line)
        self._reject_quadratic_entries(entries, _find_duplicates(rows, columns), "is given twice.")
        self._quadratic_batches.append(entries)

    def _reject_quadratic_entries(self, entries: _Entries, is_invalid: np.ndarray, cause: str) -> None:
        entries.reject(
            is_invalid, lambda i, j: f"the entry of {self._quote_column(i)} and {self._quote_column(j)} {cause}"
        )

    def _get_sense(self, sections: set[str]) -> tuple[bool, float]:
        """Return whether the problem is a maximisation, and the factor from the file's costs to the problem's."""
        if "OBJSENSE" not in sections:
            return self._comment_sense == "MAX", -1.0 if self._has_pulp_4_numbers else 1.0
        if (record := self._arguments.get("OBJSENSE")) is None:
            raise ValueError("OBJSENSE must be followed by MIN or MAX.")
        if (sense := record.get_keywords()[0]) not in _SENSES:
            raise LineError(record.line[0], f"OBJSENSE is {record.quote(0)}, but must be MIN or MAX.")
        return sense.startswith(b"MAX"), 1.0

    def _find_objective_row(self, types: np.ndarray) -> int | None:
        """Return the index of the row in OBJNAME, or else of the first row of type N."""
        objective = next(iter(np.flatnonzero(types == b"N").tolist()), None)
        if (record := self._arguments.get("OBJNAME")) is not None:
            objective = int(self._look_up_rows(record)[0])
            if types[objective] != b"N":
                raise LineError(record.line[0], f"the objective {record.quote(0)} must be a row of type N.")
        if (record := self._arguments.get("QSECTION")) is not None and self._look_up_rows(record)[0] != objective:
            raise LineError(record.line[0], f"row {record.quote(0)} is quadratic, but is not the objective.")
        return objective

    def _compute_row_bounds(self, types: np.ndarray, is_constraint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rhs = _expand_values(self._row_values["RHS"], types.size, 0.0)
        lower, upper = np.where(types == b"L", -np.inf, rhs), np.where(types == b"G", np.inf, rhs)
        ranges = _expand_values(self._row_values["RANGES"], types.size, np.nan)
        rows = np.flatnonzero(~np.isnan(ranges) & is_constraint)
        if (invalid := rows[np.isinf(rhs[rows])]).size:
            raise ValueError(f"row {self._quote_row(invalid[0])} has a range, but no finite right-hand side.")
        extends_below = (types[rows] == b"L") | ((types[rows] == b"E") & (ranges[rows] < 0))
        rhs, width = rhs[rows], abs(ranges[rows])
        lower[rows] = np.where(extends_below, rhs - width, rhs)
        upper[rows] = np.where(extends_below, rhs, rhs + width)
        return lower, upper

    def _compute_variable_bounds(self, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_from_pulp = self._comment_sense is not None
        # A variable that occurs only in BOUNDS is most likely misspelt, but PuLP writes unused variables in that way.
        if not (is_used.all() or is_from_pulp):
            j = int(is_used.argmin())
            raise LineError(self._bound_lines[j], f"variable {self._quote_column(j)} is not declared in COLUMNS.")
        lb = _expand_values(self._lower_bounds, is_used.size, np.nan)
        ub = _expand_values(self._upper_bounds, is_used.size, np.inf)
        # By convention a negative upper bound removes the default lower bound. PuLP does not follow it.
        default_lb = np.where((ub < 0) & (not is_from_pulp), -np.inf, 0.0)
        lb = np.where(np.isnan(lb), default_lb, lb)
        if (is_empty := (lb > ub) | (lb == np.inf) | (ub == -np.inf)).any():
            j = int(is_empty.argmax())
            cause = f"no value of {self._quote_column(j)} lies between {lb[j]:g} and {ub[j]:g}."
            raise LineError(self._bound_lines[j], cause)
        return lb, ub

    def _build_hessian(self, sections: set[str], entries: _Entries) -> sp.csc_matrix | None:
        """QMATRIX lists both triangles of P and QUADOBJ one. Writers disagree on QSECTION, so its entries decide."""
        present = [section for section in QUADRATIC_SECTIONS if section in sections]
        if len(present) > 1:
            raise ValueError(f"{present[0]} and {present[1]} both give quadratic terms. Keep only one.")
        if not present:
            return None
        i, j, values, _ = entries
        self._reject_quadratic_entries(entries, _find_duplicates(i, j), "is given twice.")
        P = sp.csc_matrix((values, (i, j)), shape=(len(self._columns),) * 2)
        is_mirror_image = _find_duplicates(np.minimum(i, j), np.maximum(i, j))
        if values.size and (present == ["QMATRIX"] or (present == ["QSECTION"] and is_mirror_image.any())):
            is_asymmetric = abs(np.asarray(P[j, i]).ravel() - values) > 1e-9 * abs(values).max()
            cause = "differs from its mirror image. For one triangle, use QUADOBJ."
            self._reject_quadratic_entries(entries, is_asymmetric, cause)
            return P
        cause = "mirrors an earlier one. For both triangles, use QMATRIX."
        self._reject_quadratic_entries(entries, is_mirror_image, cause)
        return mirror_triangle(P)

    def build_problem(self, sections: set[str]) -> Problem:
        """Return the problem, given the keywords of all `sections` in the file."""
        for section, names in (("ROWS", self._rows), ("COLUMNS", self._columns)):
            if not names:
                raise ValueError(f"the {section} section is missing or empty.")
        n, types = len(self._columns), np.array(self._row_types)
        maximize, cost_factor = self._get_sense(sections)
        objective = self._find_objective_row(types)
        linear, quadratic = _concatenate_entries(self._linear_batches), _concatenate_entries(self._quadratic_batches)
        self._check_linear_entries(linear)
        matrix = sp.csr_matrix((linear.value, (linear.row, linear.column)), shape=(types.size, n))
        is_constraint = np.isin(types, [b"E", b"L", b"G"])
        lower, upper = self._compute_row_bounds(types, is_constraint)
        is_used = np.bincount(np.r_[linear.column, quadratic.row, quadratic.column], minlength=n) > 0
        lb, ub = self._compute_variable_bounds(is_used)
        is_equality = (types == b"E") & (lower == upper)
        is_inequality = is_constraint & ~is_equality
        row_names = np.array(list(map(decode_field, self._rows)), object)
        q, offset = np.zeros(n), 0.0
        if objective is not None:
            # Adding to zero avoids negative zeros.
            q += cost_factor * matrix[objective].toarray().ravel()
            offset -= cost_factor * self._row_values["RHS"].get(objective, 0.0)
        return Problem(
            self._build_hessian(sections, quadratic),
            q,
            **split_rows(matrix, lower, upper, is_equality, is_inequality),
            lb=lb,
            ub=ub,
            offset=offset,
            names=Names(
                variables=list(map(decode_field, self._columns)),
                ineq=row_names[is_inequality].tolist(),
                eq=row_names[is_equality].tolist(),
            ),
            maximize=maximize,
        )


def parse_problem(chunks: Iterable[str]) -> Problem:
    """Return the problem in `chunks`, which hold complete lines of free-format MPS."""
    chunks = iter(chunks)
    first_chunk = next(chunks, "")
    if "\0" in first_chunk[:16]:  # True for UTF-16, UTF-32 and gzip.
        raise ValueError("this is not UTF-8 text. Save it as UTF-8, or add .gz to its name if it is gzipped.")
    comment = _SENSE_COMMENT.search(first_chunk)
    splitter, builder = SectionSplitter(), _ProblemBuilder(comment[1].upper() if comment else None)
    for section, records in splitter.iterate_batches(itertools.chain([first_chunk], chunks)):
        builder.add_records(section, records)
    return builder.build_problem(splitter.seen)
