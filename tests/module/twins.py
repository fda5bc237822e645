"""Runs one script twice, with its models as they are and in ORTModule, and compares what it returns."""

import torch
from torch import nn

from ort_trainer import ORTModule
from tests.live.twin import counted_builds


def assert_same_as_pytorch(script, *, builds=None, options=None, tolerance=2e-5):
    """`script(wrap)` returns nested tensors. A module among them stands for its state and its gradients."""
    torch.manual_seed(0)
    expected = _plain(script(lambda module: module))
    torch.manual_seed(0)
    with counted_builds() as built:
        actual = _plain(script(lambda module: ORTModule(module, options)))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert built, "nothing ran in the runtime"
    assert builds in (None, len(built)), built


def _plain(value):
    if isinstance(value, nn.Module):
        return dict(value.state_dict()), {name: weight.grad for name, weight in value.named_parameters()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def sgd(*models):
    return torch.optim.SGD([weight for model in models for weight in model.parameters()], lr=0.05, momentum=0.5)


def tiny_llama():
    import transformers  # which the ranks' processes are spared

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, **sizes))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.first = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 3))
        self.second = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1))

    def forward(self, x):
        features = self.trunk(x)
        return self.first(features), self.second(features)
