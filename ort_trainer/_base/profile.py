"""What a step's time and memory go to, and the tables that show it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ort_trainer._base.errors import ConfigError

_MEGABYTE = 2**20
_TITLES = ("ms", "share", "forward ms", "backward ms", "calls", "written MB", "at peak MB")


class Cost(NamedTuple):
    """The time and memory of some nodes of a step."""

    forward_milliseconds: float = 0.0
    backward_milliseconds: float = 0.0
    update_milliseconds: float = 0.0
    calls: int = 0
    written_bytes: int = 0  # the size of their results
    bytes_at_peak: int = 0  # of those results that are alive when the step holds the most

    @property
    def milliseconds(self) -> float:
        return self.forward_milliseconds + self.backward_milliseconds + self.update_milliseconds


class Module(NamedTuple):
    """A part of the user's model."""

    name: str  # its path, or words in brackets for what has none
    kind: str = ""


class NodeCost(NamedTuple):
    operator: str
    module: Module
    cost: Cost


ROOT = "(model)"
LOSS = Module("(loss_fn)")
UPDATE = Module("(update)")
RUNTIME = Module("(runtime)")


class Profile:
    """The result of `ORTTrainer.profile`. Print it for its tables.

    A cost is a named tuple of `forward_milliseconds`, `backward_milliseconds`, `update_milliseconds`, `calls`,
    `written_bytes` and `bytes_at_peak`. Its `milliseconds` is the sum of the first three.
    """

    def __init__(self, nodes: Sequence[NodeCost], state_bytes: Mapping[str, int], notes: Sequence[str] = ()) -> None:
        self._nodes = nodes
        self._notes = notes
        self.total = _sum(node.cost for node in nodes)
        """The cost of the whole step."""
        self.state_bytes = dict(state_bytes)
        """The memory that outlasts a step, under `"weights"`, `"gradients"` and `"optimizer"`."""

    def __repr__(self) -> str:
        return self.table()

    def by_operator(self) -> dict[str, Cost]:
        """Returns the cost of each operator, the slowest first."""
        return self._grouped(lambda node: node.operator)

    def by_module(self, depth: int | None = None) -> dict[str, Cost]:
        """Returns the cost of each module's own code and its gradients, the slowest first.

        With `depth`, a module whose path has that many parts includes all modules below it.
        """
        if depth is not None:
            _require_count("depth", depth)
        return self._grouped(lambda node: _cut(node.module.name, depth))

    def table(self, rows: int | None = 20, depth: int | None = None) -> str:
        """Returns the totals and both tables. Each has up to `rows` rows, and one for the rest. None shows all."""
        if rows is not None:
            _require_count("rows", rows)
        kinds = {node.module.name: f" ({node.module.kind})" for node in self._nodes if node.module.kind}
        modules = {name + kinds.get(name, ""): cost for name, cost in self.by_module(depth).items()}
        tables = self._table("Operator", self.by_operator(), rows), self._table("Module", modules, rows)
        return "\n\n".join([self._summary(), *tables])

    def _grouped(self, key: Callable[[NodeCost], str]) -> dict[str, Cost]:
        groups: dict[str, list[Cost]] = {}
        for node in self._nodes:
            groups.setdefault(key(node), []).append(node.cost)
        sums = [(name, _sum(costs)) for name, costs in groups.items()]
        return dict(sorted(sums, key=lambda item: -item[1].milliseconds))

    def _summary(self) -> str:
        total = self.total
        time = (
            f"Time: {total.milliseconds:.3f} ms (forward {total.forward_milliseconds:.3f}, "
            f"backward {total.backward_milliseconds:.3f}, update {total.update_milliseconds:.3f})"
        )
        sizes = {**self.state_bytes, "activations at their peak": total.bytes_at_peak}
        parts = ", ".join(f"{name} {size / _MEGABYTE:.2f}" for name, size in sizes.items())
        return "\n".join([time, f"Memory: {sum(sizes.values()) / _MEGABYTE:.2f} MB ({parts})", *self._notes])

    def _table(self, title: str, costs: Mapping[str, Cost], rows: int | None) -> str:
        shown = list(costs.items())
        if rows is not None and len(shown) > rows:
            shown[rows:] = [(f"{len(shown) - rows} more", _sum(cost for _, cost in shown[rows:]))]
        lines = [(title, *_TITLES), *((name, *self._cells(cost)) for name, cost in shown)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in lines
        )

    def _cells(self, cost: Cost) -> list[str]:
        return [
            f"{cost.milliseconds:.3f}",
            f"{cost.milliseconds / (self.total.milliseconds or 1):.1%}",
            f"{cost.forward_milliseconds:.3f}",
            f"{cost.backward_milliseconds:.3f}",
            str(cost.calls),
            f"{cost.written_bytes / _MEGABYTE:.2f}",
            f"{cost.bytes_at_peak / _MEGABYTE:.2f}",
        ]


def _sum(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _cut(path: str, depth: int | None) -> str:
    is_path = " " not in path  # a file's node that belongs to no layer goes by its description
    return ".".join(path.split(".")[:depth]) if is_path else path


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be a whole number from 1 up, or None, not {value!r}.")
