"""The discrete Fourier transform as a few matrix products.

ONNX Runtime's own DFT is 10 to 100 times slower than PyTorch's, loses three digits on lengths that are not powers of
two, and is missing from CUDA and from old opsets. Products are fast everywhere, and have gradients.

A length is split into small factors, with one product for each (Cooley and Tukey). One that cannot be split, being
prime or a symbol, is a single product if it is short, and else a convolution of a length that can be (Bluestein).
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators.complex_parts import product

Size = Any  # an int or a torch.SymInt
Parts = tuple[Tensor, Any]  # real and imaginary. The second is None for zeros, or where it is not wanted

_SMALL_FACTOR = 32
_BLOCK = _SMALL_FACTOR * _SMALL_FACTOR
_MAX_UNSPLIT = 128  # up to this length, one product is quicker than two
_MAX_FACTOR = 512
_MAX_UNSPLIT_SYMBOL = 1024
# Up to this many elements, a stage's matrices include its twiddle factors, which spares six passes over the data.
_MAX_FOLDED = 1 << 20

_may_assume_round = contextvars.ContextVar("may_assume_round", default=True)


class Transform(NamedTuple):
    """Sums x[j] * exp(sign * 2 pi i * j * k / length) over j, for each k below `count`."""

    length: Size
    sign: int
    count: Size
    is_real: bool = False  # whether only the real part of the sums is wanted

    def __call__(self, x: Parts) -> Parts:
        """Transforms along the first axis. If that is shorter than the length, the missing elements are zeros."""
        others = x[0].shape[1:]
        x = each(lambda part: part.reshape(part.shape[0], math.prod(others)), x)
        factors = _factors(self.length)
        result = _by_convolution(self, x) if factors is None else _in_stages(self, x, factors)
        return each(lambda part: part.view(self.count, *others), result)


def each(function: Any, x: Parts) -> Parts:
    return function(x[0]), None if x[1] is None else function(x[1])


def _factors(length: Size) -> list[Size] | None:
    """Returns few factors of about equal size, or None if one would be too large."""
    if not isinstance(length, int):
        return _factors_of_symbol(length)
    if length <= _MAX_UNSPLIT:
        return [length]
    primes = sorted(sympy.factorint(length, multiple=True), reverse=True)
    factors = [1] * max(2, math.ceil(math.log(length, 2 * _SMALL_FACTOR)))
    for prime in primes:
        factors[factors.index(min(factors))] *= prime
    return [factor for factor in factors if factor > 1] if max(factors) <= _MAX_FACTOR else None


def _factors_of_symbol(length: torch.SymInt) -> list[Size] | None:
    """Goes by the example. Most lengths are round and never change, and for another kind the guards cause a build."""
    if (example := length.node.hint) is None:
        return None
    step = math.gcd(example, _SMALL_FACTOR if example <= _SMALL_FACTOR * _MAX_UNSPLIT else _BLOCK)
    is_round = step >= _SMALL_FACTOR and 2 * _MAX_UNSPLIT < example <= step * _MAX_FACTOR
    if is_round and _may_assume_round.get() and length % step == 0 and length <= step * _MAX_FACTOR:
        return [*(_factors(step) or ()), length // step]
    return [length] if example <= _MAX_UNSPLIT_SYMBOL and length <= _MAX_UNSPLIT_SYMBOL else None


@contextlib.contextmanager
def for_uneven_lengths() -> Iterator[None]:
    """Surrounds the trace for a file, which cannot be built again when a length is not round."""
    token = _may_assume_round.set(False)
    try:
        yield
    finally:
        _may_assume_round.reset(token)


def _known_now(*sizes: Size) -> contextlib.AbstractContextManager[Any]:
    """Makes constants of what depends on these sizes alone, unless one of them is a symbol."""
    return compat.plain_tensors() if all(isinstance(size, int) for size in sizes) else contextlib.nullcontext()


def _count_to(size: Size) -> Tensor:
    return torch.arange(size, device="cpu")


def _turns(steps: Tensor, period: Size, sign: int, dtype: torch.dtype) -> Parts:
    """Returns exp(sign * 2 pi i * steps / period). It is exactly real at half turns, or a phase of pi could flip."""
    steps = steps % period
    exact = torch.float64 if type(steps) is Tensor else dtype  # a graph may lack the kernels
    angles = (steps.double() * (2 * math.pi / period)).to(exact)
    is_complex = (steps != 0) & (steps * 2 != period)
    return angles.cos().to(dtype), (angles.sin() * (is_complex.to(exact) * sign)).to(dtype)


def _as_real_matrices(turns: Parts, takes_complex: bool, gives_complex: bool) -> Tensor:
    """Returns matrices that take real parts stacked above imaginary ones, and give each result's parts in turn."""
    cos, sin = turns
    rows = [[cos, -sin], [sin, cos]][: 1 + gives_complex]
    return torch.stack([torch.cat(row[: 1 + takes_complex], -1) for row in rows], -2).flatten(-3, -2)


