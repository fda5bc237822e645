"""Compares a new program with PyTorch on the user's batch, to catch whatever the export has got wrong."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ort_trainer._base import heap
from ort_trainer._base.errors import ExportMismatchError
from ort_trainer._base.validation import warn
from ort_trainer._engine.trial import Trial
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.runs import Outcome
from ort_trainer._torch.capture.functional_model import FunctionalModel, plain_autograd
from ort_trainer._torch.capture.reference import Reference, Results, named_values, take_reference
from ort_trainer._torch.capture.rng import Draws, PinnedRandomness
from ort_trainer._torch.capture.ties import StableRanking
from ort_trainer._torch.capture.wide_run import WideRun
from ort_trainer._torch.on_cpu import moved_to_cpu
from ort_trainer._torch.spilling import room_beside, spilled_activations
from ort_trainer._torch.tensors import as_real, as_tensor
from ort_trainer._torch.tracing.values import HALVES

_logger = logging.getLogger("ort_trainer")

# Differences are norms relative to PyTorch's result. Its own float32 gradients can be 3e-3 from the true ones, when
# rounding tips a ReLU or leaves nothing but noise. So a larger difference is held against how far PyTorch's result
# moves when each weight is nudged, either way, by a few dozen units in the last place.
_VALUE_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3
_NUDGE = 2.0**-18
_NUDGE_ALLOWANCE = 4
_NUDGE_PERIOD = 65521  # the nudges repeat after so many elements: a prime, so that no two rows get the same
# Room for rounding in results that should be zero: for each element of a value, and as a share of all gradients.
_VALUE_FLOOR = 1e-6
_GRADIENT_FLOOR = 1e-6
_PIECE = 1 << 18  # elements compared at once, so that no copy of an embedding table is made

_TIES = (
    "The results depend on how topk or sort ranks equal values, as when a router's weights start at zero. PyTorch "
    "promises no order for them. Here the first comes first, so the results differ from PyTorch's in that choice."
)


def check_against_pytorch(
    functional: FunctionalModel,
    graph: ForwardGraph,
    inputs: Sequence[Tensor],
    trial: Trial,
    device: Device,
    reference: Reference | None = None,
) -> bool:
    """Raises ExportMismatchError on a difference. Returns False if PyTorch's results are not finite.

    `reference` is PyTorch's result for this very batch and state, if the eager run has left one.
    """
    if reference is not None and functional.python.halves:  # it has rounded where the graph does not
        reference.values = reference.gradients = {}
        reference = None
    if reference is not None and reference.draws.mask_sizes:
        # That PyTorch has drawn the masks in the graph's order is a guess, so only an agreement counts.
        if trial.can_run_step(reference.draws.stream, reference.draws.mask_sizes):
            lines = _differences(functional, graph, inputs, trial, trial.run_step, device, reference)
            if lines == []:
                _logger.info("The exported model agrees with PyTorch.")
                return True
        reference.values = reference.gradients = {}  # the caller's reference would keep them alive
        reference = None
    if reference is None:
        # PyTorch goes first, so that its activations are gone before the runtime's are made.
        reference = _reference_for_device(functional, inputs, device, Draws())
    run = trial.run_step if trial.can_run_step() else trial.run_pinned
    lines = _differences(functional, graph, inputs, trial, run, device, reference)
    if lines and any(node.op_type == "TopK" for node in graph.model.graph):
        reference.values = reference.gradients = {}
        with StableRanking():
            reference = _reference_for_device(functional, inputs, device, Draws())
            lines = _differences(functional, graph, inputs, trial, run, device, reference)
        if lines == [] and not reference.draws.count:  # with noise, nobody gets PyTorch's very numbers
            warn(_TIES)
    if lines:
        more = [f"  - and {len(lines) - 20} more"] if len(lines) > 20 else []
        advice = (
            "Nothing was trained. Look at the operations between these and the loss. If the difference is one you "
            "accept, set the option debug.check_model_export to False."
        )
        raise ExportMismatchError("\n".join(["The exported model disagrees with PyTorch:", *lines[:20], *more, advice]))
    if lines is not None:
        _logger.info("The exported model agrees with PyTorch.")
    return lines is not None


def matches_pytorch(functional: FunctionalModel, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Tells whether PyTorch gives these outputs, for a model in evaluation mode."""
    theirs = _reference(functional, inputs, Draws(), WideRun(functional.python.halves))
    ours = Results(dict(zip(theirs.values, outputs, strict=False)), {})
    return len(outputs) == len(theirs.values) and not any(_mismatches(ours, theirs, {}))


