"""The cases for every gradient rule: a graph in ONNX's text syntax, its inputs, and the same in PyTorch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ort_trainer._compile.fusions.attention_node import Change
from ort_trainer._graph import DOMAIN

torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape)


def positive(*shape):
    return torch.rand(shape) + 0.5


def unit(*shape):
    return torch.rand(shape) * 1.6 - 0.8


def tied(*shape):
    """Whole numbers from -3 to 3: full of ties, zeros and values exactly at kinks."""
    return torch.randint(-3, 4, shape).float()


def ints(*values):
    return torch.tensor(values)


@dataclass
class Row:
    """`code` computes y from the inputs a, b, c and so on. Those that are floating are differentiated."""

    code: str
    reference: Callable
    inputs: tuple
    rule: str


ROWS = []


def row(code, reference, *inputs, rule=None):
    code = code if " = " in code else f"y = {code}"
    rule = rule or code.rpartition(" = ")[2].partition("(")[0].partition("<")[0].removeprefix(f"{DOMAIN}.")
    ROWS.append(Row(code, reference, inputs, rule))


def attributes(**values):
    return "<" + ",".join(f"{key}={value!r}".replace("'", '"') for key, value in values.items()) + ">"


def constant(name, *values, kind="ints"):
    return f"{name} = Constant<value_{kind}={list(values)}>() "


BROADCASTS = [((4, 3), (4, 3)), ((4, 3), (3,)), ((), (2, 1)), ((2, 1, 3), (4, 1)), ((1,), ()), ((0, 3), (3,))]

for name, function, sample in [
    ("Abs", torch.abs, tied), ("Neg", torch.neg, normal), ("Exp", torch.exp, normal), ("Log", torch.log, positive),
    ("Sqrt", torch.sqrt, positive), ("Reciprocal", torch.reciprocal, positive), ("Erf", torch.erf, normal),
    ("Sin", torch.sin, normal), ("Cos", torch.cos, normal), ("Tan", torch.tan, unit), ("Asin", torch.asin, unit),
    ("Acos", torch.acos, unit), ("Atan", torch.atan, normal), ("Sinh", torch.sinh, normal),
    ("Cosh", torch.cosh, normal), ("Asinh", torch.asinh, normal), ("Atanh", torch.atanh, unit),
    ("Acosh", torch.acosh, lambda *shape: positive(*shape) + 1), ("Identity", torch.clone, normal),
    ("Floor", torch.floor, normal), ("Ceil", torch.ceil, normal), ("Round", torch.round, normal),
    ("Sign", torch.sign, normal), ("Sigmoid", torch.sigmoid, normal), ("Tanh", torch.tanh, normal),
    ("Softplus", F.softplus, tied), ("Relu", F.relu, tied), ("Gelu", F.gelu, normal), ("Mish", F.mish, normal),
    ("Gelu<approximate=\"tanh\">", lambda x: F.gelu(x, approximate="tanh"), normal), ("Selu", F.selu, tied),
    ("LeakyRelu<alpha=0.2>", lambda x: F.leaky_relu(x, 0.2), tied), ("Elu<alpha=0.7>", lambda x: F.elu(x, 0.7), tied),
    ("Celu<alpha=0.7>", lambda x: F.celu(x, 0.7), tied), ("HardSwish", F.hardswish, tied),
    ("HardSigmoid<alpha=0.16666667,beta=0.5>", F.hardsigmoid, tied),
]:  # fmt: skip
    row(f"{name}(a)", function, sample(5, 7))
    row(f"{name}(a)", function, sample())

for name, function, sample in [
    ("Add", torch.add, normal), ("Sub", torch.sub, normal), ("Mul", torch.mul, normal), ("Div", torch.div, positive),
    ("Pow", torch.pow, positive), ("Max", torch.maximum, tied), ("Min", torch.minimum, tied),
    ("Mod<fmod=1>", torch.fmod, positive),
]:  # fmt: skip
    for first, second in BROADCASTS:
        row(f"{name}(a, b)", function, sample(*first), sample(*second))

for power in (0.0, 1.0, 2.0, 3.0, 0.5, -1.5):
    row(constant("p", power, kind="floats") + "y = Pow(a, p)", lambda x, p=power: x**p, positive(4))
row("Pow(a, b)", torch.pow, torch.tensor([0.0, 0.0, 2.0]), torch.tensor([0.0, 2.0, 0.0]))
row("Mul(a, a)", lambda x: x * x, normal(3))
row("t = Cast<to=11>(a) y = Cast<to=1>(t)", lambda x: x.double().float(), normal(3))
row("Where(a, b, c)", torch.where, normal(4, 1) > 0, normal(3), normal(4, 3))


def clip(x, low, high=torch.inf):
    """torch.clamp, whose gradient at a bound changed in PyTorch 2.14, as it was before."""
    return torch.where(x < low, low, torch.where(x > high, high, x))


row("Clip(a, b, c)", clip, tied(6, 6), torch.tensor(-1.0), torch.tensor(2.0))
row("Clip(a, b)", clip, tied(6, 6), torch.tensor(0.0))
row("PRelu(a, b)", lambda x, slope: F.prelu(x, slope.flatten()), tied(4, 3, 5), normal(3, 1))
row(f"{DOMAIN}.Hardtanh<low=-1.0,high=2.0>(a)", lambda x: F.hardtanh(x, -1, 2), tied(6, 6))
row(f"{DOMAIN}.Huber<delta=2.0>(a)", lambda x: F.huber_loss(x, x * 0, reduction="none", delta=2.0), tied(6, 6))
row("Trilu<upper=0>(a, b)", lambda x, k: x.tril(int(k)), normal(2, 4, 5), torch.tensor(1))
row(
    f"{DOMAIN}.DropoutWithBits<threshold=30000,scale=2.0>(a, b)",
    lambda x, bits: x * (bits.int() >= 30000) * 2,
    normal(5, 9),
    torch.randint(65536, (5, 9)).to(torch.uint16),
)

for name, function, sample in [
    ("ReduceSum", torch.sum, normal), ("ReduceMean", torch.mean, normal), ("ReduceMax", torch.amax, tied),
    ("ReduceMin", torch.amin, tied), ("ReduceLogSumExp", torch.logsumexp, normal),
    ("ReduceL1", lambda x, *rest: torch.linalg.vector_norm(x, 1, *rest), tied),
    ("ReduceL2", lambda x, *rest: torch.linalg.vector_norm(x, 2, *rest), lambda *shape: tied(*shape).div(3).trunc()),
]:  # fmt: skip
    for axes, keep in [([1], True), ([-1], False), ([0, -1], False), ([0, 1, 2], True)]:
        code = constant("axes", *axes) + f"y = {name}<keepdims={int(keep)}>(a, axes)"
        row(code, lambda x, f=function, axes=axes, keep=keep: f(x, axes, keep), sample(3, 4, 2))
    row(f"{name}<keepdims=0>(a)", lambda x, f=function: f(x, [0, 1], False), sample(3, 4))
row(constant("axes", -1) + "y = ReduceProd<keepdims=0>(a, axes)", lambda x: x.prod(-1), tied(12, 4))
row("CumSum(a, b)", lambda x, axis: x.cumsum(int(axis)), normal(3, 4), torch.tensor(-1))

row("Reshape(a, b)", lambda x, shape: x.reshape(shape.tolist()), normal(2, 6), ints(3, -1))
row("Flatten<axis=2>(a)", lambda x: x.flatten(0, 1), normal(2, 3, 4))
row(constant("axes", -1) + "y = Squeeze(a, axes)", lambda x: x.squeeze(-1), normal(3, 1))
row(constant("axes", 0) + "y = Unsqueeze(a, axes)", lambda x: x[None], normal())
row("Transpose<perm=[2,0,1]>(a)", lambda x: x.permute(2, 0, 1), normal(2, 3, 4))
row("Transpose(a)", lambda x: x.T, normal(2, 3))
row("Expand(a, b)", lambda x, shape: x.expand(shape.tolist()), normal(3, 1), ints(2, 3, 4))
row("Tile(a, b)", lambda x, repeats: x.repeat(repeats.tolist()), normal(2, 3), ints(3, 2))
row("Concat<axis=-1>(a, b, a)", lambda a, b: torch.cat([a, b, a], -1), normal(2, 3), normal(2, 1))
row(constant("sizes", 1, 3, 2) + "p, y, q = Split<axis=-1>(a, sizes)", lambda x: x[:, 1:4], normal(2, 6))
row('DepthToSpace<blocksize=2,mode="CRD">(a)', lambda x: F.pixel_shuffle(x, 2), normal(2, 8, 3, 2))
for start, end, step, reference in [
    (1, 4, 1, lambda x: x[:, 1:4]), (-2, 99, 1, lambda x: x[:, -2:]), (-99, -1, 1, lambda x: x[:, :-1]),
    (4, 2, 1, lambda x: x[:, 4:2]), (1, 99, 2, lambda x: x[:, 1::2]), (-1, -99, -1, lambda x: x.flip(1)),
]:  # fmt: skip
    code = constant("axes", -1) + constant("steps", step) + "y = Slice(a, b, c, axes, steps)"
    row(code, lambda x, *_, f=reference: f(x), normal(3, 6), ints(start), ints(end))
for mode, theirs in [("constant", "constant"), ("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular")]:
    code = constant("pads", 0, 1, 2, 0, 2, 1) + f'y = Pad<mode="{mode}">(a, pads)'
    row(code, lambda x, mode=theirs: F.pad(x, (2, 1, 1, 2), mode), normal(2, 4, 5))
row("Pad(a, b)", lambda x, _: F.pad(x, (-1, 2)), normal(2, 4), ints(0, -1, 0, 2))

for table_rows in (3, 600, 9000):  # each size has a lowering of its own
    row("Gather(a, b)", lambda table, indices: table[indices], normal(table_rows, 4), ints([-1, 0, 0], [2, 0, 1]))
row("Gather<axis=-1>(a, b)", lambda x, index: x[..., index], normal(2, 3, 4), torch.tensor(-2))
row(
    f"{DOMAIN}.PaddedEmbedding<padding_idx=1>(a, b)",
    lambda table, ids: F.embedding(ids, table, 1),
    normal(4, 3),
    ints([1, 0], [1, 3]),
)
row("GatherElements<axis=-1>(a, b)", lambda x, indices: x.gather(-1, indices), normal(3, 4), ints([0, 0], [3, 1]))
row("GatherND(a, b)", lambda x, at: x[at[:, 0], at[:, 1]], normal(3, 4, 2), ints([0, -1], [2, 1], [0, 3]))
row("y, i = TopK<axis=0>(a, b)", lambda x, _: x.topk(2, 0).values, normal(5, 3), ints(2))
row(
    "ScatterElements<axis=1>(a, b, c)",
    lambda x, at, new: x.scatter(1, at, new),
    normal(2, 4),
    ints([3, 0], [1, 2]),
    normal(2, 2),
)
row(
    'ScatterElements<axis=1,reduction="add">(a, b, c)',
    lambda x, at, new: x.scatter_add(1, at, new),
    normal(2, 4),
    ints([3, 3], [1, 2]),
    normal(2, 2),
)
row("ScatterND(a, b, c)", lambda x, at, new: x.index_put((at[:, 0],), new), normal(4, 3), ints([2], [0]), normal(2, 3))
row(
    'ScatterND<reduction="add">(a, b, c)',
    lambda x, at, new: x.index_put((at[:, 0],), new, True),
    normal(4, 3),
    ints([2], [-2], [0]),
    normal(3, 3),
)

for first, second in [
    ((3, 4), (4, 2)), ((4,), (4,)), ((4,), (4, 2)), ((3, 4), (4,)), ((2, 3, 4), (4, 5)), ((3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)),
]:  # fmt: skip
    row("MatMul(a, b)", torch.matmul, normal(*first), normal(*second))
for flip_a, flip_b, bias in [(0, 0, (2,)), (0, 1, (3, 1)), (1, 0, ()), (1, 1, (3, 2))]:
    row(
        f"Gemm{attributes(transA=flip_a, transB=flip_b, alpha=0.5, beta=2.0)}(a, b, c)",
        lambda a, b, c, i=flip_a, j=flip_b: torch.addmm(c, a.T if i else a, b.T if j else b, alpha=0.5, beta=2),
        *(normal(4, 3) if flip_a else normal(3, 4), normal(2, 4) if flip_b else normal(4, 2), normal(*bias)),
    )

for axis in (0, -1):
    row(f"Softmax<axis={axis}>(a)", lambda x, axis=axis: x.softmax(axis), normal(3, 37))
    row(f"LogSoftmax<axis={axis}>(a)", lambda x, axis=axis: x.log_softmax(axis), normal(3, 37))
for reduction in ("none", "mean", "sum"):
    code = f"SoftmaxCrossEntropyLoss{attributes(reduction=reduction, ignore_index=1)}(a, b)"
    row(
        code,
        lambda x, y, r=reduction: F.cross_entropy(x, y, ignore_index=1, reduction=r),
        normal(4, 19),
        ints(0, 1, 18, 0),
    )
    flip = int(reduction != "sum")
    settings = attributes(reduction=reduction, ignore_index=1, flip_weight=flip)
    row(
        f"y, logits = {DOMAIN}.ProjectedLoss{settings}(a, b, c, d, e)",
        lambda x, w, y, bias, _, r=reduction, flip=flip: F.cross_entropy(
            F.linear(x, w if flip else w.T, bias).flatten(0, 1), y, ignore_index=1, reduction=r
        ),
        normal(2, 2, 3),
        normal(19, 3) if flip else normal(3, 19),
        ints(0, 1, 18, 0),
        normal(19),
        ints(4, 19),
    )
for shape in ((19,), (3, 19)):
    code = f"LayerNormalization<axis={-len(shape)}>(a, b, c)"
    row(code, lambda x, *affine, s=shape: F.layer_norm(x, s, *affine), normal(2, 3, 19), normal(*shape), normal(*shape))
for shape in ((6, 3), (2, 3, 4, 5)):
    code = f"y, m, v = {DOMAIN}.BatchNormTraining<epsilon=0.01>(a, b, c)"
    row(
        code,
        lambda x, *affine: F.batch_norm(x, None, None, *affine, True, eps=0.01),
        normal(*shape),
        normal(3),
        normal(3),
    )
row(
    constant("m", 0.5, -1.0, kind="floats")
    + constant("v", 2.0, 0.25, kind="floats")
    + "y = BatchNormalization(a, b, c, m, v)",
    lambda x, *affine: F.batch_norm(x, torch.tensor([0.5, -1.0]), torch.tensor([2.0, 0.25]), *affine),
    *(normal(3, 2, 4), normal(2), normal(2)),
)

# Channels and kernels are chosen to reach each lowering of the weight's gradient.
for size, (outputs, inputs, *kernel), stride, pad, dilation, groups in [
    ([9], (4, 3, 3), 1, 1, 1, 1), ([8, 9], (4, 2, 3, 2), 2, 1, 1, 2), ([9, 8], (6, 1, 3, 3), 1, 2, 2, 3),
    ([5, 4, 6], (2, 2, 2, 3, 2), 2, 1, 1, 1), ([7, 9], (4, 3, 2, 2), 2, 0, 1, 1), ([4, 5], (4, 3, 1, 1), 1, 0, 1, 1),
    ([6, 7], (4, 40, 3, 3), 2, 1, 1, 2), ([4, 4], (200, 170, 2, 2), 1, 1, 1, 1), ([150], (4, 2, 70), 3, 2, 2, 2),
    ([5, 6], (4, 3, 1, 1), 2, 0, 1, 1),
]:  # fmt: skip
    rank = len(size)
    window = {"strides": [stride] * rank, "pads": [pad] * 2 * rank, "dilations": [dilation] * rank, "group": groups}
    settings = {"stride": stride, "padding": pad, "dilation": dilation, "groups": groups}
    weight = normal(outputs, inputs, *kernel) / 8
    row(
        f"Conv{attributes(**window)}(a, b, c)",
        lambda *tensors, f=getattr(F, f"conv{rank}d"), settings=settings: f(*tensors, **settings),
        *(normal(2, inputs * groups, *size), weight, normal(outputs)),
    )
    row(
        f"ConvTranspose{attributes(**window, output_padding=[stride - 1] * rank)}(a, b, c)",
        lambda *tensors, f=getattr(F, f"conv_transpose{rank}d"), s=settings: f(
            *tensors, **s, output_padding=s["stride"] - 1
        ),
        *(normal(2, outputs, *size), weight, normal(inputs * groups)),
    )
for size, kernel, stride, pad, ceil in [
    ([7, 6], 2, 2, 0, 0),
    ([7, 8], 3, 2, 1, 1),
    ([9], 3, 1, 1, 0),
    ([4, 5, 4], 2, 1, 0, 0),
]:
    rank = len(size)
    window = {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank, "ceil_mode": ceil}
    settings = {"kernel_size": kernel, "stride": stride, "padding": pad, "ceil_mode": bool(ceil)}
    row(
        f"MaxPool{attributes(**window)}(a)",
        lambda x, f=getattr(F, f"max_pool{rank}d"), s=settings: f(x, **s),
        tied(2, 3, *size),
    )
    for padded in (0, 1):
        row(
            f"AveragePool{attributes(**window, count_include_pad=padded)}(a)",
            lambda x, f=getattr(F, f"avg_pool{rank}d"), s=settings, p=padded: f(x, **s, count_include_pad=bool(p)),
            normal(2, 3, *size),
        )
row(
    constant("s", 1.0, 1.0, 2.0, 3.0, kind="floats")
    + 'y = Resize<mode="nearest",coordinate_transformation_mode="asymmetric",nearest_mode="floor">(a, , s)',
    lambda x: F.interpolate(x, scale_factor=(2, 3)),
    normal(2, 3, 4, 2),
)
row(
    constant("s", 2, 3, 7, 3) + 'y = Resize<mode="linear",coordinate_transformation_mode="half_pixel">(a, , , s)',
    lambda x: F.interpolate(x, (7, 3), mode="bilinear"),
    normal(2, 3, 4, 5),
)


def recurrent(function, gates, reverse, x, from_input, from_hidden, bias, *state):
    """PyTorch's layer on ONNX's operands. `gates` gives the place of each of its gates in ONNX's order."""
    weights = [weight[0].chunk(len(gates)) for weight in (from_input, from_hidden, *bias.chunk(2, 1))]
    weights = [torch.cat([parts[gate] for gate in gates]) for parts in weights]
    order = torch.arange(len(x)).flip(0) if reverse else torch.arange(len(x))
    y, *final = function(x[order], state if len(state) > 1 else state[0], weights, True, 1, 0.0, True, False, False)
    return y[order, None] + sum(final)


