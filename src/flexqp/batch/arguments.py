"""Converts the arguments of `solve_batch` to tables with one row per problem, on a common sparsity pattern."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp._jit.arrays import Array2D, Int64Vector
from flexqp.data.conversion import CSR, DENSE, convert_to_floats, get_machine_epsilon
from flexqp.problem import Problem

MATRICES = ("P", "A", "G")
# In the order of `replace_vectors`. Each value indexes `MATRICES` and `Problem.sizes`, which give the vector's length.
VECTORS = {"q": 0, "b": 1, "h_lower": 2, "h": 2, "lb": 0, "ub": 0}
VECTORS |= {"penalty_eq": 1, "penalty_ineq": 2, "priority_eq": 1, "priority_ineq": 2}
ARGUMENT_NDIM = dict.fromkeys(MATRICES, 2) | dict.fromkeys(VECTORS, 1) | {"offset": 0}  # Without batch axes.
CONSTRAINT_ARGUMENTS = ("G", "h", "h_lower", "A", "b", "lb", "ub")
FLOAT64_EPSILON = float(np.finfo(np.float64).eps)

_PLACEHOLDERS = {"q": 0.0, "b": 0.0, "h": math.inf, "h_lower": -math.inf}  # For vectors that the template requires.
_MAX_SPARSE_DENSITY = 0.4  # A denser matrix is stored with all its entries.
_SAMPLE_SIZE = 64  # Problems inspected to find the entries that vary.
_MAX_SORT_DIMENSIONS = 5  # With more varying entries, neighbours on a grid are no longer close.
_EMPTY_TABLE, _EMPTY_INDICES = np.empty((1, 0)), np.empty(0, np.int32)


class BatchData:
    """The problems of a batch.

    `template` is a validated `Problem` with their sparsity pattern and shared data, and `varying` has the arguments
    with a batch axis. `data_epsilon` is the machine epsilon of the least precise constraint array; a caller that has
    already converted some of `arguments` to float64 passes their original epsilon as `min_epsilon`.
    """

    def __init__(self, arguments: dict[str, Any], min_epsilon: float = FLOAT64_EPSILON) -> None:
        given = {name: _convert_argument(name, value) for name, value in arguments.items() if value is not None}
        epsilons = (get_epsilon(arguments[name]) for name in CONSTRAINT_ARGUMENTS if name in given)
        self.data_epsilon: float = max([min_epsilon, *epsilons])
        self.varying = {name: value for name, value in given.items() if _has_batch_axis(name, value)}
        self.count = _get_batch_size(self.varying)
        shared = {name: value for name, value in given.items() if name not in self.varying}
        shared |= {name: value for name, value in _PLACEHOLDERS.items() if name in self.varying}
        n = _count_variables(given)
        if "q" in self.varying or "q" not in given:
            shared["q"] = np.zeros(n)
        self.matrices = ((DENSE, 0, _EMPTY_INDICES, _EMPTY_INDICES, _EMPTY_TABLE),) * 3
        self.matrices_vary = not self.varying.keys().isdisjoint(MATRICES)
        if self.matrices_vary:
            self._merge_patterns(given, shared, n)
        self.template = Problem(shared.pop("P", None), **shared)
        self.vectors: Any = tuple(self._create_vector_table(name, given.get(name)) for name in VECTORS)
        self.offsets = np.reshape(self.varying.get("offset", self.template.offset), (-1, 1))

    def _merge_patterns(self, given: dict[str, Any], shared: dict[str, Any], n: int) -> None:
        """Set `self.matrices`, and put the union of each matrix's patterns into `shared`."""
        blocks = list(self.matrices)
        for index, name in enumerate(MATRICES):
            if name not in given:
                continue
            stack = given[name] if name in self.varying else _add_batch_axis(given[name], n)
            merge = _merge_sparse_patterns if isinstance(stack, list) else _merge_dense_patterns
            pattern, values = merge(name, stack)
            if name not in self.varying:
                pattern.data = values[0]
            shared[name] = pattern
            indptr, indices = pattern.indptr.astype(np.int32), pattern.indices.astype(np.int32)
            blocks[index] = CSR, pattern.shape[0], indptr, indices, values
        self.matrices = blocks[0], blocks[1], blocks[2]

    def _create_vector_table(self, name: str, value: Any) -> Array2D:
        size = self.template.sizes[VECTORS[name]]
        if name not in self.varying:
            return _EMPTY_TABLE if value is None or not self.matrices_vary else value.reshape(1, -1)
        if not size and value.shape[1] and not name.startswith(("penalty", "priority")):
            matrix_name = MATRICES[VECTORS[name]]
            raise ValueError(f"{name} has shape {value.shape}, but {matrix_name} is missing or has no rows.")
        if value.shape[1] not in (1, size):
            raise ValueError(f"{name} has shape {value.shape}, but must have shape ({size},) or (batch, {size}).")
        return value

    def compute_solve_order(self) -> Int64Vector:
        """Return a permutation that makes similar problems adjacent, if only a few vector entries vary.

        It traverses a grid over those entries in serpentine order.
        """
        if self.matrices_vary or self.count < _SAMPLE_SIZE:
            return np.arange(self.count)
        coordinates = []
        for table in self.vectors:
            sample = table[:: self.count // _SAMPLE_SIZE]
            varying_columns = np.flatnonzero((sample != sample[0]).any(axis=0))
            coordinates += [table[:, j] for j in varying_columns[: _MAX_SORT_DIMENSIONS + 1]]
        if not 0 < len(coordinates) <= _MAX_SORT_DIMENSIONS:
            return np.arange(self.count)
        order = np.argsort(coordinates[0])
        cells_per_axis = math.ceil(self.count ** (1 / len(coordinates)))
        for depth, coordinate in enumerate(coordinates[1:], 1):
            cell = np.arange(self.count) * cells_per_axis**depth // self.count
            sort_key = np.where(cell % 2, -coordinate[order], coordinate[order])
            order = order[np.lexsort([sort_key, cell])]
        return order

    def get_bounds(self, index: int) -> list[Any]:
        """Return `lb` and `ub` of problem `index`, without validation."""
        return [
            self.varying[name][index] if name in self.varying else getattr(self.template, name) for name in ("lb", "ub")
        ]

    def create_problem(self, index: int) -> Problem:
        """Return problem `index`. Raise `ValueError` if its data is invalid."""
        arguments = {name: value[index] for name, value in self.varying.items()}
        scalars = {name: value[0] for name, value in arguments.items() if name in VECTORS and value.size == 1}
        return self.template.replace(**arguments | scalars)


def get_epsilon(value: Any) -> float:
    """Return the machine epsilon of an array, or of a list of sparse matrices. Exact types count as float64."""
    if _is_sparse_list(value):
        return max(map(get_epsilon, value))
    array = value if isinstance(getattr(value, "dtype", None), np.dtype) else np.asarray(value)
    return max(get_machine_epsilon(array) if array.size else 0.0, FLOAT64_EPSILON)


def reject_column_vectors(arguments: dict[str, Any]) -> None:
    """Raise `ValueError` if a vector argument can be read both as a column and as a batch of scalars.

    Shape (m, 1), for a vector of length m, is a batch only if another argument has a batch axis of length m.
    """
    shapes = {name: _get_shape(value) for name, value in arguments.items() if name in ARGUMENT_NDIM}
    candidates = [name for name, shape in shapes.items() if name in VECTORS and len(shape) > 1 and shape[-1] == 1]
    if not candidates:
        return
    widths = [shapes[name][-1] for name in (*MATRICES, "q") if shapes.get(name)]
    sizes = (widths or [0])[0], *(math.prod(shapes.get(name, ())[-2:-1]) for name in ("A", "G"))
    columns = [name for name in candidates if shapes[name][-2] == sizes[VECTORS[name]] > 1]
    batch_sizes = {
        shape[-ARGUMENT_NDIM[name] - 1]
        for name, shape in shapes.items()
        if name not in columns and len(shape) > ARGUMENT_NDIM[name]
    }
    for name in columns:
        shape = shapes[name]
        if (size := shape[-2]) not in batch_sizes:
            raise ValueError(
                f"{name} has the ambiguous shape {shape}. Pass shape {shape[:-1]} for a vector of {size} entries, "
                f"or shape {(*shape[:-1], size)} for a batch of {size} problems."
            )


def _get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of an array or a nested sequence, from its first elements and without conversion."""
    if isinstance(value, (list, tuple)):
        return (len(value), *_get_shape(value[0])) if value else (0,)
    return tuple(getattr(value, "shape", ()))


def _is_sparse_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(map(sp.issparse, value))


def _convert_argument(name: str, value: Any) -> Any:
    """Return a float64 array, a sparse matrix or a list of matrices. Arguments that are not arrays are unchanged."""
    if name not in ARGUMENT_NDIM:
        return value
    ndim = ARGUMENT_NDIM[name]
    if type(value) is np.ndarray and value.dtype == float and value.flags.carray and value.ndim <= ndim:
        return value
    if name in MATRICES and sp.issparse(value):
        return value if value.ndim < 3 else [value[index] for index in range(value.shape[0])]
    if name in MATRICES and _is_sparse_list(value):
        return list(value)
    array = convert_to_floats(name, value)
    if array.ndim > ndim + 1:
        raise ValueError(f"{name} has shape {array.shape}, but a batch has one leading axis at most.")
    return array


def _has_batch_axis(name: str, value: Any) -> bool:
    return name in ARGUMENT_NDIM and (isinstance(value, list) or value.ndim > ARGUMENT_NDIM[name])


def _get_batch_size(varying: dict[str, Any]) -> int:
    lengths = {name: len(value) for name, value in varying.items()}
    if len(set(lengths.values())) > 1:
        listing = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"The batch axes differ in length: {listing}. A shared argument must have no batch axis.")
    return next(iter(lengths.values()), 1)


def _count_variables(given: dict[str, Any]) -> int:
    for name in ("q", "P"):
        if name in given:
            return (_get_shape(given[name]) or (1,))[-1]
    raise ValueError("P and q are both None. For feasibility problems, pass q = zeros(n).")


def _add_batch_axis(matrix: Any, n: int) -> Any:
    if sp.issparse(matrix):
        return [matrix.reshape(1, -1) if matrix.ndim == 1 else matrix]
    return np.atleast_2d(matrix if matrix.size else matrix.reshape(0, n))[None]


def _create_pattern(flat_indices: Any, shape: tuple[int, int]) -> Any:
    """Return a CSR matrix with explicit zeros at the sorted row-major `flat_indices`."""
    indptr = np.searchsorted(flat_indices, shape[1] * np.arange(shape[0] + 1))
    return sp.csr_array((np.zeros(flat_indices.size), flat_indices % max(shape[1], 1), indptr), shape)


def _merge_dense_patterns(name: str, stack: Any) -> tuple[Any, Array2D]:
    """Return the union of the nonzero patterns in `stack`, and each matrix's values on it."""
    matrix_count, row_count, column_count = stack.shape
    shape, entry_count = (row_count, column_count), row_count * column_count
    values = stack.reshape(matrix_count, entry_count)
    if np.count_nonzero(values[:1]) <= _MAX_SPARSE_DENSITY * entry_count:
        is_nonzero = stack.any(axis=0)
        if np.count_nonzero(is_nonzero) <= _MAX_SPARSE_DENSITY * entry_count:
            if name == "P" and row_count == column_count:
                is_nonzero = is_nonzero | is_nonzero.T
            flat_indices = np.flatnonzero(is_nonzero)
            return _create_pattern(flat_indices, shape), values.take(flat_indices, axis=1)
    return _create_pattern(np.arange(entry_count), shape), values


def _merge_sparse_patterns(name: str, matrices: list[Any]) -> tuple[Any, Array2D]:
    """Like `_merge_dense_patterns`, for sparse matrices. Each distinct pattern is processed once."""
    row_count, column_count = shape = np.shape(matrices[0])
    groups: dict[tuple[str, bytes, bytes], tuple[Any, dict[int, Any]]] = {}
    for index, matrix in enumerate(matrices):
        if getattr(matrix, "format", "") not in ("csr", "csc"):
            matrix = sp.csr_array(matrix.astype(np.result_type(matrix.dtype, float)) if sp.issparse(matrix) else matrix)
        if matrix.shape != shape:
            raise ValueError(f"{name}[{index}] has shape {matrix.shape}, but {name}[0] has shape {shape}.")
        key = matrix.format, matrix.indptr.tobytes(), matrix.indices.tobytes()
        _, data_by_index = groups.setdefault(key, (matrix, {}))
        data_by_index[index] = matrix.data[: matrix.indptr[-1]]
    group_indices = [np.ravel_multi_index(matrix.tocoo(copy=False).coords, shape) for matrix, _ in groups.values()]
    flat_indices = np.unique(np.concatenate(group_indices))
    if name == "P" and row_count == column_count:
        transposed = flat_indices % column_count * column_count + flat_indices // column_count
        flat_indices = np.union1d(flat_indices, transposed)
    values = np.zeros((len(matrices), flat_indices.size))
    for indices, (_, data_by_index) in zip(group_indices, groups.values(), strict=True):
        value_indices = np.searchsorted(flat_indices, indices)
        for index, data in data_by_index.items():
            data = data if data.dtype == float else convert_to_floats(name, data)
            values[index] = np.bincount(value_indices, data, flat_indices.size)  # Sums duplicate entries.
    return _create_pattern(flat_indices, shape), values
