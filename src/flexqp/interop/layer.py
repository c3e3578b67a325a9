"""The part of the JAX and PyTorch layers that imports neither: shapes, the solve and its derivative.

To a framework, a solve maps the data to a table of differentiable outputs and a table of auxiliary outputs. The fields
of the result are column slices of the two.
"""

import math
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from flexqp.batch.arguments import (
    ARGUMENT_NDIM,
    CONSTRAINT_ARGUMENTS,
    FLOAT64_EPSILON,
    BatchData,
    reject_column_vectors,
)
from flexqp.batch.result import METRICS, STATUSES, VECTORS, BatchResult, compute_column_layout, get_column_layout
from flexqp.batch.solve import Batch, split_options
from flexqp.data.solution_layout import METRIC_COUNT
from flexqp.problem import Problem
from flexqp.qp import derivatives
from flexqp.qp.solver import Solver
from flexqp.result import Certificate, Status

Shape = tuple[int, ...]
Sizes = tuple[int, int, int]  # The numbers of variables, equalities and inequalities.

UNBOUNDED_CODE = STATUSES.index(Status.unbounded)  # Higher codes are unfinished solves.
_INTEGER_FIELDS = ("status", "iterations", "factorizations")


class LayerResult(NamedTuple):
    """The array fields of `Result`. `status` is an index into `Status`, so 0 is optimal and 1 infeasible.

    The fields up to `violation` are differentiable. `certificate` and `ray` are zero where a problem has none.
    """

    x: Any
    y_eq: Any
    y_ineq: Any
    y_bound: Any
    violation_eq: Any
    violation_ineq: Any
    objective: Any
    violation: Any
    primal_residual: Any
    dual_residual: Any
    duality_gap: Any
    status: Any
    iterations: Any
    factorizations: Any
    certificate: Certificate
    ray: Any


