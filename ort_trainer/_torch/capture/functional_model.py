"""The user's model and loss as one function of explicit tensors. Eager runs, traces and checks all call it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ort_trainer._base import nesting
from ort_trainer._base.errors import ConfigError, UnsupportedModelError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.nesting import Layout
from ort_trainer._engine.frontend import Call, RequiringGradient
from ort_trainer._graph.assumptions import Readings
from ort_trainer._torch.capture.caller import Caller
from ort_trainer._torch.capture.control_flow import plain_control_flow
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.capture.outputs import sort_output, split_outputs
from ort_trainer._torch.capture.readings import Forcing
from ort_trainer._torch.capture.stores import Collector, Store
from ort_trainer._torch.capture.substitution import Substitution, lent_attributes
from ort_trainer._torch.compat import parametrizing_without_writes
from ort_trainer._torch.on_cpu import cpu_autocast
from ort_trainer._torch.spilling import dropped_activations
from ort_trainer._torch.watch.mode_reads import ModeReads
from ort_trainer._torch.watch.numbers import Tape
from ort_trainer._torch.watch.places import Path
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.undo import Undo
from ort_trainer._torch.watch.walk import Roots, Walk

_running = threading.local()


@dataclass
class PythonState:
    """What the eager run and the trace find out about the Python state that the forward uses."""

    varying: list[Path] = field(default_factory=list)  # the places whose numbers the graph takes as an input
    roots: Roots | None = None  # None until the eager run
    reads: Reads = field(default_factory=Reads)
    requires_grad_read: dict[str, bool] = field(default_factory=dict)  # for each tensor that the forward asks
    records: list[str] = field(default_factory=list)  # describes what the forward writes for the user alone
    idle_hooks: list[Path] = field(default_factory=list)  # those that change nothing in the results
    stores: list[Store] = field(default_factory=list)  # what it writes for a `Caller`, and each call repeats
    overwritten: set[Path] = field(default_factory=set)  # their places, whose earlier values do not matter
    edits_arguments: bool = False  # it puts something into a list or dict that it was given
    cut_buffers: list[str] = field(default_factory=list)  # get values with gradients, which a `Caller` does not see
    has_custom_backward: bool = False
    has_other_sides: bool = False  # whether the graph has sides of branches that an eager run may not take
    halves: frozenset[torch.dtype] = frozenset()  # the 16-bit types that the graph computes in float32
    modes: tuple[bool, ...] = ()  # of the modules, while the forward ran
    switch_is_plain: bool = True  # whether setting those has changed nothing else
    mode_reads: ModeReads = field(default_factory=ModeReads)
    # What the first call stores for later ones, as Hugging Face's models do their `problem_type`. By path.
    filled: dict[Path, str | bool] = field(default_factory=dict)
    numbers: Tensor | None = None  # the input that the tape feeds. It is a part of the model's `state`
    tape: Tape | None = None


class RunAgainError(UnsupportedModelError):
    """The forward does something for which its model needs other values in these fields."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(f"The forward needs {', '.join(fields)} in this run, but did not in the first.")
        self.fields = fields


@dataclass
class Result:
    outputs: list[Tensor]
    layout: Layout  # of what the step returns
    loss_index: int | None
    state: dict[str, Tensor]  # after the forward
    model_layout: Layout = None  # of what the model returns, where a step returns a flat list instead
    # Only a run for a `Caller` has these.
    seeded: tuple[int, ...] = ()  # the results that get gradients, among the outputs and then the `inputs`
    inputs: Sequence[Tensor] = ()  # after the forward, which may have edited them
    input_leaves: Mapping[int, Tensor] = field(default_factory=dict)  # those that get gradients, by position


