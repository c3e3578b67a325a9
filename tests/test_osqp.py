"""The OSQP drop-in, compared with OSQP and run under OSQP's own tests."""

import importlib.util
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import osqp as upstream
import pytest
import scipy.sparse as sp

import flexqp
from benchmarks.upstream_tests import run_test_files
from flexqp.interop import osqp

ACCURATE_SETTINGS = {"eps_abs": 1e-9, "eps_rel": 1e-9, "verbose": False}
UPSTREAM_TEST_DIRECTORY = Path(upstream.__file__).parent / "tests"
UPSTREAM_TEST_FILES = ("basic", "dual_infeasibility", "feasibility", "non_convex", "polishing", "primal_infeasibility")
UPSTREAM_TEST_FILES += ("unconstrained", "update_matrices", "warm_start")
IMPLEMENTATION_SPECIFIC_TESTS = {
    "test_update_max_iter",  # That 80 iterations are too few.
    "test_update_check_termination",  # That iterations continue after convergence.
    "test_dual_infeasible_lp",  # One ray among many.
    "test_primal_infeasible_problem",  # One certificate among many.
    "test_non_convex_big_sigma",  # That a large sigma hides an indefinite P from the set-up.
}


@pytest.mark.skipif(not importlib.util.find_spec("osqp.tests"), reason="This OSQP ships no tests.")
def test_upstream_test_suite(monkeypatch):
    monkeypatch.setattr(upstream, "OSQP", osqp.OSQP)
    monkeypatch.setattr(upstream, "OSQPException", osqp.OSQPException)
    outcomes = run_test_files([UPSTREAM_TEST_DIRECTORY / f"{name}_test.py" for name in UPSTREAM_TEST_FILES])
    assert {name.split("[")[0].split("::")[-1] for name in outcomes.failed} <= IMPLEMENTATION_SPECIFIC_TESTS
    assert len(outcomes.passed) >= 25


def create_data(seed=0, n=6, m=9):
    rng = np.random.default_rng(seed)
    root = sp.random(n, n, 0.4, random_state=rng)
    A = sp.csc_matrix(sp.random(m, n, 0.5, random_state=rng) + sp.eye(m, n))
    return sp.csc_matrix(root.T @ root + sp.eye(n)), 3 * rng.standard_normal(n), A, -rng.random(m), rng.random(m)


