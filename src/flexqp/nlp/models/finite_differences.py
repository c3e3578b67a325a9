"""Jacobians by finite differences of second order, from points within the bounds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Array2D, Vector

# With a relative rounding error e in the values, the step e^(1/3) minimises the error of a central difference.
_DOUBLE_STEP, _SINGLE_STEP = (float(np.finfo(dtype).eps) ** (1 / 3) for dtype in (np.float64, np.float32))
_LARGEST_STEP = 0.1  # The last attempt to resolve a function whose values are rounded.
_SMALL_MAGNITUDE, _MIN_MAGNITUDE = 1e-2, 1e-4  # The range of |x| in which a step may be proportional to |x|.
_MAX_RELATIVE_SECOND_DIFFERENCE = 1e-4  # Above it, the function changes on a smaller scale than the step assumes.


class StepSize(NamedTuple):
    """The user's choice of step, with one entry for each variable. At most one field is set."""

    relative: Vector | None = None
    absolute: Vector | None = None


class _Stencil:
    """Differences of `function` around `x`, where its value is `value`."""

    def __init__(self, function: Callable[[Vector], Vector], x: Vector, value: Vector, bounds: Any) -> None:
        self._function, self._x, self._value, (self._lower, self._upper) = function, x, value, bounds
        self.samples: list[Vector] = []

    def _compute_quotient(self, j: int, offset: float) -> Vector:
        point = self._x.copy()
        point[j] = min(max(point[j] + offset, self._lower[j]), self._upper[j])
        if point[j] == self._x[j]:
            return np.zeros(self._value.size)
        self.samples.append(self._function(point))
        return (self.samples[-1] - self._value) / (point[j] - self._x[j])

    def differentiate(self, j: int, step: float) -> tuple[Vector, Any]:
        """Return the first and second derivatives by x[j]: central if the bounds and the domain allow, or one-sided."""
        below, above = self._x[j] - self._lower[j], self._upper[j] - self._x[j]
        if min(below, above) >= step:
            forward, backward = self._compute_quotient(j, step), self._compute_quotient(j, -step)
            if np.isfinite(forward + backward).all():
                return (forward + backward) / 2, (forward - backward) / step
        for distance, sign in sorted([(above, 1.0), (below, -1.0)], reverse=True):
            if offset := sign * min(step, distance / 2):
                near, far = self._compute_quotient(j, offset), self._compute_quotient(j, 2 * offset)
                if np.isfinite(near + far).all():
                    return 2 * near - far, 2 * (far - near) / offset
        return np.full(self._value.size, np.nan), 0.0


def _is_single_precision(values: Any) -> bool:
    return bool(np.all(np.float32(values) == values))


def compute_difference_jacobian(
    function: Callable[[Vector], Vector],
    x: Vector,
    value: Vector,
    bounds: tuple[Vector, Vector],
    step_size: StepSize,
    is_objective: bool,
) -> tuple[Array2D, Array2D]:
    """Return the Jacobian at `x`, where `function` has `value`, and the second derivatives by each variable.

    The column of a fixed variable is zero. Without a `step_size`, the step grows if the values turn out to be rounded:
    if all are single-precision numbers, or all are equal.
    """
    stencil, (lower, upper) = _Stencil(function, x, value, bounds), bounds
    first, second = np.zeros((2, value.size, x.size))
    magnitude = np.maximum(abs(x), 1.0)
    small_magnitude = np.where((x != 0) & (abs(x) < _SMALL_MAGNITUDE), np.maximum(abs(x), _MIN_MAGNITUDE), magnitude)

    def differentiate_columns(steps: Vector, columns: Any = True) -> None:
        for j in np.flatnonzero((lower < upper) & columns).tolist():
            first[:, j], second[:, j] = stencil.differentiate(j, steps[j])

    with np.errstate(invalid="ignore", over="ignore"):
        if step_size.absolute is not None:
            differentiate_columns(step_size.absolute)
        elif step_size.relative is not None:
            differentiate_columns(step_size.relative * magnitude)
        else:
            # Near zero, log(x) and 1 / x change on the scale of x itself, and a bound there indicates such a function.
            steps = _DOUBLE_STEP * np.where(
                np.minimum(x - lower, upper - x) < _SMALL_MAGNITUDE, small_magnitude, magnitude
            )
            differentiate_columns(steps)
            if value.any() and (
                not first.any() or _is_single_precision(value) and _is_single_precision(stencil.samples)
            ):
                differentiate_columns(_SINGLE_STEP * magnitude)
                differentiate_columns(_LARGEST_STEP * magnitude, not first.any())
            elif is_objective:
                is_too_coarse = abs(second[0]) * steps**2 > _MAX_RELATIVE_SECOND_DIFFERENCE * abs(value[0])
                small_steps = _DOUBLE_STEP * small_magnitude
                differentiate_columns(small_steps, is_too_coarse & (small_steps < steps))
    return first, second
