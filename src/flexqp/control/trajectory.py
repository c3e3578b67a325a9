"""The result of solving an optimal control problem."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Array2D
from flexqp.nlp.result import SQPResult
from flexqp.result import Status


class RowLabel(NamedTuple):
    """A row of a stage is `entry` of the constraint `name`, which has `size` entries."""

    name: str
    entry: int
    size: int


def get_row_name(path_rows: list[RowLabel], terminal_rows: list[RowLabel], horizon: int, index: int) -> str:
    stage = min(index // len(path_rows), horizon)
    row = (terminal_rows if stage == horizon else path_rows)[index - stage * len(path_rows)]
    return f"{row.name}{f'[{row.entry}]' if row.size > 1 else ''} at stage {stage}"


@dataclass(slots=True, repr=False, eq=False)
class Trajectory:
    """`states` has a row for each of horizon + 1 times, and `inputs` one fewer. The inputs are within their bounds."""

    status: Status
    states: Array2D
    inputs: Array2D
    cost: float  # Without penalties.
    result: SQPResult
    _rows: tuple[list[RowLabel], list[RowLabel]]
    final_time: float | None = None  # None unless it is free.

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in ({"final_time": None} | state[1]).items():  # Release 0.1 stored no final time.
            setattr(self, name, value)

    @property
    def violations(self) -> dict[str, Array2D]:
        """For each constraint and "dynamics", the violation of each entry, with a row for each time."""
        (path_rows, terminal_rows), horizon, violations = self._rows, len(self.inputs), self.result.violation_g
        tables = {row.name: np.zeros((horizon + 1, row.size)) for row in path_rows + terminal_rows}
        terminal_start = horizon * len(path_rows)
        for row, column in zip(path_rows, violations[:terminal_start].reshape(horizon, -1).T, strict=True):
            table = tables[row.name]  # With collocation, several rows belong to one entry of the dynamics.
            table[:-1, row.entry] = np.maximum(table[:-1, row.entry], column)
        for row, value in zip(terminal_rows, violations[terminal_start:], strict=True):
            tables[row.name][-1, row.entry] = value
        return tables

    def explain(self) -> str:
        """Describe the outcome, and the constraints that conflict or are violated, with their stages."""
        return self.result.explain()

    def __repr__(self) -> str:
        return f"Trajectory(status={self.status}, cost={self.cost:.10g}, violation={self.result.violation:.3g})"
