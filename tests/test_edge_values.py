"""Builds on ordinary numbers, then holds values and gradients against PyTorch's where formulas tend to break."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from tests.sweeps import assert_later_batches_agree

INF, NAN = math.inf, math.nan


def with_both_signs(*sizes):
    return [*sizes, *(-size for size in sizes)]


def column(values, dtype=None):
    return torch.tensor(values, dtype=dtype).unsqueeze(1)


def pairs(values, dtype=None):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2)


def by_name(owner, names):
    return {name: getattr(owner, name) for name in names.split()}


def on_columns(functions):
    return {name: lambda x, function=function: function(*x.unbind(1)) for name, function in functions.items()}


def ordinary(width):
    return torch.rand(8, width) * 0.8 + 0.1


def of_any_size(count, width):
    return torch.randn(count, width) * 10 ** torch.randint(-8, 2, (count, width)).float()


FINITE = with_both_signs(
    0.0, 1e-30, 1e-8, 1e-3, 0.5, 1 - 1e-6, 1.0, 1.5, 2.5, 3.0, 6.0, 20.0, 88.0, 104.0, 2.0**24, 1e20
)
EDGES = [*FINITE, INF, -INF, NAN]
FEW = with_both_signs(0.0, 1e-4, 0.1, 1.0, 2.0, 3.0, 120.0, INF)
WHOLE = with_both_signs(0, 1, 2, 7, 63, 64, 2**24 + 1, 2**31 + 1, 2**53 + 1, 2**62 + 3)


def test_elementary_functions():
    functions = {
        **by_name(torch, "abs acos asin asinh atan atanh cos sin tan cosh sinh tanh erf erfc exp exp2 expm1 log log1p"),
        **by_name(torch, "log2 log10 sqrt rsqrt reciprocal sigmoid logit round floor ceil nan_to_num isfinite isinf"),
        "bounded logit": lambda x: x.logit(1e-3),
        **{f"power {power}": lambda x, power=power: x**power for power in (0, 0.5, 1.5, 3, -2)},
        "value of power -0.5": lambda x: x.detach() ** -0.5,
        "clamp": lambda x: x.clamp(-1, 1),
        "clamp below": lambda x: x.clamp(min=0),
        "clamp above": lambda x: x.clamp_max(1),
    }
    assert_later_batches_agree(functions, ordinary(1), [column(EDGES), of_any_size(300, 1)])


def test_activations():
    functions = {
        **by_name(F, "relu relu6 leaky_relu elu selu celu gelu silu mish softplus logsigmoid softsign tanhshrink"),
        **by_name(F, "hardtanh hardsigmoid hardswish hardshrink softshrink"),
        "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
        "sharp softplus": lambda x: F.softplus(x, 2, 5),
    }
    # ELU and GELU subtract from 1, so they are good to its last digits only. PyTorch's own GELU is off by 5e-7.
    assert_later_batches_agree(functions, ordinary(1), [column(FINITE), of_any_size(300, 1)], atol=1e-6)


def test_fake_quantization_passes_gradients_within_its_range():
    scales, zero_points = torch.tensor([0.1, 0.03]), torch.tensor([3, -20], dtype=torch.int32)
    functions = {
        "by numbers": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
        "by tensors": lambda x: torch.fake_quantize_per_tensor_affine(x, scales[0], zero_points[0], 0, 255),
        "by channel": lambda x: torch.fake_quantize_per_channel_affine(x, scales, zero_points, 1, -128, 127),
    }
    # PyTorch's export fixes the sizes of these operators.
    assert_later_batches_agree(functions, torch.rand(300, 2), [torch.randn(300, 2) * 5, of_any_size(300, 2)])


def test_functions_of_two_numbers():
    functions = {
        **by_name(torch, "div pow remainder fmod atan2 maximum minimum logaddexp isclose"),
        "xlogy": lambda a, b: a.xlogy(b.abs()),
        "floor": lambda a, b: a.div(b, rounding_mode="floor"),
        "trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
        "heaviside": lambda a, b: a.detach().heaviside(b.detach()),
    }
    finite = [value for value in FEW if math.isfinite(value)]
    assert_later_batches_agree(on_columns(functions), ordinary(2), [pairs(finite), torch.randn(300, 2) * 5])


def test_clamping_between_tensors():
    functions = {
        "below": lambda a, b: a.clamp(min=b),
        "above": lambda a, b: a.clamp(max=b),
        "between bounds that may meet or cross": lambda a, b: a.clamp(b, -b),
        "between two numbers": lambda a, b: a.clamp(b[0], b[1]),
        "above one number": lambda a, b: a.clamp(min=b[0]),
    }
    later = [pairs([*FEW, NAN])]
    for low, high in (-1.0, 1.0), (1.0, 1.0), (2.0, -1.0), (NAN, 1.0):
        later.append(torch.tensor([[5.0, low], [-5.0, high], *([value, 0.0] for value in FEW)]))
    assert_later_batches_agree(on_columns(functions), ordinary(2), later)


def test_losses_with_labels_that_are_missing_or_infinite():
    functions = {
        "absolute": lambda a, b: F.l1_loss(a, b, reduction="none"),
        "huber": lambda a, b: F.huber_loss(a, b, reduction="none", delta=2.0),
        "smooth": lambda a, b: F.smooth_l1_loss(a, b, reduction="none", beta=0.1),
        "sharp": lambda a, b: F.smooth_l1_loss(a, b, reduction="none", beta=0.0),
        "ranking": lambda a, b: F.margin_ranking_loss(a, b, torch.ones_like(a), reduction="none"),
        "norm": lambda a, b: torch.stack([a, b]).norm(1, 0),
    }
    assert_later_batches_agree(on_columns(functions), ordinary(2), [pairs([*FEW, NAN])])


def test_reductions_over_ties_and_masked_elements():
    reductions = by_name(
        Tensor, "sum mean amax amin argmax argmin logsumexp softmax log_softmax cumsum var std all any"
    )
    functions = {name: lambda x, reduce=reduce: reduce(x, 1) for name, reduce in reductions.items()}
    functions |= {
        "max": lambda x: x.max(1).values,
        "sort": lambda x: x.sort(1).values,
        "norm": lambda x: x.norm(dim=1),
        "normalize": F.normalize,
        "cross entropy": lambda x: F.cross_entropy(x, torch.ones_like(x[:, 0]).long(), reduction="none"),
        "addmv": lambda x: x[:, 0].addmv(torch.ones_like(x), torch.ones(2), beta=0),
        "baddbmm": lambda x: x[None].baddbmm(torch.ones_like(x)[None], torch.ones(1, 2, 2), beta=0),
    }
    masked = pairs([value for value in FEW if value != INF])
    assert_later_batches_agree(functions, ordinary(2), [masked], atol=1e-7, gradient_atol=1e-5)


def test_a_nan_spreads_wherever_the_docs_make_no_exception():
    functions = {
        **by_name(F, "relu relu6 leaky_relu gelu silu mish softplus logsigmoid hardtanh hardsigmoid"),
        **{name: lambda x, name=name: getattr(x, name)(1) for name in ("sum", "prod", "logsumexp", "softmax", "var")},
        "maximum": lambda x: x[:, 0].maximum(x[:, 1]),
        "top": lambda x: x.topk(1).values,
        "sort": lambda x: x.sort(1).values,
    }
    later = [pairs([1.0, -2.0, NAN])]
    assert_later_batches_agree(functions, ordinary(2), later, atol=1e-6, gradient_atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_integers_keep_every_digit(dtype):
    functions = on_columns({
        **by_name(Tensor, "add mul maximum gt eq bitwise_xor bitwise_left_shift bitwise_right_shift"),
        "floor": lambda a, b: a // (b | 1),
        "trunc": lambda a, b: a.div(b | 1, rounding_mode="trunc"),
        "remainder": lambda a, b: a % (b | 1),
        "fmod": lambda a, b: a.fmod(b | 1),
        "shifts": lambda a, b: (a << 1) ^ (b >> 2),
        "cube": lambda a, b: a**3,
        "power": lambda a, b: a ** (b % 200),
        "clamp": lambda a, b: a.clamp(min=3),
    })  # fmt: skip
    functions |= {"sum": lambda x: x.sum(1), "cumsum": lambda x: x.cumsum(1), "amax": lambda x: x.amax(1)}
    later = [pairs(WHOLE).to(dtype), torch.randint(-(2**62), 2**62, (300, 2)).to(dtype)]
    assert_later_batches_agree(functions, torch.randint(1, 9, (8, 2), dtype=dtype), later)
