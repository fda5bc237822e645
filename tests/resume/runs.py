"""A small run with every kind of state. As a script, it resumes each checkpoint in a folder and saves the end."""

import sys
from pathlib import Path

import torch
from torch import nn

from ort_trainer import ORTTrainer, optim

STEPS, WINDOW = 8, 3


def batches():
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(5, 6, generator=generator), torch.randint(3, (5,), generator=generator)) for _ in range(STEPS)]


def make_trainer(kind, seed, **utils):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3))
    if kind == "torch":
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    else:
        optimizer, scheduler = optim.AdamConfig(lr=0.1, lambda_coef=0.1), optim.CosineWarmupLRScheduler(10, warmup=0.0)
    options = {"batch": {"gradient_accumulation_steps": WINDOW}, "lr_scheduler": scheduler, "utils": utils}
    # The check runs the model once more at each build, which must not show in the results. One kind proves that.
    options["debug"] = {"check_model_export": kind == "config"}
    return ORTTrainer(model, None, optimizer, "cross_entropy", options)


def train(trainer, until=STEPS):
    """Goes on from the trainer's own step, and returns the losses."""
    return [trainer.train_step(batch)[0].item() for batch in batches()[trainer.train_step_info.step : until]]


if __name__ == "__main__":
    for index, path in enumerate(sorted(Path(sys.argv[1]).glob("*.ckpt"))):
        trainer = make_trainer(path.stem.split("-")[0], seed=100 + index)
        trainer.load_checkpoint(path)
        trainer.save_checkpoint(path.with_suffix(".end"), {"losses": train(trainer)})
