"""Optimizers that have no graph and make their own update, beside the same ones in a PyTorch loop."""

import copy
import inspect
import json
import logging
import threading

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn
from torch.optim import lr_scheduler

from ort_trainer import CheckpointError, ConfigError, ORTTrainer, optim
from ort_trainer._cli import cli
from tests.eager_optimizers import Halved, Hoarder, Lookahead, Optimistic
from tests.support import assert_identical, classification_batches


def hooked(weights):
    def double(*_):
        weights[0].grad *= 2

    optimizer = torch.optim.SGD(weights, 0.1, 0.9)
    optimizer.register_step_pre_hook(double)
    return optimizer


def hugging_face_adafactor(weights):
    from transformers.optimization import Adafactor

    return Adafactor(weights)  # its rate is None


REFUSED = ("Optimizer", "LBFGS", "SparseAdam")
IN_PYTORCH = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and name not in REFUSED
}
OPTIMIZERS = {
    **{name: lambda weights, kind=kind: kind(weights, lr=0.02) for name, kind in IN_PYTORCH.items()},
    "subclass": lambda weights: Halved(weights, 0.02),
    "keeps .grad": Optimistic,
    "wrapper": lambda weights: Lookahead(torch.optim.Adam(weights, 0.02)),
    "any state": Hoarder,
    "hooks": hooked,
    "transformers": hugging_face_adafactor,
}


