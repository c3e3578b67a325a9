"""SQP, MPC and the safety filter. Times are the thread's CPU time, which other programs hardly disturb."""

import shutil
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import casadi as ca
import numpy as np

import flexqp
from benchmarks.nonlinear import control_models, small
from benchmarks.nonlinear.case import Case
from benchmarks.nonlinear.filters import BASELINES
from benchmarks.nonlinear.peers import create_peer
from benchmarks.nonlinear.trajectories import FAMILIES, INCONSISTENT_STARTS
from benchmarks.options import Options
from benchmarks.timing import Runner, compare_solvers
from flexqp.control import MPC
from flexqp.demos.driving import Course

SEED_COUNT, COMPILED_SEED_COUNT, EPISODE_COUNT, MPC_STEP_COUNT = 20, 3, 100, 60
_HEADER = f"{'':38}{'solved':>11}{'median ms':>10}{'median cost':>12}{'ratio':>8}"
Row = dict[str, Runner]
"""The outcome of each solver on one case."""


def _time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.thread_time()
    outcome = call()
    return time.thread_time() - start, outcome


def _validate_result(case: Case, result: Any) -> str:
    return case.find_error(result.x, result.lam_g, result.lam_x) if result.status == "optimal" else str(result.status)


def _validate_peer_output(case: Case, output: dict[str, Any]) -> str:
    return case.find_error(output["x"], output["lam_g"], output["lam_x"])


def _compare_on_case(case: Case, peers: Iterable[str], options: Options) -> tuple[Row, float]:
    """Return each solver's outcome, and our set-up time. Ours has its default tolerance."""
    setup_time, solver = _time_call(lambda: flexqp.SQP(case.nlp, **options.settings))
    solve = partial(solver.solve, **case.arguments)
    runners = [Runner("flexqp", "", partial(_time_call, solve), partial(_validate_result, case))]
    arguments = {key: ca.DM(value) for key, value in case.arguments.items()}
    for name in peers if options.peers else ():
        solve = partial(create_peer(name, case, options.eps), **arguments)
        runners.append(Runner(name, "", partial(_time_call, solve), partial(_validate_peer_output, case)))
    return compare_solvers(runners, options.budget), setup_time


def _compare_on_cases(cases: Iterable[Case], peers: Iterable[str], options: Options) -> list[Row]:
    return [_compare_on_case(case, peers, options)[0] for case in cases]


def _get_objective(runner: Runner) -> float:
    return runner.outcome.objective if runner.solver == "flexqp" else float(runner.outcome["f"])


def _compute_ratios(rows: list[Row], name: str) -> list[float]:
    """Return the time of solver `name` divided by ours, for each case that both solved."""
    pairs = [(row[name], row["flexqp"]) for row in rows]
    return [theirs.seconds / ours.seconds for theirs, ours in pairs if not (theirs.error or ours.error)]


def _compute_mean(ratios: list[float]) -> float:
    return statistics.geometric_mean(ratios) if ratios else np.nan


def _print_solvers(label: str, rows: list[Row]) -> None:
    for name in rows[0]:
        passed = [(1e3 * row[name].seconds, _get_objective(row[name])) for row in rows if not row[name].error]
        milliseconds, cost = np.median(passed or [(np.nan, np.nan)], axis=0)
        counts, ratio = f"{len(passed):4} of {len(rows):<3}", _compute_mean(_compute_ratios(rows, name))
        print(f"{label:27}{name:11}{counts}{milliseconds:10.2f}{cost:12.2f}{ratio:8.2f}")
    results = [row["flexqp"].outcome for row in rows]
    methods = [entry.method for result in results for entry in result.history]
    print(
        f"{'':27}median {np.median([result.iterations for result in results]):g} iterations and",
        f"{np.median([result.factorizations for result in results]):g} factorisations;",
        f"FlexQP finished {methods.count('flexqp') / max(len(methods), 1):.1%} of the subproblems",
        flush=True,
    )


