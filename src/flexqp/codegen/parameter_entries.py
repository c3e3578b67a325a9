"""The parameters of an exported MPC. Changes are staged, so that two bounds can move past each other together."""

import numpy as np

from flexqp._jit.arrays import Int64Vector, Vector
from flexqp._jit.decorators import entry, formula, kernel
from flexqp._jit.record import Record
from flexqp.codegen import error_codes
from flexqp.control.warm_start import StageLayout
from flexqp.data.standard_form import INFINITE
from flexqp.data.vectors import copy_vector


class Parameters(Record):
    values: Vector  # The staged copy of `StageLayout.parameters`, and then the constant sides of bounds.
    column_starts: Int64Vector  # Of each parameter in that table, and the end of the last.
    is_bound: Int64Vector  # For each parameter. Only a bound may be infinite.

    # For each pair of bounds that depends on a parameter: its indices in `values`, and in the solver's bounds or -1.
    lower_sources: Int64Vector
    upper_sources: Int64Vector
    targets: Int64Vector
    first_sources: Int64Vector  # The index in `values` of each entry of `StageLayout.first_bounds`, or -1.
    has_changes: bool


@entry
def create_parameters(
    values: Vector, indices: tuple[Int64Vector, Int64Vector, Int64Vector, Int64Vector, Int64Vector, Int64Vector]
) -> Parameters:
    parameters = Parameters()
    parameters.values = values
    parameters.column_starts, parameters.is_bound, parameters.lower_sources = indices[:3]
    parameters.upper_sources, parameters.targets, parameters.first_sources = indices[3:]
    return parameters


@kernel
def stage_parameter(parameters: Parameters, layout: StageLayout, index: int, table: Vector, is_schedule: bool) -> int:
    """`table` starts with one value of the parameter or, if `is_schedule`, with one for each stage."""
    if not 0 <= index < parameters.is_bound.size:
        return error_codes.INVALID_INDEX
    first_column, (stage_count, width) = parameters.column_starts[index], layout.parameters.shape
    size = parameters.column_starts[index + 1] - first_column
    for k in range(size * (stage_count if is_schedule else 1)):
        if np.isnan(table[k]) or abs(table[k]) == np.inf and not parameters.is_bound[index]:
            return error_codes.NOT_FINITE
    for stage in range(stage_count):
        copy_vector(table[stage * size * is_schedule :][:size], parameters.values[stage * width + first_column :])
    parameters.has_changes = True
    return error_codes.OK


@formula
def _convert_bound(value: float) -> float:
    return value * np.inf if abs(value) >= INFINITE else value


@kernel
def commit_parameters(parameters: Parameters, layout: StageLayout) -> int:
    """Apply the staged changes or, if they make a pair of bounds invalid, discard them."""
    if not parameters.has_changes:
        return error_codes.OK
    values, width, is_valid, parameters.has_changes = parameters.values, layout.parameters.shape[1], True, False
    for k in range(parameters.targets.size):
        lower, upper = values[parameters.lower_sources[k]], values[parameters.upper_sources[k]]
        is_valid &= _convert_bound(lower) <= _convert_bound(upper) and lower < INFINITE and upper > -INFINITE
    for stage in range(len(layout.parameters)):
        staged, current = values[stage * width :][:width], layout.parameters[stage]
        copy_vector(staged if is_valid else current, current if is_valid else staged)
    if not is_valid:
        return error_codes.INVALID_BOUNDS
    for k, target in enumerate(parameters.targets):
        if target >= 0:
            layout.lower[target] = _convert_bound(values[parameters.lower_sources[k]])
            layout.upper[target] = _convert_bound(values[parameters.upper_sources[k]])
    for k, source in enumerate(parameters.first_sources):
        if source >= 0:
            layout.first_bounds[divmod(k, layout.first_bounds.shape[1])] = _convert_bound(values[source])
    return error_codes.OK
