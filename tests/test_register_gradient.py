"""User-made rules, and the docs that are derived from the rule table."""

import re
import subprocess
import sys

import pytest
import torch

from ort_trainer import ConfigError, UnsupportedModelError, register_gradient
from ort_trainer._compile.autodiff import rules
from tests.support import ROOT, Lambda, assert_follows_pytorch

PAGE = ROOT / "docs" / "operators.md"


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


def test_the_operator_list_is_current():
    listed = subprocess.run(
        [sys.executable, ROOT / "tools" / "list_operators.py"], capture_output=True, text=True, check=True
    )
    assert "Conv" in listed.stdout
    assert listed.stdout in PAGE.read_text(), "paste the output of tools/list_operators.py into docs/operators.md"
