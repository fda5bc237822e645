"""Promises of the trainer that depend on the device, and that ordinary steps do not try."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from ort_trainer._base.errors import InputError
from ort_trainer._cli.self_check.trials import Finding
from ort_trainer._trainer import ORTTrainer

_WORDS = 20
_LENGTH = 16
_CLASSES = 4


def for_device(device: torch.device) -> dict[str, Callable[[torch.device], Finding]]:
    checks: dict[str, Callable[[torch.device], Finding]]
    checks = {"resume": resume, "bad index": bad_index, "empty selection": empty_selection}
    if device.type == "cuda":
        checks["stream order"] = stream_order
    return checks


def resume(device: torch.device) -> Finding:
    """Resumes a run with dropout, and with many terms for each embedding row, which a GPU must add in order."""
    first, second = (_word_trainer(device) for _ in range(2))
    batches = [_words() for _ in range(8)]
    for batch in batches[:4]:
        first.train_step(batch)
    with tempfile.TemporaryDirectory() as folder:
        first.save_checkpoint(Path(folder, "check.ckpt"))
        second.load_checkpoint(Path(folder, "check.ckpt"))
    unbroken, resumed = (
        torch.cat([trainer.train_step(batch)[1].cpu() for batch in batches[4:]]) for trainer in (first, second)
    )
    if torch.equal(unbroken, resumed):
        return Finding(True, "a run goes on from its checkpoint bit for bit")
    return Finding(False, f"after a checkpoint, outputs differ by {(unbroken - resumed).abs().max():.0e}")


def bad_index(device: torch.device) -> Finding:
    trainer = _word_trainer(device)
    (words, labels) = _words()
    trainer.train_step(words, labels)
    try:
        trainer.train_step(words + _WORDS, labels)
    except InputError:
        loss = trainer.train_step(words, labels)[0].cpu()
        return Finding(bool(loss.isfinite()), f"it is refused, and training goes on with a loss of {loss:.3g}")
    return Finding(False, "a token beyond the embedding's rows was trained on")


def empty_selection(device: torch.device) -> Finding:
    model = _SelectedSum(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = ORTTrainer(model, optim_config=optimizer, options={"device": {"id": str(device)}})
    x = torch.randn(6, 8)
    trainer.train_step(x, torch.ones(6, dtype=torch.bool))
    before = model.weight.detach().cpu().clone()
    loss = trainer.train_step(x, torch.zeros(6, dtype=torch.bool)).item()
    change = (model.weight.detach().cpu() - before).norm().item()
    return Finding(loss == 0 and change == 0, f"a sum of nothing is {loss:g}, and moves the weights by {change:g}")


def stream_order(device: torch.device) -> Finding:
    """Evaluates a batch that PyTorch has yet to write. The runtime has a stream of its own, and has to wait."""
    trainer = _word_trainer(device)
    words = _words()[0].to(device)
    expected = trainer.eval_step(words).cpu()
    late = torch.zeros_like(words)
    large = torch.ones(4096, 4096, device=device)
    torch.cuda.synchronize(device)
    for _ in range(20):
        large @ large
    if torch.equal(trainer.eval_step(late.add_(words)).cpu(), expected):
        return Finding(True, "a step waits for the work that makes its batch")
    return Finding(False, "a step read its batch before PyTorch had written it")


def _word_trainer(device: torch.device) -> ORTTrainer:
    model = nn.Sequential(nn.Embedding(_WORDS, 8), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8 * _LENGTH, _CLASSES))
    options = {"device": {"id": str(device)}, "debug": {"deterministic_compute": True}}
    return ORTTrainer(model, None, torch.optim.AdamW(model.parameters()), "cross_entropy", options)


def _words() -> tuple[Tensor, Tensor]:
    return torch.randint(_WORDS, (512, _LENGTH)), torch.randint(_CLASSES, (512,))


class _SelectedSum(nn.Linear):
    def forward(self, x: Tensor, keep: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[keep].sum()
