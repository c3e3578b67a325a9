"""Validation of the vectors that users pass to SQP and to the controllers."""

from typing import Any

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp.data.conversion import convert_to_vector
from flexqp.data.standard_form import INFINITE


def convert_to_sized_vector(name: str, value: Any, size: int, dimension_name: str) -> Vector:
    """Return `size` floats from as many numbers, or from a scalar. The result may be the caller's own array."""
    if value is None:
        raise ValueError(f"{name} is missing, but needs one entry for each {dimension_name}.")
    if hasattr(value, "full"):  # A CasADi DM.
        value = value.full() if value.numel() != 1 else float(value)
    vector = convert_to_vector(name, value, size, dimension_name)
    return vector if vector.size == size else np.full(size, vector[0])


def convert_to_finite_vector(name: str, value: Any, size: int, dimension_name: str) -> Vector:
    vector = convert_to_sized_vector(name, value, size, dimension_name)
    if np.count_nonzero(is_finite := np.isfinite(vector)) < size:
        index = np.argmin(is_finite)
        raise ValueError(f"{name}[{index}] must be finite, got {vector[index]}.")
    return vector


def validate_bounds(names: tuple[str, str], lower: Vector, upper: Vector) -> tuple[Vector, Vector]:
    """Return new arrays, infinite from a magnitude of 1e20. Raises ValueError if an interval has no finite point."""
    lower, upper = np.where(lower <= -INFINITE, -np.inf, lower), np.where(upper >= INFINITE, np.inf, upper)
    if np.count_nonzero(is_valid := (lower <= upper) & (lower < INFINITE) & (upper > -INFINITE)) < is_valid.size:
        index = np.unravel_index(np.argmin(is_valid), is_valid.shape)
        low, high = (np.broadcast_to(bound, is_valid.shape)[index] for bound in (lower, upper))
        stage = f" at stage {index[0]}" if is_valid.ndim == 2 and len(is_valid) > 1 else ""
        raise ValueError(
            f"{names[0]}[{index[-1]}] = {low:g} and {names[1]}[{index[-1]}] = {high:g}{stage} admit no finite value."
        )
    return lower, upper


def convert_to_bounds(
    names: tuple[str, str], lower: Any, upper: Any, size: int, dimension_name: str
) -> tuple[Vector, Vector]:
    """Return validated lower and upper bounds with `size` entries. None is an infinite bound."""
    if lower is None and upper is None:
        return np.full(size, -np.inf), np.full(size, np.inf)
    lower = convert_to_sized_vector(names[0], -np.inf if lower is None else lower, size, dimension_name)
    upper = convert_to_sized_vector(names[1], np.inf if upper is None else upper, size, dimension_name)
    return validate_bounds(names, lower, upper)
