"""A step that several ranks take together: first they talk, which changes nothing, then each makes the same change."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._distributed.joining import find_ranks
from ort_trainer._distributed.partition import EvenShards, WholeShards
from ort_trainer._distributed.ranks import Occasion, Ranks
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._runtime.session import SessionSettings
from ort_trainer._trainer.agreement import Standing
from ort_trainer._trainer.gradient_memory import GradientMemory
from ort_trainer._trainer.program import Outcome, Program
from ort_trainer._trainer.progress import Groups, Progress
from ort_trainer._trainer.replicas import Replicas
from ort_trainer._trainer.weights import Weights
from ort_trainer.optim.config import LambConfig


def start_progress(
    optim_config: Any, weights: Weights, memory: GradientMemory, options: ORTTrainerOptions, settings: SessionSettings
) -> Progress:
    """On several ranks, waits for all of them."""
    ranks = find_ranks(options, torch.device(settings.device))
    if ranks.size == 1:
        return Progress(optim_config, weights.optimizer, options, settings)
    return JointProgress(optim_config, weights, memory, options, settings, ranks)


class JointProgress(Progress):
    """Each rank's window holds its own gradients. They are added up once, as it closes."""

    def __init__(
        self,
        optim_config: Any,
        weights: Weights,
        memory: GradientMemory,
        options: ORTTrainerOptions,
        settings: SessionSettings,
        ranks: Ranks,
    ) -> None:
        optimizer = weights.optimizer
        super().__init__(optim_config, optimizer, options, settings)
        self.ranks, self._weights, self._rank_key = ranks, weights, (ranks.rank,) if ranks.rank else ()
        place = ranks.rank, ranks.size
        is_lamb = isinstance(optim_config, LambConfig)
        exchanged = None
        if options.distributed.deepspeed_zero_optimization.stage:
            exchanged = WholeShards(*place, optimizer.weights) if is_lamb else EvenShards(*place)
            optimizer.partition = exchanged
        elif is_lamb:  # each rank measures the norm of every weight, and may round it in its own way
            exchanged = EvenShards(*place)
        self._replicas = Replicas(ranks, weights, torch.device(settings.device), exchanged)
        self.seed = self._first_seed = self._replicas.start(self.seed)
        memory.places = self._replicas.gradient_places

    def note_load(self) -> None:
        self._replicas.note_load()

    def commit(self, program: Program, outcome: Outcome, groups: Groups) -> None:
        window, step, buffers = self.window, self.info.step + 1, program.buffers
        closes = window.count + 1 >= self.window_length
        own_verdicts = math.isfinite(outcome.gradient_norm), outcome.buffers_finite
        verdicts = self._meet(Occasion.TRAIN_STEP, closes, groups, own_verdicts, buffers)
        is_finite, buffers_finite = all(verdict[0] for verdict in verdicts), bool(verdicts[0][1])
        followed = self._replicas.buffers
        if buffers_finite:
            followed.fetch(self.ranks, buffers)
        sums = self._replicas.add_up(program.gradients, window) if closes and is_finite and not window.spoiled else None
        norm = self._joint_norm(sums, groups)
        with self._replicas.updating(sums or ()):
            self._warn_of_faults(step, is_finite, buffers_finite)
            if closes:
                self._apply(sums, norm, window.count + 1, step, groups)
            else:
                self._accumulate(program.gradients, is_finite)
        if buffers_finite:
            self.note_writes(followed.buffers, followed.buffers, self._weights.inventory)
            self.note_writes(buffers, program.subject.state, program.subject.inventory)
            if not followed.buffers.keys() >= buffers.keys():  # tensors outside the modules stay each rank's own
                program.keep_buffers()
            followed.keep()
        self.info.step, self.evaluations = step, 0

    def flush(self) -> None:
        window, step = self.window, self.info.step
        if not window.count:
            return
        try:
            groups = self.groups_at(step)
            self._meet(Occasion.FLUSH, True, groups, (), ())
            sums = None if window.spoiled else self._replicas.add_up({}, window)
            norm = self._joint_norm(sums, groups)
            with self._replicas.updating(sums or ()):
                self._apply(sums, norm, window.count, step, groups)
        except Exception as error:
            self.ranks.abandon(error)
            raise

    def _meet(
        self, occasion: Occasion, closes: bool, groups: Groups, verdicts: Sequence[bool], written: Collection[str]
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
