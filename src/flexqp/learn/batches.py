"""Concatenated training problems, with the compiled solver's own scaling, initial state and linear algebra.

JAX receives only vectors. Products and solves call back into the compiled systems, so no sparse problem is made dense.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from flexqp._jit.arrays import Vector
from flexqp._jit.calls import get_entry_point
from flexqp._util.jax_callback import call_on_host
from flexqp.learn import host_systems
from flexqp.learn.episodes import Example
from flexqp.learn.evaluation import load_example
from flexqp.learn.host_systems import HostSystem
from flexqp.learn.residuals import solve_reference, stack_multipliers
from flexqp.policy import formulas
from flexqp.policy.weights import Policy
from flexqp.problem import Problem
from flexqp.qp import training_access
from flexqp.qp.driver import Driver
from flexqp.qp.training_access import STATE_FIELDS
from flexqp.result import Result, Status
from flexqp.unfolded.rounds import Rows

INHERITED_RHO = -1
# A padding row is a free variable without a cost. Its other fields are zero.
_PADDING = {"lower": -np.inf, "upper": np.inf, "penalty": np.inf, "priority_mu": np.inf, "mu": np.inf, "rho": 1.0}
_HOSTS: weakref.WeakValueDictionary[int, HostAlgebra] = weakref.WeakValueDictionary()
_HOST_IDS = itertools.count()


class Batch(NamedTuple):
    """The rows and their state at the start of a solve. Padding belongs to the last problem, whose weight is zero."""

    rows: Rows
    problem_index: Any
    w: Any
    z: Any
    y: Any
    mu: Any
    rho: Any
    x_star: Any  # x_star and y_star are the scaled solution in supervised training, and otherwise zero.
    y_star: Any
    rho_source: Any  # The index of the entry of the policy's `start` that set rho, or INHERITED_RHO.
    warm: Any  # This and the next three fields have one entry per problem.
    is_infeasible: Any
    has_multipliers: Any
    weight: Any
    host: Any  # The ID of the `HostAlgebra`. It is data, so that one compiled update serves many training runs.


class HostAlgebra:
    """The matrices of the current batch. `pack` replaces them, so only one batch can be in use at a time.

    Args:
        capacity: The row count of a batch.
        slot_count: The maximum problem count of a batch, including one for the padding.
        is_supervised: Whether batches contain reference solutions.
        settings: The `Solver` settings, except for the policy.
    """

    def __init__(
        self, capacity: int, slot_count: int, is_supervised: bool = False, settings: Mapping[str, Any] | None = None
    ) -> None:
        self.capacity, self._slot_count = capacity, slot_count
        self._is_supervised, self._settings = is_supervised, settings or {}
        self._id = next(_HOST_IDS)
        _HOSTS[self._id] = self
        self._references: dict[Problem, Result] = {}
        self._systems: list[HostSystem] = []

    def pack(self, examples: Iterable[Example], policy: Policy) -> Batch:
        """Return a batch of as many `examples` as fit, initialised as `Solver` would under `policy`."""
        table = np.repeat([[_PADDING.get(name, 0.0)] for name in STATE_FIELDS], self.capacity, axis=1)
        is_bound, (x_star, y_star) = np.ones(self.capacity, bool), np.zeros((2, self.capacity))
        problem_index = np.full(self.capacity, self._slot_count - 1, np.int32)
        is_warm, is_infeasible, has_multipliers, has_solution = np.zeros((4, self._slot_count), bool)
        self._systems, begin = [], 0
        for slot, (previous, problem) in zip(range(self._slot_count - 1), examples, strict=False):
            if (end := begin + sum(problem.sizes)) > self.capacity:
                break
            driver, status = start_example((previous, problem), policy, self._settings), Status.optimal
            get_entry_point(training_access.export_state)(driver, table, begin)
            if self._is_supervised:
                status = self._write_reference(problem, driver, x_star[begin:], y_star[begin:])
            is_warm[slot] = previous is not None
            is_infeasible[slot] = get_entry_point(training_access.get_penalty_parameter)(driver) > 0
            has_multipliers[slot] = status == Status.optimal
            has_solution[slot] = status in (Status.optimal, Status.infeasible)
            problem_index[begin:end], is_bound[begin + problem.n : end] = slot, False
            self._systems.append(get_entry_point(host_systems.create_host_system)(driver, begin))
            begin = end
        state = dict(zip(STATE_FIELDS, table, strict=True))
        initial_rho = formulas.decode_rho(policy.tensors["start"].astype(float))
        matches = np.isclose(state["rho"], initial_rho[:, None], rtol=1e-12, atol=0)
        return Batch(
            rows=Rows._make([is_bound, *(state.pop(name) for name in Rows._fields[1:])]),
            problem_index=problem_index,
            x_star=x_star,
            y_star=y_star,
            rho_source=np.where(matches.any(axis=0), matches.argmax(axis=0), INHERITED_RHO),
            warm=is_warm,
            is_infeasible=is_infeasible,
            has_multipliers=has_multipliers,
            weight=has_solution.astype(float),
            host=np.int32(self._id),
            **state,
        )

    def _write_reference(self, problem: Problem, driver: Driver, x_star: Vector, y_star: Vector) -> Status:
        """Write the solution of `problem` in the scaled units of `driver`, and return its status."""
        if problem not in self._references:
            self._references[problem] = solve_reference(problem)
        reference = self._references[problem]
        solution = np.array(reference.x), stack_multipliers(reference)
        get_entry_point(training_access.scale_solution)(driver, *solution, x_star, y_star)
        return reference.status

    def multiply(self, out: Vector, vector: Vector) -> None:
        out[:] = 0.0
        for system in self._systems:
            get_entry_point(host_systems.multiply_kkt)(system, vector, out)

    def solve(self, out: Vector, diagonal: Vector, vector: Vector) -> None:
        out[:] = vector
        for system in self._systems:
            get_entry_point(host_systems.solve_kkt)(system, diagonal, out)

    def count_iterations(self, out: Vector, diagonal: Vector, vector: Vector) -> None:
        out[:], magnitudes = vector, abs(diagonal)
        for system in self._systems:
            get_entry_point(host_systems.count_iterations)(system, magnitudes, out)


def start_example(example: Example, policy: Policy, settings: Mapping[str, Any]) -> Driver:
    """Return a driver on which FlexQP has been started for the example, warm if the example has a predecessor."""
    driver = load_example(example, policy, settings).driver
    get_entry_point(training_access.start_next_solve)(driver)
    return driver


def _call_host_algebra(method: Callable[..., None], host_id: Array, *vectors: Array) -> Array:
    """Call `method` of the `HostAlgebra` with the ID `host_id`, and return its output vector."""

    def run_method(host_id: Any, *arrays: Any) -> list[Vector]:
        out = np.empty(arrays[0].size)
        method(_HOSTS[int(host_id)], out, *map(np.array, arrays))  # Compiled code requires writable arrays.
        return [out]

    return call_on_host(run_method, [(vectors[0].shape, np.float64)], host_id, *vectors)[0]


@jax.custom_vjp
def _multiply_kkt(host: Array, vector: Array) -> Array:
    return _call_host_algebra(HostAlgebra.multiply, host, vector)


@jax.custom_vjp
def _solve_kkt(host: Array, diagonal: Array, vector: Array) -> Array:
    return _call_host_algebra(HostAlgebra.solve, host, diagonal, vector)


def _solve_kkt_forward(host: Array, diagonal: Array, vector: Array) -> tuple[Array, tuple[Array, ...]]:
    solution = _solve_kkt(host, diagonal, vector)
    return solution, (host, diagonal, solution)


def _solve_kkt_backward(saved: tuple[Array, ...], cotangent: Array) -> tuple[None, Array, Array]:
    host, diagonal, solution = saved
    adjoint = _solve_kkt(host, diagonal, cotangent)
    return None, -adjoint * solution, adjoint


# K is symmetric, so each operation is its own adjoint. The gradient of a solve is one more solve.
_multiply_kkt.defvjp(
    lambda host, vector: (_multiply_kkt(host, vector), host),
    lambda host, cotangent: (None, _multiply_kkt(host, cotangent)),
)
_solve_kkt.defvjp(_solve_kkt_forward, _solve_kkt_backward)


def count_cg_iterations(batch: Batch, diagonal: Array, vector: Array) -> Array:
    """Return each problem's CG iteration count for `vector`, to a residual norm of one, repeated on its rows."""
    return _call_host_algebra(HostAlgebra.count_iterations, batch.host, diagonal, vector)


class CallbackAlgebra:
    """The `Algebra` of a batch, on its `HostAlgebra`."""

    def __init__(self, batch: Batch) -> None:
        self._host, self._problem_index = batch.host, batch.problem_index
        self._slot_count = len(batch.weight)

    def multiply(self, vector: Array) -> Array:
        return _multiply_kkt(self._host, vector)

    def factorize(self, diagonal: Array) -> Callable[[Array], Array]:
        return functools.partial(_solve_kkt, self._host, diagonal)

    def sum_by_problem(self, values: Array) -> Array:
        return jax.ops.segment_sum(values, self._problem_index, self._slot_count, indices_are_sorted=True)

    def broadcast_to_rows(self, values: Array) -> Array:
        return values[self._problem_index]