@dataclass
class FunctionalModel:
    model: nn.Module
    loss_fn: Callable[[Any, Any], Tensor] | None
    desc: ModelDesc | None
    module_state: ModuleState
    call: Call
    training: bool
    # The tensors of `module_state`, and those that the forward finds elsewhere, such as in a closure.
    state: dict[str, Tensor]
    trainable: frozenset[str]
    keep_eval_mode: bool = False
    # The modules keep their own parameters, and only operators get substitutes. See `substitution.may_tell_apart`.
    keeps_parameters: bool = False
    edits_parameters: bool = False  # then a run has copies of them, as it always has of the buffers
    differentiates: bool = False  # the forward calls `autograd.grad`, and may ask about state that does not train
    python: PythonState = field(default_factory=PythonState)
    forced: Readings = field(default_factory=dict)  # what the forward is to read from its tensors, whatever they hold
    caller: Caller | None = None  # if the loss is not ours to compute. Then `training` is set, whatever the mode

    @property
    def has_backward(self) -> bool:
        return self.training and (self.caller is None or self.caller.is_grad_enabled)

    def roots(self) -> Roots:
        return Roots(self.module_state.modules, self.loss_fn, self.call.arguments)

    def in_mode(self) -> contextlib.AbstractContextManager[None]:
        return self.module_state.in_mode(self.training, self.keep_eval_mode)

    def is_switched(self) -> bool:
        return self.module_state.is_switched(self.training, self.keep_eval_mode)

    @contextlib.contextmanager
    def sandbox(self) -> Iterator[None]:
        """Sets the mode, and afterwards takes back what the forward has written to Python state."""
        with Undo(self.roots(), self.python.reads), self.in_mode():
            yield

    def without_backward(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a run that no backward pass follows, which then need not keep its activations."""
        return contextlib.nullcontext() if self.differentiates else dropped_activations()

    def may_write(self, name: str) -> bool:
        return self.edits_parameters if name in self.module_state.parameters else not self.state[name].requires_grad

    @property
    def unedited_inputs(self) -> frozenset[int]:
        return frozenset() if self.caller is None else self.caller.unedited

    def private_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns other tensors with the same values. Those that the forward may edit share no memory."""
        return [x.detach() if index in self.unedited_inputs else x.clone() for index, x in enumerate(inputs)]

    def detached_state(self) -> dict[str, Tensor]:
        """Returns new leaves over the state's storage, so that a run sets no `.grad` and calls no tensor hook."""
        return {name: tensor.detach().requires_grad_(name in self.trainable) for name, tensor in self.state.items()}

    def run(
        self,
        state: Mapping[str, Tensor],
        inputs: Sequence[Tensor],
        *,
        backward: bool = False,
        following: TorchFunctionMode | None = None,
    ) -> Result:
        """Runs the model and the loss on these tensors, and changes the values of none of them.

        `following` is a mode of `readings.py`, in the place of the one that applies `forced`.
        """
        if following is None and self.forced:
            following = Forcing(self.module_state, self.forced)
        state = self._with_writable_copied(state)
        if self.differentiates:
            untrained = [name for name in state.keys() - self.trainable if self.state[name].requires_grad]
            state |= {name: state[name].detach().requires_grad_() for name in untrained}
        substitution = Substitution(self.state, state, self.python.requires_grad_read)
        leaves = {} if self.caller is None else self.caller.leaves(inputs)
        inputs = [leaves.get(index, tensor) for index, tensor in enumerate(inputs)]
        inputs = [tensor if index in self.unedited_inputs else tensor.clone() for index, tensor in enumerate(inputs)]
        args, kwargs, *label = nesting.join(
            self.call.layout,
            iter(_with_gradients(inputs, self.call.requiring_gradients)),
            lambda name: _private_copy(self.call.arguments[name], substitution.substitutes),
        )
        collector = self._collector()
        given = None if self.caller is None else _leaves_of((args, kwargs))
        own = self._kept_parameters()
        with self.module_state.replaced_by(state | own) as read_back, lent_attributes(self.state, state):
            with (
                _running_a_model(),
                self._for_caller(),
                substitution,
                self.python.mode_reads.recording(),
                following or contextlib.nullcontext(),
            ):
                returned = self.model(*args, **kwargs)
                loss = self._apply_loss_fn(returned, *label) if label else None
            after = read_back()
            after |= {name: state[name] for name, parameter in own.items() if after[name] is parameter}
            if self.caller is None:
                result = self._collect(returned, loss, after)
            else:
                outputs, layout, seeded = split_outputs(self.caller, returned, collector.stored() if collector else [])
                result = Result(outputs, layout, None, after, seeded=seeded, inputs=inputs, input_leaves=leaves)
                self.python.edits_arguments |= not _leaves_of((args, kwargs)).keys() <= (given or {}).keys()
        if backward:
            self.run_backward(state, result)
        return result

    def run_backward(self, state: Mapping[str, Tensor], result: Result) -> None:
        """Sets the gradients in the `state` that has led to this result."""
        seeded = result.seeded if result.loss_index is None else (result.loss_index,)
        results = [*result.outputs, *result.inputs]
        roots = {rank: results[index] for rank, index in enumerate(seeded) if results[index].requires_grad}
        if not roots:
            return
        cotangents = None if self.caller is None else list(map(self.caller.cotangent, roots, roots.values()))
        # Activation checkpointing runs the modules again, on the substitutes, and may write to them again.
        in_modules = result.state
        result.state = self._with_writable_copied(in_modules)
        own = self._kept_parameters()
        leaves = [*(state[name] for name in self.trainable), *result.input_leaves.values()]
        with (
            _running_a_model(),
            self.module_state.replaced_by(in_modules | own),
            lent_attributes(self.state, in_modules),
            self.python.mode_reads.recording(),
        ):
            # The user's own parameters get no `.grad`.
            torch.autograd.backward(list(roots.values()), cotangents, inputs=leaves if own else None)

    def _collector(self) -> Collector | None:
        if not self.python.stores:
            return None
        with self.python.reads.paused():
            return Collector(self.python.stores, Walk(self.roots(), self.python.reads))

    @contextlib.contextmanager
    def _for_caller(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)  # which would outlast the run, inside `plain_autograd`
            if self.caller is not None and not self.has_backward:
                stack.enter_context(torch.no_grad())
            if self.caller is not None and self.caller.autocast is not None:
                stack.enter_context(cpu_autocast(self.caller.autocast))
            yield

    def _kept_parameters(self) -> dict[str, Tensor]:
        return {name: self.state[name] for name in self.module_state.parameters} if self.keeps_parameters else {}

    def _with_writable_copied(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.clone() if self.may_write(name) else tensor for name, tensor in state.items()}

    def _apply_loss_fn(self, returned: Any, label: Any) -> Tensor:
        assert self.loss_fn is not None
        loss = self.loss_fn(returned, label)
        if not _is_loss(loss):
            raise ConfigError(f"loss_fn must return a floating tensor of one element, but returned {_describe(loss)}.")
        return loss

    def _collect(self, returned: Any, loss: Tensor | None, state: dict[str, Tensor]) -> Result:
        outputs: list[Any] = []
        layout = nesting.split(returned, outputs, sort_output)
        if loss is None and (self.desc is None or self.loss_fn is not None):
            index = self._find_loss(returned, outputs) if self.training else None
            return Result(outputs, layout, index, state)
        index = 0
        if loss is not None:
            outputs.insert(0, loss)
        if self.desc is not None:
            outputs = self.desc.select_outputs(returned, outputs)
            index = self.desc.loss_index
            if not _is_loss(marked := outputs[index]):
                raise ConfigError(f"The is_loss output of model_desc must be a scalar, not {_describe(marked)}.")
        flat = None if len(outputs) == 1 else nesting.Container(list, None, (None,) * len(outputs))
        return Result(outputs, flat, index, state, model_layout=layout)

    @staticmethod
    def _find_loss(returned: Any, outputs: list[Tensor]) -> int:
        named = returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", None)
        if named is not None and not _is_loss(named):
            raise ConfigError(f"The model's 'loss' must be a floating tensor of one element, not {_describe(named)}.")
        candidates = [index for index, output in enumerate(outputs) if _is_loss(output, any_rank=False)]
        if named is not None:
            candidates = [index for index, output in enumerate(outputs) if output is named]
        elif len(outputs) == 1 and _is_loss(outputs[0]):
            candidates = [0]
        if not candidates:
            raise ConfigError(
                f"The model returned no loss, only: {', '.join(map(_describe, outputs)) or 'no tensor'}. "
                "Pass loss_fn, or give the model its labels and have it return a floating scalar."
            )
        return candidates[0]


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """Undoes the caller's no_grad, inference_mode and autocast."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        yield


def is_running_a_model() -> bool:
    """Tells whether this thread is inside a model that a build runs."""
    return getattr(_running, "is_inside", False)


@contextlib.contextmanager
def _running_a_model() -> Iterator[None]:
    before = is_running_a_model()
    try:
        _running.is_inside = True
        with plain_control_flow(), parametrizing_without_writes():
            yield
    finally:
        _running.is_inside = before


def _with_gradients(inputs: Sequence[Tensor], requiring: Sequence[RequiringGradient]) -> list[Tensor]:
    """Makes the batch's tensors require gradients as the user's own do, for `autograd.grad` in the forward."""
    tensors = list(inputs)
    for position, first, is_leaf in requiring:
        if position != first:
            tensors[position] = tensors[first]
        else:
            leaf = tensors[position].detach().requires_grad_()
            tensors[position] = leaf if is_leaf else leaf.clone()
    return tensors


def _leaves_of(nest: Any) -> dict[int, Any]:
    leaves: list[Any] = []
    nesting.split(nest, leaves, lambda _: None)
    return {id(leaf): leaf for leaf in leaves}


def _private_copy(argument: Any, substitutes: Mapping[int, Tensor]) -> Any:
    """Copies an argument's containers, which the forward may take apart, and substitutes for its tensors."""
    if type(argument) in (list, tuple):
        return type(argument)(_private_copy(item, substitutes) for item in argument)
    if type(argument) is dict:
        return {key: _private_copy(item, substitutes) for key, item in argument.items()}
    return substitutes.get(id(argument), argument)


def _is_loss(value: Any, *, any_rank: bool = True) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    # Looking at sizes guards them, so that is done only to a value that has to be the loss.
    return all(size == 1 for size in value.shape) if any_rank else value.dim() == 0


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
