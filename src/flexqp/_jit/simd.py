"""Explicit SIMD: consecutive entries of an array as one value, which LLVM maps to the registers of the target.

It is for inner loops that are too short or too complex for auto-vectorisation. Nothing is bounds-checked.
"""

import operator
import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

SimdVector = Any
Pointer = Any

_FLAGS = ("contract", "reassoc", "nsz")
_FLUSH_BITS = 0x8040  # The flush-to-zero and denormals-are-zero bits of the x86 register MXCSR.


class SimdVectorType(types.Type):
    def __init__(self, dtype: Any, width: int = 0) -> None:
        self.dtype, self.width = dtype, width or (16 if dtype == types.float32 else 4)
        super().__init__(f"SimdVector({dtype}, {self.width})")


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVectorType) -> None:
        super().__init__(
            manager, vector_type, ir.VectorType(manager[vector_type.dtype].get_value_type(), vector_type.width)
        )


def convert_to_simd(context: Any, builder: Any, value: Any, value_type: Any, vector_type: SimdVectorType) -> Any:
    """Generate code that broadcasts a scalar to `vector_type`. A SIMD vector is returned unchanged."""
    if isinstance(value_type, SimdVectorType):
        return value
    empty = ir.Constant(context.get_value_type(vector_type), None)
    first = builder.insert_element(
        empty, context.cast(builder, value, value_type, vector_type.dtype), cgutils.int32_t(0)
    )
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(cgutils.int32_t, vector_type.width), None))


def _generate_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = arguments[0]
    if isinstance(signature.args[0], types.Array):
        data = context.make_array(signature.args[0])(context, builder, data).data
    return builder.gep(data, [context.cast(builder, arguments[1], signature.args[1], types.intp)])


def _generate_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer = context.get_value_type(signature.return_type).as_pointer()
    return builder.load(
        builder.bitcast(_generate_element_pointer(context, builder, signature, arguments), pointer), align=4
    )


@intrinsic
def get_pointer(typing_context: Any, array: Any, start: Any) -> Any:
    """Return a raw pointer to the flat index `start` of an array or of another pointer.

    It has no negative-index test, so it is faster than an array, both to compile and to run. It does not keep the
    array alive: use it in a `kernel`, or on an array that a record holds.
    """
    return types.CPointer(array.dtype)(array, types.unliteral(start)), _generate_element_pointer


@intrinsic
def load_simd(typing_context: Any, array: Any, start: Any) -> Any:
    """Load 4 float64 or 16 float32 values, starting at the flat index `start`."""
    return SimdVectorType(array.dtype)(array, start), _generate_load


@intrinsic
def load_simd_like(typing_context: Any, array: Any, start: Any, prototype: Any) -> Any:
    """Like `load_simd`, with the lane count of the SIMD vector `prototype`."""
    return prototype(array, start, prototype), _generate_load


@intrinsic
def create_wide_zero(typing_context: Any) -> Any:
    """Return a SIMD vector of 8 float64 zeros. It fits in one register only if `has_avx512`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return SimdVectorType(types.float64, 8)(), generate


@intrinsic
def has_avx512(typing_context: Any) -> Any:
    """Return a compile-time constant. No data layout may depend on it: a process can mix entries of two targets."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.boolean, "+avx512f" in context.codegen().magic_tuple()[2])

    return types.boolean(), generate


@intrinsic
def gather_simd(typing_context: Any, values: Any, indices: Any) -> Any:
    """Return the SIMD vector whose lane k is `values[indices[k]]`. Both arguments are pointers."""
    vector_type = SimdVectorType(values.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = ir.Constant(context.get_value_type(vector_type), None)
        for k in map(cgutils.int32_t, range(vector_type.width)):
            index = builder.load(builder.gep(arguments[1], [k]))
            result = builder.insert_element(result, builder.load(builder.gep(arguments[0], [index])), k)
        return result

    return vector_type(values, indices), generate


@intrinsic
def store_simd(typing_context: Any, array: Any, start: Any, value: Any) -> Any:
    """Store a SIMD vector or a broadcast scalar, starting at the flat index `start`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = convert_to_simd(context, builder, arguments[2], value, SimdVectorType(array.dtype))
        target = builder.bitcast(
            _generate_element_pointer(context, builder, signature, arguments), vector.type.as_pointer()
        )
        builder.store(vector, target, align=4)
        return context.get_dummy_value()

    return types.void(array, start, value), generate


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return a SIMD vector with `value` in each lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return convert_to_simd(context, builder, arguments[0], value, signature.return_type)

    return SimdVectorType(value)(value), generate


@intrinsic
def sum_lanes(typing_context: Any, vector_type: Any) -> Any:
    """Return the sum of the lanes of a SIMD vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [builder.extract_element(arguments[0], cgutils.int32_t(k)) for k in range(vector_type.width)]
        while (half := len(parts) // 2) > 0:
            parts = [builder.fadd(a, b, flags=_FLAGS) for a, b in zip(parts[:half], parts[half:], strict=True)]
        return parts[0]

    return vector_type.dtype(vector_type), generate


def _interleave(builder: Any, a: Any, b: Any, block_size: int) -> list[Any]:
    """Transpose each 2 x 2 arrangement of blocks of `block_size` lanes in the rows a and b."""
    masks = {1: ([0, 4, 2, 6], [1, 5, 3, 7]), 2: ([0, 1, 4, 5], [2, 3, 6, 7])}[block_size]
    return [builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(cgutils.int32_t, 4), mask)) for mask in masks]


