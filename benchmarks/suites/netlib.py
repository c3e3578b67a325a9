"""The Netlib LPs, against the objective and the least violation that HiGHS finds."""

import flexqp
from benchmarks.cases import read_cases
from benchmarks.check import TOLERANCE, StackedQP
from benchmarks.elastic import compute_least_violation, solve_lp
from benchmarks.options import Options
from benchmarks.timing import time_call

OBJECTIVE_TOLERANCE = 1e-6
_NEGLIGIBLE_VIOLATION = 1e-8  # A problem whose least violation is below the default tolerance may be `optimal`.


def _compute_relative_error(value: float, expected: float) -> float:
    return abs(value - expected) / max(1.0, abs(expected))


def _check_feasible(qp: StackedQP, result: flexqp.Result) -> tuple[float, bool]:
    """Return the relative error of the objective, and whether the result is valid."""
    error = _compute_relative_error(qp.compute_objective(result.x), solve_lp(qp, qp.q))
    is_feasible = qp.compute_violations(result.x).max() <= TOLERANCE * max(1.0, abs(qp.C @ result.x).max())
    return error, result.status == "optimal" and is_feasible and error <= OBJECTIVE_TOLERANCE


def _check_infeasible(qp: StackedQP, result: flexqp.Result) -> tuple[float, bool]:
    """Return the relative error of the total violation, and whether the result is valid."""
    least_violation = compute_least_violation(qp)
    error = _compute_relative_error(qp.compute_violations(result.x).sum(), least_violation)
    statuses = ("infeasible", "optimal") if least_violation <= _NEGLIGIBLE_VIOLATION else ("infeasible",)
    return error, result.status in statuses and error <= TOLERANCE


def run_netlib(options: Options) -> None:
    """the feasible and the infeasible Netlib LPs, checked against HiGHS (needs --data)"""
    settings = options.get_flexqp_settings()
    print(f"{'':14}{'status':>16}{'error':>10}{'seconds':>10}{'fact':>6}  method")
    for directory, check_result in (("netlib", _check_feasible), ("netlib_infeasible", _check_infeasible)):
        case_count, failures = 0, []
        for case, qp in read_cases(options, f"{directory}/*.mps*"):
            seconds, result = time_call(flexqp.Solver(qp.problem, **settings).solve)
            error, is_valid = check_result(qp, result)
            case_count += 1
            failures += [] if is_valid else [case]
            figures = f"{result.status!s:>16}{error:10.0e}{seconds:10.3f}{result.factorizations:6}"
            print(f"{case:14}{figures}  {result.method}{'' if is_valid else '  [failed]'}", flush=True)
        print(f"{directory}: {case_count - len(failures)} of {case_count} valid", *failures, end="\n\n")
