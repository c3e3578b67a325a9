"""An SQP solver set up for one optimal control problem: its bounds, parameters, guesses and warm starts."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Array2D, Int64Vector, Vector
from flexqp._jit.calls import get_entry_point
from flexqp.control import plan, warm_start
from flexqp.control.definition import DYNAMICS, OCPDefinition
from flexqp.control.schedules import convert_to_schedule
from flexqp.control.stage_model import StageModel, get_stage_columns, split_stages
from flexqp.control.stages import INPUT_BOUNDS, Stages, trace_stages
from flexqp.control.tracing import trace_with_sx_or_mx
from flexqp.control.trajectory import Trajectory, get_row_name
from flexqp.data.conversion import EMPTY_VECTOR
from flexqp.nlp.context import COLD
from flexqp.nlp.models.evaluation import create_evaluator
from flexqp.nlp.preload import load_kernels
from flexqp.nlp.result import SQPResult
from flexqp.nlp.settings import SQPSettings
from flexqp.nlp.solver import SQPSolver
from flexqp.nlp.validation import convert_to_finite_vector
from flexqp.result import Status


class _BoundIndices(NamedTuple):
    """Entry (`stage[k]`, `entry[k]`) of a table of bounds applies to `position[k]` of the solver's bounds."""

    position: Int64Vector
    stage: Int64Vector
    entry: Int64Vector


def create_transcription(definition: OCPDefinition, settings: SQPSettings) -> Transcription:
    return Transcription(trace_with_sx_or_mx(functools.partial(trace_stages, definition)), settings)