for name, function, gates, settings, ending in [
    ("LSTM", torch.lstm, (0, 2, 3, 1), {}, "t, h, k = {}(a, b, c, d, , e, f) u = Add(t, h) y = Add(u, k)"),
    ("GRU", torch.gru, (1, 0, 2), {"linear_before_reset": 1}, "t, h = {}(a, b, c, d, , e) y = Add(t, h)"),
    ("RNN", torch.rnn_tanh, (0,), {}, "t, h = {}(a, b, c, d, , e) y = Add(t, h)"),
    ("RNN", torch.rnn_relu, (0,), {"activations": ["Relu"]}, "t, h = {}(a, b, c, d, , e) y = Add(t, h)"),
]:
    for direction, length in [("forward", 5), ("reverse", 4), ("forward", 1)]:
        rows, states = 3 * len(gates), [normal(1, 2, 3) for _ in range(1 + (name == "LSTM"))]
        row(
            ending.format(name + attributes(hidden_size=3, direction=direction, **settings)),
            functools.partial(recurrent, function, gates, direction == "reverse"),
            *(normal(length, 2, 4), unit(1, rows, 4), unit(1, rows, 3), unit(1, 2 * rows), *states),
            rule=name,
        )
for ours, theirs in [("max", "amax"), ("min", "amin"), ("mul", "prod")]:
    row(
        f'ScatterElements<reduction="{ours}">(a, b, c)',
        lambda x, at, new, reduce=theirs: x.scatter_reduce(0, at, new, reduce),
        *(tied(4, 6), torch.randint(4, (7, 6)), tied(7, 6)),
    )


