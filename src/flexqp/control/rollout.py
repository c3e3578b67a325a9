"""The simulation of a plan's inputs through the nonlinear model, which alone decides whether the plan is safe."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp.control.rollout_metrics import FIRST_BARRIER, IS_SAFE
from flexqp.control.tracing import trace_function, trace_with_sx_or_mx
from flexqp.nlp.models.evaluation import create_evaluator
from flexqp.nlp.models.symbolic import ca

_TOLERANCE = 1e-6  # Absolute, or relative to the barrier's value and gradient if those are below 1.
_DISCOUNT, _MIN_STAGE_WEIGHT = 0.9, 0.01  # A later violation counts for less, because later calls may still avoid it.


def compute_stage_weights(horizon: int) -> Vector:
    return np.maximum(_DISCOUNT ** np.arange(horizon), _MIN_STAGE_WEIGHT)


def _trace_barrier(symbol_type: Any, barrier: Callable[..., Any], state_count: int) -> ca.Function:
    """Return the function s -> (the barriers, the norms of their gradients)."""
    s = symbol_type.sym("s", state_count)
    value = trace_function("barrier", barrier, (s,), {})
    if not value.numel():
        raise ValueError("barrier returns nothing, but must return at least one value.")
    squared_norms = ca.sum2(ca.jacobian(value, s) ** 2)
    return ca.Function("barrier", [s], [value, ca.sqrt(ca.fmax(squared_norms, 0))])  # fmax replaces NaN.


class RolloutFunctions(NamedTuple):
    """Both take the initial state and the inputs."""

    simulation: ca.Function  # -> the states, and `Rollout.metrics`.
    sensitivity: ca.Function  # -> `Rollout.sensitivity`.


def trace_rollout(
    step: ca.Function, barrier: Callable[..., Any], horizon: int, decay: float, input_range: Vector
) -> RolloutFunctions:
    """`step` maps ([s, u], parameters) to the next state, and does not depend on the parameters."""
    state_count = step.numel_out(0)
    barriers = trace_with_sx_or_mx(lambda symbol_type: _trace_barrier(symbol_type, barrier, state_count))
    symbol_type: Any = ca.SX if step.is_a("SXFunction") and barriers.is_a("SXFunction") else ca.MX
    start, inputs = symbol_type.sym("s", state_count), [symbol_type.sym("u", input_range.size) for _ in range(horizon)]
    states, values, violation = [start], [barriers(start)[0]], symbol_type(0)
    meets_condition = is_nonnegative = symbol_type.ones(barriers.numel_out(0))
    for u, weight in zip(inputs, compute_stage_weights(horizon), strict=True):
        states.append(step(ca.vertcat(states[-1], u), 0))
        value, gradient_norm = barriers(states[-1])
        margin, tolerance = value - (1 - decay) * values[-1], _TOLERANCE * ca.fmin(ca.fabs(value) + gradient_norm, 1)
        violation += weight * ca.sum1((ca.fabs(margin) - margin) + (ca.fabs(value) - value))  # This propagates NaN.
        # With a small decay, the tolerance on the margin alone would let a negative barrier stay negative.
        meets_condition = (
            meets_condition * (margin >= -tolerance) * ca.logic_or(value >= -tolerance, value > values[-1])
        )
        is_nonnegative = is_nonnegative * (value >= -tolerance)
        values.append(value)
    is_finite = ca.sum1(ca.fabs(ca.vertcat(*states))) < np.inf  # A barrier such as fmin(., c) is finite at NaN.
    is_safe = is_finite * meets_condition * is_nonnegative
    metrics = ca.vertcat(is_finite * ca.mmin(meets_condition), ca.mmin(is_safe), is_finite, violation, is_safe)

    squares = sum(ca.vertsplit(ca.jacobian(ca.vertcat(*values[1:]), inputs[0]) ** 2, values[0].numel())) / horizon
    sensitivity = ca.sqrt(ca.vertcat(ca.sum2(squares), squares @ input_range**2))
    arguments = [start, ca.vertcat(*inputs)]
    return RolloutFunctions(
        ca.Function("simulation", arguments, [ca.densify(ca.vertcat(*states)), ca.densify(metrics)]),
        ca.Function("sensitivity", arguments, [ca.densify(sensitivity)]),
    )


class Rollout:
    """Evaluators of the plan in `start` and `inputs`.

    `simulate` writes `states` and `metrics`. `differentiate` writes `sensitivity`: the RMS change of each barrier over
    the horizon, per unit of the first input and over its range.
    """

    def __init__(self, functions: RolloutFunctions, horizon: int) -> None:
        simulation = functions.simulation
        self.start, self.metrics = np.zeros(simulation.numel_in(0)), np.zeros(simulation.numel_out(1))
        self.inputs = np.zeros((horizon, simulation.numel_in(1) // horizon))
        self.states = np.zeros((horizon + 1, self.start.size))
        self.sensitivity = np.zeros((2, functions.sensitivity.numel_out(0) // 2))
        arguments = [self.start, self.inputs.ravel()]
        self.simulate = create_evaluator(simulation, arguments, [self.states.ravel(), self.metrics])
        self.differentiate = create_evaluator(functions.sensitivity, arguments, [self.sensitivity.ravel()])

    def get_violated_barriers(self) -> tuple[int, ...]:
        if self.metrics[IS_SAFE] == 1.0:
            return ()
        return tuple(np.flatnonzero(self.metrics[FIRST_BARRIER:] != 1.0).tolist())
