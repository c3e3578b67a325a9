"""The C interface of a QP."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from flexqp._jit.arrays import Int32Vector
from flexqp._jit.calls import get_entry_point
from flexqp.codegen import qp_entries
from flexqp.codegen.heap_size import measure_qp_heap
from flexqp.codegen.image import create_image
from flexqp.codegen.interface import (
    INTEGER,
    OPTIONAL_POINTER,
    POINTER,
    ArrayParameter,
    CFunction,
    Interface,
    describe_result,
)
from flexqp.codegen.reachability import check_settings, find_reachable_methods, find_unreachable_modules
from flexqp.data.standard_form import get_csr_arrays
from flexqp.problem import Problem
from flexqp.qp.configuration import get_configuration
from flexqp.qp.solver import Solver


class _MatrixLayout:
    """How the caller passes a matrix: row by row if it was dense in Python, and otherwise as CSC values."""

    def __init__(self, problem: Problem, name: str) -> None:
        n, equality_count, _ = problem.sizes
        arrays = get_entry_point(get_csr_arrays)(problem.standard_form, name == "P")
        start, column = (indices.astype(np.int64) for indices in arrays[:2])
        start = {"P": start, "A": start[: equality_count + 1], "G": start[equality_count:]}[name]
        column, row_count = column[start[0] : start[-1]], start.size - 1
        row = np.repeat(np.arange(row_count), np.diff(start))
        self.constants: dict[str, Int32Vector] = {}
        self.size, self.sources, self.description = 0, column, "Ignored: the exported matrix has no entries."
        if isinstance(matrix := getattr(problem, name), np.ndarray):
            self.size, self.sources = matrix.size, row * n + column
            self.description = f"Dense, {row_count} x {n}, row-major."
            if column.size < self.size:
                self.description += f" Only the {column.size} exported nonzeros can be nonzero."
        elif column.size:
            self.size, self.sources = column.size, np.argsort(np.lexsort((row, column)))
            pattern = sp.csr_array((np.ones(column.size), column, start - start[0]), (row_count, n)).tocsc()
            self.constants = {f"{name}_column_starts": pattern.indptr, f"{name}_row_indices": pattern.indices}
            self.description = f"The {self.size} values of the sparse {row_count} x {n} matrix, in CSC order."


def _describe_functions(sizes: tuple[int, int, int], matrix_sizes: list[int]) -> list[CFunction]:
    n, equality_count, inequality_count = sizes
    data_sizes = [*matrix_sizes, n, equality_count, inequality_count, inequality_count, n, n, *sizes[1:], *sizes[1:], 1]
    data = [ArrayParameter(0, size, 8 * k, is_indirect=True) for k, size in enumerate(data_sizes)]
    point = [ArrayParameter(k, size) for k, size in enumerate((*sizes, n))]
    result = describe_result(
        0, qp_entries.RESULT_POINTER_COUNT, qp_entries.REAL_METRIC_COUNT, qp_entries.INTEGER_METRIC_COUNT
    )
    return [
        CFunction("update", qp_entries.update_qp, [POINTER], data),
        CFunction("warm_start", qp_entries.warm_start_qp, [OPTIONAL_POINTER] * len(point), point),
        CFunction("set_max_iterations", qp_entries.set_qp_iteration_limit, [INTEGER], [0]),
        CFunction("solve", qp_entries.solve_qp, [POINTER], result),
    ]


def describe_qp(problem: Problem, keywords: dict[str, Any]) -> Interface:
    """Raises the errors of `Solver` for `problem` and the settings in `keywords`."""
    settings, options = get_configuration(keywords)
    check_settings(settings)
    Solver(problem, **keywords)
    n, equality_count, inequality_count = problem.sizes
    form, layouts = problem.standard_form, {name: _MatrixLayout(problem, name) for name in "PAG"}
    hessian_sources = layouts["P"].sources.astype(np.uint32)
    constraint_sources = np.concatenate([layouts["A"].sources, layouts["G"].sources]).astype(np.uint32)
    root = get_entry_point(qp_entries.create_exported_qp)(options, form, hessian_sources, constraint_sources)
    constants = {key: array.astype(np.int32) for layout in layouts.values() for key, array in layout.constants.items()}
    declarations = [f"extern const int ${{name}}_{key}[{array.size}];" for key, array in constants.items()]
    methods = get_entry_point(find_reachable_methods)(form, options)
    return Interface(
        kind="qp",
        image=create_image(root),
        heap_byte_count=measure_qp_heap(form, options, methods),
        initializer=qp_entries.initialize_qp,
        functions=_describe_functions(problem.sizes, [layout.size for layout in layouts.values()]),
        unreachable_modules=find_unreachable_modules(methods, settings.kkt, n + sum(problem.sizes)),
        constants=constants,
        substitutions={
            "sense": "maximise" if problem.maximize else "minimise",
            "variable_count": n,
            "equality_count": equality_count,
            "inequality_count": inequality_count,
            "max_iterations": int(settings.max_iterations),
            "patterns": "\n".join(declarations) or "/* There is none. */",
            **{f"{name}_size": layout.size for name, layout in layouts.items()},
            **{f"{name}_layout": layout.description for name, layout in layouts.items()},
        },
    )