def gru_that_resets_first(reverse, x, from_input, from_hidden, bias, state):
    """The formulas of ONNX's operator page."""
    (w_z, w_r, w_h), (r_z, r_r, r_h), b = from_input[0].chunk(3), from_hidden[0].chunk(3), bias[0].view(2, 3, -1).sum(0)
    h, outputs = state[0], []
    for row in x.flip(0) if reverse else x:
        z, r = (row @ w_z.T + h @ r_z.T + b[0]).sigmoid(), (row @ w_r.T + h @ r_r.T + b[1]).sigmoid()
        h = (1 - z) * (row @ w_h.T + (r * h) @ r_h.T + b[2]).tanh() + z * h
        outputs.append(h)
    return torch.stack(outputs[::-1] if reverse else outputs)[:, None] + h


for direction in ("forward", "reverse"):
    row(
        f"t, h = GRU{attributes(hidden_size=3, direction=direction)}(a, b, c, d, , e) y = Add(t, h)",
        functools.partial(gru_that_resets_first, direction == "reverse"),
        *(normal(5, 2, 4), unit(1, 9, 4), unit(1, 9, 3), unit(1, 18), normal(1, 2, 3)),
        rule="GRU",
    )

# Operators and forms that only files from other exporters have.
row("Softsign(a)", F.softsign, tied(5, 7))
row("ThresholdedRelu<alpha=1.0>(a)", lambda x: F.threshold(x, 1, 0), tied(5, 7))
row("Shrink<lambd=1.0,bias=1.0>(a)", lambda x: F.softshrink(x, 1), tied(5, 7))
row("Sum(a, b, c)", lambda a, b, c: a + b + c, normal(4, 3), normal(3), normal(4, 1))
row("Mean(a, b, a)", lambda a, b: (2 * a + b) / 3, normal(4, 3), normal(3))
row(constant("axes", 1) + "y = ReduceSumSquare<keepdims=0>(a, axes)", lambda x: x.square().sum(1), normal(3, 4, 2))
row(constant("axes", 1) + "y = ReduceLogSum<keepdims=0>(a, axes)", lambda x: x.sum(1).log(), positive(3, 4, 2))
row("GlobalAveragePool(a)", lambda x: F.adaptive_avg_pool2d(x, 1), normal(2, 3, 4, 5))
row("GlobalMaxPool(a)", lambda x: F.max_pool2d(x, (4, 5)), tied(2, 3, 4, 5))
row(
    "InstanceNormalization(a, b, c)",
    lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    normal(2, 3, 4, 5),
    normal(3),
    normal(3),
)
row("MeanVarianceNormalization(a)", lambda x: F.batch_norm(x, None, None, training=True, eps=1e-18), normal(2, 3, 4, 5))
for p in (1, 2):
    row(f"LpNormalization<axis=1,p={p}>(a)", lambda x, p=p: F.normalize(x, p), normal(3, 4, 2))
