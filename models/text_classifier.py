"""Fine-tunes a Hugging Face encoder on labelled sentences, exports it, and scores the exported file.

    python -m models.text_classifier train.tsv dev.tsv --dir run

Stop it at any time, and the same command goes on. With --pytorch, the same recipe runs in plain PyTorch instead.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import onnxruntime
import torch
import transformers
from torch.utils.data import DataLoader

from models.labelled_text import DataError, find_labels, read_labelled
from ort_trainer import ORTTrainer, ORTTrainerError

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
MAX_GRAD_NORM = 1.0
MAX_TOKENS = 512
Predict = Callable[[dict[str, torch.Tensor]], Any]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("train", type=FILE)
@click.argument("dev", type=FILE)
@click.option("--model", "name", default="sentence-transformers/all-MiniLM-L6-v2", help="A hub name or a folder.")
@click.option("--dir", "folder", default="text-classifier", type=click.Path(file_okay=False, path_type=Path))
@click.option("--epochs", default=1, type=COUNT)
@click.option("--batch-size", default=32, type=COUNT)
@click.option("--lr", default=1e-4, type=click.FloatRange(min=0))
@click.option("--seed", default=0)
@click.option("--pytorch", is_flag=True, help="Train and score in PyTorch, for comparison. Writes nothing.")
def main(
    train: Path, dev: Path, name: str, folder: Path, epochs: int, batch_size: int, lr: float, seed: int, pytorch: bool
) -> None:
    try:
        train_rows = read_labelled(train)
        dev_rows = read_labelled(dev)
        labels = find_labels(train_rows, dev_rows)
        torch.manual_seed(seed)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, id2label=dict(enumerate(labels)), dtype=torch.float32, ignore_mismatched_sizes=True
        ).train()
        longest = min(MAX_TOKENS, tokenizer.model_max_length)

        def collate(rows: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
            sentences, names = map(list, zip(*rows, strict=True))
            tokens = tokenizer(sentences, padding=True, truncation=True, max_length=longest, return_tensors="pt")
            return {**tokens, "labels": torch.tensor([labels.index(label) for label in names])}

        order = torch.Generator().manual_seed(seed)  # so that both engines see the same batches
        dataset: Any = train_rows  # a list serves as one
        loader = DataLoader(dataset, batch_size, shuffle=True, generator=order, collate_fn=collate)
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.01, fused=True)
        steps = epochs * len(loader)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        if pytorch:
            predict = train_in_pytorch(model, optimizer, scheduler, loader, epochs)
        else:
            predict = train_and_export(model, optimizer, scheduler, loader, epochs, folder)
            tokenizer.save_pretrained(folder)
            (folder / "labels.json").write_text(json.dumps(labels))
    except (DataError, ORTTrainerError, OSError) as error:
        raise click.ClickException(str(error)) from error
    right = 0
    for start in range(0, len(dev_rows), batch_size):
        batch = collate(dev_rows[start : start + batch_size])
        expected = batch.pop("labels").numpy()
        right += int((predict(batch).argmax(1) == expected).sum())
    click.echo(f"Accuracy on {dev}: {right / len(dev_rows):.1%} ({right} of {len(dev_rows)})")


def train_and_export(model: Any, optimizer: Any, scheduler: Any, loader: Any, epochs: int, folder: Path) -> Predict:
    started = time.perf_counter()
    options = {"lr_scheduler": scheduler, "utils": {"max_grad_norm": MAX_GRAD_NORM}}
    trainer = ORTTrainer(model, optim_config=optimizer, options=options)
    trainer.fit(loader, epochs=epochs, checkpoint_dir=folder, keep=1)
    click.echo(f"Trained in {time.perf_counter() - started:.1f} s")
    trainer.export_for_inference(folder / "model.onnx")
    click.echo(f"Wrote {folder / 'model.onnx'}")
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda batch: session.run(["logits"], {name: batch[name].numpy() for name in names})[0]


def train_in_pytorch(model: Any, optimizer: Any, scheduler: Any, loader: Any, epochs: int) -> Predict:
    started = time.perf_counter()
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
            optimizer.step()
            scheduler.step()
    click.echo(f"Trained in {time.perf_counter() - started:.1f} s")
    model.eval().requires_grad_(False)
    return lambda batch: model(**batch).logits.numpy()


if __name__ == "__main__":
    main()
