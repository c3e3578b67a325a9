"""Arguments and results that pass between Python and compiled code at almost no cost.

Numba's own array conversion allocates reference-count objects, and needs the types to be checked in Python first.
"""

import ctypes
from typing import Annotated, Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, box, intrinsic, make_attribute_wrapper, models, register_model, unbox

ABSENT, UNSUPPORTED = -1, -2  # Special values of `ArrayArgument.ndim`.

_ALIGNED_FLAG = 0x100
_KNOWN_OBJECTS = {"ndarray": np.ndarray, "float": float, "int": int, "empty": np.empty}
for _name, _object in _KNOWN_OBJECTS.items():
    binding.add_symbol(f"flexqp.python.{_name}", id(_object))


class _ArrayObject(ctypes.Structure):
    """The fields of NumPy's `PyArrayObject` after the object header."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int),
        *((name, ctypes.c_void_p) for name in ("shape", "strides", "base", "dtype")),
        ("flags", ctypes.c_int),
    )


class _DtypeObject(ctypes.Structure):
    """The first fields of NumPy's `PyArray_Descr` after the object header."""

    _fields_ = (("scalar_type", ctypes.c_void_p), *((name, ctypes.c_char) for name in ("kind", "code", "byte_order")))


class _ArrayArgumentType(types.Type):
    def __init__(self) -> None:
        super().__init__("ArrayArgument")


class _ArrayResultType(types.Type):
    def __init__(self) -> None:
        super().__init__("ArrayResult")


_ARGUMENT_TYPE, _RESULT_TYPE, _DATA_TYPE = _ArrayArgumentType(), _ArrayResultType(), types.CPointer(types.float64)

ArrayArgument = Annotated[Any, _ARGUMENT_TYPE]
"""Any Python object. None, a float, an int, or a float64 ndarray of one or two dimensions is readable in place.

A vector has one row. Strides count entries. The caller must keep the object alive during the call.
"""

ArrayResult = Annotated[Any, _RESULT_TYPE]
"""The result of `copy_to_python`."""

_ARGUMENT_FIELDS = {
    **dict.fromkeys(("ndim", "row_count", "column_count", "row_stride", "column_stride"), types.int64),
    "data": _DATA_TYPE,
    "scalar": types.float64,
}


@register_model(_ArrayArgumentType)
class _ArrayArgumentModel(models.StructModel):
    def __init__(self, manager: Any, argument_type: Any) -> None:
        super().__init__(manager, argument_type, list(_ARGUMENT_FIELDS.items()))


@register_model(_ArrayResultType)
class _ArrayResultModel(models.StructModel):
    def __init__(self, manager: Any, result_type: Any) -> None:
        super().__init__(manager, result_type, [("data", _DATA_TYPE), ("size", types.int64)])


for _name in _ARGUMENT_FIELDS:
    make_attribute_wrapper(_ArrayArgumentType, _name, _name)


def _get_known_object(c: Any, name: str) -> Any:
    return c.pyapi.get_c_object(f"flexqp.python.{name}")


def _load_array_field(c: Any, array: Any, name: str, field_type: Any) -> Any:
    offset = object.__basicsize__ + getattr(_ArrayObject, name).offset
    return c.builder.load(cgutils.pointer_add(c.builder, array, offset, field_type.as_pointer()))


def _is_float64(c: Any, dtype: Any) -> Any:
    """Compare by value, because unpickling makes a new dtype object. Every supported CPU is little-endian."""
    code, byte_order = (
        c.builder.load(cgutils.pointer_add(c.builder, dtype, object.__basicsize__ + field.offset, cgutils.voidptr_t))
        for field in (_DtypeObject.code, _DtypeObject.byte_order)
    )
    is_double = c.builder.icmp_unsigned("==", code, code.type(ord("d")))
    return c.builder.and_(is_double, c.builder.icmp_unsigned("!=", byte_order, byte_order.type(ord(">"))))


