"""Names for new values, nodes and dimensions. They depend on the graph alone, so a build can be repeated exactly."""

import itertools
import re
import weakref
from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

_MADE_UP_DIM = re.compile(r"\bd\d+\b")


class Names:
    """Hands out names that nothing in a graph or its subgraphs has."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken = {node.name for node in graph.all_nodes()}
        for value in all_values(graph):
            self._taken.add(value.name)
            self._taken.update(dim.value for dim in value.shape or () if not isinstance(dim, int))
        self._serial = itertools.count()
        self._repeats = Counter[str]()

    def new(self, stem: str) -> str:
        """Returns the stem itself if that is free, and otherwise adds a number."""
        name = stem
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name

    def numbered(self, prefix: str) -> str:
        """Returns the prefix with the graph's next serial number."""
        while (name := f"{prefix}{next(self._serial)}") in self._taken:
            pass
        return name

    def dimension(self) -> str:
        """Returns a name for a size that is not known to equal any other."""
        return self.numbered("d")


# Not in `graph.meta`, which a clone would share.
_NAMES = weakref.WeakKeyDictionary[ir.Graph, Names]()


def names_of(graph: ir.Graph) -> Names:
    """Returns the names that all builders of this graph share."""
    if graph not in _NAMES:
        _NAMES[graph] = Names(graph)
    return _NAMES[graph]


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yields the inputs, initializers and results of the graph and its subgraphs."""
    for scope in (graph, *graph.subgraphs()):
        yield from scope.inputs
        yield from scope.initializers.values()
        for node in scope:
            yield from node.outputs


def prepare_to_move(source: ir.Graph, target: ir.Graph, prefix: str) -> None:
    """Renames the nodes and made-up dimensions of `source`, which may have the same names as those of `target`.

    Two dimensions with one name count as equal. The caller renames the values, since it knows which are ports.
    """
    for node in source.all_nodes():
        node.name = node.name and f"{prefix}{node.name}"
    renamed: dict[str, str] = {}

    def rename(match: re.Match[str]) -> str:
        if match[0] not in renamed:
            renamed[match[0]] = names_of(target).dimension()
        return renamed[match[0]]

    for value in dict.fromkeys(all_values(source)):
        if value.shape is not None and not value.shape.is_static():
            dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
            value.shape = ir.Shape(_MADE_UP_DIM.sub(rename, dim) if isinstance(dim, str) else dim for dim in dims)
