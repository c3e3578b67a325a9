"""Exported QP solvers, built with a C compiler and compared with `Solver`."""

import functools
import json
import re
import runpy

import numpy as np
import pytest
import scipy.sparse as sp
from export_tools import (
    BASELINE_TARGET,
    STRICT_FLAGS,
    TARGETS,
    TESTS,
    VALGRIND,
    Export,
    build_program,
    format_arrays,
    get_results,
    require_tools,
    run_command,
    run_script,
)
from typer.testing import CliRunner

import flexqp
from benchmarks.__main__ import main as run_benchmark
from benchmarks.check import Solution, StackedQP
from benchmarks.suites import export as export_suite
from flexqp.cli import app
from flexqp.codegen import error_codes, qp_interface
from flexqp.data.solution_layout import METHOD_NAMES
from flexqp.policy.decision import STEP_COUNT_FACTOR

FIELDS = "P A G q b h_lower h lb ub penalty_eq penalty_ineq priority_eq priority_ineq offset".split()
REPLAY_SOURCE = TESTS / "c" / "replay_qp.c"


def create_problem(is_sparse):
    """Return a feasible problem. The last two rows of G are equal, and the last variable is in no row."""
    rng = np.random.default_rng(1)
    n, p, m, density = (150, 20, 130, 0.02) if is_sparse else (8, 2, 10, 1.0)
    factor, A, G = (rng.normal(size=(k, n)) * (rng.random((k, n)) < density) + np.eye(k, n) for k in (n, p, m))
    A[:, -1] = G[:, -1] = 0.0
    G[-1], x = G[-2], rng.normal(size=n)
    convert = sp.csc_matrix if is_sparse else np.asarray
    P = factor.T @ factor + 0.1 * np.eye(n)
    arguments = convert(P), rng.normal(size=n), convert(G), G @ x + rng.random(m), convert(A), A @ x
    return flexqp.Problem(*arguments, x - 2.0, x + 2.0, offset=1.5)


def transform_entries(M, function):
    """Return a matrix with the pattern of M, stored zeros included."""
    if sp.issparse(M):
        return sp.csc_matrix((function(M.data), M.indices, M.indptr), M.shape)
    return function(M) * (M != 0.0)


def generate_updates(problem, seed=0):
    """Return (changes, expected status) pairs that change every field, and reach every status with evidence."""
    rng, (n, p, m) = np.random.default_rng(seed), problem.sizes
    conflicting_lower = np.r_[np.full(m - 1, -np.inf), problem.h[-2] + 1.0]
    conflict = {"h_lower": conflicting_lower, "h": np.r_[problem.h[:-1], np.inf]}
    ranked = {"priority_ineq": np.r_[rng.uniform(1, 5, m - 1), np.inf], "priority_eq": np.full(p, 3.0)}
    soft = {"penalty_ineq": rng.uniform(1, 5, m), "penalty_eq": np.full(p, 20.0)}
    hard = {"penalty_ineq": np.full(m, np.inf), "penalty_eq": np.full(p, 1e20), "h_lower": np.full(m, -1e30)}
    perturbed = {
        name: transform_entries(getattr(problem, name), lambda values: values * rng.uniform(0.99, 1.01, values.shape))
        for name in "AG"
    }
    linear = {"P": transform_entries(problem.P, np.zeros_like), "q": np.r_[problem.q[:-1], -1.0]}
    return [
        ({}, "optimal"),
        ({"q": problem.q + rng.normal(size=n), "offset": -2.0}, "optimal"),
        ({"b": problem.b + 0.01, "lb": problem.lb - 1.0, "ub": problem.ub + 1.0}, "optimal"),
        (conflict, "infeasible"),
        (ranked, "infeasible"),
        (soft, "optimal"),
        (hard | {"h": problem.h + 0.1} | perturbed, "optimal"),
        (linear, "optimal"),
        ({"ub": np.r_[problem.ub[:-1], np.inf]}, "unbounded"),
        ({"P": 2.0 * problem.P}, "optimal"),
    ]


def format_update(**changes):
    values = (changes.get(name) for name in FIELDS)
    return "update " + format_arrays(value.data if sp.issparse(value) else value for value in values)


def create_script(updates):
    return ["init", *(line for changes, _ in updates for line in (format_update(**changes), "solve"))]


