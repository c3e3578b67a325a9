"""The conversion of a compiled entry to bytes and back.

Numba's own loader initialises the whole compiler and parses the LLVM bitcode. This one only maps the object code.
"""

import functools
import pickle
from typing import Any

from llvmlite import binding
from numba.core.codegen import CodeLibrary, JITCodeLibrary
from numba.core.compiler import compile_result
from numba.core.runtime import rtsys
from numba.core.serialize import dumps


class _LoadedLibrary(JITCodeLibrary):
    def __init__(self, codegen: Any, name: str, object_code: bytes, bitcode: bytes) -> None:
        CodeLibrary.__init__(self, codegen, name)  # The subclass would create an LLVM module.
        self._bitcode, self._finalized = bitcode, True
        codegen._engine._ee.add_object_file(binding.ObjectFileRef.from_data(object_code))
        codegen._engine.finalize_object()

    def get_pointer_to_function(self, name: str) -> int:
        return self.codegen._engine.get_function_address(name)

    @functools.cached_property
    def _final_module(self) -> Any:
        return binding.parse_bitcode(self._bitcode)

    def _get_module_for_linking(self) -> Any:
        return self._final_module


def bind_environments(library: Any, environments: list[Any]) -> None:
    """Give the code in `library` the Python objects that it needs to print, or to format an exception."""
    for environment in environments:
        library.codegen.set_env(environment.env_name, environment)


def find_used_environments(compiled: Any) -> list[Any]:
    """Each inlined function defines an environment. Few use it, and unpickling one imports its function's module."""
    source = compiled.library.get_llvm_str()
    return [item for item in compiled._find_referenced_environments() if source.count(item.env_name) > 1]


def serialize_result(compiled: Any, environments: list[Any]) -> bytes:
    """Return the bytes of a Numba compilation result."""
    name, _, (object_code, bitcode) = compiled.library.serialize_using_object_code()
    descriptor = compiled.fndesc
    descriptor.typemap = descriptor.calltypes = None
    return dumps((name, object_code, bitcode, descriptor, compiled.signature, compiled.environment, environments))


def deserialize_result(content: bytes, context: Any) -> Any:
    """Load the output of `serialize_result` into the target `context`, and return the compilation result."""
    name, object_code, bitcode, descriptor, signature, environment, environments = pickle.loads(content)
    rtsys.initialize(context)
    library = _LoadedLibrary(context.codegen(), name, object_code, bitcode)
    bind_environments(library, environments)
    return compile_result(
        typing_context=context.typing_context,
        target_context=context,
        entry_point=context.get_executable(library, descriptor, environment),
        signature=signature,
        objectmode=False,
        lifted=(),
        fndesc=descriptor,
        library=library,
        environment=environment,
        reload_init=[],
        referenced_envs=environments,
    )
