"""Drives the stages of PyTorch's ONNX exporter one by one, so that ours can go between them."""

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
import onnxscript.version_converter
import torch
from torch.export import ExportedProgram

from ort_trainer._graph import DOMAIN, IR_VERSION, OPSET, ORIGIN
from ort_trainer._graph.marks import Mark, add_mark
from ort_trainer._graph.passes import refuse
from ort_trainer._torch import compat
from ort_trainer._torch.operators import promotion, strides

op: Any = onnxscript.opset18


@functools.cache
def _stock_registry() -> compat.ONNXRegistry:
    return compat.ONNXRegistry.from_torchlib(OPSET)


def stock_translation(operator: Any) -> Callable[..., Any]:
    """Returns PyTorch's own translation of an operator on real numbers."""
    return next(entry.onnx_function for entry in _stock_registry().get_decomps(operator) if not entry.is_complex)


def constant(data: Any, dtype: ir.DataType) -> Any:
    """Adds a constant from inside a translation. A bare Python float would be rounded to float32."""
    tensor = ir.tensor(data, dtype=dtype)
    value = op.Constant(value=tensor)
    value.dtype = dtype
    value.shape = tensor.shape
    return value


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
    results = [compat.SymbolicTensor(onnxscript.opset18) for _ in range(outputs)]
    if like is not None:
        results[0].type = like.type
        results[0].shape = like.shape
    node = ir.node(op_type, inputs, attributes or {}, domain=domain, outputs=results, version=1 if domain else 18)
    compat.add_translated_node(node)
    return results


def without_gradient(x: Any) -> Any:
    return emit(DOMAIN, "StopGradient", [x], like=x)[0]


@contextlib.contextmanager
def exporting(*, size_one_is_dynamic: bool) -> Iterator[None]:
    """Sets PyTorch up for one export, and silences the exporter, which prints whole graphs when it fails."""
    disabled = logging.root.manager.disable
    validate = compat.distributions_validate()
    try:
        logging.disable(logging.CRITICAL)
        torch.distributions.Distribution.set_default_validate_args(False)  # validation branches on data
        with (
            compat.size_oblivious(size_one_is_dynamic),
            compat.pooling_of_any_size(),
            compat.quick_export(),
            warnings.catch_warnings(action="ignore"),
            # Choosing among these kernels compares sizes, which would become guards such as "batch >= 16".
            torch.backends.mkldnn.flags(enabled=False),
            torch.backends.nnpack.flags(enabled=False),
            # The export turns cuDNN off, which the CPU does not need, and fails there on cuDNN's fp32_precision.
            mock.patch("torch.backends.cudnn.set_flags", return_value=()),
            mock.patch(compat.CAUSAL_MASK_DETECTOR, _is_declared_causal),
            torch.fx.traceback.preserve_node_meta(),  # or nodes forget the module that they come from
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validate)
        logging.disable(disabled)


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Replaces PyTorch's look at the values of a transformer's mask, which only chooses a faster kernel."""
    return is_causal is True


class Translator:
    """The stock exporter, with some operators decomposed or translated in our own way."""

    def __init__(
        self,
        translations: Mapping[Any, Callable[..., Any]],
        decompositions: Mapping[Any, Callable[..., Any]],
        withheld: Collection[Any],
    ) -> None:
        """The stock translations of the `withheld` operators are not used, so those are decomposed."""
        self._registry = copy.copy(_stock_registry())
        dropped = {operator.name() for operator in withheld}
        self._registry.functions = {key: found for key, found in self._registry.functions.items() if key not in dropped}
        for operator, translate in translations.items():
            entry = compat.OnnxDecompMeta(translate, operator, None, is_custom=True, skip_signature_inference=True)
            key = operator.name() if promotion.is_tensor_operator(operator) else operator
            self._registry.functions[key] = [entry]
        translated = set(compat.get_onnx_implemented_overloads(self._registry))
        self._decompositions = {**compat.create_onnx_friendly_decomposition_table(translated), **decompositions}
        # These may change a result's strides. The other decompositions are the very code that the trace ran.
        self._rewritten = {*decompositions, *(key for key in self._decompositions if not compat.is_composite(key))}

    def decompose(self, program: ExportedProgram) -> ExportedProgram:
        """Returns the program in operators that have translations, with explicit casts."""
        strides.pin(program.graph_module, self._rewritten)
        program = program.run_decompositions(dict(self._decompositions))
        with torch.no_grad():  # or PyTorch 2.11 takes autograd's own calls for the operator, as in `scale * 2`
            compat.insert_type_promotion_nodes(program.graph_module)
        strides.unpin(program.graph_module)
        compat.remove_assertion_nodes(program.graph_module)
        promotion.widen_fractions(program.graph_module)
        return program

    def translate(self, program: ExportedProgram) -> ir.Model:
        """Returns a decomposed program as a model of our opset."""
        self._require_translations(program)
        model = compat.to_onnx_program(program, registry=self._registry).model
        _replace_metadata(model.graph)
        onnxscript.version_converter.convert_version(model, OPSET)
        model.ir_version = IR_VERSION
        model.producer_name = "ort_trainer"
        model.producer_version = None
        return model

    def _require_translations(self, program: ExportedProgram) -> None:
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        missing = [node for node in calls if not self._registry.is_registered(node.target)]
        if missing and not any(promotion.is_tensor_operator(node.target) for node in missing):
            # Not a refusal: a capture with fixed sizes leaves that arithmetic to Python.
            raise NotImplementedError(f"{missing[0].target} has no ONNX translation")
        refuse(
            (f"{_origin(node)}: {node.target} has no ONNX translation." for node in missing),
            "Write that part with other operations, or compute it outside the model and pass it in.",
        )


def _replace_metadata(graph: ir.Graph) -> None:
    """Drops the exporter's notes, which hold paths of the user's machine, and keeps what the trace annotated."""
    for node in graph:
        node.metadata_props.clear()
        if (traced := node.meta.pop("node", None)) is None:
            continue
        node.metadata_props[ORIGIN] = _origin(traced)
        if _annotations(traced).get(Mark.IN_LOSS_FN.value):
            add_mark(node, Mark.IN_LOSS_FN)
    for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
        value.meta.clear()
        value.metadata_props.clear()
    graph.metadata_props.clear()


def _annotations(node: torch.fx.Node) -> Mapping[str, Any]:
    return node.meta.get("custom", {})


def _origin(node: torch.fx.Node) -> str:
    return str(_annotations(node).get(ORIGIN, "the model"))
