"""The `Algebra` of problems with one sparsity pattern, on a JAX device: by Cholesky or by conjugate gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flexqp.kkt.cg import MIN_RELATIVE_RESIDUAL, MIN_RESIDUAL_REDUCTION

Pattern = tuple[Any, Any]  # The CSR row starts and column indices.

_MIN_DENSE_COLUMN_DENSITY = 0.2  # Above this fraction of nonzeros, dense storage of a column is faster.
MAX_ITERATIONS = 1000


class HybridMatrix(NamedTuple):
    """One matrix per problem: a dense block of some columns, and the other entries in coordinate format."""

    block: Array  # [problems, rows, dense columns]
    columns: Array
    value: Array  # [problems, other entries]
    row: Array
    column: Array

    def multiply(self, x: Array) -> Array:
        dense = jnp.einsum("bij,bj->bi", self.block, x[:, self.columns])
        return dense.at[:, self.row].add(self.value * x[:, self.column], indices_are_sorted=True)

    def multiply_transposed(self, y: Array, n: int) -> Array:
        dense = jnp.zeros((len(y), n)).at[:, self.columns].set(jnp.einsum("bij,bi->bj", self.block, y))
        return dense.at[:, self.column].add(self.value * y[:, self.row])

    def square_entries(self) -> HybridMatrix:
        return self._replace(block=self.block**2, value=self.value**2)


def _compute_row_indices(pattern: Pattern) -> Any:
    return np.arange(pattern[0].size - 1).repeat(np.diff(pattern[0]))


def create_hybrid_matrix(pattern: Pattern, values: Array, n: int, all_dense: bool) -> HybridMatrix:
    """Build the matrices of `n` columns from `pattern` and one row of `values` per problem."""
    row = _compute_row_indices(pattern)
    column = pattern[1]
    rows = pattern[0].size - 1
    dense = all_dense | (np.bincount(column, minlength=n) > _MIN_DENSE_COLUMN_DENSITY * rows)
    dense_entries = np.flatnonzero(dense[column])
    sparse_entries = np.flatnonzero(~dense[column])
    width = int(dense.sum())
    block = values[:, dense_entries] if sparse_entries.size else values
    if dense_entries.size < rows * width:
        slots = row[dense_entries] * width + dense.cumsum()[column[dense_entries]] - 1
        block = jnp.zeros((len(values), rows * width)).at[:, slots].set(block, unique_indices=True)
    indices = [
        jnp.asarray(part, jnp.int32) for part in (np.flatnonzero(dense), row[sparse_entries], column[sparse_entries])
    ]
    return HybridMatrix(
        block.reshape(len(values), rows, width), indices[0], values[:, sparse_entries], indices[1], indices[2]
    )


def select_eliminated_variables(P: Pattern, C: Pattern) -> tuple[Any, bool]:
    """Return the mask of the variables that CG eliminates, and whether it solves for the multipliers.

    `flexqp.kkt.cg` makes the same selection, and explains it.
    """
    n, row = P[0].size - 1, _compute_row_indices(P)
    is_diagonal = np.bincount(row[row != P[1]], minlength=n) == 0
    is_singleton = is_diagonal & (np.bincount(C[1], minlength=n) <= 1)
    solves_for_multipliers = bool(is_diagonal.all() and C[0].size - 1 < n - is_singleton.sum())
    return 1.0 * (is_singleton | solves_for_multipliers), solves_for_multipliers


class _UniformBatch:
    """A batch whose problems have equal row counts, so that a reshape maps between rows and problems."""

    def __init__(self, P: HybridMatrix, C: HybridMatrix) -> None:
        self.P, self.C, (self.count, self.n) = P, C, P.block.shape[:2]

    def split_vector(self, vector: Array) -> tuple[Array, Array]:
        table = vector.reshape(self.count, -1)
        return table[:, : self.n], table[:, self.n :]

    def multiply(self, vector: Array) -> Array:
        x, y = self.split_vector(vector)
        return jnp.hstack([self.P.multiply(x) + self.C.multiply_transposed(y, self.n), self.C.multiply(x)]).ravel()

    def sum_by_problem(self, values: Array) -> Array:
        return values.reshape(self.count, -1).sum(axis=1)

    def broadcast_to_rows(self, values: Array) -> Array:
        return values.repeat(self.n + self.C.block.shape[1])


class CholeskyAlgebra(_UniformBatch):
    """The algebra of fully dense matrices. A failed factorisation gives NaN only in its own problem."""

    def factorize(self, diagonal: Array) -> Callable[[Array], Array]:
        shift, negative_inverse_rho = self.split_vector(diagonal)
        C = self.C.block
        identity = jnp.eye(self.n)
        rho = -1.0 / negative_inverse_rho
        condensed = self.P.block + shift[..., None] * identity + C.mT @ (rho[..., None] * C)
        factor = jax.lax.linalg.cholesky(condensed, symmetrize_input=False)
        # The explicit inverse makes a solve two matrix products, where substitution takes n sequential steps.
        inverse = jax.scipy.linalg.solve_triangular(factor, jnp.broadcast_to(identity, factor.shape), lower=True)

        def solve(vector: Array) -> Array:
            top, bottom = self.split_vector(vector)
            intermediate = jnp.einsum("bij,bj->bi", inverse, top + jnp.einsum("bij,bi->bj", C, rho * bottom))
            x = jnp.einsum("bij,bi->bj", inverse, intermediate)
            return jnp.hstack([x, rho * (jnp.einsum("bij,bj->bi", C, x) - bottom)]).ravel()

        return solve


class CGAlgebra(_UniformBatch):
    """Conjugate gradients on a Schur complement, to a residual norm of `tolerance` for each problem."""

    def __init__(
        self,
        P: HybridMatrix,
        C: HybridMatrix,
        P_diagonal: Array,
        is_eliminated: Array,
        solves_for_multipliers: bool,
        tolerance: Array,
    ) -> None:
        super().__init__(P, C)
        self.P_diagonal = P_diagonal
        self.is_eliminated = is_eliminated
        self.solves_for_multipliers = solves_for_multipliers
        self.tolerance = tolerance

    def factorize(self, diagonal: Array) -> Callable[[Array], Array]:
        shift, negative_inverse_rho = self.split_vector(diagonal)
        P = self.P
        C = self.C
        n = self.n
        inverse_diagonal = self.is_eliminated / (self.P_diagonal + shift)
        is_remaining = 1.0 - self.is_eliminated
        squares = C.square_entries()
        effective_rho = 1.0 / (squares.multiply(inverse_diagonal) - negative_inverse_rho)
        preconditioner = is_remaining / (self.P_diagonal + shift + squares.multiply_transposed(effective_rho, n))

        def multiply_row_schur(y: Array) -> Array:
            return C.multiply(inverse_diagonal * C.multiply_transposed(y, n)) - negative_inverse_rho * y

        def multiply_variable_schur(x: Array) -> Array:
            return is_remaining * (P.multiply(x) + shift * x + C.multiply_transposed(effective_rho * C.multiply(x), n))

        def solve(vector: Array) -> Array:
            top, bottom = self.split_vector(vector)
            t = C.multiply(inverse_diagonal * top) - bottom
            if self.solves_for_multipliers:
                x = jnp.zeros_like(top)
                y = _run_conjugate_gradients(multiply_row_schur, effective_rho, t, self.tolerance)
            else:
                rhs = is_remaining * (top - C.multiply_transposed(effective_rho * t, n))
                x = _run_conjugate_gradients(multiply_variable_schur, preconditioner, rhs, self.tolerance)
                y = effective_rho * (C.multiply(x) + t)
            return jnp.hstack([x + inverse_diagonal * (top - C.multiply_transposed(y, n)), y]).ravel()

        return solve


def _run_conjugate_gradients(
    multiply: Callable[[Array], Array], preconditioner: Array, rhs: Array, tolerance: Array
) -> Array:
    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum(axis=1, keepdims=True)

    rhs_norm_squared = dot(rhs, rhs)
    threshold = jnp.clip(
        tolerance[:, None] ** 2,
        MIN_RELATIVE_RESIDUAL**2 * rhs_norm_squared,
        MIN_RESIDUAL_REDUCTION**2 * rhs_norm_squared,
    )

    def take_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        x, residual, direction, r_dot_z, is_active, iteration_count = carry
        product = multiply(direction)
        step_length = jnp.where(is_active, r_dot_z / dot(direction, product), 0.0)
        x, residual = x + step_length * direction, residual - step_length * product
        next_r_dot_z = dot(residual, preconditioner * residual)
        direction = preconditioner * residual + jnp.where(is_active, next_r_dot_z / r_dot_z, 0.0) * direction
        return x, residual, direction, next_r_dot_z, dot(residual, residual) > threshold, iteration_count + 1

    first = (
        jnp.zeros_like(rhs),
        rhs,
        preconditioner * rhs,
        dot(rhs, preconditioner * rhs),
        rhs_norm_squared > threshold,
        0,
    )
    return jax.lax.while_loop(lambda carry: carry[4].any() & (carry[5] < MAX_ITERATIONS), take_step, first)[0]
