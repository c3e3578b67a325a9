"""The solver inside a program: limits, interrupts, threads, pickles and read-only directories."""

import copy
import dataclasses
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from known_solutions import assert_optimal, describe_error, generate_case
from numpy.testing import assert_array_equal

import flexqp
from flexqp import Names, Policy, Problem, Solver, solve, solve_qp
from flexqp.families import make_infeasible, masses, portfolio, random_eq_qp, svm


def assert_usable(problem, result):
    assert np.isfinite(result.x).all() and np.isfinite(result.objective)
    assert np.all((problem.lb <= result.x) & (result.x <= problem.ub))


@pytest.mark.parametrize("method", ["auto", "flexqp", "interior", "active_set"])
def test_limits_leave_a_usable_point(method):
    problem = portfolio(0)
    for limit, status in (({"time_limit": 0}, "time_limit"), ({"max_iterations": 3}, "iteration_limit")):
        result = solve(problem, method=method, **limit)
        assert result.status == status and result.iterations <= 3
        assert_usable(problem, result)


@pytest.mark.parametrize("settings", [{}, {"policy": "default"}, {"method": "flexqp"}, {"method": "interior"}], ids=str)
def test_a_limit_at_any_stage_gives_no_false_status(settings):
    for seed in range(180_000, 180_060):
        # A limit can stop the refinement of x after the optimality test has passed, so x itself is not compared.
        case = dataclasses.replace(generate_case(seed), is_unique=False)
        problem = case.build_problem()
        iteration_count = solve(problem, max_iterations=5000, **settings).iterations
        for limit in np.linspace(1, max(iteration_count, 1), 8, dtype=int):
            result = solve(problem, max_iterations=limit, **settings)
            assert result.iterations <= limit
            assert result.status == "iteration_limit" or not describe_error(case, result), (seed, limit)
            assert_usable(problem, result)


def test_a_solver_resumes_after_the_iteration_limit():
    solver = Solver(problem := masses(0), max_iterations=5, policy="default")
    results = [solver.solve() for _ in range(10)]
    assert results[0].status == "iteration_limit"
    assert_optimal(problem, results[-1])


def test_an_interrupt_at_any_stage_leaves_the_solver_usable():
    problem = make_infeasible(masses(0), 0)
    expected, solver = solve(problem), Solver(problem, method="interior")
    for round_count in range(1, 20):
        calls = itertools.count(1)

        def raise_interrupt(driver, calls=calls, round_count=round_count):
            if next(calls) == round_count:
                raise KeyboardInterrupt

        solver.warm_start()
        with pytest.raises(KeyboardInterrupt):
            solver.solve_with_callback(raise_interrupt, pauses_each_round=True)
        result = solver.solve()
        assert result.status == "infeasible" and result.x == pytest.approx(expected.x, abs=1e-5)


def run_with_interrupt(function, event_index):
    """Raise KeyboardInterrupt at the profiler event `event_index` of `function()`. Return False if it ends earlier."""
    event_counter = itertools.count()

    def raise_interrupt(frame, event, argument):
        if frame.f_code.co_filename != __file__ and next(event_counter) == event_index:
            raise KeyboardInterrupt

    try:
        sys.setprofile(raise_interrupt)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("settings", [{}, {"policy": "default"}], ids=str)
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
@pytest.mark.parametrize("field", ["P", "q", "G"])
def test_an_interrupted_update_leaves_the_old_or_the_new_problem(field, convert, settings):
    problem = random_eq_qp(0, 8)
    old_value, new_value = getattr(problem, field), 2 * getattr(problem, field)
    Solver(problem, **settings).update(**{field: convert(new_value)})  # Loads the kernels.
    for event_index in itertools.count():
        solver = Solver(problem, **settings)
        solver.solve()
        if not run_with_interrupt(lambda solver=solver: solver.update(**{field: convert(new_value)}), event_index):
            break
        result = solver.solve()
        assert any(np.array_equal(getattr(solver.problem, field), value) for value in (old_value, new_value))
        assert_optimal(solver.problem, result)
    assert event_index > 3


def test_an_interrupted_solve_qp_does_not_affect_the_next_one():
    first, second = ({name: getattr(random_eq_qp(seed, 8), name) for name in "PqGhAb"} for seed in (0, 1))
    expected = solve_qp(**second)
    for event_index in itertools.count():
        if not run_with_interrupt(lambda: solve_qp(**first), event_index):
            break
        assert_array_equal(solve_qp(**second).x, expected.x)
    assert event_index > 3


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize("operation", ["update", "update from a list", "solve", "solve_qp", "Problem"])
def test_a_signal_during_a_compiled_call_raises_keyboard_interrupt(operation):
    """If a signal handler raises while a compiled call converts its result, Python can report a SystemError."""
    problem = random_eq_qp(0, 8)
    solver, arrays = Solver(problem), {name: getattr(problem, name) for name in "PqGhAb"}
    function = {
        "update": lambda: solver.update(G=arrays["G"]),
        "update from a list": lambda: solver.update(G=arrays["G"].tolist()),
        "solve": solver.solve,
        "solve_qp": lambda: solve_qp(**arrays),
        "Problem": lambda: Problem(**arrays),
    }[operation]
    function()
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 3e-4, 400):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0] > 0:
                    function()
                time.sleep(1)  # The signal can be delivered after the timer reads zero.
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert_optimal(problem, solver.solve())


def test_solvers_in_threads():
    problems = [generate_case(seed).build_problem() for seed in range(100)]
    with ThreadPoolExecutor(4) as pool:
        for problem, result in zip(problems, pool.map(solve, problems), strict=True):
            assert_array_equal(result.x, solve(problem).x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies(clone):
    problem = make_infeasible(masses(0), 0).replace(
        priority_ineq=[1, 2, 3], names=Names(ineq=["a", "b", "c"]), offset=1
    )
    solver = Solver(problem, eps_abs=1e-7, policy=Policy.default())
    result = solver.solve()
    assert_array_equal(solve(clone(problem), eps_abs=1e-7, policy=clone(Policy.default())).x, result.x)
    assert clone(result).explain() == result.explain()
    cloned_solver = clone(solver)
    assert cloned_solver.settings.eps_abs == 1e-7
    assert cloned_solver.solve().objective == pytest.approx(result.objective, rel=1e-6)


def test_the_log_has_a_line_for_each_round(capsys):
    problem, round_counts = svm(0), []
    verbose_result, silent_result = (solve(problem, policy="default", verbose=verbose) for verbose in (True, False))
    printed = capsys.readouterr()
    Solver(problem, policy="default").solve_with_callback(lambda driver: round_counts.append(1), True)
    assert printed.out == "" and printed.err.count("\nflexqp") == len(round_counts) > 1
    assert_array_equal(verbose_result.x, silent_result.x)


def test_kernels_run_when_no_cache_directory_can_be_written(tmp_path):
    """A regular file at each cache path makes `mkdir` fail, even for root."""
    package = tmp_path / "flexqp"
    shutil.copytree(Path(flexqp.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for directory in [package, *filter(Path.is_dir, package.iterdir())]:
        (directory / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(home))
    code = "import flexqp; print(flexqp.__file__, flexqp.Problem(None, [7]).n)"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == (f"{package / '__init__.py'} 1\n", "")
