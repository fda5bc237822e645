"""A step that several ranks take together: first they talk, which changes nothing, then each makes the same change."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._engine.agreement import Standing
from ort_trainer._engine.ranks import MessageKind, Ranks
from ort_trainer._engine.replicas import Replicas
from ort_trainer._engine.train_state import Groups, TrainState
from ort_trainer._engine.weights import Weights
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import Device
from ort_trainer._runtime.gradient_memory import GradientMemory
from ort_trainer._runtime.program import Outcome
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.distributed.joining import find_ranks
from ort_trainer._torch.distributed.partition import EvenShards, WholeShards
from ort_trainer._torch.tensors import as_ref, as_tensor
from ort_trainer.optim.config import LambConfig


def start_progress(
    optim_config: Any, weights: Weights, memory: GradientMemory, options: ORTTrainerOptions, device: Device
) -> TrainState:
    """On several ranks, waits for all of them."""
    ranks = find_ranks(options, torch.device(device.name))
    if ranks.size == 1:
        return TrainState(optim_config, weights.optimizer, options, device)
    return JointTrainState(optim_config, weights, memory, options, device, ranks)


class JointTrainState(TrainState):
    """Each rank's window holds its own gradients. They are added up once, as it closes."""

    def __init__(
        self,
        optim_config: Any,
        weights: Weights,
        memory: GradientMemory,
        options: ORTTrainerOptions,
        device: Device,
        ranks: Ranks,
    ) -> None:
        optimizer = weights.optimizer
        super().__init__(optim_config, optimizer, options, device)
        self.ranks, self._weights, self._rank_key = ranks, weights, (ranks.rank,) if ranks.rank else ()
        place = ranks.rank, ranks.size
        is_lamb = isinstance(optim_config, LambConfig)
        exchanged = None
        if options.distributed.deepspeed_zero_optimization.stage:
            exchanged = WholeShards(*place, optimizer.weights) if is_lamb else EvenShards(*place)
            optimizer.partition = exchanged
        elif is_lamb:  # each rank measures the norm of every weight, and may round it in its own way
            exchanged = EvenShards(*place)
        self._replicas = Replicas(ranks, weights, torch.device(device.name), exchanged)
        self.seed = self._first_seed = self._replicas.start(self.seed)
        self._places: tuple[object, dict[str, TensorRef]] = None, {}
        memory.places = self._gradient_places

    def _gradient_places(self) -> dict[str, TensorRef]:
        places = self._replicas.gradient_places()
        if self._places[0] is not places:
            self._places = places, {name: as_ref(tensor) for name, tensor in places.items()}
        return self._places[1]

    def note_load(self) -> None:
        self._replicas.note_load()

    def commit(self, outcome: Outcome, groups: Groups, module_state: ModuleState) -> None:
        window, step, buffers = self.window, self.info.step + 1, {n: as_tensor(x) for n, x in outcome.buffers.items()}
        closes = window.count + 1 >= self.window_length
        own_verdicts = math.isfinite(outcome.gradient_norm), outcome.buffers_finite
        verdicts = self._meet(MessageKind.TRAIN_STEP, closes, groups, own_verdicts, buffers)
        is_finite, buffers_finite = all(verdict[0] for verdict in verdicts), bool(verdicts[0][1])
        followed = self._replicas.buffers
        if buffers_finite:
            followed.fetch(self.ranks, buffers)
        sums = (
            self._replicas.add_up(self._gradients_of(outcome), window)
            if closes and is_finite and not window.spoiled
            else None
        )
        norm = self._joint_norm(sums, groups)
        with self._replicas.updating(sums or ()):
            self._warn_of_faults(step, is_finite, buffers_finite)
            if closes:
                self._apply(sums, norm, window.count + 1, step, groups)
            else:
                self._accumulate(self._gradients_of(outcome), is_finite)
        if buffers_finite:
            self.note_writes(followed.buffers, followed.buffers, self._weights.module_state)
            if not followed.buffers.keys() >= buffers.keys():  # tensors outside the modules stay each rank's own
                self._keep_buffers(outcome, module_state)
            followed.keep()
        self.info.step, self.evaluations = step, 0

    def flush(self) -> None:
        window, step = self.window, self.info.step
        if not window.count:
            return
        try:
            groups = self.groups_at(step)
            self._meet(MessageKind.FLUSH, True, groups, (), ())
            sums = None if window.spoiled else self._replicas.add_up({}, window)
            norm = self._joint_norm(sums, groups)
            with self._replicas.updating(sums or ()):
                self._apply(sums, norm, window.count, step, groups)
        except Exception as error:
            self.ranks.abandon(error)
            raise

    def _meet(
        self, occasion: MessageKind, closes: bool, groups: Groups, verdicts: Sequence[bool], written: Collection[str]
    ) -> list[list[float]]:
        self._updater.check_state()  # while the other ranks can still be kept from updating
        info, window, rates = self.info, self.window, sum(group["lr"] for group in groups)
        settings = rates, self.scaling.scale, self._lowest_limit(groups), self._options.batch.reduction == "sum"
        standing = Standing(info.step, info.optimization_step, window.count, closes, *settings)
        return self._replicas.meet(occasion, standing, verdicts, written, window)

    def _lowest_limit(self, groups: Groups) -> float:
        return min(self.norm_limit(group)[0] for group in groups)

    def _joint_norm(self, sums: Mapping[str, Tensor] | None, groups: Groups) -> float:
        """Where it scales the update, all ranks take rank 0's: a GPU rounds it differently each time."""
        if sums is None:
            return math.nan
        norm = self.window.norm_of(sums)
        return norm if self._lowest_limit(groups) == math.inf else self.ranks.poll(norm)[0][0]

    def _apply(self, sums: Mapping[str, Tensor] | None, norm: float, count: int, step: int, groups: Groups) -> None:
        """Closes a window of `count` micro-batches on each rank. It has no sums if any of them was not finite."""
        is_sound = math.isfinite(norm)
        if sums is not None and not is_sound:
            self._warn_of_sum()
        with self.schedule.advancing(is_sound), self.scaling.updating(True, step, is_sound):
            if sums is not None and is_sound:
                self._update(sums, norm, count * self.ranks.size, groups)
            else:
                self.info.all_finite = False
        self.window.clear()
        self._replicas.end_window()
