"""The runs of a new program that its check may ask for."""

import math
from collections.abc import Sequence

from ort_trainer._base import heap
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.tensor_ref import HOST, TensorRef
from ort_trainer._runtime.program import Program
from ort_trainer._runtime.runs import Conditions, NoiseShapes, Outcome
from ort_trainer._runtime.split_program import SplitProgram

PINNED = Conditions(stream=None)


class Trial:
    """Where the step itself can be checked, it keeps that outcome, and the batch need not run a second time."""

    def __init__(
        self,
        program: Program | SplitProgram,
        batch: Sequence[TensorRef],
        noise_shapes: NoiseShapes,
        conditions: Conditions = PINNED,
    ) -> None:
        """`conditions` are the step's, or PINNED if it rounds or scales, and so cannot be checked."""
        self.outcome: Outcome | None = None  # of the step, if that was the latest run
        self._program = program
        self._batch = batch
        self._noise_shapes = noise_shapes
        self._conditions = conditions

    @property
    def graph(self) -> ForwardGraph:
        return self._program.forward

    def can_run_step(self, stream: tuple[int, ...] | None = None, mask_sizes: Sequence[int] = ()) -> bool:
        """Tells whether the step can be checked, and draws just these dropout masks from this stream, or nothing."""
        if self._conditions.stream is None or (mask_sizes and stream != self._conditions.stream):
            return False
        are_masks = all(site.distribution == "bits" for site in self._program.step.noise)
        return are_masks and list(map(math.prod, self._noise_shapes)) == list(mask_sizes)

    def run_step(self) -> Outcome:
        self.outcome = self._program.run(self._batch, self._noise_shapes, self._conditions)
        return self.outcome

    def run_pinned(self) -> Outcome:
        self.outcome = None  # whose gradients are about to be overwritten
        return self._program.run(self._batch, self._noise_shapes, PINNED)

    def make_room(self, outcome: Outcome) -> None:
        """Frees the memory of the program's activations, before PyTorch runs again. The outcome stays valid."""
        if isinstance(self._program, Program) and all(output.device == HOST for output in outcome.outputs):
            # Each output would keep the session's whole arena.
            outcome.outputs[:] = [output.copied() for output in outcome.outputs]
            self._program.release()
            heap.trim()
