"""What one step has found out from its runs on the wrong side of a branch."""

from ort_trainer._base.errors import UnsupportedModelError
from ort_trainer._engine.frontend import Batch, Capture
from ort_trainer._graph.assumptions import Miss, Readings
from ort_trainer._runtime.runs import RunError


class WrongSideError(Exception):
    def __init__(self, miss: Miss) -> None:
        self.miss = miss


class Misses(dict[Capture, Miss | RunError]):
    """A run that has failed counts as one, although it tells nothing of the right side."""

    @property
    def readings(self) -> Readings:
        return {key: value for miss in self._answered() for key, value in miss.readings.items()}

    def rule_out(self, capture: Capture) -> bool:
        return capture in self or any(miss.rules_out(capture.graph.assumptions) for miss in self._answered())

    def reason(self) -> str:
        """Says why no earlier build serves, to follow "because". It is empty if none has missed."""
        if answered := self._answered():
            return f"{answered[-1].answered[-1].place} branches another way"
        return "the batch branches another way" if self else ""

    def refuse_repeat(self, new: Capture, batch: Batch) -> None:
        """Raises if a new build goes a way that has been tried, since every further build would too."""
        for capture, found in self.items():
            if capture.graph.assumptions != new.graph.assumptions:
                continue
            if isinstance(found, RunError):
                raise capture.explain(batch, found) from found
            raise UnsupportedModelError(
                f"{found.answered[-1].place} branches one way in PyTorch, and another in ONNX Runtime. That can "
                "happen where it compares numbers that differ by rounding alone. Leave out this batch."
            )

    def _answered(self) -> list[Miss]:
        return [found for found in self.values() if isinstance(found, Miss)]
