"""Keeps tensors on the host and computes on a real GPU, so that the tests for the CPU try the kernels of CUDA."""

import dataclasses

from ort_trainer._graph.tensor_ref import HOST
from ort_trainer._torch import devices
from ort_trainer._torch.cuda import TorchCudaDevice, cuda_settings


class GpuBehindHost(TorchCudaDevice):
    def __init__(self, settings):
        gpu = cuda_settings(0, {"CUDAExecutionProvider": {"use_tf32": 0}}, 0, settings.deterministic)
        target = devices.target_for(dataclasses.replace(settings, native_kernels=None), cuda=True)
        super().__init__(gpu, target, settings.session_options)
        self.name = HOST

    def wait(self):
        pass

    def open_packed(self, packed):
        session = super().open_packed(packed)
        binding = session._binding
        session.request_output = lambda name: binding.bind_output(name, HOST, 0)
        return session
