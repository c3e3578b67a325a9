"""Calls NumPy code from a JAX program, without losing double precision. Importing this module imports JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

PACKED_FLOAT64 = np.dtype(np.uint32)
"""The dtype of float64 values stored as pairs of words on a last axis. They stay exact in 32-bit mode."""

OutputSpec = tuple[tuple[int, ...], Any]  # A shape and a dtype: float32, float64 or `PACKED_FLOAT64`.


def uses_host_memory() -> bool:
    """Return True if JAX computes in the host's memory, and False on an accelerator."""
    return jax.default_backend() == "cpu"


def call_on_host(function: Callable[..., Sequence[Any]], outputs: Sequence[OutputSpec], *arrays: Any) -> list[Any]:
    """Return `function(*arrays)` as JAX arrays of the shapes and dtypes in `outputs`.

    `function` receives read-only NumPy arrays that are valid only during the call, with `PACKED_FLOAT64` unpacked, and
    returns one array for each output. Under `vmap`, every argument gains a leading axis, of length one if it is not
    mapped, and every result must have the mapped axis.
    """
    call = _call_with_shared_buffers if uses_host_memory() else _call_with_copies
    return call(function, outputs, arrays)


def _unpack(buffer: Any) -> Any:
    array = np.asarray(buffer)
    return np.ascontiguousarray(array).view(np.float64)[..., 0] if array.dtype == PACKED_FLOAT64 else array


def _convert_result(array: Any, dtype: Any) -> Any:
    if dtype == PACKED_FLOAT64:
        return np.array(array, np.float64, order="C")[..., None].view(dtype)
    return np.asarray(array, dtype)


def _create_struct(shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct((*shape, 2) if dtype == PACKED_FLOAT64 else shape, dtype)


def _call_with_shared_buffers(function: Callable[..., Any], outputs: Sequence[OutputSpec], arrays: Any) -> list[Any]:
    def write_results(context: Any, targets: Any, *buffers: Any) -> None:
        for target, result in zip(targets, function(*map(_unpack, buffers)), strict=True):
            _unpack(target)[...] = result

    structs = [_create_struct(*output) for output in outputs]
    return buffer_callback(write_results, structs, vmap_method="expand_dims")(*arrays)


def _call_with_copies(function: Callable[..., Any], outputs: Sequence[OutputSpec], arrays: Any) -> list[Any]:
    # float64 is packed in both directions, because the callback's thread may have JAX's 64-bit mode off.
    transfer_dtypes = [PACKED_FLOAT64 if dtype == np.float64 else dtype for _, dtype in outputs]

    def compute_results(*buffers: Any) -> list[Any]:
        return list(map(_convert_result, function(*map(_unpack, buffers)), transfer_dtypes, strict=True))

    bitcast = jax.lax.bitcast_convert_type
    packed = [bitcast(array, PACKED_FLOAT64) if array.dtype == np.float64 else array for array in arrays]
    structs = [_create_struct(shape, dtype) for (shape, _), dtype in zip(outputs, transfer_dtypes, strict=True)]
    results = jax.pure_callback(compute_results, structs, *packed, vmap_method="expand_dims")
    return [
        bitcast(result, dtype) if dtype == np.float64 else result
        for result, (_, dtype) in zip(results, outputs, strict=True)
    ]
