"""The differentiation rules of the JAX layer.

The JVP maps the data's tangents to a perturbation of the optimality conditions in JAX, and solves for the solution's
tangent on the host. That solve is a linear primitive, so JAX obtains reverse mode by transposition.
"""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from flexqp._util.jax_callback import PACKED_FLOAT64, call_on_host
from flexqp.batch.solve import Batch
from flexqp.interop.layer import Layer, get_batch_shape


class _HostCallbacks:
    """The functions that run on the host. Their first arguments are the problem's arrays, in the order of `layer`."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self._cache: dict[str, tuple[list[bytes], Batch]] = {}  # A single problem's factorisation, for its derivative.

    def solve(self, *data: Any, is_differentiated: bool, needs_multipliers: bool) -> list[Any]:
        """Return the two tables of outputs, then the first again and the multipliers, if those are requested."""
        layer, arrays = self.layer, dict(zip(self.layer.shapes, data, strict=True))
        batch_shape = get_batch_shape(arrays)
        try:
            batch = layer.create_batch(arrays, batch_shape)
            result = batch.solve()
        except ValueError as error:  # JAX cannot propagate an exception from a callback reliably.
            _warn_about_invalid_data(str(error))
            table = np.full((*batch_shape, layer.table_width), np.nan)
            multipliers = np.zeros((*batch_shape, sum(layer.sizes)))
            outputs = [table, layer.create_auxiliary_outputs(None, batch_shape), table, multipliers]
            return outputs[: 2 + is_differentiated + needs_multipliers]
        if result.errors:
            _warn_about_invalid_data(next(iter(result.errors.values())))
        table, auxiliary = layer.get_table(result, batch_shape), layer.create_auxiliary_outputs(result, batch_shape)
        if not is_differentiated:
            return [table, auxiliary]
        if not batch.data.varying:
            self._cache["last"] = [array.tobytes() for array in data], batch
        if not needs_multipliers:
            return [table, auxiliary, table]
        return [table, auxiliary, table, layer.compute_multipliers(batch, batch_shape, table, auxiliary[..., 0])]

    def get_output_width(self, is_forward: bool) -> int:
        return self.layer.table_width if is_forward else self.layer.adjoint_width

    def differentiate(self, *operands: Any, is_forward: bool) -> list[Any]:
        *data, table, status, seeds = operands
        layer, arrays = self.layer, dict(zip(self.layer.shapes, data, strict=True))
        batch_shape = get_batch_shape(arrays, seeds.shape[:-1], status.shape)
        cached_data, batch = self._cache.pop("last", ([], None))
        try:
            if batch is None or 0 in batch_shape or cached_data != [array.tobytes() for array in data]:
                batch = layer.create_batch(arrays, batch_shape)
        except ValueError:  # `solve` has reported it.
            return [np.zeros((*batch_shape, self.get_output_width(is_forward)))]
        compute = layer.compute_tangents if is_forward else layer.compute_adjoints
        return [compute(batch, batch_shape, table, status, seeds)]


def _warn_about_invalid_data(message: str) -> None:
    warnings.warn(f"flexqp returns NaN for a problem with invalid data: {message}", RuntimeWarning, 1)


# Its operands are those of `_HostCallbacks.differentiate`. It is linear in the last, which has the full batch shape.
_sensitivity = Primitive("flexqp_sensitivity")


@_sensitivity.def_abstract_eval
def _get_output_type(*operands: Any, callbacks: _HostCallbacks, is_forward: bool) -> Any:
    return operands[-1].update(
        shape=(*operands[-1].shape[:-1], callbacks.get_output_width(is_forward)), weak_type=False
    )


@_sensitivity.def_impl
def _call_host(*operands: Any, callbacks: _HostCallbacks, is_forward: bool) -> Any:
    output = (*operands[-1].shape[:-1], callbacks.get_output_width(is_forward)), operands[-1].dtype
    return call_on_host(functools.partial(callbacks.differentiate, is_forward=is_forward), [output], *operands)[0]


def _transpose(cotangent: Any, *operands: Any, callbacks: _HostCallbacks, is_forward: bool) -> Any:
    constants = operands[:-1]
    result = _sensitivity.bind(
        *constants, ad.instantiate_zeros(cotangent), callbacks=callbacks, is_forward=not is_forward
    )
    return *[None] * len(constants), result


def _map_operands(operands: Any, axes: Any, **parameters: Any) -> Any:
    *constants, seeds = (
        operand[None] if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    )
    (axis_size,) = {operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None}
    return _sensitivity.bind(*constants, jnp.broadcast_to(seeds, (axis_size, *seeds.shape[1:])), **parameters), 0


mlir.register_lowering(_sensitivity, mlir.lower_fun(_call_host, multiple_results=False))
ad.primitive_transposes[_sensitivity] = _transpose
batching.primitive_batchers[_sensitivity] = _map_operands


def solve_differentiably(layer: Layer, arrays: dict[str, Any], dtype: Any) -> tuple[Any, Any]:
    """Return the differentiable and the auxiliary outputs for the aligned `arrays`, in `dtype`."""
    callbacks, batch_shape = _HostCallbacks(layer), get_batch_shape(arrays)
    table_shape = (*batch_shape, layer.table_width)
    outputs = [(table_shape, dtype), ((*batch_shape, layer.auxiliary_width), dtype)]

    @jax.custom_jvp
    def solve(*data: Any) -> Any:
        callback = functools.partial(callbacks.solve, is_differentiated=False, needs_multipliers=False)
        return tuple(call_on_host(callback, outputs, *data))

    def compute_jvp(data: Any, data_tangents: Any) -> Any:
        tangents = {
            name: tangent.astype(dtype)
            for name, tangent in zip(layer.shapes, data_tangents, strict=True)
            if not isinstance(tangent, SymbolicZero) and not name.startswith("priority")
        }
        needs_multipliers = "G" in tangents or "A" in tangents
        residuals = [(table_shape, PACKED_FLOAT64), ((*batch_shape, sum(layer.sizes)), dtype)][: 1 + needs_multipliers]
        callback = functools.partial(callbacks.solve, is_differentiated=True, needs_multipliers=needs_multipliers)
        table, auxiliary, exact_table, *multipliers = call_on_host(callback, outputs + residuals, *data)
        x, y = jnp.nan_to_num(table[..., layer.columns["x"]]), multipliers[0] if needs_multipliers else None
        adjoint_type = jax.ShapeDtypeStruct((*batch_shape, layer.adjoint_width), dtype)
        compute_gradients = functools.partial(layer.compute_gradients, tuple(tangents), x, y=y)
        (seeds,) = jax.linear_transpose(compute_gradients, adjoint_type)(tangents)
        operands = *data, exact_table, auxiliary[..., 0], seeds
        table_tangent = _sensitivity.bind(*operands, callbacks=callbacks, is_forward=True)
        return (table, auxiliary), (table_tangent, jnp.zeros_like(auxiliary))

    solve.defjvp(compute_jvp, symbolic_zeros=True)
    return solve(*arrays.values())
