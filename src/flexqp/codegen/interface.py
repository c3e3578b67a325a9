"""The description of what is exported, which the object code and the header are both generated from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flexqp._jit.arrays import Int32Vector
from flexqp.codegen.image import Image


class ArrayParameter(NamedTuple):
    """An array argument of an entry, in terms of a pointer parameter of the C function. NULL gives an empty array."""

    parameter_index: int  # Among the C parameters after the workspace.
    size: int
    byte_offset: int = 0  # Of the field, if the parameter points to a struct.
    is_indirect: bool = False  # Whether that field is a pointer to the array, and not the array itself.
    item_size: int = 8


def describe_result(index: int, pointer_count: int, real_count: int, integer_count: int) -> list[ArrayParameter]:
    """Return the arrays of a struct whose fields are pointers, then doubles, and then ints."""
    return [
        ArrayParameter(index, pointer_count),
        ArrayParameter(index, real_count, 8 * pointer_count),
        ArrayParameter(index, integer_count, 8 * (pointer_count + real_count), item_size=4),
    ]


class CFunction(NamedTuple):
    """A C function that calls `entry` with the root record and `arguments`, and returns its error code."""

    name: str
    entry: Any
    parameters: Sequence[str] = ()  # Each is POINTER, OPTIONAL_POINTER or INTEGER.
    arguments: Sequence[ArrayParameter | int] = ()  # An int is the index of an INTEGER parameter.


POINTER, OPTIONAL_POINTER, INTEGER = "pointer", "optional pointer", "integer"


class Interface(NamedTuple):
    kind: str  # The stem of the templates.
    image: Image
    heap_byte_count: int
    initializer: Any  # The entry that `NAME_init` calls on the loaded image.
    functions: Sequence[CFunction]
    unreachable_modules: tuple[str, ...]  # Prefixes of the modules whose entries are left out.
    constants: Mapping[str, Int32Vector]  # Arrays that the object defines for the header.
    substitutions: Mapping[str, Any]  # For the templates.
