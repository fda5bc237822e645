"""Each old form of an operator, against the old model in ONNX Runtime."""

import numpy as np
import onnx
import pytest

from ort_trainer._convert import upgrades
from tests.convert.support import assert_same, converted, nodes, operators, parse, random_feeds, run

VECTORS = {"s": (4,), "b": (4,), "m": (4,), "v": np.arange(1, 5, dtype=np.float32)}
PLANES = {"s": (4, 6, 5), "b": (4, 6, 5), "m": (4, 6, 5), "v": np.full((4, 6, 5), 2, np.float32)}
NONE = np.zeros(0, np.float32)
REGIONS = {"r": np.float32([[0.5, 1, 3, 4], [1, 0, 4, 2.5]]), "i": np.int64([0, 2])}
SUM = "body = step (float[5] a, float[5] e) => (float[5] c, float[5] o) { c = Add(a, e) o = Mul(c, e) }"


def scales(*factors):
    return {"s": np.float32([1, 1, *factors])}


def nearest(coordinates, rounding):
    return f'y = Resize <coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"> (x, e, s)'


# The opset, nodes that make y from x [n, 4, 6, 5], and initializers.
CASES = [
    (7, "y = BatchNormalization <spatial = 1> (x, s, b, m, v)", VECTORS),
    (7, "y = BatchNormalization <spatial = 0> (x, s, b, m, v)", PLANES),
    (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)", {}),
    (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 3.0], mode = "linear"> (x)', {}),
    (7, "y = Dropout <ratio = 0.3> (x)", {}),
    (7, "y = Gemm <transB = 1> (a, a, c)", {"a": (2, 3), "c": (2,)}),
    (8, f'z, y = Scan <num_scan_inputs = 1, {SUM}> ("", a, q)', {"a": (2, 5), "q": (2, 4, 5)}),
    (8, f'y, z = Scan <num_scan_inputs = 1, directions = [1], {SUM}> ("", a, q)', {"a": (2, 5), "q": (2, 4, 5)}),
    (9, "y = Upsample (x, s)", scales(2.5, 3)),
    (9, "y = Slice <starts = [1, -4], ends = [1000, -1], axes = [1, 3]> (x)", {}),
    (9, "y = Slice <starts = [0, 1], ends = [2, 3]> (x)", {}),
    (9, "y, i = TopK <k = 2, axis = 2> (x)", {}),
    (9, "y = Scatter <axis = 1> (d, i, u)", {"d": (2, 4), "i": np.int64([[3], [0]]), "u": (2, 1)}),
    (9, "y = MeanVarianceNormalization (x)", {}),
    (10, "y = Clip <min = -0.5, max = 0.25> (x)", {}),
    (10, "y = Clip <max = 0.0> (x)", {}),
    (10, "y = Clip (x)", {}),
    (10, "y = Pad <pads = [0, 0, 1, 2, 0, 1, 0, -1], value = 1.5> (x)", {}),
    (10, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect"> (x)', {}),
    *((10, "y = Resize (x, s)", scales(*factors)) for factors in [(2, 1.7), (0.6, 0.7), (0.6, 1.7)]),
    *((10, 'y = Resize <mode = "linear"> (x, s)', scales(*factors)) for factors in [(2, 1.7), (0.6, 0.7)]),
    (10, "y = RoiAlign <output_height = 2, output_width = 3, sampling_ratio = 2> (x, r, i)", REGIONS),
    (11, "y = Resize (x, e, e, z)", {"e": NONE, "z": np.int64([3, 4, 9, 4])}),
    (11, nearest("asymmetric", "floor"), {"e": NONE, **scales(2, 1.7)}),
    (11, nearest("tf_half_pixel_for_nn", "floor"), {"e": NONE, **scales(0.5, 1.7)}),
    (11, nearest("tf_half_pixel_for_nn", "round_prefer_floor"), {"e": NONE, **scales(2, 0.7)}),
    *((11, f"y = {name} {axis} (x)", {}) for name in upgrades.SOFTMAXES for axis in ("", "<axis = 3>", "<axis = -2>")),
    (11, "y = Softmax <axis = 0> (x)", {}),
    (11, "u = Unsqueeze <axes = [-1, 1]> (x) y = Squeeze <axes = [1]> (u)", {}),
    (11, "u = Unsqueeze <axes = [0]> (a) y = Squeeze (u)", {"a": (2, 1, 3)}),
    (11, "z, y = Split <axis = 3, split = [2, 3]> (x)", {}),
    (11, "z, y = Split <axis = 2> (x)", {}),
    *(
        (11, f"a = Abs (x) y = {name} {axes} (a)", {})
        for name in ("ReduceSum", *upgrades.REDUCTIONS)
        for axes in ("", "<axes = [1, -1], keepdims = 0>")
    ),
    (17, "y = DFT (a)", {"a": (2, 4, 8, 1)}),
    (17, "y = DFT <axis = 2, onesided = 1> (a)", {"a": (2, 4, 8, 1)}),
    *((16, f'y = GridSample <mode = "{mode}"> (x, g)', {"g": (3, 2, 2, 2)}) for mode in ("bilinear", "bicubic")),
]


def model_of(opset, body, weights):
    return parse(f"g (float[n, 4, 6, 5] x) => (float[] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize(("opset", "body", "weights"), CASES, ids=[f"{case[0]} {case[1][:60]}" for case in CASES])
def test_an_old_operator_keeps_its_numbers(opset, body, weights):
    old = model_of(opset, body, weights)
    feeds = random_feeds(old)
    expected = run(old, feeds, optimize=False)
    old.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [None] * expected[0].ndim))
    for target in (target for target in (12, 13, 18, 21) if target > opset):
        new = converted(old, target)
        assert [(entry.domain, entry.version) for entry in new.opset_import] == [("", target)]
        assert_same(run(new, feeds), expected)