@intrinsic
def sum_lanes_of_four(typing_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the lane sums of four float64 SIMD vectors, as a SIMD vector."""

    def generate(context: Any, builder: Any, signature: Any, rows: Any) -> Any:
        halves = [builder.fadd(*_interleave(builder, pair[0], pair[1], 1)) for pair in (rows[:2], rows[2:])]
        return builder.fadd(*_interleave(builder, halves[0], halves[1], 2))

    return a(a, b, c, d), generate


@intrinsic
def transpose_tile(typing_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the columns of the 4 x 4 matrix whose rows are the float64 SIMD vectors a, b, c and d."""

    def generate(context: Any, builder: Any, signature: Any, rows: Any) -> Any:
        upper, lower = (_interleave(builder, pair[0], pair[1], 1) for pair in (rows[:2], rows[2:]))
        even, odd = (_interleave(builder, *pair, 2) for pair in zip(upper, lower, strict=True))
        return context.make_tuple(builder, signature.return_type, [even[0], odd[0], even[1], odd[1]])

    return types.UniTuple(a, 4)(a, b, c, d), generate


@intrinsic
def disable_loop_unrolling(typing_context: Any) -> Any:
    """Prevent unrolling and vectorisation of the enclosing loop, if it is too short for them. Emits no instruction."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty_assembly = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(empty_assembly, [], attrs=("convergent", "nounwind", "readnone"))
        return context.get_dummy_value()

    return types.void(), generate


def _update_control_register(builder: Any, transform: Any) -> Any:
    """Generate code that replaces MXCSR by `transform` of it, and return its previous value."""
    if platform.machine().lower() not in ("x86_64", "amd64"):  # Denormals are not slow on other processors.
        return cgutils.int32_t(0)
    stack_slot = cgutils.alloca_once(builder, cgutils.int32_t)

    def call_sse_intrinsic(instruction: str) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.x86.sse.{instruction}")
        builder.call(function, [builder.bitcast(stack_slot, cgutils.voidptr_t)])

    call_sse_intrinsic("stmxcsr")
    previous_value = builder.load(stack_slot)
    builder.store(transform(previous_value), stack_slot)
    call_sse_intrinsic("ldmxcsr")
    return previous_value


@intrinsic
def flush_denormals(typing_context: Any) -> Any:
    """Treat denormal numbers, which are slow, as zero in this thread. Pass the result to `restore_denormals`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _update_control_register(builder, lambda mode: builder.or_(mode, cgutils.int32_t(_FLUSH_BITS)))

    return types.int32(), generate


@intrinsic
def restore_denormals(typing_context: Any, mode: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _update_control_register(builder, lambda _: arguments[0])
        return context.get_dummy_value()

    return types.void(types.int32), generate


def _define_arithmetic(function: Any, instruction: str) -> None:
    @type_callable(function)
    def infer_type(context: Any) -> Any:
        return lambda a, b: next((t for t in (a, b) if isinstance(t, SimdVectorType)), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        a, b = (
            convert_to_simd(context, builder, value, value_type, signature.return_type) for value, value_type in pairs
        )
        return getattr(builder, instruction)(a, b, flags=_FLAGS)

    for operands in ((SimdVectorType, SimdVectorType), (SimdVectorType, types.Number), (types.Number, SimdVectorType)):
        lower_builtin(function, *operands)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_arithmetic(getattr(operator, _name), _instruction)
    _define_arithmetic(getattr(operator, "i" + _name), _instruction)
