"""Links a forward pass that has run to autograd, which later asks for its backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._base.errors import BackwardError
from ort_trainer._base.turns import in_turn
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.program import RunError
from ort_trainer._runtime.split_program import Noise, Passes, SplitProgram
from ort_trainer._torch.compat import backward_keeps_graph, write_count
from ort_trainer._torch.tensors import as_owning_tensor, as_ref

# Is told of a backward pass that was not the expected one, and whether the forward pass had to run again for it.
Surprise = Callable[[SplitProgram, Passes, bool], None]


class OpenCall:
    """What the backward pass of one call needs, besides the activations that autograd keeps for it.

    If it needs other activations than were saved, or an output that the user has edited, the forward pass runs again.
    """

    def __init__(
        self,
        program: SplitProgram,
        noise: Noise,
        inputs: Mapping[str, Tensor],
        results: dict[str, Tensor],
        sources: Sequence[str],
        on_surprise: Surprise,
    ) -> None:
        """Tensors are named after their ports. `sources` are the inputs that may get gradients."""
        self._program = program
        self._passes = program.expected
        self._noise = noise
        self._inputs = inputs
        self._input_writes = list(map(write_count, inputs.values()))
        self._results = results  # until autograd has them
        self._sources = sources
        self._on_surprise = on_surprise
        self._outputs = [Port(Role.OUTPUT, index).name for index in program.split.differentiable]
        self._lent: list[Tensor] = []  # the outputs that the backward pass reads. The user may edit them
        self._lent_writes: list[int] = []
        self._saved_names: list[str] = []
        self.is_open = True

    def hand_over(self) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Returns the differentiable outputs, and the tensors for autograd to keep."""
        results, self._results = self._results, {}
        self._saved_names = [name for name in self._passes.reads if name in results]
        lent = self._passes.lent
        self._lent = [results[name].detach() for name in lent]
        # `.data` counts its writes apart, or autograd would raise for an edit.
        saved = [results[name].data if name in lent else results[name] for name in self._saved_names]
        self._lent_writes = list(map(write_count, self._lent))
        return tuple(results[name] for name in self._outputs), saved

    @in_turn
    def backward(self, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        program = self._program
        given = {i: x for i, x in zip(program.split.differentiable, cotangents, strict=True) if x is not None}
        if not given:
            return [None] * len(self._sources)
        passes = program.passes_for(tuple(given))
        tensors = dict(zip(self._saved_names, map(_readable, saved), strict=True))
        missing = [name for name in passes.reads if name not in tensors]
        lacks_activations = not all(map(self._inputs.__contains__, missing))
        if passes is not program.expected:
            self._on_surprise(program, passes, lacks_activations)
        try:
            if lacks_activations or list(map(write_count, self._lent)) != self._lent_writes:
                tensors = self._unedited(passes.step.model.inputs)
                tensors |= passes.run_forward(tensors, self._noise)
            else:
                tensors |= self._unedited(missing)
            tensors |= {Port(Role.COTANGENT, index).name: _readable(x) for index, x in given.items()}
            gradients = passes.run_backward(tensors, self._noise, self._inputs_for_shapes())
        except RunError as error:
            raise BackwardError(f"ONNX Runtime failed in the backward pass: {error}") from error
        return [as_owning_tensor(gradients[name]) if name in gradients else None for name in self._sources]

    def close(self) -> None:
        self.is_open = False
        self._inputs = {}
        self._lent = []

    def _inputs_for_shapes(self) -> dict[str, TensorRef]:
        is_needed = self._program.device.target.cuda
        return {name: as_ref(self._inputs[name]) for name in self._sources if is_needed}

    def _unedited(self, names: Sequence[str]) -> dict[str, TensorRef]:
        """Returns those of the forward's inputs that have these names. Raises if one is not as the forward saw it."""
        inputs = self._inputs
        wanted = [name for name in names if name in inputs]
        if (writes := list(map(write_count, inputs.values()))) != self._input_writes:
            counts = zip(inputs, writes, self._input_writes, strict=True)
            if edited := [name for name, now, before in counts if now != before and name in wanted]:
                raise BackwardError(
                    f"{_describe(edited[0])}, which is needed for gradient computation, has been modified by an "
                    "inplace operation since the forward pass. Call backward() before the optimizer's step or the "
                    "edit, or edit a clone."
                )
        return {name: _readable(inputs[name]) for name in wanted}


def _describe(name: str) -> str:
    role, _, key = name.partition("/")
    return f"The module's tensor {key!r}" if role == Role.STATE.value else f"Tensor {key} of the module's inputs"


def _readable(tensor: Tensor) -> TensorRef:
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return as_ref(tensor.resolve_neg().contiguous())


class ORTModuleFunction(torch.autograd.Function):
    """Its `apply` takes an `OpenCall` and the tensors of its sources, and returns the differentiable outputs."""

    @staticmethod
    def forward(ctx: Any, call: OpenCall, *sources: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = call.hand_over()
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BackwardError(
                "ORTModule has no second derivatives, so create_graph=True cannot pass through it. For a gradient "
                "penalty or the like, call the original module, which is `model.module`, for that term."
            )
        saved = ctx.saved_tensors
        if not ctx.call.is_open:
            raise BackwardError(
                "Trying to backward through the graph a second time, but its saved activations have been freed. "
                "Pass retain_graph=True to the first backward pass."
            )
        gradients = ctx.call.backward(saved, cotangents)
        if not backward_keeps_graph():
            ctx.call.close()
        return None, *gradients
