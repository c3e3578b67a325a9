"""`solve_qp` as a JAX function, for `jit`, `vmap`, `grad` and `jvp`. It runs on the host's cores."""

import functools
from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp._util.optional_imports import require_extra
from flexqp.batch.arguments import get_epsilon
from flexqp.data.conversion import convert_to_floats
from flexqp.interop.layer import (
    Layer,
    LayerResult,
    align_batch_axes,
    create_layer_result,
    split_arguments,
)

with require_extra("jax", "flexqp.interop.jax"):
    import jax
    import jax.numpy as jnp

from flexqp.interop.jax_rules import solve_differentiably


class _StaticMatrix:
    """A copy of a sparse matrix that `jit` compares by value."""

    def __init__(self, name: str, matrix: Any) -> None:
        matrix = sp.csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix)
        self.epsilon = get_epsilon(matrix)
        arrays = convert_to_floats(name, matrix.data), matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
        self._key: tuple[Any, ...] = self.epsilon, matrix.shape, *(array.tobytes() for array in arrays)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticMatrix) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def create_matrix(self) -> Any:
        _, shape, data, indices, indptr = self._key
        arrays = np.frombuffer(data), np.frombuffer(indices, np.int64), np.frombuffer(indptr, np.int64)
        return sp.csr_array(arrays, shape, copy=True)


@functools.partial(jax.jit, static_argnums=1)
def _solve_jitted(arguments: dict[str, Any], static_arguments: tuple[tuple[str, Any], ...]) -> LayerResult:
    arrays = {name: jnp.asarray(value) for name, value in arguments.items()}
    for name, array in arrays.items():
        if jnp.iscomplexobj(array):
            raise ValueError(f"{name} must be real numbers, got dtype {array.dtype}.")
    epsilons = {
        name: float(jnp.finfo(array.dtype).eps)
        for name, array in arrays.items()
        if jnp.issubdtype(array.dtype, jnp.floating) and array.size
    }
    constants = dict(static_arguments)
    for name, value in static_arguments:
        if isinstance(value, _StaticMatrix):
            constants[name], epsilons[name] = value.create_matrix(), value.epsilon
    dtype = jnp.promote_types(jnp.result_type(float, *arrays.values()), np.float32)
    # Integers become the widest floats, which hold them exactly.
    arrays = {name: array if array.dtype == np.float32 else array.astype(float) for name, array in arrays.items()}
    arrays = align_batch_axes(arrays)
    layer = Layer(arrays, constants, epsilons)
    layer.validate_static_arguments()
    table, auxiliary = solve_differentiably(layer, arrays, dtype)
    return create_layer_result(layer.sizes, table, auxiliary, lambda array: array.astype(jnp.int32))


def _convert_argument(name: str, value: Any) -> Any:
    """Return an array, or a Python float, which is weakly typed and so does not widen the result."""
    if isinstance(value, jax.Array | np.ndarray):
        return value
    return float(value) if type(value) in (int, float) else jnp.asarray(value)


def solve_qp(
    P: Any,
    q: Any,
    G: Any = None,
    h: Any = None,
    A: Any = None,
    b: Any = None,
    lb: Any = None,
    ub: Any = None,
    **options: Any,
) -> LayerResult:
    """Solve a QP given as JAX arrays, differentiably in all data and penalties.

    The arguments are those of `flexqp.solve_qp`, `threads` and `smoothing`. Only the symmetric part of `P` is used.
    Arrays may have leading batch axes, which broadcast. Settings and SciPy sparse matrices are static.

    An invalid shape or setting raises `ValueError` or `TypeError`. Invalid values give NaN and a `RuntimeWarning`.
    """
    arguments = {"P": P, "q": q, "G": G, "h": h, "A": A, "b": b, "lb": lb, "ub": ub} | options
    arrays, constants = split_arguments(arguments, _convert_argument)
    static_arguments = tuple(
        (name, _StaticMatrix(name, value) if sp.issparse(value) else value) for name, value in constants.items()
    )
    return _solve_jitted(arrays, static_arguments)
