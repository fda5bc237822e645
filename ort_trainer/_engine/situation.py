"""What a program was captured for, and the words for how that differs from an earlier one."""

from collections.abc import Hashable
from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._engine.frontend import Call


class Situation(NamedTuple):
    """All that a capture is for, except sizes and what the capture itself watches."""

    call: Call
    training: bool
    of_model: Hashable  # from `Frontend.situation`
    kinds: tuple[tuple[ir.DataType, int], ...]  # the type and the number of axes of each tensor of the batch

    def differences_from(self, earlier: "Situation") -> str:
        """Says what has changed, to follow "because"."""
        if self.call is not earlier.call:
            return "the batch has other arguments"
        if self.of_model != earlier.of_model:
            return "the modules, their modes or the weights that train have changed"
        kinds = zip(self.call.names, self.kinds, earlier.kinds, strict=True)
        names = " and ".join(name for name, now, before in kinds if now != before)
        return f"the type or the number of axes of {names} has changed"
