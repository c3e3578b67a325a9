"""Conversion between a `Problem` and a nested dict of arrays, the schema of JSON and NPZ files."""

import dataclasses
import difflib
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp.data.conversion import MAX_SIZE
from flexqp.formats.file_io import check_content_size
from flexqp.names import Names
from flexqp.problem import FIELDS, Problem

VERSION_KEY, VERSION = "flexqp_format", 1
WEIGHT_FIELDS = ("penalty_eq", "penalty_ineq", "priority_eq", "priority_ineq")

_METADATA_KEYS = ("name", "about", "comment", "expect")
_SPARSE_KEYS = ("shape", "row", "col", "value")
_NAME_GROUPS = tuple(field.name for field in dataclasses.fields(Names))
_ROW_VECTORS = {"P": ("q",), "A": ("b",), "G": ("h", "h_lower")}  # The vectors that give a matrix its row count.
_NESTED_KEYS = {"names": _NAME_GROUPS} | dict.fromkeys(_ROW_VECTORS, _SPARSE_KEYS)
_DEFAULTS = dict(zip(WEIGHT_FIELDS, (np.inf, np.inf, 1.0, 1.0), strict=True))
_DEFAULTS |= {"h_lower": -np.inf, "lb": -np.inf, "ub": np.inf, "offset": 0.0, "maximize": False}


class UnsupportedFieldError(ValueError):
    """A file format cannot store a part of the problem."""


def convert_to_tree(problem: Problem) -> dict[str, Any]:
    """Return the fields that differ from their defaults, with a dict for each sparse matrix and for the names."""
    tree: dict[str, Any] = {VERSION_KEY: VERSION}
    for key, value in problem.fields().items():
        if sp.issparse(value):
            entries = value.tocoo()
            tree[key] = dict(zip(_SPARSE_KEYS, (entries.shape, entries.row, entries.col, entries.data), strict=True))
        elif isinstance(value, Names):
            if groups := {group: names for group in _NAME_GROUPS if (names := getattr(value, group)) is not None}:
                tree[key] = groups
        elif value is not None and not (key in _DEFAULTS and np.all(value == _DEFAULTS[key])):
            tree[key] = value
    return tree


def reject_fields(problem: Problem, keys: Iterable[str], format_name: str) -> None:
    """Raise an `UnsupportedFieldError` if `problem` has a non-default value for any of `keys`."""
    tree = convert_to_tree(problem)
    if unsupported := [key for key in keys if key in tree]:
        raise UnsupportedFieldError(
            f"{format_name} cannot hold the problem's {', '.join(unsupported)}. Write .npz or .json instead."
        )


def check_key(key: str, known_keys: Collection[str], prefix: str = "") -> None:
    """Raise a ValueError for an unknown `key`, because a misspelt key would silently drop its constraints."""
    if key in known_keys or key.startswith("_"):
        return
    matches = difflib.get_close_matches(key[:60].lower(), [name.lower() for name in known_keys], n=1)
    suggestions = [repr(prefix + name) for name in known_keys if name.lower() in matches]
    advice = f"Did you mean {' or '.join(suggestions)}?" if suggestions else f"The keys are {', '.join(known_keys)}."
    raise ValueError(f"unknown key {prefix + key[:60]!r}. {advice} A key that starts with _ is ignored.")


def is_data_key(key: str, parent: str = "") -> bool:
    """Return True if the value of `key` inside `parent` must be read, and False if it is ignored.

    Raises:
        ValueError: If the schema has no such key.
    """
    if not parent:
        check_key(key, (*FIELDS, VERSION_KEY, *_METADATA_KEYS))
        return key in FIELDS or key == VERSION_KEY
    if parent not in _NESTED_KEYS:
        raise ValueError(f"{parent} has the key {key[:60]!r}, but only {', '.join(_NESTED_KEYS)} may have keys.")
    check_key(key, _NESTED_KEYS[parent], f"{parent}.")
    return key in _NESTED_KEYS[parent]


def check_version(version: Any) -> None:
    version = _convert_to_builtin(version)
    if isinstance(version, int | float) and version > VERSION:
        raise ValueError(f"the file has format version {version}, but this flexqp reads up to {VERSION}. Upgrade it.")
    if version != VERSION:
        raise ValueError(f"{VERSION_KEY} must be the number {VERSION}.")