def _print_mean_ratios(rows: list[Row]) -> None:
    for peer in list(rows[0])[1:] if rows else ():
        ratios = _compute_ratios(rows, peer)
        print(f"{_compute_mean(ratios):.2f}x as fast as {peer}, on the {len(ratios)} problems that both solve")


def _get_seeds(options: Options, count: int) -> range:
    return range(options.seed, options.seed + count)


def run_trajectories(options: Options) -> None:
    """20 seeds of each trajectory family, against Fatrop, IPOPT and CasADi's SQP with OSQP"""
    compared: list[Row] = []
    print(_HEADER)
    for name, family in (FAMILIES | INCONSISTENT_STARTS).items():
        if options.is_selected(name):
            cases = [family(seed) for seed in _get_seeds(options, SEED_COUNT)]
            peers = ("fatrop", "ipopt", *options.select_peers("osqp")) if name in FAMILIES else ("ipopt",)
            rows, setup_times = zip(*(_compare_on_case(case, peers, options) for case in cases), strict=True)
            _print_solvers(name, list(rows))
            solves = [case.task.create_solve_call(**options.settings) for case in cases]
            plans = [min((_time_call(solve) for _ in range(3)), key=lambda run: run[0]) for solve in solves]
            print(
                f"{'':27}set-up at most {max(setup_times[1:]):.3f} s; as an OCP,",
                f"{sum(plan.status == 'optimal' for _, plan in plans)} optimal in a median",
                f"{1e3 * np.median([seconds for seconds, _ in plans]):.2f} ms",
            )
            compared += rows if name in FAMILIES else ()
    _print_mean_ratios(compared)


def run_trajectories_jit(options: Options) -> None:
    """3 seeds of each trajectory family, against Fatrop with its model compiled by CasADi's JIT (needs gcc)"""
    if shutil.which("gcc") is None:
        raise SystemExit("This suite needs gcc on the PATH.")
    compared: list[Row] = []
    print(_HEADER)
    for name in filter(options.is_selected, FAMILIES):
        cases = map(FAMILIES[name], _get_seeds(options, COMPILED_SEED_COUNT))
        _print_solvers(name, rows := _compare_on_cases(cases, ["fatrop_jit"], options))
        compared += rows
    _print_mean_ratios(compared)


def run_control(options: Options) -> None:
    """3 seeds of each control model, such as a race car, a reactor and an estimator, against IPOPT"""
    compared: list[Row] = []
    print(_HEADER)
    for name in filter(options.is_selected, control_models.MODELS):
        models = map(control_models.MODELS[name], _get_seeds(options, COMPILED_SEED_COUNT))
        _print_solvers(
            name, rows := _compare_on_cases((Case.from_arguments(name, *model) for model in models), ["ipopt"], options)
        )
        compared += rows
    _print_mean_ratios(compared)


def run_hs(options: Options) -> None:
    """Hock and Schittkowski's problems, inconsistent starts and infeasible programs, against IPOPT"""
    print(_HEADER)
    groups = {
        "Hock-Schittkowski": small.create_hock_schittkowski_cases() + small.create_multimodal_cases(),
        "hard starts": small.create_hard_start_cases(),
    }
    for label, all_cases in groups.items():
        if cases := [case for case in all_cases if options.is_selected(case.name)]:
            _print_solvers(label, rows := _compare_on_cases(cases, ["ipopt"], options))
            for name in rows[0]:
                others = [
                    case.name
                    for case, row in zip(cases, rows, strict=True)
                    if not row[name].error
                    and _get_objective(row[name]) - case.optimum > 1e-5 * max(1, abs(case.optimum))
                ]
                print(f"{'':27}{name} ends at another local minimum on {', '.join(others) or 'none'}")
    cases = [case for case in small.create_infeasible_cases() if options.is_selected(case.name)]
    results = [(flexqp.SQP(case.nlp, **options.settings).solve(**case.arguments), case.optimum) for case in cases]
    count = sum(result.status == "infeasible" and abs(result.violation - least) < 1e-5 for result, least in results)
    print(f"infeasible, at the least violation: {count} of {len(cases)}")


