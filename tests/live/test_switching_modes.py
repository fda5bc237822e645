"""Evaluating or generating in PyTorch between steps builds again only if the model then computes something else."""

import copy
import importlib.util
import warnings

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from ort_trainer import ORTTrainer, optim
from tests.live.twin import assert_same_as_pytorch, counted_builds, net
from tests.support import classification_batches


def dropout_of(module, y, ratio):
    return F.dropout(y, p=ratio, training=module.training)


def halved_if(s, y):
    if s.training and s.ratio > 0:
        y = y / 2
    return y


def large_batches_halved(s, y):
    is_large = len(y) > 5
    return y / 2 if s.training and is_large else y


def limit_by_mode(s, y):
    return y / 2 if len(y) > (5 if s.training else 50) else y


def ratio_for_this_call(s, y):
    setattr(s, "ratio", 0.5)  # noqa: B010
    return y * (1 - (s.ratio if s.training else 0.0))


ALIKE = {
    "never read": lambda s, y: y,
    "never reached": lambda s, y: y / 2 if s.is_on and s.training else y,
    "either value": lambda s, y: y * (1 - (0.0 if not s.training else s.ratio)),
    "a child's setting": lambda s, y: y * (1 - (s.drop.p if s.training else 0.0)),
    "a second condition": halved_if,
    "a dropout module": lambda s, y: s.drop(y),
    "a dropout function": lambda s, y: dropout_of(s, y, s.ratio),
}
# The first two give the same results in both modes on the first batch.
DIFFERENT = {
    "in a limit": limit_by_mode,
    "in a variable": lambda s, y: (lambda is_training: y / 2 if is_training and len(y) > 5 else y)(s.training),
    "plainly": lambda s, y: y / 2 if s.training else y,
    "by getattr": lambda s, y: y / 2 if getattr(s, "train" + "ing") else y,
    "by vars": lambda s, y: y / 2 if vars(s)["training"] else y,
    "by a child's __dict__": lambda s, y: y / 2 if s.drop.__dict__["training"] else y,
    "in a copy": lambda s, y: y / 2 if copy.copy(s.drop).training else y,
    "by a setting of the call": ratio_for_this_call,
}


def partly_in_eval(forward):
    """The root and the dropout are in eval(), and the rest is not, as in a pretrained model with a new part."""
    model = net(forward, ratio=0.0, is_on=False, drop=nn.Dropout(0.0))
    model.training = model.drop.training = False
    return model


@pytest.mark.parametrize("name", ALIKE)
def test_modes_that_act_alike_share_a_build(name):
    def script(run):
        model = run.start(partly_in_eval(ALIKE[name]))
        run.step()
        model.train()
        run.step()
        run.step(rows=7)

    assert_same_as_pytorch(script, builds=1)


@pytest.mark.parametrize("name", DIFFERENT)
def test_modes_that_may_differ_do_not(name):
    model, (x, label) = partly_in_eval(DIFFERENT[name]), (torch.randn(7, 6), torch.randn(7, 3))
    trainer = ORTTrainer(model, None, optim.SGDConfig(lr=0.0), F.mse_loss)
    trainer.train_step(x[:4], label[:4])
    model.train()
    with counted_builds() as builds:
        trainer.train_step(x[:4], label[:4])
    assert len(builds) == 1
    torch.testing.assert_close(trainer.train_step(x, label)[1], model(x))


def test_a_mode_that_matters_on_other_sizes_only():
    def script(run):
        model = run.start(partly_in_eval(large_batches_halved))
        run.step()
        model.train()
        run.step(rows=7)
        run.step()

    assert_same_as_pytorch(script, builds=2)


@pytest.mark.parametrize("name", ["either value", "a second condition"])
@pytest.mark.parametrize("changes_first", [False, True])
def test_a_setting_can_make_the_mode_matter(name, changes_first):
    def script(run):
        model = run.start(partly_in_eval(ALIKE[name]))
        run.step()
        if changes_first:  # it is unused in these modes, and is no longer watched
            model.ratio = 0.25
            run.step()
            model.ratio = 0.0
        model.train()
        run.step()
        model.ratio = 0.5
        run.step()
        model.training = False
        run.step()

    assert_same_as_pytorch(script, builds=3)