@dataclass
class _Mismatch:
    description: str
    # Whether a nudged run explains it. No run explains a missing tensor or another shape.
    is_explained_by: Callable[[Results], bool] = lambda nudged: False
    weight: str | None = None  # whose gradient it is about


def _differences(
    functional: FunctionalModel,
    graph: ForwardGraph,
    inputs: Sequence[Tensor],
    trial: Trial,
    run: Callable[[], Outcome],
    device: Device,
    theirs: Reference,
) -> list[str] | None:
    """Returns a line for each difference that rounding does not explain, or None if the reference cannot tell."""
    norms = {name: _norm(gradient) for name, gradient in theirs.gradients.items()}
    if not all(map(math.isfinite, (_norm(theirs.values.get("the loss", torch.zeros(()))), *norms.values()))):
        return None
    outcome = run()
    if outcome.miss is not None and not outcome.miss.answered[-1].can_force:
        return None  # with the check's draws, PyTorch has gone another way than the graph
    mismatches = list(_mismatches(_results_in(outcome, functional, graph), theirs, norms))
    if mismatches:
        theirs.gradients = {}  # each mismatch holds the one that it needs
        trial.make_room(outcome)
    for nudge in (_NUDGE, -_NUDGE):
        if mismatches:
            draws = Draws(theirs.draws.stream if theirs.draws.mask_sizes else None)
            unneeded = functional.trainable - {mismatch.weight for mismatch in mismatches}
            nudged = _reference_for_device(functional, inputs, device, draws, nudge, unneeded)
            mismatches = [mismatch for mismatch in mismatches if not mismatch.is_explained_by(nudged)]
            del nudged
    return [f"  - {mismatch.description}" for mismatch in mismatches]


def _results_in(outcome: Outcome, functional: FunctionalModel, graph: ForwardGraph) -> Results:
    state = functional.state | {name: as_tensor(buffer) for name, buffer in outcome.buffers.items()}
    outputs = [as_tensor(output) for index, output in enumerate(outcome.outputs) if index not in graph.python_outputs]
    values = named_values(functional, outputs, graph.loss_index and graph.among_tensors(graph.loss_index), state)
    return Results(values, {name: as_real(as_tensor(gradient).cpu()) for name, gradient in outcome.gradients.items()})


def _reference_for_device(
    functional: FunctionalModel,
    inputs: Sequence[Tensor],
    device: Device,
    draws: Draws,
    nudge: float = 0.0,
    unneeded: Collection[str] = (),
) -> Reference:
    state = functional.state.values()
    wide_run = WideRun(functional.python.halves)
    with contextlib.ExitStack() as stack:
        if device.target.cuda:
            stack.enter_context(moved_to_cpu(state, keeps_autograd=functional.caller is not None))
        # A nudged run has copies of the weights, beside two sets of gradients.
        trained = () if nudge else map(functional.state.__getitem__, functional.trainable)
        room = 0 if device.target.recompute else room_beside(trained)
        stack.enter_context(spilled_activations(state, room, wide_run.shadows))
        stack.callback(heap.trim)
        return _reference(functional, inputs, draws, wide_run, nudge, unneeded)


def _reference(
    functional: FunctionalModel,
    inputs: Sequence[Tensor],
    draws: Draws,
    wide_run: WideRun,
    nudge: float = 0.0,
    unneeded: Collection[str] = (),
) -> Reference:
    """The gradients of the `unneeded` weights are freed as soon as they are there."""
    with plain_autograd(), functional.sandbox():
        state = functional.detached_state()
        for name in unneeded:
            state[name].register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
        inputs = functional.private_inputs(inputs)
        if nudge:
            weights = [
                name for name in state if name in functional.module_state.parameters or not functional.may_write(name)
            ]
            _nudge([*(state[name] for name in weights), *inputs], nudge, wide_run)
        with wide_run if functional.python.halves else contextlib.nullcontext(), PinnedRandomness(draws):
            result = functional.run(state, inputs, backward=functional.training)
    reference = take_reference(functional, state, result, draws)
    for tensors in (reference.values, reference.gradients):
        tensors.update({name: wide_run.wide(tensor) for name, tensor in tensors.items()})
    return reference


