"""Decides for which of the modules' modes a graph for training is right. See docs/internals/python-watch.md."""

from collections.abc import Iterable, Sequence

from torch import nn

from ort_trainer._torch.capture.functional_model import FunctionalModel
from ort_trainer._torch.capture.module_state import modes_of
from ort_trainer._torch.watch.mode_reads import are_modes
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.undo import Undo

_MAX_ACCEPTED = 64


class ModeWatch:
    """Knows modes as they are between steps. A step may still switch a model that is wholly in eval()."""

    def __init__(self, functional: FunctionalModel) -> None:
        self._modules = list(functional.module_state.modules) if functional.training else []
        self._at_capture = self._modes()
        self._accepted = {self._at_capture}

    def holds(self) -> bool:
        return self._modes() in self._accepted

    def is_as_at_capture(self) -> bool:
        return self._modes() == self._at_capture

    def forget_others(self) -> None:
        self._accepted = {self._at_capture}

    def accept_if_alike(self, functional: FunctionalModel, reads: Reads, settled: bool) -> bool:
        """Tells whether the present modes do what those of the capture did. `reads` get what `train()` reads.

        `settled` says that every place is watched, and holds what it held at the capture.
        """
        if not functional.python.switch_is_plain or (functional.is_switched() and not settled):
            return False
        modes = _modes_after_switch(functional, reads) if functional.is_switched() else self._modes()
        if modes is None or differ_in_effect(functional, modes, reads, settled):
            return False
        if len(self._accepted) >= _MAX_ACCEPTED:
            self.forget_others()
        self._accepted.add(self._modes())
        return True

    def changed_modules(self) -> list[nn.Module]:
        return _differing(self._modules, self._modes(), self._at_capture)

    def _modes(self) -> tuple[bool, ...]:
        return modes_of(self._modules)


def _modes_after_switch(functional: FunctionalModel, reads: Reads) -> tuple[bool, ...] | None:
    """Returns None if the model's `train()` sets more than the flags."""
    module_state = functional.module_state
    with Undo(functional.roots(), reads) as undo, undo.recording(), functional.in_mode():
        return module_state.modes() if are_modes(undo.changes(), module_state.modules) else None


def differ_in_effect(functional: FunctionalModel, modes: Sequence[bool], reads: Reads, settled: bool) -> bool:
    """Tells whether the forward may do anything else in these modes than in those of its eager run."""
    python = functional.python
    modules = _differing(functional.module_state.modules, modes, python.modes)
    return python.mode_reads.may_matter(modules, functional.module_state.modules, reads, settled)


def _differing(modules: Iterable[nn.Module], modes: Sequence[bool], others: Sequence[bool]) -> list[nn.Module]:
    return [module for module, mode, other in zip(modules, modes, others, strict=True) if mode is not other]
