"""Small models whose graphs have many nodes, which makes them slow to build. They are used as real_workloads.py is."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

from models.real_workloads import Workload, images


class CellLoop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(32, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, sequences: Tensor, labels: Tensor) -> dict[str, Tensor]:
        state = None
        for position in range(sequences.shape[1]):
            state = self.cell(sequences[:, position], state)
        assert state is not None
        logits = self.head(state[0])
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def swin_small() -> Workload:
    """Two stages of two blocks, of which every second shifts its windows."""
    config = hf.SwinConfig(image_size=64, embed_dim=32, depths=[2, 2], num_heads=[2, 4], window_size=4, num_labels=10)
    return hf.SwinForImageClassification(config), images(4, 64)


def lstm_cell_loop() -> Workload:
    """A Python loop of 40 steps."""
    return CellLoop(), [{"sequences": torch.randn(8, 40, 32), "labels": torch.randint(10, (8,))} for _ in range(2)]


WORKLOADS: dict[str, Callable[[], Workload]] = {build.__name__: build for build in (swin_small, lstm_cell_loop)}
