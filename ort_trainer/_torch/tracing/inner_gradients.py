"""Traces `torch.autograd.grad` as one call, which the compiler replaces by a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch.operators import markers
from ort_trainer._torch.tracing.tracer import Tracer


def traced_grad(
    tracer: Tracer,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool = False,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    if is_grads_batched:
        raise NotImplementedError("autograd.grad with is_grads_batched is not built. Call it once for each row")
    if not all(isinstance(x, Tensor) for x in (*outputs, *inputs)):
        raise NotImplementedError("autograd.grad takes only tensors here, and no gradient edges")
    given = [grad_outputs] * len(outputs) if grad_outputs is None or isinstance(grad_outputs, Tensor) else grad_outputs
    with torch.enable_grad():
        seeds = [
            torch.ones_like(y) if seed is None else seed.to(y.dtype) for y, seed in zip(outputs, given, strict=True)
        ]
        reached = tracer.recorder.upstream(map(tracer.value_of, outputs), only=lambda value: value.is_differentiable)
        is_used = [tracer.value_of(x) in reached for x in inputs]
        if not (all(is_used) or allow_unused or materialize_grads):
            raise NotImplementedError(
                "autograd.grad is asked about a tensor that the trace does not find in the result"
            )
        used = [x for x, is_reached in zip(inputs, is_used, strict=True) if is_reached]
        found = iter(markers.gradients(list(outputs), seeds, used, create_graph) if used else ())

    def result_for(x: Tensor, is_reached: bool) -> Tensor | None:
        if not is_reached:
            return torch.zeros_like(x) if materialize_grads else None
        gradient: Tensor = next(found)
        return gradient if create_graph else gradient.detach()

    return tuple(map(result_for, inputs, is_used))
