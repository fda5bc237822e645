"""Calls a module in the runtime, with all the effects that the call has in PyTorch."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._base import nesting
from ort_trainer._base.interrupts import point_of_no_return, undisturbed
from ort_trainer._engine.finder import BuildSettings
from ort_trainer._engine.frontend import Batch
from ort_trainer._engine.settings import CurrentSettings
from ort_trainer._graph.passes import refuse
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.runs import Conditions
from ort_trainer._runtime.split_program import SplitProgram
from ort_trainer._runtime.step_cache import StepCache
from ort_trainer._torch.capture.caller import Declared
from ort_trainer._torch.compat import copy_all, is_transforming
from ort_trainer._torch.module.expectations import Expectations
from ort_trainer._torch.module.frontend import CallFrontend, ForwardRun, SplitPrograms
from ort_trainer._torch.module.inner_gradients import watch_outputs
from ort_trainer._torch.module.link import OpenCall, ORTModuleFunction
from ort_trainer._torch.module.ports import CallPorts
from ort_trainer._torch.tensors import as_owning_tensor, complex_like

_FOR_CHECKS = Conditions(stream=(0, 0))


class Runner:
    """The programs of one module on one device."""

    def __init__(
        self,
        module: nn.Module,
        device: Device,
        for_step: CurrentSettings,
        for_build: Callable[[], BuildSettings],
        cache: StepCache,
    ) -> None:
        self.device = device
        self._frontend = CallFrontend(module, device, for_step, cache)
        self._programs = SplitPrograms(self._frontend, device, for_build, cache)
        self._ports = weakref.WeakKeyDictionary[SplitProgram, CallPorts]()
        self._expectations = Expectations()

    @undisturbed
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], declared: Declared | None = None) -> Any:
        """Returns what the module would. A call that fails changes nothing."""
        if is_transforming():
            refuse(["torch.func and forward-mode differentiation do not reach into ONNX Runtime. Use `model.module`."])
        self._expectations.update()
        is_grad_enabled = torch.is_grad_enabled()
        batch, given = self._frontend.read_call(args, kwargs, is_grad_enabled, declared)
        # The runs of a build must not save tensors through the caller's hooks, such as those of `checkpoint`.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            run = self._programs.run(batch, is_grad_enabled, _FOR_CHECKS)
        graph = run.program.forward
        ports = self._ports.get(run.program) or self._ports.setdefault(run.program, CallPorts(run.program))
        if ports.edited:
            _refuse_shared_memory(batch, given, ports.edited, run.capture.tensors)
        point_of_no_return()
        results = dict(zip(run.results, map(as_owning_tensor, run.results.values()), strict=True))
        cloned = () if declared is None else declared.cloned
        link = self._open_call(run, ports, batch, given, results, cloned) if ports.differentiable else None
        if graph.written:
            state = run.capture.tensors
            with torch.no_grad():
                written = [state[name] for name in graph.written]
                copy_all(written, list(map(complex_like, map(results.__getitem__, ports.next), written)))
        if link is not None:
            linked = ORTModuleFunction.apply(*link)
            watch_outputs(linked, ports.feeders)
            results = results | dict(zip(ports.differentiable, linked, strict=True))
        for index, name in ports.edited.items():
            _write_back(given[index], results[name])
        outputs: list[Any] = [results[name] for name in ports.outputs]
        for index in graph.python_outputs:
            outputs[index] = outputs[index].item()
        for index in graph.complex_outputs:
            outputs[index] = torch.view_as_complex(outputs[index]).clone()  # autograd forbids edits to such a view
        returned, stored = nesting.join(graph.layout, iter(outputs))
        if stored:
            run.capture.store(stored)
        return returned

    @undisturbed
    def release(self) -> None:
        """Frees the sessions and their memory. A later call opens them again."""
        self._programs.release()

    def _open_call(
        self,
        run: ForwardRun,
        ports: CallPorts,
        batch: Batch,
        given: Sequence[Any],
        results: dict[str, Tensor],
        cloned: Sequence[int],
    ) -> tuple[Any, ...]:
        """Returns the arguments for autograd's node. Call it before the forward's writes are applied."""
        inputs = dict(zip(ports.state, run.capture.tensors.values(), strict=True))
        sources = [inputs[name] for name in ports.trained]
        sources += [given[index].to(self.device.name) for index in run.program.split.inputs]
        inputs.update(zip(ports.batch, (tensor.owner for tensor in batch.tensors), strict=True))
        changing = [*ports.changing, *(ports.batch[index] for index in cloned)]
        inputs.update({name: inputs[name].clone() for name in changing})
        call = OpenCall(run.program, ports, run.noise, inputs, results, self._expectations)
        return call, *sources


def _refuse_shared_memory(
    batch: Batch, given: Sequence[Any], edited: Iterable[int], state: Mapping[str, Tensor]
) -> None:
    """In PyTorch, an edit of one input shows in all that share its memory. A graph has each input apart."""
    names = [*batch.call.names, *state]
    spans = [_span(x) if isinstance(x, Tensor) else range(0) for x in (*given, *state.values())]
    refuse(
        f"the forward edits {names[index]!r} in place, which shares memory with {names[other]!r}. Pass a clone."
        for index in edited
        for other, span in enumerate(spans)
        if other != index and max(span.start, spans[index].start) < min(span.stop, spans[index].stop)
    )


def _span(tensor: Tensor) -> range:
    """Returns the addresses from the first element to the last."""
    if not tensor.numel():
        return range(0)
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _write_back(given: Any, value: Tensor) -> None:
    """Repeats an edit that the forward has made to one of its inputs."""
    if isinstance(given, Tensor):
        given.copy_(complex_like(value, given))
    else:
        given[...] = complex_like(value, torch.as_tensor(given)).numpy(force=True)
