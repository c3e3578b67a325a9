"""Instruction scheduling, which gives the interpreter long runs in a program of one instance.

Value numbering removes repeated operations, and the rest are sorted by depth in the expression graph and by opcode.
"""

import numpy as np

from flexqp._jit.arrays import Int64Vector, Vector
from flexqp._jit.decorators import entry, kernel
from flexqp.nlp.models.sx_interpreter import ADD, CONST, OPCODE_COUNT, OUTPUT

Code = tuple[Int64Vector, Int64Vector, Int64Vector, Int64Vector]
"""The opcode, the target register, and the left and right operands of each instruction."""


@kernel
def _find_bucket(buckets: Int64Vector, table: Int64Vector, key: int, a: int, b: int) -> int:
    """Return the bucket that refers to the row (key, a, b) of `table`, or else the empty bucket for that row."""
    mask = buckets.size - 1
    bucket = (((a ^ (a >> 32)) * 1_000_003 + b * OPCODE_COUNT + key) * 2_654_435_761 >> 16) & mask
    while buckets[bucket]:
        row = 3 * (buckets[bucket] - 1)
        if table[row] == key and table[row + 1] == a and table[row + 2] == b:
            break
        bucket = (bucket + 1) & mask
    return bucket


@entry
def number_values(code: Code, constant_bits: Int64Vector, buckets: Int64Vector, table: Int64Vector) -> int:
    """Write a row of `table` for each distinct value: depth * OPCODE_COUNT + opcode, and two operands.

    The operands of arithmetic are row numbers, as is the `target` of an output afterwards. Returns the row count.
    """
    opcodes, target, left, right = code
    value_in_register, row_count = np.empty(opcodes.size, np.int64), 0
    for k in range(opcodes.size):
        key, a, b = opcodes[k], left[k], right[k]
        if OUTPUT <= key < CONST:
            target[k] = value_in_register[target[k]]
            continue
        if key == CONST:
            a = constant_bits[a]
        elif key > CONST:
            a, b = value_in_register[a], value_in_register[b]
            if key <= ADD and a > b:  # MUL and ADD commute.
                a, b = b, a
            key += (max(table[3 * a], table[3 * b]) // OPCODE_COUNT + 1) * OPCODE_COUNT
        bucket = _find_bucket(buckets, table, key, a, b)
        if not buckets[bucket]:
            table[3 * row_count], table[3 * row_count + 1], table[3 * row_count + 2] = key, a, b
            row_count += 1
            buckets[bucket] = row_count
        value_in_register[target[k]] = buckets[bucket] - 1
    return row_count


def schedule_instructions(code: Code, constants: Vector) -> tuple[Code, Vector]:
    """Return the sorted code, with depth * OPCODE_COUNT added to each opcode, and the registers with the constants."""
    opcode, target, index = code[0], code[1].copy(), code[2]
    table, buckets = np.zeros((opcode.size, 3), np.int64), np.zeros(2 << opcode.size.bit_length(), np.int64)
    value_count = number_values((opcode, target, index, code[3]), constants.view(np.int64), buckets, table.ravel())
    order = np.argsort(table[:value_count, 0], kind="stable")
    register_of, (key, left, right) = np.argsort(order), table[order].T
    registers = np.where(key == CONST, left.copy().view(float), 0.0)
    is_arithmetic = key > CONST
    left[is_arithmetic], right[is_arithmetic] = register_of[left[is_arithmetic]], register_of[right[is_arithmetic]]
    outputs = np.flatnonzero((opcode >= OUTPUT) & (opcode < CONST))
    outputs = outputs[np.argsort(opcode[outputs], kind="stable")]
    join = np.concatenate
    target = join([np.arange(value_count), register_of[target[outputs]]])
    return (
        join([key, opcode[outputs]]),
        target,
        join([left, index[outputs]]),
        join([right, index[outputs]]),
    ), registers
