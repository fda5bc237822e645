"""Builds on a size that hides faults, then holds values and gradients against PyTorch's at many others."""

import math

import torch
import torch.nn.functional as F

from tests.sweeps import assert_later_batches_agree

ROUNDING = {"atol": 2e-5, "gradient_atol": 1e-4}


def images(count, least=8, most=40):
    return [torch.randn(2, 2, *size) for size in torch.randint(least, most, (count, 2)).tolist()]


def test_arithmetic_on_sizes_is_pythons():
    numbers = {
        "ceiling": lambda n: -(-n // 8),
        "modulo": lambda n: -n % 8,
        "negative divisor": lambda n: n // -3 + n % -5,
        "share": lambda n: math.ceil(n * 0.15),
        "share rounded down": lambda n: math.floor(n * 0.7),
        "two factors": lambda n: math.ceil(n * 0.1 * 3),
        "halves": lambda n: round(n / 2),
        "root": lambda n: math.floor(n**0.5),
    }
    functions = {
        name: lambda x, number=number: torch.full((), number(x.size(1)), dtype=torch.int64)
        for name, number in numbers.items()
    }
    functions |= {
        "pad to a multiple": lambda x: F.pad(x, (0, -(-x.size(1) // 8) * 8 - x.size(1))),
        "fractional steps": lambda x: torch.arange(0, 1, 1 / x.size(1)),
        "evenly spaced places": lambda x: torch.linspace(0, x.size(1) - 1, 7).long(),
    }
    assert_later_batches_agree(functions, torch.randn(2, 32), [torch.randn(2, n) for n in range(2, 131)])


def test_resizing_reads_pytorchs_pixels():
    settings = [
        {"size": (8, 12)},
        {"size": (8, 12), "mode": "nearest-exact"},
        {"scale_factor": 1.7},
        {"size": (1, 19), "mode": "bilinear"},
        {"size": (7, 19), "mode": "bilinear", "align_corners": True},
        {"size": (7, 19), "mode": "bilinear", "antialias": True},
        {"scale_factor": 0.7, "mode": "bilinear"},
        {"size": (7, 19), "mode": "bicubic"},
        {"size": (5, 3), "mode": "area"},
    ]
    functions = {str(setting): lambda x, setting=setting: F.interpolate(x, **setting) for setting in settings}
    assert_later_batches_agree(functions, torch.randn(2, 2, 16, 24), images(40), **ROUNDING)


def test_windows_slices_and_padding():
    functions = {
        "max pool": lambda x: F.max_pool2d(x, 3, 2, 1),
        "max pool 1d": lambda x: F.max_pool1d(x[0], 2),
        "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, (3, 2)),
        "unfold": lambda x: x.unfold(3, 3, 2),
        "from the end": lambda x: x.narrow(3, -3, 3),
        "steps": lambda x: x[..., 3::4],
        "roll": lambda x: x.roll(-x.size(2), 3),
        "triangle": lambda x: x.tril(x.size(2) - 12),
        "diagonal": lambda x: x.diagonal(3, 2, 3),
        "repeat by a size": lambda x: x[:, :, :2].repeat_interleave(x.size(2), 3),
        "crop or pad": lambda x: F.pad(x, (0, 12 - x.size(3))),
        **{mode: lambda x, mode=mode: F.pad(x, (7, 2, 0, 3), mode) for mode in ("reflect", "replicate", "circular")},
    }
    tied = torch.randint(-1, 2, (2, 2, 9, 12)).float()
    assert_later_batches_agree(functions, torch.randn(2, 2, 16, 16), [*images(30), tied], **ROUNDING)


def test_selections_that_turn_out_empty():
    of_rows = {
        "sum": lambda rows: rows.sum(0),
        "mean": lambda rows: rows.mean(0),
        "mean of all": lambda rows: rows.mean(),
        "softmax": lambda rows: rows.softmax(0),
        "flatten": lambda rows: rows.flatten(1),
        "repeat": lambda rows: rows.repeat_interleave(2, 1),
        "any": lambda rows: (rows > 0).any(),
        "all": lambda rows: (rows < 0).all(),
    }
    functions = {name: lambda x, function=function: function(x[x[:, 0, 0] > 0]) for name, function in of_rows.items()}
    later = [-torch.rand(3, 4, 5), *(torch.randn(count, 4, 5) for count in (2, 2, 3, 6))]
    assert_later_batches_agree(functions, torch.rand(6, 4, 5), later, **ROUNDING)