def run_update_sequence(module, P, q, A, l, u):
    """Yield the solution and a gradient after each kind of update."""
    model = module.OSQP()
    model.setup(P.copy(), q, A.copy(), l, u, **ACCURATE_SETTINGS)
    upper = sp.triu(P, format="csc")
    updates = [{}, {"q": -q}, {"l": np.where(l < -0.5, -1e30, l)}, {"l": 2 * l, "u": np.where(u > 0.5, np.inf, u)}]
    updates += [{"Px": 2 * upper.data}, {"Px": np.array([9.0]), "Px_idx": np.array([upper.nnz - 1])}]
    updates += [{"Ax": np.array([0.0, -2.0]), "Ax_idx": np.array([4, 1])}, {"Px": upper.data, "Ax": -A.data, "q": q}]
    for update in updates:
        model.update(**update)
        result = model.solve(raise_error=True)
        model.adjoint_derivative_compute(dx=np.cos(q), dy=np.zeros(l.size))
        yield np.r_[result.x, result.y, result.info.obj_val, model.adjoint_derivative_get_vec()[0]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("convert_hessian", [lambda P: P, lambda P: sp.triu(P, format="csc")], ids=["full", "triangle"])
def test_updates_match_upstream(seed, convert_hessian):
    P, *constraints = create_data(seed)
    np.testing.assert_allclose(
        *(list(run_update_sequence(module, convert_hessian(P), *constraints)) for module in (osqp, upstream)), atol=1e-4
    )


def test_matrix_gradients_match_upstream():
    gradients = []
    for module in (osqp, upstream):
        P, q, *constraints = create_data()
        (model := module.OSQP()).setup(sp.triu(P, format="csc"), q, *constraints, **ACCURATE_SETTINGS)
        model.solve(raise_error=True)
        model.adjoint_derivative_compute(dx=np.cos(q))
        parts = *model.adjoint_derivative_get_mat(), *model.adjoint_derivative_get_vec()
        gradients.append(np.concatenate(parts, axis=None))
    np.testing.assert_allclose(*gradients, atol=1e-4)


def test_version_0_6_arguments(capsys):
    model = osqp.OSQP()
    model.setup(P=sp.eye(2), A=sp.coo_matrix([[1, 1]]), l=[2], polish=True, warm_start=False, linsys_solver="qdldl")
    model.update(Px=[2, 2], Px_idx=np.array([]), Ax=None)
    result = model.solve()
    assert (result.info.status, result.info.status_polish) == ("solved", 1) and "solved" in capsys.readouterr().out
    assert result.x == pytest.approx([1, 1]) and max(result.info.pri_res, result.info.dua_res) < 1e-7
    assert osqp.solve(q=[1.0], A=[[1.0]], l=[3.0], **ACCURATE_SETTINGS).x == pytest.approx([3])


def test_infeasible_problem_returns_least_violation_point():
    model = osqp.OSQP()
    model.setup(sp.eye(1), None, sp.csc_matrix([[1.0], [1], [1]]), [1, 1, -np.inf], [np.inf, np.inf, 0], verbose=False)
    result = model.solve()
    assert (result.info.status, result.info.status_val) == (
        "primal infeasible",
        upstream.constant("OSQP_PRIMAL_INFEASIBLE"),
    )
    assert result.x == pytest.approx([1], abs=1e-3) and result.prim_inf_cert.sum() == pytest.approx(0, abs=1e-6)
    with pytest.raises(osqp.OSQPException, match="Infeasible") as raised:
        model.solve(raise_error=True)
    assert raised.value == osqp.SolverStatus.OSQP_PRIMAL_INFEASIBLE


def test_codes_and_settings_match_upstream():
    for name in ("SolverStatus", "SolverError"):
        assert {c.name: c.value for c in getattr(osqp, name)} == {c.name: c.value for c in getattr(upstream, name)}
    (upstream_model := upstream.OSQP()).setup(*create_data(), verbose=False)
    defaults = {
        name: getattr(upstream_model.settings, name) for name in vars(type(upstream_model.settings)) if name[0] != "_"
    }
    (model := osqp.OSQP()).setup(*create_data(), **defaults)
    assert vars(model.solve().info).keys() >= {
        name for name in vars(upstream_model.solve(False).info) if name[0] != "_"
    }
    model.warm_start(np.zeros(6), np.zeros(9))
    model.update_settings(max_iter=1, eps_abs=1e-9, eps_rel=1e-9)
    assert model.solve().info.status == "maximum iterations reached"


def test_invalid_update_raises_and_preserves_the_problem():
    model = osqp.OSQP()
    with pytest.raises(osqp.OSQPException, match="Call setup first"):
        model.solve()
    with pytest.raises(ValueError, match=r"Unrecognized settings \['rhoo'\]"):
        model.setup(*create_data(), rhoo=1)
    model.setup(*create_data(), **ACCURATE_SETTINGS)
    expected = model.solve().x
    invalid_updates = [
        ({"l": np.full(9, 5.0)}, r"l\[0\] = 5.0 is above u\[0\]"),
        ({"Px": [-50.0], "Px_idx": [0]}, "not convex"),
    ]
    invalid_updates += [
        ({"Ax": [1.0], "Ax_idx": [99]}, "Ax_idx must be"),
        ({"Ax": [np.nan], "Ax_idx": [0]}, r"A\[0, 0\] is NaN"),
    ]
    for update, message in invalid_updates:
        with pytest.raises(osqp.OSQPException, match=message):
            model.update(q=np.zeros(6), **update)
    model.update(Ax=create_data()[2].data[1:2], Ax_idx=[1], Px=create_data()[0].data[:1], Px_idx=[0])
    np.testing.assert_allclose(model.solve().x, expected, atol=1e-7)
    with pytest.raises(NotImplementedError, match="unsupported"):
        model.codegen("output_directory")


@pytest.mark.parametrize("sparse_type", [sp.csc_matrix, sp.csc_array])
def test_updates_of_unsorted_matrices_match_upstream(sparse_type):
    solutions = []
    for module in (osqp, upstream):
        P = sparse_type(([2.0, 3.0, 1.0], np.int32([0, 1, 0]), np.int32([0, 1, 3])))
        A = sparse_type(([3.0, 1.0, 4.0, 2.0], np.int32([1, 0, 1, 0]), np.int32([0, 2, 4])))
        model = module.OSQP()
        with warnings.catch_warnings(action="ignore"):
            model.setup(P, np.ones(2), A, np.array([5.0, 0]), np.array([5.0, 30]), **ACCURATE_SETTINGS)
        model.update(Px=2 * P.data, Ax=2 * A.data)
        solutions.append(model.solve(raise_error=True).x)
    np.testing.assert_allclose(*solutions, atol=1e-6)


def test_duplicate_entries_keep_their_indices():
    model, A = osqp.OSQP(), sp.csc_matrix(([1.0, 1.0, 1.0], [0, 0, 1], [0, 2, 3]))
    model.setup(sp.eye(2), np.zeros(2), A, np.full(2, 4.0), np.full(2, 4.0), **ACCURATE_SETTINGS)
    model.update(Ax=[3.0], Ax_idx=[1])
    np.testing.assert_allclose(model.solve().x, [1, 4], atol=1e-6)


@pytest.mark.parametrize("right_hand_side, polish_status", [(0.666667, -1), (0.666666, 1)])
def test_polishing_does_not_change_the_status(right_hand_side, polish_status):
    A, b = sp.csc_matrix([[1.0, 0], [0, 1], [1, 1]]), np.array([0.333333, 0.333333, right_hand_side])
    result = osqp.solve(sp.eye(2), np.zeros(2), A, b, b, polishing=True, verbose=False)
    assert (result.info.status, result.info.status_polish) == ("solved", polish_status)
    np.testing.assert_allclose(result.x, b[:2], atol=1e-8 if polish_status == 1 else 2e-3)


@pytest.mark.parametrize("threshold, status", [(5e-3, "solved inaccurate"), (1.0, "unsolved")])
def test_solved_inaccurate_requires_verification(monkeypatch, threshold, status):
    solve = flexqp.Solver.solve

    def fail_below_threshold(solver):
        result = solve(solver)
        return replace(result, status=flexqp.Status.inaccurate) if solver.settings.eps_abs < threshold else result

    monkeypatch.setattr(flexqp.Solver, "solve", fail_below_threshold)
    model = osqp.OSQP()
    model.setup(*create_data(), verbose=False)
    assert model.solve().info.status == status
    with pytest.raises(ValueError, match='require the status "solved"'):
        model.adjoint_derivative_compute(dx=np.ones(6))


@pytest.mark.parametrize("settings", [{}, {"cg_preconditioner": None}, {"solver_type": "direct"}])
def test_public_attributes_match_upstream(settings):
    model, upstream_model = osqp.OSQP(), upstream.OSQP()
    for each in (model, upstream_model):
        each.setup(*create_data(), verbose=False)
        each.update_settings(**settings)
    assert {name for name in dir(upstream_model) if name[0] != "_"} - set(dir(model)) == {"ext", "raises_error"}
    assert model.solver_type == upstream_model.solver_type
    assert model.cg_preconditioner == upstream_model.cg_preconditioner
    assert model.capabilities | 4 == upstream_model.capabilities  # All but code generation.


def test_update_settings_takes_effect_and_keeps_the_data():
    P, q, A, l, u = create_data()
    model = osqp.OSQP()
    model.setup(P, q, A, l, u, verbose=False)
    model.update(q=-q)
    model.update_settings(time_limit=1e-12)
    assert model.solve().info.status == "run time limit reached"
    model.update_settings(time_limit=0, **ACCURATE_SETTINGS)
    np.testing.assert_allclose(model.solve().x, osqp.solve(P, -q, A, l, u, **ACCURATE_SETTINGS).x, atol=1e-7)
