"""Keeps the model the same on every rank of a data-parallel run."""

import contextlib
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from ort_trainer._engine import agreement
from ort_trainer._engine.accumulation import Window
from ort_trainer._engine.ranks import MessageKind, Ranks
from ort_trainer._engine.weights import Weights
from ort_trainer._torch.compat import write_count
from ort_trainer._torch.distributed.buckets import BufferBucket, GradientBuckets, ShardBuckets
from ort_trainer._torch.distributed.partition import EvenShards
from ort_trainer._torch.tensors import as_ref
from ort_trainer._torch.watch.identity import MemoryWatch

_shape = attrgetter("shape")

# The weights are compared this often in any case, since not every edit leaves a trace.
_STEPS_BETWEEN_COMPARISONS = 100


class Replicas:
    def __init__(self, ranks: Ranks, weights: Weights, device: torch.device, exchanged: EvenShards | None) -> None:
        """`exchanged` says which part of each weight a rank sends to the others after an update, if any."""
        self._exchanged = exchanged
        self._ranks, self._weights, self._device = ranks, weights, device
        self.buffers = BufferBucket({}, device)  # those that any rank has changed
        self._has_loaded = False  # since the ranks last compared their weights
        self._compared: object = None  # the tensors that they last compared
        self._leftovers: list[str] = []  # weights with a gradient in this window that have been frozen since
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)
        self._laid_out_for: tuple = (None,)
        self._shards: ShardBuckets | None = None

    def start(self, seed: int) -> int:
        """Gives every rank the tensors of rank 0, and returns that rank's seed."""
        optimizer, tensors = self._weights.optimizer, dict(sorted(self._weights.tensors.items()))
        outline = agreement.outline(tensors) | {
            "optim_config": optimizer.name,
            "deepspeed_zero_optimization.stage": str(int(optimizer.partition.is_sharded)),
        }
        seeds, outlines = zip(*self._ranks.gather([seed, outline]), strict=True)
        agreement.check_outlines(outlines)
        MemoryWatch(tensors.values())  # makes them contiguous
        self._ranks.broadcast([(0, as_ref(tensor.detach())) for tensor in tensors.values()])
        self._watch_buffers()
        return int(seeds[0])

    def note_load(self) -> None:
        self._has_loaded = True
        self._watch_buffers()

    def gradient_places(self) -> Mapping[str, Tensor]:
        """Where the gradients of the weights that train now need no copying."""
        self._lay_out()
        return self._buckets.gradients

    def meet(
        self,
        occasion: MessageKind,
        standing: agreement.Standing,
        verdicts: Sequence[bool],
        written: Collection[str],
        window: Window,
    ) -> list[list[float]]:
        """Returns each rank's verdicts, or raises on all unless all can go on. `written` names this step's buffers."""
        weights = self._weights
        self._lay_out()
        unfollowed = self._unfollowed(written)
        leftovers = [name for name in window.sums if name not in weights.trainable and self._fits(name, window)]
        has_news = self._compared is not weights.tensors or bool(unfollowed) or not {*leftovers} <= {*self._leftovers}
        standing = standing._replace(trainable=self._checksum)
        messages = self._ranks.sync(occasion, (self._has_loaded, has_news, *standing, *verdicts))
        after_load, end = any(message[0] for message in messages), 2 + len(standing)
        with self._ranks.in_unison():
            agreement.check_standings([message[2:end] for message in messages], after_load)
            if after_load or any(message[1] for message in messages) or not standing.step % _STEPS_BETWEEN_COMPARISONS:
                self._compare(unfollowed, leftovers, after_load)
        return [message[end:] for message in messages]

    def add_up(self, gradients: Mapping[str, Tensor], window: Window) -> dict[str, Tensor]:
        """The sums over all ranks of these gradients and the window's, which itself stays as it is."""
        buckets = self._buckets
        buckets.take(gradients)
        earlier = {name: buckets.gradients[name] for name in window.sums if self._fits(name, window)}
        window.add_to(earlier)
        return buckets.add_up(self._ranks, gradients.keys() | earlier.keys() if earlier else gradients)

    @contextlib.contextmanager
    def updating(self, names: Collection[str]) -> Iterator[None]:
        """After the block has updated this rank's part of the weights, takes the other parts from their ranks."""
        try:
            yield
        finally:  # the others wait for it even if this rank has failed
            if self._exchanged is not None and names:
                if self._shards is None or not self._shards.serves(names):
                    weights = {name: self._weights.tensors[name] for name in names}
                    with torch.inference_mode(False):
                        self._shards = ShardBuckets(self._ranks, self._exchanged, weights, self._buckets.memory)
                self._shards.exchange()

    def end_window(self) -> None:
        self._leftovers = []

    def _fits(self, name: str, window: Window) -> bool:
        """False for the gradient of a layer that has been replaced."""
        weight = self._weights.optimizer.weights.get(name)
        return weight is not None and weight.shape == window.sums[name].shape

    def _still_buffers(self) -> dict[str, Tensor]:
        """Those that no rank has changed, which need not travel."""
        weights = self._weights
        others = weights.module_state.parameters | weights.optimizer.weights.keys() | self.buffers.buffers.keys()
        return {name: t for name, t in weights.tensors.items() if name not in others and not t.is_inference()}

    def _watch_buffers(self) -> None:
        self._still = self._still_buffers()
        self._versions = list(map(write_count, self._still.values()))

    def _unfollowed(self, written: Collection[str]) -> list[str]:
        """Buffers that this step or the script has changed for the first time."""
        tensors = self._weights.tensors
        names = [name for name in written if name not in self.buffers.buffers and name in tensors]
        if self._compared is not tensors or list(map(write_count, self._still.values())) != self._versions:
            seen = {name: (id(t), v) for (name, t), v in zip(self._still.items(), self._versions, strict=True)}
            names += [name for name, t in self._still_buffers().items() if seen.get(name) != (id(t), write_count(t))]
        return names

    def _compare(self, unfollowed: list[str], leftovers: list[str], after_load: bool) -> None:
        """The slow way, for when a rank's tensors or their roles may have changed."""
        weights, tensors = self._weights, self._weights.tensors
        parameters = {name: tensors[name] for name in sorted(weights.module_state.parameters | weights.trainable)}
        news = [agreement.outline(parameters), agreement.samples(parameters), unfollowed, leftovers]
        outlines, samples, all_unfollowed, all_leftovers = zip(*self._ranks.gather(news), strict=True)
        agreement.check_outlines(outlines)
        agreement.check_samples(samples, after_load)
        followed = sorted(set(self.buffers.buffers).union(*all_unfollowed))
        buffers = {name: tensors[name] for name in followed if name in tensors}
        if followed:
            agreement.check_outlines(self._ranks.gather(agreement.outline(buffers)))
        with torch.inference_mode(False):
            self.buffers = BufferBucket(buffers, self._device)
        self._leftovers = sorted(set().union(*all_leftovers))
        self._compared, self._has_loaded = tensors, False
        self._watch_buffers()
        self._lay_out()

    def _lay_out(self) -> None:
        weights = self._weights
        shapes = list(map(_shape, weights.optimizer.weights.values()))
        key = weights.tensors, weights.trainable, self._leftovers, shapes
        if key[0] is self._laid_out_for[0] and key[1:] == self._laid_out_for[1:]:
            return
        trained = {name: weights.tensors[name] for name in sorted(weights.trainable)}
        self._checksum = zlib.crc32(ascii(agreement.outline(trained)).encode())
        # Leftovers come last, so that they move no gradient that a program has just written.
        placed = trained | {name: weights.tensors[name] for name in self._leftovers if name in weights.tensors}
        with torch.inference_mode(False):
            self._reserve(GradientBuckets.bytes_for(placed.values()))
            self._buckets = GradientBuckets(placed, self._memory)
        self._laid_out_for, self._shards = key, None

    def _reserve(self, size: int) -> None:
        """All layouts share their memory. Programs hold on to one that is outgrown, so it grows in few steps."""
        if size > len(self._memory):
            most = GradientBuckets.bytes_for(self._weights.optimizer.weights.values())
            size = max(size, min(2 * len(self._memory), most))
            self._memory = torch.zeros(size, dtype=torch.uint8, device=self._device)