def test_every_rule_has_a_case():
    covered = [(node.op_type, case[0]) for case in CASES for node in nodes(model_of(*case).graph)]
    covered.append(("HammingWindow", 17))  # in test_convert_edges, since the runtime cannot run its new form
    for name, version in upgrades.RULES:
        assert any(found == name and opset < version for found, opset in covered), (name, version)


def test_every_lost_attribute_has_a_rule():
    """A release of onnx that moves another attribute to an input must not go unnoticed."""
    for newer in onnx.defs.get_all_schemas_with_history():
        if not newer.domain and newer.since_version > 7:
            try:
                older = onnx.defs.get_schema(newer.name, newer.since_version - 1)
            except onnx.defs.SchemaError:
                continue
            if older.attributes.keys() - newer.attributes.keys():
                assert (newer.name, newer.since_version) in upgrades.RULES


def test_batch_norm_with_statistics_as_outputs_stays_in_training_mode():
    body = "y, rm, rv, sm, sv = BatchNormalization <momentum = 0.75> (x, s, b, m, v)"
    old = parse(f"g (float[8, 4] x) => (float[8, 4] y, float[4] rm, float[4] rv) {{ {body} }}", 9, **VECTORS)
    feeds = random_feeds(old)
    (s, b, m, _), x = map(onnx.numpy_helper.to_array, old.graph.initializer), feeds["x"]
    expected = [(x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * s + b, 0.75 * m + 0.25 * x.mean(0)]
    assert_same(run(converted(old, 15), feeds)[:2], expected)


def test_clip_in_half_precision_with_the_limits_of_float32():
    old = parse("g (float16[3] x) => (float16[3] y) { y = Clip <min = 0.0, max = 3.4e38> (x) }", 10)
    assert run(converted(old), {"x": np.float16([-1, 2, 60000])})[0].tolist() == [0, 2, 60000]


def test_subgraphs_and_functions_are_upgraded():
    old = parse(
        """g (float[n, 4, 5] x, bool c) => (float[n, 4, 5] y) {
            y = Loop <body = b (int64 i, bool go, float[n, 4, 5] h) => (bool more, float[n, 4, 5] next) {
                more = Identity (go)
                next = If <
                    then_branch = t () => (float[n, 4, 5] p) { p = local.Squash <limit = 0.05> (h) },
                    else_branch = e () => (float[n, 4, 5] q) { r = ReduceSum <axes = [1]> (x) q = Add (h, r) }
                > (c)
            }> (count, "", x)
        }
        <domain: "local", opset_import: ["": 10]>
        Squash <limit> (a) => (b) { s = Softmax (a) b = Clip <max: float = @limit> (s) }""",
        10,
        ir_version=8,
        count=np.array(2),
    )
    new, x = converted(old, 18), random_feeds(old)["x"]
    assert not new.functions
    assert "local.Squash" not in operators(new)
    squashed = x
    for _ in range(2):
        squashed = np.minimum(np.exp(squashed) / np.exp(squashed).sum((1, 2), keepdims=True), np.float32(0.05))
    assert_same(run(new, {"x": x, "c": np.array(True)}), [squashed])
    assert_same(run(new, {"x": x, "c": np.array(False)}), [x + 2 * x.sum(1, keepdims=True)])


def test_a_stale_batch_size_is_not_baked_in():
    """Users free the batch axis on the inputs, and leave the rest of the file as it was."""
    old = parse(
        "g (float[n, 2] x) => (float[?, 2] y) <float[2, 2] h> { h = Relu (x) y, z = Split <num_outputs = 2> (h) }", 18
    )
    assert run(converted(old, 13), {"x": np.ones((5, 2), np.float32)})[0].shape == (3, 2)
