"""Calls to an `entry`: from Python without dispatch, and from compiled code by lazy binding.

Each entry has a link slot, a global symbol that holds its address. A compiled caller loads the address from the slot.
If the slot is empty, the caller first takes the GIL and has Python load or compile the callee. Entries are therefore
compiled and cached separately, and only when they are used.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate
from numba.extending import intrinsic, lower_builtin

from flexqp._jit.annotations import get_annotated_signature
from flexqp._jit.cache import EntryCache
from flexqp._jit.clock import exclude_from_time_limits
from flexqp._jit.serialization import bind_environments, deserialize_result, find_used_environments, serialize_result

LINK_SLOT_PREFIX = "flexqp.slot."
ENTRIES: list[Entry] = []  # Of all the modules that have been imported.
_preloaded_count = 0  # The length of `ENTRIES` at the last call of `preload_entries`.


class _LinkSlot(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("link_callback", ctypes.py_object))


class Entry(CPUDispatcher):
    """A compiled function whose annotations are its signature."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        super().__init__(function, **options)
        self.slot_symbol = f"{LINK_SLOT_PREFIX}{function.__module__}.{function.__name__}"
        self.file_cache = EntryCache(function)
        self._converted_types: set[tuple[Any, ...]] = set()  # Numba rejects a call that matches two overloads.
        self._slot = _LinkSlot(None, self.link)
        binding.add_symbol(self.slot_symbol, ctypes.addressof(self._slot))
        ENTRIES.append(self)

    @functools.cached_property
    def annotated_signature(self) -> Any:
        return get_annotated_signature(self.py_func)

    @property
    def is_annotated(self) -> bool:
        """True if each parameter and the result have an annotation with a Numba type."""
        is_complete = len(self.py_func.__annotations__) == self.py_func.__code__.co_argcount + 1
        return is_complete and hasattr(self, "annotated_signature")

    def compile(self, argument_types: tuple[Any, ...]) -> Any:
        """Load or compile code that accepts `argument_types`. Numba calls this when no overload matches a call."""
        with exclude_from_time_limits(), global_compiler_lock:
            is_annotated = self._accepts_as_annotated(argument_types)
            compiled_types = self.annotated_signature.args if is_annotated else argument_types
            variant = "" if is_annotated else str(argument_types)
            if compiled_types not in self.overloads and not self._load_overload(variant):
                self._compile_overload(compiled_types, variant)
            entry_point = self.overloads[compiled_types].entry_point
            if argument_types != compiled_types and argument_types not in self._converted_types:
                self._converted_types.add(argument_types)
                self._insert([argument._code for argument in argument_types], entry_point, False)
            return entry_point

    def _accepts_as_annotated(self, argument_types: tuple[Any, ...]) -> bool:
        """Return True if the code for the annotated types serves, such as for an int in place of a float."""
        return self.is_annotated and all(
            given == annotated
            or isinstance(annotated, types.Number)
            and self.typingctx.can_convert(given, annotated) in (Conversion.promote, Conversion.safe)
            for given, annotated in zip(argument_types, self.annotated_signature.args, strict=True)
        )

    def _load_overload(self, variant: str) -> bool:
        if (content := self.file_cache.read(variant)) is not None:
            self.add_overload(deserialize_result(content, self.targetctx))
        return content is not None

    def _compile_overload(self, argument_types: tuple[Any, ...], variant: str) -> None:
        _announce_compilation()
        details = {"dispatcher": self, "args": argument_types, "return_type": None}
        with self._compiling_counter, event.trigger_event("numba:compile", data=details):
            compiled = self._compiler.compile(argument_types, None)
        bind_environments(compiled.library, environments := find_used_environments(compiled))
        self.add_overload(compiled)
        if not compiled.library.has_dynamic_globals:  # Such code holds addresses of this process.
            self.file_cache.write(serialize_result(compiled, environments), variant)

    def _compilation_chain_init_hook(self) -> None:
        """Skip Numba's search of all installed packages for extensions, which a compilation repeats."""

    def preload(self) -> None:
        """Link the function if its code is in memory or in a file. Never compile."""
        with global_compiler_lock:
            is_in_memory = self.overloads and self.is_annotated and self.annotated_signature.args in self.overloads
            if is_in_memory or self._load_overload(""):
                self.entry_point = self.link().entry_point

    def link(self) -> Any:
        """Load or compile the function for its annotated types, fill its slot, and return the compilation result."""
        signature = self.annotated_signature
        self.compile(signature.args)
        compiled = self.overloads[signature.args]
        if types.unliteral(return_type := compiled.signature.return_type) != signature.return_type:
            raise TypeError(f"{self.__name__} returns {return_type}, but is annotated with {signature.return_type}.")
        self._slot.address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return compiled

    @functools.cached_property
    def entry_point(self) -> Callable[..., Any]:
        return self.link().entry_point

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """Compiled code sees an external function. Numba's default would copy the callee into every caller."""
        callee, signature = self, self.annotated_signature

        def generate_call(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return _generate_call(context, builder, _load_address(context, builder, callee), signature, arguments)

        class CallTemplate(AbstractTemplate):
            key = staticmethod(generate_call)
            entry = callee

            def generic(self, arguments: Any, keywords: Any) -> Any:
                is_match = len(arguments) == len(signature.args) and not keywords
                if is_match and all(map(self.context.can_convert, arguments, signature.args, strict=True)):
                    return signature
                return None

        lower_builtin(generate_call, types.VarArg(types.Any))(generate_call)
        return types.Function(CallTemplate)


@functools.cache
def _announce_compilation() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("flexqp is compiling its kernels. This happens once; `flexqp warmup` does it ahead.", file=sys.stderr)


def preload_entries() -> None:
    """Link every imported entry that has been compiled, so that no solve stops to load one. Repeated calls are free."""
    global _preloaded_count
    if _preloaded_count < (entry_count := len(ENTRIES)):
        with exclude_from_time_limits():
            for function in ENTRIES[_preloaded_count:entry_count]:
                function.preload()
        _preloaded_count = entry_count


def get_entry_point[F: Callable[..., Any]](function: F) -> F:
    """Return an `entry` without Numba's dispatch, which costs as much as the kernels of a small solve.

    The arguments are not checked, so they must have exactly the annotated types.
    """
    return function.entry_point  # type: ignore[attr-defined]


def _load_address(context: Any, builder: Any, callee: Entry) -> Any:
    """Generate code that reads the link slot of `callee`, and fills it first if it is empty."""
    python = context.get_python_api(builder)
    slot = builder.module.globals.get(callee.slot_symbol)
    if slot is None:
        slot_type = ir.LiteralStructType([cgutils.intp_t, python.pyobj])
        slot = ir.GlobalVariable(builder.module, slot_type, callee.slot_symbol)
    address_pointer = cgutils.gep_inbounds(builder, slot, 0, 0)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(address_pointer))):
        gil_state = python.gil_ensure()
        result = python.call_function_objargs(builder.load(cgutils.gep_inbounds(builder, slot, 0, 1)), [])
        python.decref(result)
        python.gil_release(gil_state)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)
    return builder.load(address_pointer)


