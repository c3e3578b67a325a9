"""Decision-focused learning: a network predicts the costs of a QP, and is trained on the error of its solution."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.options import Options

FEATURE_COUNT, HIDDEN_COUNT, ITEM_COUNT = 5, 32, 10
SAMPLE_COUNT, BATCH_SIZE, STEP_COUNT, LEARNING_RATE = 512, 32, 600, 1e-2
SEED_COUNT = 3
# The standard deviation of the network's initial output bias. Where it is large, some items start at a bound for every
# sample, as they do after pre-training on other data or with features that are not centred.
BIAS_SCALES = {"centred": 0.0, "biased": 3.0}
SMOOTHINGS = (1e-3, 1e-2, 1e-1)  # The first is qpax's default for `target_kappa`.


def _create_allocation_problem() -> dict[str, np.ndarray]:
    """Return the constant data of a QP that allocates a budget of 3, with at most 1 for each item."""
    identity = np.eye(ITEM_COUNT)
    G, h = np.r_[-identity, identity], np.repeat([0.0, 1.0], ITEM_COUNT)
    return {"P": identity, "G": G, "h": h, "A": np.ones((1, ITEM_COUNT)), "b": np.array([3.0])}


def _train_network(
    solve: Callable[..., Any], solve_exactly: Callable[..., Any], bias_scale: float, seeds: range
) -> Iterator[Any]:
    """Yield, for each seed, the test loss and the fraction of the training loss that is on active bounds."""
    import jax
    import jax.numpy as jnp
    import optax

    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, STEP_COUNT))

    def predict_costs(weights: Any, features: Any) -> Any:
        return jnp.tanh(features @ weights[0]) @ weights[1] + weights[2]

    def compute_loss(solve: Any, weights: Any, features: Any, targets: Any) -> Any:
        return jnp.mean((jax.vmap(solve)(predict_costs(weights, features)) - targets) ** 2)

    @jax.jit
    def take_step(weights: Any, state: Any, features: Any, targets: Any) -> Any:
        updates, state = optimizer.update(jax.grad(partial(compute_loss, solve))(weights, features, targets), state)
        return optax.apply_updates(weights, updates), state

    for seed in seeds:
        rng = np.random.default_rng(seed)
        features = rng.standard_normal((2 * SAMPLE_COUNT, FEATURE_COUNT))  # The second half is the test set.
        targets = np.asarray(jax.vmap(solve_exactly)(features @ rng.standard_normal((FEATURE_COUNT, ITEM_COUNT))))
        shapes = (FEATURE_COUNT, HIDDEN_COUNT), (HIDDEN_COUNT, ITEM_COUNT)
        weights = [rng.standard_normal(shape) / np.sqrt(shape[0]) for shape in shapes]
        weights.append(bias_scale * rng.standard_normal(ITEM_COUNT))
        state = optimizer.init(weights)
        for indices in rng.integers(SAMPLE_COUNT, size=(STEP_COUNT, BATCH_SIZE)):
            weights, state = take_step(weights, state, features[indices], targets[indices])
        x = np.asarray(jax.vmap(solve_exactly)(predict_costs(weights, features)))
        squared_errors = (x - targets) ** 2
        is_at_bound = np.minimum(x, 1 - x)[:SAMPLE_COUNT] < 1e-6
        training_errors = squared_errors[:SAMPLE_COUNT]
        yield squared_errors[SAMPLE_COUNT:].mean(), training_errors[is_at_bound].sum() / training_errors.sum()


def _compare_training(case: str, options: Options) -> None:
    from flexqp.interop.jax import solve_qp

    data = _create_allocation_problem()

    def solve_with_flexqp(smoothing: float, q: Any) -> Any:
        return solve_qp(q=q, **data, smoothing=smoothing).x

    def solve_with_qpax(kappa: float, q: Any) -> Any:
        import qpax

        return qpax.solve_qp_primal(data["P"], q, data["A"], data["b"], data["G"], data["h"], target_kappa=kappa)

    solvers = {f"flexqp smoothing={value:g}": partial(solve_with_flexqp, value) for value in (0.0, *SMOOTHINGS)}
    if options.peers:
        solvers |= {f"qpax kappa={value:g}": partial(solve_with_qpax, value) for value in (1e-8, *SMOOTHINGS)}
    print(f"{case:28}{'test loss':>10}{'error at bounds':>17}{'s':>7}")
    seeds = range(options.seed, options.seed + SEED_COUNT)
    for name, solve in solvers.items():
        start_time = perf_counter()
        outcomes = _train_network(solve, partial(solve_with_flexqp, 0.0), BIAS_SCALES[case], seeds)
        loss, fraction = np.mean(list(outcomes), axis=0)
        print(f"  {name:26}{loss:10.5f}{fraction:17.0%}{(perf_counter() - start_time) / SEED_COUNT:7.1f}", flush=True)


def run_decisions(options: Options) -> None:
    """a network trained through the JAX layer, with and without smoothing, against qpax"""
    import jax

    with jax.enable_x64(True):
        for case in filter(options.is_selected, BIAS_SCALES):
            _compare_training(case, options)
