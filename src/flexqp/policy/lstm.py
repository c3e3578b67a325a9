"""The policies' networks in compiled code: one LSTM, applied to 16 rows at a time in single precision."""

from flexqp._jit.arrays import Float32Vector, Vector, to_signed, to_unsigned, unsigned_range
from flexqp._jit.decorators import builder, entry, kernel
from flexqp._jit.record import Record
from flexqp._jit.simd import broadcast_scalar, load_simd, store_simd
from flexqp.policy.decision import DECISION_FEATURE_COUNT, SCHEDULE_OUTPUT_COUNT
from flexqp.policy.formulas import (
    FEATURE_COUNT,
    GLOBAL_FEATURE_COUNT,
    ROW_OUTPUT_COUNT,
    compress_feature,
    update_lstm_cell,
)

LANE_COUNT = 16
LEARNED, ADAPTIVE, FIXED = range(3)


class Network(Record):
    """An LSTM with a linear output layer. Both read the inputs, then the hidden state, then a constant one."""

    inputs: int
    hidden: int
    outputs: int
    gates: Float32Vector  # [hidden, inputs + hidden + 1, 4]
    head: Float32Vector  # [outputs, inputs + hidden + 1]


class Weights(Record):
    """The compiled form of a policy. It is immutable, so solvers share it."""

    rule: int
    inequality: Network
    equality: Network
    relaxation: Network  # One output for each step of a round.
    schedule: Network
    fallback: Network
    start: Vector
    first_relaxation: Vector  # The outputs for a cold first round, then for a warm one.


# The gates and the head of each network of `Weights`.
Layers = tuple[
    Float32Vector,
    Float32Vector,
    Float32Vector,
    Float32Vector,
    Float32Vector,
    Float32Vector,
    Float32Vector,
    Float32Vector,
    Float32Vector,
    Float32Vector,
]


@builder
def _create_network(inputs: int, outputs: int, gates: Float32Vector, head: Float32Vector) -> Network:
    network = Network()
    network.inputs = inputs
    network.outputs = outputs
    network.gates = gates
    network.head = head
    network.hidden = head.size // outputs - inputs - 1
    return network


@entry
def create_weights(rule: int, layers: Layers, start: Vector, first_relaxation: Vector) -> Weights:
    weights = Weights()
    feature_count = to_signed(FEATURE_COUNT)
    outputs = to_signed(ROW_OUTPUT_COUNT)
    weights.rule = rule
    weights.start = start
    weights.first_relaxation = first_relaxation
    weights.inequality = _create_network(feature_count, outputs, layers[0], layers[1])
    weights.equality = _create_network(feature_count, outputs, layers[2], layers[3])
    weights.relaxation = _create_network(
        to_signed(GLOBAL_FEATURE_COUNT), first_relaxation.size // 2, layers[4], layers[5]
    )
    feature_count = to_signed(DECISION_FEATURE_COUNT)
    weights.schedule = _create_network(feature_count, to_signed(SCHEDULE_OUTPUT_COUNT), layers[6], layers[7])
    weights.fallback = _create_network(feature_count, to_signed(1), layers[8], layers[9])
    return weights


@kernel
def run_lstm_step(network: Network, block: Float32Vector, memory: Float32Vector, offset: int, reset_state: bool) -> int:
    """Advance `LANE_COUNT` rows by one LSTM step. Return the offset in `memory` of the next rows' state.

    `block` holds the features on entry; the hidden state and then the outputs are written after them. The hidden and
    cell states are at `memory[offset:]`, and are zeroed first if `reset_state`.
    """
    gates = network.gates
    head = network.head
    inputs = network.inputs
    hidden = network.hidden
    width = to_unsigned(inputs + hidden)
    one = to_unsigned(1)
    two = to_unsigned(2)
    three = to_unsigned(3)
    four = to_unsigned(4)
    for unit in range(2 * hidden * reset_state):
        store_simd(memory, offset + unit * LANE_COUNT, 0.0)
    for k in unsigned_range(0, inputs * LANE_COUNT):
        block[k] = compress_feature(block[k])
    for unit in range(hidden):
        store_simd(block, (inputs + unit) * LANE_COUNT, load_simd(memory, offset + unit * LANE_COUNT))
    gate_index = to_unsigned(0)
    for unit in range(hidden):
        bias = gate_index + four * width
        input_gate = broadcast_scalar(gates[bias])
        forget_gate = broadcast_scalar(gates[bias + one])
        cell_gate = broadcast_scalar(gates[bias + two])
        output_gate = broadcast_scalar(gates[bias + three])
        for k in range(inputs + hidden):
            value = load_simd(block, k * LANE_COUNT)
            input_gate = input_gate + gates[gate_index] * value
            forget_gate = forget_gate + gates[gate_index + one] * value
            cell_gate = cell_gate + gates[gate_index + two] * value
            output_gate = output_gate + gates[gate_index + three] * value
            gate_index += four
        gate_index += four
        state, cell = update_lstm_cell(
            input_gate, forget_gate, cell_gate, output_gate, load_simd(memory, offset + (hidden + unit) * LANE_COUNT)
        )
        store_simd(memory, offset + unit * LANE_COUNT, state)
        store_simd(memory, offset + (hidden + unit) * LANE_COUNT, cell)
    for unit in range(hidden):
        store_simd(block, (inputs + unit) * LANE_COUNT, load_simd(memory, offset + unit * LANE_COUNT))
    for output in range(network.outputs):
        first = to_unsigned(output) * (width + one)
        total = broadcast_scalar(head[first + width])
        for k in unsigned_range(0, width):
            total += head[first + k] * load_simd(block, to_signed(k) * LANE_COUNT)
        store_simd(block, (inputs + hidden + output) * LANE_COUNT, total)
    return offset + 2 * hidden * LANE_COUNT