def split_arguments(
    arguments: dict[str, Any], convert: Callable[[str, Any], Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dense arrays of a call, after `convert(name, value)`, and its sparse matrices and other keywords.

    An empty constraint matrix gets the shape (0, n).
    """
    arrays, constants = {}, {}
    for name, value in arguments.items():
        if name not in ARGUMENT_NDIM or ARGUMENT_NDIM[name] == 2 and sp.issparse(value):
            constants[name] = value
        elif value is not None:
            arrays[name] = convert(name, value)
    for name in ("A", "G"):
        if name in arrays and getattr(arrays[name], "shape", ()) in ((0,), (0, 0)):
            objective_data = arrays.get("q", arrays.get("P", constants.get("P")))
            arrays[name] = arrays[name].reshape(0, (getattr(objective_data, "shape", ()) or (1,))[-1])
    reject_column_vectors(arrays | constants)
    return arrays, constants


def align_batch_axes(arrays: dict[str, Any]) -> dict[str, Any]:
    """Prepend axes of length one until all `arrays` have the same number of batch axes."""
    batch_ndim = max([0, *(array.ndim - ARGUMENT_NDIM[name] for name, array in arrays.items())])
    missing = {name: batch_ndim + ARGUMENT_NDIM[name] - array.ndim for name, array in arrays.items()}
    return {name: array[(None,) * missing[name]] if missing[name] else array for name, array in arrays.items()}


def get_batch_shape(arrays: dict[str, Any], *other_shapes: Shape) -> Shape:
    """Broadcast the batch axes of the aligned `arrays` with `other_shapes`. Raise `ValueError` if they do not match."""
    shapes = {name: tuple(array.shape[: array.ndim - ARGUMENT_NDIM[name]]) for name, array in arrays.items()}
    distinct_shapes = {*shapes.values(), *other_shapes}
    try:
        return distinct_shapes.pop() if len(distinct_shapes) == 1 else np.broadcast_shapes(*distinct_shapes)
    except ValueError:
        listing = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if math.prod(shape) != 1)
        raise ValueError(f"The batch axes do not match: {listing}.") from None


def get_sizes(arguments: dict[str, Any]) -> Sizes:
    """Return the problem's sizes from aligned arrays and sparse matrices."""
    if "q" not in arguments and "P" not in arguments:
        raise ValueError("P and q are both None. For a feasibility problem, pass q = zeros(n).")
    equality_count, inequality_count = (
        math.prod(arguments[name].shape[-2:-1]) if name in arguments else 0 for name in ("A", "G")
    )
    return arguments["q" if "q" in arguments else "P"].shape[-1], equality_count, inequality_count


def get_output_widths(sizes: Sizes) -> tuple[int, int]:
    """Return the numbers of columns of the differentiable and of the auxiliary outputs."""
    return 2 * sum(sizes) + METRIC_COUNT, len(_INTEGER_FIELDS) + sum(sizes) + sizes[0]


def create_layer_result(sizes: Sizes, table: Any, auxiliary: Any, to_integers: Callable[[Any], Any]) -> LayerResult:
    """Slice the two tables of outputs into named fields."""
    layout = compute_column_layout(sizes)  # Dynamo warns about the cached function.
    fields = {name: table[..., layout[name]] for name in (*VECTORS, *METRICS)}
    fields |= {name: to_integers(auxiliary[..., index]) for index, name in enumerate(_INTEGER_FIELDS)}
    n, equality_count, inequality_count = sizes
    parts, start = [], len(_INTEGER_FIELDS)
    for size in (equality_count, inequality_count, n, n):
        parts.append(auxiliary[..., start : start + size])
        start = start + size
    return LayerResult(**fields, certificate=Certificate(*parts[:3]), ray=parts[3])


class Layer:
    """The static part of a call: the shapes of its aligned arrays, its sparse matrices and its options.

    `epsilons` has the machine epsilon of each array in the dtype in which the user passed it.
    """

    def __init__(self, arrays: dict[str, Any], constants: dict[str, Any], epsilons: dict[str, float]) -> None:
        self._constants, self._settings = split_options(constants)
        self._threads = self._settings.pop("threads", None)
        smoothing = self._settings.pop("smoothing", 0.0)
        if not (isinstance(smoothing, numbers.Real) and 0 <= float(smoothing) < math.inf):
            raise ValueError(f"smoothing must be a finite non-negative number, got {smoothing!r}.")
        self._smoothing = float(smoothing)
        self._min_epsilon = max(epsilons.get(name, FLOAT64_EPSILON) for name in CONSTRAINT_ARGUMENTS)
        self._objective_sign = -1.0 if constants.get("maximize") else 1.0
        self.shapes = {name: tuple(array.shape) for name, array in arrays.items()}
        self.sizes = get_sizes(arrays | constants)
        self.columns = get_column_layout(self.sizes)
        self._row_violations = slice(self.columns["violation_eq"].start, self.columns["violation_ineq"].stop)
        self.table_width, self.auxiliary_width = get_output_widths(self.sizes)
        self.adjoint_width = derivatives.ADJOINT_PART_COUNT * sum(self.sizes) + 1

    def validate_static_arguments(self) -> None:
        """Raise for an invalid shape, setting or sparse constraint matrix, without the values of the arrays."""
        arguments: dict[str, Any] = {"P": None, "q": None} | self._constants
        if arguments["P"] is not None:
            arguments["P"] = sp.csr_array(arguments["P"].shape)
        for name, batched_shape in self.shapes.items():
            shape = batched_shape[len(batched_shape) - ARGUMENT_NDIM[name] :]
            arguments[name] = sp.csr_array(shape) if len(shape) == 2 else 1.0 if shape == (1,) else np.ones(shape)
        Solver(Problem(**arguments), **self._settings)

    def create_batch(self, arrays: dict[str, Any], batch_shape: Shape) -> Batch:
        """Return the problems in the NumPy `arrays`, broadcast to `batch_shape` and flattened."""
        arguments, batch_ndim = dict(self._constants), len(batch_shape)
        for name, array in arrays.items():
            if name == "P" and array.shape[-1] == array.shape[-2]:
                array = np.add(array, array.mT, dtype=float)
                array *= 0.5
            shape = array.shape[batch_ndim:]
            if array.shape[:batch_ndim] == (1,) * batch_ndim and 0 not in batch_shape:
                arguments[name] = array.reshape(() if shape == (1,) else shape)
            else:
                arguments[name] = _flatten_batch_axes(array, batch_shape)
        return Batch(BatchData(arguments, self._min_epsilon), self._settings, self._threads)

    def get_table(self, result: BatchResult, batch_shape: Shape) -> Any:
        """Return the differentiable outputs, which are NaN for a problem with invalid data."""
        if result.errors:
            result.table[list(result.errors)] = np.nan
        return result.table.reshape(*batch_shape, self.table_width)

    def create_auxiliary_outputs(self, result: BatchResult | None, batch_shape: Shape) -> Any:
        """Return the integer fields, the certificate and the ray. `result` is None if the shared data is invalid."""
        outputs = np.zeros((math.prod(batch_shape), self.auxiliary_width))
        if result is None:
            outputs[:, 0] = STATUSES.index(Status.numerical_error)
        else:
            outputs[:, 0], outputs[:, 1], outputs[:, 2] = result.status_code, result.iterations, result.factorizations
            if result.status_code.any():
                outputs[:, len(_INTEGER_FIELDS) :] = np.hstack([*result.certificate, result.ray])
        return outputs.reshape(*batch_shape, self.auxiliary_width)

    def compute_adjoints(self, batch: Batch, batch_shape: Shape, table: Any, status: Any, cotangents: Any) -> Any:
        """Return the input of `compute_gradients`, for a loss's gradient in the first columns of `table`."""
        table, status = _flatten_solutions(table, status, batch_shape)
        seeds = np.zeros(table.shape)
        seeds[:, : cotangents.shape[-1]] = _flatten_batch_axes(cotangents, batch_shape)
        seeds[:, self._row_violations] += seeds[:, self.columns["violation"], None]
        seeds[:, self.columns["objective"]] *= self._objective_sign
        adjoints = np.zeros((len(table), self.adjoint_width))
        batch.differentiate(table, status, seeds, adjoints, self._smoothing, is_forward=False)
        adjoints[:, -1] = seeds[:, self.columns["objective"]]
        _mark_missing_derivatives(adjoints, table, status, seeds)
        return adjoints.reshape(*batch_shape, self.adjoint_width)

    def compute_tangents(self, batch: Batch, batch_shape: Shape, table: Any, status: Any, perturbations: Any) -> Any:
        """Return the tangents of `table`. As a linear map of its last argument, it is `compute_adjoints` transposed."""
        table, status = _flatten_solutions(table, status, batch_shape)
        seeds = np.array(_flatten_batch_axes(perturbations, batch_shape), float, order="C")
        tangents = np.zeros(table.shape)
        batch.differentiate(table, status, seeds, tangents, self._smoothing, is_forward=True)
        tangents[:, self.columns["violation"]] = tangents[:, self._row_violations].sum(axis=1)
        tangents[:, self.columns["objective"]] += seeds[:, -1]
        tangents[:, self.columns["objective"]] *= self._objective_sign
        _mark_missing_derivatives(tangents, table, status, seeds)
        return tangents.reshape(*batch_shape, self.table_width)

    def compute_multipliers(self, batch: Batch, batch_shape: Shape, table: Any, status: Any) -> Any:
        """Return the y on which the gradients in G and A depend. It differs from `table`'s on an infeasible problem."""
        table, status = _flatten_solutions(table, status, batch_shape)
        n, row_count = self.sizes[0], sum(self.sizes)
        y = table[:, n : n + row_count].copy()
        if (is_infeasible := status == STATUSES.index(Status.infeasible)).any():
            adjoints, skipped_status = np.zeros((len(table), self.adjoint_width)), UNBOUNDED_CODE
            status = np.where(is_infeasible, status, skipped_status)
            batch.differentiate(table, status, np.zeros(table.shape), adjoints, 0.0, is_forward=False)
            y[is_infeasible] = adjoints[is_infeasible, row_count : 2 * row_count]
        return np.nan_to_num(y).reshape(*batch_shape, row_count) if status.any() else y.reshape(*batch_shape, row_count)

    def compute_gradients(self, names: Iterable[str], x: Any, adjoints: Any, y: Any = None) -> dict[str, Any]:
        """Return the gradients in the differentiable arrays among `names`. `x` must have zeros in place of NaN.

        With `y` from `compute_multipliers`, the result is linear in `adjoints`.
        """
        problem_count = math.prod(x.shape[:-1])

        def sum_outer_products(name: str, a: Any, b: Any, c: Any, d: Any) -> Any:
            shape = self.shapes[name]
            is_shared = math.prod(shape[:-2]) == 1  # Then a matrix product also sums over the batch.
            if isinstance(x, np.ndarray):
                if not is_shared:
                    return np.stack([a, c], axis=-1) @ np.stack([b, d], axis=-2)
                left = np.array([a, c]).reshape(2 * problem_count, a.shape[-1])
                right = np.array([b, d]).reshape(2 * problem_count, b.shape[-1])
                return (left.T @ right).reshape(shape)
            # JAX cannot transpose a product of stacks that mix linear and constant operands.
            if is_shared and problem_count != 1:
                a, b, c, d = (vector.reshape(problem_count, vector.shape[-1]) for vector in (a, b, c, d))
                return (a.T @ b + c.T @ d).reshape(shape)
            return a[..., None] * b[..., None, :] + c[..., None] * d[..., None, :]

        functions = derivatives.create_gradient_functions(
            self.sizes, x, adjoints, adjoints[..., -1], sum_outer_products, y
        )
        gradients = {name: _sum_to_shape(functions[name](), self.shapes[name]) for name in names if name in functions}
        if self._objective_sign < 0:
            gradients |= {name: -gradients[name] for name in ("P", "q", "offset") if name in gradients}
        return gradients


def _mark_missing_derivatives(outputs: Any, table: Any, status: Any, seeds: Any) -> None:
    """Set the rows of `outputs` that no verified solution supports to NaN, with a warning.

    They are zero instead if the problem is unbounded or has invalid data, or if its row of `seeds` is zero.
    """
    if not status.any() and not math.isnan(outputs[:, 0].sum()):
        return
    is_constant = (status == UNBOUNDED_CODE) | np.isnan(table[:, 0]) | ~seeds.any(axis=1)
    is_unfinished = ~is_constant & (status > UNBOUNDED_CODE)
    outputs[is_constant] = 0.0
    has_failed = np.isnan(outputs[:, 0]) & np.isfinite(seeds).all(axis=1)
    outputs[is_unfinished] = np.nan
    for index in np.flatnonzero(is_unfinished | has_failed)[:1]:
        reason = f"its status is {STATUSES[status[index]]}"
        if has_failed[index]:
            reason = "the KKT matrix of its active set is too ill-conditioned"
        warnings.warn(f"The derivative of problem {index} is NaN, because {reason}.", RuntimeWarning, 1)


def _flatten_batch_axes(array: Any, batch_shape: Shape) -> Any:
    """Broadcast the leading axes of `array` to `batch_shape`, and merge them into one."""
    item_shape = array.shape[len(batch_shape) :]
    if array.shape != batch_shape + item_shape:
        array = np.broadcast_to(array, batch_shape + item_shape)
    return array.reshape(math.prod(batch_shape), *item_shape)


def _flatten_solutions(table: Any, status: Any, batch_shape: Shape) -> tuple[Any, Any]:
    """Return writable copies with one batch axis, as compiled code requires."""
    table = np.array(_flatten_batch_axes(table, batch_shape), order="C")
    return table, _flatten_batch_axes(status, batch_shape).astype(int)


def _sum_to_shape(gradient: Any, shape: Shape) -> Any:
    """Sum `gradient` over the axes along which an array of `shape` was broadcast."""
    if gradient.shape == shape:
        return gradient
    return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis]), keepdims=True)
