"""The models that are trained beside PyTorch, each with its batches and optimizer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ort_trainer._cli.demo_training.model import CharacterModel

CLASSES = 64
_CONTEXT = 64


class Finding(NamedTuple):
    held: bool
    detail: str  # what was seen


class Tolerances(NamedTuple):
    loss: float
    weights: float


# Rounding alone can tip a ReLU, which moves a gradient by a few parts in a thousand.
_FLOAT32 = Tolerances(loss=1e-4, weights=1e-2)
# TF32 keeps 11 bits and bfloat16 keeps 8, and PyTorch rounds at other places than we do.
_ROUNDED = Tolerances(loss=1e-2, weights=1e-1)


def _adamw(weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    # With the default eps, Adam would turn the rounding noise in a zero gradient into a step.
    return torch.optim.AdamW(weights, lr=1e-3, eps=1e-6, fused=True)


def _sgd(weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(weights, lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True)


@dataclass(frozen=True)
class Trial:
    model: Callable[[], nn.Module]  # gives the logits of CLASSES classes, on its last axis
    batch: Callable[[], tuple[Tensor, Tensor]]
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]
    max_grad_norm: float | None = None
    tf32: bool = False  # for convolutions, where it is PyTorch's default
    bfloat16: bool = False

    @property
    def tolerances(self) -> Tolerances:
        return _ROUNDED if self.tf32 or self.bfloat16 else _FLOAT32


def for_device(device: torch.device) -> dict[str, Trial]:
    has_both_types = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return IN_FLOAT32 | ROUNDED if has_both_types else IN_FLOAT32


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, CLASSES))


def _convolutions() -> nn.Module:
    def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    body = [stage(3, 32, 1), nn.MaxPool2d(2), stage(32, 64, 2), stage(64, 64, 1)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES))


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CLASSES, 64)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.lstm(self.characters(text))[0])


def _transformer() -> nn.Module:
    return CharacterModel(CLASSES, _CONTEXT, width=128, layers=2, dropout=0.0)


def _vectors() -> tuple[Tensor, Tensor]:
    return torch.randn(64, 784), torch.randint(CLASSES, (64,))


def _images() -> tuple[Tensor, Tensor]:
    return torch.randn(32, 3, 32, 32), torch.randint(CLASSES, (32,))


def _text() -> tuple[Tensor, Tensor]:
    text = torch.randint(CLASSES, (16, _CONTEXT))
    return text, text.roll(1, dims=1)


IN_FLOAT32 = {
    "perceptron": Trial(_perceptron, _vectors, _adamw),
    "convolutions": Trial(_convolutions, _images, _sgd),
    "LSTM": Trial(_Recurrent, _text, _adamw),
    "transformer": Trial(_transformer, _text, _adamw, max_grad_norm=0.25),
}
ROUNDED = {
    "convolutions in TF32": Trial(_convolutions, _images, _sgd, tf32=True),
    "transformer in bfloat16": Trial(_transformer, _text, _sgd, bfloat16=True),
}
