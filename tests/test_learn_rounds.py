"""Training sees the rounds that the compiled solver takes, and their true gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.paper.baselines import LEARNED, VariantSolve, create_initial_policy, run_round
from flexqp import Policy, Solver
from flexqp._util import jax_callback
from flexqp.families import make_infeasible, masses, portfolio, random_eq_qp, svm
from flexqp.learn import losses
from flexqp.learn.batches import CallbackAlgebra, HostAlgebra, start_example
from flexqp.learn.unrolling import Trace, unroll_rounds
from flexqp.qp import training_access

PROBLEMS = [random_eq_qp(0, 15), portfolio(0, 30, 4), svm(0, 4, 30), masses(0, 2, 6)]
ROUNDS = 3
NO_TERMINATION = {"eps_abs": 1e-12, "eps_rel": 1e-12}


def generate_noisy_weights():
    """Return weights that are all nonzero, and that converge slowly enough for several rounds to be compared."""
    rng = np.random.default_rng(0)
    return {
        name: value + 0.03 * rng.standard_normal(value.shape) for name, value in create_initial_policy().tensors.items()
    }


def pack_batch(examples, policy, **options):
    host = HostAlgebra(500, 8, **options)
    return host, host.pack(examples, policy)


@functools.partial(jax.jit, static_argnums=0)
def run_unrolled(unroll_rounds, batch, tensors):
    return unroll_rounds(CallbackAlgebra(batch), batch, tensors, ROUNDS)


def export_state(driver, row_count):
    table = np.empty((len(training_access.STATE_FIELDS), row_count))
    training_access.export_state(driver, table, 0)
    return dict(zip(training_access.STATE_FIELDS, table, strict=True))


def count_matching_rounds(trace, slot, rows, driver, take_round):
    """Compare loosely, because the networks run in single precision, and stop once rounding error dominates."""
    state, compared_count = export_state(driver, rows.sum()), 0
    for k in range(ROUNDS):
        rho, merit = state["rho"], trace.merit[k, slot]
        take_round()
        state = export_state(driver, rows.sum())
        if merit < 1e-7:
            break
        np.testing.assert_allclose(trace.rho[k, rows], rho, rtol=0.02)
        np.testing.assert_allclose(trace.w[k, rows], state["w"], atol=0.02 * merit)
        np.testing.assert_allclose(trace.y[k, rows], state["y"], rtol=1e-3, atol=0.02 * merit)
        compared_count += 1
        if (state["rho"] == rho).all():  # The solver reuses its factorisation, which training never does.
            break
    return compared_count


def test_the_jax_rounds_are_the_compiled_ones():
    policy, first = Policy(generate_noisy_weights()), PROBLEMS[0]
    examples = [(None, problem) for problem in [*PROBLEMS, make_infeasible(first, 0)]]
    examples += [(None, first.replace(penalty_ineq=0.1)), (first, first.replace(q=-first.q, G=1.1 * first.G))]
    host, batch = pack_batch(examples, policy, settings=NO_TERMINATION)
    with jax.enable_x64():
        trace = jax.device_get(run_unrolled(unroll_rounds, batch, policy.tensors))
    counts = []
    for slot, example in enumerate(examples):
        driver = start_example(example, policy, NO_TERMINATION)
        take_round = functools.partial(run_round, driver)
        counts.append(count_matching_rounds(trace, slot, batch.problem_index == slot, driver, take_round))
    assert min(counts) >= 1 and sum(counts) >= 2 * len(examples)


@pytest.mark.parametrize("name", ["Deep OSQP", "Deep FlexQP"])
def test_a_baseline_is_trained_on_the_rounds_it_takes(name):
    variant, tensors = LEARNED[name], generate_noisy_weights()
    policy = Policy(variant.tie_weights(tensors))
    host, batch = pack_batch([(None, problem) for problem in PROBLEMS], policy)
    with jax.enable_x64():
        trace = jax.device_get(run_unrolled(variant.unroll_rounds, batch, Policy(tensors).tensors))
    for slot, problem in enumerate(PROBLEMS):
        solve, rows = VariantSolve(variant, problem, policy=policy, **NO_TERMINATION), batch.problem_index == slot
        assert count_matching_rounds(trace, slot, rows, solve.driver, solve.take_round) >= 2
        has_bounds = rows & (np.isfinite(batch.rows.lower) | np.isfinite(batch.rows.upper))
        assert (np.ptp(np.log(trace.rho[-1, has_bounds])) < 1e-4) == (name == "Deep OSQP")


@pytest.mark.parametrize(("kkt", "shared"), [("auto", True), ("cg", True), ("auto", False)])
def test_the_gradient_of_a_solve(kkt, shared, monkeypatch):
    """Without shared memory, this takes the route of an accelerator."""
    monkeypatch.setattr(jax_callback, "uses_host_memory", lambda: shared)
    host, batch = pack_batch([(None, problem) for problem in PROBLEMS], Policy.default(), settings={"kkt": kkt})
    algebra, rng = CallbackAlgebra(batch), np.random.default_rng(0)
    diagonal = np.where(batch.rows.is_bound, 1.0, -1.0) * rng.uniform(0.5, 2.0, 500)
    vector, weights = rng.standard_normal((2, 500)) * batch.weight[batch.problem_index]
    K = np.empty((500, 500))
    for column, unit in zip(K, np.eye(500), strict=True):
        host.multiply(column, unit)
    with jax.enable_x64():
        actual = jax.jit(jax.grad(lambda d, v: algebra.multiply(algebra.factorize(d)(v)) @ weights, (0, 1)))(
            diagonal, vector
        )
    solution, adjoint = np.linalg.solve(K + np.diag(diagonal), np.c_[vector, K @ weights]).T
    np.testing.assert_allclose(actual, [-adjoint * solution, adjoint], atol=1e-4 if kkt == "cg" else 1e-10)


def test_the_papers_loss_is_zero_at_the_solution_and_one_at_the_origin():
    policy = Policy.default()
    host, batch = pack_batch([(None, problem) for problem in PROBLEMS], policy, is_supervised=True)
    w, y = np.zeros((2, 2, 500))
    for slot, problem in enumerate(PROBLEMS):
        solver = Solver(problem, method="flexqp", eps_abs=1e-10, eps_rel=1e-10)
        solver.solve()
        state = export_state(solver.driver, sum(problem.sizes))
        w[1, batch.problem_index == slot], y[1, batch.problem_index == slot] = state["w"], state["y"]
    trace = Trace(*[None] * len(Trace._fields))._replace(w=w, y=y)
    with jax.enable_x64():
        error, digits = (
            jax.jit(lambda loss=loss: loss(CallbackAlgebra(batch), batch, trace, 1e-6))()
            for loss in (losses.compute_error_loss, losses.compute_log_error_loss)
        )
    np.testing.assert_allclose(error[:, :4], [[1] * 4, [1e-6] * 4], rtol=0.01)
    np.testing.assert_allclose(digits[:, :4], [[6] * 4, [0] * 4], atol=0.01)


def test_the_papers_loss_raises_a_penalty_that_is_too_small():
    tensors = {name: value.copy() for name, value in create_initial_policy().tensors.items()}
    for name in ("inequality.head", "equality.head"):
        tensors[name][2, -1] = -2.0  # The minimum penalty factor.
    problem = random_eq_qp(0, 15)
    host, batch = pack_batch([(None, problem)], Policy(tensors), is_supervised=True)
    # The initial penalties limit the multipliers to far below y*.
    small_mu = np.where(batch.rows.is_bound, np.inf, 1e-3)
    batch = batch._replace(mu=small_mu, y_star=1e3 * batch.y_star, rows=batch.rows._replace(q=1e3 * batch.rows.q))

    def loss(tensors):
        algebra = CallbackAlgebra(batch)
        return losses.compute_error_loss(algebra, batch, unroll_rounds(algebra, batch, tensors, 2), 1e-6)[1, 0]

    with jax.enable_x64():
        gradient = jax.jit(jax.grad(loss))(tensors)
    assert jnp.all(jnp.array([gradient[name][2, -1] for name in ("inequality.head", "equality.head")]) < 0)
