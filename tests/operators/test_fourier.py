"""`torch.fft`, spectrograms and windows, on other lengths than a build has seen."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn

from ort_trainer import ORTTrainer, optim
from tests.support import Lambda, assert_follows_pytorch
from tests.sweeps import assert_later_batches_agree


def as_real(functions):
    def call(function, x):
        y = function(x)
        return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y

    return {name: functools.partial(call, function) for name, function in functions.items()}


def rotated(x):
    return torch.complex(x, x.flip(-1) * 0.5)


def assert_agree(functions, first, *later):
    batches = [torch.randn(shape) for shape in later]
    assert_later_batches_agree(as_real(functions), torch.randn(first), batches, atol=1e-5, gradient_atol=3e-4)


def test_every_kind_on_lengths_that_vary():
    functions = {
        "fft": lambda x: fft.fft(x, norm="ortho"),
        "ifft": lambda x: fft.ifft(rotated(x), dim=1),
        "rfft": lambda x: fft.rfft(x, n=2 * x.shape[-1], norm="forward"),
        "irfft": lambda x: fft.irfft(rotated(x), n=x.shape[-1]),
        "hfft": lambda x: fft.hfft(rotated(x), norm="ortho"),
        "ihfft": lambda x: fft.ihfft(x, n=5),
        "fftn": lambda x: fft.fftn(x, norm="ortho").real,
        "rfft2": lambda x: fft.rfft2(x, s=(16, -1), norm="ortho"),
        "irfftn": lambda x: fft.irfftn(rotated(x), dim=(2, 1)),
        "hfft2": lambda x: fft.hfft2(rotated(x), norm="forward"),
        "ihfftn": lambda x: fft.ihfftn(x, s=(2, 4)),
        "phases": lambda x: fft.rfft(x).angle().detach(),  # those of real frequencies are 0 or pi, never -pi
        "shifts": lambda x: fft.fftshift(x) + 2 * fft.ifftshift(x, dim=-1),
        "frequencies": lambda x: x * fft.fftfreq(x.shape[2], 0.1) * fft.rfftfreq(x.shape[2]).sum(),
    }
    assert_agree(functions, (2, 4, 8), (3, 5, 11), (2, 3, 14))


@pytest.mark.parametrize("lengths", [(400, 1024, 257), (1031, 2**15)], ids=["split", "long"])
@pytest.mark.slow
def test_fixed_lengths(lengths):
    functions = {}
    for n in lengths:
        functions[f"rfft {n}"] = lambda x, n=n: fft.rfft(x, n, norm="ortho")
        functions[f"irfft {n}"] = lambda x, n=n: fft.irfft(rotated(x), n, norm="ortho")
        functions[f"ifft {n}"] = lambda x, n=n: fft.ifft(rotated(x), n, norm="ortho")
    assert_agree(functions, (2, 100), (3, 90))


@pytest.mark.parametrize("lengths", [(1500, 4099, 1200), (512, 96, 4128)], ids=["uneven", "round"])
def test_long_lengths_that_vary(lengths):
    functions = {"rfft": lambda x: fft.rfft(x, norm="ortho"), "irfft": lambda x: fft.irfft(rotated(x), x.shape[1])}
    assert_agree(functions, *zip((2, 3, 2), lengths, strict=True))


@pytest.mark.slow
def test_spectrograms_and_their_inverses():
    def stft(x, size=16, hop=4, **options):
        return torch.stft(x, size, hop, **{"window": torch.hann_window(size), "return_complex": True, **options})

    hamming = torch.hamming_window(12)
    functions = {
        "plain": stft,
        "uneven": lambda x: stft(
            x, 15, 6, center=False, normalized=True, onesided=False, win_length=12, window=hamming
        ),
        "one signal": lambda x: stft(x[0], pad_mode="constant", window=None, return_complex=False),
        "every sample": lambda x: stft(x, 40, 1, normalized=True),
        "aligned": lambda x: stft(x, center=False, win_length=12, window=hamming, align_to_window=True),
        "complex": lambda x: stft(rotated(x), window=rotated(x[0, :16]), normalized=True),
        "inverse": lambda x: torch.istft(stft(x) * 1j, 16, 4, window=torch.hann_window(16), length=x.shape[1]),
        "cut inverse": lambda x: stft(x[0]).conj().istft(16, 5, 12, hamming, normalized=True),
        "complex inverse": lambda x: torch.istft(stft(rotated(x)), 16, center=False, return_complex=True),
        "dense inverse": lambda x: torch.istft(stft(x, 40, 1), 40, 1),
        "windows": lambda x: x * torch.hann_window(x.shape[1]) + torch.blackman_window(x.shape[1], periodic=False),
        "more windows": lambda x: x * torch.bartlett_window(x.shape[1], False) + torch.hamming_window(x.shape[1]),
    }
    assert_agree(functions, (2, 64), (3, 83), (2, 50))


def log_spectrum(wave):
    power = torch.stft(wave, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2
    return (power + 1).log()


def test_a_spectral_loss_on_silence():
    batches = [(torch.randn(n, 1, size), torch.randn(n, size)) for n, size in ((2, 900), (3, 1111))]
    batches[1][0][0] = 0
    loss_fn = lambda y, target: F.mse_loss(log_spectrum(y[:, 0]), log_spectrum(target))  # noqa: E731
    assert_follows_pytorch(nn.Conv1d(1, 1, 3, padding=1, bias=False), batches, loss_fn)


@pytest.mark.slow
def test_an_exported_file_takes_other_lengths_in_an_old_opset(tmp_path):
    def forward(self, x):
        return fft.irfft(fft.rfft(x) * self.gain, x.shape[1]), log_spectrum(x)

    model = Lambda(forward, gain=torch.tensor(2j))
    trainer = ORTTrainer(model, optim_config=optim.SGDConfig(), loss_fn=lambda y, target: F.mse_loss(y[0], target))
    trainer.train_step(torch.randn(2, 640), torch.randn(2, 640))
    trainer.export_for_inference(tmp_path / "model.onnx", opset=12)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    x = torch.randn(3, 777)
    for actual, expected in zip(session.run(None, {session.get_inputs()[0].name: x.numpy()}), model(x), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
