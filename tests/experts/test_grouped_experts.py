"""Mixtures of experts beside PyTorch, with one build for every routing."""

import copy

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import ORTTrainer, optim
from tests.backend.compiling import assert_trains_alike
from tests.bundle.bundles import Runner
from tests.experts import mixtures
from tests.experts.mixtures import Mixture, batches, language_model, texts
from tests.half.half_models import with_adapters
from tests.half.test_half_training import assert_steps_as_closely
from tests.live.twin import counted_builds
from tests.module import twins
from tests.support import Lambda, assert_follows_pytorch


@pytest.mark.parametrize(("model_type", "native"), [("mixtral", True), ("gpt_oss", False)], indirect=["native"])
def test_the_experts_of_transformers(model_type, native):
    """With the loss for their balance. Those of gpt_oss have biases, and are not stored transposed."""
    with counted_builds() as built:
        assert_follows_pytorch(language_model(model_type), texts(), options={"utils": {"native_kernels": native}})
    assert len(built) == 1


@pytest.mark.slow
def test_adapters_on_frozen_bfloat16_experts():
    assert_steps_as_closely(with_adapters(language_model("mixtral").bfloat16()), texts()[0])


def test_adapters_on_the_experts_themselves():
    """PEFT registers a parametrization in every forward, and removes it again."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    assert_follows_pytorch(peft.get_peft_model(language_model("mixtral"), config), texts())


def test_each_form_of_the_grouped_product(native):
    def forward(m, x, ends):
        rows = F.grouped_mm(x * m.gain, m.stack, offs=ends)
        columns = F.grouped_mm(m.stack.mT, rows.sin().repeat(1, 2).T, offs=ends)
        stack = F.grouped_mm(x.T, columns.T.contiguous(), offs=ends)
        return F.grouped_mm(stack, m.stack.mT).sin().mean()

    model = Lambda(forward, gain=torch.randn(8), stack=torch.randn(3, 8, 4) / 3)
    data = [(torch.randn(ends[-1], 8), torch.tensor(ends).int()) for ends in ([4, 8, 12], [0, 8, 8])]
    assert_follows_pytorch(model, data, options={"utils": {"native_kernels": native}})


def test_experts_that_are_written_by_hand():
    """An expert that is called on no rows has a gradient of zeros, so momentum and decay still move it."""
    ways = mixtures.grouped, mixtures.by_positions, mixtures.by_masks, mixtures.by_copies, mixtures.by_splitting
    model = Lambda(lambda m, x: sum(layer(x)[0] for layer in m.layers), layers=nn.ModuleList(map(Mixture, ways)))
    with counted_builds() as built:
        assert_follows_pytorch(model, batches())
    assert len(built) == 1


def test_a_router_that_starts_at_zero_trains_with_a_warning():
    model = Mixture(mixtures.grouped)
    for weight in model.router.parameters():
        nn.init.zeros_(weight)
    before = model.stacked.detach().clone()
    with pytest.warns(UserWarning, match="ranks equal values"):
        ORTTrainer(model, optim_config=optim.SGDConfig(lr=0.1)).train_step(batches()[0])
    assert (model.stacked != before).flatten(1).any(1).tolist() == [True, True, False, False]


def test_in_a_module_with_dropout_inside_the_experts():
    """The build's check compares the gradients under the same masks."""

    def script(wrap):
        model = Mixture(mixtures.grouped)
        wrapped, optimizer = wrap(model), twins.sgd(model)
        return [twins.update(optimizer, wrapped(*batch)[0]) for batch in batches()], model

    twins.assert_same_as_pytorch(script, builds=1)
    dropping = twins.ORTModule(Mixture(mixtures.by_splitting, dropout=0.5))
    (x,) = batches()[0]
    losses = [twins.update(twins.sgd(dropping), dropping(x)[0]) for _ in range(2)]
    assert losses[0] != losses[1]


def test_in_the_backend():
    """Under torch.compile, transformers calls an operator of its own."""
    torch.compiler.reset()
    assert_trains_alike(language_model("mixtral"), texts([(3, 7), (3, 7)]))


def test_an_exported_file_and_a_bundle_serve_other_routings(tmp_path):
    model = Mixture(mixtures.grouped)
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.1))
    first, *others = batches()
    trainer.train_step(first)
    trainer.export_for_inference(tmp_path / "model.onnx")
    trainer.export_training_bundle(tmp_path / "bundle")
    session, runner = onnxruntime.InferenceSession(tmp_path / "model.onnx"), Runner(tmp_path / "bundle")
    exported, twin = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for (x,) in others:
        torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), exported(x)[1])
        assert runner.step(x) == pytest.approx(twins.update(optimizer, twin(x)[0]).item(), rel=1e-5)
