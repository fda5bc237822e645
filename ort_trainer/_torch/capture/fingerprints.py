"""Tells whether two runs of a forward compute the same thing.

Equal values would prove too little: a new adapter adds zeros, and so does a term whose weight is still 0. A tensor's
fingerprint is a hash of the operators that led to it, with all their arguments.
"""

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ort_trainer._torch.capture.functional_model import Result
from ort_trainer._torch.capture.rng import PinnedRandomness
from ort_trainer._torch.compat import dispatch_modes_off, function_modes_off, schema_of, tree_leaves


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def tensors_in(*nests: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nests) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if func is torch.ops.aten.native_batch_norm.default:  # its schema hides the writes to the running statistics
        return tensors_in(args[3:5]) if args[5] else []
    schema = schema_of(func)
    if not schema.is_mutable or func is torch.ops.aten.detach_.default:
        return []
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write])


class Fingerprints(PinnedRandomness):
    """Knows a given tensor by its position, a computed one by its operators, and any other by its contents."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self._by_storage = {storage_of(tensor): index for index, tensor in enumerate(given)}

    def of_result(self, result: Result, state: Mapping[str, Tensor]) -> Hashable:
        """Returns the fingerprint of a run's results, and of the gradients in the `state` that it was given."""
        tensors = [*result.outputs, *result.state.values(), *(tensor.grad for tensor in state.values())]
        return repr(result.layout), tuple(map(self._fingerprint, tensors))

    def forget(self, storages: Iterable[StorageWeakRef]) -> None:
        for storage in storages:
            self._by_storage.pop(storage, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = hash((str(func), *kwargs, *map(self._fingerprint, tree_leaves((args, kwargs)))))
        written = written_by(func, args, kwargs)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for index, tensor in enumerate(written):
            self._by_storage[storage_of(tensor)] = hash((call, "written", index))
        for index, tensor in enumerate(tensors_in(result)):
            self._by_storage.setdefault(storage_of(tensor), hash((call, index)))  # a view changes no storage
        return result

    def _fingerprint(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return repr(value)
        if value.layout != torch.strided or value.is_nested:
            return str(value.layout)
        with function_modes_off():
            if (storage := storage_of(value)) not in self._by_storage:
                self._by_storage[storage] = _checksum(value)
            geometry = value.dtype, value.shape, value.stride(), value.storage_offset()
            return self._by_storage[storage], geometry, value.requires_grad


def _checksum(tensor: Tensor) -> int:
    with dispatch_modes_off():
        storage = tensor.untyped_storage()
        if storage.device.type != "cpu":
            return 0
        return zlib.crc32(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy())  # type: ignore[arg-type]