def test_source_that_was_edited_after_its_import_is_not_believed(tmp_path):
    file = tmp_path / "edited.py"
    file.write_text("def forward(s, y):\n    return y * (2.0 if s.training else 1.0)\n")
    spec = importlib.util.spec_from_file_location("edited", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(file.read_text().replace("2.0", "1.0"))

    def script(run):
        model = run.start(partly_in_eval(module.forward))
        run.step()
        model.train()
        run.step()

    assert_same_as_pytorch(script, builds=2)


class KeepsStatistics(nn.Sequential):
    is_frozen = False

    def train(self, mode=True):
        super().train(mode)
        self[1].train(mode and not self.is_frozen)
        return self


class Scaled(nn.Linear):
    scale = 1.0

    def train(self, mode=True):
        self.scale = 2.0 if mode else 1.0
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.scale


def assert_trains_as(twin, trainer):
    x, label = classification_batches(1)[0]
    torch.testing.assert_close(trainer.train_step(x, label)[1], twin(x))


@pytest.mark.parametrize("starts_in_eval", [False, True])
def test_a_switch_by_the_step_and_one_by_the_user_share_a_build(starts_in_eval):
    model = KeepsStatistics(nn.Linear(6, 3), nn.BatchNorm1d(3)).train(not starts_in_eval)
    trainer = ORTTrainer(model, None, optim.SGDConfig(lr=0.0), F.cross_entropy)
    with counted_builds() as builds, pytest.warns(UserWarning, match="keep_eval_mode") as caught:
        for _ in range(3):
            assert_trains_as(copy.deepcopy(model).train(), trainer)
            model.train(not model.training)
        assert (len(builds), len(caught)) == (1, 1)
        model.eval().is_frozen = True  # which only train() reads
        assert_trains_as(copy.deepcopy(model).train(), trainer)


@pytest.mark.filterwarnings("ignore:The model is in eval")
def test_a_switch_that_sets_more_than_flags_is_not_taken_for_the_flags():
    model = Scaled(6, 3).eval()
    trainer = ORTTrainer(model, None, optim.SGDConfig(lr=0.0), F.cross_entropy)
    assert_trains_as(copy.deepcopy(model).train(), trainer)
    model.training = True
    assert_trains_as(model, trainer)
    trainer.rebuild()
    assert_trains_as(model, trainer)
    model.training = False
    assert_trains_as(copy.deepcopy(model).train(), trainer)


def stores_a_kind(s, y):
    if s.kind is None:
        s.kind = "squashed"
    return y.tanh() if s.kind == "squashed" else y


def stores_a_size(s, y):
    if s.kind is None:
        s.kind = len(y)
    return y / s.kind


def test_what_the_forward_itself_stores_costs_no_build():
    def script(run):
        model = run.start(net(stores_a_kind, kind=None))
        run.step()
        model(torch.ones(2, 6))
        run.step()
        model.kind = "plain"
        run.step()

    assert_same_as_pytorch(script, builds=2)


def test_a_size_that_the_forward_has_stored_is_followed():
    def script(run):
        model = run.start(net(stores_a_size, kind=None))
        run.step()
        model(torch.ones(5, 6))
        run.step(rows=7)

    assert_same_as_pytorch(script, builds=1)


SIZES = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def pretrained_llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)).eval()  # as from_pretrained returns it


def with_lora():
    config = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(pretrained_llama(), config)


@pytest.mark.parametrize("make_model", [pretrained_llama, with_lora])
def test_generating_between_steps(make_model):
    model, ids = make_model(), torch.randint(3, 30, (2, 5))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    trainer = ORTTrainer(model, None, optim.SGDConfig())
    with counted_builds() as builds, warnings.catch_warnings():
        warnings.filterwarnings("error", "The model is in eval")
        for _ in range(2):
            trainer.train_step(**batch, labels=ids)
            model.eval().generate(**batch, max_new_tokens=2, pad_token_id=0)
            model.train()
        trainer.train_step(**batch, labels=ids)
    assert len(builds) == 1


def test_evaluating_a_classifier_between_steps():
    model = hf.BertForSequenceClassification(hf.BertConfig(**SIZES))
    batch = {"input_ids": torch.randint(3, 30, (2, 5)), "labels": torch.tensor([0, 1])}
    trainer = ORTTrainer(model, None, optim.SGDConfig())
    with counted_builds() as builds:
        trainer.train_step(**batch)
        assert model.config.problem_type == "single_label_classification"  # which save_pretrained writes
        with torch.no_grad():
            model.eval()(**batch)
        model.train()
        trainer.train_step(**batch)
    assert len(builds) == 1
