"""Small models in ONNX's text syntax, and ways to run them."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from click.testing import CliRunner

from ort_trainer import _convert
from ort_trainer._cli import cli


def parse(text, opset, *, ir_version=7, **weights):
    """`ms.Gelu` stands for `com.microsoft.Gelu`. A weight is an array, or the shape of a random one."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]> "
    model = onnx.parser.parse_model(header + text.replace(" ms.", " com.microsoft."))
    random = np.random.default_rng(1)
    for name, given in weights.items():
        array = random.normal(size=given).astype(np.float32) if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def converted(proto, opset=None, **options):
    """Also asserts what holds for every result: it is valid, and converting it again changes nothing."""
    model = _convert.read_model(proto)
    _convert.convert(model, opset, **options)
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    again = _convert.read_model(result)
    assert not _convert.convert(again, opset, **options)
    assert ir.to_proto(again) == result
    return result


def session(model, *, optimize=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, options)


def run(model, feeds, **options):
    return session(model, **options).run(None, feeds)


def random_feeds(model):
    """For the float inputs. A named axis has length 3."""
    random, feeds = np.random.default_rng(0), {}
    for value in model.graph.input:
        if (kind := value.type.tensor_type).elem_type == onnx.TensorProto.FLOAT:
            feeds[value.name] = random.normal(size=[dim.dim_value or 3 for dim in kind.shape.dim]).astype(np.float32)
    return feeds


def assert_same(actual, expected, tolerance=1e-5):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol=tolerance, atol=tolerance)


def nodes(graph):
    for node in graph.node:
        yield node
        for found in node.attribute:
            yield from nodes(found.g)


def operators(model):
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes(model.graph)}


def command(*arguments):
    return CliRunner().invoke(cli, ["convert", *map(str, arguments)], catch_exceptions=False)
