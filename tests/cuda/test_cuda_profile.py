"""A profile on a GPU, where the device rewrites the graph again as it opens a session."""

import torch

from ort_trainer import ORTTrainer
from tests.support import assert_identical, classification_batches, mlp


def test_a_profile_names_the_modules_and_changes_nothing(gpu):
    model = mlp()
    options = {"device": {"id": gpu.device}}
    trainer = ORTTrainer(model, None, torch.optim.Adam(model.parameters()), "cross_entropy", options)
    (batch,) = classification_batches(1)
    trainer.train_step(*batch)
    before = trainer.state_dict()
    assert {"0", "1", "2", "(loss_fn)", "(update)"} <= trainer.profile(*batch).by_module().keys()
    assert_identical(trainer.state_dict(), before)
