"""Our trainer beside `transformers`' on a real GPU."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from ort_trainer import huggingface
from tests.huggingface.runs import FUSED, MODULE, llama, our_log, train_both, trainer_for

JOB = {"model": llama, "task": "tokens", "use_cpu": False, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}


@pytest.fixture(autouse=True)
def one_gpu(real_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # or `transformers` would use them all


@pytest.mark.parametrize(("way", "smoothing"), [(FUSED, 0.0), (MODULE, 0.1)])
def test_float32(way, smoothing, tmp_path):
    assert train_both(tmp_path, way, label_smoothing_factor=smoothing, **JOB).ours.model.device.type == "cuda"


@pytest.mark.parametrize(("way", "precision"), [(FUSED, "bf16"), (MODULE, "fp16")])
def test_16_bits_stay_near_float32(way, precision, tmp_path):
    theirs = trainer_for(transformers.Trainer, tmp_path / "theirs", **JOB)
    theirs.train()
    AcceleratorState._reset_state(reset_partial_state=True)  # it keeps the precision
    with pytest.warns(UserWarning, match="differ from those of PyTorch's autocast"):
        ours = trainer_for(huggingface.Trainer, tmp_path / "ours", **JOB, **{precision: True})
    with our_log() as log:
        ours.train()
    assert any(way in message for message in log)
    for key in ("loss", "grad_norm", "eval_loss"):
        found, expected = ([row[key] for row in one.state.log_history if key in row] for one in (ours, theirs))
        assert found == pytest.approx(expected, rel=1e-1 if key == "grad_norm" else 2e-2)
