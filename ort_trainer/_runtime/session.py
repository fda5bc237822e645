"""An ONNX Runtime session whose inputs and outputs are bound by address."""

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ort_trainer import _native
from ort_trainer._lowering.recompute import Recompute
from ort_trainer._runtime import cuda


@dataclass(frozen=True)
class SessionSettings:
    threads: int
    # The kernels that lowering may use besides the standard ones: our own, and the runtime's.
    native: bool = False
    contrib: bool = False
    user_options: ort.SessionOptions | None = None
    device: str = "cpu"  # as PyTorch names it
    gpu: cuda.Gpu | None = None
    # For the graph of a step: the 16-bit type of its products, and the activations that it does not keep.
    half: ir.DataType | None = None
    recompute: Recompute = field(default_factory=Recompute)

    def in_float32(self) -> "SessionSettings":
        """The same without mixed precision or TF32."""
        gpu = self.gpu and replace(self.gpu, provider_options={**self.gpu.provider_options, "use_tf32": "0"})
        return replace(self, half=None, gpu=gpu)


class Session:
    """Whoever binds an address keeps its memory alive, and binds again when the memory moves.

    Addresses are on the session's device, unless `on_host`. A run follows PyTorch's work, and is over when it returns.
    """

    def __init__(self, model: ir.Model, settings: SessionSettings) -> None:
        self._gpu = gpu = settings.gpu
        if gpu is None:
            for node in model.graph:
                if node.domain == _native.DOMAIN:  # the runtime does not tell a kernel the size of its pool
                    node.attributes.add(ir.AttrInt64("threads", settings.threads))
            serialized = ir.serde.serialize_model(model).SerializeToString()
            self._session = ort.InferenceSession(serialized, _options(settings), providers=["CPUExecutionProvider"])
        else:
            self._session = cuda.open_session(model, _options(settings), gpu)
        self._binding = self._session.io_binding()
        self._device = _HOST if gpu is None else ("cuda", gpu.index)
        self._gpu_inputs: dict[str, tuple] = {}
        self._copies: dict[str, tuple[Sequence[int], int, np.ndarray]] = {}  # each with its shape and address
        self._types = {
            value.name: value.dtype.numpy().type
            for value in (*model.graph.inputs, *model.graph.outputs)
            if value.dtype is not None
        }

    def __del__(self) -> None:
        if self._gpu is not None and not sys.is_finalizing():
            with self._gpu.after_torch():  # the runtime makes its GPU the current one as it frees memory
                vars(self).clear()

    def bind_input(self, name: str, address: int, shape: Sequence[int], *, on_host: bool = False) -> None:
        if self._gpu is None:
            self._binding.bind_input(name, "cpu", 0, self._types[name], shape, address or _NOWHERE)
        else:
            device = _HOST if on_host else self._device
            self._gpu_inputs[name] = *device, self._types[name], shape, address or _NOWHERE

    def feed(self, name: str, address: int, shape: Sequence[int], size: int) -> None:
        """Gives the next run an input of `size` bytes. A small one is copied, which is quicker than binding."""
        copy = self._copies.get(name)
        if copy is None or copy[0] != shape:
            if size > _SMALL_INPUT or self._gpu is not None:
                self._copies.pop(name, None)
                return self.bind_input(name, address, shape)
            array = np.empty(shape, self._types[name])
            copy = self._copies[name] = shape, array.ctypes.data, array
            self.bind_input(name, copy[1], shape)
        ctypes.memmove(copy[1], address, size)

    def bind_output(self, name: str, address: int, shape: Sequence[int], *, on_host: bool = False) -> None:
        device = _HOST if on_host else self._device
        self._binding.bind_output(name, *device, self._types[name], shape, address or _NOWHERE)

    def request_output(self, name: str) -> None:
        """Has the next run allocate this output. Outputs are numbered in the order of their first binding."""
        self._binding.bind_output(name, *self._device)

    def run(self) -> None:
        if self._gpu is None:
            self._session.run_with_iobinding(self._binding)  # passing RunOptions would add 40 microseconds
            return
        with self._gpu.after_torch(), cuda.explaining_memory(self._gpu):
            # An input whose readers are on another device is copied when it is bound, and would then go stale.
            for name, place in self._gpu_inputs.items():
                self._binding.bind_input(name, *place)
            self._binding.synchronize_inputs()
            self._session.run_with_iobinding(self._binding)
            self._binding.synchronize_outputs()

    def requested_outputs(self, count: int) -> list[Any]:
        """The first outputs of the last run, as NumPy arrays or, on a GPU, OrtValues. They own their memory."""
        values = self._binding.get_outputs_as_ortvaluevector()
        if self._gpu is None:
            return [values[index].numpy() for index in range(count)]
        return [values[index] for index in range(count)]


_HOST = "cpu", 0
_SMALL_INPUT = 1 << 15

# Errors reach the caller as exceptions, and need not be logged as well.
_FATAL = 4

# An empty tensor has address 0, which the runtime refuses.
_PLACEHOLDER = np.zeros(1, np.int64)
_NOWHERE = _PLACEHOLDER.ctypes.data

_COPIED_OPTIONS = ("enable_cpu_mem_arena", "enable_profiling", "profile_file_prefix", "logid")


def _options(settings: SessionSettings) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    options.log_severity_level = _FATAL
    if settings.user_options is not None:
        for name in _COPIED_OPTIONS:
            setattr(options, name, getattr(settings.user_options, name))
    options.enable_mem_pattern = False  # each shape's block would come on top of the first run's memory
    if settings.recompute:
        options.enable_mem_reuse = False  # or a dropped activation's buffer is held for the next tensor of its size
    if settings.native:
        options.register_custom_ops_library(str(_native.library_path()))
    # Lowering has chosen every kernel. The runtime's rewrites assume inference, and could undo the order that
    # in-place updates rely on.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Run nodes in the order they were written, which keeps tensors in cache and frees them early.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    # Threads that spin after a run would slow the next session, and PyTorch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
