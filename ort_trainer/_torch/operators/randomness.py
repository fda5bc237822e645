"""PyTorch's random operators in terms of uniform and normal draws.

The export takes the draws from markers, and the check against PyTorch pins them, so both sample alike.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ort_trainer._torch.operators import markers
from ort_trainer._torch.operators.indexing import failing_unless

aten = torch.ops.aten

# Gives a float32 tensor of that distribution and shape.
Draw = Callable[[Literal["uniform", "normal"], Sequence[int]], Tensor]


def _draws_for(dtype: torch.dtype, draw: Draw, distribution: Any, shape: Sequence[int]) -> Tensor:
    if not dtype.is_complex:
        return draw(distribution, shape)
    return torch.view_as_complex(draw(distribution, [*shape, 2]) * (math.sqrt(0.5) if distribution == "normal" else 1))


def _bernoulli(draw: Draw, x: Tensor, p: Tensor | float | None = None, **_: Any) -> Tensor:
    chance = x if p is None else p
    return (draw("uniform", x.shape) >= 1 - chance).to(x.dtype)


def _uniform(draw: Draw, x: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    least = complex(low, low) if x.is_complex() else low
    return (_draws_for(x.dtype, draw, "uniform", x.shape) * (high - low) + least).to(x.dtype)


def _normal(draw: Draw, x: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
    return (_draws_for(x.dtype, draw, "normal", x.shape) * std + (complex(mean, mean) if x.is_complex() else mean)).to(
        x.dtype
    )


def _normal_around(draw: Draw, mean: Any, std: Any = 1.0, size: Sequence[int] | None = None, **_: Any) -> Tensor:
    # As in PyTorch, the gradient for the mean and the deviation is zero.
    shapes = [given.shape for given in (mean, std) if isinstance(given, Tensor)]
    sample = draw("normal", torch.broadcast_shapes(*shapes) if size is None else size) * std + mean
    return markers.stop(sample) + sample * 0


def _exponential(draw: Draw, x: Tensor, rate: float = 1.0, **_: Any) -> Tensor:
    # The offset keeps a draw of exactly 0 from giving 0, whose logarithm Gumbel sampling takes next.
    return (torch.log(1 - draw("uniform", x.shape).clamp(min=2**-24)) / -rate).to(x.dtype)


def _integers(draw: Draw, low: int, high: int, size: Sequence[int], dtype: Any = None, **_: Any) -> Tensor:
    return (torch.floor(draw("uniform", size).double() * (high - low)) + low).to(dtype or torch.int64)


def _permutation(draw: Draw, count: int, dtype: Any = None, **_: Any) -> Tensor:
    coarse, fine = draw("uniform", (2, count)).double()  # one float32 alone would often tie
    return (coarse + fine * 2**-24).argsort(stable=True).to(dtype or torch.int64)


def _multinomial(draw: Draw, weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    weights = weights.detach().double()
    totals = weights.sum(-1, keepdim=True)
    if replacement:
        places = draw("uniform", (*weights.shape[:-1], count)) * totals
        chosen = torch.searchsorted(weights.cumsum(-1), places, right=True)
    else:  # a race, in which each arrives after an exponential time at its own rate
        chosen = (weights / _exponential(draw, weights.float())).topk(count).indices
    return failing_unless((weights >= 0) & (totals > 0) & (totals < math.inf), chosen)


def _native_dropout(draw: Draw, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    keep = draw("uniform", x.shape) >= p
    return x * keep * (0.0 if math.isclose(p, 1) else 1 / (1 - p)), keep


def _factories(distribution: Any, by_size: Any, by_example: Any) -> dict[Any, Callable[..., Any]]:
    def sized(draw: Draw, size: Sequence[int], dtype: Any = None, **_: Any) -> Tensor:
        dtype = dtype or torch.get_default_dtype()
        return _draws_for(dtype, draw, distribution, size).to(dtype)

    def like(draw: Draw, x: Tensor, dtype: Any = None, **_: Any) -> Tensor:
        return sized(draw, x.shape, dtype or x.dtype)

    return {by_size.default: sized, by_example.default: like}


SAMPLERS: dict[Any, Callable[..., Any]] = {
    **_factories("uniform", aten.rand, aten.rand_like),
    **_factories("normal", aten.randn, aten.randn_like),
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.p: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
    aten.uniform.default: _uniform,
    aten.normal_functional.default: _normal,
    aten.exponential.default: _exponential,
    aten.normal.float_float: _normal_around,
    aten.normal.float_Tensor: _normal_around,
    aten.normal.Tensor_float: _normal_around,
    aten.normal.Tensor_Tensor: _normal_around,
    aten.randint.default: lambda draw, high, size, **options: _integers(draw, 0, high, size, **options),
    aten.randint.low: _integers,
    aten.randperm.default: _permutation,
    aten.multinomial.default: _multinomial,
    aten.native_dropout.default: _native_dropout,
}

# These write the sample into their first argument.
IN_PLACE_SAMPLERS: dict[Any, Callable[..., Any]] = {
    aten.bernoulli_.float: lambda draw, x, p=0.5, **_: _bernoulli(draw, x, p),
    aten.bernoulli_.Tensor: _bernoulli,
    aten.uniform_.default: _uniform,
    aten.normal_.default: _normal,
    aten.exponential_.default: _exponential,
}


def is_random(operator: Any) -> bool:
    # PyTorch's fused attention is tagged as random, but on the CPU it is chosen only without dropout.
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.name()
