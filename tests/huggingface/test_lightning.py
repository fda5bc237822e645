"""The guide's recipes for Lightning, beside the same ones in plain PyTorch."""

import re

import lightning as L
import pytest
import torch

from tests.support import ROOT

WITH_MODULE, FUSED = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/lightning.md").read_text(), re.DOTALL)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


@pytest.fixture
def guide(tmp_path, monkeypatch):
    """The variables of the first example, and of that example without its wrapper."""
    monkeypatch.chdir(tmp_path)
    ours, plain = {}, {}
    exec(WITH_MODULE, ours)
    exec(WITH_MODULE.replace("= ORTModule(", "= ("), plain)
    assert type(plain["model"].net) is torch.nn.Sequential
    return ours, plain


def resumed(model, loader, path, **arguments):
    L.Trainer(max_epochs=4, **QUIET, **arguments).fit(model, loader, ckpt_path=path)
    return model.state_dict()


def test_the_module_trains_and_resumes_as_pytorch_does(guide):
    ours, plain = guide
    torch.testing.assert_close(ours["model"].state_dict(), plain["model"].state_dict())
    assert ours["trainer"].callback_metrics["accuracy"] == plain["trainer"].callback_metrics["accuracy"] > 0.9

    ours["trainer"].save_checkpoint("ours.ckpt")
    plain["trainer"].save_checkpoint("plain.ckpt")
    from_plain = resumed(ours["Classifier"](), ours["loader"], "plain.ckpt")
    torch.testing.assert_close(from_plain, resumed(plain["Classifier"](), ours["loader"], "ours.ckpt"))


def test_the_fused_step_trains_and_resumes_as_pytorch_does(guide):
    ours, plain = guide
    torch.manual_seed(1)
    exec(FUSED, ours)
    torch.manual_seed(1)
    twin = plain["Classifier"]()
    trainer = L.Trainer(max_epochs=3, gradient_clip_val=1.0, **QUIET)
    trainer.fit(twin, plain["loader"])
    torch.testing.assert_close(ours["fused_model"].state_dict(), twin.state_dict())
    assert ours["fused_trainer"].global_step == trainer.global_step

    ours["fused_trainer"].save_checkpoint("fused.ckpt")
    trainer.save_checkpoint("plain.ckpt")
    expected = resumed(plain["Classifier"](), ours["loader"], "plain.ckpt", gradient_clip_val=1.0)
    torch.testing.assert_close(resumed(ours["FusedClassifier"](), ours["loader"], "fused.ckpt"), expected)