row(
    "LRN<size=3,alpha=0.5,beta=0.6,bias=2.0>(a)", lambda x: F.local_response_norm(x, 3, 0.5, 0.6, 2), normal(2, 5, 3, 2)
)
row(
    "BatchNormalization(a, b, c, d, e)",
    lambda x, scale, bias, mean, variance: (x - mean) / (variance + 1e-5).sqrt() * scale + bias,
    *(normal(4, 3), normal(3), normal(3), normal(3), positive(3)),
)
row(
    "SpaceToDepth<blocksize=2>(a)",
    lambda x: F.pixel_unshuffle(x, 2).unflatten(1, (3, 4)).transpose(1, 2).flatten(1, 2),
    normal(2, 3, 4, 6),
)
row(
    "ReverseSequence(a, b)",
    lambda x, _: torch.stack([x[[1, 0, 2], 0], x[[2, 1, 0], 1]], 1),
    *(normal(3, 2, 4), ints(2, 3)),
)
row("Compress<axis=-1>(a, b)", lambda x, keep: x[:, keep], normal(2, 4), ints(1, 0, 1, 1).bool())
row("Compress(a, b)", lambda x, keep: x.flatten()[keep], normal(2, 2), ints(1, 0, 1, 1).bool())
row(
    "GatherND<batch_dims=1>(a, b)",
    lambda x, at: x[torch.arange(2)[:, None], at[..., 0]],
    *(normal(2, 4, 3), ints([[0], [0], [3]], [[1], [-1], [2]])),
)
row(
    constant("pads", 1, 0, 0, 2) + "y = Pad(a, pads, b)",
    lambda x, fill: F.pad(x - fill, (0, 2, 1, 0)) + fill,
    normal(2, 3),
    normal(),
)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.exp())
    backward = staticmethod(lambda context, grad: -grad)


