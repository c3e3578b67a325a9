"""`OCP`, the public definition of an optimal control problem."""

import math
import numbers
import re
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp.control.definition import DYNAMICS, Constraint, OCPDefinition
from flexqp.control.integrators import INTEGRATORS
from flexqp.control.schedules import create_bounds
from flexqp.control.trajectory import Trajectory
from flexqp.control.transcription import Transcription, create_transcription
from flexqp.data.conversion import convert_to_floats
from flexqp.nlp.settings import create_settings
from flexqp.nlp.validation import convert_to_finite_vector

MAX_VARIABLES = 10_000_000
_RESERVED_PARAMETER_NAMES = ("state", "start", "s_guess", "u_guess")


class OCP:
    """Minimise the sum of stage_cost(s, u) over the horizon, plus terminal_cost(s) and initial_cost(s).

    `dynamics(s, u)` is the next state or, with `dt`, the time derivative, which `substeps` steps of `integrator`
    discretise. All functions work on CasADi symbols. A further argument of theirs is the parameter of that name, or
    `du`, the change of the input since the previous stage, or `final_time`.

    A bound is a scalar, a vector, a table over the stages, or the name of a parameter. `final_time=(lower, upper)`
    makes the final time a variable, with horizon * dt as its guess. `free_start` is True, or the indices of the entries
    of the initial state that are variables. `settings` are those of `SQP`.
    """

    def __init__(
        self,
        dynamics: Callable[..., Any],
        *,
        n_states: int,
        n_inputs: int,
        horizon: int,
        dt: float | None = None,
        substeps: int = 1,
        integrator: str = "rk4",
        stage_cost: Callable[..., Any] | None = None,
        terminal_cost: Callable[..., Any] | None = None,
        initial_cost: Callable[..., Any] | None = None,
        u_min: Any = None,
        u_max: Any = None,
        du_min: Any = None,
        du_max: Any = None,
        s_min: Any = None,
        s_max: Any = None,
        final_time: tuple[float, float] | None = None,
        free_start: Any = False,
        parameters: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        counts = {"n_states": n_states, "n_inputs": n_inputs, "horizon": horizon, "substeps": substeps}
        n_states, n_inputs, horizon, substeps = (_convert_count(*item) for item in counts.items())
        if dt is not None and not (isinstance(dt, numbers.Real | float) and 0 < float(dt) < math.inf):
            raise ValueError(f"dt is {dt!r}, but must be a positive time, or None for discrete dynamics.")
        if integrator not in INTEGRATORS:
            raise ValueError(f"integrator is {integrator!r}, but must be one of {', '.join(INTEGRATORS)}.")
        if dt is None and (integrator != "rk4" or final_time is not None):
            raise ValueError("integrator and final_time need continuous dynamics, but dt is None.")
        collocation_size = 3 * substeps * n_states * (integrator == "collocation")
        if (size := horizon * (n_states + n_inputs + collocation_size)) > MAX_VARIABLES:
            raise ValueError(f"The horizon gives {size:,} variables, past the limit of {MAX_VARIABLES:,}.")
        create_settings(settings)
        self.settings = settings
        self.definition = definition = OCPDefinition(
            dynamics=dynamics,
            stage_cost=stage_cost,
            terminal_cost=terminal_cost,
            initial_cost=initial_cost,
            state_count=n_states,
            input_count=n_inputs,
            horizon=horizon,
            dt=None if dt is None else float(dt),
            substeps=substeps,
            integrator=integrator,
            input_bounds=create_bounds(("u_min", "u_max"), u_min, u_max),
            rate_bounds=create_bounds(("du_min", "du_max"), du_min, du_max),
            state_bounds=create_bounds(("s_min", "s_max"), s_min, s_max),
            final_time_bounds=_convert_final_time(final_time),
            is_start_free=_convert_free_start(free_start, n_states),
            parameters=_convert_parameters(parameters or {}, ("final_time",) * (final_time is not None)),
        )
        schedules = definition.get_parameter_schedules()
        definition.input_bounds.evaluate(n_inputs, horizon, schedules)
        definition.rate_bounds.evaluate(n_inputs, horizon, schedules)
        definition.state_bounds.evaluate(n_states, horizon, schedules)
        self._transcription: Transcription | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"definition": self.definition, "settings": self.settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.definition = state["statement"].convert_to_definition() if "statement" in state else state["definition"]
        self.settings, self._transcription = state["settings"], None

    def add_constraint(
        self,
        name: str,
        function: Callable[..., Any],
        lower: Any = None,
        upper: Any = None,
        *,
        penalty: Any = None,
        quadratic_penalty: Any = 0.0,
        priority: Any = 1.0,
        terminal: bool = False,
    ) -> None:
        """Require lower <= function(s, u) <= upper at every stage or, if `terminal`, of function(s) at the last.

        A finite `penalty` or a positive `quadratic_penalty` makes the constraint soft: a violation v then costs
        penalty * v + quadratic_penalty * v^2. `priority` weights the violation if hard constraints conflict. Each of
        the three is a scalar, or has one entry for each value of `function`.
        """
        name = str(name)
        is_reserved = re.fullmatch(rf"{DYNAMICS}|previous input|final time|limit of (s|du)\[\d+\]", name)
        if is_reserved or any(name == constraint.name for constraint in self.definition.constraints):
            raise ValueError(f"There is already a constraint called {name!r}.")
        if lower is None and upper is None:
            raise ValueError(f"The constraint {name!r} needs a bound. For function >= 0, pass lower=0.")
        bounds = create_bounds((f"{name}: lower", f"{name}: upper"), lower, upper)
        weights = _convert_weights(name, penalty, quadratic_penalty, priority)
        self.definition.constraints.append(Constraint(name, function, bounds, *weights, terminal))
        self._transcription = None

    def solve(self, start: Any, *, s_guess: Any = None, u_guess: Any = None, **parameters: Any) -> Trajectory:
        """Return a locally optimal trajectory from the state `start`, found from the guess.

        A parameter has its declared shape, or that with a leading axis over the stages. If the problem uses input
        rates, `u_previous` is the input before the first stage. Raises ValueError or TypeError for an invalid argument
        or function, or if the model is not finite at the guess.
        """
        if self._transcription is None:
            self._transcription = create_transcription(self.definition, create_settings(self.settings))
        transcription, start_time = self._transcription, perf_counter()
        start = convert_to_finite_vector("start", start, self.definition.state_count, "state")
        previous_input = transcription.pop_previous_input(parameters)
        transcription.set_parameters(self.definition.parameters | parameters)
        transcription.set_guess(start, *transcription.convert_guess(s_guess, u_guess))
        transcription.set_initial_conditions(start, previous_input)
        return transcription.solve(start_time)


def _convert_count(name: str, value: Any) -> int:
    if not (isinstance(value, numbers.Integral) and 1 <= int(value) <= MAX_VARIABLES):
        raise ValueError(f"{name} is {value!r}, but must be an integer from 1 to {MAX_VARIABLES:,}.")
    return int(value)


def _convert_final_time(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    bounds = convert_to_floats("final_time", value)
    if bounds.shape != (2,) or not (0 <= bounds[0] <= bounds[1] and bounds[0] < math.inf and bounds[1] > 0):
        raise ValueError(f"final_time is {value!r}, but must be a pair (lower, upper) with 0 <= lower <= upper.")
    return float(bounds[0]), float(bounds[1])


def _convert_free_start(value: Any, state_count: int) -> Vector:
    selection, mask = np.asarray(value), np.zeros(state_count, bool)
    try:
        mask[selection if selection.size else []] = True
    except IndexError:
        raise ValueError(f"free_start is {value!r}, but must be True, False or indices below {state_count}.") from None
    return mask


def _convert_parameters(parameters: Mapping[str, Any], reserved: tuple[str, ...]) -> dict[str, Vector]:
    defaults, reserved = {}, _RESERVED_PARAMETER_NAMES + reserved
    for name, value in parameters.items():
        if not (isinstance(name, str) and name.isidentifier()) or name in reserved:
            raise ValueError(f"A parameter cannot be called {name!r}. Use an identifier other than {reserved}.")
        defaults[name] = array = convert_to_floats(name, value).copy()
        if array.ndim > 2:
            raise ValueError(f"{name} has shape {array.shape}, but a parameter is a number, a vector or a matrix.")
        if np.isnan(array).any():
            raise ValueError(f"{name} has an entry that is NaN.")
    return defaults


def _convert_weights(name: str, penalty: Any, quadratic_penalty: Any, priority: Any) -> tuple[Vector, Vector, Vector]:
    quadratic = convert_to_floats(f"The quadratic_penalty of {name!r}", quadratic_penalty).copy()
    if not ((quadratic >= 0) & (quadratic < math.inf)).all():
        raise ValueError(f"The quadratic_penalty of {name!r} is {quadratic_penalty!r}, but must be finite and >= 0.")
    default = np.where(quadratic > 0, 0.0, math.inf)
    linear = default if penalty is None else convert_to_floats(f"The penalty of {name!r}", penalty).copy()
    if linear.ndim and quadratic.ndim and linear.shape != quadratic.shape:
        raise ValueError(
            f"The penalty of {name!r} has shape {linear.shape}, but its quadratic_penalty {quadratic.shape}."
        )
    if not np.where(quadratic > 0, (linear >= 0) & (linear < math.inf), linear > 0).all():
        expected = "positive (np.inf is allowed), or finite and >= 0 where quadratic_penalty is positive"
        raise ValueError(f"The penalty of {name!r} is {penalty!r}, but must be {expected}.")
    priorities = convert_to_floats(f"The priority of {name!r}", priority).copy()
    if not (priorities > 0).all():
        raise ValueError(f"The priority of {name!r} is {priority!r}, but must be positive (np.inf is allowed).")
    return linear, quadratic, priorities
