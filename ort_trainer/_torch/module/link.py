"""Links a forward pass that has run to autograd, which later asks for its backward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._base.errors import BackwardError
from ort_trainer._base.turns import in_turn
from ort_trainer._graph import ports
from ort_trainer._graph.ports import Role
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.runs import RunError
from ort_trainer._runtime.split_program import Noise, SplitProgram
from ort_trainer._torch.compat import backward_keeps_graph, uncompiled, write_count
from ort_trainer._torch.module.expectations import Expectations
from ort_trainer._torch.module.hooks import skip_hooks_unless_reached
from ort_trainer._torch.module.ports import CallPorts
from ort_trainer._torch.tensors import as_owning_tensor, as_ref, complex_like


class OpenCall:
    """What the backward pass of one call needs, besides the activations that autograd keeps for it.

    If it needs other activations than were saved, or an output that the user has edited, the forward pass runs again.
    """

    def __init__(
        self,
        program: SplitProgram,
        call_ports: CallPorts,
        noise: Noise,
        inputs: Mapping[str, Tensor],
        results: Mapping[str, Tensor],
        expectations: Expectations,
    ) -> None:
        """The tensors are named after their ports."""
        if any(map(Tensor.is_inference, inputs.values())):  # these count no writes
            inputs = {name: tensor.clone() if tensor.is_inference() else tensor for name, tensor in inputs.items()}
        self._program = program
        self._ports = call_ports
        self._noise = noise
        self._inputs = inputs
        self._input_writes = list(map(write_count, inputs.values()))
        self._expectations = expectations
        passes = program.expected
        self._saved_names = passes.saved
        self._lent = [results[name].detach() for name in passes.lent]
        self._lent_writes = list(map(write_count, self._lent))
        self._outputs = tuple(results[name] for name in call_ports.differentiable)
        # `.data` counts its writes apart, or autograd would raise for an edit of an output.
        self._saved = [results[name].data if name in passes.lent else results[name] for name in passes.saved]
        expectations.open_calls.add(self)

    @property
    def is_open(self) -> bool:
        return self in self._expectations.open_calls

    def hand_over(self) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Returns the differentiable outputs and the tensors to save, which are autograd's from now on."""
        handed = self._outputs, self._saved
        del self._outputs, self._saved
        return handed

    @in_turn
    def backward(self, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Returns a gradient for each source."""
        program = self._program
        given = {i: x for i, x in zip(program.split.differentiable, cotangents, strict=True) if x is not None}
        if not given:
            return [None] * len(self._ports.sources)
        passes = program.passes_for(tuple(given))
        tensors = dict(zip(self._saved_names, map(_readable, saved), strict=True))
        lacks_activations = not all(map(tensors.__contains__, passes.saved))
        program.used.add(passes)
        if lacks_activations:
            self._expectations.note_lack(program, passes)
        try:
            if lacks_activations or list(map(write_count, self._lent)) != self._lent_writes:
                tensors = self._unedited([*passes.step.model.inputs, *passes.read_again])
                tensors |= passes.run_forward(tensors, self._noise)
            else:
                tensors |= self._unedited(passes.read_again)
            tensors |= {self._ports.cotangents[index]: _readable(x) for index, x in given.items()}
            gradients = passes.run_backward(tensors, self._noise, lambda name: as_ref(self._inputs[name]))
        except RunError as error:
            raise BackwardError(f"ONNX Runtime failed in the backward pass: {error}") from error
        for name in self._ports.trained:
            if name not in gradients:
                skip_hooks_unless_reached(self._inputs[name])
        found = {name: complex_like(as_owning_tensor(ref), self._inputs[name]) for name, ref in gradients.items()}
        return list(map(found.get, self._ports.sources))

    def close(self) -> None:
        self._expectations.open_calls.discard(self)
        self._inputs = {}
        self._lent = []

    def _unedited(self, names: Sequence[str]) -> dict[str, TensorRef]:
        """Returns those of the forward's inputs that have these names. Raises if one is not as the forward saw it."""
        inputs = self._inputs
        if (writes := list(map(write_count, inputs.values()))) != self._input_writes:
            counts = zip(inputs, writes, self._input_writes, strict=True)
            if edited := [name for name, now, before in counts if now != before and name in names]:
                raise BackwardError(
                    f"{_describe(edited[0])} is needed for gradient computation, but has been modified by an inplace "
                    "operation since the forward pass. Call backward() before the optimizer's step or the edit, or "
                    "edit a clone."
                )
        return {name: _readable(inputs[name]) for name in names if name in inputs}


def _describe(name: str) -> str:
    for key in ports.with_role([name], Role.STATE):
        return f"The module's tensor {key!r}"
    return "An input of the module"


def _readable(tensor: Tensor) -> TensorRef:
    if tensor.layout is not torch.strided or not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.to_dense().resolve_neg().contiguous()
    try:
        return as_ref(tensor)
    except RuntimeError as error:
        raise BackwardError(
            "ONNX Runtime takes no batched gradients. Leave out vectorize and is_grads_batched."
        ) from error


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
    @uncompiled
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BackwardError(
                "ONNX Runtime computes no second derivatives here, so create_graph=True cannot pass through this "
                "module. For a gradient penalty or the like, call autograd.grad in the forward of an ORTModule, or "
                "compute that term with the original: `model.module`, or the model from before torch.compile."
            )
        if not ctx.call.is_open:
            raise BackwardError(
                "Trying to backward through the graph a second time, but its saved activations have been freed. "
                "Pass retain_graph=True to the first backward pass."
            )
        gradients = ctx.call.backward(ctx.saved_tensors, cotangents)
        if not backward_keeps_graph():
            ctx.call.close()
        return None, *gradients
