"""Every old dropout becomes a standard one that is off until `training_mode` says otherwise."""

import numpy as np
import onnx
import onnxruntime
import pytest

from ort_trainer import _convert
from tests.convert.support import converted, operators, parse, run

X = np.ones((100, 100), np.float32)
ON = {"training_mode": np.array(True)}
QUARTER = np.array(0.25, np.float32)
SIGNATURE = "g (float[n, 100] x) => (float[n, 100] y)"

# The opset, nodes that make d from x, initializers, and the ratio.
CASES = {
    "initializer": (12, "d = TrainableDropout (x, r)", {"r": QUARTER}, 0.25),
    "constant": (9, "r = Constant <value = float {0.25}> () d, m = TrainableDropout (x, r)", {}, 0.25),
    "vector": (10, "d = TrainableDropout (x, r)", {"r": np.float32([0.25])}, 0.25),
    "half": (11, "d = TrainableDropout (x, r)", {"r": np.float16([0.25])}, 0.25),
    "double": (12, "d = TrainableDropout (x, r)", {"r": np.array(0.25)}, 0.25),
    "computed": (12, "r = Add (h, h) d = TrainableDropout (x, r)", {"h": np.float32([0.125])}, 0.25),
    "from data": (12, "a = ReduceMean (x) r = Mul (a, h) d = TrainableDropout (x, r)", {"h": QUARTER}, 0.25),
    "absent": (12, "d = TrainableDropout (x)", {}, 0.5),
    "empty name": (12, 'd, "" = TrainableDropout (x, "")', {}, 0.5),
    "odd attributes": (9, "d = TrainableDropout <seed = 7001.0, note = 1> (x, r)", {"r": QUARTER}, 0.25),
    "contrib domain": (12, "d = ms.TrainableDropout (x, r)", {"r": QUARTER}, 0.25),
    "attribute 7": (7, "d, m = Dropout <ratio = 0.25> (x)", {}, 0.25),
    "attribute 10": (10, "d = Dropout (x)", {}, 0.5),
    "stuck on": (12, "d = Dropout (x, r, t)", {"r": QUARTER, "t": np.array(True)}, 0.25),
    "without mode": (13, "d = Dropout (x, r)", {"r": QUARTER}, 0.25),
    "bias": (12, 'd = ms.BiasDropout (x, b, "", r, t)', {"b": 0 * X[0], "r": QUARTER, "t": np.array(True)}, 0.25),
}


@pytest.fixture(autouse=True)
def seeded():
    """Not with 0, for which the runtime's first two masks are equal."""
    onnxruntime.set_seed(987654321)


def model_of(case):
    opset, body, weights, _ = CASES[case]
    return parse(f"{SIGNATURE} {{ {body} y = Relu (d) }}", opset, **weights)


def assert_dropped(y, ratio):
    assert abs((y == 0).mean() - ratio) < 0.03
    np.testing.assert_allclose(y[y != 0], 1 / (1 - ratio), rtol=1e-6)


@pytest.mark.parametrize("opset", [None, 20])
@pytest.mark.parametrize("case", CASES)
def test_it_drops_in_training_mode_only(case, opset):
    model = converted(model_of(case), opset)
    (dropout,) = (node for node in model.graph.node if "Dropout" in node.op_type)
    assert (dropout.domain, dropout.op_type, dropout.input[2]) == ("", "Dropout", "training_mode")
    np.testing.assert_array_equal(run(model, {"x": X})[0], X)
    assert_dropped(run(model, {"x": X} | ON)[0], CASES[case][-1])


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_inference_leaves_no_trace(case, twice):
    model = converted(converted(model_of(case)) if twice else model_of(case), inference=True)
    assert operators(model) <= {"Relu", "Add"}
    assert [value.name for value in model.graph.input] == ["x"]
    assert {tensor.name for tensor in model.graph.initializer} <= {"b"}
    np.testing.assert_array_equal(run(model, {"x": X})[0], X)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_floating_types(kind, dtype):
    model = converted(parse(f"g ({kind}[n, 100] x) => ({kind}[n, 100] y) {{ y = TrainableDropout (x) }}", 9))
    np.testing.assert_array_equal(run(model, {"x": X.astype(dtype)})[0], X)
    assert_dropped(run(model, {"x": X.astype(dtype)} | ON)[0], 0.5)


def test_seeds_are_kept_and_none_is_made_up():
    body = "a = TrainableDropout <seed = 1234567> (x, r) b = TrainableDropout (a, r) y = TrainableDropout (b, r)"
    model = converted(parse(f"{SIGNATURE} {{ {body} }}", 12, r=QUARTER))
    seeds = [[found.i for found in node.attribute] for node in model.graph.node if node.op_type == "Dropout"]
    assert seeds == [[1234567], [], []]
    assert_dropped(run(model, {"x": X} | ON)[0], 1 - 0.75**3)


