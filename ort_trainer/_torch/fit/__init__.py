"""What `fit` needs to know of PyTorch. The protocols that it implements are in `_fit/protocols.py`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._fit.protocols import Board
from ort_trainer._torch import state_dicts
from ort_trainer._torch.fit import batches, loaders
from ort_trainer._torch.fit.scoring import TorchScoring
from ort_trainer._torch.fit.settings import TorchSettings
from ort_trainer._torch.weights import ModuleWeights
from ort_trainer.checkpoint._load import to_torch
from ort_trainer.checkpoint._read import open_checkpoint


class TorchFramework:
    check_loader = staticmethod(loaders.check_loader)
    wrap_loader = staticmethod(loaders.TorchLoader)
    find_generators = staticmethod(loaders.find_generators)
    is_worker_failure = staticmethod(loaders.is_worker_failure)
    count_samples = staticmethod(batches.count_samples)
    checksum = staticmethod(batches.checksum)
    loss_in = staticmethod(batches.loss_in)
    load_weights = staticmethod(state_dicts.load_weights)

    def __init__(self, weights: ModuleWeights, optim_config: Any, loss_fn: object, options: ORTTrainerOptions) -> None:
        self.settings = TorchSettings(weights, optim_config, loss_fn, options)
        self.scoring = TorchScoring()

    def open_checkpoint(self, paths: Sequence[Path]) -> AbstractContextManager[Any]:
        return open_checkpoint(*paths, to_tensor=to_torch)

    def open_board(self, folder: Path, first_step: int) -> Board:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ConfigError("TensorBoard is not installed. Run `pip install tensorboard`.") from error
        return SummaryWriter(str(folder), purge_step=first_step)
