"""Fine-tunes an encoder on labelled sentences with the Hugging Face Trainer, and reports accuracy and wall time.

    python -m models.huggingface_classifier train.tsv dev.tsv --dir run

With --pytorch, it imports the Trainer from transformers instead. Nothing else differs.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import time
from pathlib import Path
from typing import Any

import click
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments, set_seed

from models.labelled_text import DataError, find_labels, read_labelled

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("train", type=FILE)
@click.argument("dev", type=FILE)
@click.option("--model", "name", default="sentence-transformers/all-MiniLM-L6-v2", help="A hub name or a folder.")
@click.option("--dir", "folder", default="huggingface-classifier", type=click.Path(file_okay=False))
@click.option("--epochs", default=1, type=click.IntRange(min=1))
@click.option("--seed", default=0)
@click.option("--pytorch", is_flag=True, help="Use the Trainer of transformers, for comparison.")
def main(train: Path, dev: Path, name: str, folder: str, epochs: int, seed: int, pytorch: bool) -> None:
    if pytorch:
        from transformers import Trainer
    else:
        from ort_trainer.huggingface import Trainer

    try:
        train_rows = read_labelled(train)
        dev_rows = read_labelled(dev)
        labels = find_labels(train_rows, dev_rows)
    except DataError as error:
        raise click.ClickException(str(error)) from error
    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(
        name, id2label=dict(enumerate(labels)), dtype=torch.float32, ignore_mismatched_sizes=True
    )

    def tokenized(rows: list[tuple[str, str]]) -> list[dict[str, Any]]:
        return [{**tokenizer(sentence, truncation=True), "label": labels.index(label)} for sentence, label in rows]

    def accuracy(result: Any) -> dict[str, float]:
        return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}

    args = TrainingArguments(
        output_dir=folder,
        num_train_epochs=epochs,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=32,
        learning_rate=1e-4,
        weight_decay=0.01,
        warmup_steps=0.1,
        eval_strategy="epoch",
        save_strategy="epoch",
        logging_steps=50,
        dataloader_pin_memory=torch.cuda.is_available(),
        seed=seed,
    )
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=tokenized(train_rows),
        eval_dataset=tokenized(dev_rows),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    started = time.perf_counter()
    trainer.train()
    click.echo(f"Trained, evaluated and saved in {time.perf_counter() - started:.1f} s")
    trainer.save_model()
    scores = [row["eval_accuracy"] for row in trainer.state.log_history if "eval_accuracy" in row]
    click.echo(f"Accuracy on {dev}: {scores[-1]:.1%}")


if __name__ == "__main__":
    main()
