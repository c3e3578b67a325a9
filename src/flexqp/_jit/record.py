"""Mutable records that compiled code passes by reference.

Unlike Numba's `structref`, a record's fields can be read where references are not counted, which is in every `kernel`.
"""

import ctypes
import functools
import re
import typing
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_getattr_generic, lower_setattr_generic
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    box,
    infer_getattr,
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
    unbox,
)

from flexqp._jit.annotations import get_numba_type
from flexqp._jit.decorators import entry

_MEMINFO = types.MemInfoPointer(types.voidptr)


class RecordType(types.Type):
    def __init__(self, cls: type, fields: dict[str, Any]) -> None:
        self.cls, self.fields = cls, fields
        self.payload = types.Tuple(tuple(fields.values()))
        super().__init__(f"{cls.__module__}.{cls.__name__}")

    def __reduce__(self) -> Any:
        """Pickle a reference. The default includes all nested record types, which makes cache files slow to load."""
        return getattr, (self.cls, "_numba_type_")


class Record:
    """Subclass at module level and annotate the fields with scalars, the types of `arrays`, or other records.

    In compiled code `Subclass()` creates one with all fields zero. Python can read and set fields, at the cost of a
    compiled call each. A field annotated as plain `Record` holds any record, through `erase_type`.
    """

    __slots__ = ("_meminfo",)
    _numba_type_: typing.ClassVar[RecordType]

    def __init__(self) -> None:
        raise TypeError("Only compiled code can create a record.")

    def __reduce__(self) -> Any:
        raise TypeError("A record cannot be pickled or copied.")

    def __init_subclass__(cls) -> None:
        hints = typing.get_type_hints(cls, include_extras=True)
        fields = {name: get_numba_type(hints[name]) for name in cls.__annotations__}
        cls._numba_type_ = record_type = RecordType(cls, fields)
        type_callable(cls)(lambda context: lambda: record_type)
        lower_builtin(cls)(_allocate_record)
        for name in fields:
            setattr(cls, name, _Field(record_type, name))


Record._numba_type_ = RecordType(Record, {})

RecordArray = typing.Annotated[Any, types.UniTuple(Record._numba_type_, 8)]
"""A field that holds up to eight type-erased records. Index it to read, and use `set_array_item` to write."""


@functools.cache
def _create_accessors(value_type: Any) -> tuple[Any, Any]:
    """Return the entries that read and write a field of `value_type` at an address. All records share them."""

    def get_pointer(context: Any, builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(value_type).as_pointer())

    @intrinsic
    def load_value(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = builder.load(get_pointer(context, builder, arguments[0]))
            return impl_ret_borrowed(context, builder, value_type, value)

        return value_type(types.int64), generate

    @intrinsic
    def store_value(typing_context: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            _replace_value(context, builder, get_pointer(context, builder, arguments[0]), value_type, arguments[1])
            return context.get_dummy_value()

        return types.void(types.int64, value_type), generate

    def read(address: int) -> Any:
        return load_value(address)

    def write(address: int, value: Any) -> None:
        store_value(address, value)

    read.__annotations__["return"] = write.__annotations__["value"] = typing.Annotated[Any, value_type]
    for accessor in (read, write):
        accessor.__name__ = accessor.__qualname__ = re.sub(r"\W+", "_", f"{accessor.__name__}_{value_type}").rstrip("_")
    return entry(read), entry(write)


@functools.cache
def _get_size_and_alignment(value_type: Any) -> tuple[int, int]:
    context = cpu_target.target_context
    llvm_type = context.get_value_type(value_type)
    return context.get_abi_sizeof(llvm_type), context.get_abi_alignment(llvm_type)


class _Field:
    """The descriptor through which Python reads and writes one field."""

    def __init__(self, record_type: RecordType, name: str) -> None:
        self._record_type, self._name, field_type = record_type, name, record_type.fields[name]
        self._record_class = field_type.cls if isinstance(field_type, RecordType) else None
        self._read, self._write = _create_accessors(_get_storage_type(field_type))

    @functools.cached_property
    def _offset(self) -> int:
        offset = 0
        for name, field_type in self._record_type.fields.items():
            size, alignment = _get_size_and_alignment(_get_storage_type(field_type))
            offset += -offset % alignment
            if name == self._name:
                break
            offset += size
        return offset

    def __get__(self, record: Any, owner: type) -> Any:
        if record is None:
            return self
        address = record._meminfo.data + self._offset
        if self._record_class is None:
            return self._read.entry_point(address)
        if not ctypes.c_void_p.from_address(address).value:
            return None
        value: Any = object.__new__(self._record_class)
        value._meminfo = self._read.entry_point(address)._meminfo
        return value

    def __set__(self, record: Any, value: Any) -> None:
        address = record._meminfo.data + self._offset
        if self._record_class is None:
            self._write(address, value)
        elif isinstance(value, self._record_class):
            self._write.entry_point(address, value)
        else:
            raise TypeError(f"{self._name} must be a {self._record_class.__name__}, not {type(value).__name__}.")


def _get_storage_type(field_type: Any) -> Any:
    return Record._numba_type_ if isinstance(field_type, RecordType) else field_type


@register_model(RecordType)
class _RecordModel(models.StructModel):
    def __init__(self, manager: Any, record_type: RecordType) -> None:
        super().__init__(manager, record_type, [("meminfo", _MEMINFO), ("data", types.voidptr)])


@infer_getattr
class _FieldTyping(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record_type: RecordType, name: str) -> Any:
        return record_type.fields.get(name)


def _get_field_pointer(context: Any, builder: Any, record_type: RecordType, record: Any, name: str) -> Any:
    payload = builder.bitcast(
        builder.extract_value(record, 1), context.get_value_type(record_type.payload).as_pointer()
    )
    return cgutils.gep_inbounds(builder, payload, 0, list(record_type.fields).index(name))


@lower_getattr_generic(RecordType)
def _load_field(context: Any, builder: Any, record_type: RecordType, record: Any, name: str) -> Any:
    value = builder.load(_get_field_pointer(context, builder, record_type, record, name))
    return impl_ret_borrowed(context, builder, record_type.fields[name], value)


@lower_setattr_generic(RecordType)
def _store_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    record_type, value_type = signature.args
    field_type = record_type.fields[name]
    pointer = _get_field_pointer(context, builder, record_type, arguments[0], name)
    _replace_value(context, builder, pointer, field_type, context.cast(builder, arguments[1], value_type, field_type))


def _replace_value(context: Any, builder: Any, pointer: Any, field_type: Any, value: Any) -> None:
    if context.data_model_manager[field_type].contains_nrt_meminfo():
        context.nrt.incref(builder, field_type, value)  # This is a compile error in a `kernel`, by design.
        context.nrt.decref(builder, field_type, builder.load(pointer))
    builder.store(value, pointer)


def _get_destructor(context: Any, module: Any, record_type: RecordType) -> Any:
    size = context.get_value_type(types.uintp)
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, size, cgutils.voidptr_t])
    function = cgutils.get_or_insert_function(module, function_type, f"_destroy.{record_type.name}")
    if function.is_declaration:
        function.linkage = "internal"
        builder = ir.IRBuilder(function.append_basic_block())
        payload = builder.bitcast(function.args[0], context.get_value_type(record_type.payload).as_pointer())
        for index, field_type in enumerate(record_type.fields.values()):
            context.nrt.decref(builder, field_type, builder.load(cgutils.gep_inbounds(builder, payload, 0, index)))
        builder.ret_void()
    return function


