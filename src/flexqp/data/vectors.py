"""Vector kernels. They compile much faster than NumPy's equivalents."""

import numpy as np

from flexqp._jit.arrays import Vector, unsigned_range
from flexqp._jit.decorators import builder, kernel

MACHINE_EPSILON = float(np.finfo(np.float64).eps)


@kernel
def fill_vector(vector: Vector, value: float) -> None:
    for i in unsigned_range(0, vector.size):
        vector[i] = value


@kernel
def copy_vector(source: Vector, target: Vector) -> None:
    """target[:source.size] = source."""
    for i in unsigned_range(0, source.size):
        target[i] = source[i]


@builder
def create_filled(size: int, value: float) -> Vector:
    vector = np.empty(size)
    fill_vector(vector, value)
    return vector


@kernel
def compute_infinity_norm(vector: Vector) -> float:
    norm = 0.0
    for i in unsigned_range(0, vector.size):
        norm = max(norm, abs(vector[i]))
    return norm


@kernel
def compute_squared_norm(vector: Vector) -> float:
    squared_norm = 0.0
    for i in unsigned_range(0, vector.size):
        squared_norm += vector[i] * vector[i]
    return squared_norm
