"""Which tensors there are and which of them train. Users may change either between steps."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ort_trainer._base.errors import ConfigError, DeviceError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._graph.passes import refuse
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._onnx.file import FileModule
from ort_trainer._runtime.device import Device
from ort_trainer._torch import on_cpu
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.compat import accumulation_hooks, gradient_hooks, is_flat_parameter
from ort_trainer._torch.optimizers import Optimizer, known_weights
from ort_trainer._torch.spilling import spilled_activations

_requires_grad = attrgetter("requires_grad")
_HOOKS = gradient_hooks, accumulation_hooks


@dataclass(frozen=True)
class FixedTensors:
    """A model's tensors, in the device's memory. Only the trainer reaches them, so they never move."""

    refs: Mapping[str, TensorRef] = field(default_factory=dict)  # all are saved, under these names and in this order
    parameters: Set[str] = frozenset()  # the others are buffers
    frozen: Set[str] = frozenset()  # the parameters that never train
    constants: Set[str] = frozenset()  # names that users may list as weights, though the graph holds their values
    expand_layers: Callable[[Sequence[str]], list[str]] = list  # puts its weights in the place of each layer's name


class Weights:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        optimizer: Optimizer,
        options: ORTTrainerOptions,
        device: Device,
    ) -> None:
        self._model, self._loss_fn, self._options = model, loss_fn, options
        self.optimizer = optimizer
        self.device, self._target = torch.device(device.name), device.target
        self._is_on_host = False
        for module in (model, loss_fn):
            if isinstance(module, nn.Module) and _lies_outside(module, self.device):
                module.to(self.device)
        self.module_state = ModuleState(model, loss_fn)
        self._flags: Any = None  # what `trainable` was derived from
        self._attach()
        self._move_optimizer()
        self.refresh()
        self.check_kinds()

    def refresh(self) -> None:
        """Brings `inventory`, `tensors` and `trainable` up to date."""
        if self.module_state.changed():
            self.module_state = ModuleState(self._model, self._loss_fn)
            self._attach()
        elif self.optimizer.regrouped() or self._attached is not self.module_state:
            self._attach()
        flags = list(map(_requires_grad, self.optimizer.weights.values())), list(self._options.utils.frozen_weights)
        if flags != self._flags:
            listed = self._with_layers_expanded(flags[1])
            frozen = known_weights(listed, self.module_state, "The option utils.frozen_weights")
            names = zip(self.optimizer.weights, flags[0], strict=True)
            self.trainable = frozenset(name for name, wanted in names if wanted).difference(frozen)
            self._trained = [self.tensors[name] for name in self.trainable]
            self._flags = flags

    def _with_layers_expanded(self, names: list[str]) -> list[str]:
        return self._model.with_layers_expanded(names) if isinstance(self._model, FileModule) else names

    def is_in_optimizer(self, tensor: Tensor) -> bool:
        self.refresh()
        return any(tensor is weight for weight in self.optimizer.weights.values())

    def _attach(self) -> None:
        self._attached = None  # until it has worked
        self.optimizer.attach(self.module_state)
        self.tensors: dict[str, Tensor] = self.module_state.tensors | self.optimizer.weights
        self._flags = None
        self._attached = self.module_state

    def _move_optimizer(self) -> None:
        for name, weight in self.optimizer.weights.items():
            if weight.device != self.device:  # one that no module holds
                weight.data = weight.data.to(self.device)
            state = self.optimizer.states.get(self.optimizer.state_key(name), {})
            for slot, tensor in state.items():
                if slot != "step" and isinstance(tensor, Tensor):
                    state[slot] = tensor.to(self.device)

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        """Surrounds whatever runs or exports the model in PyTorch, which always happens on the CPU."""
        if not self._target.cuda or self._is_on_host:
            yield
            return
        self._check_devices()
        try:
            self._is_on_host = True
            with on_cpu.on_host(self.tensors.values()):
                yield
        finally:
            self._is_on_host = False

    def sparing_memory(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a run of the model in PyTorch, which must fit wherever a step with recompute does."""
        return spilled_activations(self.tensors.values()) if self._target.recompute else contextlib.nullcontext()

    def check_hooks(self) -> None:
        if any(map(_HOOKS[0], self._trained)) or any(map(_HOOKS[1], self._trained)):
            hooked = [name for name in sorted(self.trainable) if any(hooks(self.tensors[name]) for hooks in _HOOKS)]
            refuse(f"the gradient hook of {name!r} would never run. Remove it." for name in hooked)

    def check_kinds(self) -> None:
        """Refuses tensors that cannot be bound, or trained in place."""
        sharded = [name for name, tensor in self.tensors.items() if _is_sharded(tensor)]
        refuse(
            (f"{name!r} is sharded by FSDP or tensor parallelism, which is not built." for name in sharded[:3]),
            "Pass the plain model. The option distributed.deepspeed_zero_optimization.stage shards its optimizer.",
        )
        if not self._is_on_host:
            self._check_devices()
        trained = {name: tensor for name, tensor in self.tensors.items() if name in self.trainable}
        others = [name for name, tensor in trained.items() if tensor.dtype != torch.float32]
        refuse(
            (f"{name!r} is {trained[name].dtype}, but only float32 trains." for name in others[:3]),
            "Call model.float(). For 16-bit compute over such weights, set the option mixed_precision.enabled.",
        )
        sparse = [name for name, tensor in self.tensors.items() if tensor.layout is not torch.strided]
        refuse(f"{name!r} is sparse. Store it dense." for name in sparse)
        spans = sorted((t.data_ptr(), t.nbytes, name) for name, t in self.tensors.items() if t.numel())
        refuse(
            f"{a!r} and {b!r} are different tensors in the same memory. To tie weights, use one Parameter for both."
            for (start, size, a), (following, _, b) in itertools.pairwise(spans)
            if following < start + size and (a in trained or b in trained)
        )

    def _check_devices(self) -> None:
        for name, tensor in self.tensors.items():
            if tensor.device != self.device:
                raise DeviceError(
                    f"{name!r} is on {tensor.device}, but this trainer runs on {self.device}. "
                    f"Call model.to('{self.device}'), or make a new trainer."
                )

    def nothing_trains(self) -> ConfigError:
        if not any(name in self.module_state.tensors for name in self.optimizer.weights):
            return ConfigError("The optimizer holds no parameter of this model. Make it from model.parameters().")
        return ConfigError("The loss depends on no trainable weight. Unfreeze one, or look for a detach or no_grad.")


def _is_sharded(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor" or is_flat_parameter(tensor)


def _lies_outside(module: nn.Module, device: torch.device) -> bool:
    return any(tensor.device != device for tensor in itertools.chain(module.parameters(), module.buffers()))
