"""Learns from each backward pass which outputs get gradients, so that later calls save the right activations."""

import weakref

from ort_trainer._runtime.split_program import Passes, SplitProgram
from ort_trainer._torch.compat import is_in_backward


class Expectations:
    def __init__(self) -> None:
        self.open_calls = weakref.WeakSet[object]()
        self._next: dict[SplitProgram, tuple[int, ...]] = {}

    def note_lack(self, program: SplitProgram, passes: Passes) -> None:
        """Has later calls save what these passes have lacked. If others have run too, it saves for all of them."""
        used = tuple(sorted({index for other in program.used for index in other.seeded}))
        if passes is not program.expected:
            self._next[program] = passes.seeded if used == program.expected.seeded else used

    def update(self) -> None:
        """Applies what has been noted, unless `checkpoint` may be repeating a call: that must save the same again."""
        while self._next and not (self.open_calls and is_in_backward()):
            program, seeded = self._next.popitem()
            program.expected = program.passes_for(seeded)