class Transcription:
    """`states` and `inputs` are views of the solver's point: the guess before a solve, and the last iterate after."""

    def __init__(self, stages: Stages, settings: SQPSettings) -> None:
        self.stages, self.settings, horizon = stages, settings, stages.horizon
        self._state_size, self._width = stages.step.numel_out(0), stages.step.numel_in(0)
        self._row_count = len(stages.path.rows)
        self._input_columns = slice(self._state_size, self._state_size + stages.input_count)
        self._labels = [row.label for row in stages.path.rows], [row.label for row in stages.terminal.rows]
        functions = stages.path.function, stages.terminal.function
        self.model = model = StageModel(functions, self._state_size, horizon, settings.hessian)
        model.row_name = functools.partial(get_row_name, *self._labels, horizon)
        model.parameters[0, -1] = 1.0
        self.solver = solver = SQPSolver(model, settings)
        load_kernels(settings.hessian)

        self.states, self.inputs = self._split_variables(solver.w)
        self._set_up_layout()
        self._set_up_rows()
        self._set_up_slacks()

        ends = np.cumsum([0, *(value.size for value in stages.parameters.values())])
        self.schedules = {name: model.parameters[:, ends[k] : ends[k + 1]] for k, name in enumerate(stages.parameters)}
        self._bound_parameters = [bounds.get_parameter_names() for bounds, _ in stages.bounds]
        self._bound_parameter_names = set[str]().union(*self._bound_parameters)  # These may be infinite.
        self._input_bounds: tuple[Array2D, ...] = ()
        self.set_parameters(stages.parameters)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.stages, self.settings, self.schedules, self.solver.w, self.solver.y

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Transcription.__init__(self, *state[:2])
        self.set_schedules(state[2])
        self.solver.w[:], self.solver.y[:] = state[3:]

    def _split_variables(self, x: Vector) -> tuple[Array2D, Array2D]:
        horizon, width = self.stages.horizon, self._width
        states = get_stage_columns(x, horizon, width, slice(0, self.stages.state_count))
        return states, x[: horizon * width].reshape(horizon, width)[:, self._input_columns]

    def split_rows(self, vector: Vector) -> tuple[Array2D, Vector]:
        """Return views of the rows of g in one of the solver's vectors: by stage, and the terminal ones."""
        return split_stages(vector[self.model.n :], self.stages.horizon, self._row_count)

    def _set_up_layout(self) -> None:
        stages, solver, parameters = self.stages, self.solver, self.model.parameters
        self._first_bounds = np.repeat([[-np.inf], [np.inf]] * 2, stages.input_count, axis=1)
        self.first_input_window = np.zeros((2, stages.input_count))
        arguments, next_state = (np.zeros(self._width), np.zeros(parameters.shape[1])), np.zeros(self._state_size)
        self._compute_next_state = create_evaluator(stages.step, arguments, [next_state])
        self.layout = get_entry_point(warm_start.create_layout)(
            (stages.horizon, stages.state_count, self._state_size, self._width, self._row_count, self.model.n),
            stages.has_rates,
            (solver.lower, solver.upper, solver.w, solver.y),
            (parameters, self._first_bounds, self.first_input_window),
            (stages.is_start_free.astype(float), *arguments, next_state),
        )
        for function in (warm_start.shift_stages, warm_start.load_stage, warm_start.store_next_state):
            get_entry_point(function)  # Load it now, and not within the deadline of a step.

    def _set_up_rows(self) -> None:
        """Write the penalties, the priorities and the constant bounds, and index the other bounds."""
        stages, solver, n, horizon = self.stages, self.solver, self.model.n, self.stages.horizon
        solver.lower[:], solver.upper[:] = -np.inf, np.inf
        times, indices = np.arange(horizon + 1), [list[Any]() for _ in stages.bounds]
        for j in range(stages.input_count):
            indices[INPUT_BOUNDS].append((times[:-1] * self._width + self._state_size + j, times[:-1], j))
        for stage, stage_times in ((stages.path, times[:-1]), (stages.terminal, times[-1:])):
            for index, row in enumerate(stage.rows):
                positions, first = n + stage_times * self._row_count + index, int(not row.applies_at_start)
                solver.soft_penalty[positions], solver.priority[positions] = row.penalty, row.priority
                if row.bound is None:
                    solver.lower[positions] = solver.upper[positions] = 0.0
                else:
                    indices[row.bound[0]].append((positions[first:], stage_times[first:], row.bound[1]))
        self._bound_indices = [
            _BoundIndices(*np.hstack([np.empty((3, 0), int), *(np.broadcast_arrays(*part) for part in parts)]))
            for parts in indices
        ]
        if stages.final_time:
            positions = times * self._width + self._state_size - 1
            solver.lower[positions], solver.upper[positions] = stages.final_time[:2]

    def _set_up_slacks(self) -> None:
        stages, horizon, table = self.stages, self.stages.horizon, list[Any]([np.empty((5, 0))])
        for stage, times in ((stages.path, np.arange(horizon)), (stages.terminal, np.array([horizon]))):
            for column, slack in enumerate(stage.slacks, stage.function.numel_in(0) - len(stage.slacks)):
                table.append(
                    np.broadcast_arrays(times * self._width + column, times * self._row_count + slack.row, *slack[1:])
                )
        columns = np.hstack(table)
        (self._slack_positions, self._slack_rows), self._slack_weights = columns[:2].astype(int), columns[2:]
        self.solver.lower[self._slack_positions] = 0.0

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Change the named parameters, and the bounds that refer to them. If a value is invalid, nothing changes."""
        declared, horizon = self.stages.parameters, self.stages.horizon
        if unknown := values.keys() - declared.keys():
            raise TypeError(f"{min(unknown)!r} is not a parameter. The parameters are {list(declared)}.")
        self.set_schedules(
            {
                name: convert_to_schedule(
                    name, value, declared[name].shape, horizon, name in self._bound_parameter_names
                )
                for name, value in values.items()
            }
        )

    def set_schedules(self, schedules: dict[str, Array2D]) -> None:
        """Like `set_parameters`, for tables that `convert_to_schedule` returned."""
        bound_tables = {
            index: bounds.evaluate(size, self.stages.horizon, self.schedules | schedules)
            for index, (bounds, size) in enumerate(self.stages.bounds)
            if not self._input_bounds or not self._bound_parameters[index].isdisjoint(schedules)
        }
        for name, table in schedules.items():
            self.schedules[name][:] = table
        for index, (lower, upper) in bound_tables.items():
            position, stage, entry = self._bound_indices[index]
            self.solver.lower[position], self.solver.upper[position] = lower[stage, entry], upper[stage, entry]
            if index == INPUT_BOUNDS:
                self._input_bounds, self._first_bounds[:2] = (lower[:-1], upper[:-1]), (lower[0], upper[0])
            elif index == self.stages.rate_bounds:
                self._first_bounds[2:] = lower[0], upper[0]

    def get_input_bounds(self) -> tuple[Array2D, Array2D]:
        """Return the lower and upper bounds of the input at each stage."""
        return self._input_bounds[0], self._input_bounds[1]

    def pop_previous_input(self, keywords: dict[str, Any], default: Vector = EMPTY_VECTOR) -> Vector:
        """Remove `u_previous` from `keywords` and validate it, unless it is a declared parameter."""
        is_keyword = self.stages.has_rates and "u_previous" not in self.stages.parameters
        if not is_keyword or (value := keywords.pop("u_previous", None)) is None:
            return default
        return convert_to_finite_vector("u_previous", value, self.stages.input_count, "input")

    def convert_guess(self, states: Any, inputs: Any) -> tuple[Array2D | None, Array2D | None]:
        """Return validated copies of `s_guess` and `u_guess`."""
        horizon, state_shape, input_shape = self.stages.horizon, (self.stages.state_count,), (self.stages.input_count,)
        return (
            None if states is None else convert_to_schedule("s_guess", states, state_shape, horizon).copy(),
            None if inputs is None else convert_to_schedule("u_guess", inputs, input_shape, horizon)[:horizon].copy(),
        )

    def set_guess(self, start: Vector, states: Array2D | None, inputs: Array2D | None) -> None:
        """Set a cold start. By default the states equal `start`, and the inputs are the nearest to zero."""
        stages, state_shape = self.stages, (0 if states is None else self.stages.horizon + 1, self.stages.state_count)
        guess = np.zeros(state_shape), np.zeros(self.inputs.shape)  # Copies: the arguments may be views of the point.
        guess[0][:], guess[1][:] = (0.0 if table is None else table for table in (states, inputs))
        final_time = float(stages.final_time[2]) if stages.final_time else np.nan
        times = np.array(stages.collocation_times, float)
        get_entry_point(plan.write_guess)(self.layout, np.array(start, float), guess, times, final_time)

    def set_initial_conditions(self, start: Vector, previous_input: Vector) -> bool:
        """See `warm_start.set_initial_conditions`."""
        return get_entry_point(warm_start.set_initial_conditions)(self.layout, start, previous_input)

    def shift_solution(self) -> None:
        """Move the variables and the multipliers forward by one stage. The last input is repeated."""
        get_entry_point(warm_start.shift_stages)(self.layout)
        self._compute_next_state()
        get_entry_point(warm_start.store_next_state)(self.layout, self.stages.horizon - 1)

    def _simulate_stage(self, stage: int) -> bool:
        get_entry_point(warm_start.load_stage)(self.layout, stage)
        self._compute_next_state()
        return get_entry_point(warm_start.store_next_state)(self.layout, stage)

    def solve(self, start_time: float, kind: int = COLD) -> Trajectory:
        """Solve from the current point. The arguments are those of `SQPSolver.solve`."""
        result = self.solver.solve(start_time, kind, repair_point=self._repair_dynamics)
        if result.status == Status.infeasible and self._violates_dynamics():
            result.status = Status.inaccurate
        if self._slack_rows.size:
            self._convert_slacks_to_violations(result)
        final_time = float(result.x[self._state_size - 1]) if self.stages.final_time else None
        return Trajectory(
            result.status, *self._split_variables(result.x), result.objective, result, self._labels, final_time
        )

    def _violates_dynamics(self) -> bool:
        is_dynamics_row = np.array([label.name == DYNAMICS for label in self._labels[0]], float)
        tolerance = float(max(self.settings.eps_abs, self.settings.eps_rel))
        return get_entry_point(plan.violates_dynamics)(self.layout, is_dynamics_row, tolerance)

    def _repair_dynamics(self) -> bool:
        """Replace states that violate the dynamics by a simulation of the inputs. Return True if that was done."""
        if self.stages.collocation_times.size or not self._violates_dynamics():
            return False
        saved_point = self.solver.w.copy()
        if not (is_finite := all(map(self._simulate_stage, range(self.stages.horizon)))):
            self.solver.w[:] = saved_point
        return is_finite

    def _convert_slacks_to_violations(self, result: SQPResult) -> None:
        """Report a quadratically soft row like a linearly soft one: as a violation, with no part in the objective."""
        slacks, (sign, penalty, quadratic_penalty) = result.x[self._slack_positions], self._slack_weights
        np.add.at(result.violation_g, self._slack_rows, slacks)
        np.subtract.at(result.g, self._slack_rows, sign * slacks)
        result.violation += float(slacks.sum())
        result.objective -= float((penalty + quadratic_penalty * slacks) @ slacks)
