"""Gradient rules that a user adds."""

import re

import pytest
import torch

from ort_trainer import ConfigError, UnsupportedModelError, register_gradient
from ort_trainer._compile.autodiff import rules
from tests.support import ROOT, Lambda, assert_follows_pytorch

PAGE = ROOT / "docs" / "reference" / "operators.md"

pytestmark = pytest.mark.usefixtures("determinants_without_rule")


@pytest.fixture(autouse=True)
def restored_table():
    before = dict(rules.RULES)
    yield
    rules.RULES.clear()
    rules.RULES.update(before)


def train_on_determinants():
    model = Lambda(lambda m, x: torch.linalg.det(x @ m.weight).square().mean(), weight=torch.randn(2, 2))
    assert_follows_pytorch(model, [(torch.randn(size, 2, 2),) for size in (3, 5)])


def test_the_documented_rule_fills_the_gap():
    with pytest.raises(UnsupportedModelError, match=r"(?s)rule for Det.*register_gradient"):
        train_on_determinants()
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    exec(example, {})
    train_on_determinants()


def test_a_rule_must_return_a_list():
    register_gradient("Det")(lambda op, node, grad: grad)
    with pytest.raises(ConfigError, match="one item for each input"):
        train_on_determinants()
