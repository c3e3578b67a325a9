"""`flexqp warmup`."""

import sys
from time import perf_counter

from flexqp.cli.errors import report_input_errors


def compile_kernels() -> None:
    """Compile every kernel now, on all cores, so that no later solve waits for the compiler."""
    from flexqp._jit.precompile import compile_modules, list_entry_modules

    start_time, module_names, entry_count = perf_counter(), list_entry_modules(), 0
    with report_input_errors():
        for module_count, module_entry_count in enumerate(compile_modules(module_names), 1):
            entry_count += module_entry_count
            if sys.stderr.isatty():
                print(f"Compiled {module_count} of {len(module_names)} modules.", end="\r", file=sys.stderr)
    print(f"All {entry_count} kernels are ready after {perf_counter() - start_time:.1f} s.")
