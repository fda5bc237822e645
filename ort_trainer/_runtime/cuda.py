"""What a session on a GPU needs beyond one on the CPU. None of it has run on a GPU yet."""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ort_trainer._errors import DeviceError
from ort_trainer._lowering.cuda import finish
from ort_trainer._lowering.cuda.determinism import fix_order
from ort_trainer._lowering.cuda.tf32 import Tf32, choose_tf32
from ort_trainer._runtime.cuda_install import why_no_start
from ort_trainer._runtime.placement import report, report_placement

PROVIDER = "CUDAExecutionProvider"


@dataclass(frozen=True)
class Gpu:
    index: int
    provider_options: Mapping[str, str]
    # Surrounds all work of the runtime. It makes this the current GPU, and waits for what PyTorch has queued on it.
    after_torch: Callable[[], AbstractContextManager[Any]]
    deterministic: bool = False
    tf32: Tf32 = Tf32.NONE  # unless the provider's options decide


def open_session(model: ir.Model, options: ort.SessionOptions, gpu: Gpu) -> ort.InferenceSession:
    """Changes the model. Warns of the nodes that run on the CPU, and raises if all would."""
    provider_options = dict(gpu.provider_options)
    if "use_tf32" not in provider_options:
        provider_options["use_tf32"] = str(int(choose_tf32(model, gpu.tf32)))
    if _must_name_device(gpu):
        provider_options["device_id"] = str(gpu.index)
    if gpu.deterministic:
        report("These nodes combine their terms in no fixed order, so runs may still differ:", fix_order(model))
    finish(model)
    options.use_deterministic_compute = gpu.deterministic
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    serialized = ir.serde.serialize_model(model).SerializeToString()
    with tempfile.TemporaryDirectory() as folder, gpu.after_torch(), explaining_memory(gpu):
        options.optimized_model_filepath = str(Path(folder, "placed.onnx"))
        providers = [(PROVIDER, provider_options), "CPUExecutionProvider"]
        session = ort.InferenceSession(serialized, options, providers=providers)
        placed = onnx.load(options.optimized_model_filepath)
    if PROVIDER not in session.get_providers():  # the runtime only prints why, and goes on without it
        raise DeviceError(
            f"ONNX Runtime could not start its CUDA provider on cuda:{gpu.index} with {provider_options}. "
            f"If it printed no complaint about those options, {why_no_start()}"
        )
    report_placement(model, session, placed)
    return session


def _must_name_device(gpu: Gpu) -> bool:
    """The built-in provider takes GPU 0 by default, and logs that no plugin has the device whenever it is told one."""
    devices = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
    return gpu.index != 0 or any(device.ep_name == PROVIDER for device in devices)


@contextmanager
def explaining_memory(gpu: Gpu) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not re.search("Failed to allocate memory|Available memory of|out of memory", str(error)):
            raise
        limit = gpu.provider_options.get("gpu_mem_limit")
        raise DeviceError(
            f"cuda:{gpu.index} is out of memory{f', at the limit of {limit} bytes' if limit else ''}. Use smaller "
            "batches with batch.gradient_accumulation_steps, or graph_transformer.transformer_layer_recompute."
        ) from error
