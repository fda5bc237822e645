"""Tells the code whose state belongs to a model from the libraries that merely run it."""

import functools
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARIES = ("torch", "numpy", "ort_trainer")
# Layers read their settings here, and a schedule may read the optimizer or the trainer's step.
_PARTS_OF_MODELS = (
    "torch.nn.modules.",
    "torch.nn.utils.",
    "torch.distributions.",
    "torch.optim.",
    "ort_trainer._trainer.",
    "ort_trainer._base.step_info.",
    "ort_trainer.optim.",
)
_MODULE_MACHINERY = "torch.nn.modules.module"


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Tells whether these are the globals of a Python module whose state is not watched."""
    return _is_library(str(namespace.get("__name__")), str(namespace.get("__file__") or ""))


def is_library_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and is_library(vars(module))


def is_pytorch(namespace: Mapping[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] == "torch"


def is_ours(namespace: Mapping[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("ort_trainer.")


def is_model_code(namespace: Mapping[str, Any]) -> bool:
    """Tells whether these globals are the model's own: neither a library's nor those of PyTorch's layers."""
    return not is_library(namespace) and not is_pytorch(namespace)


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@functools.cache
def _is_library(name: str, file: str) -> bool:
    package = name.partition(".")[0]
    if package in _LIBRARIES:
        return name == _MODULE_MACHINERY or not f"{name}.".startswith(_PARTS_OF_MODELS)
    if name in ("collections", "configparser"):  # their mappings keep the items in attributes
        return False
    return package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY) or "dynload" in file)
