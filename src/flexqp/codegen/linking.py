"""The link of cached entries into one LLVM module that needs neither Python nor global state."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from llvmlite import binding
from llvmlite.binding import Linkage, ModuleRef, TargetMachine

from flexqp._jit.calls import ENTRIES, LINK_SLOT_PREFIX
from flexqp.codegen import runtime
from flexqp.codegen.targets import Target

_OMITTED_ENTRY = "flexqp.omitted_entry"
_SLOT = re.compile(rf"^@({re.escape(LINK_SLOT_PREFIX)}\S+) = external .*$", re.MULTILINE)
_FUNCTION_HEAD = re.compile(
    r'^((?:define|  (?:%\S+ = )?(?:\w*tail )?call) [^@%"\n]*)([@%](?:"[^"]*"|[\w.$-]+))\((\)?)', re.M
)
_EXCEPTION_OBJECT = re.compile(r"(?<=[ ,])@\.const\.picklebuf\.[\w.]+")
_GIL_ACQUISITION = re.compile(r"(?:tail )?call void @numba_gil_ensure\(.*")
_UNREACHABLE = "store i1 true, ptr poison"  # LLVM's form of `unreachable` inside a block.
_CONTROL_REGISTER_ACCESS = re.compile(r"^  (?:tail )?call void @llvm\.x86\.sse\.(?:ld|st)mxcsr\(.*\n", re.MULTILINE)
_HOST_ATTRIBUTES = re.compile(r'^target .*$|"(?:target-cpu|target-features|tune-cpu)"="[^"]*"', re.MULTILINE)
_C_LIBRARY = frozenset(
    "memcpy memmove memset sqrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh "
    "tanh asinh acosh atanh hypot erf fabs floor ceil rint fmod fma copysign".split()
)


def _run_passes(module: ModuleRef, machine: TargetMachine, names: Iterable[str]) -> None:
    manager = binding.create_new_module_pass_manager()
    for name in names:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))


def _keep_only(module: ModuleRef, machine: TargetMachine, public_names: Iterable[str]) -> None:
    """Remove whatever the `public_names` do not refer to, and hide the rest."""
    public_names = set(public_names)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration:
            value.linkage = Linkage.external if value.name in public_names else Linkage.internal
    _run_passes(module, machine, ["global_dead_code_eliminate"])


def _demangle_name(name: str) -> str:
    """Return the dotted name in one of Numba's symbols, whose rest would make up a fifth of the object file."""
    parts, rest = [], name.removeprefix("_ZN")
    while name.startswith("_ZN") and (length := re.match(r"\d+", rest)):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return ".".join(parts) or name


def _extract_entry(entry: Any, machine: TargetMachine) -> ModuleRef:
    """Return the optimised code of `entry` from the kernel cache, without its Python wrapper."""
    compiled = entry.link()
    module = compiled.library._get_module_for_linking().clone()
    module.get_function(compiled.fndesc.llvm_func_name).name = symbol = runtime.get_entry_symbol(entry)
    _keep_only(module, machine, [symbol])
    for function in module.functions:
        if function.name in runtime.REPLACED_FUNCTIONS and not function.is_declaration:
            function.linkage = Linkage.linkonce_any
        elif function.linkage == Linkage.internal:
            function.name = _demangle_name(function.name)
    return module


def _add_heap_parameter(text: str, external_names: set[str]) -> str:
    """Pass the heap as the first argument of every function that the module defines, through indirect calls too."""

    def rewrite_head(match: re.Match[str]) -> str:
        head, function, closing_parenthesis = match.groups()
        if function[0] == "@" and function[1:] in external_names:
            return match[0]
        return f"{head}{function}(ptr %flexqp.heap{closing_parenthesis or ', '}"

    text = _FUNCTION_HEAD.sub(rewrite_head, text)
    return text.replace(f"call ptr @{runtime.GET_HEAP}()", "getelementptr i8, ptr %flexqp.heap, i64 0")


@functools.lru_cache(2)
def link_entries(roots: tuple[Any, ...], unreachable_modules: tuple[str, ...]) -> str:
    """Return the IR of `roots` and of all that they call. An entry of the `unreachable_modules` returns an error."""
    machine = Target(binding.get_process_triple(), "").create_machine()
    entries = {entry.slot_symbol: entry for entry in ENTRIES}
    module, symbols = binding.parse_assembly(runtime.generate_runtime()), dict[str, str]()
    pending = [entry.slot_symbol for entry in roots + runtime.RUNTIME_ENTRIES]
    while pending:
        if (slot := pending.pop()) in symbols:
            continue
        if entries[slot].py_func.__module__.startswith(unreachable_modules):
            symbols[slot] = _OMITTED_ENTRY
            continue
        symbols[slot], part = runtime.get_entry_symbol(entries[slot]), _extract_entry(entries[slot], machine)
        pending += [variable.name for variable in part.global_variables if variable.name in entries]
        module.link_in(part)

    def define_slot(match: re.Match[str]) -> str:
        address = f"i64 ptrtoint (ptr @{symbols[match[1]]} to i64)"
        return f"@{match[1]} = internal constant {{ i64, ptr }} {{ {address}, ptr null }}"

    text = _EXCEPTION_OBJECT.sub("null", _HOST_ATTRIBUTES.sub("", _SLOT.sub(define_slot, str(module))))
    text = _GIL_ACQUISITION.sub(_UNREACHABLE, text)  # No slot is empty, so no branch that calls Python is taken.
    text += f"\ndefine i32 @{_OMITTED_ENTRY}() noinline {{\n  ret i32 -1\n}}\n"
    return _add_heap_parameter(text, {function.name for function in module.functions if function.is_declaration})


def _check_external_symbols(module: ModuleRef, target: Target) -> None:
    """Raise an error in place of an object that would not link, or of an abort of LLVM's back end."""
    foreign_intrinsics = "llvm.aarch64." if target.architecture == "x86_64" else "llvm.x86."
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and value.name not in _C_LIBRARY:
            if not value.name.startswith("llvm.") or value.name.startswith(foreign_intrinsics):
                raise RuntimeError(f"The compiled solver needs {value.name}, which {target.triple} does not provide.")


def emit_object(text: str, public_names: Iterable[str], target: Target) -> bytes:
    """Return the object file for the IR in `text`. Only the `public_names` are visible to the linker."""
    if target.architecture != "x86_64":  # Denormals cost other processors nothing.
        text = _CONTROL_REGISTER_ACCESS.sub("", text)
    machine, module = target.create_machine(), binding.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    _keep_only(module, machine, public_names)
    # The entries are optimised already. These passes only remove what the constant slots and the heap leave unused.
    passes = [
        "simplify_cfg",
        "sccp",
        "simplify_cfg",
        "global_dead_code_eliminate",
        "dead_arg_elimination",
        "merge_functions",
    ]
    _run_passes(module, machine, [*passes, "constant_merge", "global_dead_code_eliminate"])
    module.verify()
    _check_external_symbols(module, target)
    return bytes(machine.emit_object(module))
