"""Tells whether two runs of a forward compute the same thing.

Equal values would prove too little: a new adapter adds zeros, and so does a term whose weight is still 0. A tensor's
fingerprint is a hash of the operators that led to it, with all their arguments.
"""

import functools
import weakref
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.capture.functional_model import Result
from ort_trainer._torch.capture.operator_calls import OperatorCall, tensors_among
from ort_trainer._torch.capture.rng import PinnedRandomness
from ort_trainer._torch.compat import dispatch_modes_off, function_modes_off, storage_address


class Fingerprints(PinnedRandomness):
    """Knows a given tensor by its position, a computed one by its operators, and any other by its contents."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self._tables: list[dict[int, Any]] = []
        self._by_storage: dict[int, int] = self._new_table()
        self._lifelines: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        for index, tensor in enumerate(given):
            self._learn(tensor, index)

    def of_result(self, result: Result, state: Mapping[str, Tensor]) -> Hashable:
        """Returns the fingerprint of a run's results, and of the gradients in the `state` that it was given."""
        with function_modes_off():
            leaves = [*state.values(), *result.input_leaves.values()]
            tensors = [*result.outputs, *result.inputs, *result.state.values(), *(leaf.grad for leaf in leaves)]
            return repr(result.layout), tuple(self._of_tensor(t) if isinstance(t, Tensor) else repr(t) for t in tensors)

    def knows(self, storage: int) -> bool:
        return storage in self._by_storage

    def forget(self, storages: Iterable[int]) -> None:
        for storage in storages:
            self._by_storage.pop(storage, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(OperatorCall(func, args, kwargs or {}))

    def _new_table(self) -> dict[int, Any]:
        """Returns a dict by the addresses of storages. An entry goes with its storage, as the address is used again.

        Reserving the addresses instead would fragment the heap, and take half as much memory again.
        """
        self._tables.append({})
        return self._tables[-1]

    def _run(self, call: OperatorCall) -> Any:
        with function_modes_off():
            leaves = [self._of_tensor(leaf) if isinstance(leaf, Tensor) else repr(leaf) for leaf in call.leaves]
        fingerprint = hash((call.operator.name, *call.kwargs, *leaves))
        result = self._evaluate(call, fingerprint)
        with function_modes_off():
            for index, tensor in enumerate(call.written):
                self._learn(tensor, hash((fingerprint, "written", index)))
            call.results = tensors_among(result)
            for index, tensor in enumerate(call.results):
                if storage_address(tensor) not in self._by_storage:  # a view changes no storage
                    self._learn(tensor, hash((fingerprint, index)))
        return result

    def _evaluate(self, call: OperatorCall, fingerprint: int) -> Any:
        return self._compute(call.operator.func, call.args, call.kwargs)

    def _learn(self, tensor: Tensor, fingerprint: int) -> None:
        storage = storage_address(tensor)
        self._by_storage[storage] = fingerprint
        self._lifelines[storage] = weakref.ref(
            tensor.untyped_storage(), functools.partial(_drop, self._tables, storage)
        )

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return str(tensor.layout)
        if (storage := storage_address(tensor)) not in self._by_storage:
            self._learn(tensor, _checksum(tensor))
        geometry = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return self._by_storage[storage], geometry, tensor.requires_grad


def _drop(tables: list[dict[int, Any]], storage: int, _: object) -> None:
    for table in tables:
        table.pop(storage, None)


def _checksum(tensor: Tensor) -> int:
    with dispatch_modes_off():
        storage = tensor.untyped_storage()
        if storage.device.type != "cpu":
            return 0
        return zlib.crc32(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy())  # type: ignore[arg-type]
