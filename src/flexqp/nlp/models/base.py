"""The interface between SQP and a nonlinear program: values and derivatives, in arrays that are never reallocated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from flexqp._jit.arrays import UInt32Vector
from flexqp.nlp.models.sx_interpreter import Program

MAX_DENSE_ENTRIES = 25_000_000
Pattern = tuple[UInt32Vector, UInt32Vector]
"""The row starts and the sorted column indices of a CSR matrix."""


def get_pattern(matrix: sp.sparray) -> Pattern:
    rows = sp.csr_array(matrix)
    rows.sum_duplicates()
    return rows.indptr.astype(np.uint32), rows.indices.astype(np.uint32)


def find_coupled_groups(pattern: Pattern) -> UInt32Vector:
    """Return the connected component of each variable in the graph of a symmetric `pattern`."""
    start, column = (part.astype(np.int32) for part in pattern)
    adjacency = sp.csr_array((np.ones(column.size), column, start), (start.size - 1,) * 2)
    return connected_components(adjacency, directed=False)[1].astype(np.uint32)


def create_block_pattern(group: UInt32Vector) -> Pattern:
    """Return the pattern that has a dense block for the variables of each value of `group`."""
    sizes = np.bincount(group).astype(np.int64)
    if sizes @ sizes > MAX_DENSE_ENTRIES:
        raise ValueError(
            f"A dense Hessian for {sizes.max():,} coupled variables needs {sizes @ sizes:,} entries, past the limit "
            f"of {MAX_DENSE_ENTRIES:,}. Use a CasADi model with the exact Hessian, which is sparse."
        )
    membership = sp.csr_array((np.ones(group.size, bool), (group, np.arange(group.size))))
    return get_pattern(membership.T @ membership)


class Evaluator(ABC):
    """A function that is bound to its input and output arrays."""

    program: Program | None = None  # Set if compiled code can evaluate the function.
    error_message = ""  # Of the last call, if it failed.

    @abstractmethod
    def __call__(self) -> None:
        """Compute the outputs from the inputs."""


class Model(ABC):
    """Minimise f(x) subject to bounds on x and g(x).

    The solver writes x into `point[:n]`, and `objective_weight` and `multipliers`. The model writes the other arrays.
    `hessian` is that of objective_weight f + multipliers' g, with both triangles and the whole diagonal. With the
    quasi-Newton setting the solver writes it, and its pattern must consist of dense blocks.
    """

    def __init__(self, jacobian_pattern: Pattern, hessian_pattern: Pattern, term_count: int = 1) -> None:
        self.jacobian_pattern, self.hessian_pattern = jacobian_pattern, hessian_pattern
        self.n, self.m = hessian_pattern[0].size - 1, jacobian_pattern[0].size - 1
        self.point, self.objective = np.zeros(self.n + self.m), np.zeros(term_count)  # f is the sum of `objective`.
        self.objective_weight, self.multipliers = np.ones(1), np.zeros(self.m)
        self.row_name: Callable[[int], str] = "g[{}]".format  # Results keep it, so it must not refer to the model.
        self.gradient = np.zeros(self.n)
        self.jacobian, self.hessian = np.zeros(jacobian_pattern[1].size), np.zeros(hessian_pattern[1].size)
        self.objective_curvature = np.zeros(self.n)  # Optional with quasi-Newton: the diagonal of the Hessian of f.

    @abstractmethod
    def compute_values(self) -> None:
        """Write `objective`, and g into `point[n:]`."""

    @abstractmethod
    def compute_derivatives(self) -> None:
        """Write `gradient`, `jacobian` and `hessian`. The last call of `compute_values` was at the same point."""

    def get_programs(self) -> tuple[Sequence[Program], Sequence[Program]] | None:
        """Return the programs that compute the values and the derivatives, or None if that takes Python code."""
        return None

    def describe_nonfinite(self) -> str:
        """Name the first value that is not finite or, if all are finite, the first such derivative."""
        is_derivative = bool(np.isfinite(self.objective).all() and np.isfinite(self.point).all())
        objective, rows = (self.gradient, self.jacobian) if is_derivative else (self.objective, self.point[self.n :])
        if not np.isfinite(objective).all() or np.isfinite(rows).all():
            name, value = "the objective f", objective[np.argmin(np.isfinite(objective))]
        else:
            index = int(np.argmin(np.isfinite(rows)))
            row = int(np.searchsorted(self.jacobian_pattern[0], index, side="right")) - 1 if is_derivative else index
            name, value = f"the constraint {self.row_name(row)}", rows[index]
        return f"{'the gradient of ' if is_derivative else ''}{name} is {'NaN' if np.isnan(value) else value}"


class EvaluatorModel(Model):
    """A model that consists of one or two evaluators for the values, and at least as many for the derivatives."""

    value_evaluators: Sequence[Evaluator]
    derivative_evaluators: Sequence[Evaluator]

    def compute_values(self) -> None:
        for evaluate in self.value_evaluators:
            evaluate()

    def compute_derivatives(self) -> None:
        for evaluate in self.derivative_evaluators:
            evaluate()

    def get_programs(self) -> tuple[Sequence[Program], Sequence[Program]] | None:
        values = [evaluator.program for evaluator in self.value_evaluators if evaluator.program]
        derivatives = [evaluator.program for evaluator in self.derivative_evaluators if evaluator.program]
        return (values, derivatives) if len(values) == len(derivatives) == len(self.value_evaluators) else None

    def describe_nonfinite(self) -> str:
        messages = (evaluator.error_message for evaluator in (*self.value_evaluators, *self.derivative_evaluators))
        return super().describe_nonfinite() + next((f" ({message})" for message in messages if message), "")
