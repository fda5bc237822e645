"""Calls a module in the runtime, with all the effects that the call has in PyTorch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._base import nesting
from ort_trainer._base.interrupts import point_of_no_return, undisturbed
from ort_trainer._engine.finder import BuildSettings
from ort_trainer._engine.frontend import Batch
from ort_trainer._engine.settings import CurrentSettings
from ort_trainer._graph.ports import Port, Role
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.program import Conditions
from ort_trainer._runtime.split_program import Passes, SplitProgram
from ort_trainer._runtime.step_cache import StepCache
from ort_trainer._torch.capture.caller import Declared
from ort_trainer._torch.compat import copy_all, is_in_backward
from ort_trainer._torch.module.frontend import CallFrontend, ForwardRun, SplitPrograms
from ort_trainer._torch.module.link import OpenCall, ORTModuleFunction
from ort_trainer._torch.tensors import as_owning_tensor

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
        self._calls = weakref.WeakSet[OpenCall]()
        self._next_expected: dict[SplitProgram, tuple[int, ...]] = {}

    @undisturbed
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], declared: Declared | None = None) -> Any:
        if self._next_expected:
            self._change_expectations()
        is_grad_enabled = torch.is_grad_enabled()
        batch, given = self._frontend.read_call(args, kwargs, is_grad_enabled, declared)
        # The runs of a build must not save tensors through the caller's hooks, such as those of `checkpoint`.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            run = self._programs.run(batch, is_grad_enabled, _FOR_CHECKS)
        point_of_no_return()
        graph = run.program.forward
        split = run.program.split
        results = {name: as_owning_tensor(result) for name, result in run.results.items()}
        link = self._open_call(run, batch, given, results) if split.differentiable else None
        if graph.written:
            new_values = [results[Port(Role.NEXT, name).name] for name in graph.written]
            with torch.no_grad():
                copy_all([run.state[name] for name in graph.written], new_values)
        if link is not None:
            names = (Port(Role.OUTPUT, index).name for index in split.differentiable)
            results = results | dict(zip(names, ORTModuleFunction.apply(*link), strict=True))
        for index in split.edited_inputs:
            _write_back(given[index], results[Port(Role.OUTPUT, graph.output_count + index).name])
        outputs: list[Any] = [results[Port(Role.OUTPUT, index).name] for index in range(graph.output_count)]
        for index in graph.python_outputs:
            outputs[index] = outputs[index].item()
        return nesting.join(graph.layout, iter(outputs))

    @undisturbed
    def rebuild(self) -> None:
        self._programs.clear()

    def _open_call(self, run: ForwardRun, batch: Batch, given: Sequence[Any], results: dict[str, Tensor]) -> tuple:
        """Returns the arguments for autograd's node. Call it before the forward's writes are applied."""
        program = run.program
        graph = program.forward
        own = [*run.state.values(), *(tensor.owner for tensor in batch.tensors)]
        names = [Port(Role.STATE, name).name for name in run.state]
        names += [Port(Role.BATCH, index).name for index in range(len(given))]
        inputs = dict(zip(names, own, strict=True))
        changing = [Port(Role.STATE, name).name for name in (*graph.written, graph.varying_numbers) if name]
        changing += [Port(Role.BATCH, index).name for index in program.split.edited_inputs]
        changing += [name for name, tensor in inputs.items() if tensor.is_inference()]  # which count no writes
        inputs |= {name: inputs[name].detach().clone() for name in changing}
        sources = {Port(Role.STATE, name).name: run.state[name] for name in run.state if name in graph.trainable}
        sources |= {Port(Role.BATCH, i).name: given[i].to(self.device.name) for i in program.split.inputs}
        call = OpenCall(program, run.noise, inputs, results, list(sources), self._note_surprise)
        self._calls.add(call)
        return call, *sources.values()

    def _note_surprise(self, program: SplitProgram, passes: Passes, ran_again: bool) -> None:
        """Has the next call check new passes. If known ones take turns, it saves the activations for both."""
        if not passes.is_checked:
            self._next_expected[program] = passes.seeded
        elif ran_again:
            self._next_expected[program] = tuple(sorted({*passes.seeded, *program.expected.seeded}))

    def _change_expectations(self) -> None:
        # Where `checkpoint` repeats an open call, it insists on the same saved tensors.
        if not (is_in_backward() and any(call.is_open for call in self._calls)):
            while self._next_expected:
                program, seeded = self._next_expected.popitem()
                program.expected = program.passes_for(seeded)


def _write_back(given: Any, value: Tensor) -> None:
    """Repeats an edit that the forward has made to one of its inputs."""
    if not isinstance(given, Tensor):
        given[...] = value.numpy(force=True)
        return
    with torch.set_grad_enabled(value.requires_grad):
        given.copy_(value)
