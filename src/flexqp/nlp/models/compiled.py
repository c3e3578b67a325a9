"""A `Model` as compiled code sees it."""

from flexqp._jit.arrays import Vector
from flexqp._jit.decorators import entry, kernel
from flexqp._jit.record import Record
from flexqp.nlp.models.base import Model
from flexqp.nlp.models.sx_interpreter import Program, run_program

_INSTRUCTION_WORK = 0.5  # Nanoseconds.


class CompiledModel(Record):
    """The arrays are those of the `Model`, in the user's units."""

    point: Vector
    objective: Vector
    objective_weight: Vector
    multipliers: Vector
    gradient: Vector
    jacobian: Vector
    hessian: Vector
    objective_curvature: Vector

    program_count: int  # For the values, and for the derivatives. It is zero if the caller has to evaluate the model.
    first_values: Program
    last_values: Program
    first_derivatives: Program
    last_derivatives: Program


@entry
def _create_record(arrays: tuple[Vector, Vector, Vector, Vector, Vector, Vector, Vector, Vector]) -> CompiledModel:
    model = CompiledModel()
    model.point, model.objective, model.objective_weight, model.multipliers = arrays[:4]
    model.gradient, model.jacobian, model.hessian, model.objective_curvature = arrays[4:]
    return model


@entry
def _set_programs(model: CompiledModel, count: int, programs: tuple[Program, Program, Program, Program]) -> None:
    model.program_count = count
    model.first_values, model.last_values, model.first_derivatives, model.last_derivatives = programs


def compile_model(model: Model) -> CompiledModel:
    arrays = model.point, model.objective, model.objective_weight, model.multipliers
    compiled = _create_record((*arrays, model.gradient, model.jacobian, model.hessian, model.objective_curvature))
    if programs := model.get_programs():
        values, derivatives = programs
        _set_programs(compiled, len(values), (values[0], values[-1], derivatives[0], derivatives[-1]))
    return compiled


@kernel
def _run_counted(program: Program) -> float:
    run_program(program)
    return _INSTRUCTION_WORK * program.target.size * program.instance_count


@kernel
def evaluate_values(model: CompiledModel) -> float:
    """Run the programs for the values, and return the estimated work."""
    work = _run_counted(model.first_values)
    return work + _run_counted(model.last_values) if model.program_count > 1 else work


@kernel
def evaluate_derivatives(model: CompiledModel) -> float:
    """Run the programs for the derivatives, and return the estimated work."""
    work = _run_counted(model.first_derivatives)
    return work + _run_counted(model.last_derivatives) if model.program_count > 1 else work
