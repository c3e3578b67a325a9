"""The instructions of an SX function as arrays, read through CasADi's instruction API."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flexqp._jit.arrays import Int64Vector, Vector
from flexqp.nlp.models.sx_interpreter import ADD, CONST, INPUT, MUL, OPERATION_NAMES, OUTPUT, POW
from flexqp.nlp.models.symbolic import ca

_OPCODES = {getattr(ca, f"OP_{name}"): CONST + index for index, name in enumerate(OPERATION_NAMES)}
_OPCODES |= {ca.OP_INPUT: INPUT, ca.OP_OUTPUT: OUTPUT, ca.OP_CONSTPOW: POW, ca.OP_SQ: MUL, ca.OP_TWICE: ADD}


class Instructions(NamedTuple):
    """The fields are those of `Program`, in CasADi's order and registers. A unary operation has `right == left`."""

    opcode: Int64Vector
    target: Int64Vector
    left: Int64Vector
    right: Int64Vector
    constants: Vector


def _query_instructions(function: ca.Function, field: str, indices: Iterable[int]) -> Iterator[Any]:
    """Call `function.instruction_<field>` on each index. Without the proxy class, that is 5 times as fast."""
    method = getattr(ca._casadi, f"Function_instruction_{field}")  # type: ignore[attr-defined]
    return map(method, itertools.repeat(function.this), indices)  # type: ignore[attr-defined]


def _read_indices(function: ca.Function, field: str, counts: Int64Vector) -> tuple[Int64Vector, Int64Vector]:
    """Return the first and the last index that `field` lists for each instruction, given the length of each list."""
    lists = _query_instructions(function, field, range(counts.size))
    indices = np.fromiter(itertools.chain(itertools.chain.from_iterable(lists), [0]), np.int64)
    ends = np.cumsum(counts)
    return indices[ends - counts], indices[ends - 1]


def read_instructions(function: ca.Function) -> Instructions | None:
    """Return None if `function` is not an SX function, or has an operation that the interpreter does not implement."""
    if not function.is_a("SXFunction"):
        return None
    size = function.n_instructions()
    operation = np.fromiter(_query_instructions(function, "id", range(size)), np.int64, size)
    opcode, input_count = np.empty((2, size), np.int64)
    for value, example in zip(*np.unique(operation, return_index=True), strict=True):
        if value not in _OPCODES:
            return None
        selected = operation == value
        opcode[selected], input_count[selected] = _OPCODES[value], len(function.instruction_input(int(example)))
    is_input, is_output, constant_indices = opcode == INPUT, opcode == OUTPUT, np.flatnonzero(opcode == CONST)
    left, right = _read_indices(function, "input", input_count)
    target, output_index = _read_indices(function, "output", 1 + is_output)

    # CasADi gives an entry of an argument as (argument, index).
    opcode += np.where(is_input, left, is_output * target)
    target, left = np.where(is_output, left, target), np.where(is_output, output_index, np.where(is_input, right, left))
    left[constant_indices] = np.arange(constant_indices.size)
    constants = np.fromiter(_query_instructions(function, "constant", constant_indices.tolist()), float)
    return Instructions(opcode, target, left, right * (opcode > CONST), constants)
