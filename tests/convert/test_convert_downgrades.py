"""Later operators in earlier opsets, against the test cases of the ONNX standard."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

from ort_trainer import ConfigError, UnsupportedModelError, _convert
from tests.convert.support import assert_same, converted, parse, run

# Operators with a rule or a function body of which every case reaches opset 12.
WHOLE = """BatchNormalization CenterCropPad Gelu GroupNormalization HardSwish Hardmax LayerNormalization
    LogSoftmax Mish RMSNormalization ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape
    RotaryEmbedding Shape Softmax Split Squeeze Trilu Unsqueeze""".split()  # noqa: SIM905
# Operators of which some cases need the later opset, or one that is too late for the oldest runtime.
PARTIAL = {"Attention": 12, "GridSample": 16, "Pad": 12, "QuantizeLinear": 12, "Resize": 12, "ScatterND": 16}


@pytest.fixture(scope="module")
def standard_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = defaultdict(list)
    for case in cases:
        arrays = [*case.data_sets[0][0], *case.data_sets[0][1]]
        kinds = {getattr(array, "dtype", np.dtype(object)).name for array in arrays}
        if len(case.model.graph.node) == 1 and kinds <= {"float32", "int64", "uint8", "bool"}:
            found[case.model.graph.node[0].op_type].append(case)
    return found


def with_constant_integers(case):
    """Axes and sizes must be constants to become attributes."""
    model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    for index, (value, array) in enumerate(zip(list(model.graph.input), case.data_sets[0][0], strict=True)):
        if index and array.dtype == np.int64:
            model.graph.input.remove(value)
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
        else:
            feeds[value.name] = np.asarray(array)
    return model, feeds


@pytest.mark.parametrize("name", [*WHOLE, *PARTIAL])
def test_a_case_of_the_standard_gives_its_numbers_or_is_refused(name, standard_cases):
    passed = 0
    for case in standard_cases[name][:: 5 if name == "Attention" else 1]:
        if "empty_set" in case.name and onnxruntime.__version__.startswith("1.19."):
            continue  # it has no maximum of nothing
        model, feeds = with_constant_integers(case)
        expected = list(map(np.asarray, case.data_sets[0][1]))
        if "downsample_scales" in case.name and case.name.endswith("align_corners"):
            expected = run(model, feeds, optimize=False)  # ONNX Runtime disagrees with the numbers of onnx 1.23
        try:
            result = converted(model, PARTIAL.get(name, 12))
        except UnsupportedModelError:
            assert name in PARTIAL, case.name
            continue
        assert_same(run(result, feeds, optimize=False), expected, 2e-4)
        passed += 1
    assert passed


def test_the_error_names_every_operator_that_needs_a_later_opset():
    model = parse(
        """g (float[1, 1, 4, 4] x, float[1, 2, 2, 2] grid, int64[1] axes) => (float[] y) {
            [warp] s = GridSample (x, grid)
            [total] y = ReduceSum (s, axes)
        }""",
        20,
    )
    with pytest.raises(UnsupportedModelError) as caught:
        _convert.set_opset(_convert.read_model(model), 12)
    assert str(caught.value).splitlines()[1:] == [
        "  - GridSample (node 'warp'): needs opset 16.",
        "  - ReduceSum (node 'total'): needs opset 13, as its axes are computed at run time.",
        "Choose opset 16 or later.",
    ]


def test_the_opset_that_the_error_suggests_is_enough():
    model = parse(
        'g (float[3] x, int64[1] i, float[1] u) => (float[3] y) { y = ScatterElements <reduction = "max"> (x, i, u) }',
        20,
    )
    with pytest.raises(UnsupportedModelError, match="Choose opset 18 or later"):
        converted(model, 12)
    feeds = {"x": np.float32([1, 2, 3]), "i": np.int64([1]), "u": np.float32([5])}
    assert run(converted(model, 18), feeds)[0].tolist() == [1, 5, 3]


@pytest.mark.parametrize("opset", [11, 0, -1, 1000, 13.0, "13", True])
def test_an_impossible_opset_is_refused(opset):
    with pytest.raises(ConfigError, match="12"):
        _convert.check_opset(opset)
