"""Exports each model once in a run of the tests, unless a test has the marker `exports`.

Only the export itself is replaced: the eager run, the watch, the compiler and the check against PyTorch go on as ever.
A graph is filed under a digest of all that the export could depend on.
"""

import functools
import hashlib
import os
import types
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves

from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._torch.capture import export
from ort_trainer._torch.capture.functional_model import plain_autograd
from ort_trainer._torch.watch.values import is_plain
from ort_trainer._torch.watch.walk import Walk
from tests import STORE_VARIABLE


class Store:
    """Takes the place of the export."""

    def __init__(self, export_graph):
        self.export_graph = export_graph
        # Each process makes its first export itself. So a run that resumes in a new process is a true test, and a
        # process that others are forked from has loaded the exporter.
        self.has_exported = False

    def __call__(self, functional, inputs, batch_statistics):
        folder = os.environ.get(STORE_VARIABLE)
        if folder is None or not _can_be_stored(functional):
            return self._export(functional, inputs, batch_statistics)
        path = Path(folder, f"{_digest(functional, inputs, batch_statistics)}.onnx")
        if self.has_exported and path.exists():
            return ForwardGraph.from_bytes(path.read_bytes())
        graph = self._export(functional, inputs, batch_statistics)
        try:
            serialized = graph.to_bytes()
        except ValueError:
            return graph
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(serialized)
        partial.replace(path)
        return ForwardGraph.from_bytes(serialized)  # so that no test depends on whether it came first

    def _export(self, *arguments):
        self.has_exported = True
        return self.export_graph(*arguments)


@functools.cache
def install():
    """Puts the store in the export's place. It does nothing while STORE_VARIABLE is not set."""
    export._export_most_general = Store(export._export_most_general)
    return export._export_most_general


def _can_be_stored(functional):
    """The export also makes the tape of the numbers that vary, and traces custom backward passes."""
    python = functional.python
    return python.roots is not None and python.numbers is None and not python.has_custom_backward


def _digest(functional, inputs, batch_statistics):
    reads = functional.python.reads
    facts = [
        batch_statistics,
        functional.training,
        functional.keeps_parameters,
        torch.get_default_dtype(),
        list(functional.state),
        sorted(functional.trainable),
        sorted(functional.module_state.tensors),
        sorted(functional.module_state.parameters),
        _computation(functional, inputs),
        # `x / x.shape[0]` and `x / 5` can be the same computation, but they are different graphs.
        sorted(_describe_code(reads.code[key]) for key in reads.scanned),
        _python_values(functional),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _describe_code(code):
    constants = [repr(constant) for constant in code.co_consts if not isinstance(constant, types.CodeType)]
    return repr((code.co_filename, code.co_firstlineno, code.co_code, code.co_names, constants))


def _python_values(functional):
    """Returns the numbers, strings and flags that the forward may read, each with the name of its place."""
    places = Walk(functional.roots(), functional.python.reads).places.values()
    return sorted((place.describe(), repr(place.value)) for place in places if is_plain(place.value))


def _computation(functional, inputs):
    """Runs the forward, and returns every call that it made, and what it returned."""
    with plain_autograd(), functional.sandbox(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        state = functional.detached_state()
        examples = [tensor.clone() for tensor in inputs]
        log = _Log([*state.values(), *examples])
        with _Operators(log), _Functions(log, functional.module_state):
            result = functional.run(state, examples)
        log.add((result.layout, result.loss_index), (result.outputs, result.state))
    return log.lines


class _Log:
    """Knows a tensor by its number if it was given or computed, and else by its contents too."""

    def __init__(self, given):
        self.lines = []
        self._numbers = {}
        self._tensors = []  # keeps their ids from being used again
        self.add_results(given)

    def add_results(self, results):
        for tensor in tree_leaves(results):
            if isinstance(tensor, Tensor):
                self._number(tensor)
        self.add("gives", results)

    def add(self, event, values):
        leaves, nesting = tree_flatten(values)
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            self.lines.append(repr((event, nesting, list(map(self._describe, leaves)))))

    def _number(self, tensor):
        self._tensors.append(tensor)
        return self._numbers.setdefault(id(tensor), len(self._numbers))

    def _describe(self, value):
        if not isinstance(value, Tensor):
            return value
        contents = None if id(value) in self._numbers else value.tolist()
        strides = value.stride() if value.layout is torch.strided else value.layout
        return self._number(value), value.dtype, value.shape, strides, value.requires_grad, contents


class _Operators(TorchDispatchMode):
    """Logs the operators, with all their arguments."""

    def __init__(self, log):
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self._log.add(str(operator), (args, kwargs))
        result = operator(*args, **(kwargs or {}))
        self._log.add_results(result)
        return result


class _Functions(TorchFunctionMode):
    """Logs what the export sees and operators do not show: PyTorch's functions, their module and the grad mode."""

    def __init__(self, log, module_state):
        super().__init__()
        self._log = log
        self._module_state = module_state

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = resolve_name(function) or getattr(function, "__name__", None)
        self._log.lines.append(repr((name, self._module_state.running_label(), torch.is_grad_enabled())))
        return function(*args, **(kwargs or {}))
