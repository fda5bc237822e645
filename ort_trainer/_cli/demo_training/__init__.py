"""Trains a character-level transformer on the help text that ships with Python."""

import random
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ort_trainer._base.step_info import TrainStepInfo
from ort_trainer._cli.demo_training.model import CharacterModel, next_character_loss
from ort_trainer._fit import catalog
from ort_trainer._trainer import ORTTrainer

# Fixed, so that a checkpoint also fits the text of another Python release.
_ALPHABET = "\n" + "".join(map(chr, range(32, 127)))
_CONTEXT = 48
_BATCH = 24
_REPORT_EVERY = 100
_PROMPT = "The return value "


def run_demo(last_step: int | None, more_steps: int, folder: Path) -> None:
    """Trains up to `last_step`, or without one for `more_steps`."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):  # checkpoints hold all three
        seed(0)
    model = CharacterModel(len(_ALPHABET), _CONTEXT)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.98))
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=30)
    options = {"lr_scheduler": warmup, "utils": {"max_grad_norm": 1.0}}
    trainer = ORTTrainer(model, optim_config=optimizer, loss_fn=next_character_loss, options=options)
    _train(trainer, folder, last_step, more_steps)
    click.echo(f"\nSample:\n{_sample(trainer)}")
    click.echo(f"\nCheckpoint at step {trainer.train_step_info.step}: {catalog.scan(folder)[-1].parts[0]}")


def _encode(text: str) -> Tensor:
    return torch.tensor([index for index in map(_ALPHABET.find, text) if index >= 0])


def _help_text() -> Tensor:
    from pydoc_data.topics import topics

    # Tables and underlines would teach the model little but long runs of one character.
    return _encode(re.sub(r"([ *=+~-])\1+", r"\1", "\n".join(dict.fromkeys(topics.values()))))


class _Excerpts:
    """Endless batches of random excerpts. Each depends on its number alone, which is all the state there is."""

    def __init__(self, text: Tensor) -> None:
        self._windows = text.unfold(0, _CONTEXT + 1, 1)
        self._drawn = 0

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            self._drawn += 1
            batch = self._windows[np.random.default_rng(self._drawn).integers(len(self._windows), size=_BATCH)]
            yield batch[:, :-1], batch[:, 1:]

    def state_dict(self) -> dict[str, int]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._drawn = state["drawn"]


def _train(trainer: ORTTrainer, folder: Path, last_step: int | None, more_steps: int) -> None:
    excerpts = _Excerpts(_help_text())
    saved = catalog.scan(folder) if folder.is_dir() else []
    reached = saved[-1].step if saved else 0
    if last_step is None:
        last_step = reached + more_steps
    losses = []

    def report(info: TrainStepInfo, loss: float) -> None:
        losses.append(loss)
        if len(losses) == 1 or info.step == last_step or info.step % _REPORT_EVERY == 0:
            tqdm.write(f"step {info.step:5d}  loss {statistics.fmean(losses[-20:]):.3f}")

    trainer.fit(excerpts, max_steps=last_step, checkpoint_dir=folder, checkpoint_every=_REPORT_EVERY, on_step=report)
    if not losses:
        click.echo(f"Step {last_step} is already reached. Raise --steps to go on.")


def _sample(trainer: ORTTrainer, length: int = 240, temperature: float = 0.6) -> str:
    text = _encode(_PROMPT)
    for _ in range(length):
        logits = trainer.eval_step(text[None, -_CONTEXT:])[0, -1]
        text = torch.cat([text, torch.multinomial((logits / temperature).softmax(0), 1)])
    return "".join(_ALPHABET[index] for index in text.tolist())
