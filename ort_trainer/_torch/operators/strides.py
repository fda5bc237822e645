"""Keeps the memory layouts that the trace saw while operators are decomposed.

The trace drops a `contiguous()` that changes nothing, and keeps the `view` after it. That view would fail on the result
of a decomposition that lays out its memory in another way.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from ort_trainer._torch.compat import schema_of

# Any size that leaves no two axes with the same stride.
_TYPICAL_SIZE = 1024


def _laid_out(x: Tensor, order: list[int]) -> Tensor:
    back = [order.index(axis) for axis in range(x.dim())]
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(back)


_library = torch.library.Library("ort_trainer", "FRAGMENT")
_library.define("laid_out(Tensor x, int[] order) -> Tensor")
_library.impl("laid_out", _laid_out, "CompositeExplicitAutograd")
torch.library.register_fake("ort_trainer::laid_out", _laid_out, lib=_library)
_LAID_OUT = torch.ops.ort_trainer.laid_out.default


def pin(module: fx.GraphModule, decomposed: Collection[Any]) -> None:
    """Follows each new tensor that one of the `decomposed` operators makes with a copy in its present layout."""
    for node in list(module.graph.nodes):
        value = node.meta.get("val")
        source = node.args[0].target if node.target is operator.getitem else node.target
        if not isinstance(value, Tensor) or value.dim() < 2 or source not in decomposed or _may_alias(source):
            continue
        with module.graph.inserting_after(node):
            copy = module.graph.call_function(_LAID_OUT, (node, _outermost_first(value)))
        copy.meta.update(node.meta)
        for reader in list(node.users):
            if reader is not copy and reader.op != "output":
                reader.replace_input_with(node, copy)
    module.recompile()


def unpin(module: fx.GraphModule) -> None:
    """Removes the copies, since ONNX has no layouts."""
    for node in module.graph.find_nodes(op="call_function", target=_LAID_OUT):
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)
    module.recompile()


def _may_alias(target: Any) -> bool:
    return any(result.alias_info is not None for result in schema_of(target).returns)


def _outermost_first(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=lambda axis: -_typical(x.stride()[axis]))


def _typical(stride: int | torch.SymInt) -> int:
    """Returns the stride for typical sizes. Comparing symbolic strides would guard the sizes in them."""
    if isinstance(stride, int):
        return stride
    expression = stride.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _TYPICAL_SIZE)))