def make(name, seed=0):
    """Only matrices, for Muon. The optimizer also holds a frozen weight."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False), nn.Linear(8, 3, False))
    model[2].requires_grad_(False)
    optimizer = OPTIMIZERS[name](list(model.parameters()))
    return model, optimizer, None if name == "transformers" else lr_scheduler.StepLR(optimizer, 2, 0.7)


def trainer_for(model, optimizer, scheduler=None, window=2):
    options = {
        "batch": {"gradient_accumulation_steps": window},
        "utils": {"max_grad_norm": 0.3},
        "lr_scheduler": scheduler,
        "debug": {"check_model_export": False},
    }
    return ORTTrainer(model, None, optimizer, "cross_entropy", options)


def train(trainer, batches):
    return [trainer.train_step(*batch)[0] for batch in batches]


def test_the_list_has_the_newer_optimizers():
    assert {"Muon", "Adafactor", "RAdam", "ASGD", "Rprop"} <= IN_PYTORCH.keys()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_follows_pytorch_and_resumes_exactly(name, tmp_path):
    (model, *rest), (twin, optimizer, scheduler) = make(name), make(name)
    trainer, batches = trainer_for(model, *rest), classification_batches(14)
    trainer.save_checkpoint(tmp_path / "start.ckpt")
    losses = train(trainer, batches[:9])
    trainer.save_checkpoint(tmp_path / "middle.ckpt")
    losses += train(trainer, batches[9:])
    end = trainer.state_dict()

    for index, (x, y) in enumerate(batches):
        (F.cross_entropy(twin(x), y) / 2).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
            optimizer.step()
            twin.zero_grad()
            if scheduler:
                scheduler.step()
    tolerance = 1e-3 if name == "Muon" else 1e-5  # it orthogonalizes in bfloat16
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-5, atol=tolerance)
    assert all(weight.grad is None for weight in model.parameters())

    for resumed, file, start in (trainer_for(*make(name, seed=1)), "middle", 9), (trainer, "start", 0):
        resumed.load_checkpoint(tmp_path / f"{file}.ckpt")
        assert_identical(train(resumed, batches[start:]), losses[start:])
        assert_identical(resumed.state_dict()["model"], end["model"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_weights_of_other_types_get_gradients_of_their_own(dtype, tmp_path):
    def run():
        model, optimizer, _ = make("keeps .grad")
        return model.to(dtype), optimizer, trainer_for(model, optimizer)

    batches = [(x.to(dtype), y) for x, y in classification_batches(6)]
    (model, optimizer, trainer), (other, _, resumed) = run(), run()
    train(trainer, batches[:3])
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    resumed.load_checkpoint(tmp_path / "run.ckpt")
    for each in trainer, resumed:
        train(each, batches[3:])
    assert optimizer.state[model[0].weight]["last"].dtype == model[0].weight.dtype == dtype
    assert all(map(torch.equal, model.parameters(), other.parameters()))


def test_the_log_says_who_updates(caplog):
    with caplog.at_level(logging.INFO, "ort_trainer"):
        trainer_for(*make("AdamW"))
        assert "own update" not in caplog.text
        trainer_for(*make("RAdam"))
    assert "RAdam has no graph" in caplog.text and "own update" in caplog.text


@pytest.mark.parametrize("schedule", ["one cycle", "warm-up"])
def test_an_update_has_its_own_rate_and_momentum(schedule):
    seen = []
    model, *_ = make("SGD")
    optimizer = torch.optim.NAdam(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(
        lambda o, *_: seen.append((o.param_groups[0]["lr"], o.param_groups[0]["betas"][0]))
    )
    if schedule == "one cycle":
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        expected = [(0.004, 0.95), (0.052, 0.9), (0.1, 0.85)]
    else:
        scheduler = optim.LinearWarmupLRScheduler(8, warmup=0.5)
        expected = [(0.0, 0.9), (0.025, 0.9), (0.05, 0.9)]
    train(trainer_for(model, optimizer, scheduler, window=1), classification_batches(3))
    assert seen == list(map(pytest.approx, expected))


def test_a_non_finite_window_reaches_neither_optimizer_nor_scheduler():
    model, optimizer, scheduler = make("any state")
    trainer, ((x, y), *batches) = trainer_for(model, optimizer, scheduler), classification_batches(4)
    with pytest.warns(RuntimeWarning, match="non-finite"):
        train(trainer, [(x * torch.nan, y), *batches])
    trainer.train_step(x, y)
    trainer.flush()
    assert (optimizer.calls, scheduler.last_epoch, trainer.train_step_info.optimization_step) == (2, 2, 2)


def test_the_users_gradients_are_neither_applied_nor_lost():
    model, optimizer, _ = make("keeps .grad")
    frozen, stale = model[2].weight.clone(), torch.ones(8, 8)
    model[2].weight.grad = stale
    train(trainer_for(model, optimizer), classification_batches(2))
    assert torch.equal(model[2].weight, frozen) and model[2].weight.grad is stale


def test_an_error_of_the_step_is_the_users_own_and_the_step_can_be_repeated():
    model, optimizer, scheduler = make("RAdam")
    trainer, batches = trainer_for(model, optimizer, scheduler), classification_batches(2)
    trainer.train_step(*batches[0])
    before = trainer.state_dict()
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError, match="ORTModule"):
        trainer.train_step(*batches[1])
    assert_identical(trainer.state_dict(), before)
    trainer.train_step(*batches[1])
    assert trainer.train_step_info.optimization_step == 1


@pytest.mark.parametrize("name", ["Adafactor", "any state", "transformers"])
def test_fit_resumes_exactly(name, tmp_path):
    batches = classification_batches(6)

    def fit(folder, steps, seed):
        model, *rest = make(name, seed)
        trainer_for(model, *rest).fit(batches, max_steps=steps, eval_loader=batches[:1], checkpoint_dir=folder)
        return model.state_dict()

    fit(tmp_path / "broken", 4, seed=0)
    assert_identical(fit(tmp_path / "broken", 8, seed=1), fit(tmp_path / "whole", 8, seed=0))


@pytest.mark.parametrize("name", ["NAdam", "any state"])
def test_a_reset_gives_a_new_optimizer(name):
    trainer, new, batches = trainer_for(*make(name)), trainer_for(*make(name, seed=1)), classification_batches(6)
    train(trainer, batches)
    state = trainer.state_dict()
    for each in trainer, new:
        each.load_state_dict(state, restore_optimizer=False)
    assert_identical(train(trainer, batches), train(new, batches))


def test_the_place_among_the_ranks_is_not_loaded():
    (_, saving, _), (_, loading, _) = first, second = make("any state"), make("any state")
    saving.rank, loading.rank = 0, 1
    trainer_for(*second).load_state_dict(trainer_for(*first).state_dict())
    assert loading.rank == 1


def test_the_rate_belongs_to_the_schedule():
    trainer = trainer_for(*make("any state"))
    train(trainer, classification_batches(6))
    model, *_ = make("any state")
    optimizer = Hoarder(model.parameters(), lr=0.5)
    trainer_for(model, optimizer).load_state_dict(trainer.state_dict(), restore_lr=False)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["ticks"]) == (0.5, 3)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda weights: torch.optim.Adam(weights), "that of Lookahead"),
        (lambda weights: Lookahead(torch.optim.NAdam(weights)), "wraps NAdam"),
        (lambda weights: Lookahead(torch.optim.Adam(weights[:2])), "Extra: '3.weight'"),
        (lambda weights: Lookahead(torch.optim.Adam([{"params": [x]} for x in weights])), "1 parameter groups, not 3"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, message):
    trainer = trainer_for(*make("wrapper"))
    train(trainer, classification_batches(2))
    model, *_ = make("SGD", seed=1)
    loading = trainer_for(model, other(list(model.parameters())))
    before = loading.state_dict()
    with pytest.raises(CheckpointError, match=message):
        loading.load_state_dict(trainer.state_dict())
    assert_identical(loading.state_dict(), before)
    with pytest.raises(CheckpointError, match="cannot reset"):
        trainer.load_state_dict(trainer.state_dict(), restore_optimizer=False)


def test_what_no_file_can_hold_is_named_and_the_rest_is_saved(tmp_path):
    model, optimizer, _ = make("RAdam")
    trainer = trainer_for(model, optimizer)
    optimizer.state[model[0].weight]["lock"] = threading.Lock()
    with pytest.warns(UserWarning, match=r"state\.0\.weight\.lock"):
        trainer.save_checkpoint(tmp_path / "run.ckpt")
    trainer.load_checkpoint(tmp_path / "run.ckpt")
    with pytest.raises(CheckpointError, match=r"could not be saved.*restore_optimizer=False"):
        trainer_for(*make("RAdam")[:2]).load_checkpoint(tmp_path / "run.ckpt")


def test_a_state_dict_is_a_copy_and_the_inspector_reads_the_file(tmp_path):
    trainer, batches = trainer_for(*make("Adafactor")), classification_batches(2)
    train(trainer, batches)
    state = trainer.state_dict()
    kept = copy.deepcopy(state)
    trainer.load_state_dict(state)
    train(trainer, batches)
    assert_identical(state, kept)
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    summary = json.loads(CliRunner().invoke(cli, ["inspect", str(tmp_path / "run.ckpt"), "--json", "--tensors"]).stdout)
    assert summary["optimizer"] == "torch.optim.Adafactor"
    assert summary["optimizer_state"]["elements"] == (1 + 8 + 6) + (1 + 3 + 8)
    assert {tensor["name"]: tensor["shape"] for tensor in summary["tensors"]}["optimizer/0.weight/row_var"] == [8, 1]


@pytest.mark.parametrize(("name", "way_out"), [("LBFGS", "ORTModule"), ("SparseAdam", "Use torch.optim.Adam")])
def test_those_that_need_more_than_dense_gradients_are_refused(name, way_out):
    model, *_ = make("SGD")
    with pytest.raises(ConfigError, match=f"{name}.*{way_out}"):
        trainer_for(model, getattr(torch.optim, name)(model.parameters()))


def test_a_bundle_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="RAdam makes its own"):
        trainer_for(*make("RAdam")).export_training_bundle(tmp_path / "bundle")
    assert not list(tmp_path.iterdir())
