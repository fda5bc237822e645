"""Pretrained models and large or many trainers. Run with `pytest -m slow`."""

import copy
import gc
import resource

import onnxruntime
import pytest
import torch
import transformers as hf
from torch import nn

from ort_trainer import ORTTrainer, optim
from tests.support import Lambda, classification_batches, mlp

pytestmark = pytest.mark.slow


def assert_losses_follow_pytorch(model, batches, rate):
    twin = copy.deepcopy(model)
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9))
    optimizer = torch.optim.SGD(twin.parameters(), lr=rate, momentum=0.9)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        expected = twin(**batch).loss
        expected.backward()
        optimizer.step()
        losses.append((trainer.train_step(**batch).loss.item(), expected.item()))
    actual, expected = zip(*losses, strict=True)
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual[-2] < actual[0]


def test_distilgpt2():
    name = "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()
    tokenizer = hf.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    texts = [
        ["A checkpoint is whole or absent.", "Rates fall."],
        ["The loss goes down as the steps go by, slowly."] * 3,
    ]
    batches = [dict(tokenizer(lines, padding=True, return_tensors="pt")) for lines in texts]
    for batch in batches:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_losses_follow_pytorch(model, batches * 5, 1e-4)


def test_resnet50():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    batches = [{"pixel_values": torch.randn(n, 3, 128, 128), "labels": torch.randint(1000, (n,))} for n in (6, 4)]
    assert_losses_follow_pytorch(model, batches * 5, 1e-5)


def test_weights_over_two_gigabytes(tmp_path):
    model = Lambda(lambda m, ids: m.table(ids).square().sum(), table=nn.Embedding(560_000, 1024))
    trainer, ids = ORTTrainer(model, optim_config=optim.SGDConfig(lr=0.25)), torch.tensor([0, 559_999])
    before = model.table(ids).detach()
    trainer.train_step(ids)
    torch.testing.assert_close(model.table(ids), before / 2)
    trainer.save_checkpoint(tmp_path / "big.ckpt")
    trainer.save_as_onnx(tmp_path / "big.onnx")
    trainer.train_step(ids)
    trainer.load_checkpoint(tmp_path / "big.ckpt")
    (loss,) = onnxruntime.InferenceSession(tmp_path / "big.onnx").run(None, {"input_0": ids.numpy()})
    assert loss == pytest.approx(trainer.eval_step(ids).item()) == pytest.approx(before.square().sum().item() / 4)


def resident_megabytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 1e6


def test_memory_stays_flat_over_500_trainers():
    batch, sizes = classification_batches(1, inputs=20_000)[0], []
    for index in range(500):  # each has 2.5 MB of weights, gradients and moments
        ORTTrainer(mlp(20_000), None, optim.AdamConfig(), "cross_entropy").train_step(*batch)
        if index in (99, 499):
            sizes.append(resident_megabytes())
    assert sizes[1] - sizes[0] < 50
