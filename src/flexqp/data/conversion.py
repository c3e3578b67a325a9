"""Conversion of user input to the arrays that kernels read. The input is never modified."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp._jit.arrays import MAX_INDEX, Int32Vector, Vector

MAX_SIZE = 100_000_000  # The limit on the variable count, and on the row count of each block.
DENSE, CSR, CSC = range(3)
EMPTY_VECTOR = np.empty(0)

Block = tuple[int, int, Int32Vector, Int32Vector, Vector]
"""A matrix as (layout, row_count, indptr, indices, data). The arrays may alias the caller's."""

_FLOAT, _INT = np.dtype(np.float64), np.dtype(np.int32)
_MACHINE_EPSILONS = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_NO_INDICES = np.empty(0, np.int32)
_LAYOUTS = {sp.csr_matrix: CSR, sp.csr_array: CSR, sp.csc_matrix: CSC, sp.csc_array: CSC}
EMPTY_BLOCK: Block = (DENSE, 0, _NO_INDICES, _NO_INDICES, EMPTY_VECTOR)


def convert_to_floats(name: str, value: Any) -> Vector:
    """Return `value` as a contiguous, writable float64 array, or raise a ValueError that mentions `name`."""
    try:
        if np.ma.is_masked(value):
            raise TypeError("it has masked entries")
        array = np.asarray(value.toarray() if sp.issparse(value) else value)
        if array.dtype.kind in "cSUMm":
            raise TypeError(f"its type is {array.dtype}")
        return np.require(array, _FLOAT, ("C", "A", "W"))
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be real numbers in a regular shape: {error}.") from None


def get_machine_epsilon(value: Any) -> float:
    """Return the machine epsilon of the floating-point format of `value`, or zero if it is double or exact."""
    dtype = getattr(value, "dtype", _FLOAT)
    if isinstance(dtype, np.dtype) and dtype == _FLOAT:  # Formatting a dtype is slow.
        return 0.0
    return _MACHINE_EPSILONS.get(str(dtype).removeprefix("torch."), 0.0)


def is_double_matrix(value: Any) -> bool:
    """Return whether `value` is None, or a float64 array in dense, CSR or CSC layout."""
    return value is None or (type(value) in _LAYOUTS or type(value) is np.ndarray) and value.dtype == _FLOAT


def convert_to_vector(name: str, value: Any, size: int, dimension_name: str) -> Vector:
    """Return `size` entries for a vector, one entry for a scalar, or `EMPTY_VECTOR` for None.

    Raises:
        ValueError: If `value` has another shape. The message asks for one entry of `name` per `dimension_name`.
    """
    if value is None:
        return EMPTY_VECTOR
    if type(value) is np.ndarray and value.dtype == _FLOAT and value.shape == (size,) and value.flags.carray:
        return value
    array = convert_to_floats(name, value)
    if array.ndim and (array.size != size or array.squeeze().ndim > 1 and size):
        raise ValueError(
            f"{name} has shape {array.shape}, but needs shape ({size},): one entry for each {dimension_name}."
        )
    return array.reshape(-1)


def convert_to_block(name: str, value: Any, n: int) -> Block:
    """Return the dense or sparse matrix `value`, which must have `n` columns, as a `Block`. A vector is one row."""
    if value is None:
        return EMPTY_BLOCK
    layout = _LAYOUTS.get(type(value))
    if layout is None and (type(value) is np.ndarray or not sp.issparse(value)):
        return _convert_dense_matrix(name, value, n)
    if value.ndim == 1:
        value, layout = value.reshape(1, -1), None
    shape = value.shape
    if shape[1:] != (n,) or shape[0] > MAX_SIZE:
        return _reject_unless_empty(name, shape, n)
    if layout is None:
        # Integers become floats first, so that duplicate entries cannot overflow as they are summed.
        value, layout = sp.csr_array(value.astype(np.result_type(value.dtype, _FLOAT))), CSR
    indptr, indices, data = value.indptr, value.indices, value.data
    if not (data.dtype == _FLOAT and data.flags.carray):
        data = convert_to_floats(name, data)
    if not (indptr.dtype == _INT and indices.dtype == _INT and indptr.flags.carray and indices.flags.carray):
        indptr, indices = (np.clip(part, -1, MAX_INDEX).astype(_INT) for part in (indptr, indices))
    return layout, shape[0], indptr, indices, data


def _convert_dense_matrix(name: str, value: Any, n: int) -> Block:
    if not (type(value) is np.ndarray and value.dtype == _FLOAT and value.ndim == 2 and value.flags.carray):
        value = convert_to_floats(name, value)
        value = np.atleast_2d(value) if value.size or value.ndim > 1 else value.reshape(0, n)
    shape = value.shape
    if shape[1:] != (n,) or shape[0] > MAX_SIZE:
        return _reject_unless_empty(name, shape, n)
    return DENSE, shape[0], _NO_INDICES, _NO_INDICES, value.ravel()


def _reject_unless_empty(name: str, shape: tuple[int, ...], n: int) -> Block:
    """Raise a ValueError for `shape`, unless it has no rows, in which case the column count is irrelevant."""
    if shape[0] > MAX_SIZE:
        raise ValueError(f"{name} has shape {shape}, past the limit of {MAX_SIZE:,} rows.")
    if shape[0]:
        raise ValueError(f"{name} has shape {shape}, but must be a matrix with {n} columns, one for each entry of q.")
    return EMPTY_BLOCK


def canonicalize_block(block: Block, n: int, symmetric_pattern: bool = False) -> Block:
    """Return `block` in CSR layout with sorted indices and summed duplicates.

    If `symmetric_pattern` is True, explicit zeros are added to make the sparsity pattern symmetric.
    """
    layout, row_count, indptr, indices, data = block
    if layout == DENSE:
        if not symmetric_pattern:
            return block
        entries = sp.coo_array(data.reshape(row_count, n))
    else:
        entries = (sp.csr_array if layout == CSR else sp.csc_array)((data, indices, indptr), (row_count, n)).tocoo()
    row, column, data = entries.row, entries.col, entries.data
    if symmetric_pattern:
        row, column, data = np.r_[row, column], np.r_[column, row], np.r_[data, np.zeros(data.size)]
    return convert_to_block("", sp.csr_array((data, (row, column)), (row_count, n)), n)
