"""What a session on a GPU needs beyond one on the CPU. None of it has run on a GPU yet."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from ort_trainer._errors import DeviceError
from ort_trainer._graph import ORIGIN
from ort_trainer._lowering.cuda import finish
from ort_trainer._lowering.cuda_kernels import computing_from_data, nodes_without_kernel
from ort_trainer._validation import warn

PROVIDER = "CUDAExecutionProvider"
HOW_TO_INSTALL = 'Run: pip uninstall -y onnxruntime && pip install --force-reinstall "onnxruntime-gpu[cuda,cudnn]"'


@dataclass(frozen=True)
class Gpu:
    index: int
    provider_options: Mapping[str, str]
    # Entered for each run. It makes this the current GPU, and waits for what PyTorch has queued on it.
    after_torch: Callable[[], AbstractContextManager[Any]]
    deterministic: bool = False


def open_session(model: ir.Model, options: ort.SessionOptions, gpu: Gpu) -> ort.InferenceSession:
    """Changes the model. Warns of the nodes that run on the CPU, and raises if all would."""
    finish(model)
    options.use_deterministic_compute = gpu.deterministic
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [(PROVIDER, {**gpu.provider_options, "device_id": str(gpu.index)}), "CPUExecutionProvider"]
    session = ort.InferenceSession(ir.serde.serialize_model(model).SerializeToString(), options, providers=providers)
    if PROVIDER not in session.get_providers():  # the runtime only prints why, and goes on without it
        raise DeviceError(
            f"ONNX Runtime could not start its CUDA provider on cuda:{gpu.index} with {dict(gpu.provider_options)}. "
            "If it printed no complaint about those options, it lacks the CUDA or cuDNN libraries of its version. "
            f"{HOW_TO_INSTALL}"
        )
    _report(_nodes_on_cpu(model, session))
    return session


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


def _nodes_on_cpu(model: ir.Model, session: ort.InferenceSession) -> list[ir.Node]:
    if hasattr(session, "get_provider_graph_assignment_info"):
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER]
        names = {node.name for part in parts for node in part.get_nodes()}
        nodes = [node for node in model.graph.all_nodes() if node.name in names]
    else:
        nodes = nodes_without_kernel(model)
    return computing_from_data(model, nodes)


def _report(nodes: list[ir.Node]) -> None:
    if nodes:
        origins = {node.op_type: node.metadata_props.get(ORIGIN, "the trainer") for node in reversed(nodes)}
        counts = Counter(node.op_type for node in nodes)
        lines = [f"  - {count} x {op_type}, first in {origins[op_type]}" for op_type, count in counts.items()]
        warn("\n".join(["These nodes run on the CPU, and their tensors leave the GPU in every step:", *lines]))
