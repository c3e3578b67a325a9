"""The functions of one stage of multiple shooting, traced from an `OCPDefinition`.

A stage's variables are the augmented state, the input, the collocation states and the slacks. The augmented state is
the user's state, then the previous input if rates are used, then the final time if it is free. The terminal stage has
only the augmented state and its slacks.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Vector
from flexqp.control.definition import DYNAMICS, Constraint, OCPDefinition
from flexqp.control.integrators import compute_collocation_residuals, get_collocation_times, integrate_rk4
from flexqp.control.schedules import Bounds
from flexqp.control.tracing import requires_argument, trace_function
from flexqp.control.trajectory import RowLabel
from flexqp.nlp.models.symbolic import ca
from flexqp.nlp.validation import convert_to_sized_vector

INPUT_BOUNDS = 0  # The index of the input's bounds in `Stages.bounds`.


class Row(NamedTuple):
    label: RowLabel
    penalty: float = math.inf
    priority: float = math.inf
    bound: tuple[int, int] | None = None  # The index in `Stages.bounds` and the entry. None is the equality g = 0.
    applies_at_start: bool = True  # False if no variable of the first stage affects the row.


class Slack(NamedTuple):
    """A variable v >= 0 that adds sign * v to a row, and penalty * v + quadratic_penalty * v^2 to the cost."""

    row: int
    sign: float
    penalty: float
    quadratic_penalty: float


class Stage(NamedTuple):
    function: ca.Function  # (variables, parameters) -> the cost and the rows. The first rows are minus the next state.
    rows: list[Row]
    slacks: list[Slack]  # The last of the variables.


class Stages(NamedTuple):
    """All that a transcription needs. It holds no Python function, so it can be pickled."""

    step: ca.Function  # (variables, parameters) -> the next augmented state.
    path: Stage
    terminal: Stage
    bounds: list[tuple[Bounds, int]]  # Each with its number of entries.
    horizon: int
    state_count: int
    input_count: int
    has_rates: bool
    rate_bounds: int | None  # Their index in `bounds`.
    final_time: tuple[float, float, float] | None  # Its bounds and its guess, if it is free.
    collocation_times: Vector
    is_start_free: Vector
    parameters: dict[str, Vector]  # The parameter vector has these entries, and then 1 at the first stage only.


class _StageBuilder:
    def __init__(self, variables: list[Any], cost: Any) -> None:
        self._variables, self._cost = variables, cost
        self._values: list[Any] = []
        self._rows: list[Row] = []
        self._slacks: list[Slack] = []

    def add_row(self, value: Any, row: Row, quadratic_penalty: float = 0.0, has_sides: Any = ()) -> None:
        """With a `quadratic_penalty`, the row becomes hard and gets a slack for each of its finite sides."""
        if quadratic_penalty:
            for sign in np.array([1.0, -1.0])[has_sides].tolist():
                slack = type(value).sym("slack")
                self._variables.append(slack)
                self._slacks.append(Slack(len(self._rows), sign, row.penalty, quadratic_penalty))
                self._cost += row.penalty * slack + quadratic_penalty * slack**2
                value = value + sign * slack
            row = row._replace(penalty=math.inf, priority=math.inf)
        self._values.append(value)
        self._rows.append(row)

    def get_inputs(self, parameters: Any) -> list[Any]:
        return [ca.vertcat(*self._variables), parameters]

    def build_stage(self, parameters: Any) -> Stage:
        outputs = [self._cost, ca.vertcat(type(parameters)(0, 1), *self._values)]
        return Stage(ca.Function("stage", self.get_inputs(parameters), outputs), self._rows, self._slacks)


class _Tracer:
    def __init__(self, definition: OCPDefinition, symbol_type: Any) -> None:
        self.definition, self.symbol_type, create_symbol = definition, symbol_type, symbol_type.sym
        functions = [definition.dynamics, definition.stage_cost, *(each.function for each in definition.constraints)]
        uses_du = "du" not in definition.parameters and any(requires_argument(each, "du") for each in functions)
        self.has_rate_bounds = any(side is not None for side in definition.rate_bounds[1:])
        self.has_rates = uses_du or self.has_rate_bounds
        self.s, self.u = create_symbol("s", definition.state_count), create_symbol("u", definition.input_count)
        self.previous_u = create_symbol("previous_u", definition.input_count * self.has_rates)
        self.final_time = create_symbol("final_time", int(definition.final_time_bounds is not None))
        self.is_first = create_symbol("is_first")
        columns = {name: create_symbol(name, value.size) for name, value in definition.parameters.items()}
        self.parameters = ca.vertcat(*columns.values(), self.is_first)
        self.state_symbols = {
            name: ca.reshape(columns[name], value.shape[::-1]).T if value.ndim == 2 else columns[name]
            for name, value in definition.parameters.items()
        } | ({"final_time": self.final_time} if self.final_time.numel() else {})
        self.path_symbols = self.state_symbols | ({"du": self.u - self.previous_u} if uses_du else {})
        is_collocation = definition.dt is not None and definition.integrator == "collocation"
        self.collocation_times = get_collocation_times(definition.substeps) if is_collocation else np.empty(0)
        self.points = [create_symbol("point", definition.state_count) for _ in self.collocation_times]
        self.bounds = [(definition.input_bounds, definition.input_count)]
        state = [self.s, self.previous_u, self.final_time]
        self.path = _StageBuilder([*state, self.u, *self.points], self._trace_path_cost())
        self.terminal = _StageBuilder(state, self._trace_state_cost("terminal_cost", definition.terminal_cost))

    def _trace_state_cost(self, name: str, function: Any) -> Any:
        if function is None:
            return self.symbol_type(0)
        return trace_function(name, function, (self.s,), self.state_symbols, 1)

    def _trace_path_cost(self) -> Any:
        stage_cost, initial_cost = self.definition.stage_cost, self.definition.initial_cost
        cost = self.symbol_type(0)
        if stage_cost is not None:
            cost = trace_function("stage_cost", stage_cost, (self.s, self.u), self.path_symbols, 1)
        if initial_cost is not None:
            cost += ca.if_else(self.is_first, self._trace_state_cost("initial_cost", initial_cost), 0)
        return cost

    def add_dynamics(self) -> Any:
        """Add the rows that link the stage to the next one, and return the next augmented state."""
        definition, s, size = self.definition, self.s, self.definition.state_count

        def evaluate_dynamics(state: Any) -> Any:
            return trace_function("dynamics", definition.dynamics, (state, self.u), self.path_symbols, size)

        dt = self.final_time / definition.horizon if self.final_time.numel() else definition.dt
        residuals = self.symbol_type(0, 1)
        if dt is None:
            next_s = evaluate_dynamics(s)
        elif self.points:
            next_s, residuals = self.points[-1], compute_collocation_residuals(evaluate_dynamics, s, dt, self.points)
        else:
            next_s = integrate_rk4(evaluate_dynamics, s, dt, definition.substeps)
        input_copy = self.u if self.has_rates else self.symbol_type(0, 1)
        blocks = (DYNAMICS, -next_s), ("previous input", -input_copy), ("final time", -self.final_time)
        for name, values in (*blocks, (DYNAMICS, residuals)):
            entry_count = size if name == DYNAMICS else values.numel()
            for index in range(values.numel()):
                self.path.add_row(values[index], Row(RowLabel(name, index % entry_count, entry_count)))
        return ca.vertcat(next_s, input_copy, self.final_time)

    def _register_bounds(self, bounds: Bounds, size: int) -> tuple[int, Any]:
        """Return the index of `bounds`, and the mask of their finite sides."""
        self.bounds.append((bounds, size))
        schedules = self.definition.get_parameter_schedules()
        return len(self.bounds) - 1, bounds.find_finite_sides(size, self.definition.horizon, schedules)

    def add_state_bounds(self) -> None:
        index, has_sides = self._register_bounds(self.definition.state_bounds, self.s.numel())
        for j in np.flatnonzero(has_sides.any(axis=0)).tolist():
            row = Row(RowLabel(f"limit of s[{j}]", 0, 1), priority=1.0, bound=(index, j))
            self.path.add_row(self.s[j], row._replace(applies_at_start=bool(self.definition.is_start_free[j])))
            self.terminal.add_row(self.s[j], row)

    def add_rate_bounds(self) -> int | None:
        if not self.has_rate_bounds:
            return None
        index, has_sides = self._register_bounds(self.definition.rate_bounds, self.u.numel())
        for j in np.flatnonzero(has_sides.any(axis=0)).tolist():
            self.path.add_row(
                self.u[j] - self.previous_u[j], Row(RowLabel(f"limit of du[{j}]", 0, 1), bound=(index, j))
            )
        return index

    def add_constraint(self, constraint: Constraint) -> None:
        name, s, u = constraint.name, self.s, self.u
        leading, symbols = ((s,), self.state_symbols) if constraint.is_terminal else ((s, u), self.path_symbols)
        values = trace_function(f"The constraint {name!r}", constraint.function, leading, symbols)
        if not (size := values.numel()):
            return
        index, has_sides = self._register_bounds(constraint.bounds, size)
        penalty, quadratic_penalty, priority = (
            convert_to_sized_vector(
                f"The {field} of {name!r}", getattr(constraint, field), size, "value of the constraint"
            )
            for field in ("penalty", "quadratic_penalty", "priority")
        )
        depends_on_input = ca.which_depends(values, u, 1, True)
        state_sparsity = ca.DM(ca.jacobian_sparsity(values, ca.vertcat(s, self.final_time)), 1).full()
        is_free = np.r_[self.definition.is_start_free, np.ones(self.final_time.numel())]
        for entry in range(size):
            row = Row(RowLabel(name, entry, size), penalty[entry], priority[entry], (index, entry))
            slacks = quadratic_penalty[entry], has_sides[:, entry]
            if not constraint.is_terminal:
                applies_at_start = bool(depends_on_input[entry] or state_sparsity[entry] @ is_free)
                self.path.add_row(values[entry], row._replace(applies_at_start=applies_at_start), *slacks)
            if not depends_on_input[entry]:
                self.terminal.add_row(ca.substitute(values[entry], u, self.symbol_type.zeros(u.numel())), row, *slacks)


def trace_stages(definition: OCPDefinition, symbol_type: Any) -> Stages:
    """Call the user's functions on symbols of `symbol_type`, which is SX or MX."""
    tracer = _Tracer(definition, symbol_type)
    next_state = tracer.add_dynamics()
    tracer.add_state_bounds()
    rate_bounds = tracer.add_rate_bounds()
    for constraint in definition.constraints:
        tracer.add_constraint(constraint)
    path, terminal = (builder.build_stage(tracer.parameters) for builder in (tracer.path, tracer.terminal))
    final_time = None
    if definition.final_time_bounds and definition.dt:
        final_time = *definition.final_time_bounds, definition.horizon * definition.dt
    return Stages(
        step=ca.Function("step", tracer.path.get_inputs(tracer.parameters), [next_state]),
        path=path,
        terminal=terminal,
        bounds=tracer.bounds,
        horizon=definition.horizon,
        state_count=definition.state_count,
        input_count=definition.input_count,
        has_rates=tracer.has_rates,
        rate_bounds=rate_bounds,
        final_time=final_time,
        collocation_times=tracer.collocation_times,
        is_start_free=definition.is_start_free,
        parameters=definition.parameters,
    )
