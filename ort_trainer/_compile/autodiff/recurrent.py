"""Backpropagation through time, for LSTM, GRU and RNN in one direction.

The forward's outputs give every step's previous state, so all gates and their slopes are recomputed in a few large
operations. Only the short recurrence of the gradient itself is left to a Scan.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ort_trainer._compile.autodiff.rules import Gradients, gradient_rule
from ort_trainer._graph import DOMAIN, UnsupportedNodeError, attribute, operands
from ort_trainer._graph.builder import Builder

# step(op, *states, *slices) gives the new states, then one result to stack.
Step = Callable[..., Sequence[ir.Value]]


class _Layer:
    """A recurrent node's tensors, without the axis for directions. Sequences are [length, batch, width]."""

    def __init__(self, op: Builder, node: ir.Node, grads: Sequence[ir.Value | None]) -> None:
        x, from_input, from_hidden, bias, lengths, *initial = operands(node, 8)
        direction = attribute(node, "direction", "forward")
        unusual = {"clip", "input_forget", "layout", "activation_alpha"} & set(node.attributes)
        if node.op_type != "RNN" and "activations" in node.attributes:
            unusual.add("activations")
        if unusual or direction == "bidirectional" or lengths or initial[2] or not (bias and initial[0]):
            raise UnsupportedNodeError(f"the gradient of this form of {node.op_type} is not built")
        self.op = op
        self.node = node
        self.x = x
        self.reverse = direction == "reverse"
        self.length, self.batch, _ = op.dims(x)
        self.width = attribute(node, "hidden_size")
        self.from_input, self.from_hidden = (op.reshape(w, op.dims(w)[1:]) for w in (from_input, from_hidden))
        self.biases = op.node("Split", [op.reshape(bias, op.dims(bias)[1:])], {"num_outputs": 2}, outputs=2)
        self.initial = [op.reshape(state, [self.batch, self.width]) for state in initial if state is not None]
        node.outputs[0].name = node.outputs[0].name or f"{node.name}/sequence"
        self.output = op.reshape(node.outputs[0], [self.length, self.batch, self.width])
        self.previous = self.shifted(self.output, self.initial[0])
        likes = [self.output, *self.initial]
        self.output_grad, *self.final_grads = (
            op.zeros_like(like) if grad is None else op.reshape(grad, op.dims(like))
            for like, grad in zip(likes, [*grads, None, None], strict=False)
        )

    def shifted(self, states: ir.Value, initial: ir.Value) -> ir.Value:
        """Returns the state before each step."""
        op = self.op
        first = op.Unsqueeze(initial, [0])
        if self.reverse:
            parts = op.Slice(states, [1], [2**62], [0]), first
        else:
            parts = first, op.Slice(states, [0], [-1], [0])
        return op.typed_as(op.Concat(*parts, axis=0), states)

    def rows(self, sequence: ir.Value) -> ir.Value:
        return self.op.reshape(sequence, [self.op.product([self.length, self.batch]), self.op.dims(sequence)[-1]])

    def projections(self) -> list[ir.Value]:
        """Returns what the input and the previous state add to the gates."""
        op = self.op
        sides = zip((self.x, self.previous), (self.from_input, self.from_hidden), self.biases, strict=True)
        dims = [self.length, self.batch, op.dims(self.from_hidden)[0]]
        return [op.reshape(op.Gemm(self.rows(x), weight, bias, transB=1), dims) for x, weight, bias in sides]

    def gates(self, joined: ir.Value, count: int) -> Sequence[ir.Value]:
        return self.op.node("Split", [joined], {"axis": 2, "num_outputs": count}, outputs=count)

    def scan(self, step: Step, states: list[ir.Value], sequences: list[ir.Value], *, backward: bool) -> list[ir.Value]:
        """Returns the last states and the stacked result."""
        op = self.op
        inputs: list[ir.Value] = []
        for value, dims in [(s, op.dims(s)) for s in states] + [(s, op.dims(s)[1:]) for s in sequences]:
            inputs.append(ir.val(f"{value.name}/step{len(inputs)}", value.dtype, ir.Shape(dims)))
        inner = op.subgraph("step", inputs)
        body = inner.graph
        body.outputs.extend(inner.Identity(value) for value in step(inner, *body.inputs))
        direction = int(backward != self.reverse)
        attributes = {
            "body": body,
            "num_scan_inputs": len(sequences),
            "scan_input_directions": [direction] * len(sequences),
            "scan_output_directions": [direction],
        }
        *last, stacked = op.node("Scan", [*states, *sequences], attributes, outputs=len(states) + 1)
        stacked.type = self.x.type
        stacked.shape = ir.Shape([self.length, self.batch, op.dims(body.outputs[-1])[1]])
        return [*(op.typed_as(value, state) for value, state in zip(last, states, strict=True)), stacked]

    def gradients(self, input_side: ir.Value, hidden_side: ir.Value, initial_grads: Sequence[ir.Value]) -> Gradients:
        """Returns the gradients of the layer's inputs, from those of the two projections.

        They pass through a node that also has the layer's eight inputs and the gradients of its three outputs, so that
        lowering may compute them from those instead.
        """
        op = self.op
        input_side, hidden_side = map(self.rows, (input_side, hidden_side))
        grads = [
            op.Gemm(input_side, self.from_input),
            op.Gemm(input_side, self.rows(self.x), transA=1),
            op.Gemm(hidden_side, self.rows(self.previous), transA=1),
            op.Concat(op.sum(input_side, [0]), op.sum(hidden_side, [0]), axis=0),
            *initial_grads,
        ]
        inputs = operands(self.node, 8)
        targets = [x for x in inputs if x is not None]
        inputs += [self.output_grad, *self.final_grads, None][:3]
        inputs += [op.reshape(grad, op.dims(x)) for grad, x in zip(grads, targets, strict=True)]
        attributes = {**self.node.attributes, "cell": self.node.op_type}
        results = op.node("RecurrentGrad", inputs, attributes, outputs=len(grads), domain=DOMAIN)
        results = [op.typed_as(result, x) for result, x in zip(results, targets, strict=True)]
        return [*results[:4], None, *results[4:]]


