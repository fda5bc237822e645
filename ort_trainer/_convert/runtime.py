"""What the installed ONNX Runtime can load."""

import functools
import importlib
import os
import re
import sys
import textwrap
from typing import Any

import onnx
from onnx import helper

from ort_trainer._graph import CONTRIB_DOMAIN, IR_VERSION, OPSET


def import_runtime() -> Any:
    """Not at the top, so that a command can turn its telemetry off first."""
    # onnxruntime-training imports PyTorch if it can, and does without if it cannot.
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("onnxruntime")
    finally:
        if hidden:
            del sys.modules["torch"]


def open_session(model: str | os.PathLike[str] | bytes, *, optimize: bool = True) -> Any:
    onnxruntime = import_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too, and its warnings are not the user's concern
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def reason_of(error: Exception) -> str:
    """An error of the runtime or the checker on one line, without codes and places in their C++ sources."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error))
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return textwrap.shorten(text, 400, placeholder=" ...").rstrip(".")


@functools.cache
def newest_opset() -> int:
    versions = range(onnx.defs.onnx_opset_version(), OPSET, -1)
    return next((version for version in versions if not _load_error("Identity", "", version)), OPSET)


@functools.cache
def has_contrib_operator(op_type: str) -> bool:
    # Not every build lists its operators, but each tells an unknown one from one that is used wrongly.
    return "is not a registered" not in _load_error(op_type, CONTRIB_DOMAIN, OPSET)


def _load_error(op_type: str, domain: str, version: int) -> str:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node(op_type, ["x"], ["y"], domain=domain)], "probe", [x], [y])
    opsets = [helper.make_opsetid("", version), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
    ir_version = max(IR_VERSION, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    try:
        open_session(helper.make_model(graph, opset_imports=opsets, ir_version=ir_version).SerializeToString())
    except Exception as error:  # the runtime's errors share no base class
        return str(error)
    return ""