def _compare_on_cutest(options: Options, is_held_out: bool) -> None:
    from benchmarks.nonlinear import cutest  # It needs a package that no extra installs.

    rows = {}
    for name in filter(options.is_selected, cutest.list_names(is_held_out)):
        if model := cutest.load_model(name):
            try:
                rows[name] = _compare_on_case(Case.from_arguments(name, *model), ["ipopt"], options)[0]
            except ValueError as error:
                print(f"{name} is refused: {error}")
    print(_HEADER)
    _print_solvers("CUTEst", list(rows.values()))
    for solver in ("flexqp", "ipopt") if options.peers else ():
        names = [name for name, row in rows.items() if [key for key in row if not row[key].error] == [solver]]
        print(f"solved only by {solver}: {', '.join(names) or 'none'}")
    names = [name for name, row in rows.items() if row["flexqp"].error and row["flexqp"].outcome.status == "optimal"]
    print(f"optimal, but fails the check: {', '.join(names) or 'none'}")


def run_cutest(options: Options) -> None:
    """constrained CUTEst problems, against IPOPT (needs `pip install --no-deps optiprofiler`)"""
    _compare_on_cutest(options, is_held_out=False)


def run_cutest_held_out(options: Options) -> None:
    """the third of those problems that SQP was not tuned on"""
    _compare_on_cutest(options, is_held_out=True)


def run_nmpc(options: Options) -> None:
    """one step of nonlinear MPC in a noisy loop, solved fully and by one real-time iteration"""
    print(f"{'':24}{'optimal':>8}{'median ms':>10}{'99% ms':>8}{'iterations':>11}{'median loop cost':>17}")
    for name, family in FAMILIES.items():
        for real_time in (False, True) if options.is_selected(name) else ():
            timed_actions, costs = [], []
            for seed in _get_seeds(options, SEED_COUNT):
                task, rng = family(seed).task, np.random.default_rng(seed)
                controller, state, cost = MPC(task.ocp(**options.settings), real_time=real_time), task.start, 0.0
                controller.reset(u_guess=task.u_guess)
                for step in range(MPC_STEP_COUNT):
                    seconds, action = _time_call(partial(controller.step, state))
                    timed_actions += [(seconds, action)] if step else []
                    next_state, stage_cost, _ = task.stage(state, action.u)
                    state = next_state.full().ravel() + 0.005 * rng.standard_normal(state.size)
                    cost += float(stage_cost)
                costs.append(cost)
            durations, actions = zip(*timed_actions, strict=True)
            median, tail = 1e3 * np.percentile(durations, [50, 99])
            optimal = "-" if real_time else f"{np.mean([action.status == 'optimal' for action in actions]):.1%}"
            iterations = np.mean([action.plan.result.iterations for action in actions])
            label = f"{name}, {'real time' if real_time else 'full'}"
            print(
                f"{label:24}{optimal:>8}{median:10.3f}{tail:8.2f}{iterations:11.1f}{np.median(costs):17.1f}", flush=True
            )


def run_safety(options: Options) -> None:
    """100 noisy drives among discs, against a filter on OSQP and one with explicit slacks on PIQP"""
    factories = {"flexqp": lambda course: course.create_filter(**options.settings)}
    factories |= {name: BASELINES[name] for name in options.select_peers(*BASELINES)}
    courses = [Course(seed) for seed in _get_seeds(options, EPISODE_COUNT)]
    drives = [[course.drive(create(course), time.thread_time) for create in factories.values()] for course in courses]
    print(f"{'':8}{'collisions':>11}{'finished':>9}{'median ms':>10}{'mean ms':>8}{'99% ms':>8}")
    for name, own_drives in zip(factories, zip(*drives, strict=True), strict=True):
        ms = 1e3 * np.concatenate([drive.seconds for drive in own_drives])
        counts = f"{sum(drive.collided for drive in own_drives):11}{sum(drive.finished for drive in own_drives):9}"
        print(f"{name:8}{counts}{np.median(ms):10.3f}{ms.mean():8.2f}{np.percentile(ms, 99):8.2f}")
