"""Cancellation of the solves on other threads, which Ctrl-C does not reach."""

from typing import Any

from flexqp.qp.solver import Solver
from flexqp.result import Result


class CancellationToken:
    """Once cancelled, its solves return the status `time_limit`. A copy in another process is a new token."""

    def __init__(self) -> None:
        self.is_cancelled = False

    def __reduce__(self) -> tuple[Any, ...]:
        return CancellationToken, ()

    def cancel_solves(self) -> None:
        self.is_cancelled = True

    def run_solver(self, solver: Solver) -> Result:
        """Return `solver.solve()`, or stop it early if the token is cancelled."""
        return solver.solve_with_callback(lambda driver: self.is_cancelled)
