"""P and A in OSQP's storage order, in which updates and derivatives index their entries."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp.data.conversion import convert_to_floats


def _convert_to_sorted_csc(name: str, matrix: Any, upper_only: bool) -> Any:
    """Return `matrix` in CSC format with sorted indices. The result may share its arrays.

    Programs pass `matrix.data` to later updates, so this sorts `matrix` in place exactly when OSQP does.
    """
    if not sp.issparse(matrix):
        return sp.csc_matrix(convert_to_floats(name, matrix))
    if matrix.format != "csc":
        matrix = sp.csc_matrix(matrix)
    if matrix.has_sorted_indices:
        return matrix
    is_writable = matrix.data.flags.writeable and matrix.indices.flags.writeable
    if not is_writable or upper_only and sp.tril(matrix, -1).nnz:
        matrix = matrix.copy()
    matrix.sort_indices()
    return matrix


class StoredMatrix:
    """The stored entries of a matrix, in column-major order."""

    upper_only = False

    def __init__(self, name: str, matrix: Any) -> None:
        matrix = _convert_to_sorted_csc(name, matrix, self.upper_only)
        entry_count = matrix.indptr[-1]
        self.name, self.shape = name, matrix.shape
        self.indptr, self.row_indices = matrix.indptr.copy(), matrix.indices[:entry_count].copy()
        self.values = convert_to_floats(name, matrix.data[:entry_count]).copy()
        self._assembled: Any = None
        self._initial = matrix

    @property
    def column_indices(self) -> Any:
        return np.arange(self.shape[1]).repeat(self.indptr[1:] - self.indptr[:-1])

    def pop_initial_matrix(self) -> Any:
        """Return the full matrix for the solver's set-up, and release the reference to the caller's arrays."""
        matrix, self._initial = self._initial, None
        return matrix

    def assemble_matrix(self, values: Any) -> Any:
        """Return the full matrix with these stored `values`. It is valid until the next call."""
        if self._assembled is None:
            self._assembled = sp.csc_matrix((values, self.row_indices, self.indptr), self.shape)
        self._assembled.data = values
        return self._assembled

    def compute_updated_values(self, new_values: Any, indices: Any) -> Any:
        """Return a copy of `values` with `new_values` at `indices`, or everywhere if `indices` is None or empty."""
        new_values, values = convert_to_floats(f"{self.name}x", new_values).ravel(), self.values.copy()
        if indices is None or not len(indices):
            indices = slice(None)
        else:
            indices = np.asarray(indices).ravel().astype(int)
            if not 0 <= indices.min() <= indices.max() < values.size:
                raise ValueError(
                    f"{self.name}x_idx must be from 0 to {values.size - 1}, got {indices.min()} to {indices.max()}."
                )
        if new_values.size != (expected_size := values[indices].size):
            raise ValueError(f"{self.name}x must have {expected_size} entries, got {new_values.size}.")
        values[indices] = new_values
        return values


class StoredUpperTriangle(StoredMatrix):
    """The upper triangle of a symmetric matrix. Entries below the diagonal are ignored."""

    upper_only = True

    def __init__(self, name: str, matrix: Any) -> None:
        super().__init__(name, matrix)
        if self.shape[0] != self.shape[1]:
            raise ValueError(f"{name} has shape {self.shape}, but must be square.")
        self._value_indices = None  # For each entry of the full matrix, its index in `values`. None if diagonal.
        rows, columns, boundaries = self.row_indices, self.column_indices, np.arange(self.shape[0] + 1)
        if (rows == columns).all():
            return
        if not (is_upper := rows <= columns).all():
            rows, columns, self.values = rows[is_upper], columns[is_upper], self.values[is_upper]
            self.row_indices, self.indptr = rows, np.searchsorted(columns, boundaries)
        off_diagonal = np.flatnonzero(rows < columns)
        full_rows = np.concatenate([rows, columns[off_diagonal]])
        full_columns = np.concatenate([columns, rows[off_diagonal]])
        # NumPy uses radix sort for narrow integers.
        order = full_columns.astype(np.min_scalar_type(self.shape[0])).argsort(kind="stable")
        self._value_indices = np.concatenate([np.arange(rows.size), off_diagonal])[order]
        indices = full_rows[order].astype(np.int32)
        indptr = np.searchsorted(full_columns[order], boundaries).astype(np.int32)
        self._initial = self._assembled = sp.csc_matrix((self.values[self._value_indices], indices, indptr), self.shape)

    def assemble_matrix(self, values: Any) -> Any:
        return super().assemble_matrix(values if self._value_indices is None else values[self._value_indices])
