"""Compiles a forward graph's step, or takes it from the build cache."""

import hashlib
import logging
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ort_trainer._base import heap, progress
from ort_trainer._base.cache_folder import CacheFolder
from ort_trainer._compile.autodiff.registration import has_user_rules
from ort_trainer._compile.step import compile_step
from ort_trainer._graph.forward import DeferredModel, ForwardGraph
from ort_trainer._graph.target import Target
from ort_trainer._runtime.packed import PackedStep

_logger = logging.getLogger("ort_trainer")

# These translate or compile. The runtime only runs the result.
_LIBRARIES = ("torch", "sympy", "onnx", "onnx-ir", "onnxscript", "numpy", "ml-dtypes")
_MAX_FILE_CONSTANT = 32  # elements: enough for axes, pads and shapes
_MAX_DIFFERENT_VALUES = 255


class StepCache:
    def __init__(self, folder: Callable[[], CacheFolder | None] = lambda: None) -> None:
        """`folder` is asked each time, since users may change the option. By default, there is no cache."""
        self._find_folder = folder
        self._failed: set[str] = set()  # a read-only folder keeps their entries

    def has(self, digest: str) -> bool:
        """Tells whether a forward graph with this digest has been compiled before, for any target."""
        folder = self._folder_for(digest)
        return folder is not None and folder.has(_group(digest))

    def step_for(self, forward: ForwardGraph, target: Target) -> tuple[PackedStep, bool]:
        """Returns the step, and whether it is from the cache. If it is, `forward.model` has not been read."""
        folder = None if self._folder() is None else self._folder_for(forward.digest)
        if folder is not None and (stored := folder.read(_group(forward.digest), repr(target))) is not None:
            _logger.info("The compiled step is from the cache in %s.", folder.path)
            return PackedStep.from_bytes(stored), True
        with progress.stage("compiling"), heap.rare_collections():
            step = PackedStep.of(compile_step(forward, target), target)
            heap.collect_young()
        if folder is not None and _may_hold_weights(forward):
            _logger.info("The compiled step is not cached, since its constants may be weights.")
        elif folder is not None:
            folder.write(_group(forward.digest), repr(target), step.to_bytes())
        return step, False

    def drop(self, forward: ForwardGraph) -> None:
        """Removes the steps of a graph that has failed. From now on, this trainer compiles it."""
        if (folder := self._folder()) is not None:
            self._failed.add(forward.digest)
            folder.remove(_group(forward.digest))

    def _folder(self) -> CacheFolder | None:
        # No key could cover what a user's rule does: it is any Python, with any state.
        return None if _INSTALLATION is None or has_user_rules() else self._find_folder()

    def _folder_for(self, digest: str) -> CacheFolder | None:
        return None if digest in self._failed else self._folder()


def _group(digest: str) -> str:
    return f"{_INSTALLATION} {digest}"


def _may_hold_weights(forward: ForwardGraph) -> bool:
    """Weights are inputs of a graph. But a file may hold some as constants, and a module as NumPy arrays."""
    if isinstance(forward.source, DeferredModel):
        return any(map(_looks_learned, forward.source.copied))
    model = forward.model
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    attributes = [found for node in model.graph.all_nodes() for found in node.attributes.values()]
    tensors += [found.value for found in attributes if found.type == ir.AttributeType.TENSOR]
    return any(map(_may_be_weights_of_a_file, filter(None, tensors)))


def _may_be_weights_of_a_file(tensor: ir.TensorProtocol) -> bool:
    return tensor.size > _MAX_FILE_CONSTANT or isinstance(tensor, ir.ExternalTensor)


def _looks_learned(array: np.ndarray) -> bool:
    """Tells weights from masks and tables of indices."""
    if array.size <= _MAX_DIFFERENT_VALUES:
        return False
    if array.dtype.kind in "fc":
        return len(np.unique(array)) > _MAX_DIFFERENT_VALUES
    return array.dtype in (np.int8, np.uint8)  # as quantized weights are


def _describe_installation() -> str | None:
    """Returns a digest of our source and the libraries' versions, or None where those cannot be read."""
    package = Path(__file__).parent.parent
    try:
        sources = {path.relative_to(package).as_posix(): path.read_bytes() for path in package.rglob("*.py")}
        versions = [platform.python_version(), *map(metadata.version, _LIBRARIES)]
    except (OSError, metadata.PackageNotFoundError):
        return None
    digests = sorted((name, hashlib.sha256(source).hexdigest()) for name, source in sources.items())
    return hashlib.sha256(repr((versions, digests)).encode()).hexdigest() if sources else None


# At import, since an upgrade during a long run changes the files and not the code that compiles.
_INSTALLATION = _describe_installation()
