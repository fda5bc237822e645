"""Reads one of Dynamo's graphs into a list of operations on tensors and numbers."""

import operator
import re
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx

from ort_trainer._base.nesting import Opaque
from ort_trainer._torch.backend.values import TensorValue, Value, describe
from ort_trainer._torch.tracing.askers import LIBRARY_FOLDERS

Environment = MutableMapping[Value, Any]

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+)')
# These change a tensor's shape, memory or place in autograd, and not its elements.
REDEFINING = frozenset({
    "as_strided_", "detach_", "requires_grad_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_",
    "t_", "transpose_", "unsqueeze_",
})  # fmt: skip


@dataclass(frozen=True)
class Method:
    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@dataclass(eq=False)
class Operation:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]  # with a `Value` in the place of each that is computed
    kwargs: dict[str, Any]
    operands: list[Value]
    returned: Any  # a value, None, or nested tuples of them
    results: list[Value]  # those of `returned` that are new. An edit in place returns its operand
    location: str  # in the user's code, if that is known

    def run(self, values: Environment) -> None:
        args, kwargs = substituted((self.args, self.kwargs), values.__getitem__)
        self.store(self.function(*args, **kwargs), values)

    def store(self, returned: Any, values: Environment) -> None:
        _store(self.returned, returned, self.results, values)

    def signature(self, name_value: Callable[[Value], Hashable]) -> Hashable:
        """Returns a key for the function and its arguments."""
        arguments = substituted((self.args, self.kwargs, self.returned), lambda value: _Named(name_value(value)))
        return self.function, _hashable(arguments)


class Graph(NamedTuple):
    inputs: list[Value]
    constants: dict[Value, Tensor]
    operations: list[Operation]
    returned: Any


def substituted(nest: Any, look_up: Callable[[Value], Any]) -> Any:
    return fx.node.map_aggregate(nest, lambda leaf: look_up(leaf) if isinstance(leaf, Value) else leaf)


def values_in(nest: Any) -> list[Value]:
    found: list[Value] = []
    substituted(nest, found.append)
    return list(dict.fromkeys(found))


def tensors_among(values: Sequence[Value]) -> list[TensorValue]:
    return [value for value in values if isinstance(value, TensorValue)]


def read_graph(module: fx.GraphModule, example_inputs: Sequence[Any] = ()) -> Graph:
    return _Reader(module).read(example_inputs)


class _Reader:
    """Takes tuples apart, so that only single tensors and numbers pass from one operation to another."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._stand_ins: dict[fx.Node, Any] = {}
        self._examples: dict[Value, Any] = {}
        self._listed_writes: set[int | None] = set()

    def read(self, example_inputs: Sequence[Any]) -> Graph:
        graph = Graph([], {}, [], None)
        given = iter(example_inputs)
        for node in self._module.graph.nodes:
            if node.op == "placeholder":
                graph.inputs.append(self._new_value(node.meta.get("example_value", next(given, None))))
                self._stand_ins[node] = graph.inputs[-1]
            elif node.op == "get_attr":
                self._stand_ins[node] = self._constant(operator.attrgetter(node.target)(self._module), graph)
            elif node.op == "output":
                graph = graph._replace(returned=self._arguments(node.args[0]))
            elif not self._take_part(node):
                graph.operations.append(self._operation(node))
        for value in tensors_among(list(self._examples)):
            value.is_written |= value.memory in self._listed_writes
        return graph

    def _arguments(self, nest: Any) -> Any:
        return fx.node.map_arg(nest, self._stand_ins.__getitem__)

    def _new_value(self, example: Any) -> Value:
        value = describe(example)
        self._examples[value] = example
        return value

    def _constant(self, attribute: Any, graph: Graph) -> Any:
        if not isinstance(attribute, Tensor):
            return attribute
        value = self._new_value(attribute)
        graph.constants[value] = attribute
        return value

    def _take_part(self, node: fx.Node) -> bool:
        """Resolves the choice of an item in a tuple, if the node is one."""
        if node.target not in (operator.getitem, getattr) or not isinstance(source := node.args[0], fx.Node):
            return False
        whole, key = self._arguments(node.args[:2])
        if not isinstance(whole, tuple) or values_in(key):
            return False
        if isinstance(key, str):
            key = type(source.meta["example_value"]).__match_args__.index(key)
        self._stand_ins[node] = whole[key]
        return True

    def _operation(self, node: fx.Node) -> Operation:
        args, kwargs = self._arguments((node.args, node.kwargs))
        operands = values_in((args, kwargs))
        same = {id(self._examples[value]): value for value in tensors_among(operands)}

        def stand_in(example: Any) -> Any:
            if isinstance(example, tuple | list):
                return tuple(map(stand_in, example))
            return None if example is None else same.get(id(example)) or self._new_value(example)

        returned = stand_in(node.meta.get("example_value"))
        if returned is None and node.users:
            returned = self._new_value(None)
        self._stand_ins[node] = returned
        function, name = self._function(node)
        if name in REDEFINING:
            for value in tensors_among(operands[:1]):
                value.sizes = value.order = None
        if name.startswith("_foreach_") and name.endswith("_"):  # Dynamo's examples do not count these writes
            self._listed_writes |= {value.memory for value in tensors_among(values_in(args[0]))}
        results = [value for value in values_in(returned) if value not in operands]
        return Operation(name, function, args, dict(kwargs), operands, returned, results, _location(node))

    def _function(self, node: fx.Node) -> tuple[Callable[..., Any], str]:
        target: Any = node.target
        if node.op == "call_method":
            return Method(target), target
        if node.op == "call_module":
            target = self._module.get_submodule(target)
        name = getattr(getattr(target, "overloadpacket", target), "__name__", type(target).__name__)
        return target, name


def _store(stand_in: Any, actual: Any, new: list[Value], values: Environment) -> None:
    if isinstance(stand_in, tuple):
        for part, actual_part in zip(stand_in, actual, strict=False):
            _store(part, actual_part, new, values)
    elif stand_in in new:
        values[stand_in] = actual


def _location(node: fx.Node) -> str:
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    own = [frame for frame in frames if not frame["file"].startswith(LIBRARY_FOLDERS)] or frames
    return f"{own[-1]['file']}:{own[-1]['line']}" if own else ""


@dataclass(frozen=True)
class _Named:
    name: Hashable


def _hashable(nest: Any) -> Hashable:
    if isinstance(nest, tuple | list):
        return isinstance(nest, list), *map(_hashable, nest)
    if isinstance(nest, dict):
        return dict, *map(_hashable, nest.items())
    if isinstance(nest, slice):
        return slice, *map(_hashable, (nest.start, nest.stop, nest.step))
    if isinstance(nest, float | complex):
        return (repr(nest),)  # tells 0.0 from -0.0
    return (type(nest), nest) if isinstance(nest, Hashable) else Opaque(nest)
