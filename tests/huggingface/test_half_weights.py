"""Models in bfloat16, as `from_pretrained` gives most."""

import pytest
import torch
import transformers

from ort_trainer import huggingface
from tests.huggingface.runs import FUSED, MODULE, llama, trainer_for
from tests.live.twin import our_log


@pytest.mark.parametrize(("way", "changes"), [(FUSED, {}), (MODULE, {"label_smoothing_factor": 0.1})])
def test_the_losses_are_as_close_to_float32_as_pytorchs(tmp_path, way, changes):
    def losses(kind, dtype, name):
        trainer = trainer_for(kind, tmp_path / name, lambda: llama().bfloat16().to(dtype), "tokens", **changes)
        trainer.train()
        assert {weight.dtype for weight in trainer.model.parameters()} == {dtype}
        assert {state["exp_avg"].dtype for state in trainer.optimizer.state.values()} == {dtype}
        return torch.tensor([row["loss"] for row in trainer.state.log_history if "loss" in row])

    exact = losses(transformers.Trainer, torch.float32, "exact")
    theirs = losses(transformers.Trainer, torch.bfloat16, "theirs")
    with our_log() as log:
        ours = losses(huggingface.Trainer, torch.bfloat16, "ours")
    assert any(way in message for message in log)
    assert (ours - exact).norm() <= (theirs - exact).norm()
