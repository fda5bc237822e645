"""Imported by the process that the ranks are forked from, so that they share the seconds that a first step costs."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch

from ort_trainer import ORTTrainer, optim
from tests.support import classification_batches, mlp

torch.set_num_threads(1)  # a fork does not inherit threads
ORTTrainer(mlp(), None, optim.SGDConfig(), "cross_entropy").train_step(*classification_batches(1)[0])
