"""The device path, on a GPU if JAX has one and on its CPU back end if not."""

import jax
import numpy as np
import pytest
from test_batch import assert_all_optimal, stack_arguments

import flexqp
from flexqp.batch import gpu, solve
from flexqp.families import make_infeasible, portfolio, random_eq_qp, svm

DEVICE = jax.devices()[0]
PROBLEMS = [make_infeasible(random_eq_qp(seed, n=10), seed) for seed in range(16)]
FEASIBLE = [p.replace(h=p.h + np.r_[np.zeros(5), np.full(3, 100.0)]) for p in PROBLEMS]


def test_dense_batch_converges_on_the_device():
    results = flexqp.solve_batch(**stack_arguments(FEASIBLE), device=DEVICE)
    assert_all_optimal(FEASIBLE, results)
    assert results.stragglers.size <= 2 and not jax.config.jax_enable_x64


def test_results_match_the_cpu_in_every_chunk(monkeypatch):
    arguments = stack_arguments([*PROBLEMS[:5], *FEASIBLE, *FEASIBLE[:10]]) | {"offset": np.arange(31.0)}
    arguments["penalty_ineq"] = np.where(np.arange(31) < 2, 0.5, np.inf)[:, None]
    arguments["q"][6, 0] = np.nan
    arguments["P"][7] *= -1
    arguments["P"][20] = arguments["G"][20] = 0.0
    arguments["h"][20] = 1.0
    monkeypatch.setattr(gpu, "_CHUNK_BYTES", 500_000)
    actual, expected = (flexqp.solve_batch(**arguments, device=device) for device in (DEVICE, "cpu"))
    assert list(actual.status) == list(expected.status) and actual.errors == expected.errors
    assert set(actual.status) == {"optimal", "infeasible", "unbounded", "numerical_error"}
    np.testing.assert_allclose(actual.x, expected.x, atol=1e-5)
    np.testing.assert_allclose(actual.objective, expected.objective, atol=1e-5)
    assert {2, 3, 4, 6, 7, 20} <= set(actual.stragglers) and actual.stragglers.size <= 9


@pytest.mark.parametrize("problem", [svm(0, m=100), portfolio(0, n=100, k=5)], ids=["on variables", "on rows"])
def test_conjugate_gradients(problem):
    results = flexqp.solve_batch(**problem.fields(), device=DEVICE, kkt="cg", eps_abs=1e-6, eps_rel=1e-6)
    assert_all_optimal([problem], results)
    assert results.stragglers.size == 0


@pytest.mark.parametrize("is_large", [False, True])
def test_host_continues_from_an_inaccurate_iterate(monkeypatch, is_large):
    monkeypatch.setattr(gpu, "_TOLERANCE_FACTOR", 1e9)
    monkeypatch.setattr(solve, "_MAX_COMPILED_SOLVE_WORK", 1.0 if is_large else solve._MAX_COMPILED_SOLVE_WORK)
    results = flexqp.solve_batch(**stack_arguments(FEASIBLE), device=DEVICE)
    assert_all_optimal(FEASIBLE, results)
    assert results.stragglers.size >= 8


@pytest.mark.parametrize(
    "limit, status", [({"max_iterations": 1, "method": "flexqp"}, "iteration_limit"), ({"time_limit": 0}, "time_limit")]
)
def test_limits(limit, status):
    assert set(flexqp.solve_batch(**stack_arguments(FEASIBLE), device=DEVICE, **limit).status) == {status}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="There is a GPU.")
def test_missing_gpu_warns():
    with pytest.warns(RuntimeWarning, match="no GPU"):
        assert_all_optimal(FEASIBLE, flexqp.solve_batch(**stack_arguments(FEASIBLE), device="gpu"))


@pytest.mark.parametrize("invalid_options", [{"policy": "fixed"}, {"method": "interior"}, {"device": 0}])
def test_unsupported_options_raise(invalid_options):
    with pytest.raises(ValueError, match="device"):
        flexqp.solve_batch(np.eye(2), np.ones(2), **{"device": DEVICE} | invalid_options)