def _generate_call(context: Any, builder: Any, address: Any, signature: Any, arguments: list[Any]) -> Any:
    convention, return_type = context.call_conv, signature.return_type
    function = builder.inttoptr(address, convention.get_function_type(return_type, signature.args).as_pointer())
    status, result = convention.call_function(builder, function, return_type, signature.args, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


@intrinsic
def get_address(typing_context: Any, function: Any) -> Any:
    """Return the address of an `entry`, for `call_at`. Only compiled code can call this."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load_address(context, builder, function.templates[0].entry)

    return types.int64(function), generate


def create_address_table(functions: Sequence[Any]) -> Any:
    """Return a compiled function from an index to the address of that entry in `functions`. It links only that one."""

    @intrinsic
    def look_up_address(typing_context: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = cgutils.alloca_once_value(builder, cgutils.intp_t(0))
            for table_index, function in enumerate(functions):
                with builder.if_then(builder.icmp_signed("==", arguments[0], cgutils.intp_t(table_index))):
                    builder.store(_load_address(context, builder, function), address)
            return builder.load(address)

        return types.int64(types.int64), generate

    return look_up_address


@intrinsic
def call_at(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the entry at `address`, which returns an int, on a tuple of exactly its argument types.

    Records may be type-erased. This is the dynamic dispatch of compiled code: one caller serves all callees.
    """
    callee = types.int64(*(types.unliteral(argument) for argument in arguments))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _generate_call(context, builder, values[0], callee, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, arguments), generate
