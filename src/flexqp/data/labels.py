"""The labels of pandas arguments: consistency checks, alignment, and the names that they define.

Labels are compared as strings, because `read_csv` gives the same label as an integer in the index and as a string in
the columns. pandas itself is never imported.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from flexqp.data.conversion import convert_to_floats
from flexqp.names import Names

GROUPS = ("variables", "eq", "ineq")  # The fields of `Names`, in the order of `Problem.sizes`.
UNLABELLED_TYPES = frozenset(
    {np.ndarray, type(None), float, int, list, tuple, sp.csr_array, sp.csc_array, sp.csr_matrix, sp.csc_matrix}
)
_MATRIX_ROW_GROUPS = {"P": "variables", "A": "eq", "G": "ineq"}
_VECTOR_GROUPS = (
    dict.fromkeys(("q", "lb", "ub", "x", "y_bound"), "variables")
    | dict.fromkeys(("b", "penalty_eq", "priority_eq", "y_eq"), "eq")
    | dict.fromkeys(("h", "h_lower", "penalty_ineq", "priority_ineq", "y_ineq"), "ineq")
)


class GroupLabels(NamedTuple):
    """The labels of the variables or of one block of rows, and the arguments that carried them."""

    labels: tuple[str, ...]
    arguments: frozenset[str]


type Labels = dict[str, GroupLabels]


class _Axis(NamedTuple):
    """One axis of a pandas argument."""

    argument: str
    dimension: int
    group: str
    labels: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.argument}.{'columns' if self.dimension else 'index'}"


def has_labels(values: Iterable[Any]) -> bool:
    """Return True if any of `values` is a pandas Series or DataFrame."""
    return any(hasattr(type(value), "iloc") for value in values)


def align_arguments(
    arguments: dict[str, Any], old_labels: Labels, old_names: Names
) -> tuple[dict[str, Any], Labels, Names]:
    """Convert the pandas values of `arguments` to arrays, in the order of an existing problem.

    `old_labels` and `old_names` are those of that problem, and empty for a new one. A group that has no order yet is
    never permuted: x and the multipliers are plain arrays, so the caller could not tell which order they have.

    Returns:
        The converted arguments, the labels of the resulting problem, and its names.

    Raises:
        ValueError: If two arguments differ in their labels, or in the order of a group that has no order yet.
    """
    arrays, labels = dict(arguments), dict(old_labels)
    axes = []
    for name, value in arguments.items():
        if (name in _MATRIX_ROW_GROUPS or name in _VECTOR_GROUPS) and has_labels([value]):
            arrays[name] = convert_to_floats(name, value)
            axes += _get_axes(name, value)
    new_names = arguments.get("names")
    names = {group: getattr(new_names if isinstance(new_names, Names) else old_names, group) for group in GROUPS}
    replaced = {name for name, value in arguments.items() if value is not None}

    for group in GROUPS:
        group_axes = [axis for axis in axes if axis.group == group]
        if not group_axes:
            continue
        old = old_labels.get(group)
        carriers = frozenset(axis.argument for axis in group_axes if not _is_default(axis.labels))
        order = _find_existing_order(group_axes, old, getattr(old_names, group), replaced)
        if order is None:
            order = _find_common_order(group_axes, names[group] if new_names is not None else None)
        else:
            carriers |= old.arguments if old else frozenset()
            for axis in group_axes:
                if axis.labels != order and _is_permutation(axis.labels, order):
                    arrays[axis.argument] = arrays[axis.argument].take(_get_permutation(axis, order), axis.dimension)
        labels[group] = GroupLabels(order, carriers)
        if names[group] is None or (new_names is None and old and names[group] == old.labels):
            is_descriptive = not _is_default(order) and len(set(order)) == len(order)
            names[group] = order if is_descriptive else None
    return arrays, labels, Names(**names)


def check_batch_labels(arguments: dict[str, Any]) -> None:
    """Raise `ValueError` if the pandas values of `arguments` disagree. A vector's DataFrame has a row per problem."""
    labelled = {name: value for name, value in arguments.items() if has_labels([value]) and value.size}
    tables = {name: value for name, value in labelled.items() if name in _VECTOR_GROUPS and value.ndim == 2}
    if tables:
        batch_axes = [_Axis(name, 0, "", tuple(map(_format_label, table.index))) for name, table in tables.items()]
        _find_common_order(batch_axes, None)
    # One row carries the labels of the columns. A single column is a scalar for each problem.
    rows = {name: table.iloc[:1] if table.shape[1] > 1 else None for name, table in tables.items()}
    align_arguments(labelled | rows, {}, Names())


