"""Layers that a coin flip skips. PyTorch is told which ones a step has taken, and must then agree with it."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn

from ort_trainer import InputError, ORTModule, ORTTrainer, UnsupportedModelError
from ort_trainer._runtime import update
from tests.bundle.bundles import Runner
from tests.live.twin import counted_builds
from tests.support import Lambda, assert_identical

DEPTH = 6


class Stack(nn.Module):
    """Each layer counts its calls in a buffer of its BatchNorm."""

    def __init__(self, is_dropped, shortcut=None):
        super().__init__()
        torch.manual_seed(0)
        self.is_dropped, self.shortcut = is_dropped, shortcut
        self.stem = nn.Linear(4, 8)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 8, bias=False)) for _ in range(DEPTH)
        )

    def forward(self, x):
        x, penalty = self.stem(x), torch.zeros(())
        for index, layer in enumerate(self.layers):
            if self.training and self.is_dropped(index):
                x = self.shortcut(x) if self.shortcut else x
                continue
            x = x + layer(x)
            penalty = penalty + x.detach().mean() * x.abs().mean()
            if x.isnan().any():
                raise FloatingPointError
        return x.square().mean() + penalty

    def calls(self):
        return torch.stack([layer[0].num_batches_tracked for layer in self.layers])


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5, eps=1e-4)


def own_loop(model, wrapped=None):
    optimizer = adamw(model)

    def step(x):
        optimizer.zero_grad()
        loss = (wrapped or model)(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


STEPS = {
    "trainer": lambda model: ORTTrainer(model, optim_config=adamw(model)).train_step,
    "module": lambda model: own_loop(model, ORTModule(model)),
}


def of_tensor(_):
    return torch.rand([]) < 0.4


def of_item(index):
    return not torch.rand(1).item() <= 0.8 - index / 20


def assert_follows_its_paths(ours, our_step, steps, tolerance=1e-4):
    """Returns, for each step, which layers it has dropped."""
    theirs = Stack(None, ours.shortcut)
    their_step = own_loop(theirs)
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, check_device=False)
    paths = []
    for step in range(steps):
        x = torch.randn(8 + step % 3, 4)
        before = ours.calls()
        loss = our_step(x)
        paths.append((ours.calls() == before).tolist())
        theirs.is_dropped = paths[-1].__getitem__
        close(loss, their_step(x))
    close(ours.state_dict(), theirs.state_dict())
    return paths


@pytest.mark.parametrize(
    ("way_in", "is_dropped", "shortcut"),
    [("trainer", of_tensor, None), ("trainer", of_item, torch.tanh), ("module", of_tensor, torch.tanh)],
)
def test_one_build_takes_every_path(way_in, is_dropped, shortcut):
    ours = Stack(is_dropped, shortcut)
    with counted_builds() as built:
        paths = assert_follows_its_paths(ours, STEPS[way_in](ours), steps=25)
    assert len(built) == 1
    assert len(set(map(tuple, paths))) > 12
    assert 0.2 < torch.tensor(paths).float().mean() < 0.55


def test_windows_clipping_and_a_rate_that_varies(native):
    """Neither the step nor the update is compiled again for each path."""
    ours = Stack(lambda _: torch.rand([]) < ours.rate / 2)
    theirs = Stack(None)
    optimizer = adamw(theirs)
    options = {"batch": {"gradient_accumulation_steps": 2}, "utils": {"max_grad_norm": 0.1}}
    trainer = ORTTrainer(ours, optim_config=adamw(ours), options=options)
    with (
        counted_builds() as built,
        mock.patch.object(update, "compile_update", wraps=update.compile_update) as compiled,
    ):
        for step in range(30):
            x, before, ours.rate = torch.randn(8, 4), ours.calls(), 0.8 + step / 100
            trainer.train_step(x)
            theirs.is_dropped = (ours.calls() == before).tolist().__getitem__
            (theirs(x) / 2).backward()
            if step % 2:
                nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)
    assert len(built) == 2  # the second takes the rate as an input
    assert compiled.call_count <= 4 * 3  # four stages, for three shapes


def test_a_skipped_layer_does_not_run():
    def forward(m, x, rows):
        x = m.net(x)
        if torch.rand([]) >= 0.5:
            x = m.table(rows) + x
        return x.square().mean()

    model = Lambda(forward, net=nn.Linear(4, 4), table=nn.Embedding(3, 4))
    trainer = ORTTrainer(model, optim_config=adamw(model), options={"utils": {"seed": 0}})
    trainer.train_step(torch.randn(2, 4), torch.tensor([0, 1]))
    passed = []
    for _ in range(20):
        with contextlib.suppress(InputError):
            passed.append(trainer.train_step(torch.randn(2, 4), torch.tensor([0, 3])))  # which is out of range
            break
        trainer.train_step(torch.randn(2, 4), torch.tensor([0, 1]))
    assert passed


def test_a_resumed_run_drops_the_same_layers(tmp_path):
    first, second = Stack(of_tensor), Stack(of_tensor)
    trainers = [ORTTrainer(model, optim_config=adamw(model)) for model in (first, second)]
    x = torch.randn(8, 4)
    for _ in range(3):
        trainers[0].train_step(x)
    trainers[0].save_checkpoint(tmp_path / "run.ckpt")
    trainers[1].load_checkpoint(tmp_path / "run.ckpt")
    assert_identical(*([trainer.train_step(x) for _ in range(5)] for trainer in trainers))
    assert_identical(first.state_dict(), second.state_dict())


def test_a_bundle_drops_the_same_layers(tmp_path):
    model, x = Stack(of_tensor), torch.randn(8, 4)
    trainer = ORTTrainer(model, optim_config=torch.optim.SGD(model.parameters(), lr=0.01))
    trainer.train_step(x)
    with pytest.warns(UserWarning, match="branches on the values"), pytest.warns(UserWarning, match="decay still"):
        trainer.export_training_bundle(tmp_path / "bundle")
    runner = Runner(tmp_path / "bundle")
    for _ in range(4):
        assert runner.step(x) == pytest.approx(trainer.train_step(x).item(), rel=1e-4)


def test_a_sequence_to_sequence_model_with_layer_drop():
    """If no decoder layer runs, the encoder gets no gradient either."""
    import transformers

    sizes = {"vocab_size": 20, "d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "dropout": 0.0}
    sizes |= {f"{part}_{size}": 2 for part in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    torch.manual_seed(0)
    ours = transformers.BartForConditionalGeneration(
        transformers.BartConfig(**sizes, encoder_layerdrop=0.3, decoder_layerdrop=0.6, init_std=0.3)
    ).train()
    theirs, wrapped = copy.deepcopy(ours), ORTModule(ours)
    layers = [*ours.model.encoder.layers, *ours.model.decoder.layers]
    paths = set()
    with counted_builds() as built:
        for step in range(20):
            ids = torch.randint(3, 20, (2, 4 + step % 2))
            loss = wrapped(input_ids=ids, labels=ids).loss
            loss.backward()
            path = [float(layer.fc1.weight.grad is not None) for layer in layers]
            with mock.patch("torch.rand", side_effect=map(torch.tensor, path)):
                expected = theirs(input_ids=ids, labels=ids).loss
            expected.backward()
            results = [(x, [p.grad for p in model.parameters()]) for x, model in ((loss, ours), (expected, theirs))]
            torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
            ours.zero_grad()
            theirs.zero_grad()
            paths.add(tuple(path))
    assert len(built) == 1
    assert len(paths) > 4 and (0, 0, 0, 0) in paths


class AtMostOne(Stack):
    def forward(self, x):
        x, dropped = self.stem(x), 0
        for layer in self.layers:
            if torch.rand([]) < 0.4 and not dropped:
                dropped += 1
            else:
                x = x + layer(x)
        return x.square().mean()


def test_choices_that_depend_on_one_another_are_not_merged():
    model = AtMostOne(None)
    with pytest.raises(UnsupportedModelError, match=r"(?s)6 random choices.*onnxrt"):
        STEPS["trainer"](model)(torch.randn(8, 4))
    del model.layers[2:]
    step = STEPS["trainer"](model)
    for _ in range(30):
        before = model.calls()
        step(torch.randn(8, 4))
        assert (model.calls() - before).sum() >= 1
