"""Compiles a forward graph for a target, by a list of named passes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_trainer._base.errors import ORTTrainerError
from ort_trainer._compile.fusions.gelu import fuse_gelu
from ort_trainer._compile.gradients import add_gradients
from ort_trainer._compile.lowering import lower
from ort_trainer._compile.lowering.index_guards import INDEX_FAULTS, guard_indices
from ort_trainer._compile.lowering.precision import mark_products
from ort_trainer._compile.lowering.recompute import recompute
from ort_trainer._graph import is_used, passes, ports
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.noise import NoiseSite, feed_noise
from ort_trainer._graph.ports import Port, Role
from ort_trainer._graph.target import Target


@dataclass
class StepGraph:
    """A graph that reads the state and changes none of it.

    It has the forward graph's outputs. For training, it also has a GRADIENT for each weight that the loss depends on,
    and the statuses.
    """

    model: ir.Model
    noise: list[NoiseSite] = field(default_factory=list)
    index_origins: list[str] = field(default_factory=list)  # where in the model each count of INDEX_FAULTS is from
    multiplies_masks: bool = False  # see `Target.exact_masks`
    nothing_to_recompute: list[str] = field(default_factory=list)  # parts that the target names, and the model lacks

    @property
    def trained(self) -> list[str]:
        return list(ports.by_name(self.model.graph, Role.GRADIENT))


def compile_step(forward: ForwardGraph, target: Target, *, last_pass: str | None = None) -> StepGraph:
    """Runs the passes on a copy of the forward graph, up to and including the one named `last_pass`."""
    step = StepGraph(forward.model.clone())
    for name, run_pass in PASSES.items():
        try:
            run_pass(step, forward, target)
        except ORTTrainerError:
            raise
        except Exception as error:
            error.add_note(f"This happened in ort_trainer's compiler pass {name!r}.")
            raise
        if name == last_pass:
            break
    return step


def _mark_products(step: StepGraph, forward: ForwardGraph, target: Target) -> None:
    """Chooses the products that mixed precision may round. Their gradients inherit the mark."""
    if target.half is not None:
        mark_products(step.model.graph, {Port(Role.STATE, name).name for name in forward.parameters})


def _guard_indices(step: StepGraph, forward: ForwardGraph, target: Target) -> None:
    """Counts the indices that are out of range, which a GPU's kernels do not notice."""
    if target.cuda:
        step.index_origins = guard_indices(step.model)


def _feed_noise(step: StepGraph, forward: ForwardGraph, target: Target) -> None:
    """Turns randomness into inputs. Afterwards, no node is random."""
    step.noise = feed_noise(step.model)
    passes.refuse(
        f"{site.origin}: it samples for a tensor whose size depends on the data. Sample before selecting."
        for site in step.noise
        if not forward.guards.knows(site.dims)
    )


def _fuse(step: StepGraph, forward: ForwardGraph, target: Target) -> None:
    """Makes one composite node of each formula that has a gradient rule and a kernel of its own."""
    fuse_gelu(step.model)


def _differentiate(step: StepGraph, forward: ForwardGraph, target: Target) -> None:
    """Adds the backward pass, unless the graph is for evaluation."""
    if forward.loss_index is not None:
        add_gradients(step.model.graph, forward.loss_index, forward.trainable, scaled=target.half is not None)


def _lower(step: StepGraph, forward: ForwardGraph, target: Target) -> None:
    """Chooses a kernel for each composite. Afterwards, the target can run every node."""
    step.multiplies_masks = lower(step.model, target)


def _recompute(step: StepGraph, forward: ForwardGraph, target: Target) -> None:
    """Has the backward pass compute activations again. No pass that merges equal nodes may follow."""
    if target.recompute and step.trained:
        results = [str(value.name) for value in forward.model.graph.outputs]
        step.nothing_to_recompute = recompute(step.model, target.recompute, [*results, INDEX_FAULTS])


def _drop_unused_inputs(step: StepGraph, forward: ForwardGraph, target: Target) -> None:
    """Afterwards, the graph reads every input that it has."""
    inputs = step.model.graph.inputs
    for unused in [value for value in inputs if not is_used(value)]:
        inputs.remove(unused)


PASSES: dict[str, Callable[[StepGraph, ForwardGraph, Target], None]] = {
    "mark_products": _mark_products,
    "guard_indices": _guard_indices,
    "feed_noise": _feed_noise,
    "fuse": _fuse,
    "differentiate": _differentiate,
    "lower": _lower,
    "recompute": _recompute,
    "drop_unused_inputs": _drop_unused_inputs,
}
