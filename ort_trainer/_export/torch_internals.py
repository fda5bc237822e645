"""Drives the private parts of PyTorch's ONNX exporter. They are why pyproject.toml bounds the version of torch."""

import contextlib
import copy
import functools
import io
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import onnx_ir as ir
import onnxscript
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config
from torch.onnx._internal.exporter import _core, _decomp, _fx_passes, _registration, _tensors

from ort_trainer._export import strides
from ort_trainer._graph import OPSET, ORIGIN
from ort_trainer._graph.passes import refuse


@functools.cache
def _stock_registry() -> _registration.ONNXRegistry:
    return _registration.ONNXRegistry.from_torchlib(OPSET)


def stock_translation(operator: Any) -> Callable[..., Any]:
    return next(entry.onnx_function for entry in _stock_registry().get_decomps(operator) if not entry.is_complex)


def emit(
    domain: str,
    op_type: str,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any] | None = None,
    *,
    outputs: int = 1,
    like: ir.Value | None = None,
) -> list[Any]:
    """Adds a node from inside a translation. The exporter types the values that the translation returns."""
    results = [_tensors.SymbolicTensor(onnxscript.opset18) for _ in range(outputs)]
    if like is not None:
        results[0].type, results[0].shape = like.type, like.shape
    node = ir.node(op_type, inputs, attributes or {}, domain=domain, outputs=results, version=1 if domain else 18)
    assert _core.current_tracer is not None
    _core.current_tracer.nodes.append(node)
    return results


@contextlib.contextmanager
def exporting(*, size_one_is_dynamic: bool) -> Iterator[None]:
    """Also silences the exporter, which prints whole graphs when it fails."""
    disabled = logging.root.manager.disable
    validate = torch.distributions.Distribution._validate_args
    try:
        logging.disable(logging.CRITICAL)
        torch.distributions.Distribution.set_default_validate_args(False)  # validation branches on data
        with (
            _config.patch(backed_size_oblivious=size_one_is_dynamic),  # type: ignore[attr-defined]
            warnings.catch_warnings(action="ignore"),
            # Choosing among these kernels compares sizes, which would become guards such as "batch >= 16".
            torch.backends.mkldnn.flags(enabled=False),
            torch.backends.nnpack.flags(enabled=False),
            mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", _is_declared_causal),
            torch.fx.traceback.preserve_node_meta(),  # or nodes forget the module that they come from
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validate)
        logging.disable(disabled)


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch reads a transformer's mask to choose a faster kernel. Applying the mask gives the same result."""
    return is_causal is True


class Translator:
    """The stock exporter, with some operators decomposed or translated in our own way."""

    def __init__(
        self,
        translations: Mapping[Any, Callable[..., Any]],
        decompositions: Mapping[Any, Callable[..., Any]],
        withheld: Collection[Any],
    ) -> None:
        self._registry = copy.copy(_stock_registry())
        dropped = {operator.name() for operator in withheld}
        self._registry.functions = {key: found for key, found in self._registry.functions.items() if key not in dropped}
        for operator, translate in translations.items():
            entry = _registration.OnnxDecompMeta(
                translate, operator, None, is_custom=True, skip_signature_inference=True
            )
            self._registry.functions[operator.name()] = [entry]
        translated = set(_decomp.get_onnx_implemented_overloads(self._registry))
        self._decompositions = {**_decomp.create_onnx_friendly_decomposition_table(translated), **decompositions}
        # The other entries are the very code that gave the trace its layouts.
        self._rewritten = {*decompositions, *(key for key in self._decompositions if not _is_composite(key))}

    def decompose(self, program: ExportedProgram) -> ExportedProgram:
        strides.pin(program.graph_module, self._rewritten)
        program = program.run_decompositions(dict(self._decompositions))
        _fx_passes.insert_type_promotion_nodes(program.graph_module)
        strides.unpin(program.graph_module)
        _fx_passes.remove_assertion_nodes(program.graph_module)
        return program

    def translate(self, program: ExportedProgram) -> ir.Model:
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        refuse(
            (
                f"{_origin(node)}: {node.target} has no ONNX translation."
                for node in calls
                if not self._registry.is_registered(node.target)
            ),
            "Write that part with other operations, or compute it outside the model and pass it in.",
        )
        model = _core._exported_program_to_onnx_program(program, registry=self._registry).model
        for node in model.graph:
            node.metadata_props.clear()  # stack traces, with paths of the user's machine
            if "node" in node.meta:
                node.metadata_props[ORIGIN] = _origin(node.meta.pop("node"))
        for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
            value.meta.clear()
            value.metadata_props.clear()
        model.graph.metadata_props.clear()
        return model


def _is_composite(operator: Any) -> bool:
    return bool(operator._can_decompose())


def _origin(node: torch.fx.Node) -> str:
    return str(node.meta.get("custom", {}).get(ORIGIN, "the model"))
