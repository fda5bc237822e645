"""For an operator that writes to its arguments, finds the one that returns new tensors instead."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ort_trainer._torch.compat import schema_of
from ort_trainer._torch.operators.decompositions import IN_PLACE_DRAWS


class Twin(NamedTuple):
    function: Callable[..., Any]  # its last results are the new values of what is written
    written: Sequence[tuple[int, str]]  # the positions and names of those arguments
    outs: Sequence[str]  # those of them that the twin does not take


@functools.cache
def twin_of(operator: Any) -> Twin | None:
    arguments = schema_of(operator).arguments
    written = [(index, arg.name) for index, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write]
    outs = [arg.name for arg in arguments if arg.is_out]
    if operator in IN_PLACE_DRAWS:
        return Twin(IN_PLACE_DRAWS[operator], written, outs)
    if operator is torch.ops.prims.copy_to.default:  # which PyTorch's decompositions write with
        return Twin(torch.ops.aten.copy.default, written, outs)
    name = operator.overloadpacket.__name__
    stem = name.removesuffix("_")
    for candidate in (name,) if outs else (f"{stem}_functional", stem):
        packet = getattr(getattr(torch.ops, operator.namespace), candidate, None)
        for overload in (getattr(packet, found) for found in packet.overloads()) if packet else ():
            schema = schema_of(overload)
            is_alike = _parameters(schema.arguments) == _parameters(arguments)
            if is_alike and not schema.is_mutable and len(schema.returns) >= len(written):
                return Twin(overload, written, outs)
    return None


def _parameters(arguments: Sequence[Any]) -> list[tuple[str, bool]]:
    """Describes a signature without `out`, and without the options that only a function lacking `out` has."""
    skipped = ("dtype", "layout", "device", "pin_memory") if _makes_tensor(arguments) else ()
    return [(str(arg.type), arg.kwarg_only) for arg in arguments if not arg.is_out and arg.name not in skipped]


def _makes_tensor(arguments: Sequence[Any]) -> bool:
    return any(arg.name == "pin_memory" for arg in arguments)
