"""The clock of compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from flexqp._jit.decorators import entry


@intrinsic
def _read_performance_counter(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        nanoseconds = cgutils.alloca_once(builder, ir.IntType(64))
        function_type = ir.FunctionType(cgutils.int32_t, [nanoseconds.type])
        function = cgutils.get_or_insert_function(builder.module, function_type, "PyTime_PerfCounterRaw")
        builder.call(function, [nanoseconds])
        return builder.load(nanoseconds)

    return types.int64(), generate


@entry
def read_nanoseconds() -> int:
    """Return `time.perf_counter_ns()` without the GIL. Call it by address, so that exported code does not link it."""
    return _read_performance_counter()


@intrinsic
def read_clock(typing_context: Any, address: Any) -> Any:
    """Call `read_nanoseconds` at `address`. The error path of `call_at` would make the caller count references."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = builder.inttoptr(arguments[0], context.call_conv.get_function_type(types.int64, ()).as_pointer())
        return context.call_conv.call_function(builder, function, types.int64, (), [])[1]

    return types.int64(types.int64), generate
