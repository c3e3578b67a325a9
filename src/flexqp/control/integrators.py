"""The discretisation of continuous dynamics over one stage."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp.nlp.models.symbolic import ca

INTEGRATORS = ("rk4", "collocation")
_RADAU_POINTS = ca.collocation_points(3, "radau")  # Radau IIA of order 5, which is L-stable. The last point is 1.


def integrate_rk4(derivative: Callable[[Any], Any], s: Any, dt: Any, substeps: int) -> Any:
    """Return the state after `dt`, by `substeps` steps of the classical Runge-Kutta method."""
    h = dt / substeps
    for _ in range(substeps):
        k1 = derivative(s)
        k2 = derivative(s + h / 2 * k1)
        k3 = derivative(s + h / 2 * k2)
        s = s + h / 6 * (k1 + 2 * k2 + 2 * k3 + derivative(s + h * k3))
    return s


def get_collocation_times(substeps: int) -> Vector:
    """Return the time of each collocation point, as a fraction of the stage."""
    return ((np.arange(substeps)[:, None] + _RADAU_POINTS) / substeps).ravel()


def compute_collocation_residuals(derivative: Callable[[Any], Any], s: Any, dt: Any, points: list[Any]) -> Any:
    """Return the residuals that vanish if `points` are the states at `get_collocation_times`."""
    degree, residuals = len(_RADAU_POINTS), []
    differentiation_matrix, h = ca.collocation_coeff(_RADAU_POINTS)[0], dt * degree / len(points)
    for first in range(0, len(points), degree):
        element = points[first : first + degree]
        slopes = ca.horzcat(s, *element) @ differentiation_matrix
        residuals.append(ca.vec(slopes - h * ca.horzcat(*map(derivative, element))))
        s = element[-1]
    return ca.vertcat(*residuals)
