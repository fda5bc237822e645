"""A small run with every source of randomness, for the tests of `fit`."""

import json
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ort_trainer import ORTTrainer, checkpoint

_DATA = torch.Generator().manual_seed(1)
INPUTS, LABELS = torch.randn(18, 6, generator=_DATA), torch.randint(3, (18,), generator=_DATA)
BATCHES = list(zip(INPUTS.split(6), LABELS.split(6), strict=True))


class Augmented(Dataset):
    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return INPUTS[index] + 0.1 * (torch.randn(6) + np.random.normal() + random.random()), LABELS[index]


def shuffled(workers=0, kind=DataLoader, **settings):
    """Five batches, of which the last is short."""
    settings = {"shuffle": "sampler" not in settings, **settings}
    return kind(Augmented(), 4, num_workers=workers, multiprocessing_context="fork" if workers else None, **settings)


def seed_all(seed):
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)


def restart(accumulation=1, seed=0):
    """Returns a new trainer of a new model, as a script that is run again makes them.

    With another seed, its weights, its dropout masks and the global generators are all wrong until a resume sets them.
    """
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    options = {
        "batch": {"gradient_accumulation_steps": accumulation},
        "lr_scheduler": torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=6),
        "debug": {"check_model_export": False},
        "device": {"threads": 1},
    }
    trainer = ORTTrainer(model, optim_config=optimizer, loss_fn="cross_entropy", options=options)
    seed_all(seed)
    return trainer


def trained_state(trainer):
    state = trainer.state_dict()
    return [state["model"], state["optimizer"], state["train_step_info"], state["resume"]["gradients"]]


def untimed(rows):
    return [{key: value for key, value in row.items() if key != "samples_per_second"} for row in rows]


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def saved_steps(folder):
    return sorted(checkpoint.load(path)["train_step_info"]["optimization_step"] for path in folder.glob("*.ckpt"))


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def interrupt_after(micro_batch, then=None):
    def on_step(info, loss):
        if then is not None:
            then(info, loss)
        if info.step == micro_batch:
            raise KeyboardInterrupt

    return on_step


class Scripted:
    """A metric whose value is given for each step, so that a test decides where the best is."""

    def __init__(self, trainer, values):
        self._info = trainer.train_step_info
        self._values = values

    def __call__(self, output, label):
        return self._values.get(self._info.optimization_step, 0.0)


class Average:
    """A moving average of the weights, and the steps of the evaluations."""

    def __init__(self, trainer):
        self._weights = trainer.optim_config.param_groups[0]["params"]
        self.state = {"weights": [torch.zeros_like(weight) for weight in self._weights], "evaluations": []}

    def on_step(self, info, loss):
        for average, weight in zip(self.state["weights"], self._weights, strict=True):
            average.lerp_(weight.detach(), 0.1)

    def on_eval(self, row):
        self.state["evaluations"].append(row["step"])
        torch.rand(1)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def early_stopping(trainer, average):
    """Arguments for a run that is best at step 4, equals that at step 8, and stops at step 10."""
    return {
        "epochs": 9,
        "eval_every": 2,
        "eval_loader": BATCHES,
        "metrics": {"score": Scripted(trainer, {2: 0.5, 4: 0.75, 6: float("nan"), 8: 0.75})},
        "monitor": "eval_score",
        "mode": "max",
        "patience": 3,
        "restore_best": True,
        "keep": 1,
        "on_step": average.on_step,
        "on_eval": average.on_eval,
        "state": {"average": average},
        "progress": False,
    }