@pytest.mark.parametrize("inference", [False, True])
def test_a_ratio_that_others_read_stays_as_it_is(inference):
    body = "r = Constant <value = float[1] {0.25}> () y = TrainableDropout (x, r) z = Neg (r)"
    model = converted(
        parse(f"g (float[n, 100] x) => (float[n, 100] y, float[1] z) {{ {body} }}", 12), inference=inference
    )
    assert run(model, {"x": X})[1].tolist() == [-0.25]


@pytest.mark.parametrize(
    ("opset", "op_type", "kind"), [(9, "Dropout", "float"), (10, "Dropout", "bool"), (9, "TrainableDropout", "bool")]
)
def test_a_used_mask_keeps_its_type_and_meaning(opset, op_type, kind):
    old = parse(f"g (float[n, 100] x) => (float[n, 100] y, {kind}[n, 100] m) {{ y, m = {op_type} (x) }}", opset)
    y, mask = run(converted(old), {"x": X} | ON)
    assert mask.dtype == (np.float32 if kind == "float" else bool)
    assert_dropped(y, 0.5)
    np.testing.assert_array_equal(mask, y != 0)
    for model in (converted(old), converted(old, inference=True)):
        assert run(model, {"x": X})[1].all()


def test_a_models_own_use_of_the_mask_is_no_guard():
    old = parse(f"{SIGNATURE} {{ d, m = TrainableDropout (x) y = Where (m, d, f) }}", 12, f=np.array(-9, np.float32))
    assert "Where" in {node.op_type for node in _convert.make_working(_convert.read_model(old)).graph}


def test_bias_dropout_adds_its_bias_before_and_its_residual_after():
    old = parse(f"{SIGNATURE} {{ y = ms.BiasDropout (x, b, x, r) }}", 12, b=2 * X[0], r=QUARTER)
    assert set(run(converted(old), {"x": X})[0].flat) == {4}
    assert set(run(converted(old), {"x": X} | ON)[0].flat) == {1, 5}


def test_dropout_in_subgraphs_and_functions():
    old = parse(
        """g (float[n, 100] x, bool c) => (float[n, 100] y) {
            y = If <
                then_branch = t () => (float[n, 100] p) { p = TrainableDropout (x, r) },
                else_branch = e () => (float[n, 100] q) { q = local.Drop (x) }
            > (c)
        }
        <domain: "local", opset_import: ["": 10]> Drop (a) => (b) { b = Dropout <ratio = 0.75> (a) }""",
        10,
        ir_version=8,
        r=np.float32([0.25]),
    )
    model, plain = converted(old), converted(old, inference=True)
    assert operators(plain) == {"If", "Identity"}
    for branch, ratio in [(True, 0.25), (False, 0.75)]:
        feeds = {"x": X, "c": np.array(branch)}
        assert_dropped(run(model, feeds | ON)[0], ratio)
        np.testing.assert_array_equal([run(model, feeds)[0], run(plain, feeds)[0]], [X, X])


def test_a_models_own_switch_and_ratio_stay_inputs():
    old = parse("g (float[n, 100] x, float r, bool learning) => (float[n, 100] y) { y = Dropout (x, r, learning) }", 12)
    model, feeds = converted(old), {"x": X, "r": QUARTER}
    assert [value.name for value in model.graph.input] == ["x", "r", "learning"]
    np.testing.assert_array_equal(run(model, feeds)[0], X)
    assert_dropped(run(model, feeds | {"learning": np.array(True)})[0], 0.25)
    assert [value.name for value in converted(old, inference=True).graph.input] == ["x"]


def test_a_computed_mode_needs_the_switch_too():
    old = parse(
        "g (float[n, 100] x, bool test) => (float[n, 100] y) { t = Not (test) y = Dropout (x, r, t) }", 12, r=QUARTER
    )
    model = converted(old)
    np.testing.assert_array_equal(run(model, {"x": X, "test": np.array(False)})[0], X)
    np.testing.assert_array_equal(run(model, {"x": X, "test": np.array(True)} | ON)[0], X)
    assert_dropped(run(model, {"x": X, "test": np.array(False)} | ON)[0], 0.25)


def test_the_output_of_microsofts_script():
    """Its nodes are out of order, and always drop."""
    body = """y = Relu (d)
        r = Constant <value = float {0.25}> () training_mode = Constant <value = bool {1}> ()
        d, m = Dropout <seed = 0> (x, r, training_mode)"""
    model = converted(parse(f"{SIGNATURE} {{ {body} }}", 12))
    np.testing.assert_array_equal(run(model, {"x": X})[0], X)
    assert_dropped(run(model, {"x": X} | ON)[0], 0.25)


def test_the_working_model_is_a_copy_without_guards():
    old = model_of("initializer")
    old.graph.input.append(onnx.helper.make_tensor_value_info("r", onnx.TensorProto.FLOAT, []))
    for source in (old, converted(old)):
        before = source.SerializeToString()
        model = _convert.make_working(_convert.read_model(source))
        assert source.SerializeToString() == before
        assert [node.op_type for node in model.graph] == ["Dropout", "Relu"]
        assert [value.name for value in model.graph.inputs] == ["x", "training_mode"]
        assert _convert.switches_of(model) == [model.graph.inputs[1]]
        assert model.opset_imports == {"": 20}
