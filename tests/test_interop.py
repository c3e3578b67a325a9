"""Tests that concern all interfaces: examples, benchmarks, float32 data, and the error for a missing extra."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest
import torch

import flexqp
from benchmarks.__main__ import main
from benchmarks.suites import batches, decisions
from flexqp.interop.torch import QPLayer

EXPECTED_OUTPUT = {
    "cvxpy_portfolio.py": ["0.06: optimal", "0.08: infeasible", "by 0.006", "[0.  0.4 0.6]"],
    "osqp_mpc.py": ["step  0: primal infeasible position 0.70, push -0.20", "step 15: solved            position 0.00"],
    "torch_layer.py": ["step 60: loss 0.00000"],
    "jax_layer.py": ["price of overtime: 1.500"],
    "batch.py": ["2000 problems of 62 variables", "cannot brake", "{'optimal': 45}"],
    "pictures.py": ["Saved solve.png"],
}


@pytest.mark.parametrize("name", EXPECTED_OUTPUT)
def test_examples(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
    output = capsys.readouterr().out
    assert [text for text in EXPECTED_OUTPUT[name] if text not in output] == []


@pytest.mark.parametrize(
    "module, package, extra",
    [
        ("interop.cvxpy", "cvxpy", "cvxpy"),
        ("interop.jax", "jax", "jax"),
        ("interop.torch", "torch", "torch"),
        ("batch.gpu", "jax", "jax"),
        ("plots", "matplotlib.collections", "plot"),
    ],
)
def test_missing_extra_names_the_install_command(module, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"flexqp.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install .*\[{extra}\]"):
        importlib.import_module(f"flexqp.{module}")


@pytest.mark.parametrize("values", [(0.6, 0.7), (0.1, 0.2), (33.3, -0.7)])
def test_a_float32_layer_accepts_equalities_that_are_redundant_up_to_rounding(values):
    """The bound x2 >= 0 is active, with the multiplier q2."""
    q = torch.tensor([0.0, 0.0, 2.0], requires_grad=True)
    A, b = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 1, 0]]), torch.tensor([*values, sum(values)])
    result = QPLayer().solve(torch.eye(3), q, -torch.eye(3)[2:], torch.zeros(1), A, b)
    result.y_ineq.sum().backward()
    assert result.status == 0
    torch.testing.assert_close(result.x, torch.tensor([*values, 0.0]))
    torch.testing.assert_close(q.grad, torch.tensor([0.0, 0.0, 1.0]))


def test_submodules_are_imported_lazily():
    assert flexqp.interop.osqp.OSQP().version() and not hasattr(flexqp.interop, "gurobi")


@pytest.mark.parametrize(
    "arguments, last_line",
    [
        (["cvxpy", "--only", "masses/small", "--eps", "1e-8"], "again:"),
        (["dropin", "--only", "svm/small", "--eps", "1e-8"], "again:"),
        (["batches", "--only", "double", "--peers", "daqp"], "double_integrator"),
        (["layers", "--only", "small", "--peers", "none"], "  flexqp.torch"),
        (["decisions", "--only", "biased", "--peers", "none"], "  flexqp smoothing=0.1"),
        (["gpu", "--only", "trial", "--peers", "none"], "  flexqp cpu"),
    ],
)
def test_benchmarks(arguments, last_line, capsys, monkeypatch):
    monkeypatch.setattr(batches, "COUNT", 20)
    for name, value in {"STEP_COUNT": 2, "SEED_COUNT": 1, "SAMPLE_COUNT": 32, "SMOOTHINGS": (0.1,)}.items():
        monkeypatch.setattr(decisions, name, value)
    main([*arguments, "--budget", "0"])
    output = capsys.readouterr().out
    assert output.splitlines()[-1].startswith(last_line) and "[" not in output and "failed" not in output
