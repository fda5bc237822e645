"""A row of the sweep: how to make one small model, its loss and its batches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tools.sweep import batches
from tools.sweep.shrinking import small_config, stir


@dataclass(frozen=True)
class Architecture:
    name: str
    create: Callable[[], nn.Module]
    make_batch: batches.Maker
    loss_fn: Callable[[Any, Tensor], Tensor] | None = None  # None if the model computes its loss

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        model = self.create().train()
        stir(model)
        return model

    def batches(self, model: nn.Module) -> list[batches.Batch]:
        torch.manual_seed(1)
        return [self.make_batch(getattr(model, "config", None), shape) for shape in batches.SHAPES]


def from_transformers(
    head: str, make_batch: batches.Maker, model_type: str, *, scored: tuple[str, ...] = (), **sizes: Any
) -> Architecture:
    """`head` names the model's class. If the model is to compute no loss, `scored` names the outputs for ours."""

    def create() -> nn.Module:
        config = small_config(transformers.AutoConfig.for_model(model_type), sizes)
        model_class = getattr(transformers, head)
        return model_class.from_config(config) if head.startswith("Auto") else model_class(config)

    def labelled(config: Any, shape: batches.Shape) -> batches.Batch:
        return make_batch(config, shape) | {"label": torch.randn(())}

    if scored:
        return Architecture(model_type, create, labelled, functools.partial(_squared_error, scored))
    return Architecture(model_type, create, make_batch)


def _squared_error(names: tuple[str, ...], outputs: Any, label: Tensor) -> Tensor:
    return torch.stack([(outputs[name] - label).square().mean() for name in names]).sum()


def from_timm(variant: str, side: int | None = None, **sizes: Any) -> Architecture:
    """`variant` is a registered name, or a class whose variants cannot be shrunk. `side` fixes the pictures' size."""

    def create() -> nn.Module:
        import timm

        make = getattr(timm.models, variant) if variant[0].isupper() else functools.partial(timm.create_model, variant)
        return make(num_classes=5, **sizes, **({"img_size": side} if side else {}))

    return Architecture(f"timm/{variant}", create, batches.timm_pictures(side), nn.functional.cross_entropy)
