"""What `fit` needs to know of PyTorch. The protocols that it implements are in `_fit/protocols.py`."""

from pathlib import Path
from typing import Any

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.options import ORTTrainerOptions
from ort_trainer._fit.protocols import Board
from ort_trainer._torch.fit import batches, loaders
from ort_trainer._torch.fit.settings import TorchSettings
from ort_trainer._torch.weights import ModuleWeights


class TorchFramework:
    check_loader = staticmethod(loaders.check_loader)
    wrap_loader = staticmethod(loaders.TorchLoader)
    find_generators = staticmethod(loaders.find_generators)
    is_worker_failure = staticmethod(loaders.is_worker_failure)
    count_samples = staticmethod(batches.count_samples)
    checksum = staticmethod(batches.checksum)
    loss_in = staticmethod(batches.loss_in)

    def __init__(self, weights: ModuleWeights, optim_config: Any, loss_fn: object, options: ORTTrainerOptions) -> None:
        self.settings = TorchSettings(weights, optim_config, loss_fn, options)

    def open_board(self, folder: Path, first_step: int) -> Board:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ConfigError("TensorBoard is not installed. Run `pip install tensorboard`.") from error
        return SummaryWriter(str(folder), purge_step=first_step)
