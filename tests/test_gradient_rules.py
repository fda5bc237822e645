"""Every gradient rule against PyTorch autograd."""

import numpy as np
import pytest
import torch

from ort_trainer import UnsupportedModelError
from ort_trainer._compile.autodiff import RULES
from tests.gradient_harness import assert_matches_autograd, gradients
from tests.gradient_rows import ROWS


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.rule)
def test_rule_matches_autograd(case, dynamic, native):
    assert_matches_autograd(case, dynamic, native)


def test_every_rule_has_a_row():
    # These have no standard form. tests/native compares them with the nodes that they replace.
    assert {case.rule for case in ROWS} == set(RULES) - {"Normalize", "PixelSample", "Distances"}


def test_exact_masks_stop_an_infinite_gradient():
    x = torch.tensor([-1.0, 0.0, 4.0])
    _, gradient = gradients("t = Relu(a) y = Sqrt(t)", [x], x, torch.ones(3), exact_masks=True)
    np.testing.assert_array_equal(gradient, [0, 0, 0.25])


def test_all_missing_rules_are_reported_together():
    x = torch.ones(2, 2, 2)
    with pytest.raises(UnsupportedModelError, match=r"(?s)rule for Hardmax.*rule for GlobalLpPool"):
        gradients("t = GlobalLpPool(a) y = Hardmax(t)", [x], x[..., :1], x[..., :1])
