"""Trains a character-level transformer on the help text that ships with Python."""

import re
import statistics
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ort_trainer._demo.model import CharacterModel, next_character_loss
from ort_trainer._errors import CheckpointError
from ort_trainer._trainer.trainer import ORTTrainer

# Fixed, so that a checkpoint also fits the text of another Python release.
_ALPHABET = "\n" + "".join(map(chr, range(32, 127)))
_CONTEXT, _BATCH, _REPORT_EVERY = 48, 24, 100
_PROMPT = "The return value "


def run_demo(last_step: int | None, more_steps: int, folder: Path) -> None:
    """Trains up to `last_step`, or without one for `more_steps`."""
    torch.manual_seed(0)
    model = CharacterModel(len(_ALPHABET), _CONTEXT)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.98))
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=30)
    options = {"lr_scheduler": warmup, "utils": {"max_grad_norm": 1.0}}
    trainer = ORTTrainer(model, optim_config=optimizer, loss_fn=next_character_loss, options=options)
    path = folder / "demo.ckpt"
    folder.mkdir(parents=True, exist_ok=True)
    if path.exists():
        try:
            trainer.load_checkpoint(path)
        except CheckpointError as error:
            raise CheckpointError(f"{error}\nTo start afresh, choose another folder with --dir.") from error
        click.echo(f"Resumed from step {trainer.train_step_info.step}.")
    _train(trainer, trainer.train_step_info.step + more_steps if last_step is None else last_step, path)
    click.echo(f"\nSample:\n{_sample(trainer)}\n\nCheckpoint at step {trainer.train_step_info.step}: {path}")


def _encode(text: str) -> Tensor:
    return torch.tensor([index for index in map(_ALPHABET.find, text) if index >= 0])


def _help_text() -> Tensor:
    from pydoc_data.topics import topics

    # Tables and underlines would teach the model little but long runs of one character.
    return _encode(re.sub(r"([ *=+~-])\1+", r"\1", "\n".join(dict.fromkeys(topics.values()))))


def _train(trainer: ORTTrainer, last_step: int, path: Path) -> None:
    first_step = trainer.train_step_info.step + 1
    if first_step > last_step:
        click.echo(f"Step {last_step} is already reached. Raise --steps to go on.")
        return
    windows, losses = _help_text().unfold(0, _CONTEXT + 1, 1), []
    with tqdm(total=last_step, initial=first_step - 1, unit="step", disable=None, leave=False) as bar:
        for step in range(first_step, last_step + 1):
            # The batch depends on the step alone, so a resumed run sees the same text as an unbroken one.
            batch = windows[np.random.default_rng(step).integers(len(windows), size=_BATCH)]
            loss, _ = trainer.train_step(batch[:, :-1], batch[:, 1:])
            losses.append(loss.item())
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            bar.update()
            if step in (first_step, last_step) or step % _REPORT_EVERY == 0:
                trainer.save_checkpoint(path, overwrite=True)
                bar.write(f"step {step:5d}  loss {statistics.fmean(losses[-20:]):.3f}")


def _sample(trainer: ORTTrainer, length: int = 240, temperature: float = 0.6) -> str:
    text = _encode(_PROMPT)
    for _ in range(length):
        logits = trainer.eval_step(text[None, -_CONTEXT:])[0, -1]
        text = torch.cat([text, torch.multinomial((logits / temperature).softmax(0), 1)])
    return "".join(_ALPHABET[index] for index in text.tolist())
