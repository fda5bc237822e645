"""Remembers which Python numbers the graphs of a trainer take as inputs."""

from collections.abc import Collection, Iterable

from ort_trainer._torch.watch.places import Path


class VaryingNumbers:
    """A number becomes an input once it has changed. If a build fails with that, it stays a constant for good."""

    def __init__(self) -> None:
        self._inputs: list[Path] = []
        self._constants: set[Path] = set()

    def choices(self, changed: Iterable[Path]) -> list[tuple[Path, ...]]:
        """Returns the sets of inputs that a build should try, the largest first."""
        new = [path for path in changed if path not in self._constants and path not in self._inputs]
        return list(dict.fromkeys([(*self._inputs, *new), (*self._inputs,), ()]))

    def settle(self, changed: Iterable[Path], chosen: Collection[Path]) -> None:
        """Notes the choice with which a build has succeeded."""
        for path in changed:
            if path in self._inputs or path in self._constants:
                continue
            if path in chosen:
                self._inputs.append(path)
            else:
                self._constants.add(path)

    def make_constant(self, paths: Iterable[Path]) -> None:
        """Gives each value of these numbers a build of its own, from now on."""
        self._constants.update(paths)
        self._inputs = [path for path in self._inputs if path not in self._constants]
