"""ONNX Runtime's own operators and retired ones, against its kernels or, where they are gone, against PyTorch."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from ort_trainer._convert import fused, retired
from tests.convert.support import assert_same, converted, nodes, operators, parse, random_feeds, run

NORM = {"g": (8,), "b": (8,)}
QKV = {"w": (8, 24), "b": (24,)}
TABLES = {"w": (7, 8), "p": (6, 8), "s": (2, 8), **NORM}
IDS = np.arange(15, dtype=np.int32).reshape(3, 5) % 7
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 0, 0, 0]])
KEYS = {"k": (3, 5, 8), "v": (3, 5, 8)}
IMAGE = {"i": (2, 3, 6, 5)}
CONV = {**IMAGE, "w": (4, 3, 3, 3), "b": (4,)}


def attention(inputs="", attributes="", outputs="y", **weights):
    return f"{outputs} = ms.Attention <num_heads = 2{attributes}> (x, w, b{inputs})", QKV | weights


def multi_head(inputs, attributes="", outputs="y", **weights):
    return f"{outputs} = ms.MultiHeadAttention <num_heads = 2{attributes}> (x, k, v{inputs})", KEYS | weights


# Nodes that make y, and maybe z, from x [n, 5, 8], and initializers.
KERNELS = [
    attention(),
    attention(", m", m=MASK),
    attention(", m", m=np.int32([5, 3, 1])),
    attention(", m", m=np.int32([5, 4, 3, 0, 1, 2])),
    attention(", m", m=np.tile(np.tri(5, dtype=np.int32), (3, 1, 1))),
    attention(", m", ", unidirectional = 1, scale = 0.2", m=MASK),
    attention(", m", ", mask_filter_value = -3.0", m=MASK),
    attention(', "", "", r', r=(3, 2, 5, 5)),
    attention("", ", qkv_hidden_sizes = [6, 6, 12]"),
    attention(', "", p', ", unidirectional = 1", "y, z", p=(2, 3, 2, 4, 4)),
    multi_head(""),
    multi_head(", b, m", b=(24,), m=MASK),
    multi_head(', "", m, r', m=np.int32([5, 3, 1]), r=(3, 2, 5, 5)),
    multi_head("", ", unidirectional = 1"),
    multi_head("", k=(3, 2, 7, 4), v=(3, 2, 7, 4)),
    multi_head(', "", "", "", p, q', "", "y, z, u", p=(3, 2, 4, 4), q=(3, 2, 4, 4)),
    ("y, z = ms.EmbedLayerNormalization (i, t, w, p, s, g, b, m)", {"i": IDS, "t": IDS % 2, "m": MASK, **TABLES}),
    ('y, u, z = ms.EmbedLayerNormalization (i, "", w, p, "", g, b, "", o)', {"i": IDS, "o": IDS % 6, **TABLES}),
    ("y = ms.SkipLayerNormalization <epsilon = 0.1> (x, x, g, b, c)", {"c": (8,), **NORM}),
    ('y, "", "", z = ms.SkipLayerNormalization (x, s, g, b)', {"s": (3, 5, 8), **NORM}),
    ('y, "", "", z = ms.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, x, g)', NORM),
    ("y = LayerNormalization <axis = -1, epsilon = 0.1> (x, g, b)", NORM),
    ("y = LayerNormalization <axis = 1> (x, g, b)", {"g": (5, 8), "b": (5, 8)}),
    ("y = SimplifiedLayerNormalization <epsilon = 0.1> (x, g)", NORM),
    ("y = ms.Gelu (x)", {}),
    ("y = ms.BiasGelu (x, b)", NORM),
    ("y = ms.FastGelu (x)", {}),
    ("y = ms.FastGelu (x, b)", NORM),
    ("y = ms.QuickGelu <alpha = 1.5> (x)", {}),
    ("y = ms.FusedMatMul <transB = 1, alpha = 0.5> (x, x)", {}),
    ("y = ms.FusedMatMul <transA = 1, transBatchB = 1> (x, w)", {"w": (5, 3, 2)}),
    ("y = ms.TransposeMatMul <transA = 1> (x, x)", {}),
    ('y = ms.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3> (a, w, b)', {"a": (2, 8), **QKV}),
    ('y = ms.FusedConv <activation = "Relu", pads = [1, 1, 1, 1]> (i, w, b)', CONV),
    (
        'y = ms.FusedConv <activation = "Clip", activation_params = [0.0, 2.0]> (i, w, b, r)',
        {"r": (2, 4, 4, 3), **CONV},
    ),
    ("y = ms.GatherND (x, i)", {"i": np.int32([[0, 1], [2, 4]])}),
    ("y = ms.GridSample (i, g)", {"g": (2, 2, 2, 2), **IMAGE}),
    ("y = ms.Range (a, b)", {"a": np.float32([1]), "b": np.float32([4])}),
    ("y = ms.Trilu <upper = 0> (x)", {}),
    ("y = Affine <alpha = 2.0, beta = 0.5> (x)", {}),
    ("y = Crop <border = [1, 2, 0, 1]> (i)", IMAGE),
    ("y = Crop <border = [1, 2, 0, 0], scale = [3, 2]> (i)", IMAGE),
    ("y = DynamicSlice (x, s, e, a)", {"s": np.int64([1]), "e": np.int64([4]), "a": np.int64([2])}),
    ("y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0]> (i)", IMAGE),
    ("y = MeanVarianceNormalization (i)", IMAGE),
    ("y = MeanVarianceNormalization <across_channels = 1, normalize_variance = 0> (i)", IMAGE),
    ("y = ParametricSoftplus <alpha = 2.0, beta = 0.5> (x)", {}),
    ("y = ScaledTanh <alpha = 2.0, beta = 0.5> (x)", {}),
    ("y = Scale <scale = 3.0> (x)", {}),
    ("y = ThresholdedRelu <alpha = 0.5> (x)", {}),
]

LABELS = IDS.astype(np.int64)


def token_losses(x):
    return F.cross_entropy(x.flatten(0, 1), torch.from_numpy(LABELS).flatten(), reduction="none")


# The same, and a function of x and the initializers.
FORMULAS = [
    ("y = ms.BiasAdd (x, b, x)", {"b": (8,)}, lambda x, b: 2 * x + b),
    ("y = ms.GemmFastGelu (x, w, b)", QKV, lambda x, w, b: F.gelu(x @ w + b, approximate="tanh")),
    ("y = ms.LayerNormalization (x, g, b)", NORM, lambda x, g, b: F.layer_norm(x, [8], g, b)),
    ("y = ms.TransposeScaleMatMul <transA = 1, alpha = 2.0> (x, x)", {}, lambda x: 2 * x.mT @ x),
    # Its kernel is still there, but ONNX Runtime 1.19 crashes on loading it.
    ("y = ms.ExpandDims (x, a)", {"a": np.array(-2, np.int32)}, lambda x, a: x.unsqueeze(-2)),
    ("y = Gelu (x)", {}, F.gelu),
    ("y = GatherND <axis = 1> (x, i)", {"i": np.int64([[4], [0], [2]])}, lambda x, i: x[range(3), i[:, 0]]),
    ("y = ConstantFill <value = 2.0> (x)", {}, lambda x: torch.full_like(x, 2)),
    ("y, z = SparseSoftmaxCrossEntropy (x, t)", {"t": LABELS}, lambda x, t: token_losses(x).mean()),
    (
        "y = SparseSoftmaxCrossEntropy (x, t, w)",
        {"t": LABELS, "w": MASK.astype(np.float32)},
        lambda x, t, w: token_losses(x) @ w.flatten() / w.sum(),
    ),
    (
        "y = ms.SoftmaxCrossEntropy (x, t)",
        {"t": np.eye(8, dtype=np.float32)[LABELS]},
        lambda x, t: token_losses(x).mean(),
    ),
    ("y = SoftmaxCrossEntropyLoss (x, t)", {"t": np.ones((3, 8), np.int64)}, F.cross_entropy),
]


def model_of(body, weights):
    return parse(f"g (float[n, 5, 8] x) => (float[] y) {{ {body} }}", 8, **weights)


def assert_expands(old, expected):
    for value, array in zip(old.graph.output, expected, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, kind, [None] * array.ndim))
    for opset in (16 if "com.microsoft.GridSample" in operators(old) else 12, 20):
        new = converted(old, opset)
        assert [entry.domain for entry in new.opset_import] == [""]
        assert_same(run(new, random_feeds(old)), expected, 1e-4)


@pytest.mark.parametrize(("body", "weights"), KERNELS, ids=[case[0][:90] for case in KERNELS])
def test_an_expansion_equals_the_kernel(body, weights):
    old = model_of(body, weights)
    if "z" in old.graph.node[0].output:
        old.graph.output.add(name="z")
    assert_expands(old, run(old, random_feeds(old), optimize=False))


@pytest.mark.parametrize(("body", "weights", "formula"), FORMULAS, ids=[case[0] for case in FORMULAS])
def test_an_expansion_equals_its_formula(body, weights, formula):
    old = model_of(body, weights)
    arrays = [random_feeds(old)["x"], *map(onnx.numpy_helper.to_array, old.graph.initializer)]
    assert_expands(old, [formula(*map(torch.tensor, arrays)).numpy()])


def test_every_rule_has_a_case():
    covered = {node.op_type for case in KERNELS + FORMULAS for node in nodes(model_of(*case[:2]).graph)}
    assert {*fused.RULES, *retired.RULES} - covered == {"BiasDropout", "TrainableDropout"}  # in test_convert_dropout.py