def check_evidence(problem, reply):
    """Verify the status from the problem's data alone."""
    qp, x = StackedQP(problem), np.array(reply["x"])
    violations = qp.compute_violations(x)[: -problem.n]
    np.testing.assert_allclose(reply["violation_eq"] + reply["violation_ineq"], violations, atol=1e-9)
    assert reply["violation"][0] == pytest.approx(violations.sum(), abs=1e-8)
    assert reply["objective"][0] == pytest.approx(qp.compute_objective(x) + problem.offset)
    assert ("ray" in reply, "certificate_eq" in reply) == tuple(
        reply["status"] == s for s in ("unbounded", "infeasible")
    )
    if reply["status"] == "infeasible":
        y = np.array(reply["certificate_eq"] + reply["certificate_ineq"] + reply["certificate_bound"])
        assert abs(qp.C.T @ y).max() < 1e-10 and qp.u[y > 0] @ y[y > 0] + qp.l[y < 0] @ y[y < 0] < -1e-6
    elif reply["status"] == "unbounded":
        ray = np.array(reply["ray"])
        assert qp.q @ ray < 0.0 and abs(qp.P @ ray).max() < 1e-10 and qp.compute_violations(x + 1e3 * ray).max() < 1e-6
    else:
        solution = Solution(x, np.array(reply["y_eq"] + reply["y_ineq"] + reply["y_bound"]))
        residuals = qp.compute_residuals(solution)
        assert residuals["dual"] < 1e-6
        assert np.isfinite(problem.penalty_ineq).any() or qp.validate_solution(solution) == ""


def compare_with_python(problem, updates, replies, is_same_machine_code=False, **settings):
    solver = flexqp.Solver(problem, **settings)
    for (changes, expected_status), reply in zip(updates, get_results(replies), strict=True):
        solver.update(**changes)
        expected = solver.solve()
        assert reply["status"] == expected.status == expected_status
        check_evidence(solver.problem, reply)
        if expected_status != "unbounded":
            np.testing.assert_allclose(reply["x"], expected.x, atol=1e-5)
        if is_same_machine_code:
            counts = METHOD_NAMES[reply["method"]], reply["iterations"], reply["factorizations"]
            assert counts == (expected.method, expected.iterations, expected.factorizations)


@pytest.fixture(scope="module")
def get_export(tmp_path_factory):
    @functools.cache
    def create_export(kind, target="host", cpu=None, **settings):
        problem, directory = create_problem(kind == "sparse"), tmp_path_factory.mktemp("export")
        return Export(problem, directory, REPLAY_SOURCE, target=target, cpu=cpu, **settings)

    return create_export


@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_status_agrees_with_python(get_export, kind, target):
    export = get_export(kind, *target)
    updates = generate_updates(export.subject)
    compare_with_python(export.subject, updates, export.run(create_script(updates)))


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_valgrind_finds_no_error(get_export, kind):
    export = get_export(kind, BASELINE_TARGET)
    script = create_script(generate_updates(export.subject))
    assert len(get_results(run_script((*VALGRIND, *export.command), script, export.directory)[0])) == len(script) // 2


def test_two_workspaces_run_in_two_threads(get_export):
    export = get_export("sparse", BASELINE_TARGET)
    script = 5 * create_script(generate_updates(export.subject))
    assert run_script(export.command, script, export.directory, thread_count=2) == 2 * [export.run(script)]


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_the_workspace_suffices_for_a_long_random_sequence(get_export, kind):
    export, rng = get_export(kind, BASELINE_TARGET), np.random.default_rng(0)
    updates = [
        update for seed in range(40 if kind == "dense" else 8) for update in generate_updates(export.subject, seed)
    ]
    script = create_script([updates[k] for k in rng.permutation(len(updates))])
    replies = export.run(["fill", *script, "usage"])
    assert {reply["status"] for reply in get_results(replies)} >= {"optimal", "infeasible", "unbounded"}
    assert replies[-1]["usage"] < 0.85  # The rest is the margin for other data.


