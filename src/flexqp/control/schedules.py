"""Values that may vary over the stages: parameters, guesses and bounds."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Array2D
from flexqp.data.conversion import convert_to_floats
from flexqp.nlp.validation import validate_bounds


def convert_to_schedule(name: str, value: Any, shape: tuple[int, ...], horizon: int, is_bound: bool = False) -> Array2D:
    """Return a table with one row for all stages, or `horizon` + 1 rows. A missing last row repeats the one before.

    The entries must be finite, unless `is_bound`: then `validate_bounds` checks them.
    """
    array, size = convert_to_floats(name, value), math.prod(shape)
    if not is_bound and np.count_nonzero(np.isfinite(array)) < array.size:
        raise ValueError(f"{name} has an entry that is NaN or infinite, but all must be finite.")
    if array.shape in (shape, ()) or len(shape) == 1 and array.shape in ((size, 1), (1, size)):
        return array.reshape(1, -1)
    if len(array) in (horizon, horizon + 1) and (
        array.shape[1:] == shape or array[0].size == 1 and (size == 1 or array.ndim == 2)
    ):
        table = array.reshape(len(array), -1)
        return table if len(table) > horizon else np.concatenate([table, table[-1:]])
    raise ValueError(f"{name} has shape {array.shape}, but needs {shape}, or {(horizon + 1, *shape)} to vary by stage.")


class Bounds(NamedTuple):
    """Each side is None, numbers, a table over the stages, or the name of a parameter."""

    names: tuple[str, str]
    lower: Any
    upper: Any

    def get_parameter_names(self) -> set[str]:
        return {side for side in (self.lower, self.upper) if isinstance(side, str)}

    def evaluate(self, size: int, horizon: int, parameters: Mapping[str, Array2D]) -> tuple[Array2D, Array2D]:
        """Return the validated tables of shape (horizon + 1, size), given the schedule of each parameter."""
        tables = []
        for name, side, default in zip(self.names, (self.lower, self.upper), (-np.inf, np.inf), strict=True):
            if not isinstance(side, str):
                tables.append(convert_to_schedule(name, default if side is None else side, (size,), horizon, True))
            elif side not in parameters:
                raise ValueError(f"{name} is {side!r}, which is not one of the parameters {list(parameters)}.")
            elif parameters[side].shape[1] not in (1, size):
                raise ValueError(
                    f"{name} is {side!r}, which has {parameters[side].shape[1]} entries, but needs {size}."
                )
            else:
                tables.append(parameters[side])
        lower, upper = validate_bounds(self.names, tables[0], tables[1])
        return np.broadcast_to(lower, (horizon + 1, size)), np.broadcast_to(upper, (horizon + 1, size))

    def find_finite_sides(self, size: int, horizon: int, parameters: Mapping[str, Array2D]) -> Array2D:
        """Return a (2, size) mask of the lower and upper bounds that are finite at some stage, or can become so."""
        sides = zip((self.lower, self.upper), self.evaluate(size, horizon, parameters), strict=True)
        return np.array([np.isfinite(table).any(axis=0) | isinstance(side, str) for side, table in sides])


def create_bounds(names: tuple[str, str], lower: Any, upper: Any) -> Bounds:
    """Return bounds that share no array with the caller."""
    sides = zip(names, (lower, upper), strict=True)
    return Bounds(
        names,
        *(
            side if side is None or isinstance(side, str) else convert_to_floats(name, side).copy()
            for name, side in sides
        ),
    )