def _nudge(tensors: Sequence[Tensor], nudge: float, wide_run: WideRun) -> None:
    """Gives each floating tensor new data, with every element off by a random share of about this size."""
    factors = 1 + nudge * torch.randn(_NUDGE_PERIOD, generator=torch.Generator().manual_seed(0))
    start = 0
    for tensor in tensors:
        if tensor.is_floating_point() or tensor.is_complex():
            end = start + tensor.numel()
            repeated = factors.repeat(end // _NUDGE_PERIOD + 1)[start:end]
            if tensor.dtype in HALVES:  # which would round the nudge away
                tensor.data = tensor.data.clone()
                wide_run.shadow(tensor).mul_(repeated.view(tensor.shape))
            else:
                tensor.data = tensor.data * repeated.view(tensor.shape).to(tensor)
            start = end % _NUDGE_PERIOD


def _mismatches(ours: Results, theirs: Results, norms: dict[str, float]) -> Iterator[_Mismatch]:
    """`norms` are those of their gradients."""
    for name, expected in theirs.values.items():
        size = _finite_norm(expected)
        allowed = _VALUE_TOLERANCE * size + _VALUE_FLOOR * math.sqrt(expected.numel())
        yield from _compare(name, functools.partial(_value, name), ours, expected, size, allowed)
    floor = _GRADIENT_FLOOR * math.hypot(*norms.values())
    for name in dict.fromkeys([*theirs.gradients, *ours.gradients]):
        if name not in theirs.gradients:
            yield _Mismatch(f"{name!r} gets a gradient, but none in PyTorch")
        elif name in ours.gradients or theirs.gradients[name].numel():
            pick = functools.partial(_gradient, name)
            allowed = _GRADIENT_TOLERANCE * norms[name] + floor
            label = f"the gradient of {name!r}"
            for mismatch in _compare(label, pick, ours, theirs.gradients[name], norms[name], allowed):
                yield replace(mismatch, weight=name)


def _value(name: str, results: Results) -> Tensor | None:
    return results.values.get(name)


def _gradient(name: str, results: Results) -> Tensor | None:
    return results.gradients.get(name)


def _compare(
    label: str, pick: Callable[[Results], Tensor | None], ours: Results, expected: Tensor, size: float, allowed: float
) -> Iterator[_Mismatch]:
    def is_explained_by(nudged: Results) -> bool:
        other = pick(nudged)
        move = _distance(other, expected) if other is not None and other.shape == expected.shape else 0
        return math.isfinite(move) and distance <= allowed + _NUDGE_ALLOWANCE * move

    actual = pick(ours)
    if actual is None:
        yield _Mismatch(f"{label} is missing")
    elif actual.shape != expected.shape:
        yield _Mismatch(f"{label} has shape {list(actual.shape)}, but {list(expected.shape)} in PyTorch")
    elif not (distance := _distance(actual, expected)) <= allowed:  # which a NaN is not
        if expected.numel() == 1:
            yield _Mismatch(f"{label} is {actual.item():.7g}, but {expected.item():.7g} in PyTorch", is_explained_by)
        else:
            yield _Mismatch(f"{label} is off by {distance:.3g} in norm, of {size:.3g}", is_explained_by)


def _norm(tensor: Tensor) -> float:
    norm = torch.linalg.vector_norm(tensor).item()
    return float(norm if norm != math.inf else torch.linalg.vector_norm(tensor, dtype=torch.float64).item())


def _finite_norm(tensor: Tensor) -> float:
    norm = _norm(tensor if tensor.is_floating_point() else tensor.double())
    return norm if math.isfinite(norm) else _norm(tensor.nan_to_num(0, 0, 0))


def _distance(a: Tensor, b: Tensor) -> float:
    """Returns the norm of the difference, in which equal infinities and NaNs count as none."""
    if a.dtype in HALVES and b.dtype == torch.float32:
        a = _before_rounding(a, b)
    a, b = (x if x.is_floating_point() else x.double() for x in (a, b))
    pieces = zip(a.reshape(-1).split(_PIECE), b.reshape(-1).split(_PIECE), strict=True)
    distance = math.hypot(*(_norm(x - y) for x, y in pieces))
    return distance if math.isfinite(distance) else _norm((a - b).masked_fill((a == b) | (a.isnan() & b.isnan()), 0))


def _before_rounding(narrow: Tensor, expected: Tensor) -> Tensor:
    """Moves each element toward the expected one, by as much as rounding that one to 16 bits would move it."""
    rounded = expected.to(narrow.dtype)
    room = (rounded - expected).abs().nan_to_num(0, 0, 0)
    return torch.where(narrow == rounded, expected, narrow + (expected - narrow).clamp(-room, room))
