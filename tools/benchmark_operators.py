"""Times both passes of operators that the graph spells out, beside PyTorch's kernels, in CPU time on one thread."""

import os
import statistics
import time
from collections.abc import Callable

import click
import torch
from torch import Tensor, fft, linalg, nn

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from ort_trainer import ORTTrainer

_MEL_FILTERS = torch.rand(80, 513)


def mel_loss(waves: Tensor) -> Tensor:
    spectra = torch.stft(waves, 1024, 256, window=torch.hann_window(1024), return_complex=True)
    return (_MEL_FILTERS @ spectra.abs()).clamp(min=1e-5).log()


def long_convolution(x: Tensor) -> Tensor:
    spectra = fft.rfft(x, 2 * x.shape[-1])
    return fft.irfft(spectra[1:] * spectra[0])


def positive_definite(size: int) -> Tensor:
    root = torch.randn(size, size)
    return root @ root.T / size + torch.eye(size)


CASES: dict[str, tuple[Callable[[Tensor], Tensor], Tensor]] = {
    "Log-mel spectrogram of 16 x 16384 samples": (mel_loss, torch.randn(16, 16384)),
    "FFT convolution of 512 x 1024": (long_convolution, torch.randn(5, 128, 1024)),
    "`rfft` of 16 x 16001, a prime": (lambda x: fft.rfft(x).abs(), torch.randn(16, 16001)),
    "`cumprod` of 4096 x 128": (lambda x: x.cumprod(1), torch.rand(4096, 128) + 0.5),
    "`lgamma` of 256 x 1000": (torch.lgamma, torch.rand(256, 1000) + 0.1),
    "`cholesky` of 256 x 256": (linalg.cholesky, positive_definite(256)),
    "`inv` of 256 x 256": (linalg.inv, positive_definite(256)),
    "`svdvals` of 64 x 64": (linalg.svdvals, positive_definite(64)),
}


class Scaled(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x * self.scale).mean()


def milliseconds(*steps: Callable[[], object], seconds: float = 2.0) -> list[float]:
    """Returns each step's median CPU time. They take turns, for at least 3 rounds and about these seconds."""
    for step in steps * 2:
        step()
    rounds: list[list[float]] = []
    while len(rounds) < 3 or (len(rounds) < 30 and sum(map(sum, rounds)) < seconds):
        rounds.append(list(map(_seconds, steps)))
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def _seconds(step: Callable[[], object]) -> float:
    began = time.process_time()
    step()
    return time.process_time() - began


def row_for(title: str, model: nn.Module, x: Tensor) -> str:
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.0))
    ours, theirs = milliseconds(lambda: trainer.train_step(x), lambda: model(x).backward())
    return f"| {title} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.1f} |"


@click.command(help=__doc__)
def main() -> None:
    torch.set_num_threads(1)
    click.echo("| Operation | ort_trainer, ms | PyTorch, ms | Times as long |\n|---|---|---|---|")
    for title, (function, x) in CASES.items():
        click.echo(row_for(title, Scaled(function), x))


if __name__ == "__main__":
    main()