def _read_array(c: Any, array: Any, argument: Any) -> None:
    builder, index = c.builder, cgutils.intp_t
    ndim = builder.sext(_load_array_field(c, array, "ndim", cgutils.int32_t), index)
    dtype, flags = (
        _load_array_field(c, array, "dtype", c.pyapi.pyobj),
        _load_array_field(c, array, "flags", cgutils.int32_t),
    )
    is_float64 = _is_float64(c, dtype)
    is_aligned = cgutils.is_not_null(builder, builder.and_(flags, flags.type(_ALIGNED_FLAG)))
    last_axis = builder.sub(ndim, index(1))
    has_supported_ndim = builder.icmp_unsigned("<=", last_axis, index(1))
    with builder.if_then(builder.and_(builder.and_(is_float64, is_aligned), has_supported_ndim), likely=True):
        shape, strides = (_load_array_field(c, array, name, index.as_pointer()) for name in ("shape", "strides"))
        argument.ndim, argument.data = ndim, _load_array_field(c, array, "data", ir.DoubleType().as_pointer())
        argument.row_count = builder.select(cgutils.is_null(builder, last_axis), index(1), builder.load(shape))
        argument.column_count = builder.load(builder.gep(shape, [last_axis]))
        argument.row_stride = builder.ashr(builder.load(strides), index(3))
        argument.column_stride = builder.ashr(builder.load(builder.gep(strides, [last_axis])), index(3))


@unbox(_ArrayArgumentType)
def _unbox_argument(argument_type: Any, value: Any, c: Any) -> Any:
    builder, argument = c.builder, cgutils.create_struct_proxy(argument_type)(c.context, c.builder)
    is_none = builder.icmp_unsigned("==", value, c.pyapi.borrow_none())
    argument.ndim = builder.select(is_none, cgutils.intp_t(ABSENT), cgutils.intp_t(UNSUPPORTED))
    type_offset = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    value_type = builder.load(cgutils.pointer_add(builder, value, type_offset, c.pyapi.pyobj.as_pointer()))
    is_array, is_float, is_int = (
        builder.icmp_unsigned("==", value_type, _get_known_object(c, name)) for name in ("ndarray", "float", "int")
    )
    with builder.if_then(is_array):
        _read_array(c, value, argument)
    with builder.if_then(builder.or_(is_float, is_int)):
        argument.scalar = c.pyapi.float_as_double(value)
        with builder.if_else(c.pyapi.c_api_error()) as (on_overflow, otherwise):
            with on_overflow:
                c.pyapi.err_clear()
            with otherwise:
                argument.ndim = cgutils.intp_t(0)
    return NativeValue(argument._getvalue())


@intrinsic
def copy_to_python(typing_context: Any, vector: Any, size: Any) -> Any:
    """Return this from an entry to give Python a new array with `vector[:size]`, or a negative `size` as an int.

    The copy is made after the entry returns, so a record must keep `vector` alive.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = cgutils.create_struct_proxy(_RESULT_TYPE)(context, builder)
        result.data, result.size = context.make_array(vector)(context, builder, arguments[0]).data, arguments[1]
        return result._getvalue()

    return _RESULT_TYPE(vector, types.int64), generate


@box(_ArrayResultType)
def _box_result(result_type: Any, value: Any, c: Any) -> Any:
    builder, result = c.builder, cgutils.create_struct_proxy(result_type)(c.context, c.builder, value=value)
    size = c.pyapi.long_from_ssize_t(result.size)
    boxed = cgutils.alloca_once_value(builder, size)
    with builder.if_then(builder.icmp_signed(">=", result.size, cgutils.intp_t(0)), likely=True):
        array = c.pyapi.call_function_objargs(_get_known_object(c, "empty"), [size])
        c.pyapi.decref(size)
        builder.store(array, boxed)
        with cgutils.if_likely(builder, cgutils.is_not_null(builder, array)):
            cgutils.raw_memcpy(
                builder, _load_array_field(c, array, "data", cgutils.voidptr_t), result.data, result.size, 8
            )
    return builder.load(boxed)
