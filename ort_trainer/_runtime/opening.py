"""The one place that opens ONNX Runtime sessions."""

import os
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

CPU_PROVIDER = "CPUExecutionProvider"

_FATAL = 4


def session_options(*, threads: int = 0, optimize: bool = False) -> ort.SessionOptions:
    """Returns the options that all our sessions start from. With 0 threads, the runtime chooses.

    With `optimize`, the session rewrites its graph as a user's session would.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL  # errors reach the caller as exceptions
    # Threads that spin after a run would slow the next session, and PyTorch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        # The runtime's rewrites assume inference, and could undo the order that in-place updates rely on.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Running nodes in the order they were written keeps tensors in cache and frees them early.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return options


def open_session(
    model: ir.Model | bytes | str | os.PathLike[str],
    options: ort.SessionOptions,
    providers: Sequence[Any] = (CPU_PROVIDER,),
    *,
    fallback: bool = True,
) -> ort.InferenceSession:
    """Opens a model in memory or in a file. With `fallback`, the runtime prints why a provider fails, and goes on."""
    if isinstance(model, ir.Model):
        model = ir.serde.serialize_model(model).SerializeToString()
    return ort.InferenceSession(model, options, providers=list(providers), enable_fallback=fallback)
