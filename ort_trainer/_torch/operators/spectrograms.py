"""The short-time Fourier transform, its inverse, and windows. They hold for any length of the signal."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.operators.complex_parts import joined, parts, product
from ort_trainer._torch.operators.dft import Size, each
from ort_trainer._torch.operators.fourier import along_first_axis

aten = torch.ops.aten

# Up to this many hops in a frame, frames are cut and added up in slices, which is far quicker than by index.
_MAX_HOPS = 32
_LEAST_ENVELOPE = 1e-11  # below which PyTorch's istft raises


def _places(count: Size, size: int, hop: int) -> Tensor:
    return (torch.arange(count).unsqueeze(1) * hop + torch.arange(size)).view(-1)


def _frames(signal: Tensor, size: int, hop: int) -> Tensor:
    """Goes from [batch, time] to [batch, frames, size]."""
    batch, length = signal.shape
    compat.assume(length >= size, lambda: "a signal is shorter than n_fft")
    count = (length - size) // hop + 1
    hops = -(-size // hop)
    if hops > _MAX_HOPS:
        return signal.index_select(1, _places(count, size, hop)).view(batch, count, size)
    rows = count + hops - 1
    blocks = F.pad(signal, (0, hop)).narrow(1, 0, rows * hop).view(batch, rows, hop)
    return torch.cat([blocks.narrow(1, index, count) for index in range(hops)], 2).narrow(2, 0, size)


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Adds up the frames where they came from. The result may end in zeros that no frame covers."""
    batch, count, size = frames.shape
    hops = -(-size // hop)
    length = (count + hops - 1) * hop
    if hops > _MAX_HOPS:
        return frames.new_zeros(batch, length).index_add(1, _places(count, size, hop), frames.flatten(1))
    pieces = F.pad(frames, (0, hops * hop - size)).split(hop, 2)
    shifted = (F.pad(piece, (0, 0, index, hops - 1 - index)) for index, piece in enumerate(pieces))
    return functools.reduce(torch.add, shifted).view(batch, length)


def _whole_window(window: Tensor | None, length: int | None, n_fft: int, dtype: torch.dtype) -> Tensor:
    window = torch.ones(length or n_fft, dtype=dtype.to_real()) if window is None else window
    compat.assume(window.shape[0] == (length or n_fft), lambda: "the window's length is not win_length")
    missing = n_fft - (length or n_fft)
    return F.pad(window, (missing // 2, missing - missing // 2))


def _stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """`torch.stft` has padded the signal by now, if it centres the frames."""
    window = _whole_window(window, win_length, n_fft, x.dtype)
    is_complex = x.is_complex() or window.is_complex()
    signal = x if x.dim() == 2 else x.unsqueeze(0)
    if align_to_window:
        signal = F.pad(signal, [(n_fft - (win_length or n_fft)) // 2] * 2)
    frames = each(lambda part: _frames(part, n_fft, hop_length or n_fft // 4), parts(signal))
    frames = product(torch.mul, frames, parts(window / math.sqrt(n_fft) if normalized else window))
    is_halved = not is_complex if onesided is None else onesided
    by_time = each(lambda part: part.permute(2, 0, 1), frames)
    spectra = joined(*along_first_axis(by_time, n_fft, -1, "input" if is_halved else "neither")).transpose(0, 1)
    spectra = spectra if x.dim() == 2 else spectra.squeeze(0)
    return spectra if (is_complex if return_complex is None else return_complex) else torch.view_as_real(spectra)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size = None,
    return_complex: bool = False,
) -> Tensor:
    hop = hop_length or n_fft // 4
    window = _whole_window(window, win_length, n_fft, input.dtype)
    spectra = (input if input.dim() == 3 else input.unsqueeze(0)).transpose(0, 1)
    bins, _, count = spectra.shape
    is_halved = bins != n_fft if onesided is None else onesided
    compat.assume(bins == (n_fft // 2 + 1 if is_halved else n_fft), lambda: "the frequencies do not fit n_fft")
    real, imaginary = along_first_axis(parts(spectra), n_fft, 1, "neither" if return_complex else "output")
    frames = (joined(real, imaginary) if return_complex else real).permute(1, 2, 0)
    signal = _overlapped(frames * (window / (math.sqrt(n_fft) if normalized else n_fft)), hop)
    envelope = _overlapped((window * window).expand(1, count, n_fft), hop)
    start = n_fft // 2 if center else 0
    covered = n_fft + hop * (count - 1) - start
    kept = covered - start if length is None else torch.sym_min(length, covered)
    signal, envelope = (whole.narrow(1, start, kept) for whole in (signal, envelope))
    signal = signal / envelope.masked_fill(envelope.abs() < _LEAST_ENVELOPE, math.nan)
    if length is not None:
        signal = F.pad(signal, (0, length - kept)).view(signal.shape[0], length)
    return signal if input.dim() == 3 else signal.squeeze(0)


def _window(shape: Callable[..., Tensor], function: Any, window_length: Size, *args: Any, **options: Any) -> Tensor:
    """`shape` gives the window's height from the position, which goes from -1 to 1."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    settings = {name: x for name, x in options.items() if name in ("periodic", "alpha", "beta")}
    if isinstance(window_length, int):
        with compat.plain_tensors():
            return function(window_length, *args, **settings, dtype=dtype, device="cpu")
    is_periodic = settings.pop("periodic", args[0] if args else True)
    span = torch.sym_max(window_length - 1 + is_periodic, 1)
    places = (torch.arange(window_length) * 2 - span).to(dtype) / span
    is_single = torch.scalar_tensor(window_length, dtype=torch.int64) == 1
    return shape(places, *args[1:], **settings).masked_fill(is_single, 1)


def _raised_cosine(places: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha + beta * (places * math.pi).cos()


def _kaiser(places: Tensor, beta: float = 12.0) -> Tensor:
    return ((1 - places * places).sqrt() * beta).i0() / places.new_full((), beta).i0()


_WINDOWS: dict[Any, Callable[..., Tensor]] = {
    torch.hann_window: lambda places: _raised_cosine(places, 0.5, 0.5),
    torch.hamming_window: _raised_cosine,
    torch.blackman_window: lambda places: _raised_cosine(places, 0.42, 0.5) + 0.08 * (places * 2 * math.pi).cos(),
    torch.bartlett_window: lambda places: 1 - places.abs(),
    torch.kaiser_window: _kaiser,
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.stft.default: _stft, aten.istft.default: _istft}

# Their operators take no symbol for a length.
REWRITES: dict[Any, Callable[..., Any]] = {
    torch.istft: _istft,
    Tensor.istft: _istft,
    **{function: functools.partial(_window, shape, function) for function, shape in _WINDOWS.items()},
}