def test_a_trained_policy_takes_the_same_steps_as_in_python(get_export):
    tensors, rng = flexqp.Policy.default().tensors, np.random.default_rng(0)
    tensors["schedule.head"][STEP_COUNT_FACTOR, -1] -= 1.0  # Shorter rounds, so that the step count differs.
    policy = flexqp.Policy({name: value * rng.uniform(0.7, 1.3, value.shape) for name, value in tensors.items()})
    export = get_export("sparse", policy=policy)
    updates = generate_updates(export.subject)[:3]
    replies = export.run(create_script(updates))
    compare_with_python(export.subject, updates, replies, is_same_machine_code=True, policy=policy)
    assert get_results(replies)[0]["iterations"] != flexqp.solve(export.subject, policy="default").iterations


def test_bad_data_gives_an_error_code_and_changes_nothing(get_export):
    export = get_export("dense", BASELINE_TARGET)
    problem, (n, p, m) = export.subject, export.subject.sizes
    valid = {"b": problem.b + 1.0}  # It must not be applied either.
    cases = [
        ({"q": np.full(n, np.nan)}, error_codes.NOT_FINITE),
        ({"offset": np.inf}, error_codes.NOT_FINITE),
        ({"G": np.full((m, n), np.inf)}, error_codes.NOT_FINITE),
        ({"lb": problem.ub + 1.0}, error_codes.INVALID_BOUNDS),
        ({"h": np.full(m, np.nan)}, error_codes.INVALID_BOUNDS),
        ({"b": np.full(p, np.inf)}, error_codes.INVALID_BOUNDS),
        ({"priority_eq": np.zeros(p)}, error_codes.NOT_POSITIVE),
        ({"P": np.triu(problem.P)}, error_codes.NOT_SYMMETRIC),
        ({"P": -problem.P}, error_codes.NOT_CONVEX),
    ]
    commands = [(format_update(**valid | changes), code) for changes, code in cases] + [
        ("warm_start " + format_arrays([np.full(n, np.nan)]), error_codes.NOT_FINITE),
        ("limit 1 0", error_codes.NOT_POSITIVE),
        ("solve_without_result", error_codes.NULL_ARGUMENT),
        ("update_without_data", error_codes.NULL_ARGUMENT),
        ("start_without_workspace", error_codes.NULL_ARGUMENT),
    ]
    replies = export.run(["init", *(line for command, _ in commands for line in (command, "solve"))])
    assert [reply["error"] for reply in replies[1::2]] == [code for _, code in commands]
    for reply in replies[2::2]:
        assert reply["status"] == "optimal"
        check_evidence(problem, reply)


def test_a_workspace_is_unusable_before_init_and_after_a_move(get_export):
    replies = get_export("dense", BASELINE_TARGET).run(["fill", "solve", "init", "move", "solve", "init", "solve"])
    assert [replies[k]["error"] for k in (1, 4)] == 2 * [error_codes.NOT_INITIALIZED]
    assert replies[-1]["status"] == "optimal"


def test_warm_start_and_iteration_limit(get_export):
    export = get_export("sparse", BASELINE_TARGET)
    solution = flexqp.solve(export.subject)
    warm_start = "warm_start " + format_arrays([solution.x, solution.y_eq, solution.y_ineq, solution.y_bound])
    script = ["init", "solve", "warm_start", "solve", "init", warm_start, "solve", "init", "limit 1 2", "solve"]
    first, cold, warm, limited = get_results(export.run(script))
    assert first["status"] == warm["status"] == "optimal"
    assert warm["iterations"] < first["iterations"] == cold["iterations"]
    assert limited["status"] == "iteration_limit" and limited["iterations"] < first["iterations"]


