"""Optimizers as users write them, with state of every kind."""

import collections
import dataclasses
import enum
import random
from typing import NamedTuple

import numpy as np
import torch


def with_gradients(optimizer):
    return [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class Halved(torch.optim.AdamW):
    """A subclass with its own step, which changes the gradients in place."""

    def step(self, closure=None):
        for _, weight in with_gradients(self):
            weight.grad.mul_(0.5).add_(0.01)
        return super().step(closure)


class Optimistic(torch.optim.Optimizer):
    """Keeps `.grad` itself, and gives each weight new memory."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group, weight in with_gradients(self):
            weight.data = weight.data - group["lr"] * (2 * weight.grad - self.state[weight].get("last", 0))
            self.state[weight]["last"] = weight.grad


class Lookahead(torch.optim.Optimizer):
    """A wrapper that skips the base constructor, and whose state_dict would lack most of its state."""

    def __init__(self, inner):
        self.inner, self.count = inner, 0
        self.param_groups, self.defaults = inner.param_groups, inner.defaults
        self.slow = [p.detach().clone() for group in self.param_groups for p in group["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        if self.count % 3 == 0:
            for slow, fast in zip(self.slow, (p for group in self.param_groups for p in group["params"]), strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))


class Phase(enum.Enum):
    EARLY = 1
    LATE = 2


class Extent(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass
class Factor:
    rows: torch.Tensor
    extent: Extent


class Hoarder(torch.optim.Optimizer):
    """Each value that it keeps has an effect on the update."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "ticks": 0, "shape": torch.tanh})
        self.generators = torch.Generator().manual_seed(1), random.Random(2), np.random.default_rng(3)
        self.by_id = {}
        self.phase = Phase.EARLY

    @torch.no_grad()
    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        self.phase = Phase.LATE if self.calls == 2 else self.phase
        first, second, third = self.generators
        noise = torch.rand((), generator=first) + second.random() + third.random()
        for group in self.param_groups:
            group["ticks"] += 1
            group["total"] = group.get("total", 0) + noise
        for group, weight in with_gradients(self):
            state = self.state[weight] or self._start(weight)
            state["recent"].append(weight.grad.norm().item())
            state["both"][0] += weight.grad
            state["signs"] += weight.grad > 0
            state["factor"].rows += weight.grad.square().sum(-1)
            state["array"] += 1
            self.by_id[id(weight)] = self.by_id.get(id(weight), 0) + 1
            size = sum(state["recent"]) + state["factor"].rows.sum() + state["factor"].extent.high + state["array"][0]
            size += group["total"] + group["ticks"] + self.calls + self.by_id[id(weight)] + self.phase.value
            direction = group["shape"](state["sum"]) + (state["signs"] & 1) + len(state["name"])
            state["weight"].sub_(group["lr"] * direction / size)

    def _start(self, weight):
        both = torch.zeros(2, *weight.shape)
        self.state[weight].update(
            sum=both[0],
            both=both,
            weight=weight.data,
            signs=torch.zeros_like(weight, dtype=torch.int16),
            recent=collections.deque(maxlen=2),
            factor=Factor(torch.zeros(weight.shape[:-1]), Extent(0.0, 2.0)),
            array=np.zeros(2),
            name="text",
        )
        return self.state[weight]
