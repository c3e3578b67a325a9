import itertools
import json
import os
import signal
import threading
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor

import numpy as np
import pytest
from test_cli import BAKERY, PORTFOLIO, parse_strict_json, run_cli

import flexqp
from flexqp import Policy, Problem, solve_many
from flexqp.families import double_integrator, make_infeasible, random_eq_qp


def create_numbered_problem(k):
    return Problem([[1.0]], [-float(k)])


def get_problem_numbers(results):
    return [round(result.x[0]) for result in results]


class InlineExecutor:
    """An executor that runs each task synchronously, unless `get_error(task)` returns an exception."""

    def __init__(self, get_error=lambda task: None):
        self.get_error = get_error

    def submit(self, task):
        future = Future()
        future.set_exception(error) if (error := self.get_error(task)) else future.set_result(task())
        return future


def test_results_are_in_input_order(tmp_path):
    problems = [
        random_eq_qp(0),
        make_infeasible(double_integrator(0), 0),
        Problem([[-1]], [0], lb=2),
        create_numbered_problem(3),
    ]
    results = list(solve_many([*problems, PORTFOLIO, tmp_path / "missing.qps"], chunk_size=2, eps_abs=1e-9))
    invalid = "numerical_error"
    assert [r.status for r in results] == ["optimal", "infeasible", invalid, "optimal", "optimal", invalid]
    np.testing.assert_array_equal(results[1].x, flexqp.solve(problems[1], eps_abs=1e-9).x)
    assert "not convex" in str(results[2]) and results[2].x == [2] and "missing.qps" in results[5].error
    assert list(solve_many([])) == []


def test_infinite_stream_has_bounded_read_ahead():
    counter = itertools.count()
    with ThreadPoolExecutor(2) as pool:
        results = solve_many(map(create_numbered_problem, counter), pool, chunk_size=5)
        assert get_problem_numbers(itertools.islice(results, 50)) == list(range(50))
        results.close()
    assert next(counter) <= 50 + 2 * 2 * 5


def test_closing_the_generator_cancels_running_solves():
    nonterminating_settings = {
        "method": "flexqp",
        "policy": "fixed",
        "eps_abs": 1e-300,
        "eps_rel": 0,
        "max_iterations": 2**60,
    }
    futures, pool = [], ThreadPoolExecutor(1)

    class RecordingExecutor:
        def submit(self, task):
            futures.append(pool.submit(task))
            return futures[-1]

    results = solve_many(
        [Problem([[-1]], [0]), random_eq_qp(0, n=300)],
        RecordingExecutor(),
        chunk_size=1,
        time_limit=600,
        **nonterminating_settings,
    )
    next(results)
    results.close()
    pool.shutdown()
    assert futures[1].cancelled() or [result.status for result in futures[1].result()] in ([], ["time_limit"])


def test_stream_error_is_raised_after_preceding_results():
    results = solve_many([*map(create_numbered_problem, range(7)), 3.0, create_numbered_problem(8)], chunk_size=3)
    assert get_problem_numbers(itertools.islice(results, 7)) == list(range(7))
    with pytest.raises(TypeError, match="Problem 7 is a float"):
        next(results)


def test_failed_task_affects_only_one_problem():
    problems = list(map(create_numbered_problem, range(6)))
    executor = InlineExecutor(lambda task: RuntimeError("killed") if problems[4] in task.sources else None)
    results = list(solve_many(problems, executor, chunk_size=3))
    assert get_problem_numbers(results) == [0, 1, 2, 3, 0, 5] and "killed" in results[4].error
    with pytest.raises(BrokenExecutor):
        list(solve_many(problems, InlineExecutor(lambda task: BrokenExecutor())))


def test_workers_need_no_policy_file(tmp_path):
    Policy.default().save(path := tmp_path / "policy.safetensors")
    results = solve_many([create_numbered_problem(1)], policy=path)
    path.unlink()
    assert get_problem_numbers(results) == [1]


def test_progress_goes_to_stderr(capsys):
    list(solve_many([create_numbered_problem(1)] * 3, progress=True))
    output = capsys.readouterr()
    assert "3/3" in output.err and not output.out


@pytest.mark.parametrize(
    "invalid_arguments", [{"executor": 2}, {"chunk_size": 0}, {"eps": 1}, {"policy": "best"}, {"problems": "a"}]
)
def test_invalid_arguments_raise_immediately(invalid_arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(invalid_arguments))):
        solve_many(**{"problems": []} | invalid_arguments)


def test_dask_worker_failure_loses_no_result():
    from distributed import Client, LocalCluster

    problems = [random_eq_qp(seed, n=10) if seed % 3 else double_integrator(seed) for seed in range(90)]
    expected = [flexqp.solve(problem).x for problem in problems]
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        initial_pids = list(client.run(os.getpid).values())
        results = solve_many(problems, client, chunk_size=3, max_pending=12)
        actual = list(itertools.islice(results, 10))
        os.kill(initial_pids[0], signal.SIGSTOP)  # The worker then has pending tasks when it is killed.
        threading.Timer(0.5, os.kill, (initial_pids[0], signal.SIGKILL)).start()
        actual += results
        assert initial_pids[0] not in client.run(os.getpid).values()
    np.testing.assert_array_equal(np.concatenate([result.x for result in actual]), np.concatenate(expected))


@pytest.fixture
def directory(tmp_path):
    for name, k in (("b.json", 2), ("a.json", 1)):
        flexqp.write(create_numbered_problem(k), tmp_path / name)
    (tmp_path / "notes.txt").write_text("not a problem")
    return tmp_path


def test_cli_accepts_files_and_directories(directory):
    (directory / "c.mps").write_text("ROWZ\n")
    invocation = run_cli("solve", BAKERY, directory)
    assert [line.split()[1] for line in invocation.stdout.splitlines()] == ["infeasible", "optimal", "optimal", "error"]
    assert (invocation.exit_code, invocation.stderr) == (3, "1 infeasible, 2 optimal, 1 error\n")
    assert run_cli("solve", directory).exit_code == 2


def test_cli_output_directory_may_be_the_input_directory(directory):
    for _ in range(2):
        invocation = run_cli("solve", directory, "--json", "--output", directory, "--jobs", 1)
        assert [round(parse_strict_json(line)["x"][0]) for line in invocation.stdout.splitlines()] == [
            1,
            2,
        ] and invocation.exit_code == 0
    assert json.loads((directory / "b.json.result.json").read_text())["file"] == str(directory / "b.json")
    assert flexqp.read(directory / "b.json").q == [-2]
    collision = run_cli("solve", directory / "a.json", directory, "-o", directory)
    assert collision.exit_code == 2 and "same name" in collision.stderr


def test_cli_saves_plots(directory):
    assert run_cli("solve", BAKERY, "--plot", directory / "one.svg").exit_code == 3
    assert "oven_hours" in (directory / "one.svg").read_text()
    assert run_cli("solve", directory / "a.json", directory / "gone.json", "--plot", directory / "all").exit_code == 2
    assert [path.name for path in (directory / "all").iterdir()] == ["a.json.png"]
    assert "must be a directory" in run_cli("solve", BAKERY, "--plot", directory / "a.json").stderr
