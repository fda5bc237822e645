"""Compares a new program with PyTorch on the user's batch, to catch whatever the export has got wrong."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ort_trainer._base import heap
from ort_trainer._base.errors import ExportMismatchError
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.program import Outcome
from ort_trainer._torch.capture.functional_model import FunctionalModel, plain_autograd
from ort_trainer._torch.capture.rng import PinnedRandomness
from ort_trainer._torch.on_cpu import moved_to_cpu
from ort_trainer._torch.spilling import spilled_activations
from ort_trainer._torch.tensors import as_tensor

_logger = logging.getLogger("ort_trainer")

# Differences are norms relative to PyTorch's result. Its own float32 gradients can be 3e-3 from the true ones, when
# rounding tips a ReLU or leaves nothing but noise. So a larger difference is held against how far PyTorch's result
# moves when each weight is nudged, either way, by a few dozen units in the last place.
_VALUE_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3
_NUDGE = 2.0**-18
_NUDGE_ALLOWANCE = 4
# Room for rounding in results that should be zero: for each element of a value, and as a share of all gradients.
_VALUE_FLOOR = 1e-6
_GRADIENT_FLOOR = 1e-6
_PIECE = 1 << 18  # elements compared at once, so that no copy of an embedding table is made


@dataclass
class _Results:
    values: dict[str, Tensor]
    gradients: dict[str, Tensor]


def check_against_pytorch(
    functional: FunctionalModel,
    graph: ForwardGraph,
    inputs: Sequence[Tensor],
    run_pinned: Callable[[], Outcome],
    device: Device,
) -> bool:
    """Raises ExportMismatchError on a difference. Returns False if PyTorch's results are not finite."""
    # PyTorch goes first, so that its activations are gone before the runtime's are made.
    theirs = _reference_for_device(functional, inputs, device)
    loss = theirs.values.get("the loss", torch.zeros(()))
    if not all(math.isfinite(_norm(tensor)) for tensor in (loss, *theirs.gradients.values())):
        return False
    outcome = run_pinned()
    state = functional.state | {name: as_tensor(buffer) for name, buffer in outcome.buffers.items()}
    values = _named_values(functional, list(map(as_tensor, outcome.outputs)), graph.loss_index, state)
    ours = _Results(values, {name: as_tensor(gradient).cpu() for name, gradient in outcome.gradients.items()})
    nudged: list[_Results] = []
    if any(_mismatches(ours, theirs, nudged)):
        nudged += [_reference_for_device(functional, inputs, device, nudge) for nudge in (_NUDGE, -_NUDGE)]
    if lines := [f"  - {mismatch}" for mismatch in _mismatches(ours, theirs, nudged)]:
        more = [f"  - and {len(lines) - 20} more"] if len(lines) > 20 else []
        advice = (
            "Nothing was trained. Look at the operations between these and the loss. If the difference is one you "
            "accept, set the option debug.check_model_export to False."
        )
        raise ExportMismatchError("\n".join(["The exported model disagrees with PyTorch:", *lines[:20], *more, advice]))
    _logger.info("The exported model agrees with PyTorch.")
    return True


