"""The C interfaces of `MPC` and `SafetyFilter`. Each is exported from a new copy, so the user's object is unchanged."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from flexqp._jit.calls import get_entry_point
from flexqp.codegen import filter_entries, mpc_entries, sqp_solver
from flexqp.codegen.heap_size import measure_sqp_heap
from flexqp.codegen.image import create_image
from flexqp.codegen.interface import (
    INTEGER,
    OPTIONAL_POINTER,
    POINTER,
    ArrayParameter,
    CFunction,
    Interface,
    describe_result,
)
from flexqp.codegen.model_check import get_programs
from flexqp.codegen.parameter_entries import Parameters, create_parameters
from flexqp.codegen.reachability import SQP_METHODS, check_settings, find_unreachable_modules
from flexqp.control import safety
from flexqp.control.definition import DYNAMICS
from flexqp.control.mpc import MPC
from flexqp.control.safety import SafetyFilter
from flexqp.control.stages import INPUT_BOUNDS
from flexqp.control.transcription import Transcription
from flexqp.nlp import multistart
from flexqp.qp.driver import Driver


class _ControllerExport:
    """The parts that both controllers share."""

    def __init__(self, transcription: Transcription) -> None:
        self._transcription, stages, model = transcription, transcription.stages, transcription.model
        evaluators = transcription._compute_next_state, *model.value_evaluators, *model.derivative_evaluators
        self.next_state = get_programs(evaluators, (stages.step, stages.path.function, stages.terminal.function))[0]
        self.sqp, subproblem, options = get_entry_point(sqp_solver.create_sqp)(
            transcription.solver._context,
            multistart.create_arrays(transcription.solver._table, np.zeros(model.n)),
            int(transcription.settings.max_iterations),
        )
        self._heap_byte_count = measure_sqp_heap(subproblem, options)

    def create_interface(
        self, kind: str, root: Any, initializer: Any, functions: Sequence[CFunction], **substitutions: Any
    ) -> Interface:
        stages, model, settings = self._transcription.stages, self._transcription.model, self._transcription.settings
        sizes = {"state_count": stages.state_count, "input_count": stages.input_count, "horizon": stages.horizon}
        return Interface(
            kind=kind,
            image=create_image(root, omitted_types=[Driver]),
            heap_byte_count=self._heap_byte_count,
            initializer=initializer,
            functions=functions,
            unreachable_modules=find_unreachable_modules(SQP_METHODS, settings.kkt, model.n + model.m),
            constants={},
            substitutions=sizes | {"max_iterations": int(settings.max_iterations)} | substitutions,
        )


def _link_parameters(transcription: Transcription) -> Parameters:
    """Index the bounds that `Transcription.set_schedules` derives from parameters."""
    stages, table = transcription.stages, transcription.model.parameters
    starts = np.cumsum([0, *(value.size for value in stages.parameters.values())])
    indices = dict(zip(stages.parameters, np.split(np.arange(table.size).reshape(table.shape), starts[1:], 1)))  # noqa: B905
    values, links, bound_names = table.flatten(), [np.empty((3, 0), np.int64)], set[str]()
    first_sources = np.full((4, stages.input_count), -1)
    for group, (bounds, size) in enumerate(stages.bounds):
        if not (names := bounds.get_parameter_names()):
            continue
        bound_names |= names
        sources = np.empty((2, len(table), size), np.int64)
        for source, side, constant in zip(
            sources, bounds[1:], bounds.evaluate(size, stages.horizon, transcription.schedules), strict=True
        ):
            if isinstance(side, str):
                source[:] = indices[side]
            else:
                source.flat[:], values = values.size + np.arange(source.size), np.append(values, constant)
        position, stage, entry = transcription._bound_indices[group]
        links += [np.vstack([sources.reshape(2, -1), np.full(sources[0].size, -1)])]
        links += [np.vstack([sources[:, stage, entry], position])]
        if group in (INPUT_BOUNDS, stages.rate_bounds):
            first_sources[2 * (group != INPUT_BOUNDS) :][:2] = sources[:, 0]
    is_bound = np.array([name in bound_names for name in stages.parameters], np.int64)
    arrays = starts, is_bound, *np.hstack(links), first_sources.ravel()
    return get_entry_point(create_parameters)(values, tuple(np.array(array, np.int64) for array in arrays))  # type: ignore[arg-type]


def _declare_parameters(parameters: dict[str, Any]) -> str:
    """A name that is not a C identifier is replaced by the index."""
    lines = []
    for index, (name, value) in enumerate(parameters.items()):
        suffix = name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else index
        shape = " x ".join(map(str, value.shape)) or "1"
        lines.append(f"#define ${{NAME}}_PARAMETER_{suffix} {index} /* [{shape}] */")
    return "\n".join(lines) or "/* There is none. */"


def _describe_mpc(controller: MPC) -> Interface:
    transcription, stages, memory = controller._transcription, controller._transcription.stages, controller._memory
    shared = _ControllerExport(transcription)
    transcription.solver.w[:] = transcription.solver.y[:] = memory.input[:] = 0.0  # `NAME_init` resets them anyway.
    root = get_entry_point(mpc_entries.create_exported_mpc)(
        shared.sqp,
        controller._policy,
        _link_parameters(transcription),
        shared.next_state,
        np.array([row.label.name == DYNAMICS for row in stages.path.rows], float),
    )
    guess = [ArrayParameter(0, memory.state_guess.size), ArrayParameter(1, memory.input_guess.size)]
    step_arguments = [ArrayParameter(0, stages.state_count), *describe_result(1, *mpc_entries.RESULT_FIELD_COUNTS)]
    parameter: list[ArrayParameter | int] = [0, ArrayParameter(1, transcription.model.parameters.size)]  # At most.
    functions = [
        CFunction("step", mpc_entries.step_mpc, [POINTER, POINTER], step_arguments),
        CFunction("reset", mpc_entries.reset_mpc, [OPTIONAL_POINTER, OPTIONAL_POINTER], guess),
        CFunction("set_parameter", mpc_entries.set_parameter, [INTEGER, POINTER], parameter),
        CFunction("set_schedule", mpc_entries.set_schedule, [INTEGER, POINTER], parameter),
        CFunction(
            "set_previous_input", mpc_entries.set_previous_input, [POINTER], [ArrayParameter(0, stages.input_count)]
        ),
        CFunction("set_max_iterations", mpc_entries.set_mpc_iteration_limit, [INTEGER], [0]),
    ]
    parameters = _declare_parameters(stages.parameters)
    return shared.create_interface("mpc", root, mpc_entries.initialize_mpc, functions, parameters=parameters)


def _describe_filter(controller: SafetyFilter) -> Interface:
    rollout, stages = controller._rollout, controller._transcription.stages
    shared = _ControllerExport(controller._transcription)
    simulation, sensitivity = get_programs((rollout.simulate, rollout.differentiate), controller._functions)
    root = get_entry_point(filter_entries.create_exported_filter)(
        shared.sqp, controller._state, (simulation, sensitivity), safety._DYNAMICS_PENALTY_FACTOR
    )
    arguments = [ArrayParameter(0, stages.state_count), ArrayParameter(1, stages.input_count)]
    arguments += describe_result(2, *filter_entries.RESULT_FIELD_COUNTS)
    functions = [
        CFunction("filter", filter_entries.filter_input, [POINTER] * 3, arguments),
        CFunction("reset", filter_entries.reset_filter),
        CFunction("set_max_iterations", filter_entries.set_filter_iteration_limit, [INTEGER], [0]),
    ]
    barrier_count = rollout.sensitivity.shape[1]
    return shared.create_interface(
        "filter", root, filter_entries.initialize_filter, functions, barrier_count=barrier_count
    )


def describe_controller(controller: MPC | SafetyFilter, keywords: dict[str, Any]) -> Interface:
    """Raises TypeError if there are `keywords`, and ValueError if the model or a setting needs Python."""
    if keywords:
        raise TypeError(f"{min(keywords)} cannot be set in export. Pass it to {type(controller).__name__}().")
    check_settings(controller._transcription.settings)
    duplicate = copy.deepcopy(controller)
    return _describe_mpc(duplicate) if isinstance(duplicate, MPC) else _describe_filter(duplicate)
