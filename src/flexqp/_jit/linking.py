"""The linking of compiled functions: each entry has a private copy of the kernels that it calls."""

import functools
from typing import Any

from llvmlite.binding import Linkage
from numba import _dynfunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from flexqp._jit.boxing import CachingPythonAPI


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Numba also builds a pass manager for each declaration, which takes longer than the passes."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)


class _EntryLibrary(_Library):
    def _optimize_final_module(self) -> None:
        """Numba would call whichever copy was loaded first. Copies round differently, so processes would disagree."""
        super()._optimize_final_module()
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal


class _KernelLibrary(_Library):
    def _finalize_final_module(self) -> None:
        """Only the entries' copies ever run, so keep the IR for them and emit no machine code."""
        self._finalize_dynamic_globals()
        self._verify_declare_only_symbols()
        self._finalized = True


def _create_placeholder_executable(library: Any, descriptor: Any, environment: Any) -> Any:
    """Return a function object without code. Numba only uses it as the key of a kernel."""
    return _dynfunc.make_function(descriptor.lookup_module(), descriptor.qualname, "", 0, environment, (library,))


def _create_pipeline(library: type[JITCodeLibrary]) -> type[Compiler]:
    class Pipeline(Compiler):
        def define_pipelines(self) -> list[object]:
            self.state.library = library(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
            self.state.library.enable_object_caching()
            context = self.state.targetctx = self.state.targetctx.subtarget()
            context.get_python_api = functools.partial(CachingPythonAPI, context)
            if library is _KernelLibrary:
                context.get_executable = _create_placeholder_executable
            return super().define_pipelines()

    return Pipeline


ENTRY_PIPELINE, KERNEL_PIPELINE = _create_pipeline(_EntryLibrary), _create_pipeline(_KernelLibrary)
