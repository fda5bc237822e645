"""What kind of thing each of PyTorch's operators is, as far as a trace has to know."""

import enum
import functools
from typing import Any

import torch

from ort_trainer._torch import compat
from ort_trainer._torch.operators import markers
from ort_trainer._torch.tracing.twins import twin_of

aten = torch.ops.aten

# These return a view or a copy, depending on the strides. Each has the operator that gives its values.
MAY_COPY = {aten.reshape.default: aten.view.default, aten.contiguous.default: aten.alias.default}

# These may return their operand or a view of it, although nothing in their schema says so.
_UNDECLARED_VIEWS = (aten.type_as, aten.einsum, aten.meshgrid, aten.sum_to_size)

# Their later results are statistics for PyTorch's own backward pass, and pass no gradient.
WITH_STATISTICS = frozenset(
    (
        *(aten.native_batch_norm, aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training),
        *(
            aten._native_batch_norm_legit_functional,
            aten._batch_norm_with_update_functional,
            aten._batch_norm_no_update,
        ),
        *(aten.native_layer_norm, aten._weight_norm_interface, aten._scaled_dot_product_flash_attention_for_cpu),
        *(aten.nll_loss_forward, aten.nll_loss2d_forward, aten.log_sigmoid_forward),
    )
)


class Kind(enum.Enum):
    FUNCTION = enum.auto()  # returns new tensors
    VIEW = enum.auto()
    WRITE = enum.auto()
    RESHAPE_IN_PLACE = enum.auto()  # such as unsqueeze_
    COMPOSITE = enum.auto()  # only the operators inside it tell what it is
    ITEM = enum.auto()
    NO_TENSORS = enum.auto()  # such as those of the profiler
    ASSERTION = enum.auto()


@functools.cache
def kind_of(operator: Any) -> Kind:
    schema = compat.schema_of(operator)
    is_composite = compat.is_composite(operator)
    if operator is aten._local_scalar_dense.default:
        return Kind.ITEM
    if torch.Tag.inplace_view in operator.tags:
        return Kind.RESHAPE_IN_PLACE
    if schema.is_mutable:
        return Kind.COMPOSITE if is_composite and twin_of(operator) is None else Kind.WRITE
    if operator in MAY_COPY or operator is aten.detach.default:
        return Kind.VIEW
    if any(result.alias_info for result in schema.returns):
        return Kind.COMPOSITE if is_composite else Kind.VIEW
    if not any("Tensor" in str(part.type) for part in (*schema.arguments, *schema.returns)):
        return Kind.NO_TENSORS
    if not schema.returns:
        return Kind.ASSERTION
    gives_numbers = not any("Tensor" in str(result.type) for result in schema.returns)
    may_alias = torch.Tag.maybe_aliasing_or_mutating in operator.tags or operator.overloadpacket in _UNDECLARED_VIEWS
    return Kind.COMPOSITE if is_composite and (gives_numbers or may_alias) else Kind.FUNCTION


@functools.cache
def passes_gradient(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    reads_only_type = name.startswith("new_") or name.endswith("_like")
    return not reads_only_type and operator not in (
        markers.stop,
        markers.cotangent,
        aten.view.dtype,
        aten.histc.default,
    )
