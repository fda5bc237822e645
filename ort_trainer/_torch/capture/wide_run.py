"""Has PyTorch compute a 16-bit model in float32, by the rules of `tracing/widening.py`.

Its own 16-bit gradients are a few percent from the true ones, which would hide a wrong export from the check. A
float32 copy of the model would not do either, since a forward may ask for a tensor's type. So the model keeps its
16-bit tensors, and each has a float32 shadow on which the operators compute.
"""

import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.capture.operator_calls import OperatorCall
from ort_trainer._torch.compat import UncompiledDispatchMode, is_composite
from ort_trainer._torch.tracing.halves import wide_default
from ort_trainer._torch.tracing.values import mapped
from ort_trainer._torch.tracing.widening import seeks_rounded_number


class WideRun(UncompiledDispatchMode):
    def __init__(self, halves: Collection[torch.dtype]) -> None:
        super().__init__()
        self._halves = halves
        # By storage, so that views share theirs. A weight has none: it is widened for each use.
        self.shadows = weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]()

    def wide(self, tensor: Tensor) -> Tensor:
        """Returns a tensor's values before they were rounded to 16 bits."""
        if not self._is_narrow(tensor):
            return tensor
        if tensor.layout is not torch.strided or tensor.untyped_storage() not in self.shadows:
            return tensor.detach().float()
        return self.shadow(tensor)

    def shadow(self, tensor: Tensor) -> Tensor:
        """Returns what the operators will read in the place of a tensor, for writing to."""
        storage = tensor.untyped_storage()
        if storage not in self.shadows:
            self.shadows[storage] = tensor.new_empty(0).set_(storage).float()
        return self.shadows[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view and is_composite(func):  # such as `to`, which another mode may pass on whole
            with self:
                return func.decompose(*args, **kwargs)
        call = OperatorCall(func, args, kwargs)
        may_round = any(map(self._is_narrow, (*call.leaves, torch.get_default_dtype())))
        if not may_round or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and seeks_rounded_number(func, args, args[0].dtype):
            return func(*args, **kwargs)
        # This run only tells the types and layouts of the results.
        copies = {id(tensor): tensor.clone() for tensor in call.written}
        own_args, own_kwargs = mapped(Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
        own = func(*own_args, **own_kwargs)
        written = [(tensor, self.shadow(tensor)) for tensor in call.written if self._is_narrow(tensor)]
        wide_args, wide_kwargs = mapped((Tensor, torch.dtype), self._argument, (args, kwargs))
        with wide_default():
            wide = func(*wide_args, **wide_kwargs)
        for tensor, shadow in written:
            tensor.copy_(shadow)
        originals = {id(copies[id(tensor)]): tensor for tensor in call.written}
        return self._results(own, wide, originals)

    def _results(self, own: Any, wide: Any, originals: dict[int, Tensor]) -> Any:
        if isinstance(own, list | tuple):
            return type(own)(self._results(*pair, originals) for pair in zip(own, wide, strict=True))
        if not isinstance(own, Tensor):
            return wide
        if id(own) in originals:
            return originals[id(own)]
        if not self._is_narrow(own) or wide is None:
            return wide
        own, wide = own.to_dense(), wide.to_dense()  # a sparse gradient could have no shadow
        result = torch.empty_like(own if own.shape == wide.shape else wide, dtype=own.dtype).copy_(wide)
        self.shadow(result).copy_(wide)
        return result

    def _argument(self, argument: Tensor | torch.dtype) -> Tensor | torch.dtype:
        if isinstance(argument, Tensor):
            return self.wide(argument)
        return torch.float32 if argument in self._halves else argument

    def _is_narrow(self, value: Any) -> bool:
        dtype = value.dtype if isinstance(value, Tensor) else value
        return isinstance(dtype, torch.dtype) and dtype in self._halves
