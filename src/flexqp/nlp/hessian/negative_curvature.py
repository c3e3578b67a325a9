"""Directions of negative curvature, which lead away from a saddle point."""

import numpy as np

from flexqp._jit.arrays import unsigned_range
from flexqp._jit.decorators import entry
from flexqp.data.csr import multiply_vector
from flexqp.nlp.options import NEGATIVE_CURVATURE as OPTIONS
from flexqp.nlp.state import State
from flexqp.nlp.subproblem import Subproblem, find_convexifying_shift
from flexqp.qp.stepping import solve_active_set_system


@entry
def find_negative_curvature(subproblem: Subproblem, state: State, gradient_norm: float) -> float:
    """Return d'Hd < 0 for a direction d along the active rows, which becomes `state.step`. Return 0 if none is found.

    Inverse iteration on the shifted factor amplifies the directions in which only the shift makes P positive.
    """
    if not find_convexifying_shift(subproblem, state, gradient_norm):
        return 0.0
    n, direction, rhs, diagonal = state.n, state.step, state.scratch, subproblem.regularization.diagonal
    for i in unsigned_range(0, state.row_count):
        direction[i], subproblem.row_change[i], state.step_y[i] = np.sin(np.float64(i + 1) ** 2), 0.0, state.y[i]
    for _ in range(OPTIONS.inverse_iterations):
        for j in unsigned_range(0, n):
            rhs[j] = diagonal[j] * direction[j]
        solve_active_set_system(subproblem.qp.driver, rhs, subproblem.row_change, direction)
        norm = 0.0
        for j in unsigned_range(0, n):
            norm = max(norm, abs(direction[j]))
        for j in unsigned_range(0, n if norm > 0.0 else 0):
            direction[j] /= norm
    multiply_vector(state.hessian, direction, rhs)
    multiply_vector(state.jacobian, direction, direction[n:])
    curvature = reference = 0.0
    for j in unsigned_range(0, n):
        curvature, reference = curvature + direction[j] * rhs[j], reference + diagonal[j] * direction[j] ** 2
    return curvature if curvature < -OPTIONS.min_curvature * reference else 0.0
