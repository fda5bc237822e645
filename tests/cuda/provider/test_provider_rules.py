"""Every gradient rule on the provider: where its nodes run, and whether its kernels accept their operands."""

import warnings

import onnx_ir as ir
import pytest
import torch

from ort_trainer._compile.lowering import lower
from ort_trainer._graph.target import Target
from tests import gradient_harness, gradient_rows
from tests.cuda.helpers import LEFT_TO_THE_CPU, run_on_gpu

pytestmark = pytest.mark.cuda_mock

# Over the mock, no size can come from a kernel. The rows of these rules have sizes as inputs, which become constants.
TAKING_SIZES = (
    *("Reshape", "Expand", "Tile", "Slice", "Pad", "TopK"),
    *("ConvInputGrad", "AveragePoolGrad", "GroupedGemm", "GroupedOuter"),
)
ROWS = [case for case in gradient_rows.ROWS if case.rule != "Compress"]  # a kernel counts what it selects


def with_integers_as_constants(model, feeds):
    for value, tensor in zip(list(model.graph.inputs), feeds, strict=True):
        if not tensor.is_floating_point():
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(tensor.numpy(), name=value.name)
            model.graph.register_initializer(value)
    return list(filter(torch.is_floating_point, feeds))


@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.rule)
def test_gradient_rule(case, monkeypatch):
    def run(model, feeds, **kernels):
        if case.rule in TAKING_SIZES:
            feeds = with_integers_as_constants(model, feeds)
        lower(model, Target(contrib=True, exact_masks=True, cuda=True))
        return run_on_gpu(model, feeds)

    monkeypatch.setattr(gradient_harness, "run", run)
    result = case.reference(*case.inputs)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        actual = gradient_harness.gradients(case.code, case.inputs, result, torch.randn(result.shape), dynamic=True)
    expected = [result, *filter(torch.is_floating_point, case.inputs)]
    assert [array.shape for array in actual] == [tensor.shape for tensor in expected]
    if not LEFT_TO_THE_CPU.search(case.code):
        assert [str(warning.message) for warning in heard if "These nodes" in str(warning.message)] == []