def get_explicit_names(names: Names, labels: Labels) -> Names:
    """Return `names` without the groups that were derived from `labels`."""
    groups = {group: getattr(names, group) for group in GROUPS}
    derived = {group for group in labels if labels[group].labels == groups[group]}
    return Names(**{group: value for group, value in groups.items() if group not in derived})


def _get_axes(name: str, value: Any) -> list[_Axis]:
    """Return the axes of the pandas argument `name` that run over variables or rows."""
    labels = [tuple(map(_format_label, index)) for index in value.axes]
    if name in _VECTOR_GROUPS:
        dimension = int(value.ndim == 2 and value.shape[1] > 1)  # A DataFrame may be one row or one column.
        return [_Axis(name, dimension, _VECTOR_GROUPS[name], labels[dimension])]
    if value.ndim == 1:
        return [_Axis(name, 0, "variables", labels[0])]
    rows, columns = labels
    if name == "P" and len(rows) == len(columns) and not _is_permutation(rows, columns):
        # P is symmetric, so an axis without labels has those of the other axis.
        rows, columns = (columns if _is_default(rows) else rows), (rows if _is_default(columns) else columns)
    return [_Axis(name, 1, "variables", columns), _Axis(name, 0, _MATRIX_ROW_GROUPS[name], rows)]


def _format_label(label: Any) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _is_default(labels: tuple[str, ...]) -> bool:
    """Return True for 0, 1, 2, ..., which pandas assigns to data without labels."""
    return all(label == str(index) for index, label in enumerate(labels))


def _is_permutation(labels: tuple[str, ...], reference: tuple[str, ...]) -> bool:
    return labels == reference or sorted(labels) == sorted(reference)


def _is_compatible(axis: _Axis, order: tuple[str, ...]) -> bool:
    return _is_permutation(axis.labels, order) or _is_default(axis.labels)


def _find_existing_order(
    axes: list[_Axis], old: GroupLabels | None, old_names: tuple[str, ...] | None, replaced: set[str]
) -> tuple[str, ...] | None:
    """Return the labels of the existing problem if they apply to `axes`, or None if `axes` define new labels."""
    order = old.labels if old else old_names
    if order is None:
        return None
    conflicting = next((axis for axis in axes if not _is_compatible(axis, order)), None)
    if conflicting is None:
        return order if all(len(axis.labels) == len(order) for axis in axes) else None
    if old and old_names and old_names != order and all(_is_compatible(axis, old_names) for axis in axes):
        return old_names
    if old:
        is_order_retained = not old.arguments <= replaced
    else:  # Names need not be labels, but a partial match indicates that they are.
        is_order_retained = len(conflicting.labels) == len(order) and not set(order).isdisjoint(conflicting.labels)
    if is_order_retained:
        raise _create_mismatch_error(conflicting, order, "the problem")
    return None


def _find_common_order(axes: list[_Axis], names: tuple[str, ...] | None) -> tuple[str, ...]:
    """Return the labels on which all of `axes` agree. `names` that permute those labels must agree too."""
    reference = next((axis for axis in axes if not _is_default(axis.labels)), axes[0])
    for axis in axes:
        is_unlabelled = _is_default(axis.labels) and not _is_permutation(axis.labels, reference.labels)
        if axis.labels != reference.labels and not is_unlabelled:
            raise _create_mismatch_error(axis, reference.labels, str(reference))
    if names is not None and names != reference.labels and _is_permutation(names, reference.labels):
        raise _create_mismatch_error(reference, names, f"names.{reference.group}")
    return reference.labels


def _get_permutation(axis: _Axis, order: tuple[str, ...]) -> list[int]:
    indices = {label: index for index, label in enumerate(axis.labels)}
    if len(indices) < len(order):
        raise ValueError(f"{axis} has duplicate labels in another order than the problem, so it cannot be aligned.")
    return [indices[label] for label in order]


def _create_mismatch_error(axis: _Axis, order: tuple[str, ...], owner: str) -> ValueError:
    if extra := set(axis.labels).difference(order):
        cause = f"{axis} has the label {min(extra)!r}, which is not in {owner}"
    elif missing := set(order).difference(axis.labels):
        cause = f"{axis} lacks the label {min(missing)!r} of {owner}"
    elif len(axis.labels) != len(order):
        cause = f"{axis} has {len(axis.labels)} labels, but {owner} has {len(order)}"
    else:
        index = next(index for index, label in enumerate(order) if label != axis.labels[index])
        cause = (
            f"{axis} has its labels in another order than {owner}: "
            f"entry {index} is {axis.labels[index]!r}, expected {order[index]!r}"
        )
    return ValueError(
        f"{cause}. Give both the same labels in the same order with reindex(), "
        f"or pass {axis.argument}.to_numpy() to match by position."
    )