def _in_stages(transform: Transform, x: Parts, factors: Sequence[Size]) -> Parts:
    """Each stage turns transforms of the length `done`, of every so-manieth element, into ones `factor` times as long.

    Their frequencies lie along the first axis, in the order in which the stages have found their digits.
    """
    given, columns = x[0].shape
    dtype = x[0].dtype
    stride = math.prod(factors[1:])
    # The first stage reads no more zeros than it must, unless that keeps its matrix from being a constant.
    taken = (given + stride - 1) // stride if type(given) is type(factors[0]) else factors[0]
    stacked = torch.cat([F.pad(part, (0, 0, 0, taken * stride - given)) for part in x if part is not None])
    done = 1
    with _known_now():
        frequencies = _count_to(1)
    for index, factor in enumerate(factors):
        is_last = index == len(factors) - 1
        read = factor if index else taken
        is_cut = is_last and type(transform.count) is type(factor)
        kept = (transform.count + done - 1) // done if is_cut else factor
        takes_complex = index > 0 or x[1] is not None
        gives_complex = not (is_last and transform.is_real)
        rest = math.prod(factors[index + 1 :]) * columns
        batch = [done] if index else []
        stacked = stacked.view(*batch, (1 + takes_complex) * read, rest)
        is_folded = not index or (isinstance(factor, int) and 4 * done * factor * factor <= _MAX_FOLDED)
        if not is_folded:
            with _known_now(done, factor):
                steps = frequencies.view(done, 1, 1) * _count_to(factor).view(factor, 1)
                twiddles = _turns(steps, done * factor, transform.sign, dtype)
            real, imaginary = stacked.split_with_sizes([factor, factor], 1)
            stacked = torch.cat(product(torch.mul, (real, imaginary), twiddles), 1)
        with _known_now(done, factor, read, kept):
            found = frequencies.view(done, 1) + _count_to(kept) * done
            steps = (found if is_folded and index else found[0]).unsqueeze(-1) * _count_to(read)
            matrices = _as_real_matrices(
                _turns(steps, done * factor, transform.sign, dtype), takes_complex, gives_complex
            )
            frequencies = found.view(-1)
        stacked = matrices @ stacked
        done = done * factor
    stages = len(factors)
    digits = stacked.view(*factors[:-1], kept, 1 + gives_complex, columns)
    ordered = digits.permute(*reversed(range(stages + 1)), stages + 1)
    real, *others = ordered.reshape(1 + gives_complex, kept * math.prod(factors[:-1]), columns).unbind()
    return each(lambda part: part.narrow(0, 0, transform.count), (real, next(iter(others), None)))


def _by_convolution(transform: Transform, x: Parts) -> Parts:
    """Uses that j * k = (j * j + k * k - (k - j) ** 2) / 2."""
    length, sign, count, is_real = transform
    given = x[0].shape[0]
    dtype = x[0].dtype
    factors = [_SMALL_FACTOR, _SMALL_FACTOR, (given + count + _BLOCK - 1) // _BLOCK]
    size = _BLOCK * factors[-1]

    def chirp(places: Tensor, sign: int) -> Parts:
        return _turns((places * places).unsqueeze(1), 2 * length, sign, dtype)

    with _known_now(length, given, count):
        before, after = chirp(_count_to(given), sign), chirp(_count_to(count), sign)
        places = _count_to(size)
        kernel = each(lambda part: part / size, chirp(torch.where(places < count, places, places - size), -sign))
        is_complex = ((_count_to(count) * 2) % length != 0).to(dtype).unsqueeze(1)
    forward = Transform(size, -1, size)
    spectra = _in_stages(forward, product(torch.mul, x, before), factors), _in_stages(forward, kernel, factors)
    convolved = _in_stages(Transform(size, 1, count), product(torch.mul, *spectra), factors)
    real, imaginary = product(torch.mul, convolved, after)
    return real, None if is_real else imaginary * is_complex if x[1] is None else imaginary
