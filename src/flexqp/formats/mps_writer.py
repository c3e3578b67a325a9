"""Writes free-format MPS whose fields are in the fixed columns wherever they fit."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.sparse as sp

from flexqp.formats.fields import WEIGHT_FIELDS, UnsupportedFieldError, reject_fields
from flexqp.formats.rows import join_rows
from flexqp.problem import Problem

_NAME_WIDTH, _NUMBER_WIDTH = 8, 12
_INFINITE_RHS = 1e30


def _format_fixed_number(value: float) -> str:
    """Return the most accurate representation of `value` that fits a fixed field."""
    text, digit_count = repr(value), _NUMBER_WIDTH
    while len(text) > _NUMBER_WIDTH:
        text = f"{value:.{digit_count}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
        digit_count -= 1
    return text


def _get_or_generate_names(names: Sequence[str] | None, prefix: str, count: int, reserved: set[str]) -> list[str]:
    return list(names or itertools.islice(_generate_unused_names(prefix, reserved), count))


def _generate_unused_names(prefix: str, reserved: set[str]) -> Iterator[str]:
    return (name for index in itertools.count() if (name := f"{prefix}{index}") not in reserved)


def _choose_unused_name(name: str, reserved: set[str]) -> str:
    return next(_generate_unused_names(name, reserved)) if name in reserved else name


def _check_names(names: list[str], fixed: bool) -> None:
    if len(set(names)) < len(names):
        duplicate = Counter(names).most_common(1)[0][0]
        raise UnsupportedFieldError(f"MPS needs distinct names, but {duplicate!r} is used twice.")
    for name in names:
        if not name or not name.isprintable() or name != name.strip() or name[0] in "*$":
            raise UnsupportedFieldError(
                f"MPS cannot hold the name {name!r}. Rename it, or write .npz or .json instead."
            )
        if fixed and not (len(name) <= _NAME_WIDTH and name.isascii()):
            raise UnsupportedFieldError(
                f"fixed MPS takes names of up to {_NAME_WIDTH} ASCII characters, unlike {name!r}."
            )
        if not fixed and " " in name:
            raise UnsupportedFieldError(
                f"the name {name!r} has a space. Pass fixed=True, or write .npz or .json instead."
            )


def _generate_bounds(lb: float, ub: float) -> Iterator[tuple[str, float | None]]:
    """Yield the type and value of each BOUNDS record that a variable needs."""
    if lb == ub:
        yield "FX", lb
        return
    if lb == -np.inf:
        yield "FR" if ub == np.inf else "MI", None
    elif lb != 0:
        yield "LO", lb
    if ub != np.inf:
        yield "UP", ub


def generate_lines(problem: Problem, fixed: bool) -> Iterator[str]:
    """Yield the lines of the file. `fixed` restricts names and numbers to the widths of the fixed format."""
    reject_fields(problem, WEIGHT_FIELDS, "an MPS file")
    n, equality_count, inequality_count = problem.sizes
    names, P = problem.names, problem.P
    columns = _get_or_generate_names(names.variables, "x", n, set())
    rows = _get_or_generate_names(names.eq, "e", equality_count, set(names.ineq or ()))
    rows += _get_or_generate_names(names.ineq, "g", inequality_count, set(rows))
    _check_names(columns, fixed)
    _check_names(rows, fixed)
    # Other readers decide whether a record has a set name by looking it up among the rows or variables.
    reserved = {*rows, *columns}
    objective, rhs_set, range_set, bound_set = (
        _choose_unused_name(name, reserved) for name in ("obj", "RHS", "RNG", "BND")
    )
    format_number: Callable[[float], str] = _format_fixed_number if fixed else repr

    def format_record(kind: str, first: str, second: str, value: float | None) -> str:
        return f" {kind:2} {first:8}  {second:8}  {'' if value is None else format_number(value)}".rstrip()

    C, lower, upper = join_rows(problem)
    # A range is added to the bound of smaller magnitude, so that its rounding error is small beside the other bound.
    uses_lower_bound = abs(lower) < abs(upper)
    types = np.where(np.arange(len(rows)) < equality_count, "E", np.where(uses_lower_bound, "G", "L"))
    rhs = np.minimum(np.where(uses_lower_bound, lower, upper), _INFINITE_RHS)
    ranged_rows = np.flatnonzero((types != "E") & np.isfinite(upper - lower))

    yield "NAME          PROBLEM"
    if problem.maximize:
        yield from ("OBJSENSE", "    MAX")
    yield from ("ROWS", f" N  {objective}", *(f" {kind}  {row}" for kind, row in zip(types, rows, strict=True)))
    yield "COLUMNS"
    indptr, indices, values = C.indptr.tolist(), C.indices.tolist(), C.data.tolist()
    for j, (column, cost) in enumerate(zip(columns, problem.q.tolist(), strict=True)):
        if cost or indptr[j] == indptr[j + 1]:  # A variable is declared by its first record.
            yield format_record("", column, objective, cost)
        yield from (format_record("", column, rows[indices[k]], values[k]) for k in range(indptr[j], indptr[j + 1]))
    yield "RHS"
    if problem.offset:
        yield format_record("", rhs_set, objective, -problem.offset)
    yield from (format_record("", rhs_set, row, value) for row, value in zip(rows, rhs.tolist(), strict=True) if value)
    if ranged_rows.size:
        yield "RANGES"
        yield from (format_record("", range_set, rows[i], float(upper[i] - lower[i])) for i in ranged_rows)
    yield "BOUNDS"
    for column, lb, ub in zip(columns, problem.lb.tolist(), problem.ub.tolist(), strict=True):
        yield from (format_record(kind, bound_set, column, value) for kind, value in _generate_bounds(lb, ub))
    if P is not None and (triangle := sp.tril(sp.csc_array(P), format="csc").tocoo()).nnz:
        yield "QUADOBJ"
        entries = zip(triangle.col.tolist(), triangle.row.tolist(), triangle.data.tolist(), strict=True)
        yield from (format_record("", columns[j], columns[i], value) for j, i, value in entries)
    yield "ENDATA"