def matches_pytorch(functional: FunctionalModel, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Tells whether PyTorch gives these outputs, for a model in evaluation mode."""
    theirs = _reference(functional, inputs)
    ours = _Results(dict(zip(theirs.values, outputs, strict=False)), {})
    return len(outputs) == len(theirs.values) and not any(_mismatches(ours, theirs, []))


def _named_values(
    functional: FunctionalModel, outputs: Sequence[Tensor], loss: int | None, state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    values = {"the loss" if index == loss else f"output {index}": value for index, value in enumerate(outputs)}
    if functional.training:
        values |= {f"the buffer {name!r}": tensor for name, tensor in state.items() if functional.may_write(name)}
    return {name: torch.as_tensor(value).detach().cpu() for name, value in values.items()}


def _reference_for_device(
    functional: FunctionalModel, inputs: Sequence[Tensor], device: Device, nudge: float = 0.0
) -> _Results:
    state = functional.state.values()
    with contextlib.ExitStack() as stack:
        if device.target.cuda:
            stack.enter_context(moved_to_cpu(state))
        if device.target.recompute:
            stack.enter_context(spilled_activations(state))
        stack.callback(heap.trim)
        return _reference(functional, inputs, nudge)


def _reference(functional: FunctionalModel, inputs: Sequence[Tensor], nudge: float = 0.0) -> _Results:
    with plain_autograd(), functional.sandbox():
        state = functional.detached_state()
        inputs = [tensor.clone() for tensor in inputs]
        if nudge:
            generator = torch.Generator().manual_seed(0)
            for tensor in (*(state[name] for name in state if not functional.may_write(name)), *inputs):
                if tensor.is_floating_point():
                    tensor.data = tensor.data * (1 + nudge * torch.randn(tensor.shape, generator=generator)).to(tensor)
        with PinnedRandomness():
            result = functional.run(state, inputs, backward=functional.training)
    gradients = {name: tensor.grad.to_dense() for name, tensor in state.items() if tensor.grad is not None}
    return _Results(_named_values(functional, result.outputs, result.loss_index, result.state), gradients)


def _mismatches(ours: _Results, theirs: _Results, nudged: list[_Results]) -> Iterator[str]:
    for name, expected in theirs.values.items():
        floor = _VALUE_FLOOR * math.sqrt(expected.numel())
        others = [results.values.get(name) for results in nudged]
        yield from _compare(name, ours.values.get(name), expected, others, _VALUE_TOLERANCE, floor)
    floor = _GRADIENT_FLOOR * math.hypot(*map(_norm, theirs.gradients.values()))
    for name in dict.fromkeys([*theirs.gradients, *ours.gradients]):
        if name not in ours.gradients and not theirs.gradients[name].numel():
            continue
        if name not in theirs.gradients:
            yield f"{name!r} gets a gradient, but none in PyTorch"
            continue
        others = [results.gradients.get(name) for results in nudged]
        label = f"the gradient of {name!r}"
        yield from _compare(label, ours.gradients.get(name), theirs.gradients[name], others, _GRADIENT_TOLERANCE, floor)


def _compare(
    label: str, actual: Tensor | None, expected: Tensor, nudged: list[Tensor | None], tolerance: float, floor: float
) -> Iterator[str]:
    if actual is None:
        yield f"{label} is missing"
    elif actual.shape != expected.shape:
        yield f"{label} has shape {list(actual.shape)}, but {list(expected.shape)} in PyTorch"
    else:
        distance = _distance(actual, expected)
        size = _finite_norm(expected)
        moves = [_distance(other, expected) for other in nudged if other is not None and other.shape == expected.shape]
        allowed = tolerance * size + floor + _NUDGE_ALLOWANCE * max(filter(math.isfinite, moves), default=0)
        if not distance <= allowed:  # which a NaN is not
            if expected.numel() == 1:
                yield f"{label} is {actual.item():.7g}, but {expected.item():.7g} in PyTorch"
            else:
                yield f"{label} is off by {distance:.3g} in norm, of {size:.3g}"


def _norm(tensor: Tensor) -> float:
    norm = torch.linalg.vector_norm(tensor).item()
    return float(norm if norm != math.inf else torch.linalg.vector_norm(tensor, dtype=torch.float64).item())


def _finite_norm(tensor: Tensor) -> float:
    norm = _norm(tensor if tensor.is_floating_point() else tensor.double())
    return norm if math.isfinite(norm) else _norm(tensor.nan_to_num(0, 0, 0))


def _distance(a: Tensor, b: Tensor) -> float:
    """Returns the norm of the difference, in which equal infinities and NaNs count as none."""
    a, b = (x if x.is_floating_point() else x.double() for x in (a, b))
    pieces = zip(a.reshape(-1).split(_PIECE), b.reshape(-1).split(_PIECE), strict=True)
    distance = math.hypot(*(_norm(x - y) for x, y in pieces))
    return distance if math.isfinite(distance) else _norm((a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0))