def _sigmoid_slope(op: Builder, y: ir.Value) -> ir.Value:
    return op.Mul(y, op.Sub(1.0, y))


def _tanh_slope(op: Builder, y: ir.Value) -> ir.Value:
    return op.Sub(1.0, op.Mul(y, y))


@gradient_rule("RNN")
def _rnn(op: Builder, node: ir.Node, *grads: ir.Value | None) -> Gradients:
    layer = _Layer(op, node, grads)
    activation = attribute(node, "activations", ["Tanh"])[0]
    if activation not in ("Tanh", "Relu"):
        raise UnsupportedNodeError(f"the gradient of an RNN with {activation} is not built")
    slope = _tanh_slope(op, layer.output) if activation == "Tanh" else op.Sign(layer.output)

    def step(op: Builder, carried: ir.Value, grad: ir.Value, slope: ir.Value) -> list[ir.Value]:
        gate_grad = op.Mul(op.Add(carried, grad), slope)
        return [op.MatMul(gate_grad, layer.from_hidden), gate_grad]

    *initial_grads, gate_grads = layer.scan(step, layer.final_grads, [layer.output_grad, slope], backward=True)
    return layer.gradients(gate_grads, gate_grads, initial_grads)


@gradient_rule("GRU")
def _gru(op: Builder, node: ir.Node, *grads: ir.Value | None) -> Gradients:
    # h = (1 - update) * new + update * previous, with new = tanh(from_input + reset * from_hidden).
    layer = _Layer(op, node, grads)
    if not attribute(node, "linear_before_reset", 0):
        return _gru_that_resets_first(op, layer)
    from_input, from_hidden = (layer.gates(side, 3) for side in layer.projections())
    update, reset = (op.Sigmoid(op.Add(from_input[gate], from_hidden[gate])) for gate in (0, 1))
    new = op.Tanh(op.Add(from_input[2], op.Mul(reset, from_hidden[2])))
    new_slope = op.Mul(op.Sub(1.0, update), _tanh_slope(op, new))
    update_slope = op.Mul(op.Sub(layer.previous, new), _sigmoid_slope(op, update))
    reset_slope = op.Mul(op.Mul(new_slope, from_hidden[2]), _sigmoid_slope(op, reset))
    slopes = [op.Concat(update_slope, reset_slope, last, axis=2) for last in (new_slope, op.Mul(new_slope, reset))]

    def step(op: Builder, carried: ir.Value, grad: ir.Value, slopes: ir.Value, update: ir.Value) -> list[ir.Value]:
        grad = op.Add(carried, grad)
        repeated = op.Concat(grad, grad, grad, axis=1)
        return [op.Add(op.MatMul(op.Mul(repeated, slopes), layer.from_hidden), op.Mul(grad, update)), repeated]

    sequences = [layer.output_grad, slopes[1], update]
    *initial_grads, repeated = layer.scan(step, layer.final_grads, sequences, backward=True)
    return layer.gradients(op.Mul(repeated, slopes[0]), op.Mul(repeated, slopes[1]), initial_grads)


