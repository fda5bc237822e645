"""Differentiates a graph in ONNX's text syntax, runs it, and compares it with PyTorch autograd."""

import onnx
import onnx_ir as ir
import torch

from ort_trainer._compile.autodiff import differentiate
from ort_trainer._compile.lowering import lower
from ort_trainer._compile.lowering.attention import expand_attention
from ort_trainer._graph import DOMAIN, IR_VERSION, OPSET, passes
from ort_trainer._graph.branches import FLAT_FORMS
from ort_trainer._graph.builder import Builder
from ort_trainer._graph.target import Target
from ort_trainer._runtime.device import CpuDevice
from ort_trainer._torch.tensors import as_ref


def build(code, inputs, result, dynamic):
    """With `dynamic`, every size is a symbol of its own, so that no rule can know which are equal or 1."""

    def declare(name, tensor, is_dynamic):
        shape = [f"{name}{axis}" for axis in range(tensor.dim())] if is_dynamic else tensor.shape
        return onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(tensor.detach().numpy().dtype), shape
        )

    proto = onnx.parser.parse_model(
        f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}, "{DOMAIN}": 1]> test () => (float y) {{ {code} }}'
    )
    dynamic = dynamic and "Rotary" not in code  # which needs a fixed number of features
    is_kernel = "Conv" in code or "hidden_size" in code  # these layers' weights have fixed shapes
    for name, tensor in zip("abcdef", inputs, strict=False):
        proto.graph.input.append(
            declare(name, tensor, dynamic and tensor.is_floating_point() and not (is_kernel and name != "a"))
        )
    proto.graph.input.append(declare("seed", result, False))
    is_backward = "Grad<" in code  # a rule adds these nodes, and knows their shapes
    proto.graph.output[0].CopyFrom(declare("y", result, dynamic and not is_backward))
    model = ir.from_proto(proto)
    for node in model.graph:  # the exporter types our own nodes
        for index, value in enumerate(node.outputs if node.domain == DOMAIN else ()):
            if not value.is_graph_output():
                Builder.typed_as(value, model.graph.inputs[min(index, 1)])
    passes.simplify(model)
    return model


def run(model, feeds, **kernels):
    target = Target(threads=2, **kernels)
    lower(model, target)
    session = CpuDevice(target).open(model)
    for value, tensor in zip(model.graph.inputs, feeds, strict=True):
        session.bind_input(value.name, as_ref(tensor.detach()))
    for value in model.graph.outputs:
        session.request_output(value.name)
    session.run()
    return [output.numpy() for output in session.requested_outputs(len(model.graph.outputs))]


def gradients(code, inputs, result, seed, dynamic=False, **kernels):
    """y, and the gradient of sum(y * seed) for each floating input."""
    model = build(code, inputs, result, dynamic)
    expand_attention(model, Target(**kernels), differentiated=())
    op, (*values, seed_value) = Builder(model.graph), model.graph.inputs
    weights = [value for value, tensor in zip(values, inputs, strict=True) if tensor.is_floating_point()]
    found = differentiate(model.graph, op.ReduceSum(op.Mul(model.graph.outputs[0], seed_value), keepdims=0), weights)
    op = Builder(model.graph)
    for weight in weights:
        op.output(f"gradient/{weight.name}", found[weight])
    passes.rewrite(model, FLAT_FORMS)
    return run(model, [*inputs, seed], **kernels)


def assert_matches_autograd(case, dynamic, native):
    inputs = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in case.inputs]
    result = case.reference(*inputs)
    seed = torch.randn(result.shape)
    expected = torch.autograd.grad(result, [tensor for tensor in inputs if tensor.requires_grad], seed)
    actual = gradients(case.code, case.inputs, result, seed, dynamic, native=native, contrib=native)
    for ours, theirs in zip(actual, [result.detach(), *expected], strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), theirs, rtol=2e-5, atol=2e-5)
