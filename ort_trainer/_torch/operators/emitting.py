"""Adds ONNX nodes from inside a translation."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ort_trainer._graph import DOMAIN
from ort_trainer._torch import compat

NO_DTYPE = -1  # what a translation gets for dtype=None


class _Opset:
    """Stands for onnxscript's opset 18, so that only a build that translates imports it."""

    def __getattr__(self, op_type: str) -> Any:
        def add_node(*inputs: Any, **attributes: Any) -> Any:
            import onnxscript

            return getattr(onnxscript.opset18, op_type)(*inputs, **attributes)

        return add_node


op: Any = _Opset()


def constant(data: Any, dtype: ir.DataType) -> Any:
    """Adds a constant. A bare Python float would be rounded to float32."""
    tensor = ir.tensor(data, dtype=dtype)
    value = op.Constant(value=tensor)
    value.dtype = dtype
    value.shape = tensor.shape
    return value


def new_value() -> Any:
    """Returns a value that translations can compute with."""
    import onnxscript

    return compat.onnx_exporter().Value(onnxscript.opset18)


def emit(
    domain: str,
    op_type: str,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any] | None = None,
    *,
    outputs: int = 1,
    like: ir.Value | None = None,
) -> list[Any]:
    """Adds any node. The values that a translation returns get their types from the trace."""
    import onnxscript

    results = [new_value() for _ in range(outputs)]
    if like is not None:
        results[0].type = like.type
        results[0].shape = like.shape
    node = ir.node(op_type, inputs, attributes or {}, domain=domain, outputs=results, version=1 if domain else 18)
    recorder: Any = onnxscript.evaluator.default()
    recorder.nodes.append(node)
    return results


def without_gradient(x: Any) -> Any:
    return emit(DOMAIN, "StopGradient", [x], like=x)[0]
