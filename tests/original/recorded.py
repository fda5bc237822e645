"""The models and settings of the runs in tests/data/original."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ORTTrainer, ORTTrainerOptions, optim
from tests.support import ROOT

DATA = ROOT / "tests" / "data" / "original"
CASES = json.loads((DATA / "cases.json").read_text())


class MLP(nn.Module):
    loss_fn = staticmethod(lambda prediction, y: F.cross_entropy(prediction, y))
    shapes = (["batch", 12], ["batch"], ["batch", 10])

    def __init__(self):
        super().__init__()
        self.fc1, self.norm, self.fc2 = nn.Linear(12, 24), nn.LayerNorm(24), nn.Linear(24, 10)

    def forward(self, x):
        return self.fc2(self.norm(torch.tanh(self.fc1(x))))


class Residual(nn.Module):
    loss_fn = staticmethod(lambda prediction, y: ((prediction - y) ** 2).mean())
    shapes = (["batch", 10], ["batch", 9], ["batch", 9])

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(10))
        self.inp, self.mid, self.out = nn.Linear(10, 16), nn.Linear(16, 16), nn.Linear(16, 9)

    def forward(self, x):
        h = self.inp(x - self.shift)
        return self.out(h + torch.sigmoid(self.mid(h)))


def load_run(case):
    with np.load(DATA / f"{case}.npz") as file:
        return dict(file)


def section(run, prefix):
    return {key.removeprefix(f"{prefix}/"): value for key, value in run.items() if key.startswith(f"{prefix}/")}


def batch(run, index):
    return torch.from_numpy(run["x"][index]), torch.from_numpy(run["y"][index])


def make_trainer(case):
    """A model with random weights and its trainer, set up as a user of the original would."""
    settings = CASES[case]
    model = {"mlp": MLP, "residual": Residual}[settings["architecture"]]()
    x, y, prediction = model.shapes
    desc = {"inputs": [("x", x), ("y", y)], "outputs": [("loss", [], True), ("prediction", prediction)]}
    schedule = settings["lr_scheduler"]
    options = {
        "device": {"id": "cpu"},
        "batch": {"gradient_accumulation_steps": settings["gradient_accumulation_steps"]},
        "lr_scheduler": schedule and getattr(optim.lr_scheduler, schedule["name"])(**schedule["args"]),
        "utils": {key: settings[key] for key in ("frozen_weights", "grad_norm_clip")},
    }
    config = getattr(optim, settings["optimizer"])(**settings["optimizer_args"])
    return model, ORTTrainer(model, desc, config, model.loss_fn, ORTTrainerOptions(options))
