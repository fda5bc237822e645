"""What a program was captured for, and the words for how that differs from an earlier one."""

from typing import NamedTuple

import onnx_ir as ir

from ort_trainer._engine.frontend import Call, Facts


class Situation(NamedTuple):
    """All that a capture is for, except sizes and what the capture itself watches."""

    call: Call
    training: bool
    of_model: Facts  # from `Frontend.situation`
    kinds: tuple[tuple[ir.DataType, int], ...]  # the type and the number of axes of each tensor of the batch

    def differences_from(self, earlier: "Situation") -> str:
        """Says what has changed, to follow "because"."""
        if self.call is not earlier.call:
            return "the batch has other arguments"
        if changed := [words for words, fact in self.of_model if (words, fact) not in earlier.of_model]:
            return f"{' and '.join(changed)} changed"
        kinds = zip(self.call.names, self.kinds, earlier.kinds, strict=True)
        names = " and ".join(name for name, now, before in kinds if now != before)
        return f"the type or the number of axes of {names} changed"
