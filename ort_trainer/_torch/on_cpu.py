"""Has PyTorch run, export and check a GPU's model on the CPU.

The export is then the one that the CPU trains on, whichever GPU kernels PyTorch would choose. And a bad index raises,
where on a GPU it would trip an assertion that the process cannot recover from.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._base.validation import warn
from ort_trainer._torch.compat import autocast_enables, dispatch_modes_off, tree_leaves, tree_map_only

_CPU = torch.device("cpu")


@contextlib.contextmanager
def moved_to_cpu(tensors: Iterable[Tensor], *, keeps_autograd: bool = False) -> Iterator[None]:
    """Gives these tensors, and any other that is touched, a copy of their data on the CPU. Writes to it are lost.

    A weight that moves loses its node in autograd's graph, on which DistributedDataParallel has its hook. With
    `keeps_autograd`, the weights among these stay where they are, and functions get their copies instead.
    """
    mode = _CpuMode()
    try:
        for tensor in tensors:
            if keeps_autograd and tensor.requires_grad and tensor.is_leaf:
                mode.substitute(tensor)
            else:
                mode.move(tensor)
        with _CPU, _ignoring_autocast(), mode:  # the first overrides a default device
            yield
    finally:
        for tensor, data in mode.originals:
            tensor.data = data


class _CpuMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.originals: list[tuple[Tensor, Tensor]] = []
        self._copies: dict[int, torch.UntypedStorage] = {}  # by address, so that views stay views
        self._substitutes: dict[int, Tensor] = {}  # by id

    def substitute(self, tensor: Tensor) -> None:
        copy = tensor.data
        self.move(copy)
        self._substitutes[id(tensor)] = copy.requires_grad_()

    def move(self, tensor: Tensor) -> None:
        # On a traced tensor, `is_cuda` would run an operator, which PyTorch 2.11 takes for the one being promoted.
        if tensor.device.type != "cuda":
            return
        with torch.inference_mode(tensor.is_inference()), dispatch_modes_off():
            data = tensor.data
            storage = data.untyped_storage()
            if (address := storage.data_ptr()) not in self._copies:
                self._copies[address] = torch.UntypedStorage(storage.nbytes(), device=_CPU).copy_(storage)
            copy = torch.empty(0, dtype=data.dtype, device=_CPU)
            tensor.data = copy.set_(self._copies[address], data.storage_offset(), data.shape, data.stride())
        self.originals.append((tensor, data))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for tensor in tensors:
            if id(tensor) not in self._substitutes:
                self.move(tensor)
        if not self._substitutes.keys().isdisjoint(map(id, tensors)):
            args, kwargs = tree_map_only(Tensor, lambda x: self._substitutes.get(id(x), x), (args, kwargs))
        if function is Tensor.cuda:
            return args[0]
        if function is Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = args[0], _CPU, *args[2:]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = _CPU
        return function(*args, **kwargs)


@contextlib.contextmanager
def cpu_autocast(dtype: torch.dtype) -> Iterator[None]:
    """Does what `torch.autocast("cpu", dtype)` does, but also inside `moved_to_cpu`."""
    was_enabled, earlier = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    try:
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", dtype)
        yield
    finally:
        torch.set_autocast_enabled("cpu", was_enabled)
        torch.set_autocast_dtype("cpu", earlier)


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and torch.device(device).type == "cuda")


@contextlib.contextmanager
def _ignoring_autocast() -> Iterator[None]:
    """Has `torch.autocast` on this thread do nothing but warn, once.

    On the CPU, autocast for "cuda" would silently do nothing, and autocast for `x.device.type` would apply the CPU's
    rules, which round other operators.
    """
    thread = threading.current_thread()
    has_warned = False
    real_enter, real_exit = torch.autocast.__enter__, torch.autocast.__exit__

    def enter(context: torch.autocast) -> Any:
        nonlocal has_warned
        if threading.current_thread() is not thread:
            return real_enter(context)
        if autocast_enables(context) and not has_warned:
            has_warned = True
            warn(
                "This torch.autocast has no effect when ort_trainer trains on a GPU. Products run in 16 bits with the "
                "options mixed_precision.enabled and mixed_precision.dtype, and otherwise in float32."
            )
        return context

    def leave(context: torch.autocast, *error: Any) -> Any:
        return False if threading.current_thread() is thread else real_exit(context, *error)

    # The first undoes an autocast that the caller is inside of.
    with torch.autocast("cpu", enabled=False), mock.patch.multiple(torch.autocast, __enter__=enter, __exit__=leave):
        yield
