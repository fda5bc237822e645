"""Opens sessions on a GPU. A frontend adds the GPU's memory and its stream."""

import abc
import copy
import dataclasses
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ort_trainer._base.errors import DeviceError
from ort_trainer._compile.lowering.cuda import finish
from ort_trainer._compile.lowering.cuda.determinism import fix_order
from ort_trainer._compile.lowering.cuda.tf32 import Tf32, choose_tf32
from ort_trainer._graph.target import Target
from ort_trainer._graph.tensor_ref import HOST, TensorRef
from ort_trainer._runtime.cuda.install import why_no_start
from ort_trainer._runtime.cuda.placement import report, report_placement
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.opening import CPU_PROVIDER, open_session
from ort_trainer._runtime.packed import PackedModel
from ort_trainer._runtime.session import NOWHERE, Session

PROVIDER = "CUDAExecutionProvider"


@dataclasses.dataclass(frozen=True)
class CudaSettings:
    index: int
    provider_options: Mapping[str, str]
    deterministic: bool = False
    tf32: Tf32 = Tf32.NONE  # unless the provider's options decide


class CudaDevice(Device):
    def __init__(self, settings: CudaSettings, target: Target, user_options: ort.SessionOptions | None = None) -> None:
        super().__init__(f"cuda:{settings.index}", target, user_options)
        self.settings = settings

    @abc.abstractmethod
    def after_queued_work(self) -> AbstractContextManager[Any]:
        """Makes this the current GPU, and waits for the frontend's stream. It surrounds all work of the runtime."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Waits for the frontend's stream."""

    def open_packed(self, packed: PackedModel) -> Session:
        """Warns of the nodes that run on the CPU, and raises if all would."""
        settings = self.settings
        model = packed.unpack()
        provider_options = dict(settings.provider_options)
        if "use_tf32" not in provider_options:
            provider_options["use_tf32"] = str(int(choose_tf32(model, settings.tf32)))
        if _must_name_device(settings.index):
            provider_options["device_id"] = str(settings.index)
        if settings.deterministic:
            report("These nodes combine their terms in no fixed order, so runs may still differ:", fix_order(model))
        finish(model)
        options = self._session_options()
        options.use_deterministic_compute = settings.deterministic
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with tempfile.TemporaryDirectory() as folder, self.after_queued_work(), self.explaining_memory():
            options.optimized_model_filepath = str(Path(folder, "placed.onnx"))
            session = open_session(model, options, [(PROVIDER, provider_options), CPU_PROVIDER])
            placed = onnx.load(options.optimized_model_filepath)
        if PROVIDER not in session.get_providers():  # the runtime only prints why, and goes on without it
            raise DeviceError(
                f"ONNX Runtime could not start its CUDA provider on {self.name} with {provider_options}. "
                f"If it printed no complaint about those options, {why_no_start()}"
            )
        report_placement(model, session, placed)
        return CudaSession(packed.types, session, self)

    def in_float32(self) -> "CudaDevice":
        provider_options = {**self.settings.provider_options, "use_tf32": "0"}
        if self.target.half is None and provider_options == self.settings.provider_options:
            return self
        plain = copy.copy(self)
        plain.target = dataclasses.replace(self.target, half=None)
        plain.settings = dataclasses.replace(self.settings, provider_options=provider_options)
        return plain

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turns the runtime's error for a full GPU into one that names a way out."""
        try:
            yield
        except Exception as error:
            if not re.search("Failed to allocate memory|Available memory of|out of memory", str(error)):
                raise
            limit = self.settings.provider_options.get("gpu_mem_limit")
            at_limit = f", at the limit of {limit} bytes" if limit else ""
            raise DeviceError(
                f"{self.name} is out of memory{at_limit}. Use smaller batches with "
                "batch.gradient_accumulation_steps, or graph_transformer.transformer_layer_recompute."
            ) from error


class CudaSession(Session):
    """A session whose tensors are on the GPU or on the host. A run follows the frontend's queued work."""

    def __init__(self, types: Mapping[str, ir.DataType], session: ort.InferenceSession, device: CudaDevice) -> None:
        self._device = device
        self._inputs: dict[str, tuple] = {}
        super().__init__(types, session)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            with self._device.after_queued_work():  # the runtime makes its GPU the current one as it frees memory
                vars(self).clear()

    def bind_input(self, name: str, tensor: TensorRef) -> None:
        self._bound[name] = tensor
        self._inputs[name] = self._placed(name, tensor)

    def feed(self, name: str, tensor: TensorRef) -> None:
        if tensor.device != HOST:
            self._inputs[name] = self._placed(name, tensor)
            return
        moved = self._device.empty(tensor.shape, tensor.dtype)
        self._device.copy([moved], [tensor])
        self.bind_input(name, moved)

    def request_output(self, name: str) -> None:
        self._binding.bind_output(name, "cuda", self._device.settings.index)

    def run(self) -> None:
        with self._device.after_queued_work(), self._device.explaining_memory():
            # An input whose readers are on another device is copied when it is bound, and would then go stale.
            for name, place in self._inputs.items():
                self._binding.bind_input(name, *place)
            self._binding.synchronize_inputs()
            self._session.run_with_iobinding(self._binding)
            self._binding.synchronize_outputs()

    def requested_outputs(self, count: int) -> list[TensorRef]:
        """Returns copies, so that a result which the caller keeps does not hold on to the session's whole arena."""
        device = self._device
        values = self._binding.get_outputs_as_ortvaluevector()
        originals = [_ref_to(values[index], device.name) for index in range(count)]
        copies = [device.empty(original.shape, original.dtype) for original in originals]
        device.copy(copies, originals)
        device.wait()  # the runtime is about to reuse that memory
        return copies

    def _borrowed(self, value: Any) -> TensorRef:
        return _ref_to(value, self._device.name)

    def _placed(self, name: str, tensor: TensorRef) -> tuple[str, int, type, Sequence[int], int]:
        kind, index = (HOST, 0) if tensor.device == HOST else ("cuda", self._device.settings.index)
        return kind, index, self._types[name], tensor.graph_shape, tensor.address or NOWHERE


def _ref_to(value: Any, device: str) -> TensorRef:
    # DLPack is missing from older runtimes, and has no booleans in others.
    return TensorRef(value.data_ptr(), tuple(value.shape()), ir.DataType(value.element_type()), device, value)


def _must_name_device(index: int) -> bool:
    """Tells whether to pass `device_id`. The built-in provider takes GPU 0 by default, and complains when told one."""
    devices = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
    return index != 0 or any(device.ep_name == PROVIDER for device in devices)
