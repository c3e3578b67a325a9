"""The C functions of an export as LLVM IR. Each checks the workspace and passes its arguments to an entry.

From its first aligned address, a workspace holds that address as a marker, the image, and the heap.
"""

import numpy as np

from flexqp.codegen import error_codes
from flexqp.codegen.heap import initialize_heap
from flexqp.codegen.image import load_image
from flexqp.codegen.interface import INTEGER, POINTER, ArrayParameter, CFunction, Interface
from flexqp.codegen.runtime import format_array, get_entry_symbol

SETUP_ENTRIES = (load_image, initialize_heap)
_ALIGNMENT = 64


def _get_heap_offset(interface: Interface) -> int:
    return _ALIGNMENT + interface.image.byte_count


def get_workspace_size(interface: Interface) -> int:
    """Return a multiple of 8 bytes that allows for the alignment, and for a SIMD load past the last array."""
    return _get_heap_offset(interface) + interface.heap_byte_count // 8 * 8 + 2 * _ALIGNMENT


def _generate_call(label: str, entry: object, arguments: list[str]) -> str:
    all_arguments = ", ".join(["ptr %heap", "ptr %result", "ptr %exception", *arguments])
    return f"  %{label} = call i32 @{get_entry_symbol(entry)}({all_arguments})"


def _generate_function(symbol: str, function: CFunction, heap_offset: int, preamble: list[str]) -> list[str]:
    """`preamble` runs once the pointers have been checked."""
    parameters = [f"{'i32' if kind == INTEGER else 'ptr'} %p{k}" for k, kind in enumerate(function.parameters)]
    lines = [
        f"define i32 @{symbol}({', '.join(['ptr %workspace', *parameters])}) {{",
        "  %result = alloca i64",
        "  %exception = alloca ptr",
    ]
    for pointer in ("workspace", *(f"p{k}" for k, kind in enumerate(function.parameters) if kind == POINTER)):
        lines += [
            f"  %{pointer}.is_null = icmp eq ptr %{pointer}, null",
            f"  br i1 %{pointer}.is_null, label %null_argument, label %{pointer}.checked",
            f"{pointer}.checked:",
        ]
    lines += [
        "  %address = ptrtoint ptr %workspace to i64",
        "  %negated_address = sub i64 0, %address",
        f"  %padding = and i64 %negated_address, {_ALIGNMENT - 1}",
        "  %base = getelementptr i8, ptr %workspace, i64 %padding",
        f"  %root = getelementptr i8, ptr %base, i64 {_ALIGNMENT}",
        f"  %heap = getelementptr i8, ptr %base, i64 {heap_offset}",
        *preamble,
        "  %marker = load ptr, ptr %base",
        "  %is_initialized = icmp eq ptr %marker, %base",
        "  br i1 %is_initialized, label %initialized, label %not_initialized",
        "initialized:",
    ]
    arguments = ["ptr null", "ptr %root"]
    for k, argument in enumerate(function.arguments):
        if not isinstance(argument, ArrayParameter):
            lines.append(f"  %a{k} = sext i32 %p{argument} to i64")
            arguments.append(f"i64 %a{k}")
            continue
        data = f"%a{k}" if argument.is_indirect else f"%a{k}.field"
        lines += [
            f"  %a{k}.field = getelementptr i8, ptr %p{argument.parameter_index}, i64 {argument.byte_offset}",
            *[f"  %a{k} = load ptr, ptr %a{k}.field"] * argument.is_indirect,
            f"  %a{k}.is_null = icmp eq ptr {data if argument.is_indirect else f'%p{argument.parameter_index}'}, null",
            f"  %a{k}.size = select i1 %a{k}.is_null, i64 0, i64 {argument.size}",
        ]
        arguments.append(format_array(data, f"%a{k}.size", argument.item_size))
    return lines + [
        _generate_call("status", function.entry, arguments),
        "  %has_returned = icmp eq i32 %status, 0",
        "  br i1 %has_returned, label %returned, label %raised",
        "returned:",
        "  %wide_code = load i64, ptr %result",
        "  %code = trunc i64 %wide_code to i32",
        "  ret i32 %code",
        "raised:",  # An exception leaves the records half updated.
        "  store ptr null, ptr %base",
        "  %is_memory_error = icmp sgt i32 %status, 0",
        f"  %error = select i1 %is_memory_error, i32 {error_codes.OUT_OF_MEMORY}, i32 {error_codes.INTERNAL_ERROR}",
        "  ret i32 %error",
        "not_initialized:",
        f"  ret i32 {error_codes.NOT_INITIALIZED}",
        "null_argument:",
        f"  ret i32 {error_codes.NULL_ARGUMENT}",
        "}",
    ]


def _generate_constant(symbol: str, array: np.ndarray) -> str:
    content = "\\" + array.tobytes().hex("\\")
    return f'@{symbol} = constant [{array.nbytes} x i8] c"{content}", align 8'


def generate_c_functions(interface: Interface, name: str) -> tuple[str, list[str]]:
    """Return the IR of the functions and constants that the header declares, and their symbols."""
    image, heap_offset = interface.image, _get_heap_offset(interface)
    image_arrays = [format_array("%root", image.byte_count // 8), format_array("@flexqp.image", image.code.size)]
    setup = [
        _generate_call("image_status", load_image, image_arrays),
        _generate_call("heap_status", initialize_heap, [format_array("%heap", interface.heap_byte_count // 8)]),
        "  store ptr %base, ptr %base",
    ]
    lines = [_generate_constant("flexqp.image", image.code)]
    lines += _generate_function(f"{name}_init", CFunction("init", interface.initializer), heap_offset, setup)
    for function in interface.functions:
        lines += _generate_function(f"{name}_{function.name}", function, heap_offset, [])
    lines += [_generate_constant(f"{name}_{suffix}", array) for suffix, array in interface.constants.items()]
    suffixes = ["init", *(function.name for function in interface.functions), *interface.constants]
    return "\n".join(lines), [f"{name}_{suffix}" for suffix in suffixes]
