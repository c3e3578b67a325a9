"""The result of `solve_batch`."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from flexqp._jit.arrays import Array2D
from flexqp.data.solution_layout import METHOD_NAMES, METRIC_NAMES
from flexqp.names import Names
from flexqp.result import Certificate, Result, Status, create_result

STATUSES = tuple(Status)
VECTORS = ("x", "y_eq", "y_ineq", "y_bound", "violation_eq", "violation_ineq")
METRICS = METRIC_NAMES[: METRIC_NAMES.index("status")]
_COUNTERS = ("iterations", "factorizations", "cg_iterations")


def compute_column_layout(sizes: tuple[int, int, int]) -> dict[str, Any]:
    """Map each field's name to its columns in a table of results, which has one row per problem."""
    n, equality_count, inequality_count = sizes
    order = ("x", "y_bound", "y_eq", "y_ineq", "violation_eq", "violation_ineq")
    layout: dict[str, Any] = {}
    end = 0
    for name, size in zip(
        order, (n, n, equality_count, inequality_count, equality_count, inequality_count), strict=True
    ):
        layout[name] = slice(end, end := end + size)
    return layout | {name: end + index for index, name in enumerate(METRIC_NAMES)}


get_column_layout = functools.lru_cache(16)(compute_column_layout)


class BatchResult:
    """The fields of `Result`, each with a leading batch axis. `result[k]` is the `Result` of problem k.

    A problem with invalid data has the status `numerical_error`, and the error message in `errors[k]`.
    `stragglers` lists the problems that the compiled loop, or the device, left unfinished.
    """

    x: Array2D
    y_eq: Array2D
    y_ineq: Array2D
    y_bound: Array2D
    violation_eq: Array2D
    violation_ineq: Array2D
    objective: Any
    violation: Any
    primal_residual: Any
    dual_residual: Any
    duality_gap: Any

    def __init__(
        self, sizes: tuple[int, int, int], names: Names, table: Array2D, evidence: Array2D, finished: dict[int, Result]
    ) -> None:
        """`finished` has the results that `Solver` computed, which are copied into their rows of `table`."""
        self.table, self.names, columns = table, names, get_column_layout(sizes)
        self._columns = {name: columns[name] for name in (*VECTORS, *METRICS)}
        self._finished, self.stragglers = dict(sorted(finished.items())), np.array(sorted(finished), int)
        self.errors = {k: result.error for k, result in self._finished.items() if result.error is not None}
        self.setup_time = self.solve_time = 0.0
        for k, result in finished.items():
            table[k, columns["status"]] = STATUSES.index(result.status)
            table[k, columns["method"]] = METHOD_NAMES.index(result.method)
            for name in (*self._columns, *_COUNTERS):
                table[k, columns[name]] = getattr(result, name)
        for name, name_columns in self._columns.items():
            setattr(self, name, table[:, name_columns])
        self.iterations, self.factorizations, self.cg_iterations = (
            table[:, columns[name]].astype(int) for name in _COUNTERS
        )
        self.status_code = table[:, columns["status"]].astype(np.int32)  # Indices into `Status`.
        self._method_code = table[:, columns["method"]].astype(np.int32)
        self._evidence_indices = np.flatnonzero(table[:, columns["evidence_kind"]])
        self._evidence = evidence[self._evidence_indices]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In release 0.1, FlexQP had solved each problem outside `_finished` to optimality.
        if "_method_code" not in state:
            old_table = state["table"]
            sizes: Any = tuple(old_table[:, state["_columns"][name]].shape[1] for name in ("x", "y_eq", "y_ineq"))
            columns = get_column_layout(sizes)
            table = np.zeros((len(old_table), columns["evidence_kind"] + 1))
            table[:, : columns["status"]] = old_table[:, : columns["status"]]
            for name in _COUNTERS:
                table[:, columns[name]] = state[name]
            BatchResult.__init__(self, sizes, state["names"], table, np.empty((0, sum(sizes))), state["_finished"])
            vars(self).update({name: state[name] for name in ("stragglers", "setup_time", "solve_time")})
            return
        vars(self).update(state, **{name: state["table"][:, columns] for name, columns in state["_columns"].items()})

    @property
    def status(self) -> Any:
        return np.array(STATUSES, object)[self.status_code]

    @property
    def method(self) -> Any:
        return np.array(METHOD_NAMES, object)[self._method_code]

    def _iterate_results_with_evidence(self) -> Iterator[tuple[int, Result]]:
        return ((k, self[k]) for k in (*self._evidence_indices.tolist(), *self._finished))

    @property
    def certificate(self) -> Certificate:
        """The certificates of infeasibility, which are zero for the other problems."""
        parts = Certificate(*(np.zeros(getattr(self, name).shape) for name in Certificate._fields))
        for k, result in self._iterate_results_with_evidence():
            for part, values in zip(parts, result.certificate or (), strict=False):
                part[k] = values
        return parts

    @property
    def ray(self) -> Array2D:
        """The directions of unboundedness, which are zero for the other problems."""
        rays = np.zeros(self.x.shape)
        for k, result in self._iterate_results_with_evidence():
            rays[k] = 0.0 if result.ray is None else result.ray
        return rays

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Result:
        k = range(len(self))[operator.index(index)]
        if k in self._finished:
            return self._finished[k]
        evidence = self._evidence[slice(*np.searchsorted(self._evidence_indices, (k, k + 1)))].ravel()
        sizes = (self.x.shape[1], self.y_eq.shape[1], self._evidence.shape[1])
        output = np.concatenate([self.table[k], evidence, sizes])
        return create_result(output, self.names, self.setup_time / len(self), self.solve_time / len(self))

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        status_counts = zip(STATUSES, np.bincount(self.status_code), strict=False)
        counts = "".join(f", {count} {status}" for status, count in status_counts if count)
        return f"BatchResult({len(self)} problems of {self.x.shape[1]} variables{counts})"
