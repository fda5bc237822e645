"""Has the runtime record a graph's runs, and reads each node's time and memory from the record."""

import collections
import itertools
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ort_trainer._graph import dataflow, traits
from ort_trainer._graph.ports import Role, has_role
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.session import Session

_MAX_RUNS = 7
_SECONDS = 1.0  # no further run starts after this
_EVENT_SUFFIX = "_kernel_time"

Event = dict[str, Any]


@dataclass
class NodeRecord:
    operator: str
    node: ir.Node | None  # None unless it is among those that `name_nodes` has named
    milliseconds: float = 0.0  # without the nodes of its subgraphs
    calls: int = 0
    written_bytes: int = 0
    bytes_at_peak: int = 0


@contextmanager
def recording(device: Device) -> Iterator[Device]:
    """Yields the same device, whose sessions record their runs in a folder that lasts as long as the block."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield device.recording_to(str(Path(folder, "trace")))


def name_nodes(model: ir.Model) -> None:
    """Gives each node a name of its own, by which `record` knows it."""
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = f"recorded/{number}"


def record(session: Session, run: Callable[[], object], named: Iterable[ir.Node] = ()) -> list[NodeRecord]:
    """Calls `run` a few times, and returns each node's median. The session is from a `recording` device."""
    try:
        run()  # the first one allocates
        deadline = time.perf_counter() + _SECONDS
        for _ in range(_MAX_RUNS):
            run()
            if time.perf_counter() > deadline:
                break
    finally:
        path = session.end_recording()
    runs = _runs_in(json.loads(Path(path).read_bytes(), strict=False))
    runs = runs[1:] or runs  # the runtime stops recording at a million events
    nodes = {node.name: node for node in named}
    records: dict[str, NodeRecord] = {}
    for event in runs[-1]:
        name = _name_in(event)
        found = records.setdefault(name, NodeRecord(event["args"]["op_name"], nodes.get(name)))
        found.calls += 1
        if found.operator not in traits.VIEWS:
            found.written_bytes += int(event["args"].get("output_size", 0))
    times = list(map(_own_microseconds, runs))
    for name, found in records.items():
        found.milliseconds = statistics.median(of_run[name] for of_run in times) / 1000
    known = [(nodes[_name_in(event)], event) for event in runs[-1] if _name_in(event) in nodes]
    alive = _alive_at_peak({node: _result_sizes(node, event) for node, event in known})
    for found in records.values():
        found.bytes_at_peak = sum(alive.get(value, 0) for value in found.node.outputs) if found.node is not None else 0
    return list(records.values())


def _name_in(event: Event) -> str:
    return event["name"].removesuffix(_EVENT_SUFFIX)


def _runs_in(events: list[Event]) -> list[list[Event]]:
    """Returns the events of the nodes, run by run. Each is recorded when it ends."""
    runs: list[list[Event]] = [[]]
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith(_EVENT_SUFFIX):
            runs[-1].append(event)
        elif event["name"] == "model_run":
            runs.append([])
    return runs[:-1] or runs


def _own_microseconds(run: list[Event]) -> collections.Counter[str]:
    """Returns each node's time. That of a loop or a branch leaves out the nodes inside it."""
    times = collections.Counter[str]()
    outermost: list[Event] = []
    for event in run:
        inner = 0
        while event["args"]["op_name"] in traits.CONTROL_FLOW and outermost and outermost[-1]["ts"] > event["ts"]:
            inner += outermost.pop()["dur"]
        outermost.append(event)
        times[_name_in(event)] += max(0, event["dur"] - inner)
    return times


def _result_sizes(node: ir.Node, event: Event) -> dict[ir.Value, int]:
    """Returns the bytes of each result that is a tensor."""
    results = [value for value in node.outputs if value.name]
    described = [item for entry in event["args"].get("output_type_shape", ()) for item in entry.values()]
    if len(described) != len(results):
        return {}
    return {
        value: math.prod(shape) * (value.dtype or ir.DataType.FLOAT).bitwidth // 8
        for value, shape in zip(results, described, strict=True)
    }


def _alive_at_peak(results: Mapping[ir.Node, Mapping[ir.Value, int]]) -> dict[ir.Value, int]:
    """Takes the nodes in the order of their runs. A result lives until its last reader has run, or that of a view."""
    originals: dict[Any, ir.Value] = {}
    sizes: dict[ir.Value, int] = {}
    starts: dict[ir.Value, int] = {}
    ends: dict[ir.Value, int] = {}
    for position, (node, made) in enumerate(results.items()):
        ends |= {originals[value]: position for value in dataflow.read_by(node) if value in originals}
        for value, size in made.items():
            if node.op_type not in traits.VIEWS:
                originals[value] = value
                sizes[value] = size
                starts[value] = ends[value] = position
            elif node.inputs[0] in originals:
                originals[value] = originals[node.inputs[0]]
    ends |= {original: len(results) for value, original in originals.items() if has_role(value, Role.OUTPUT)}
    lasting = Role.GRADIENT, Role.PARTIAL, Role.NEXT
    sizes = {value: size for value, size in sizes.items() if not has_role(value, *lasting)}
    changes = [0] * (len(results) + 2)
    for value, size in sizes.items():
        changes[starts[value]] += size
        changes[ends[value] + 1] -= size
    held = list(itertools.accumulate(changes))
    peak = held.index(max(held))
    return {value: size for value, size in sizes.items() if starts[value] <= peak <= ends[value]}
