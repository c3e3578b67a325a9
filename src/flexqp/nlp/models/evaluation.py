"""CasADi functions bound to the arrays that they read and write."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from flexqp._jit.arrays import Array2D
from flexqp._jit.calls import get_entry_point
from flexqp.nlp.models import sx_interpreter
from flexqp.nlp.models.base import Evaluator
from flexqp.nlp.models.sx_instructions import Instructions, read_instructions
from flexqp.nlp.models.sx_interpreter import BATCH_SIZE, CONST, MAX_ARGUMENT_COUNT, OPCODE_COUNT, Program
from flexqp.nlp.models.sx_schedule import schedule_instructions
from flexqp.nlp.models.symbolic import ca

_MAX_INTERPRETED_INSTRUCTIONS = 5_000_000  # Reading and scheduling take 1.5 microseconds and 150 bytes for each.


class InterpretedEvaluator(Evaluator):
    """Evaluation by the SX interpreter, which compiled code can also call."""

    program: Program

    def __init__(self, instructions: Instructions, inputs: Sequence[Array2D], outputs: Sequence[Array2D]) -> None:
        instance_count, constants = len(outputs[0]), instructions.constants
        if instance_count == 1:
            (key, *operands), registers = schedule_instructions(instructions[:4], constants)
        else:
            key, *operands = instructions[:4]
            registers = np.zeros(BATCH_SIZE * (instructions.target.max(initial=0) + 1))
        edges = np.flatnonzero(np.diff(key, prepend=-1, append=-1))
        runs = np.column_stack([key[edges[:-1]] % OPCODE_COUNT, edges[:-1], edges[1:]])
        if instance_count == 1:
            runs = runs[runs[:, 0] != CONST]
        padding = [np.empty((instance_count, 0))] * MAX_ARGUMENT_COUNT
        tables = [table for side in (inputs, outputs) for table in [*side, *padding][:MAX_ARGUMENT_COUNT]]
        strides = np.array([table.strides[0] // table.itemsize if table.size else 0 for table in tables])
        arguments = tuple(
            as_strided(table, ((instance_count - 1) * stride + table.shape[1],), (table.itemsize,))
            for table, stride in zip(tables, strides, strict=True)
        )
        code = tuple(part.ravel().astype(np.uint32) for part in (runs, *operands))
        create_program: Any = get_entry_point(sx_interpreter.create_program)
        self.program = create_program(code, constants, registers, instance_count, arguments, strides)
        self._run_program = get_entry_point(sx_interpreter.run_program)

    def __call__(self) -> None:
        self._run_program(self.program)


@contextlib.contextmanager
def _propagate_interrupt() -> Iterator[None]:
    """Raise the exception of the SIGINT handler again on exit. CasADi's integrators convert it to a plain failure."""
    handler, raised = signal.getsignal(signal.SIGINT), list[BaseException]()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def record_interrupt(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised[0]


class CasadiEvaluator(Evaluator):
    """Evaluation by CasADi. If an integrator or a root finder in the function fails, the outputs are NaN."""

    def __init__(self, function: ca.Function, inputs: Sequence[Array2D], outputs: Sequence[Array2D]) -> None:
        instance_count = len(outputs[0])
        self._function = function if instance_count == 1 else function.map(instance_count)
        self._inputs, self._outputs = [np.ascontiguousarray(table) for table in inputs], outputs
        self._copies = [pair for pair in zip(self._inputs, inputs, strict=True) if pair[0] is not pair[1]]
        self._buffer, self._run = self._function.buffer()  # type: ignore[call-arg]
        for attach, tables in ((self._buffer.set_arg, self._inputs), (self._buffer.set_res, outputs)):
            for index, table in enumerate(tables):
                if table.size:
                    attach(index, table.reshape(-1, copy=False).data)  # type: ignore[call-arg]

    def __call__(self) -> None:
        for copy, table in self._copies:
            copy[:] = table
        with _propagate_interrupt():
            try:
                self._run()
                has_failed, self.error_message = self._buffer.ret() != 0, ""
            except RuntimeError as error:
                has_failed, self.error_message = True, str(error).strip().splitlines()[-1]
        if "KeyboardInterrupt" in self.error_message:  # A `casadi.Callback` raised it.
            raise KeyboardInterrupt
        for table in self._outputs if has_failed else ():
            table.fill(np.nan)


def create_evaluator(function: ca.Function, inputs: Sequence[Any], outputs: Sequence[Any]) -> Evaluator:
    """Bind `function` to its arguments: vectors, or tables with a contiguous row for each instance."""
    inputs, outputs = ([np.atleast_2d(array) for array in side] for side in (inputs, outputs))
    if function.n_instructions() <= _MAX_INTERPRETED_INSTRUCTIONS and (instructions := read_instructions(function)):
        return InterpretedEvaluator(instructions, inputs, outputs)
    return CasadiEvaluator(function, inputs, outputs)
