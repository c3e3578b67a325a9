"""The operations that a `formula` needs beyond arithmetic, for NumPy or JAX arrays and for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from flexqp._jit.simd import SimdVectorType, convert_to_simd

_ONE_AS_BITS, _MANTISSA_RANGE = 0x3F800000, 2.0**23


def clip(value: Any, lower: Any, upper: Any) -> Any:
    """Clip `value` to [lower, upper]. In compiled code, it can be a SIMD vector, and NaN gives `lower`."""
    return value.clip(lower, upper)


def approximate_log2(value: Any) -> Any:
    """Return log2 of a positive float32, interpolated linearly between powers of two, from its bit pattern."""
    return (value.astype("float32").view("int32") - _ONE_AS_BITS).astype("float32") / _MANTISSA_RANGE


@type_callable(clip)
def _type_clip(context: Any) -> Any:
    return lambda value, lower, upper: value if isinstance(value, types.Float | SimdVectorType) else None


@lower_builtin(clip, types.Any, types.Any, types.Any)
def _lower_clip(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    value, convert = (
        arguments[0],
        convert_to_simd if isinstance(signature.return_type, SimdVectorType) else type(context).cast,
    )
    for comparison, bound, bound_type in zip("><", arguments[1:], signature.args[1:], strict=True):
        bound = convert(context, builder, bound, bound_type, signature.return_type)
        value = builder.select(builder.fcmp_ordered(comparison, value, bound), value, bound)
    return value


@type_callable(approximate_log2)
def _type_approximate_log2(context: Any) -> Any:
    return lambda value: types.float32


@lower_builtin(approximate_log2, types.Float)
def _lower_approximate_log2(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    bits = builder.bitcast(context.cast(builder, arguments[0], signature.args[0], types.float32), ir.IntType(32))
    scaled_log = builder.sitofp(builder.sub(bits, bits.type(_ONE_AS_BITS)), ir.FloatType())
    return builder.fmul(scaled_log, scaled_log.type(1 / _MANTISSA_RANGE))
