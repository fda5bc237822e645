"""Has PyTorch rehearse, export and check a GPU's model on the CPU.

The export is then the one that the CPU trains on, whichever GPU kernels PyTorch would choose. And a bad index raises,
where on a GPU it would trip an assertion that the process cannot recover from.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_trainer._torch.autocast import ignoring_autocast
from ort_trainer._torch.compat import dispatch_modes_off, tree_leaves

_CPU = torch.device("cpu")


@contextlib.contextmanager
def on_host(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Inside, these tensors and any other that is touched have a copy of their data on the CPU. Writes are lost."""
    mode = _Redirection()
    try:
        for tensor in tensors:
            mode.fetch(tensor)
        with _CPU, ignoring_autocast(), mode:  # the first overrides a default device
            yield
    finally:
        for tensor, data in mode.originals:
            tensor.data = data


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


class _Redirection(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.originals: list[tuple[Tensor, Tensor]] = []
        self._copies: dict[int, torch.UntypedStorage] = {}  # by address, so that views stay views

    def fetch(self, tensor: Tensor) -> None:
        if not is_on_gpu(tensor):
            return
        with torch.inference_mode(tensor.is_inference()), dispatch_modes_off():
            data = tensor.data
            memory = data.untyped_storage()
            if (address := memory.data_ptr()) not in self._copies:
                self._copies[address] = torch.UntypedStorage(memory.nbytes(), device=_CPU).copy_(memory)
            copy = torch.empty(0, dtype=data.dtype, device=_CPU)
            tensor.data = copy.set_(self._copies[address], data.storage_offset(), data.shape, data.stride())
        self.originals.append((tensor, data))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                self.fetch(leaf)
        if function is Tensor.cuda:
            return args[0]
        if function is Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = args[0], _CPU, *args[2:]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = _CPU
        return function(*args, **kwargs)


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and torch.device(device).type == "cuda")
