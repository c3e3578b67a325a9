"""A model from plain Python functions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from flexqp._jit.arrays import Array2D, Vector
from flexqp.data.conversion import convert_to_floats
from flexqp.nlp.models.base import MAX_DENSE_ENTRIES, Model, create_block_pattern, get_pattern
from flexqp.nlp.models.finite_differences import StepSize, compute_difference_jacobian


class Function(NamedTuple):
    """A function with `size` values, and the derivatives that the user supplied."""

    name: str
    size: int
    value: Callable[[Vector], Any]
    jacobian: Callable[[Vector], Any] | None = None
    hessian: Callable[[Vector, Vector], Any] | None = None  # (x, weights) -> the Hessian of weights' value(x).
    step_size: StepSize = StepSize()  # Of the finite differences that replace a missing `jacobian`.

    def compute_value(self, x: Vector) -> Vector:
        return _convert_to_matrix(f"The value of {self.name}", self.value(x.copy()), 1, self.size)[0].copy()


def _convert_to_matrix(name: str, value: Any, row_count: int, column_count: int) -> Array2D:
    if value is None:
        raise ValueError(f"{name} is None, but must be numbers.")
    array = convert_to_floats(name, value @ np.eye(value.shape[1]) if isinstance(value, LinearOperator) else value)
    shape = row_count, column_count
    if array.size != row_count * column_count or min(shape) > 1 and array.shape != shape:
        expected = (
            f"shape {shape}" if row_count > 1 else f"{column_count} entries" if column_count > 1 else "one number"
        )
        raise ValueError(f"{name} has shape {array.shape}, but needs {expected}.")
    return array.reshape(shape)


class CallableModel(Model):
    """g consists of the `constraints`, whose derivatives are dense, and then the sparse `linear` rows.

    Unless `has_hessian`, the solver approximates the Hessian. No function is called outside `bounds`.
    """

    def __init__(
        self,
        objective: Function,
        constraints: Sequence[Function],
        linear: sp.csr_array,
        bounds: tuple[Vector, Vector],
        has_hessian: bool,
    ) -> None:
        n, dense_row_count = bounds[0].size, sum(function.size for function in constraints)
        hessian_pattern = create_block_pattern(np.zeros(n, np.uint32))
        if dense_row_count * n > MAX_DENSE_ENTRIES:
            raise ValueError(
                f"A dense Jacobian of {dense_row_count:,} by {n:,} is past the limit of {MAX_DENSE_ENTRIES:,} entries. "
                "Use a CasADi model, which is sparse."
            )
        jacobian = sp.csr_array(sp.vstack([sp.csr_array(np.ones((dense_row_count, n))), linear], format="csr"))
        jacobian.sum_duplicates()
        super().__init__(get_pattern(jacobian), hessian_pattern)
        self.jacobian[:], self._linear, self._bounds, self._has_hessian = jacobian.data, linear, bounds, has_hessian
        self._dense_jacobian = self.jacobian[: dense_row_count * n].reshape(dense_row_count, n)
        # Each function, with the views of its values, its Jacobian and its weights in the Lagrangian.
        self._blocks = [(objective, self.objective, self.gradient[None], self.objective_weight)]
        ends = np.cumsum([0, *(function.size for function in constraints)])
        for function, rows in zip(constraints, map(slice, ends[:-1], ends[1:], strict=True), strict=True):
            self._blocks.append((function, self.point[n:][rows], self._dense_jacobian[rows], self.multipliers[rows]))

    def compute_values(self) -> None:
        x = self.point[: self.n]
        for function, values, _, _ in self._blocks:
            values[:] = function.compute_value(x)
        self.point[self.n + len(self._dense_jacobian) :] = self._linear @ x

    def compute_derivatives(self) -> None:
        x, n = self.point[: self.n], self.n
        if self._has_hessian:
            self.hessian.fill(0.0)
        for function, values, jacobian, weights in self._blocks:
            if function.jacobian is None:
                is_objective = values is self.objective
                jacobian[:], second_derivatives = compute_difference_jacobian(
                    function.compute_value, x, values, self._bounds, function.step_size, is_objective
                )
                if is_objective:
                    self.objective_curvature[:] = second_derivatives[0]
            else:
                name = f"The derivative of {function.name}"
                jacobian[:] = _convert_to_matrix(name, function.jacobian(x.copy()), function.size, n)
            if self._has_hessian and function.hessian is not None:
                name = f"The Hessian of {function.name}"
                hessian = _convert_to_matrix(name, function.hessian(x.copy(), weights.copy()), n, n)
                self.hessian += 0.5 * (hessian + hessian.T).ravel()
