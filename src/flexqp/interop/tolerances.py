"""Repeats a solve at another tolerance, for interfaces that have more than one level of accuracy."""

from flexqp.qp.configuration import SETTING_NAMES
from flexqp.qp.solver import Solver
from flexqp.result import Result


def resolve_with_tolerances(solver: Solver, result: Result, eps_abs: float, eps_rel: float) -> Result:
    """Solve the problem of `solver` at `eps_abs` and `eps_rel`, from `result` and in the rest of its time limit."""
    settings = {name: getattr(solver.settings, name) for name in SETTING_NAMES}
    settings |= {"eps_abs": eps_abs, "eps_rel": eps_rel}
    if settings["time_limit"] is not None:
        settings["time_limit"] = max(settings["time_limit"] - result.solve_time, 0.0)
    new_solver = Solver(solver.problem, **settings)
    new_solver.warm_start(result)
    return new_solver.solve()
