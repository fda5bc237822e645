"""What cannot be honoured gets an error or a warning."""

import subprocess
import sys

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from ort_trainer import ConfigError, _native, huggingface
from ort_trainer._graph import half_ports
from tests.huggingface.runs import FUSED, arguments, bert, train_both, trainer_for
from tests.support import ROOT


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("deepspeed", {"zero_optimization": {"stage": 2}}, "deepspeed.*torchrun"),
        ("fsdp", True, "fsdp.*torchrun"),
        ("use_liger_kernel", True, "use_liger_kernel"),
        ("bf16_full_eval", True, "bf16_full_eval.*load the model"),
        ("debug", ["underflow_overflow"], "underflow_overflow"),
        ("_n_gpu", 2, "2 GPUs in one process"),
    ],
)
def test_refused_arguments(name, value, message, tmp_path):
    args = arguments(tmp_path)
    setattr(args, name, value)  # the constructor would want the libraries or the GPUs
    with pytest.raises(ConfigError, match=message):
        huggingface.Trainer(bert(), args)


def test_another_compiler_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"'inductor'.*torch_compile_backend='onnxrt'"):
        trainer_for(huggingface.Trainer, tmp_path, torch_compile=True)


def test_bf16_on_the_cpu_gives_the_results_of_float32(tmp_path):
    def make(kind, folder):
        return trainer_for(kind, folder, bf16=kind is not transformers.Trainer, eval_strategy="epoch")

    with pytest.warns(UserWarning, match="bf16=True has no effect on the CPU"):
        train_both(tmp_path, FUSED, make)


def test_bf16_rounds_where_that_is_faster(tmp_path, monkeypatch):
    def first_loss(kind, **changes):
        trainer = trainer_for(kind, tmp_path, max_steps=1, **changes)
        trainer.train()
        AcceleratorState._reset_state(reset_partial_state=True)  # it keeps the precision
        return trainer.state.log_history[0]["loss"]

    monkeypatch.setattr(_native, "multiplies_bfloat16", lambda: True)
    monkeypatch.setattr(half_ports, "LARGE_WEIGHT", 1)
    with pytest.warns(UserWarning, match="differ from those of PyTorch's autocast"):
        ours = first_loss(huggingface.Trainer, bf16=True)
    assert 1e-5 < abs(ours - first_loss(transformers.Trainer)) < 2e-2


def test_a_missing_label_gets_the_trainers_own_error(tmp_path):
    settings = {"data_collator": lambda batch: {"input_ids": torch.ones(len(batch), 3, dtype=torch.long)}}
    with pytest.raises(ValueError, match="The model did not return a loss"):
        trainer_for(huggingface.Trainer, tmp_path, settings=settings).train()


@pytest.mark.parametrize("library", ["transformers", "accelerate"])
def test_the_error_without_the_extra(library):
    script = f"import sys; sys.modules[{library!r}] = None; import ort_trainer.huggingface"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stderr.splitlines()[-1].endswith(f"needs {library}. Run `pip install transformers accelerate`.")
