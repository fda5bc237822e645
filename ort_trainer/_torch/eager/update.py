"""The update of a `torch.optim.Optimizer` that has no graph."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ort_trainer._base.errors import CheckpointError, ConfigError
from ort_trainer._base.validation import warn
from ort_trainer._engine.accumulation import Gradients
from ort_trainer._engine.eager import EagerUpdate, Entries
from ort_trainer._torch.eager.loading import Loader
from ort_trainer._torch.eager.saving import Saver
from ort_trainer._torch.eager.scope import Scope, package_of
from ort_trainer._torch.tensors import as_real, as_tensor, complex_like


def rate_of(group: Mapping[str, Any]) -> float | None:
    """Returns None for an optimizer that takes no rate, as it works out its own."""
    rate = group.get("lr")
    return None if rate is None else float(rate)


class TorchEagerUpdate(EagerUpdate):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        _refuse_unsuitable(optimizer)
        self._optimizer = optimizer
        self._first_attributes = frozenset(vars(optimizer))
        self._is_untouched = True  # by a step or a load of ours
        self._first_state: Entries | None = None  # as it was until then, unless a copy would be large

    def attach(self, members: list[list[str]], tensors: Mapping[str, Tensor], place: torch.device) -> None:
        """`tensors` has the optimizer's weights and the model's other tensors."""
        self._scope = Scope(self._optimizer, members, tensors, place, self._first_attributes)

    def move_state(self) -> None:
        """Moves the state to the weights' device. Counters stay where the optimizer has put them."""
        for entry in getattr(self._optimizer, "state", {}).values():
            for key, value in entry.items() if isinstance(entry, dict) else ():
                if isinstance(value, Tensor) and value.dim():
                    entry[key] = value.to(self._scope.place)

    def step(self, gradients: Gradients, scales: list[float], rates: list[float | None]) -> None:
        self._note_first_state()
        with torch.inference_mode(False), self._lending(gradients, scales), self._at_rates(rates):
            try:
                self._optimizer.step()
            except Exception as error:
                error.add_note(
                    f"ORTTrainer called {type(self._optimizer).__name__}.step(), with plain gradients and no closure. "
                    "If it needs more, wrap the model in ort_trainer.ORTModule and keep your own loop."
                )
                raise

    def save(self, *, copy: bool) -> Entries:
        saver = Saver(self._scope, copy=copy)
        if saver.left_out:
            warn(
                f"The saved state lacks {', '.join(saver.left_out[:3])}, which a checkpoint cannot hold. If that "
                "changes in training, a resume will differ: keep it as tensors and plain data."
            )
        return saver.entries

    def prepare_load(self, entries: Mapping[str, Any], strict: bool) -> Callable[[], None]:
        loader = Loader(self._scope, entries)
        loader.check_members(strict)
        fill = loader.prepare()

        def load() -> None:
            self._note_first_state()
            fill()

        return load

    def prepare_reset(self) -> Callable[[], None]:
        if package_of(type(self._optimizer)) == "torch.optim" and not _starts_with_state(self._optimizer):
            return self._optimizer.state.clear
        if self._is_untouched:
            return lambda: None
        if self._first_state is None:
            raise CheckpointError(
                f"{type(self._optimizer).__name__} held tensors before its first update, so the trainer cannot reset "
                "it. Make a new optimizer and trainer, and load into that."
            )
        return Loader(self._scope, self._first_state, advice="Make a new optimizer and trainer.").prepare()

    def _note_first_state(self) -> None:
        if self._is_untouched:
            self._is_untouched = False
            if not Saver(self._scope, copy=False).holds_weight_state:
                self._first_state = Saver(self._scope, copy=True).entries

    @contextlib.contextmanager
    def _lending(self, gradients: Gradients, scales: list[float]) -> Iterator[None]:
        """Sets `.grad` of all its weights for a while. Each is a new tensor, as an optimizer may keep or change it."""
        tensors = self._scope.tensors
        before = [(tensors[name], tensors[name].grad) for names in self._scope.members for name in names]
        try:
            for names, scale in zip(self._scope.members, scales, strict=True):
                for name in names:
                    weight = tensors[name]
                    weight.grad = None
                    if name in gradients and gradients[name].shape == as_real(weight).shape:
                        weight.grad = complex_like(as_tensor(gradients[name]) * scale, weight).to(weight.dtype)
            yield
        finally:
            for weight, gradient in before:
                weight.grad = gradient

    @contextlib.contextmanager
    def _at_rates(self, rates: list[float | None]) -> Iterator[None]:
        """Under a scheduler from `ort_trainer.optim`, a group's own rate is the peak, and has to stay that."""
        pairs = zip(self._optimizer.param_groups, rates, strict=True)
        scheduled = [(group, group.get("lr"), rate) for group, rate in pairs if rate != rate_of(group)]
        try:
            for group, _, rate in scheduled:
                group["lr"] = rate
            yield
        finally:
            for group, peak, _ in scheduled:
                group["lr"] = peak


def _starts_with_state(optimizer: torch.optim.Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.Adagrad)  # in PyTorch 2.11, its constructor alone makes the state


def _refuse_unsuitable(optimizer: torch.optim.Optimizer) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ConfigError(f"{name} takes only sparse gradients, and ours are dense. Use torch.optim.Adam.")
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError as error:
        raise ConfigError(
            f"{name}.step needs more than gradients ({error}), and ORTTrainer has no more to give. Wrap the model in "
            "ort_trainer.ORTModule and keep your own loop, or choose an optimizer that needs no closure."
        ) from None
