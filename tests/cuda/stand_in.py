"""A device that compiles and opens graphs as a GPU does, and runs them on the CPU's kernels.

It shows that the graphs for CUDA compute the right numbers. It says nothing of memory, streams or CUDA's own kernels:
`tests/cuda/provider` runs the real provider for the first two.
"""

import contextlib

import onnx_ir as ir

from ort_trainer._graph.builder import Builder
from ort_trainer._runtime import opening
from ort_trainer._runtime.cuda import device as cuda_device
from ort_trainer._runtime.session import Session
from ort_trainer._torch import devices
from ort_trainer._torch.cuda import TorchCudaDevice, cuda_settings

HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


class CudaOnCpu(TorchCudaDevice):
    def __init__(self, settings):
        gpu = cuda_settings(0, settings.provider_options, settings.memory_limit, settings.deterministic)
        super().__init__(gpu, devices.target_for(settings, cuda=True), settings.session_options)
        self.name = "cpu"

    def after_queued_work(self):
        return contextlib.nullcontext()

    def wait(self):
        pass


class StandIn:
    """Has every new trainer take a CudaOnCpu."""

    device = "cpu"

    def __init__(self, monkeypatch):
        self.models = []  # as the provider would get them
        monkeypatch.setattr(devices, "choose_device", lambda model, settings: CudaOnCpu(settings))
        monkeypatch.setattr(cuda_device, "open_session", self._open)
        monkeypatch.setattr(cuda_device, "CudaSession", lambda types, session, _: Session(types, session.on_cpu))

    def _open(self, model, options, providers):
        self.models.append(ir.from_proto(ir.to_proto(model)))
        return _ClaimsCuda(opening.open_session(_widened(self.models[-1].clone()), options))


class _ClaimsCuda:
    def __init__(self, on_cpu):
        self.on_cpu = on_cpu

    def get_providers(self):
        return [cuda_device.PROVIDER, opening.CPU_PROVIDER]


def _widened(model):
    """The CPU lacks 16-bit kernels, so each such node computes in float32 and rounds its result."""
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.op_type == "Cast":
            continue
        op.cursor = node
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in HALVES:
                node.replace_input_with(index, op.cast(value, ir.DataType.FLOAT))
        for value in node.outputs:
            if (half := value.dtype) in HALVES:
                readers, value.type = list(value.uses()), ir.TensorType(ir.DataType.FLOAT)
                op.cursor = next(iter(node.successors()))
                rounded = op.cast(value, half)
                for reader, index in readers:
                    reader.replace_input_with(index, rounded)
    model.graph.sort()
    return model