def _create_from_meminfo(context: Any, builder: Any, record_type: RecordType, meminfo: Any) -> Any:
    record = cgutils.create_struct_proxy(record_type)(context, builder)
    record.meminfo, record.data = meminfo, context.nrt.meminfo_data(builder, meminfo)
    return record._getvalue()


def _allocate_record(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    record_type = signature.return_type
    size = context.get_constant(types.uintp, context.get_abi_sizeof(context.get_value_type(record_type.payload)))
    meminfo = context.nrt.meminfo_alloc_dtor(builder, size, _get_destructor(context, builder.module, record_type))
    cgutils.memset(builder, context.nrt.meminfo_data(builder, meminfo), size, 0)
    return _create_from_meminfo(context, builder, record_type, meminfo)


def _get_meminfo_slot(c: Any, boxed: Any) -> Any:
    """Return a pointer to the `_meminfo` slot of a boxed record, which follows the object header."""
    return cgutils.pointer_add(c.builder, boxed, object.__basicsize__, c.pyapi.pyobj.as_pointer())


@box(RecordType)
def _box_record(record_type: RecordType, record: Any, c: Any) -> Any:
    allocator_type = ir.FunctionType(c.pyapi.pyobj, [c.pyapi.pyobj, c.pyapi.py_ssize_t])
    allocate = cgutils.get_or_insert_function(c.builder.module, allocator_type, "PyType_GenericAlloc")
    record_class = c.pyapi.unserialize(c.pyapi.serialize_object(record_type.cls))
    boxed = c.builder.call(allocate, [record_class, c.pyapi.py_ssize_t(0)])
    c.pyapi.decref(record_class)
    with cgutils.if_likely(c.builder, cgutils.is_not_null(c.builder, boxed)):
        c.builder.store(c.box(_MEMINFO, c.builder.extract_value(record, 0)), _get_meminfo_slot(c, boxed))
    return boxed


@unbox(RecordType)
def _unbox_record(record_type: RecordType, boxed: Any, c: Any) -> Any:
    meminfo = c.unbox(_MEMINFO, c.builder.load(_get_meminfo_slot(c, boxed))).value
    return NativeValue(_create_from_meminfo(c.context, c.builder, record_type, meminfo))


@intrinsic
def erase_type(typing_context: Any, record: Any) -> Any:
    """Return the same record, typed as plain `Record`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, builder, signature.return_type, arguments[0])

    return Record._numba_type_(record), generate


@intrinsic(prefer_literal=True)
def set_array_item(typing_context: Any, record: Any, name: Any, index: Any, item: Any) -> Any:
    """Store the record `item` at `index` of the `RecordArray` field `name`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = _get_field_pointer(context, builder, record, arguments[0], name.literal_value)
        _replace_value(context, builder, cgutils.gep_inbounds(builder, array, 0, arguments[2]), item, arguments[3])
        return context.get_dummy_value()

    return types.void(record, name, types.int64, item), generate


@intrinsic
def is_null(typing_context: Any, record: Any) -> Any:
    """Return True if `record` was read from a field that has not been assigned."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.is_null(builder, builder.extract_value(arguments[0], 1))

    return types.boolean(record), generate


@intrinsic
def is_same_record(typing_context: Any, first: Any, second: Any) -> Any:
    """Return True if both arguments refer to one record, like Python's `is`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.icmp_unsigned("==", *(builder.extract_value(record, 1) for record in arguments))

    return types.boolean(first, second), generate


@intrinsic
def restore_type(typing_context: Any, record: Any, record_class: Any) -> Any:
    """Return a type-erased record as an instance of `record_class`. Nothing checks that it is one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, builder, signature.return_type, arguments[0])

    return record_class.typing_key._numba_type_(record, record_class), generate
