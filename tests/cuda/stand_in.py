"""A GPU played by the CPU. The trainer takes every branch that it takes for CUDA, and the CPU's kernels do the work.

It shows that the graphs are right and have CUDA kernels on paper. It cannot show what those kernels do.
"""

import contextlib
import ctypes
import dataclasses
import math
import types

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

from ort_trainer._export.subject import Subject
from ort_trainer._graph.builder import Builder
from ort_trainer._runtime import cuda as runtime
from ort_trainer._trainer import cuda, devices, host

HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


class StandIn:
    device = "cpu"

    def __init__(self, monkeypatch):
        self.sessions, self.waits = [], 0
        self._memory = {}  # of the tensors that count as being on the GPU, by identity
        self._cpu_settings = devices.session_settings
        monkeypatch.setattr(devices, "session_settings", self._settings)
        monkeypatch.setattr(runtime, "ort", types.SimpleNamespace(InferenceSession=self._open))
        monkeypatch.setattr(host, "is_on_gpu", self._holds)
        self._keep_to_itself(monkeypatch)

    def _keep_to_itself(self, monkeypatch):
        """Its tensors reach NumPy, and the model's forward, only as copies."""
        numpy, cpu, run = torch.Tensor.numpy, torch.Tensor.cpu, Subject.run

        def guarded_numpy(tensor, *, force=False):
            assert force or not self._holds(tensor), "NumPy cannot read a GPU's memory"
            return numpy(copying_cpu(tensor), force=force)

        def copying_cpu(tensor):
            return tensor.clone() if self._holds(tensor) else cpu(tensor)

        def guarded_run(subject, state, *args, **kwargs):
            with torch._C.DisableTorchFunction():
                assert not any(map(self._holds, state.values())), "PyTorch would run on the GPU"
            return run(subject, state, *args, **kwargs)

        monkeypatch.setattr(torch.Tensor, "numpy", guarded_numpy)
        monkeypatch.setattr(torch.Tensor, "cpu", copying_cpu)
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: not self._holds(tensor)), raising=False)
        monkeypatch.setattr(Subject, "run", guarded_run)

    def _settings(self, model, options):
        attributes = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
        for tensor in (*model.parameters(), *model.buffers(), *attributes):
            self._memory[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        gpu = dataclasses.replace(cuda.gpu_settings(0, options), after_torch=self._after_torch)
        options.device.id = "cpu"
        return dataclasses.replace(self._cpu_settings(model, options), native=False, gpu=gpu)

    def _holds(self, tensor):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or torch._is_functional_tensor(tensor):
            return False
        return tensor.layout is torch.strided and tensor.untyped_storage()._cdata in self._memory

    @contextlib.contextmanager
    def _after_torch(self):
        self.waits += 1
        try:
            yield
        finally:
            self.waits -= 1

    def _open(self, serialized, options, providers):
        self.sessions.append(_Session(self, serialized, options, providers))
        return self.sessions[-1]


class _Session:
    def __init__(self, gpu, serialized, options, providers):
        self._gpu = gpu
        self.model = ir.from_proto(onnx.load_from_string(serialized))
        widened = ir.to_proto(_widened(self.model.clone())).SerializeToString()
        self._session = onnxruntime.InferenceSession(widened, options, providers=["CPUExecutionProvider"])

    def get_providers(self):
        return [runtime.PROVIDER, "CPUExecutionProvider"]

    def io_binding(self):
        return _Binding(self._session.io_binding())

    def run_with_iobinding(self, binding):
        assert self._gpu.waits, "the run would race with PyTorch's stream"
        self._session.run_with_iobinding(binding.inner)


class _Binding:
    def __init__(self, inner):
        self.inner, self._transfers = inner, {}

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def bind_input(self, name, device, index, dtype, shape, address):
        if device == "cpu":  # the runtime sends it to the GPU now, and never looks again
            size = math.prod(shape) * np.dtype(dtype).itemsize
            self._transfers[name] = ctypes.create_string_buffer(ctypes.string_at(address, size))
            address = ctypes.addressof(self._transfers[name])
        self.inner.bind_input(name, "cpu", 0, dtype, shape, address)

    def bind_output(self, name, device, index, *place):
        self.inner.bind_output(name, "cpu", 0, *place)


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
