"""What a forward asks of its tensors in Python gets the answer that it gets in PyTorch."""

import copy

import pytest
import torch
from torch import nn

from ort_trainer import ORTTrainer
from tests.support import Lambda, assert_follows_pytorch
from tests.sweeps import assert_later_batches_agree


def compiled(body):
    """pytest would rewrite an `assert` in this file."""
    namespace = {"torch": torch}
    exec(compile(f"def function(x):\n    {body}\n    return x * 2", "model.py", "exec"), namespace)
    return namespace["function"]


def test_assertions_on_data_pass():
    bodies = (
        "assert x.abs().max().item() < 100",
        "assert (x == x).all(), 'NaN'",
        "assert not x.isnan().any()",
        "assert x.min().item() > -100 and x.max().item() < 100",
    )
    assert_later_batches_agree({body: compiled(body) for body in bodies}, torch.randn(3, 4), [torch.randn(2, 5)])


def test_a_branch_on_data_is_no_assertion():
    function = compiled("assert (x := x if x.sum() > 0 else -x).dim()")
    model = Lambda(lambda m, x: function(x * m.scale).sum(), scale=torch.ones(4))
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters()))
    assert [trainer.eval_step(torch.full((3, 4), value)) for value in (1.0, -2.0)] == [24, 48]


def test_questions_and_indices():
    def count(x):
        return (x[0] > -100).sum()

    def written(x):
        y = x + 0
        y[:, x.shape[1] - 1] = x[:, 0]
        y[0, x[0].argmax()] = 1.0
        y[..., : count(x) - 2] = 0.5
        return y

    functions = {
        "writes at symbols": written,
        "leaf": lambda x: x * x.is_leaf + x * 2 * x.detach().is_leaf + x * 4 * (x.grad_fn is None),
        "constant": lambda x: x * int(torch.tensor(3) * 2) * float(torch.ones(2).numpy().sum()),
        "list": lambda x: x * x.detach()[0, :2].tolist()[1],
        "largest": lambda x: x / max(x.abs().max().item(), 1.0) + x / max(1, x.abs().sum()),
        "least size": lambda x: x[:, : min(x.shape[1], 4)],
        "slice to a count": lambda x: x[..., : count(x) - 1],
        "row by a tensor": lambda x: x[None, :, x[0].argmax()],
        "tensor of sizes": lambda x: x * torch.tensor([x.shape[0], x.shape[1]]).sum(),
        "one mask twice": lambda x: x[(mask := x > 0)] * x.sin()[mask],
        "copies": lambda x: x * copy.deepcopy(x.detach()) * nn.Parameter(torch.ones(()), requires_grad=False),
        "vmap": torch.vmap(lambda row: row * row.sum()),
    }
    later = [torch.randn(2, 3), torch.randn(1, 7)]
    assert_later_batches_agree(functions, torch.randn(3, 5), later, atol=1e-5, gradient_atol=1e-4)


@pytest.mark.parametrize("rows", [(4, 1, 3), (1, 4, 1)])
def test_one_build_serves_a_batch_of_one_row(rows):
    functions = {
        "product": lambda x: x @ x.mT,
        "einsum": lambda x: torch.einsum("bld,bmd->blm", x, x),
        "attention": lambda x: nn.functional.scaled_dot_product_attention(x, x, x, x @ x.mT > -1),
        "reshape": lambda x: x.transpose(0, 1).contiguous().view(x.shape[1], -1).reshape(-1, 2),
        "mask": lambda x: x * (x > 0)[torch.arange(x.shape[0])[:, None], torch.arange(x.shape[1])],
        "windows": lambda x: nn.functional.unfold(x[:, None], 2),
        "sorted": lambda x: x.sort(1).values.cumsum(1).flip(2),
    }
    first, *later = (torch.randn(count, 3, 4) for count in rows)
    assert_later_batches_agree(functions, first, later, atol=1e-5, gradient_atol=1e-4)


def test_a_library_that_goes_by_the_module_of_a_class_and_code_from_exec():
    namespace = {"torch": torch}
    exec("def squashed(x): return globals()[type(x).__module__].tanh(x)", namespace)
    model = Lambda(lambda self, x: namespace["squashed"](x * self.weight).sum(), weight=torch.ones(3))
    assert_follows_pytorch(model, [(torch.randn(3),)])


def test_a_forward_that_fails_only_when_it_is_told_of_the_trace():
    def forward(m, x, mask=None):
        if mask is None and not torch.compiler.is_compiling():  # as in Switch Transformers
            mask = torch.ones(x.shape[0])
        return (m.linear(x) * mask[:, None]).square().mean()

    assert_follows_pytorch(Lambda(forward, linear=nn.Linear(3, 2)), [(torch.randn(n, 3),) for n in (4, 2)])
