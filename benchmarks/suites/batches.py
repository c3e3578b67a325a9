"""Many small MPC problems that differ in their initial state: `solve_batch` against a loop over each peer."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

import flexqp
from benchmarks.baseline_solvers import WarmDAQP, generate_configurations
from benchmarks.check import TOLERANCE, Solution, StackedQP
from benchmarks.elastic import compute_least_violation
from benchmarks.options import Options
from benchmarks.timing import Runner, compare_solvers, time_call
from flexqp.batch.threads import count_usable_cores
from flexqp.families import double_integrator, linear_ocp, masses

COUNT, SAMPLE_COUNT = 10_000, 200
INFEASIBLE_FRACTION = 0.3
_FAMILIES = (masses, linear_ocp, double_integrator)


def _generate_right_hand_sides(name: str, qp: StackedQP, options: Options, is_feasible: bool) -> Iterator[np.ndarray]:
    """Yield b for initial states from the family's range or, if not `is_feasible`, from four times that range."""
    limit = {"masses": np.ones(12), "double_integrator": np.array([3, 0.3]), "linear_ocp": qp.ub[-8:] / 2}[name]
    limit = limit if is_feasible else 4 * limit
    rng, classifier = np.random.default_rng(options.seed), WarmDAQP(qp, options)
    classifier.solve()
    while True:
        b = np.r_[rng.uniform(-limit, limit), np.zeros(qp.p - limit.size)]
        if (classifier.update_and_solve(b)[2] != classifier.INFEASIBLE) == is_feasible:
            yield b


def _solve_in_loop(peer: Any, b: np.ndarray) -> tuple[float, list[Solution]]:
    """Time one set-up, then an update and a solve for each row of `b`. Copying the solutions is not timed."""
    total, solutions = time_call(peer.solve)[0], []
    for row in b:
        seconds, outcome = time_call(peer.update_and_solve, row)
        total += seconds
        solutions.append(peer.get_solution(outcome))
    return total, solutions


def _validate_feasible(qp: StackedQP, b: np.ndarray, solutions: Any) -> str:
    if isinstance(result := solutions, flexqp.BatchResult):
        if error_count := np.count_nonzero(result.status != "optimal"):
            return f"{error_count} not optimal"
        solutions = map(Solution, result.x, np.c_[result.y_eq, result.y_ineq, result.y_bound], strict=True)
    member, error_count = StackedQP(qp.problem), 0
    for row, solution in zip(b, solutions, strict=True):
        member.l[: row.size] = member.u[: row.size] = row
        error_count += bool(member.validate_solution(solution))
    return f"{error_count} invalid" if error_count else ""


def _validate_mixed(qp: StackedQP, b: np.ndarray, is_infeasible: np.ndarray, result: flexqp.BatchResult) -> str:
    """Check every status, and the violation of a sample of the infeasible members against HiGHS."""
    if error_count := np.count_nonzero(result.status != np.where(is_infeasible, "infeasible", "optimal")):
        return f"{error_count} with an unexpected status"
    for index in np.flatnonzero(is_infeasible)[:SAMPLE_COUNT]:
        member = StackedQP(qp.problem.replace(b=b[index]))
        expected = compute_least_violation(member)
        error_count += abs(member.compute_violations(result.x[index]).sum() - expected) > TOLERANCE * max(1.0, expected)
    return f"{error_count} above the least violation" if error_count else ""


def _create_batch_runner(
    name: str, qp: StackedQP, b: np.ndarray, threads: int, validate: Callable[[Any], str], options: Options
) -> Runner:
    arguments = {"P": qp.problem.P, "q": qp.q, "A": qp.problem.A, "b": b, "lb": qp.lb, "ub": qp.ub}
    solve = partial(flexqp.solve_batch, **arguments, threads=threads, **options.get_flexqp_settings())
    return Runner(name, "", partial(time_call, solve), validate)


def _create_loop_runners(qp: StackedQP, b: np.ndarray, options: Options) -> Iterator[Runner]:
    for name in options.select_peers("osqp", "piqp", "daqp"):
        if name == "daqp":
            peers: Any = [("", WarmDAQP(qp, options)), ("reduced", WarmDAQP(qp, options, eq_reduction=1))]
        else:
            peers = generate_configurations(name, qp, options)
        for setup, peer in peers:
            yield Runner(name, setup, partial(_solve_in_loop, peer, b), partial(_validate_feasible, qp, b))


def _generate_batches(options: Options) -> Iterator[tuple[str, StackedQP, np.ndarray]]:
    for family in _FAMILIES:
        if options.is_selected(name := family.__name__):
            qp = StackedQP(family(options.seed))
            yield name, qp, np.array(list(islice(_generate_right_hand_sides(name, qp, options, True), COUNT)))


def _format_errors(row: dict[str, Runner]) -> list[str]:
    return [f"[{runner.solver}: {runner.error}]" for runner in row.values() if runner.error]


def run_batches(options: Options) -> None:
    """10,000 small MPC problems by solve_batch, on one core and on all, against a loop over the fastest peer"""
    core_count, title = count_usable_cores(), f"ms for {COUNT:,}"
    print(f"{title:20}{'1 thread':>10}{f'{core_count} threads':>11}{'gain':>6}{'peer':>10}{'ratio':>7}")
    for name, qp, b in _generate_batches(options):
        validate = partial(_validate_feasible, qp, b)
        runners = [
            _create_batch_runner(label, qp, b, threads, validate, options)
            for label, threads in (("one", 1), ("all", core_count))
        ]
        # A sample selects the peer and the configuration that then run the whole loop.
        trials = compare_solvers(_create_loop_runners(qp, b[:SAMPLE_COUNT], options), options.budget).values()
        fastest = min(((trial.score, trial.solver, trial.setup) for trial in trials), default=(0, "", ""))[1:]
        runners += [peer for peer in _create_loop_runners(qp, b, options) if (peer.solver, peer.setup) == fastest]
        row = compare_solvers(runners, 20 * options.budget)
        serial, parallel, peer = (1e3 * row[key].score if key in row else np.nan for key in ("one", "all", fastest[0]))
        figures = f"{serial:10.1f}{parallel:11.1f}{serial / parallel:6.2f}{peer:10.1f}{peer / parallel:7.2f}"
        print(f"{name:20}{figures} ", *fastest, *_format_errors(row), flush=True)


def run_mixed_batches(options: Options) -> None:
    """the same batches on one thread, with 30% of the members infeasible against none"""
    print(f"{f'ms for {COUNT:,}':20}{'feasible':>10}{'mixed':>10}{'ratio':>7}")
    for name, qp, b in _generate_batches(options):
        is_infeasible = np.random.default_rng(options.seed).permutation(COUNT) < INFEASIBLE_FRACTION * COUNT
        mixed_b = b.copy()
        mixed_b[is_infeasible] = list(islice(_generate_right_hand_sides(name, qp, options, False), is_infeasible.sum()))
        runners = [
            _create_batch_runner("feasible", qp, b, 1, partial(_validate_feasible, qp, b), options),
            _create_batch_runner(
                "mixed", qp, mixed_b, 1, partial(_validate_mixed, qp, mixed_b, is_infeasible), options
            ),
        ]
        row = compare_solvers(runners, 20 * options.budget)
        feasible, mixed = (1e3 * runner.seconds for runner in row.values())
        print(f"{name:20}{feasible:10.1f}{mixed:10.1f}{mixed / feasible:7.2f}", *_format_errors(row), flush=True)