row(
    f"t = Exp(a) g = {DOMAIN}.Cotangent(t) n = Neg(g) y = {DOMAIN}.CustomGradient(t, g, a, n)",
    Reversed.apply,
    normal(3),
)

for taken in (True, False):
    row(
        f"t = {DOMAIN}.Gate<side=1>(a, b) e = Exp(t) u = {DOMAIN}.Gate<side=0>(a, b) y = {DOMAIN}.Choose(b, e, u)",
        lambda x, flag: x.exp() if flag else x * 1,
        normal(3),
        torch.tensor(taken),
        rule="Gate" if taken else "Choose",
    )

row(
    f"{DOMAIN}.RmsNorm<epsilon=0.01>(a, b)",
    lambda x, scale: F.rms_norm(x, [5], scale, 0.01),
    normal(2, 3, 5),
    normal(5),
)
row(f"{DOMAIN}.GatedUnit<curve=0>(a)", F.silu, normal(2, 5))
row(f"{DOMAIN}.GatedUnit<curve=1>(a, b)", lambda x, factor: F.gelu(x) * factor, normal(2, 5), normal(2, 5))
row(
    f"{DOMAIN}.Rotary<is_interleaved=0>(a, b, c)",
    lambda x, cos, sin: x * cos + x.roll(3, -1) * sin,
    *(normal(2, 3, 6), normal(3, 6), normal(6)),
)

