import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import flexqp
from flexqp.cli import app
from flexqp.cli.solve import EXIT_CODES

ROOT = Path(__file__).parents[1]
PORTFOLIO, BAKERY = ROOT / "examples" / "portfolio.json", ROOT / "examples" / "bakery.qps"


def run_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(flexqp.__file__).parents[1])}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True)


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def file(tmp_path):
    """Write a problem: the maximum of -x²/2 + 3x + 1000 with x <= 2 is 1004."""
    fields = {"P": [[-1]], "q": [3], "ub": 2, "offset": 1000, "maximize": True, "names": {"variables": ["[bold]größe"]}}
    (tmp_path / "p.json").write_text(json.dumps(fields))
    return tmp_path / "p.json"


def test_summary(file):
    outcome = run_cli("solve", file)
    lines = dict(line.split(maxsplit=1) for line in outcome.stdout.splitlines() if line)
    assert (outcome.exit_code, outcome.stderr, lines["status"]) == (0, "", "optimal")
    assert (float(lines["objective"]), float(lines["[bold]größe"])) == pytest.approx((1004, 2))


def test_a_name_that_cannot_be_encoded(tmp_path):
    (tmp_path / "p.json").write_text('{"q": [1], "lb": 0, "names": {"variables": ["a\\ud800"]}}')
    assert "a\\ud800" in run_cli("solve", tmp_path / "p.json").stdout


def test_the_log_does_not_corrupt_json_output(file, tmp_path):
    outcome = run_cli("solve", file, "--json", "--verbose", "--output", tmp_path / "out.json")
    document = parse_strict_json(outcome.stdout)
    assert (document["status"], document["objective"], document["x"]) == (
        "optimal",
        pytest.approx(1004),
        pytest.approx([2]),
    )
    assert "iterations" in outcome.stderr
    assert (tmp_path / "out.json").read_text() == outcome.stdout


def test_infeasible_names_the_conflict():
    outcome = run_cli("solve", BAKERY)
    assert outcome.exit_code == 3
    assert outcome.stdout.splitlines()[:2] == ["Infeasible. To make it feasible, relax:", "  cake_orders by 0.666667"]
    assert "oven_hours" in outcome.stdout and "flour_kg" not in outcome.stdout
    weights = parse_strict_json(run_cli("solve", BAKERY, "--json").stdout)["certificate"]["y_ineq"]
    np.testing.assert_allclose(weights, [2 / 3, 0, -1 / 3, -1], atol=1e-5)


def test_control_characters_never_reach_the_terminal(tmp_path):
    name = "\x1b[2J\x9b\r\x07\u202e"
    names = {"variables": [name], "ineq": [name + "1"], "eq": [name + "2"]}
    infeasible = {"q": [0], "G": [[1]], "h": [1], "A": [[1]], "b": [3], "lb": 2, "names": names}
    documents = [infeasible, {"q": [1], "names": {"variables": [name]}}, {"q": [1], name: 0}]
    paths = [tmp_path / f"{name}{index}.json" for index in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(json.dumps(document))
    for arguments in (*([path] for path in paths), [tmp_path], [tmp_path, "--json"], [tmp_path / f"{name}.json"]):
        outcome = run_cli("solve", *arguments)
        text = (outcome.stdout_bytes + outcome.stderr_bytes).decode()
        assert "[2J" in text and text.replace("\n", "").isprintable()


def test_unbounded(tmp_path):
    (tmp_path / "p.json").write_text('{"q": [-1], "lb": 0}')
    outcome = run_cli("solve", tmp_path / "p.json", "--json")
    assert outcome.exit_code == 4 and parse_strict_json(outcome.stdout)["ray"][0] > 0


@pytest.mark.parametrize(
    ("options", "code", "status"),
    [
        (["--max-iterations", 1], 6, "iteration_limit"),
        (["--time-limit", 0], 7, "time_limit"),
        (["--policy", "adaptive", "--kkt", "sparse", "--eps-abs", 1e-4, "--eps-rel", 0], 0, "optimal"),
    ],
)
def test_settings_reach_the_solver(options, code, status):
    outcome = run_cli("solve", PORTFOLIO, "--json", *options)
    assert (outcome.exit_code, parse_strict_json(outcome.stdout)["status"]) == (code, status)


def test_method():
    assert (
        parse_strict_json(run_cli("solve", PORTFOLIO, "--json", "--method", "interior").stdout)["method"] == "interior"
    )


def test_version():
    assert run_cli("--version").stdout.startswith("flexqp ")


def test_each_status_has_its_own_exit_code():
    assert len({EXIT_CODES[status] for status in flexqp.Status} - {1, 2}) == len(flexqp.Status)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "missing.json: No such file"),
        (["bad.mps"], "bad.mps: line 1"),
        (["saddle.json"], "not convex"),
        (["p.json", "--eps-abs", "nan"], "eps_abs"),
        (["p.json", "--method", "simplex"], "one of auto"),
        (["p.json", "--policy", "missing"], "missing"),
        (["p.json", "--policy", "bad.mps"], "bad.mps"),
        (["p.json", "-o", "./p.json"], "the problem file itself"),
        (["p.json", "-o", "bad.mps"], "writes JSON"),
        (["p.json", "-o", "missing/out.json"], "no directory missing"),
        (["p.json", "-o", "."], "is a directory"),
    ],
)
def test_errors_take_one_line_and_change_no_file(file, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("bad.mps").write_text("ROWZ\n")
    Path("saddle.json").write_text('{"P": [[1, 0], [0, -1]], "q": [0, 0]}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    outcome = run_cli("solve", *arguments)
    assert (outcome.exit_code, outcome.stdout, len(outcome.stderr.splitlines())) == (2, "", 1)
    assert message in outcome.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_result_is_printed_when_the_disk_is_full(file, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    outcome = run_cli("solve", file, "--json", "-o", tmp_path / "out.json")
    assert (outcome.exit_code, parse_strict_json(outcome.stdout)["status"]) == (2, "optimal")
    assert "out.json: No space" in outcome.stderr and list(tmp_path.iterdir()) == [file]


def test_solve_imports_no_optional_package(file):
    outcome = run_python("-X", "importtime", "-m", "flexqp", "solve", file)
    imported = {line.split("|")[-1].strip() for line in outcome.stderr.splitlines()}
    assert "optimal" in outcome.stdout and "numba" in imported
    assert imported.isdisjoint({"jax", "casadi", "matplotlib", "pandas", "scipy.optimize", "scipy.io", "rich"})
