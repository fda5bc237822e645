"""Follows the tensors that a captured graph reads, as the user moves or replaces them."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.tensors import as_ref
from ort_trainer._torch.watch.identity import MemoryWatch


class BoundState:
    def __init__(self, functional: FunctionalModel) -> None:
        self.functional = functional
        self._kinds = self._current_kinds()
        self._take_references()

    def replace(self, tensors: Mapping[str, Tensor], module_state: ModuleState | None = None) -> None:
        """Takes other tensors for these names of the state. Call `follow` before the next run."""
        functional = self.functional
        if module_state is not None or any(tensor is not functional.state[name] for name, tensor in tensors.items()):
            self.functional = dataclasses.replace(
                functional, module_state=module_state or functional.module_state, state={**functional.state, **tensors}
            )
            self._is_replaced = True

    def follow(self) -> bool:
        """Renews `refs` if a tensor has moved. Returns False if one has another shape or type than at the capture."""
        if self._is_replaced or self._memory.moved() or self._memory.reshaped():
            if self._current_kinds() != self._kinds:
                return False
            self._take_references()
        return True

    def _take_references(self) -> None:
        state = self.functional.state
        self._memory = MemoryWatch(state.values())
        self.refs = {name: as_ref(tensor.detach()) for name, tensor in state.items()}
        self._is_replaced = False

    def _current_kinds(self) -> list[tuple]:
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in self.functional.state.values()]
