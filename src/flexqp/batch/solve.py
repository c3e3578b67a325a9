"""`solve_batch`, and the derivatives of its solutions."""

from time import perf_counter
from typing import Any

import numpy as np

from flexqp._jit.arrays import Array2D, Vector
from flexqp._jit.calls import get_entry_point
from flexqp.batch import kernels
from flexqp.batch.arguments import BatchData, reject_column_vectors
from flexqp.batch.cancellation import CancellationToken
from flexqp.batch.kernels import BatchWorkspace
from flexqp.batch.result import STATUSES, BatchResult, get_column_layout
from flexqp.batch.threads import resolve_thread_count, run_in_ranges
from flexqp.data.labels import check_batch_labels
from flexqp.data.solution_layout import METRIC_COUNT
from flexqp.problem import FIELDS
from flexqp.qp.driver import cache_initial_factorization
from flexqp.qp.inspection import estimate_solve_work
from flexqp.qp.solver import WORK_PER_SECOND, Solver
from flexqp.result import Result, Status

DEVICES = ("cpu", "gpu")
_MAX_COMPILED_SOLVE_WORK = 1e7  # Nanoseconds. A larger problem is solved from Python, where it can be interrupted.
_MAX_WORK_PER_MEMBER = 2e8
_DERIVATIVE_WORK_FRACTION = 1 / 3  # Of a solve.
_ACTIVITY_TOLERANCE_FACTOR = 100  # A row within this multiple of the tolerance is active,
_ACTIVITY_TOLERANCE_RANGE = (1e-7, 1e-3)  # subject to these limits.
_KIND = {Status.optimal: kernels.FEASIBLE, Status.infeasible: kernels.INFEASIBLE}  # No other point has a derivative.
KINDS = np.array([_KIND.get(status, kernels.SKIPPED) for status in STATUSES])