HEADS = normal(2, 3, 5, 4), normal(2, 3, 4, 6), normal(2, 3, 6, 7)
row(f"{DOMAIN}.FusedAttention(a, b, c)", lambda q, flipped_k, v: (q @ flipped_k).softmax(-1) @ v, *HEADS)
row(
    f'{DOMAIN}.FusedAttention<steps=[{Change.KEEP_WHERE.value}]>(a, b, c, "", "", d)',
    lambda q, flipped_k, v, mask: F.scaled_dot_product_attention(q, flipped_k.mT, v, mask, scale=1.0),
    *HEADS,
    torch.ones(5, 6).tril().bool(),
)


def groups(x, ends):
    """Leaves out the rows behind the last group."""
    return x.tensor_split(ends)[:-1]


def grouped_gemm(x, weights, ends):
    products = [rows @ matrix for rows, matrix in zip(groups(x, ends), weights, strict=True)]
    return F.pad(torch.cat(products), (0, 0, 0, len(x) - ends[-1]))


ENDS = ints(2, 2, 6)
row(f"{DOMAIN}.GroupedGemm(a, b, c)", grouped_gemm, normal(7, 4), normal(3, 4, 5), ENDS)
row(
    f"{DOMAIN}.GroupedGemm<flip_weights=1>(a, b, c)",
    lambda x, weights, ends: grouped_gemm(x, weights.mT, ends),
    *(normal(6, 4), normal(3, 5, 4), ENDS),
)
row(
    f"{DOMAIN}.GroupedOuter(a, b, c)",
    lambda a, b, ends: torch.stack([x.T @ y for x, y in zip(groups(a, ends), groups(b, ends), strict=True)]),
    *(normal(7, 4), normal(7, 5), ENDS),
)


