"""Compensated arithmetic: sums of products that are as accurate as if they were computed in twice the precision."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Numba adds its fast-math flags to instructions that have none, and reassociation would cancel the error terms.
_STRICT = ("nsz",)


@intrinsic
def add_product(typing_context: Any, total: Any, error: Any, a: Any, b: Any) -> Any:
    """Return (total, error) for the unevaluated sum total + error + a b, by the TwoSum and TwoProduct algorithms."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, error, a, b = arguments
        double = ir.DoubleType()
        fma = cgutils.get_or_insert_function(builder.module, ir.FunctionType(double, [double] * 3), "llvm.fma.f64")

        def add(left: Any, right: Any) -> Any:
            return builder.fadd(left, right, flags=_STRICT)

        def subtract(left: Any, right: Any) -> Any:
            return builder.fsub(left, right, flags=_STRICT)

        product = builder.fmul(a, b, flags=_STRICT)
        product_error = builder.call(fma, [a, b, builder.fneg(product)])
        new_total = add(total, product)
        rounded_product = subtract(new_total, total)
        sum_error = add(subtract(total, subtract(new_total, rounded_product)), subtract(product, rounded_product))
        new_error = add(error, add(sum_error, product_error))
        return context.make_tuple(builder, signature.return_type, [new_total, new_error])

    return types.UniTuple(types.float64, 2)(*[types.float64] * 4), generate


@intrinsic
def round_sum(typing_context: Any, total: Any, error: Any) -> Any:
    """Return total + error. The compiler cannot reassociate this addition with its neighbours."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=_STRICT)

    return types.float64(types.float64, types.float64), generate