class Batch:
    """Problems of one shape, and a workspace for each thread that solves them."""

    def __init__(self, data: BatchData, settings: dict[str, Any], threads: int | None = None) -> None:
        start_time = perf_counter()
        self.threads, self.data, self._keywords = resolve_thread_count(threads), data, settings
        self._solver = Solver(data.template.replace_data_epsilon(data.data_epsilon), **settings)
        self._workspaces: dict[int, BatchWorkspace] = {}
        self.settings, self.sizes = self._solver.settings, data.template.sizes
        self.solve_work = get_entry_point(estimate_solve_work)(self._solver.driver)
        self._columns, self._token = get_column_layout(self.sizes), CancellationToken()
        self._setup_time = perf_counter() - start_time

    def get_workspace(self, thread_index: int) -> BatchWorkspace:
        if thread_index not in self._workspaces:
            data, solver = self.data, self._solver
            if thread_index:
                private_form = get_entry_point(kernels.create_private_copy)(data.template.standard_form)
                solver = Solver(data.template.replace_standard_form(private_form), **self._keywords)
            if data.varying and not data.matrices_vary and self._get_work_limit() > 0:
                get_entry_point(cache_initial_factorization)(solver.driver)
            self._workspaces[thread_index] = kernels.create_batch_workspace(
                solver.driver,
                data.matrices,
                data.vectors,
                data.offsets,
                data.data_epsilon,
                data.matrices_vary,
                "P" in data.varying,
                -1 if data.varying else 0,
            )
        return self._workspaces[thread_index]

    def create_table(self) -> Array2D:
        """Return a table of results in which every problem is marked as unsolved."""
        table = np.zeros((self.data.count, 2 * sum(self.sizes) + METRIC_COUNT))
        table[:, self._columns["status"]] = kernels.UNSOLVED
        return table

    def _get_work_limit(self) -> float:
        """Return the work that the compiled loop may spend on one problem. Zero only tests initial points."""
        if self.solve_work >= _MAX_COMPILED_SOLVE_WORK or self.settings.verbose:
            return 0.0
        time_limit = self.settings.time_limit
        return _MAX_WORK_PER_MEMBER if time_limit is None else min(_MAX_WORK_PER_MEMBER, WORK_PER_SECOND * time_limit)

    def solve(self, initial_table: Array2D | None = None) -> BatchResult:
        """Solve every problem. `initial_table` is from `create_table`, with rows marked `HAS_INITIAL_POINT`."""
        start_time, data, work_limit = perf_counter(), self.data, self._get_work_limit()
        table = self.create_table() if initial_table is None else initial_table
        evidence, status = np.zeros((data.count, sum(self.sizes))), table[:, self._columns["status"]]
        python_results: dict[int, Result] = {}

        def solve_range(thread_index: int, start: int, stop: int) -> None:
            indices = order[start:stop]
            if work_limit > 0 or initial_table is not None:
                workspace = self.get_workspace(thread_index)
                get_entry_point(kernels.solve_range)(workspace, indices, float(work_limit), table, evidence)
            for index in indices[status[indices] < 0].tolist():
                python_results[index] = self._solve_in_python(index, table[index])

        if data.varying or initial_table is not None:
            order = np.ascontiguousarray(data.compute_solve_order(), np.int64)
            run_in_ranges(data.count, self.solve_work, self.threads, solve_range, self._token.cancel_solves)
        else:  # This leaves the factor in the first workspace, for `differentiate`.
            python_results[0] = self._solver.solve()
        result = BatchResult(self.sizes, data.template.names, table, evidence, python_results)
        result.setup_time, result.solve_time = self._setup_time, perf_counter() - start_time
        return result

    def _solve_in_python(self, index: int, row: Vector) -> Result:
        """Solve one problem with a `Solver`, which reads the clock and explains invalid data."""
        columns, data = self._columns, self.data
        iteration_count, factorization_count = int(row[columns["iterations"]]), int(row[columns["factorizations"]])
        remaining_iterations = {"max_iterations": max(self.settings.max_iterations - iteration_count, 1)}
        try:
            problem = data.create_problem(index).replace_data_epsilon(data.data_epsilon)
            solver = Solver(problem, **self._keywords | remaining_iterations)
            if row[columns["status"]] == kernels.HAS_INITIAL_POINT:
                solver.warm_start(*(row[columns[name]] for name in ("x", "y_eq", "y_ineq", "y_bound")))
            result = self._token.run_solver(solver)
        except ValueError as error:
            lb, ub = data.get_bounds(index)
            return Result.from_invalid_input(str(error), self.sizes, lb, ub, data.template.names)
        result.iterations += iteration_count
        result.factorizations += factorization_count
        return result

    def differentiate(
        self, table: Array2D, status_code: Any, seeds: Array2D, out: Array2D, smoothing: float, is_forward: bool
    ) -> None:
        """Write `compute_derivative` of each row of `table` to `out`, if its status is optimal or infeasible."""
        tolerance = _ACTIVITY_TOLERANCE_FACTOR * max(self.settings.eps_abs, self.settings.eps_rel)
        options = (float(np.clip(tolerance, *_ACTIVITY_TOLERANCE_RANGE)), float(smoothing), is_forward)
        kinds = KINDS[status_code]

        def differentiate_range(thread_index: int, start: int, stop: int) -> None:
            kernels.differentiate_range(
                self.get_workspace(thread_index), start, stop, options, kinds, table, seeds, out
            )

        run_in_ranges(len(table), _DERIVATIVE_WORK_FRACTION * self.solve_work, self.threads, differentiate_range)


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of `Problem`, and the rest, which are settings."""
    keywords = {name: value for name, value in options.items() if name in FIELDS}
    return keywords, {name: value for name, value in options.items() if name not in keywords}


def solve_batch(
    P: Any,
    q: Any,
    G: Any = None,
    h: Any = None,
    A: Any = None,
    b: Any = None,
    lb: Any = None,
    ub: Any = None,
    *,
    threads: int | None = None,
    device: Any = "cpu",
    **options: Any,
) -> BatchResult:
    """`solve_qp` for many problems of one shape. Any array may have a leading batch axis; the others are shared.

    A batch of sparse matrices is a list of them. `threads` defaults to all cores. `device` is "cpu", "gpu" or a
    `jax.Device`. Limits such as `time_limit` hold for each problem.
    """
    if isinstance(device, str) and device not in DEVICES:
        raise ValueError(f"device is {device!r}, but must be {', '.join(DEVICES)} or a jax.Device.")
    arguments, settings = split_options(options)
    arguments |= {"P": P, "q": q, "G": G, "h": h, "A": A, "b": b, "lb": lb, "ub": ub}
    reject_column_vectors(arguments)
    check_batch_labels(arguments)
    batch = Batch(BatchData(arguments), settings, threads)
    if device == "cpu":
        return batch.solve()
    from flexqp.batch.gpu import solve_on_device

    return solve_on_device(batch, device)
