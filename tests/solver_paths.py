"""A program that takes every path of the solvers, and fails if one compiles, or loads code in a solve or a step.

It needs a populated kernel cache and a new process. The SQP and control paths are skipped without CasADi.
"""

import contextlib
import importlib.util
import itertools
import pickle

import numpy as np
import scipy.sparse as sp
from numba.core import event

import flexqp
from flexqp._jit.calls import Entry
from flexqp.families import double_integrator, make_infeasible, random_eq_qp
from flexqp.settings import KKT_KINDS, METHODS


@contextlib.contextmanager
def forbid_loading():
    def raise_error(function, *arguments):
        raise AssertionError(f"{function.slot_symbol} was loaded in a solve.")

    original_method, Entry.compile = Entry.compile, raise_error
    yield
    Entry.compile = original_method


def check_status(problem, expected_status, **settings):
    solver = flexqp.Solver(problem, **settings)
    with forbid_loading():
        result = solver.solve()
    assert result.status == expected_status, (problem, settings, result.status)
    return result


def run_qp_paths():
    feasible = random_eq_qp(0, n=10)
    infeasible = make_infeasible(feasible, 0)
    unbounded = flexqp.Problem(sp.diags([1.0, 0.0]), [0.0, -1.0], [[1.0, -1.0]], [1.0])
    for method in METHODS:
        check_status(feasible, "optimal", method=method, time_limit=1e6)
        check_status(infeasible, "infeasible", method=method).explain()
        check_status(infeasible.replace(priority_eq=np.inf), "infeasible", method=method)
        check_status(unbounded, "unbounded", method=method)
    problems = double_integrator(0), random_eq_qp(0, n=100)
    for problem, kkt in itertools.product(problems, KKT_KINDS):
        result = check_status(problem, "optimal", kkt=kkt)
        np.testing.assert_allclose(problem.A @ result.x, problem.b, atol=1e-5)
    for policy in ("default", "adaptive", "fixed"):
        solver = pickle.loads(pickle.dumps(flexqp.Solver(problem := problems[0], policy=policy, max_iterations=1000)))
        with forbid_loading():
            solver.warm_start(solver.solve())
            for changes in ({"b": problem.b / 2}, {"P": 2 * problem.P, "A": problem.A}, {"b": 1e3 * problem.b}):
                solver.update(**changes)
                solver.solve()
    assert flexqp.solve_qp(np.eye(2), np.ones(2), lb=0.0).status == "optimal"
    assert flexqp.find_conflict(infeasible).explain()


def run_batch_paths():
    q = np.random.default_rng(0).standard_normal((4, 2))
    q.flags.writeable = False
    for P in (np.eye(2), np.tile(np.eye(2), (4, 1, 1)), 4 * [sp.eye(2, format="csr")]):
        np.testing.assert_allclose(flexqp.solve_batch(P, q, lb=0.0).x, np.maximum(-q, 0.0), atol=1e-6)
    assert all(result.status == "optimal" for result in flexqp.solve_many(map(double_integrator, range(2))))


def run_nonlinear_paths():
    import casadi as ca

    from flexqp.control import MPC, OCP, SafetyFilter

    for symbol, hessian in itertools.product((ca.SX, ca.MX), ("exact", "quasi-newton")):
        x = symbol.sym("x", 2)
        solver = flexqp.SQP({"x": x, "f": x[0] + x[1], "g": ca.sumsqr(x)}, hessian=hessian)
        with forbid_loading():
            np.testing.assert_allclose(solver.solve(x0=[1.0, 0.0], lbg=2.0, ubg=2.0).x, -1.0, atol=1e-4)
            assert solver.solve(x0=[1.0, 0.0], ubg=-1.0).status == "infeasible"

    def compute_next_state(s, u):
        return s + 0.1 * ca.vertcat(s[1], u - ca.sin(s[0]))

    arguments = {"n_states": 2, "horizon": 10, "u_min": [-1.0], "u_max": [1.0]}
    ocp = OCP(compute_next_state, n_inputs=1, stage_cost=lambda s, u: ca.sumsqr(s) + u**2, **arguments)
    ocp.add_constraint("wall", lambda s, u: s[0], upper=1.0)
    controller = MPC(ocp, deadline=1e6)
    safety_filter = SafetyFilter(compute_next_state, lambda s: [1 - s[0]], decay=0.5, **arguments)
    with forbid_loading():
        states = [0.0, 0.1], [0.1, 0.1], [0.9, 5.0]
        assert [controller.step(state).status for state in states] == ["optimal", "optimal", "infeasible"]
        assert [safety_filter.filter(state, [1.0]).safe for state in states] == [True, True, False]


if __name__ == "__main__":
    with event.install_recorder("numba:compile") as recorder:
        run_qp_paths()
        run_batch_paths()
        if importlib.util.find_spec("casadi"):
            run_nonlinear_paths()
    compiled_functions = {item.data["dispatcher"].py_func.__qualname__ for _, item in recorder.buffer}
    assert not compiled_functions, f"These functions were compiled: {sorted(compiled_functions)}"
