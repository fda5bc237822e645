"""Runs the examples of docs/guides/migrating.md, and trains copies of their models in plain PyTorch."""

import ast
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_

from tests.support import ROOT

SETUP, *EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/migrating.md").read_text(), re.DOTALL)


def run(statements):
    """From the same seed every time, so that two runs start with the same weights and data."""
    torch.manual_seed(0)
    names = {}
    for code in (SETUP, "from ort_trainer import ORTTrainer", compile(ast.Module(statements, []), "example", "exec")):
        exec(code, names)
    return SimpleNamespace(**names)


def descend(optimizer, loss, max_norm=torch.inf):
    optimizer.zero_grad()
    loss.backward()
    clip_grad_norm_([weight for group in optimizer.param_groups for weight in group["params"]], max_norm)
    optimizer.step()
    return loss


def pytorch_loop(page):
    for first, second in zip(page.loader[::2], page.loader[1::2], strict=True):
        losses = [F.cross_entropy(page.model(x), y) for x, y in (first, second)]
        descend(page.optimizer, sum(losses) / 2, max_norm=0.1)
        page.options["lr_scheduler"].step()
    return {"loss": losses[1], "model": page.model}


def original_trainer(page):
    *decayed, bias = page.model.parameters()
    optimizer = torch.optim.AdamW([{"params": decayed, "weight_decay": 0.1}, {"params": [bias], "weight_decay": 0}])
    for share, (x, y) in zip([0, 1 / 2, 1, 5 / 6, 4 / 6, 3 / 6], page.loader, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * share
        loss = descend(optimizer, F.cross_entropy(page.model(x), y), max_norm=1.0)
    return {"loss": loss, "model": page.model}


def carried_state(page):
    optimizer, state = torch.optim.SGD(page.model.parameters(), lr=0.1), page.state
    for start in range(0, 12, 3):
        predictions, state = page.model(page.series[start : start + 3], state.detach())
        loss = descend(optimizer, F.mse_loss(predictions, page.series[start + 1 : start + 4]))
    return {"loss": loss, "state": state, "model": page.model}


def gan(page):
    generator, discriminator = page.generator, page.discriminator
    for (real, _), noise in zip(page.loader, torch.randn(6, 32, 4), strict=True):
        fake_loss = F.softplus(discriminator(generator(noise).detach())).mean()
        d_loss = descend(page.d_optimizer, F.softplus(-discriminator(real)).mean() + fake_loss)
        g_loss = descend(page.g_optimizer, F.softplus(-discriminator(generator(noise))).mean())
    return {"d_loss": d_loss, "g_loss": g_loss, "generator": generator, "discriminator": discriminator}


REFERENCES = [pytorch_loop, original_trainer, carried_state, gan]


@pytest.mark.parametrize(
    ("example", "reference"), list(zip(EXAMPLES, REFERENCES, strict=True)), ids=[f.__name__ for f in REFERENCES]
)
def test_an_example_trains_as_pytorch_does(example, reference):
    statements = ast.parse(example).body
    loop = [type(statement) for statement in statements].index(ast.For)
    trained = run(statements)
    for name, expected in reference(run(statements[:loop])).items():
        actual = getattr(trained, name)
        if isinstance(expected, torch.nn.Module):
            actual, expected = actual.state_dict(), expected.state_dict()
        torch.testing.assert_close(actual, expected)
