"""The learned solvers. All have flexqp's scaling, networks, optimiser and linear algebra, and differ only as stated."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from benchmarks.paper import split_step
from flexqp import Policy, Problem, Solver
from flexqp._jit.calls import get_entry_point
from flexqp.learn import optimizer
from flexqp.learn.batches import Batch
from flexqp.learn.losses import SUPERVISED_LOSSES
from flexqp.learn.unrolling import Trace, unroll_rounds
from flexqp.policy.formulas import ROW_FEATURE_COUNT
from flexqp.qp import training_access
from flexqp.qp.context import ELASTIC_SOLVED, PAUSED
from flexqp.qp.driver import Driver, get_initial_point
from flexqp.qp.options import STALL_LIMIT_NONE
from flexqp.qp.stepping import run_current_method
from flexqp.unfolded import rounds
from flexqp.unfolded.rounds import Algebra, Tensors

_BATCH_ROW_COUNT = 3072
_RESIDUAL_FLOOR = 1e-7


def tie_alpha(tensors: Tensors) -> Tensors:
    """Fix every row's relaxation weight at one, so that all rows have the same alpha, as in OSQP."""
    heads = ("inequality.head", "equality.head")
    return {**tensors, **{name: jnp.asarray(tensors[name]).at[1].set(0.0).at[1, -1].set(3.0) for name in heads}}


def tie_rho_and_alpha(tensors: Tensors) -> Tensors:
    """Also give all rows one network, whose only inputs are the last rho and the global features."""
    tied = {"start": jnp.full(4, tensors["start"][0])}
    for part in ("gates", "head"):
        masked = jnp.asarray(tensors[f"inequality.{part}"]).at[:, 1:ROW_FEATURE_COUNT].set(0.0)
        tied[f"inequality.{part}"] = tied[f"equality.{part}"] = masked
    return tie_alpha({**tensors, **tied})


def _take_fully_relaxed_round(algebra: Algebra, rows: rounds.Rows, state: rounds.State) -> Any:
    has_bounds = jnp.isfinite(rows.lower) | jnp.isfinite(rows.upper)
    return rounds.take_round(algebra, rows, state._replace(relaxation_weight=1.0 * has_bounds))


class Variant(NamedTuple):
    """The differences of a solver from flexqp's ADMM."""

    tie_weights: Callable[[Tensors], Tensors] = dict
    has_hard_rows: bool = False  # No row is elastic.
    has_split_step: bool = False  # The slack and the violation are separate variables.

    def unroll_rounds(self, algebra: Algebra, batch: Batch, tensors: Tensors, round_count: int) -> Trace:
        take_round: Callable[..., Any] = split_step.take_round if self.has_split_step else rounds.take_round
        if self.has_hard_rows:
            rows = batch.rows._replace(priority_mu=batch.rows.penalty)
            batch = batch._replace(rows=rows, mu=rows.penalty, is_infeasible=jnp.ones_like(batch.is_infeasible))
            take_round = _take_fully_relaxed_round
        return unroll_rounds(algebra, batch, self.tie_weights(tensors), round_count, take_round)

    def train(
        self,
        initial_policy: Policy,
        problems: Sequence[Problem],
        loss: str,
        update_count: int,
        learning_rate: float,
        uses_cg: bool = False,
    ) -> tuple[Policy, float]:
        """Return the weights after the last update, and the CPU seconds of the training."""
        start_time = time.process_time()
        descent = optimizer.GradientDescent(
            optimizer.create_objective(loss, 10 if uses_cg else 6, _RESIDUAL_FLOOR, uses_cg, self.unroll_rounds),
            optimizer.create_adam(learning_rate, max(update_count, 1)),
            initial_policy.tensors,
            [(None, problem) for problem in problems],
            seed=0,
            batch_rows=_BATCH_ROW_COUNT,
            is_supervised=loss in SUPERVISED_LOSSES,
            get_tensors=self.tie_weights,
        )
        for _ in range(update_count):
            descent.take_step()
        return descent.policy, time.process_time() - start_time


def run_round(driver: Driver) -> int:
    """Take one round without a stall limit, and return its outcome."""
    return get_entry_point(run_current_method)(driver, STALL_LIMIT_NONE, 0.0)[0]


class VariantSolve:
    """A cold solve by a variant, without the interior-point fallback. The problem is assumed to be feasible."""

    def __init__(self, variant: Variant, problem: Problem, **settings: Any) -> None:
        self.driver = Solver(problem, method="flexqp", **settings).driver
        get_entry_point(training_access.start_next_solve)(self.driver)
        if variant.has_hard_rows:
            get_entry_point(training_access.use_hard_rows)(self.driver)
            get_entry_point(training_access.relax_all_rows)(self.driver)
        if variant.has_split_step:
            self._run_round = partial(split_step.run_round, self.driver, split_step.create_split_state(self.driver))
        else:
            self._run_round = partial(run_round, self.driver)

    def take_round(self) -> bool:
        """Take one round, and return True if the solve continues."""
        outcome = self._run_round()
        if outcome == ELASTIC_SOLVED:  # The working penalties were too small.
            get_entry_point(training_access.use_hard_rows)(self.driver)
        return outcome in (PAUSED, ELASTIC_SOLVED)

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Take rounds until convergence or the iteration limit, and return `get_best_point()`."""
        while self.take_round():
            pass
        return self.get_best_point()

    def get_best_point(self) -> tuple[np.ndarray, np.ndarray]:
        """Return x and y in the user's units. The multipliers of the bounds come first."""
        _, x, y = get_entry_point(get_initial_point)(self.driver)
        return x.copy(), y.copy()

    def get_counts(self) -> tuple[int, int, int]:
        """Return the iterations, the factorisations and the CG iterations so far."""
        return get_entry_point(training_access.get_counts)(self.driver)


LEARNED = {
    "Deep OSQP": Variant(tie_rho_and_alpha, has_hard_rows=True),
    "Deep OSQP-Improved": Variant(tie_alpha, has_hard_rows=True),
    "Deep FlexQP": Variant(has_split_step=True),
    "ours": Variant(),
}


def create_initial_policy() -> Policy:
    return optimizer.create_initial_policy(0, (6, 6, 4), 8)
