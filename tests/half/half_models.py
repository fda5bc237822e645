"""Models to run in 16 bits, and the measure by which their results are judged."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Lambda

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_key_value_heads=2, tie_word_embeddings=True, initializer_range=0.1
    )
    config.use_cache = False
    return transformers.LlamaForCausalLM(config)


def with_adapters(model):
    """They are float32, whatever the model's type."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def text(rows=4, length=9):
    ids = torch.randint(40, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def convolutional():
    def forward(self, x, y):
        logits = self.net(x)
        return F.cross_entropy(logits, y, label_smoothing=0.1), logits

    layers = nn.Conv2d(2, 6, 3, bias=False), nn.BatchNorm2d(6), nn.GELU(), nn.Flatten(), nn.Linear(96, 5)
    return Lambda(forward, net=nn.Sequential(*layers))


def images(dtype, rows=8):
    return {"x": torch.randn(rows, 2, 6, 6).to(dtype), "y": torch.randint(5, (rows,))}


def in_float32(model, batch):
    """Returns the twins of a model and a batch, with the same values."""
    return copy.deepcopy(model).float(), {name: x.float() if x.is_floating_point() else x for name, x in batch.items()}


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def assert_as_close(ours, theirs, exact):
    """Takes three lists of tensors. Ours have the types of PyTorch's, and are no further from the exact ones."""

    def distance(tensors):
        return torch.cat([(x.double() - y).flatten() for x, y in zip(tensors, exact, strict=True)]).norm()

    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    assert distance(ours) <= distance(theirs)
