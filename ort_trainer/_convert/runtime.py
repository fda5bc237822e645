"""Asks the installed ONNX Runtime what it can load. It is imported late, since not every conversion needs it."""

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
    """Imports ONNX Runtime, without importing PyTorch."""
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
    """Opens a session on the CPU."""
    import_runtime()
    from ort_trainer._runtime import opening

    return opening.open_session(model, opening.session_options(optimize=optimize), fallback=False)


def reason_of(error: Exception) -> str:
    """Puts an error of the runtime or the checker on one line, without codes and places in their C++ sources."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error))
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return textwrap.shorten(text, 400, placeholder=" ...").rstrip(".")


@functools.cache
def newest_opset() -> int:
    """Returns the newest opset that the runtime loads."""
    versions = range(onnx.defs.onnx_opset_version(), OPSET, -1)
    return next((version for version in versions if not _load_error("Identity", "", version)), OPSET)


@functools.cache
def has_contrib_operator(op_type: str) -> bool:
    # Not every build lists its operators, but each tells an unknown one from one that is used wrongly.
    return "is not a registered" not in _load_error(op_type, CONTRIB_DOMAIN, OPSET)


def _load_error(op_type: str, domain: str, version: int) -> str:
    """Returns why the runtime cannot load a model of this one operator, or "" if it can."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node(op_type, ["x"], ["y"], domain=domain)], "probe", [x], [y])
    opsets = [helper.make_opsetid("", version), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
    ir_version = max(IR_VERSION, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    try:
        open_session(helper.make_model(graph, opset_imports=opsets, ir_version=ir_version).SerializeToString())
    except Exception as error:  # the runtime's errors share no base class
        return str(error)
    return ""
