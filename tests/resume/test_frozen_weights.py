"""Checkpoints that hold only fingerprints of the frozen weights."""

import copy
import json

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

from ort_trainer import CheckpointError, ORTTrainer, checkpoint
from ort_trainer._cli import cli
from tests.distributed.ranks import joined_batches, run_ranks, share, trainer_for
from tests.support import assert_identical, classification_batches

SMALL = {"utils": {"save_frozen_weights": False}, "debug": {"check_model_export": False}}
HEAD = {"4.weight", "4.bias"}
BUFFERS = {"3.running_mean", "3.running_var", "3.num_batches_tracked"}


def adapted(seed=0, base_seed=0):
    """A frozen base with a tied weight and buffers, under a head that trains."""
    torch.manual_seed(base_seed)
    base = [nn.Linear(6, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.BatchNorm1d(64)]
    base[2].weight = base[1].weight
    torch.manual_seed(seed)
    return nn.Sequential(*(layer.requires_grad_(False) for layer in base), nn.Linear(64, 3))


def make(model, kind=torch.optim.AdamW, options=SMALL):
    return ORTTrainer(model, None, kind(model.parameters(), 0.01), "cross_entropy", options)


def train(trainer, batches):
    return [trainer.train_step(*batch)[0] for batch in batches]


def saved_names(trainer):
    state = trainer.state_dict()
    return {*state["model"]["full_precision"], *state["resume"]["other_tensors"]} - BUFFERS


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RAdam])
def test_the_file_is_small_and_resumes_exactly(kind, tmp_path):
    model, path, batches = adapted(), tmp_path / "run.ckpt", classification_batches(6)
    trainer = make(model, kind)
    train(trainer, batches[:3])
    trainer.save_checkpoint(path)
    assert checkpoint.load(path)["model"]["full_precision"].keys() == HEAD | BUFFERS
    assert path.stat().st_size < model[1].weight.nbytes
    assert_identical(trainer.state_dict(pytorch_format=True), model.state_dict())
    resumed = make(other := adapted(seed=1), kind, options=None)  # a load needs no option
    resumed.load_checkpoint(path)
    assert_identical(train(resumed, batches[3:]), train(trainer, batches[3:]))
    assert_identical(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model[0].bias.data[5].add_(1e-6), r"1 of 7 differ.*'0\.bias' \(other values\)"),
        (lambda model: model[0].double(), r"'0\.weight' \(float64, not float32\)"),
        (lambda model: model.__setitem__(0, nn.Linear(7, 64)), r"\[64, 7\], not \[64, 6\]"),
        (lambda model: setattr(model[2], "weight", nn.Parameter(torch.ones(64, 64))), r"'2\.weight' \(other"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_another_base_is_named_and_nothing_is_loaded(change, message, strict):
    state, model = make(adapted()).state_dict(), adapted(seed=1)
    change(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CheckpointError, match=message):
        make(model).load_state_dict(state, strict)
    assert_identical(model.state_dict(), before)


def test_a_frozen_weight_that_the_model_lacks_is_extra():
    model = adapted()
    model[0] = nn.Identity()
    with pytest.raises(CheckpointError, match=r"Extra: '0\.weight'"):
        make(model).load_state_dict(make(adapted()).state_dict())


def test_what_has_ever_trained_or_changed_is_saved_after_a_resume_too():
    model, batches = adapted(), classification_batches(2)
    trainer = make(model)
    model[0].weight.requires_grad_(True)
    train(trainer, batches)
    model[0].weight.requires_grad_(False)
    model[1].bias.data.mul_(2)
    changed = HEAD | {"0.weight", "1.bias"}
    assert saved_names(trainer) == changed
    for start in adapted(seed=1), model:
        resumed = make(start)
        resumed.load_state_dict(trainer.state_dict())
        assert saved_names(resumed) == changed
        assert_identical(start.state_dict(), model.state_dict())


def test_a_whole_checkpoint_adds_only_the_weights_that_it_changes():
    source = adapted()
    source[0].bias.data.zero_()
    trainer = make(adapted())
    trainer.load_state_dict(make(source, options=None).state_dict())
    assert saved_names(trainer) == HEAD | {"0.bias"}


def test_a_load_goes_back_to_before_a_weight_was_unfrozen():
    model, batches = adapted(), classification_batches(2)
    trainer = make(model)
    early, weights = trainer.state_dict(), copy.deepcopy(model.state_dict())
    model.requires_grad_(True)
    train(trainer, batches)
    resumed = make(other := adapted())
    other.requires_grad_(True)
    resumed.load_state_dict(trainer.state_dict())
    for each in trainer, resumed:
        each.load_state_dict(early)
        assert_identical(each.state_dict(pytorch_format=True), weights)


def test_the_option_may_be_set_until_the_first_step():
    early, late, batches = make(adapted(), options=None), make(adapted(), options=None), classification_batches(1)
    early.options.utils.save_frozen_weights = False
    for trainer in early, late:
        train(trainer, batches)
    late.options.utils.save_frozen_weights = False
    assert saved_names(early) == HEAD
    with pytest.warns(UserWarning, match="all are saved"):
        assert "0.weight" in saved_names(late)


def test_fit_keeps_a_small_folder_and_resumes_only_on_its_base(tmp_path):
    batches = classification_batches(3)

    def fit(model, folder, epochs):
        make(model).fit(batches, epochs=epochs, eval_loader=batches, checkpoint_dir=folder, restore_best=True)
        return model.state_dict()

    fit(adapted(), tmp_path / "broken", 1)
    with pytest.raises(CheckpointError, match=r"Cannot resume.*'0\.weight' \(other values\)"):
        fit(adapted(base_seed=1), tmp_path / "broken", 3)
    assert_identical(fit(adapted(seed=1), tmp_path / "broken", 3), fit(adapted(), tmp_path / "whole", 3))
    files = list((tmp_path / "broken").glob("*.ckpt"))
    assert files and all(checkpoint.load(path)["model"]["full_precision"].keys() == HEAD | BUFFERS for path in files)


def test_the_commands_say_what_is_left_out(tmp_path):
    def run(*arguments):
        return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).stdout

    model, path, out = adapted(), tmp_path / "run.ckpt", tmp_path / "adapter.safetensors"
    make(model).save_checkpoint(path)
    count = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    assert json.loads(run("inspect", path, "--json"))["frozen"] == {"tensors": 7, "elements": count, "bytes": 4 * count}
    assert f"frozen, not saved {count:,} in 7 tensors" in " ".join(run("inspect", path).split())
    assert "lacks 7 frozen weights" in run("extract", path, out)
    make(other := adapted(seed=1, base_seed=1)).load_state_dict(safetensors.torch.load_file(out), strict=False)
    assert torch.equal(other[4].weight, model[4].weight)


def test_a_bundle_is_whole(tmp_path):
    trainer = make(model := adapted())
    train(trainer, classification_batches(1))
    trainer.export_training_bundle(tmp_path / "bundle")
    make(other := adapted(seed=1, base_seed=1)).load_checkpoint(tmp_path / "bundle")
    assert_identical(other.state_dict(), model.state_dict())


def on_ranks(rank, size, folder):
    model = adapted(seed=rank, base_seed=rank)
    trainer = trainer_for(model, stage=1, **SMALL)
    for batch in joined_batches(2):
        trainer.train_step(share(batch, rank, size))
    assert saved_names(trainer) == HEAD
    trainer.save_checkpoint(folder / f"{rank}.ckpt")
    return model.state_dict()


def test_shards_leave_out_the_base_of_rank_0(tmp_path):
    weights, _ = run_ranks(2, on_ranks, tmp_path)
    make(model := adapted(seed=5)).load_checkpoint(tmp_path / "0.ckpt", tmp_path / "1.ckpt")
    assert_identical(model.state_dict(), weights)