def check_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    """Reject arrays that are larger than the other arrays permit, given only the `shapes` of their dotted keys."""
    sizes = {key: math.prod(shape) for key, shape in shapes.items()}
    check_content_size(8 * sum(sizes.values()))
    if "q" not in sizes:
        raise _create_missing_cost_error()
    n = sizes["q"]
    max_sizes = {"q": MAX_SIZE, "lb": n, "ub": n, "names.variables": n, "P": n * n}
    for matrix, group in (("A", "eq"), ("G", "ineq")):
        vector_size = max(sizes.get(key, 0) for key in _ROW_VECTORS[matrix])
        if matrix in sizes:
            row_count = sizes[matrix] // max(n, 1)
            # One number may stand for all entries of a vector, and then does not limit the row count.
            max_sizes[matrix] = n * (vector_size if vector_size > 1 else MAX_SIZE * vector_size)
        else:
            row_count = MAX_SIZE if f"{matrix}.shape" in sizes else 0
        row_keys = (*_ROW_VECTORS[matrix], f"penalty_{group}", f"priority_{group}", f"names.{group}")
        max_sizes |= dict.fromkeys(row_keys, row_count)
    for key, size in sizes.items():
        if key.endswith((".row", ".col", ".value")):
            max_size = min(sizes.get(f"{key[0]}.{part}", 0) for part in _SPARSE_KEYS[1:])
        else:
            max_size = max_sizes.get(key, 1)
        # Small arrays are loaded regardless, because `Problem` has more specific messages.
        if size > max(max_size, 2**20):
            raise ValueError(f"{key} has shape {shapes[key]}, but the problem allows {max_size:,} entries for it.")


def convert_to_numbers(key: str, value: Any) -> np.ndarray:
    """Return `value` as a float64 array. Strings are accepted, because JSON has no other way to write "inf"."""
    try:
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
            raise TypeError(f"its type is {value.dtype}")
        return np.asarray(value, float)
    except (TypeError, ValueError, OverflowError) as error:
        raise create_number_error(key, str(error)[:200].rstrip(".")) from None


def create_number_error(key: str, cause: str) -> ValueError:
    return ValueError(f"{key} must be real numbers in a regular shape: {cause}.")


def _create_missing_cost_error() -> ValueError:
    return ValueError("there is no q, the linear cost. If it is zero, give a list of zeros.")


def _build_sparse_matrix(key: str, parts: dict[str, Any], vectors: dict[str, np.ndarray]) -> sp.coo_matrix:
    if missing := [part for part in _SPARSE_KEYS if part not in parts]:
        raise ValueError(f"the sparse matrix {key} has no {missing[0]!r}.")
    declared_shape, row, col, value = (convert_to_numbers(f"{key}.{part}", parts[part]) for part in _SPARSE_KEYS)
    # The shape comes from stored vectors, so that a small file cannot request a large allocation.
    row_count = max((vectors[name].size for name in _ROW_VECTORS[key] if name in vectors), default=0)
    shape = (row_count, vectors["q"].size)
    if not np.array_equal(declared_shape, shape):
        declared = ", ".join(f"{size:.15g}" for size in declared_shape.ravel()[:4])
        sources = " or ".join(_ROW_VECTORS[key])
        raise ValueError(f"{key}.shape is ({declared}), but the lengths of {sources} and of q make it {shape}.")
    if not (row.ndim == 1 and row.shape == col.shape == value.shape):
        raise ValueError(f"{key}.row, {key}.col and {key}.value must be flat lists of one length.")
    for part, indices, size in (("row", row, shape[0]), ("col", col, shape[1])):
        is_valid = (indices >= 0) & (indices < size) & (indices == np.floor(indices))
        if not is_valid.all():
            k = is_valid.argmin()
            raise ValueError(f"{key}.{part}[{k}] is {indices[k]:g}, but must be an index from 0 to {size - 1}.")
    return sp.coo_matrix((value, (row.astype(np.intp), col.astype(np.intp))), shape)


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _build_names(groups: Any) -> Names:
    if not isinstance(groups, dict):
        raise ValueError(f"names must hold lists under the keys {', '.join(_NAME_GROUPS)}.")
    lists = {group: _convert_to_builtin(groups.get(group)) for group in _NAME_GROUPS}
    for group, names in lists.items():
        if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError(f"names.{group} must be a list of strings.")
    return Names(**lists)


def build_problem(tree: dict[str, Any]) -> Problem:
    """Return the problem in `tree`, whose keys have passed `is_data_key`."""
    fields = {key: value for key, value in tree.items() if key in FIELDS and value is not None}
    if "q" not in fields:
        raise _create_missing_cost_error()
    names = _build_names(fields.pop("names", {}))
    if (maximize := _convert_to_builtin(fields.pop("maximize", False))) not in (True, False):
        raise ValueError("maximize must be true or false, without quotes.")
    sparse = {key: fields.pop(key) for key in _ROW_VECTORS if isinstance(fields.get(key), dict)}
    arrays: dict[str, Any] = {key: convert_to_numbers(key, value) for key, value in fields.items()}
    arrays |= {key: _build_sparse_matrix(key, parts, arrays) for key, parts in sparse.items()}
    return Problem(arrays.pop("P", None), **arrays, names=names, maximize=maximize)
