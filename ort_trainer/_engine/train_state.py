"""All that changes as a run goes on, besides the weights, and the one place where a step changes it."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._base.validation import warn
from ort_trainer._engine.accumulation import Window
from ort_trainer._engine.scaling import Scaling
from ort_trainer._engine.schedule import Schedule
from ort_trainer._engine.updater import Updater
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.program import Conditions, Outcome
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.distributed.ranks import Ranks
from ort_trainer._torch.optimizers import Optimizer
from ort_trainer._torch.tensors import as_tensor

Groups = list[dict[str, Any]]


class TrainState:
    def __init__(self, optim_config: Any, optimizer: Optimizer, options: ORTTrainerOptions, device: Device) -> None:
        self.ranks = Ranks()
        self._rank_key: tuple[int, ...] = ()  # sets this rank's random stream apart from that of rank 0
        self.info = TrainStepInfo(optim_config)
        self.window = Window(device)
        self.schedule = Schedule(optim_config, options, self.info)
        self.scaling = Scaling(options, self.info)
        seed = options.utils.seed
        self.seed = self._first_seed = int(torch.randint(2**63 - 1, (), device="cpu") if seed is None else seed)
        self.written: set[str] = set()  # the buffers that steps have changed
        self.unwritten: dict[str, Tensor] = {}  # what those that do not persist held before that
        self.evaluations = 0  # since the last training step
        self.loop: dict[str, Any] | None = None  # where `fit` stands in its data
        self._optimizer, self._options = optimizer, options
        self._device = device
        self._gradients: tuple[object, dict[str, Tensor]] = None, {}
        self._updater = Updater(optimizer, device)

    @property
    def window_length(self) -> int:
        return int(self._options.batch.gradient_accumulation_steps)

    def divisor(self, count: int) -> int:
        """What the gradients or losses of a window are divided by, if all ranks together had `count` micro-batches."""
        return count if self._options.batch.reduction == "mean" else self.ranks.size

    def reset_steps(self) -> None:
        info = self.info
        info.step, info.optimization_step, info.all_finite, info.lr, info.grad_norm = 0, 0, True, None, None
        self.seed, self.evaluations, self.loop = self._first_seed, 0, None
        self.window.clear()

    def training_conditions(self) -> Conditions:
        return Conditions((self.seed, self.info.step, 0, *self._rank_key), self.scaling.scale)

    def evaluation_conditions(self) -> Conditions:
        self.evaluations += 1
        return Conditions((self.seed, self.info.step, self.evaluations, *self._rank_key))

    def groups_at(self, step: int) -> Groups:
        """The optimizer's settings with the scheduled rates. Whatever is wrong with them raises here."""
        groups = self._optimizer.settings()
        self.schedule.set_rates(groups, step)
        return groups

    def norm_limit(self, group: Mapping[str, Any]) -> tuple[float, float]:
        """What the gradients' norm is cut to for this group, and a margin that is first added to the norm."""
        utils = self._options.utils
        if utils.max_grad_norm is not None:
            return float(utils.max_grad_norm), 1e-6  # as clip_grad_norm_
        return float(group.get("max_norm_clip", math.inf)) if utils.grad_norm_clip else math.inf, 0.0

    def commit(self, outcome: Outcome, groups: Groups, module_state: ModuleState) -> None:
        """Takes in one micro-batch. Warnings come first, since a filter may turn them into errors."""
        window, step = self.window, self.info.step + 1
        is_finite = math.isfinite(outcome.gradient_norm)
        if not (is_finite and outcome.buffers_finite):
            self._warn_of_faults(step, is_finite, outcome.buffers_finite)
        closes = window.count + 1 >= self.window_length
        is_sound = is_finite and not window.spoiled
        with self.schedule.advancing(closes and is_sound), self.scaling.updating(closes, step, is_sound):
            if closes and window.count == 0 and is_finite:
                self._update(self._gradients_of(outcome), outcome.gradient_norm, 1, groups)
            else:
                self._updater.check_state()  # while the window is still as it was
                self._accumulate(self._gradients_of(outcome), is_finite)
                if closes:
                    self._close_window(groups)
        if outcome.buffers and outcome.buffers_finite:
            self._keep_buffers(outcome, module_state)
        self.info.step, self.evaluations = step, 0

    def _gradients_of(self, outcome: Outcome) -> dict[str, Tensor]:
        if self._gradients[0] is not outcome.gradients:
            self._gradients = outcome.gradients, {name: as_tensor(ref) for name, ref in outcome.gradients.items()}
        return self._gradients[1]

    def _keep_buffers(self, outcome: Outcome, module_state: ModuleState) -> None:
        destinations = [outcome.state[name] for name in outcome.buffers]
        self.note_writes(outcome.buffers, {name: outcome.state[name].owner for name in outcome.buffers}, module_state)
        self._device.copy(destinations, list(outcome.buffers.values()))
        self._device.mark_written(destinations)

    def flush(self) -> None:
        if self.window.count:
            groups = self.groups_at(self.info.step)
            is_sound = not self.window.spoiled
            with self.schedule.advancing(is_sound), self.scaling.updating(True, self.info.step, is_sound):
                self._close_window(groups)

    def note_writes(self, names: Collection[str], tensors: Mapping[str, Tensor], module_state: ModuleState) -> None:
        """Call before writing. Earlier checkpoints lack a buffer that does not persist, yet must rewind it."""
        if self.written.issuperset(names):
            return
        for name in set(names).difference(self.written, module_state.saved, module_state.parameters):
            self.unwritten[name] = tensors[name].detach().clone()
        self.written.update(names)

    def note_load(self) -> None:
        """Called after a state has been loaded."""

    def _warn_of_faults(self, step: int, is_finite: bool, buffers_finite: bool) -> None:
        if not is_finite:
            scaled = "" if self.scaling.scaler is None else f" at loss scale {self.scaling.scale:g}"
            _warn(f"Step {step} gave a non-finite gradient{scaled}, so the update that it belongs to is skipped.")
        elif not buffers_finite:
            _warn(f"Step {step} would make a buffer non-finite, so all buffers keep their values.")

    def _warn_of_sum(self) -> None:
        _warn("The sum of the accumulated gradients is non-finite, so this update is skipped.")

    def _accumulate(self, gradients: Mapping[str, Tensor], is_finite: bool) -> None:
        window = self.window
        window.spoiled |= not is_finite
        self.info.all_finite &= is_finite
        if not window.spoiled:
            window.add(gradients)
        window.count += 1

    def _close_window(self, groups: Groups) -> None:
        window = self.window
        norm = math.nan if window.spoiled else window.norm_of(window.sums)
        if math.isfinite(norm):
            self._update(window.sums, norm, window.count, groups)
        else:
            if not window.spoiled:
                self._warn_of_sum()
            self.info.all_finite = False
        window.clear()

    def _update(self, sums: Mapping[str, Tensor], norm_of_sums: float, count: int, groups: Groups) -> None:
        divisor = self.divisor(count)
        norm = norm_of_sums / divisor
        self._updater.apply(sums, groups, [self._clipping(norm, group) / divisor for group in groups])
        info = self.info
        info.optimization_step += 1
        info.all_finite, info.lr, info.grad_norm = True, float(groups[0]["lr"]), norm

    def _clipping(self, norm: float, group: Mapping[str, Any]) -> float:
        limit, margin = self.norm_limit(group)
        return limit / (norm + margin) if norm + margin > limit else 1.0


def _warn(message: str) -> None:
    warn(message, RuntimeWarning)
