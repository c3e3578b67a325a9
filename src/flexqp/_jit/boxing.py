"""Conversion of return values to Python objects without running Python code."""

from typing import Any

from numba.core import cgutils
from numba.core.pythonapi import PythonAPI


class CachingPythonAPI(PythonAPI):
    """Unpickles each constant once, such as the class of a returned array or record.

    Numba unpickles it in Python on every call. That costs as much as a small kernel, and a `KeyboardInterrupt` that
    is raised there surfaces as `SystemError`.
    """

    def unserialize(self, serialized: Any) -> Any:
        builder = self.builder
        cache = cgutils.add_global_variable(self.module, self.pyobj, self.module.get_unique_name("unpickled"))
        cache.linkage, cache.initializer = "internal", self.get_null_object()
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(cache))):
            builder.store(super().unserialize(serialized), cache)
        constant = builder.load(cache)
        self.incref(constant)
        return constant
