"""Trains LoRA on a language model in the type that it is loaded in, and reports its loss on held-out sentences.

    python -m models.lora_language_model train.tsv dev.tsv

The files have a sentence and a label on each line, and only the sentences are used. With --pytorch, the same
adapters train on the same batches in a plain PyTorch loop.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import random
import time
from pathlib import Path
from typing import Any

import click
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from models.labelled_text import DataError, read_labelled
from ort_trainer import ORTTrainer

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
BATCH_SIZE = 8
HELD_OUT = 64  # sentences
IGNORED = -100

Batch = dict[str, torch.Tensor]


class PyTorchLoop:
    """The trainer's two steps in PyTorch."""

    def __init__(self, model: torch.nn.Module, optim_config: torch.optim.Optimizer) -> None:
        self._model = model
        self._optimizer = optim_config

    def train_step(self, **batch: torch.Tensor) -> None:
        self._model.train()(**batch).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def eval_step(self, **batch: torch.Tensor) -> Any:
        return self._model.eval()(**batch)


def batches_of(sentences: list[str], tokenizer: Any) -> list[Batch]:
    batches = []
    for start in range(0, len(sentences), BATCH_SIZE):
        texts = sentences[start : start + BATCH_SIZE]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        batches.append({**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)})
    return batches


def loss_per_token(trainer: ORTTrainer | PyTorchLoop, batches: list[Batch]) -> float:
    counts = [int((batch["labels"][:, 1:] != IGNORED).sum()) for batch in batches]
    losses = [trainer.eval_step(**batch).loss.item() for batch in batches]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("train", type=FILE)
@click.argument("dev", type=FILE)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub name or a folder.")
@click.option("--steps", default=40, type=click.IntRange(min=1))
@click.option("--seed", default=0)
@click.option("--save", type=click.Path(file_okay=False), help="A folder for the adapters.")
@click.option("--pytorch", is_flag=True, help="Train in PyTorch, for comparison.")
def main(train: Path, dev: Path, name: str, steps: int, seed: int, save: str | None, pytorch: bool) -> None:
    try:
        sentences, held_out = ([sentence for sentence, _ in read_labelled(path)] for path in (train, dev))
    except DataError as error:
        raise click.ClickException(str(error)) from error
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    draws = random.Random(seed)
    dev_batches = batches_of(draws.sample(held_out, min(HELD_OUT, len(held_out))), tokenizer)
    train_batches = batches_of(draws.choices(sentences, k=steps * BATCH_SIZE), tokenizer)

    base = AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    click.echo(f"{name} is {base.dtype}")
    torch.manual_seed(seed)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM")).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    trainer = PyTorchLoop(model, optimizer) if pytorch else ORTTrainer(model, optim_config=optimizer)

    started = time.perf_counter()
    click.echo(f"step 0: held-out loss {loss_per_token(trainer, dev_batches):.4f}")
    for step, batch in enumerate(train_batches, 1):
        trainer.train_step(**batch)
        if step % 10 == 0 or step == steps:
            click.echo(f"step {step}: held-out loss {loss_per_token(trainer, dev_batches):.4f}")
    click.echo(f"Trained and evaluated in {time.perf_counter() - started:.1f} s")
    if save is not None:
        model.save_pretrained(save)


if __name__ == "__main__":
    main()
