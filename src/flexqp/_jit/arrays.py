"""The array types of compiled code. All are contiguous and writable, so that a kernel compiles once."""

from collections.abc import Callable
from typing import Annotated, Any, cast

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

Vector = Annotated[NDArray[np.float64], types.float64[::1]]
Array2D = Annotated[NDArray[np.float64], types.float64[:, ::1]]
Float32Vector = Annotated[NDArray[np.float32], types.float32[::1]]
UInt32Vector = Annotated[NDArray[np.uint32], types.uint32[::1]]
Int32Vector = Annotated[NDArray[np.int32], types.int32[::1]]
Int64Vector = Annotated[NDArray[np.int64], types.int64[::1]]

MAX_INDEX = 2**31 - 1

# Casts for compiled code, where mixing signed and unsigned integers gives a float, and a constant has a literal type.
to_signed = cast(Callable[[Any], int], np.int64)
to_unsigned = cast(Callable[[Any], int], np.uint64)
to_bool = cast(Callable[[Any], bool], np.bool_)


@intrinsic
def unsigned_range(typing_context: Any, start: Any, stop: Any) -> Any:
    """`range(start, stop)` for non-negative bounds. It is unsigned, so indexing needs no negative-index test."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bounds = [context.cast(builder, a, t, types.uint64) for a, t in zip(arguments, signature.args, strict=True)]
        range_signature = types.unsigned_range_state64_type(types.uint64, types.uint64)
        return context.get_function(range, range_signature)(builder, bounds)

    return types.unsigned_range_state64_type(types.unliteral(start), types.unliteral(stop)), generate
