"""The configs against their formulas in float64, and against the original's kernel tests."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

from ort_trainer import ORTTrainer, optim
from tests.support import shared_file


class Slopes(nn.Module):
    """Each input is the gradient of one weight."""

    def __init__(self, *weights):
        super().__init__()
        self.w = nn.ParameterList(torch.tensor(weight, dtype=torch.float32) for weight in weights)

    def forward(self, *slopes):
        return sum((weight * slope).sum() for weight, slope in zip(self.w, slopes, strict=True))


def update(w, g, m, v, t, s):
    m, v = s["alpha"] * m + (1 - s["alpha"]) * g, s["beta"] * v + (1 - s["beta"]) * g**2
    a, b = (1 - s["alpha"] ** t, 1 - s["beta"] ** t) if s["do_bias_correction"] else (1, 1)
    if s.get("weight_decay_mode"):
        moved = w - s["lr"] * math.sqrt(b) / a * m / (np.sqrt(v) + s["epsilon"])
        return moved * (1 - s["lr"] * s["lambda_coef"]), m, v
    d, ratio = m / a / (np.sqrt(v / b) + s["epsilon"]) + s["lambda_coef"] * w, 1
    if "ratio_min" in s and w.any() and d.any():
        ratio = np.clip(np.linalg.norm(w) / np.linalg.norm(d), s["ratio_min"], s["ratio_max"])
    return w - s["lr"] * ratio * d, m, v


GROUPS = [
    {"params": ["w.1", "w.2"], "lambda": 0.3, "max_norm_clip": 4.0},
    {"params": ["w.2"], "alpha": 0.5, "beta": 0.7, "epsilon": 0.1},
]
FORMULA_CASES = {
    "lamb": (optim.LambConfig(lr=0.1), True, 1),
    "lamb limited": (optim.LambConfig(lr=0.1, ratio_min=0.3, ratio_max=0.6, lambda_coef=0.1), False, 1),
    "lamb groups": (optim.LambConfig(GROUPS, lr=0.1, epsilon=0.01, do_bias_correction=True), True, 2),
    "adam clipped": (optim.AdamConfig(lr=0.1, epsilon=0.1, lambda_coef=1), True, 1),
    "adam groups": (optim.AdamConfig(GROUPS, lr=0.1, epsilon=0.01, lambda_coef=0.1, weight_decay_mode=1), True, 2),
}


@pytest.mark.parametrize("case", FORMULA_CASES)
def test_updates_and_clipping_follow_the_formulas(case, native):
    config, clips, window = FORMULA_CASES[case]
    random = np.random.default_rng(0)
    rows = [(w, 0, 0) for w in (random.normal(size=(3, 4)), np.zeros(5), 0.1 * random.normal(size=2))]
    settings = [config.defaults] * 3
    if config.params:  # a weight in two groups takes the last alone
        settings[1:] = [settings[0] | {"lambda_coef": 0.3, "max_norm_clip": 4.0}, settings[0] | GROUPS[1]]
    model = Slopes(*(row[0] for row in rows))
    utils = {"grad_norm_clip": clips, "native_kernels": native}
    trainer = ORTTrainer(
        model, None, config, options={"utils": utils, "batch": {"gradient_accumulation_steps": window}}
    )
    for t, size in enumerate([3, 0.05, 0.7, 10], 1):  # norms on both sides of both limits
        batches = [[np.float32(size * random.normal(size=row[0].shape)) for row in rows] for _ in range(window)]
        for slopes in batches:
            trainer.train_step(*slopes)
        gradients = [np.mean(parts, axis=0, dtype=np.float64) for parts in zip(*batches, strict=True)]
        norm = math.sqrt(sum((g**2).sum() for g in gradients))
        assert trainer.train_step_info.grad_norm == pytest.approx(norm, rel=1e-6)
        for index, (g, s) in enumerate(zip(gradients, settings, strict=True)):
            w, m, v = rows[index]
            rows[index] = update(w, g * min(1, s["max_norm_clip"] / norm) if clips else g, m, v, t, s)
            entry = trainer.state_dict()["optimizer"][f"w.{index}"]
            actual = [model.w[index].detach(), entry["Moment_1"], entry["Moment_2"]]
            np.testing.assert_allclose(actual, rows[index], rtol=1e-5, atol=1e-6)


def test_lamb_counts_for_all_weights_together_and_resumes():
    first, second = (
        ORTTrainer(Slopes([1.0, 2.0], [3.0]), None, optim.LambConfig(do_bias_correction=True)) for _ in "ab"
    )
    slopes = torch.tensor([0.5, -1.0]), torch.tensor([2.0])
    assert first.state_dict()["optimizer"]["shared_optimizer_state"]["Step"].tolist() == [1]
    first.train_step(*slopes)
    second.load_state_dict(first.state_dict())
    for trainer in (first, second):
        trainer.train_step(*slopes)
    state = second.state_dict()
    np.testing.assert_equal(state, first.state_dict())
    assert state["optimizer"]["shared_optimizer_state"]["Step"].tolist() == [3]
    assert state["optimizer"]["w.0"].keys() == {"Moment_1", "Moment_2"}


def test_lamb_leaves_alone_an_element_without_a_finite_direction():
    model = Slopes([3.0, 4.0])
    ORTTrainer(model, None, optim.LambConfig(lr=0.1, epsilon=0.0)).train_step(torch.tensor([0.0, 0.5]))
    assert model.w[0].tolist() == pytest.approx([3.0, 4.0 - 0.1 * 5])


def test_the_originals_kernel_vectors():
    vectors = json.loads(shared_file("original/old-models/optimizer_vectors.json").read_text())
    assert len(vectors) == 8
    for vector in vectors:
        kind = optim.AdamConfig if vector["optimizer"] == "adam" else optim.LambConfig
        config = kind(**{key: vector[key] for key in kind().defaults if key in vector})
        clips = "global_norm" in vector
        if clips:  # that kernel was handed a norm other than the gradient's: keep their ratio
            config.max_norm_clip *= math.hypot(*vector["g"]) / vector["global_norm"]
        model = Slopes(vector["w"])
        trainer = ORTTrainer(model, None, config, options={"utils": {"grad_norm_clip": clips}})
        state = trainer.state_dict()
        entry = state["optimizer"]["w.0"]
        entry["Moment_1"][:], entry["Moment_2"][:] = vector["m1"], vector["m2"]
        if kind is optim.AdamConfig:  # the Lamb vector is a first update
            entry["Update_Count"][0] = vector["t"]
        trainer.load_state_dict(state)
        trainer.train_step(torch.tensor(vector["g"]))
        entry = trainer.state_dict()["optimizer"]["w.0"]
        actual = [model.w[0].detach(), entry["Moment_1"], entry["Moment_2"]]
        expected = [vector[key] for key in ("w_new", "m1_new", "m2_new")]
        # The clipping vector was computed in float16.
        np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-4 if clips else 1e-4, err_msg=vector["name"])
