"""The interpreter of CasADi's SX instructions. It needs no CasADi, and nothing is compiled for a model.

A program is a sequence of runs, each of instructions with one opcode, so an opcode is decoded once for a loop. The loop
is over the instances of a batched program, such as the stages of a trajectory, and otherwise over the run.
"""

import math

import numpy as np

from flexqp._jit.arrays import Int64Vector, UInt32Vector, Vector, to_signed, unsigned_range
from flexqp._jit.decorators import entry, formula, kernel
from flexqp._jit.record import Record
from flexqp._jit.simd import Pointer, get_pointer, load_simd, store_simd

MAX_ARGUMENT_COUNT = 4  # Of inputs, and of outputs.
BATCH_SIZE = 64  # Instances that are evaluated together, so that the registers stay in cache.
_WINITZKI_CONSTANT = 0.147

# Opcode INPUT + k reads input k, and OUTPUT + k writes output k. The others have the names of CasADi's operations.
INPUT, OUTPUT, CONST = 0, MAX_ARGUMENT_COUNT, 2 * MAX_ARGUMENT_COUNT
OPERATION_NAMES = (
    "CONST MUL ADD SUB DIV NEG INV SIN COS TAN EXP LOG SQRT POW TANH ASIN ACOS ATAN ATAN2 "
    "SINH COSH ASINH ACOSH ATANH LOG1P EXPM1 HYPOT ERF "
    "FABS SIGN FMIN FMAX FLOOR CEIL COPYSIGN IF_ELSE_ZERO LT LE EQ NE NOT AND OR FMOD REMAINDER ERFINV"
).split()
OPCODE_COUNT = CONST + len(OPERATION_NAMES)
MUL, ADD, SUB, DIV, NEG, INV, SIN, COS, TAN, EXP, LOG, SQRT, POW = range(CONST + 1, CONST + 14)
TANH, ASIN, ACOS, ATAN, ATAN2, SINH, COSH, ASINH, ACOSH, ATANH, LOG1P, EXPM1, HYPOT, ERF = range(POW + 1, POW + 15)
FABS, SIGN, FMIN, FMAX, FLOOR, CEIL, COPYSIGN, IF_ELSE_ZERO, LT, LE, EQ, NE, NOT, AND, OR = range(ERF + 1, ERF + 16)
FMOD, REMAINDER, ERFINV = range(OR + 1, OPCODE_COUNT)

Arguments = tuple[Vector, Vector, Vector, Vector, Vector, Vector, Vector, Vector]


class Program(Record):
    """Instruction k computes register `target[k]` from the registers `left[k]` and `right[k]`.

    For an input or an output, `left[k]` is the index in the argument, and for a constant the index in `constants`.
    If `instance_count` is 1, the program is scheduled: `target[k]` is k for arithmetic, and constants are preloaded.
    """

    runs: UInt32Vector  # The opcode, the first instruction and the end of each run.
    target: UInt32Vector
    left: UInt32Vector
    right: UInt32Vector
    constants: Vector
    registers: Vector
    instance_count: int
    arguments: Arguments  # The inputs, then the outputs.
    strides: Int64Vector  # For each argument, the distance between the data of consecutive instances.


@entry
def create_program(
    code: tuple[UInt32Vector, UInt32Vector, UInt32Vector, UInt32Vector],
    constants: Vector,
    registers: Vector,
    instance_count: int,
    arguments: Arguments,
    strides: Int64Vector,
) -> Program:
    program = Program()
    program.runs, program.target, program.left, program.right = code
    program.constants, program.registers, program.instance_count = constants, registers, instance_count
    program.arguments, program.strides = arguments, strides
    return program


@kernel
def _compute_remainder(a: float, b: float) -> float:
    """Return a - b n for the integer n nearest to a / b, with ties to even. Each subtraction is exact."""
    modulus = abs(b)
    rest = np.fmod(abs(a), 2.0 * modulus)
    if rest > 0.5 * modulus:
        rest -= modulus
        rest -= modulus if rest >= 0.5 * modulus else 0.0
    return -rest if a < 0.0 else rest


@kernel
def _compute_erfinv(a: float) -> float:
    """Refine Winitzki's approximation, whose relative error is 2e-3, by Halley's method."""
    if not abs(a) < 1.0:
        return a * np.inf if abs(a) == 1.0 else np.nan
    logarithm = np.log1p(-a * a)
    offset = 2.0 / (np.pi * _WINITZKI_CONSTANT) + 0.5 * logarithm
    x = np.copysign(np.sqrt(max(np.sqrt(offset**2 - logarithm / _WINITZKI_CONSTANT) - offset, 0.0)), a)
    for _ in range(3):
        step = (math.erf(x) - a) * 0.5 * np.sqrt(np.pi) * np.exp(x * x)
        x -= step / (1.0 + x * step)
    return x


@kernel
def _apply_nonsmooth_operation(opcode: int, a: float, b: float) -> float:
    if opcode <= SIGN:
        return abs(a) if opcode == FABS else np.sign(a)
    if opcode <= FMAX:
        return np.fmin(a, b) if opcode == FMIN else np.fmax(a, b)
    if opcode <= COPYSIGN:
        return np.floor(a) if opcode == FLOOR else np.ceil(a) if opcode == CEIL else np.copysign(a, b)
    if opcode == IF_ELSE_ZERO:
        return b if a != 0.0 else 0.0
    if opcode <= NE:
        return np.float64(a < b if opcode == LT else a <= b if opcode == LE else (a == b) == (opcode == EQ))
    return np.float64(a == 0.0 if opcode == NOT else (a != 0.0) + (b != 0.0) >= (2 if opcode == AND else 1))


