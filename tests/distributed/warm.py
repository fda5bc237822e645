"""Imported by the process that the ranks are forked from, so that they share the seconds that a first step costs."""

import gc
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # autograd's threads for a GPU would not survive the fork

import torch

from tests.distributed.ranks import joined_batches, noisy_model, trainer_for

torch.set_num_threads(1)  # a fork does not inherit threads
trainer_for(noisy_model()).train_step(*joined_batches(1)[0])
gc.freeze()  # or each rank's first collection would copy the whole heap
