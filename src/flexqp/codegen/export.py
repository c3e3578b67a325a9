"""`export`."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from flexqp.codegen import c_functions, linking, output
from flexqp.codegen.error_codes import ERROR_MESSAGES
from flexqp.codegen.interface import Interface
from flexqp.codegen.qp_interface import describe_qp
from flexqp.codegen.targets import Target, resolve_target
from flexqp.data.solution_layout import METHOD_NAMES, STATUS_NAMES
from flexqp.problem import Problem

_MAX_NAME_LENGTH = 128
_C_KEYWORDS = frozenset(
    "auto break case char const continue default do double else enum extern float for goto if inline int long register "
    "restrict return short signed sizeof static struct switch typedef union unsigned void volatile while".split()
)
_C_HEADERS = frozenset(
    "alloca assert complex ctype endian errno features fenv inttypes limits locale math memory pthread sched setjmp "
    "signal stdarg stdbool stddef stdint stdio stdlib string strings threads time unistd wchar".split()
)


def _check_name(name: Any) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)) or name in _C_KEYWORDS:
        raise ValueError(
            f"name is {name!r}, but must be a C identifier: ASCII letters, digits and underscores, "
            "with no digit first, and no keyword."
        )
    if name.lower() in _C_HEADERS:
        raise ValueError(f"name is {name!r}, but {name}.h would hide the C library's header. Choose another name.")
    if len(name) > _MAX_NAME_LENGTH:
        raise ValueError(f"name has {len(name)} characters, but must have at most {_MAX_NAME_LENGTH}.")


def _describe_subject(subject: Any, settings: dict[str, Any]) -> Interface:
    if isinstance(subject, Problem):
        return describe_qp(subject, settings)
    control = sys.modules.get("flexqp.control")  # Importing it would need CasADi.
    if control is not None and isinstance(subject, control.MPC | control.SafetyFilter):
        from flexqp.codegen.controller_interface import describe_controller

        return describe_controller(subject, settings)
    raise TypeError(
        f"problem_or_controller must be a flexqp.Problem, an MPC or a SafetyFilter, not {type(subject).__name__}."
    )


def compile_object(interface: Interface, name: str, target: Target) -> bytes:
    roots = (*c_functions.SETUP_ENTRIES, interface.initializer, *(function.entry for function in interface.functions))
    wrappers, public_names = c_functions.generate_c_functions(interface, name)
    solver = linking.link_entries(roots, interface.unreachable_modules)
    return linking.emit_object(f"{solver}\n{wrappers}", public_names, target)


def render_sources(interface: Interface, name: str, target: Target) -> dict[str, bytes]:
    """Return the content of the header, the example and the CMake file, by file name."""
    prefix = name.upper()
    substitutions = {
        "name": name,
        "NAME": prefix,
        "target": f"{target.triple} ({target.cpu})",
        "workspace_size": c_functions.get_workspace_size(interface),
        "errors": ",\n".join(f"    {prefix}_{key} = {code}" for code, key in enumerate(ERROR_MESSAGES)),
        "error_messages": ",\n".join(f'        "{message}"' for message in ERROR_MESSAGES.values()),
        "statuses": ",\n".join(f"    {prefix}_{key.upper()} = {code}" for code, key in enumerate(STATUS_NAMES)),
        "status_names": ",\n".join(f'        "{key}"' for key in STATUS_NAMES),
        "methods": ", ".join(f"{prefix}_METHOD_{key.upper()}" for key in METHOD_NAMES),
        **interface.substitutions,
    }
    substitutions["declarations"] = output.render_template(f"{interface.kind}.h", substitutions)
    substitutions["example_body"] = output.render_template(f"{interface.kind}_example.c", substitutions)
    return {
        f"{name}.h": output.add_checksum(output.render_template("header.h", substitutions), "/* {} */"),
        "example.c": output.add_checksum(output.render_template("example.c", substitutions), "/* {} */"),
        "CMakeLists.txt": output.add_checksum(output.render_template("CMakeLists.txt", substitutions), "# {}"),
    }


def export(
    problem_or_controller: Any,
    output_directory: str | os.PathLike[str],
    *,
    name: str = "solver",
    target: str | None = None,
    cpu: str | None = None,
    **settings: Any,
) -> None:
    """Write a `Problem`, an `MPC` or a `SafetyFilter` as `NAME.o`, with `NAME.h`, `example.c` and `CMakeLists.txt`.

    Args:
        problem_or_controller: Its sizes and sparsity pattern are fixed, and its data is the initial data.
        output_directory: It is created if necessary. Only the unedited files of an earlier export are replaced.
        name: The prefix of the C identifiers.
        target: "host", which is the default, "x86_64-linux" or "aarch64-linux".
        cpu: An LLVM processor name. The default is this processor for the host, and otherwise the baseline.
        **settings: The fields of `Settings`, except `time_limit` and `verbose`. A controller keeps its own.

    Raises:
        TypeError, ValueError: If an argument is invalid, or as `Solver` does.
        OSError: If the files cannot be written. No error leaves a file behind.
    """
    _check_name(name)
    resolved_target, directory = resolve_target(target, cpu), Path(output_directory)
    output.check_output_directory(directory, name)
    interface = _describe_subject(problem_or_controller, settings)
    files = render_sources(interface, name, resolved_target)
    output.write_files(directory, files | {f"{name}.o": compile_object(interface, name, resolved_target)})
