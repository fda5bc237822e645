"""The translations that come with PyTorch and onnxscript. Loading them takes a second, so that is put off."""

import functools
from collections.abc import Callable
from typing import Any

from ort_trainer._graph import OPSET
from ort_trainer._torch import compat

OTHER_OPERATIONS = "Write that part with other operations, or compute it outside the model and pass it in."

# For these, the answer is at hand, so that a common model's build from the cache never loads the translations.
KNOWN_TRANSLATED = frozenset(
    """
    _to_copy.default abs.default add.Tensor addmm.default amax.default argmax.default avg_pool2d.default
    bitwise_and.Tensor bitwise_not.default bitwise_or.Tensor bmm.default cat.default constant_pad_nd.default
    conv1d.default conv2d.default cos.default cumsum.default div.Tensor eq.Scalar eq.Tensor erf.default exp.default
    expand.default fill.Tensor floor.default ge.Scalar ge.Tensor gelu.default gt.Scalar gt.Tensor index.Tensor
    index_put.default layer_norm.default le.Scalar le.Tensor leaky_relu.default linalg_vector_norm.default log.default
    log_softmax.int logical_not.default lt.Scalar lt.Tensor matmul.default max_pool2d.default maximum.default
    mean.default mean.dim minimum.default mm.default mul.Tensor ne.Scalar ne.Tensor neg.default new_ones.default
    new_zeros.default ones.default ones_like.default pad.default permute.default pow.Tensor_Scalar pow.Tensor_Tensor
    reciprocal.default relu.default repeat.default rsqrt.default select.int select_scatter.default sigmoid.default
    silu.default sin.default slice.Tensor slice_scatter.default softmax.int sqrt.default stack.default sub.Tensor
    sum.default sum.dim_IntList t.default tanh.default transpose.int tril.default triu.default unsqueeze.default
    view.default where.ScalarOther where.ScalarSelf where.self zeros.default zeros_like.default
    """.split()  # noqa: SIM905
)
KNOWN_UNTRANSLATED = frozenset(
    ("__and__.Tensor", "__or__.Tensor", "min.other", "max.other", "rsub.Scalar", "lstm_cell.default", "square.default")
)


def has_translation(operator: Any) -> bool:
    name = str(operator).removeprefix("aten.")
    if name in KNOWN_TRANSLATED or name in KNOWN_UNTRANSLATED:
        return name in KNOWN_TRANSLATED
    return _translation(operator) is not None


def stock_translation(operator: Any) -> Callable[..., Any]:
    translation = _translation(operator)
    if translation is None:
        raise NotImplementedError(f"{operator} has no ONNX translation")
    return translation


@functools.cache
def _translation(operator: Any) -> Callable[..., Any] | None:
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401  # importing `ops` registers them

    own = [entry for entry in compat.onnx_exporter().own_translations() if entry.fx_target is operator]
    own = [entry for entry in own if entry.opset_introduced <= OPSET and not entry.is_complex]
    found = [entry.onnx_function for entry in sorted(own, key=lambda entry: -entry.opset_introduced)]
    for name in (operator.name(), f"{operator.name()}.default"):
        if name in registration.default_registry:
            found += registration.default_registry[name].overloads
    return found[0] if found else None