@kernel
def _apply_function(opcode: int, a: float, b: float) -> float:
    """Apply an operation whose `opcode` is above INV."""
    if opcode <= TAN:
        return np.sin(a) if opcode == SIN else np.cos(a) if opcode == COS else np.tan(a)
    if opcode <= POW:
        return np.exp(a) if opcode == EXP else np.log(a) if opcode == LOG else np.sqrt(a) if opcode == SQRT else a**b
    if opcode <= ACOS:
        return np.tanh(a) if opcode == TANH else np.arcsin(a) if opcode == ASIN else np.arccos(a)
    if opcode <= SINH:
        return np.arctan(a) if opcode == ATAN else np.arctan2(a, b) if opcode == ATAN2 else np.sinh(a)
    if opcode <= ACOSH:
        return np.cosh(a) if opcode == COSH else np.arcsinh(a) if opcode == ASINH else np.arccosh(a)
    if opcode <= EXPM1:
        return np.arctanh(a) if opcode == ATANH else np.log1p(a) if opcode == LOG1P else np.expm1(a)
    if opcode <= ERF:
        return np.hypot(a, b) if opcode == HYPOT else math.erf(a)
    if opcode <= OR:
        return _apply_nonsmooth_operation(opcode, a, b)
    return np.fmod(a, b) if opcode == FMOD else _compute_remainder(a, b) if opcode == REMAINDER else _compute_erfinv(a)


@formula
def _apply_arithmetic(opcode: int, a: float, b: float) -> float:
    """Apply MUL, ADD, SUB, DIV, NEG or INV to scalars or to SIMD vectors."""
    if opcode <= SUB:
        return a * b if opcode == MUL else a + b if opcode == ADD else a - b
    return a / b if opcode == DIV else -1.0 * a if opcode == NEG else 1.0 / a


@formula
def _execute_arithmetic(opcode: int, program: Program, start: int, end: int, count: int) -> None:
    """This is inlined with a constant `opcode`, which leaves no branch in the loops."""
    registers, left, right = get_pointer(program.registers, 0), program.left, program.right
    if program.instance_count == 1:
        for k in unsigned_range(start, end):
            registers[k] = _apply_arithmetic(opcode, registers[left[k]], registers[right[k]])
    else:
        for k in unsigned_range(start, end):
            out, a, b = _get_batch_registers(program, k)
            for lane in range(0, count, 4):
                store_simd(out, lane, _apply_arithmetic(opcode, load_simd(a, lane), load_simd(b, lane)))


@formula
def _get_batch_registers(program: Program, k: int) -> tuple[Pointer, Pointer, Pointer]:
    return (
        get_pointer(program.registers, BATCH_SIZE * to_signed(program.target[k])),
        get_pointer(program.registers, BATCH_SIZE * to_signed(program.left[k])),
        get_pointer(program.registers, BATCH_SIZE * to_signed(program.right[k])),
    )


@formula
def _execute_function(opcode: int, program: Program, start: int, end: int, count: int) -> None:
    registers, left, right = get_pointer(program.registers, 0), program.left, program.right
    for k in unsigned_range(start, end):
        if program.instance_count == 1:
            registers[k] = _apply_function(opcode, registers[left[k]], registers[right[k]])
        else:
            out, a, b = _get_batch_registers(program, k)
            for lane in range(count):
                out[lane] = program.constants[left[k]] if opcode == CONST else _apply_function(opcode, a[lane], b[lane])


@formula
def _transfer(is_input: bool, program: Program, argument: Pointer, stride: int, run: tuple[int, int, int]) -> None:
    """Copy from `argument` to the registers if `is_input`, and otherwise back."""
    registers, target, index = get_pointer(program.registers, 0), program.target, program.left
    start, end, count = run
    if program.instance_count == 1:
        for k in unsigned_range(start, end):
            if is_input:
                registers[target[k]] = argument[index[k]]
            else:
                argument[index[k]] = registers[target[k]]
    else:
        for k in unsigned_range(start, end):
            lanes, column = get_pointer(registers, BATCH_SIZE * to_signed(target[k])), get_pointer(argument, index[k])
            for lane in range(count):
                if is_input:
                    lanes[lane] = column[lane * stride]
                else:
                    column[lane * stride] = lanes[lane]


@kernel
def _execute_batch(program: Program, first_instance: int, count: int) -> None:
    runs, arguments = program.runs, program.arguments
    for run in range(0, runs.size, 3):
        opcode, start, end = to_signed(runs[run]), to_signed(runs[run + 1]), to_signed(runs[run + 2])
        if opcode == MUL:
            _execute_arithmetic(to_signed(MUL), program, start, end, count)
        elif opcode == ADD:
            _execute_arithmetic(to_signed(ADD), program, start, end, count)
        elif opcode == SUB:
            _execute_arithmetic(to_signed(SUB), program, start, end, count)
        elif opcode == DIV:
            _execute_arithmetic(to_signed(DIV), program, start, end, count)
        elif opcode == NEG:
            _execute_arithmetic(to_signed(NEG), program, start, end, count)
        elif opcode == INV:
            _execute_arithmetic(to_signed(INV), program, start, end, count)
        elif opcode >= CONST:
            _execute_function(opcode, program, start, end, count)
        else:
            stride = program.strides[opcode]
            argument = get_pointer(arguments[opcode], first_instance * stride)
            _transfer(opcode < OUTPUT, program, argument, stride, (start, end, count))


@entry
def run_program(program: Program) -> None:
    """Compute the outputs of every instance from its inputs."""
    for first_instance in range(0, program.instance_count, BATCH_SIZE):
        _execute_batch(program, first_instance, min(BATCH_SIZE, program.instance_count - first_instance))
