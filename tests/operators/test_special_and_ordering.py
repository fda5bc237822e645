"""Special functions at their edges, and scans and ranks with ties, on other sizes than a build has seen."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import special

from tests.sweeps import assert_later_batches_agree

INF, NAN = math.inf, math.nan
SIZES = (0.0, 1e-30, 1e-8, 0.3, 0.5, 1 - 1e-6, 1.0, 1.7, 2.0, 7.5, 9.99, 10.01, 30.25, 80.5, 1e4 + 0.5, 1e20, INF)
NAMES = "gammaln digamma erfinv ndtri log_ndtr erfcx i0 i0e i1e"
SPECIAL = {
    **{name: getattr(special, name) for name in NAMES.split()},
    # Away from the poles and limits, where PyTorch gives rounding errors and NaN.
    "polygamma": lambda x: torch.polygamma(3, x.clamp(-1e5, 1e20) + 0.125),
    "i1": lambda x: special.i1(x.clamp(-1e20, 1e20)),
    "frexp": lambda x: torch.stack([part.to(x.dtype) for part in x.frexp()]),
}


def exactly(function):
    """PyTorch's float32 results are themselves off by more than the tolerance."""

    def call(x):
        has_slope = (x.abs() < 1e10) & (x != x.round().clamp(max=0))
        x = x.detach() - torch.where(has_slope, (x.detach() - x).float(), 0)
        return function(x if torch.compiler.is_exporting() else x.double()).to(x.dtype)

    return call


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-11)])
def test_special_functions(dtype, tolerance):
    edges = torch.tensor([*SIZES, *(-size for size in SIZES), NAN], dtype=dtype).unsqueeze(1)
    later = [edges, torch.randn(200, 1, dtype=dtype) * 4, torch.rand(200, 1, dtype=dtype)]
    functions = {name: exactly(function) for name, function in SPECIAL.items()}
    first = torch.rand(8, 1, dtype=dtype) * 0.8 + 0.1
    assert_later_batches_agree(functions, first, later, rtol=tolerance, atol=tolerance / 100, gradient_atol=1e-6)


def with_places(function, *args):
    def call(x):
        values, places = function(x, *args)
        return values + 100 * places

    return call


def fractional_pool(x):
    samples = torch.tensor([[[0.3, 0.9]]])
    return F.fractional_max_pool2d(x[None, None], 2, output_size=(2, 3), _random_samples=samples)


ORDERING = {
    "cumprod": lambda x: x.nan_to_num(1, 1, 1).cumprod(1) + x.detach().cumprod(0),
    "cumprod of flags": lambda x: (x > -2).cumprod(1),
    "cummax": with_places(torch.cummax, 1),
    "cummin": with_places(torch.cummin, 0),
    "median": with_places(torch.median, 1),
    "nanmedian": with_places(torch.nanmedian, 0, True),
    "median of all": lambda x: torch.stack([x.median(), x.nanmedian()]),
    # PyTorch leaves open which of equal elements these pick.
    "kthvalue": lambda x: x.kthvalue(2).values.detach(),
    "mode": lambda x: x.nan_to_num().mode(1).values.detach(),
    "search": lambda x: torch.searchsorted(x.nan_to_num().sort(1).values, x, right=True),
    "search a vector": lambda x: torch.searchsorted(torch.arange(x.shape[1]) - 2, x, out_int32=True),
    "fmax": lambda x: torch.fmax(x, x.flip(0)) + 2 * torch.fmin(x, x.flip(1)),
    "hypot": lambda x: torch.hypot(x * 1e30, x.flip(0) * 1e30) / 1e30,
    "pdist": lambda x: F.pdist(x.nan_to_num(0, 0, 0)),
    "put": lambda x: x.put(torch.tensor([1, -1, 1]), x[0, :3], accumulate=True),
    "int32 indices": lambda x: x[torch.arange(x.shape[0], dtype=torch.int32) // 2],
    "fractional pool": lambda x: fractional_pool(x.nan_to_num()),
    "overwritten": lambda x: x.clone().zero_(),
}


def test_scans_and_ranks():
    tied = functools.partial(torch.randint, -3, 4, dtype=torch.float32)
    edges = tied((6, 9))
    edges[0, 2], edges[1, 4], edges[1, 6], edges[2, 1], edges[3, 8] = NAN, NAN, NAN, INF, -INF
    later = [torch.randn(7, 40), tied((5, 12)), edges]
    assert_later_batches_agree(ORDERING, torch.randn(4, 6), later, atol=1e-6, gradient_atol=1e-5)