def test_the_object_has_no_global_state_and_calls_only_the_math_library(get_export):
    path = get_export("sparse", BASELINE_TARGET).directory / "solver.o"
    symbols = [line.split()[-2:] for line in run_command("nm", path).splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtRrU")
    assert all(name.startswith("solver_") for kind, name in symbols if kind in "TR")
    assert [name for kind, name in symbols if kind == "U" and re.search("alloc|free|Py|NRT|numba|clock", name)] == []


def test_the_header_gives_the_sparsity_pattern(get_export):
    export = get_export("sparse", BASELINE_TARGET)
    (source := export.directory / "pattern.c").write_text(
        '#include <stdio.h>\n#include "solver.h"\nint main(void) {\n'
        '  for (int j = 0; j <= SOLVER_VARIABLE_COUNT; j++) printf("%d ", solver_G_column_starts[j]);\n'
        '  for (int k = 0; k < SOLVER_G_SIZE; k++) printf("%d ", solver_G_row_indices[k]);\n}\n'
    )
    printed = run_command(*build_program(export.directory, source))
    assert list(map(int, printed.split())) == [*export.subject.G.indptr, *export.subject.G.indices]


def test_an_exhausted_workspace_gives_an_error_code(tmp_path, monkeypatch):
    require_tools("gcc")
    monkeypatch.setattr(qp_interface, "measure_qp_heap", lambda *arguments: 8192)
    problem = flexqp.Problem(np.eye(4), np.ones(4), np.eye(4), np.ones(4))
    flexqp.export(problem, tmp_path, target=BASELINE_TARGET, method="interior", kkt="dense")
    command = (*VALGRIND, *build_program(tmp_path, REPLAY_SOURCE))
    errors = [reply["error"] for reply in run_script(command, 2 * ["init", "solve", "solve"], tmp_path)[0]]
    assert errors[:3] == errors[3:] and errors.count(error_codes.OUT_OF_MEMORY) == 2
    assert errors[2] == error_codes.NOT_INITIALIZED


def test_the_command_exports_a_maximization_with_zeros_in_dense_matrices(tmp_path):
    require_tools("gcc")
    G = np.eye(3, 4)
    problem = flexqp.Problem(-np.eye(4), np.arange(1.0, 5.0), G, np.ones(3), maximize=True, offset=1.0)
    flexqp.write(problem, path := tmp_path / "problem.npz")
    directory = tmp_path / "new" / "generated"
    outcome = CliRunner().invoke(app, ["export", str(path), "-o", str(directory), "--method", "active_set"])
    assert outcome.exit_code == 0, outcome.output
    assert sorted(path.name for path in directory.iterdir()) == ["CMakeLists.txt", "example.c", "solver.h", "solver.o"]
    printed = json.loads(run_command(*build_program(directory, directory / "example.c")))
    assert printed["status"] == "optimal" and printed["x"] == pytest.approx([1, 1, 1, 4])

    script = [
        "init",
        format_update(G=G + 1.0),
        format_update(P=-2.0 * np.eye(4), G=2.0 * G, q=np.full(4, 2.0)),
        "solve",
    ]
    replies = run_script(build_program(directory, REPLAY_SOURCE), script, directory)[0]
    assert replies[1]["error"] == error_codes.OUTSIDE_PATTERN
    assert replies[3]["x"] == pytest.approx([0.5, 0.5, 0.5, 1.0]) and replies[3]["objective"] == pytest.approx([4.25])


def test_the_example_builds_as_c_with_cmake(get_export, tmp_path):
    export = get_export("dense", BASELINE_TARGET)
    run_command("cmake", "-S", export.directory, "-B", tmp_path)
    run_command("cmake", "--build", tmp_path)
    printed = json.loads(run_command(tmp_path / "example"))
    assert printed["status"] == "optimal"
    np.testing.assert_allclose(printed["x"], flexqp.solve(export.subject).x, atol=1e-7)


def test_the_cpp_example_runs_a_closed_loop(tmp_path, monkeypatch):
    require_tools("cmake", "g++")
    example = TESTS.parent / "examples" / "export"
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example / "generate.py"), run_name="__main__")
    flags = f"-DCMAKE_CXX_FLAGS={' '.join(STRICT_FLAGS)}", f"-DGENERATED_DIRECTORY={tmp_path / 'generated'}"
    run_command("cmake", "-S", example, "-B", "build", *flags)
    run_command("cmake", "--build", "build")
    lines = run_command(tmp_path / "build" / "brake").splitlines()
    assert lines[0].startswith("step 0: infeasible") and lines[-1].startswith("step 100: optimal, distance 0.000")


def test_the_benchmark_suite(capsys, monkeypatch):
    require_tools("cc")
    monkeypatch.setattr(export_suite, "LONG_RUN_STEP_COUNT", 200)
    monkeypatch.setattr(export_suite, "OSQP_CONFIGURATIONS", {"vectors": ("vectors", {})})
    run_benchmark(["export", "--only", "small/noise=0.01", "--budget", "0", "--set", "method=flexqp"])
    lines = capsys.readouterr().out.splitlines()
    assert "failed" not in lines[1] and lines[-1].split()[4:6] == ["200", "0"]
