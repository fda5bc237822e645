"""Models with large layers, whose products run in bfloat16 where the processor gains from it."""

import copy

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ORTModule, ORTTrainer, _native
from tests.half.half_models import assert_as_close, gradients
from tests.half.test_half_module import assert_runs_as_closely, each_way_in, run
from tests.half.test_half_training import assert_steps_as_closely, momentum_sgd
from tests.support import Lambda, unavailable

WIDTH = 256


@pytest.fixture(autouse=True)
def processor_with_bfloat16(monkeypatch):
    """On any other, the kernels' portable form gives the same numbers."""
    if _native.library_path() is None:
        unavailable("the native kernels were not compiled")
    monkeypatch.setattr(_native, "multiplies_bfloat16", lambda: True)


def with_a_float32_head():
    def forward(self, x, y):
        hidden = x + self.second(F.gelu(self.first(x)))
        logits = F.linear(hidden.float(), self.head.float())
        return F.cross_entropy(logits, y), logits

    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("first", "second")}
    return Lambda(forward, **layers, head=torch.randn(WIDTH, WIDTH) / 16)


def batch(dtype=torch.bfloat16):
    return {"x": torch.randn(24, WIDTH).to(dtype), "y": torch.randint(WIDTH, (24,))}


@pytest.mark.parametrize("has_instructions", [True, False])
def test_products_round_where_pytorchs_do_and_read_the_weights_as_they_are(tmp_path, monkeypatch, has_instructions):
    monkeypatch.setattr(_native, "multiplies_bfloat16", lambda: has_instructions)
    path = tmp_path / "step.onnx"
    options = {"debug": {"graph_save_paths": {"model_with_training_graph_path": str(path)}}}
    assert_steps_as_closely(with_a_float32_head().bfloat16(), batch(), options)
    graph = ir.load(path).graph
    products = [node for node in graph if "bfloat16" in node.attributes]
    assert sum(node.attributes["bfloat16"].value for node in products) == (5 if has_instructions else 0)
    assert all(node.attributes["keeps_sums"].value == has_instructions for node in products)
    weights = [value for value in graph.inputs if value.shape == (WIDTH, WIDTH)]
    assert len(weights) == 3
    assert not [node for weight in weights for node in weight.consumers() if node.op_type == "Cast"]


@each_way_in
def test_the_other_ways_in_round_too(wrap):
    def forward(self, x):
        y = F.linear(x + self.nudge, self.weight) - x
        return y.sum(), y

    # In float32, the nudge would come through.
    model = Lambda(forward, weight=torch.eye(WIDTH), nudge=torch.full((WIDTH,), 2.0**-10)).bfloat16()
    assert not wrap(model)(torch.ones(3, WIDTH).bfloat16())[1].any()
    assert_runs_as_closely(with_a_float32_head().bfloat16(), batch(), wrap)


@pytest.mark.filterwarnings("error:On the CPU")
def test_a_float32_module_follows_autocast():
    model, given = with_a_float32_head(), batch(torch.float32)
    exact, theirs = (run(copy.deepcopy(model), given, autocast=autocast)[1] for autocast in (False, True))
    ours = run(model, given, ORTModule, autocast=True)[1]
    assert_as_close(ours, [2 * grad - true for grad, true in zip(theirs, exact, strict=True)], exact)
    assert all(torch.equal(grad, grad.bfloat16().float()) for grad in gradients(model) if grad.dim() == 2)


def test_an_edit_of_a_frozen_weight_counts_at_once():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)).bfloat16()
    trainer = ORTTrainer(model, optim_config=momentum_sgd(model), loss_fn="cross_entropy")
    x, y = batch().values()
    assert trainer.train_step(x, y)[1].any()
    model[1].weight.data.zero_()
    assert not trainer.train_step(x, y)[1].any()
