"""What the tests of CUDA share."""

import onnx
import onnx_ir as ir
import pytest

from models.workloads import WORKLOADS
from ort_trainer import ORTTrainer, optim

# Both warnings of a step that leaves the GPU, and the one of a step that is not deterministic.
STRICT = pytest.mark.filterwarnings("error:These nodes")


def sgd(model, options=None, loss_fn="cross_entropy"):
    return ORTTrainer(model, None, optim.SGDConfig(lr=0.1), loss_fn, options)


def unchecked(device, **options):
    """Options without the check against PyTorch."""
    return {
        **options,
        "device": {"id": device, **options.get("device", {})},
        "debug": {"check_model_export": False, **options.get("debug", {})},
    }


def workload(name):
    if name.startswith("bert"):
        pytest.importorskip("transformers")
    return WORKLOADS[name]()


def parsed(text, opset=20):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> test {text}')
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto))