def _gru_that_resets_first(op: Builder, layer: _Layer) -> Gradients:
    # ONNX's default, which PyTorch lacks: new = tanh(from_input + projection(reset * previous)).
    from_input, from_hidden = (layer.gates(side, 3) for side in layer.projections())
    update, reset = (op.Sigmoid(op.Add(from_input[gate], from_hidden[gate])) for gate in (0, 1))
    sizes = [2 * layer.width, layer.width]
    to_gates, to_new = op.node("Split", [layer.from_hidden, sizes], outputs=2)
    remembered = op.Mul(reset, layer.previous)
    new_bias = op.node("Split", [layer.biases[1], sizes], outputs=2)[1]
    new = op.Tanh(op.Add(op.Add(from_input[2], op.MatMul(remembered, op.swap(to_new, 0, 1))), new_bias))
    slopes = [
        op.Mul(op.Sub(layer.previous, new), _sigmoid_slope(op, update)),
        op.Mul(layer.previous, _sigmoid_slope(op, reset)),
        op.Mul(op.Sub(1.0, update), _tanh_slope(op, new)),
    ]

    def step(op: Builder, carried: ir.Value, grad: ir.Value, *slices: ir.Value) -> list[ir.Value]:
        update, reset, update_slope, reset_slope, new_slope = slices
        grad = op.Add(carried, grad)
        new_grad = op.Mul(grad, new_slope)
        remembered_grad = op.MatMul(new_grad, to_new)
        gate_grads = op.Concat(op.Mul(grad, update_slope), op.Mul(remembered_grad, reset_slope), axis=1)
        direct = op.Add(op.Mul(grad, update), op.Mul(remembered_grad, reset))
        return [op.Add(op.MatMul(gate_grads, to_gates), direct), op.Concat(gate_grads, new_grad, axis=1)]

    sequences = [layer.output_grad, update, reset, *slopes]
    *initial_grads, gate_grads = layer.scan(step, layer.final_grads, sequences, backward=True)
    grads = list(layer.gradients(gate_grads, gate_grads, initial_grads))
    for_new = op.Gemm(layer.rows(layer.gates(gate_grads, 3)[2]), layer.rows(remembered), transA=1)
    grads[2] = op.Concat(op.Slice(grads[2], [0], sizes[:1], [1]), op.Unsqueeze(for_new, [0]), axis=1)
    return grads


@gradient_rule("LSTM")
def _lstm(op: Builder, node: ir.Node, *grads: ir.Value | None) -> Gradients:
    # cell = forget * previous cell + admit * candidate, and h = emit * tanh(cell).
    layer = _Layer(op, node, grads)
    *sigmoid_gates, candidate = layer.gates(op.Add(*layer.projections()), 4)
    admit, emit, forget = map(op.Sigmoid, sigmoid_gates)
    candidate = op.Tanh(candidate)

    def cell_step(op: Builder, cell: ir.Value, forget: ir.Value, added: ir.Value) -> list[ir.Value]:
        return [op.Add(op.Mul(cell, forget), added)] * 2

    _, cells = layer.scan(cell_step, layer.initial[1:], [forget, op.Mul(admit, candidate)], backward=False)
    squashed = op.Tanh(cells)
    slopes = op.Concat(
        op.Mul(candidate, _sigmoid_slope(op, admit)),
        op.Mul(squashed, _sigmoid_slope(op, emit)),
        op.Mul(layer.shifted(cells, layer.initial[1]), _sigmoid_slope(op, forget)),
        op.Mul(admit, _tanh_slope(op, candidate)),
        axis=2,
    )

    def step(op: Builder, hidden_grad: ir.Value, cell_grad: ir.Value, *slices: ir.Value) -> list[ir.Value]:
        grad, cell_slope, slopes, forget = slices
        hidden_grad = op.Add(hidden_grad, grad)
        cell_grad = op.Add(cell_grad, op.Mul(hidden_grad, cell_slope))
        gate_grads = op.Mul(op.Concat(cell_grad, hidden_grad, cell_grad, cell_grad, axis=1), slopes)
        return [op.MatMul(gate_grads, layer.from_hidden), op.Mul(cell_grad, forget), gate_grads]

    sequences = [layer.output_grad, op.Mul(emit, _tanh_slope(op, squashed)), slopes, forget]
    *initial_grads, gate_grads = layer.scan(step, layer.final_grads, sequences, backward=True)
    return layer.gradients(gate_grads, gate_grads, initial_grads)