def _gather_grad(grad, indices, shape):
    return grad.new_zeros(shape.tolist()).index_add(0, indices, grad)


def _max_pool_grad(grad, x, _):
    winners = F.max_pool2d(x, 2, return_indices=True)[1]
    return F.max_unpool2d(grad, winners, 2, output_size=x.shape)


# The composites of a backward pass, for second derivatives. Integers stand in for what gets no gradient.
WINDOW = attributes(group=1, kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 0, 0], dilations=[1, 1])
row(f"{DOMAIN}.Mask(a, b)", torch.mul, normal(4, 3), normal(4, 1) > 0)
row(f"{DOMAIN}.WithZeroSlope(a, b)", lambda x, other: x + 0 * other, normal(3), normal(3))
row(f"t = Cast<to=1>(b) y = {DOMAIN}.ReluGrad(a, t)", lambda grad, y: grad * (y > 0), normal(3), ints(0, 2, 0))
row(f"{DOMAIN}.GatherGrad<axis=0>(a, b, c)", _gather_grad, normal(3, 2), ints(3, 0, 3), ints(4, 2))
row(
    constant("s", 1.0, 1.0, 2.0, 1.0, kind="floats") + f'y = {DOMAIN}.ResizeGrad<mode="nearest">(a, b, s)',
    lambda grad, _: grad.unflatten(2, (-1, 2)).sum(3),
    *(normal(2, 3, 4, 2), ints(2, 3, 2, 2)),
)
row(
    f"{DOMAIN}.ConvInputGrad{WINDOW}(a, b, c)",
    lambda grad, weight, shape: torch.nn.grad.conv2d_input(shape.tolist(), weight, grad, 2),
    *(normal(2, 3, 2, 2), normal(3, 2, 2, 2), ints(2, 2, 5, 4)),
)
row(
    f"{DOMAIN}.ConvWeightGrad{WINDOW}(a, b)",
    lambda grad, x: torch.nn.grad.conv2d_weight(x, (3, 2, 2, 2), grad, 2),
    *(normal(2, 3, 2, 2), normal(2, 2, 5, 4)),
)
row(
    f"{DOMAIN}.AveragePoolGrad{WINDOW.replace('group=1', 'count_include_pad=0')}(a, b)",
    lambda grad, _: F.pad(F.interpolate(grad, scale_factor=2), (0, 0, 0, 1)) / 4,
    *(normal(2, 3, 2, 2), ints(2, 3, 5, 4)),
)
row(
    f"t = Cast<to=1>(b) u = Cast<to=1>(c) y = {DOMAIN}.MaxPoolGrad{WINDOW.replace('group=1', 'ceil_mode=0')}(a, t, u)",
    lambda grad, x, y: _max_pool_grad(grad, x.float(), y),
    *(normal(1, 1, 2, 2), torch.arange(16).view(1, 1, 4, 4), ints([[[5, 7], [13, 15]]])),
)

for upper in (0, 1):
    row(
        f"{DOMAIN}.TriangularSolve<upper={upper}>(a, b)",
        functools.partial(torch.linalg.solve_triangular, upper=bool(upper)),
        *(unit(2, 4, 4) + 2 * torch.eye(4), normal(2, 4, 3)),
    )
row(
    f"y, pivots, order = {DOMAIN}.Elimination<pivot=1>(a)",
    lambda a, _: torch.linalg.lu_factor(a)[0],
    *(unit(2, 4, 4) + 2 * torch.eye(4).roll(1, 0), torch.zeros(2, 4, dtype=torch.int64)),  # which types the indices
)
