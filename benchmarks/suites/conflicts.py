"""Irreducible infeasible subsystems of the infeasible Netlib LPs, from `find_conflict` and from HiGHS."""

import highspy
import numpy as np

import flexqp
from benchmarks.cases import read_cases
from benchmarks.check import StackedQP
from benchmarks.elastic import compute_least_violation
from benchmarks.options import Options
from benchmarks.timing import time_call

_FEASIBILITY_TOLERANCE = 1e-7  # HiGHS's default.
_IRREDUCIBLE, _FROM_LP = int(highspy.IisStrategy.kIisStrategyIrreducible), int(highspy.IisStrategy.kIisStrategyFromLp)
_HIGHS_STRATEGIES = (_IRREDUCIBLE, _IRREDUCIBLE | _FROM_LP)


def _is_feasible(qp: StackedQP, rows: np.ndarray) -> bool:
    """Return True if `rows` of `qp.C` are feasible together with all variable bounds."""
    if not rows.size:
        return True
    subsystem = flexqp.Problem(None, qp.q, qp.C[rows], qp.u[rows], lb=qp.lb, ub=qp.ub, h_lower=qp.l[rows])
    return compute_least_violation(StackedQP(subsystem)) <= _FEASIBILITY_TOLERANCE


def classify_rows(qp: StackedQP, rows: np.ndarray) -> str:
    """Return "irreducible", "reducible", "feasible" or "empty" for the set `rows`, by independent LPs."""
    if _is_feasible(qp, rows):
        return "feasible" if rows.size else "empty"
    is_irreducible = all(_is_feasible(qp, np.delete(rows, index)) for index in range(rows.size))
    return "irreducible" if is_irreducible else "reducible"


def _run_flexqp(qp: StackedQP, options: Options) -> tuple[float, np.ndarray]:
    settings = options.get_flexqp_settings()
    seconds, conflict = time_call(lambda: flexqp.find_conflict(qp.problem, **settings))
    return seconds, np.r_[conflict.eq, qp.p + conflict.ineq]


def _run_highs(qp: StackedQP, strategy: int, time_limit: float) -> tuple[float, np.ndarray]:
    highs, row_count = highspy.Highs(), qp.p + qp.m
    settings = {"output_flag": False, "threads": 1, "iis_strategy": strategy, "iis_time_limit": time_limit}
    for name, value in settings.items():
        highs.setOptionValue(name, value)
    C = qp.C[:row_count].tocsr()
    highs.addVars(qp.n, qp.lb, qp.ub)
    highs.addRows(row_count, qp.l[:row_count], qp.u[:row_count], C.nnz, C.indptr, C.indices, C.data)
    seconds, (_, iis) = time_call(highs.getIis)
    return seconds, np.array(iis.row_index_, int)


def _format_best_run(qp: StackedQP, runs: list[tuple[float, np.ndarray]]) -> str:
    """Format the fastest of `runs` whose set is irreducible, or the fastest of all if none is."""
    classified = [(classify_rows(qp, rows), seconds, rows.size) for seconds, rows in runs]
    label, seconds, row_count = min(classified, key=lambda run: (run[0] != "irreducible", run[1]))
    return f"{row_count:13}{seconds:10.3f}  {label:12}"


def run_conflicts(options: Options) -> None:
    """find_conflict and HiGHS's IIS on the infeasible Netlib LPs (needs --data)"""
    print(
        f"{'':12}{'rows':>6}"
        + "".join(f"{name:>13}{'seconds':>10}  {'check':12}" for name in ("flexqp rows", "HiGHS rows"))
    )
    for case, qp in read_cases(options, "netlib_infeasible/*.mps*"):
        flexqp_runs = [_run_flexqp(qp, options) for _ in range(2)]  # The first run may load compiled kernels.
        highs_runs = [_run_highs(qp, strategy, options.time_limit) for strategy in _HIGHS_STRATEGIES]
        columns = _format_best_run(qp, flexqp_runs[1:]) + _format_best_run(qp, highs_runs)
        print(f"{case:12}{qp.p + qp.m:6}{columns}".rstrip(), flush=True)
