"""The decorators that compile functions. They set the compiler flags."""

from collections.abc import Callable
from typing import Any, cast

import numba
from numba.extending import register_jitable

from flexqp._jit.calls import Entry
from flexqp._jit.linking import ENTRY_PIPELINE, KERNEL_PIPELINE

# The other fast-math flags assume that no value is infinite or NaN, but such values are valid data.
_FLAGS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "no_cfunc_wrapper": True}
_CALLEE_FLAGS = _FLAGS | {"no_cpython_wrapper": True, "pipeline_class": KERNEL_PIPELINE}


def entry[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python or other compiled code calls. It is cached, may allocate, and releases the GIL."""
    options = _FLAGS | {"nopython": True, "nogil": True, "_nrt": True, "boundscheck": None}
    return cast(F, Entry(function, targetoptions=options, pipeline_class=ENTRY_PIPELINE))


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only compiled code calls. It allocates nothing and returns no array or record.

    It does no reference counting, which makes it faster to compile and to call.
    """
    return cast(F, numba.njit(_nrt=False, **_CALLEE_FLAGS)(function))


def builder[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, for a function that allocates, or returns or stores an array or a record."""
    return cast(F, numba.njit(_nrt=True, **_CALLEE_FLAGS)(function))


def formula[F: Callable[..., Any]](function: F) -> F:
    """Mark arithmetic that is inlined on scalars or SIMD vectors in kernels, and is Python for NumPy and JAX."""
    return cast(F, register_jitable(_nrt=False, forceinline=True, **_FLAGS)(function))
