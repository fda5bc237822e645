"""Runs that the fused step cannot take, beside `transformers.Trainer`."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import TrainerCallback

from ort_trainer import huggingface
from tests.huggingface.runs import (
    FUSED,
    MODULE,
    Branching,
    BranchingInNumpy,
    Products,
    accuracy,
    assert_same_data,
    bert,
    llama,
    rows,
    t5,
    train_both,
    trainer_for,
)

KINDS = huggingface.Trainer, transformers.Trainer


def subclasses(mixin):
    return [type(mixin.__name__, (mixin, kind), {}) for kind in KINDS]


class Gradients(TrainerCallback):
    """Keeps a gradient, and halves it."""

    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.seen.append(model.classifier.weight.grad.clone())
        model.classifier.weight.grad /= 2


def test_a_callback_that_reads_gradients_comes_and_goes(tmp_path):
    class Switch(TrainerCallback):
        def __init__(self, trainer):
            self.trainer = trainer
            self.gradients = Gradients()

        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                self.trainer.add_callback(self.gradients)
            if state.global_step == 3:
                self.trainer.remove_callback(self.gradients)

    def make(kind, folder):
        trainer = trainer_for(kind, folder, gradient_accumulation_steps=4)
        switches.append(Switch(trainer))
        trainer.add_callback(switches[-1])
        return trainer

    switches = []
    pair = train_both(tmp_path, FUSED, make)
    assert len(pair.ways) == 3
    assert pair.ways[1].startswith(MODULE) and "Gradients.on_pre_optimizer_step" in pair.ways[1]
    assert len(switches[0].gradients.seen) == 2
    assert_same_data(*(switch.gradients.seen for switch in switches))


def test_label_smoothing_of_a_language_model(tmp_path):
    """The trainer shifts the labels only if it knows the model's class."""
    changes = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 4, "eval_strategy": "epoch"}
    train_both(tmp_path, "smooths the labels", model=llama, task="tokens", **changes)


def test_compute_loss_func(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return F.multi_margin_loss(outputs.logits, labels, reduction="sum") / num_items_in_batch

    train_both(tmp_path, "compute_loss_func", settings={"compute_loss_func": loss}, gradient_accumulation_steps=4)


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert isinstance(model, transformers.BertForSequenceClassification)
        labels = inputs.pop("labels")
        outputs = self.model(**inputs)  # and not `model`, as many scripts have it
        loss = F.cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 3.0]))
        self.log({"largest_logit": outputs.logits.max().item()})
        return (loss, outputs) if return_outputs else loss


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        """Calls neither its base nor `compute_loss`, and has two passes open."""
        model.train()
        first = model(**inputs)
        second = model(**inputs | {"input_ids": inputs["input_ids"].flip(1)})
        loss = first.loss + F.mse_loss(first.logits, second.logits)
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize(
    ("mixin", "way"),
    [(OwnLoss, "OwnLoss has its own compute_loss"), (OwnStep, "OwnStep has its own training_step"), (object, FUSED)],
)
def test_subclasses_multiply_nothing_in_pytorch(mixin, way, tmp_path):
    def make(kind, folder):
        counters.append(Products())
        settings = {"callbacks": [counters[-1]], "compute_metrics": accuracy}
        return trainer_for(kind, folder, settings=settings, eval_strategy="epoch")

    counters = []
    train_both(tmp_path, way, make, KINDS if mixin is object else subclasses(mixin))
    theirs, ours = (counter.count for counter in counters)
    assert ours == 0 < theirs


def test_a_step_that_goes_round_the_model_is_reported(tmp_path):
    class Parts(huggingface.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model.bert(inputs["input_ids"]).pooler_output.square().mean()

    with pytest.warns(UserWarning, match="training_step has run in PyTorch"):
        trainer_for(Parts, tmp_path, max_steps=1).train()


def _head_alone(model):
    return torch.optim.AdamW(model.classifier.parameters(), 0.01)


def _hooked(model):
    def halve(*_):
        model.classifier.weight.grad /= 2

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(halve)
    return optimizer


def _with_gradient_hook(model):
    model.classifier.weight.register_hook(lambda gradient: gradient / 2)
    return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize(
    ("optimizer_for", "reason"),
    [
        (lambda model: torch.optim.NAdam(model.parameters(), eps=1e-4), "NAdam has no graph"),
        (_head_alone, "weights are not those of the model"),
        (_hooked, "has step hooks"),
        (_with_gradient_hook, "the gradient hook of"),
    ],
)
def test_optimizers_that_update_in_pytorch(optimizer_for, reason, tmp_path):
    def make(kind, folder):
        model = bert()
        settings = {"optimizers": (optimizer_for(model), None)}
        return trainer_for(kind, folder, lambda: model, settings=settings, num_train_epochs=1)

    train_both(tmp_path, reason, make)


def test_clipping_that_is_patched_into_the_accelerator(tmp_path):
    def make(kind, folder):
        trainer = trainer_for(kind, folder, num_train_epochs=1)
        trainer.accelerator.clip_grad_norm_ = lambda weights, limit: nn.utils.clip_grad_norm_(weights, limit, 1)
        return trainer

    train_both(tmp_path, "the accelerator has its own clip_grad_norm_", make)


def test_a_window_goes_on_where_the_fused_step_has_failed(tmp_path):
    class Hooking:
        def floating_point_ops(self, inputs):
            """Is called after each micro-batch."""
            if self.state.global_step == 1 and self.accelerator.sync_gradients is False:
                self.model.classifier.weight.register_hook(lambda gradient: gradient)
            return 0

    pair = train_both(tmp_path, "the fused step has failed", kinds=subclasses(Hooking), gradient_accumulation_steps=3)
    assert pair.ways[0].startswith(FUSED)


def test_a_value_that_the_forward_keeps_for_a_callback(tmp_path):
    class Keeping(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            outputs = super().forward(input_ids, attention_mask, labels=labels, output_hidden_states=True)
            self.spread = outputs.hidden_states[-1].std().detach()
            return outputs

    class Logging(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            state.log_history.append({"spread": model.spread.item()})

    train_both(tmp_path, "'spread'", model=lambda: bert(Keeping), settings={"callbacks": [Logging]})


def test_predict_with_generate(tmp_path):
    def metrics(result):
        return {"checksum": int(result.predictions.clip(0).sum())}

    kinds = huggingface.Seq2SeqTrainer, transformers.Seq2SeqTrainer
    changes = {"predict_with_generate": True, "generation_max_length": 6, "eval_strategy": "epoch"}
    settings = {"compute_metrics": metrics}

    def model():
        model = t5()
        model.config.pad_token_id = 0
        return model

    pair = train_both(tmp_path, FUSED, kinds=kinds, model=model, task="texts", settings=settings, **changes)
    assert sum("generate runs in PyTorch" in message for message in pair.log) == 1
    data = rows("texts", 5, seed=2)
    ours, theirs = (trainer.predict(data, num_beams=2).predictions for trainer in (pair.ours, pair.theirs))
    assert ours.tolist() == theirs.tolist()


def test_a_model_that_branches_on_values_keeps_the_fused_step(tmp_path):
    train_both(tmp_path, FUSED, model=Branching, eval_strategy="epoch")


@pytest.mark.parametrize("asks", [False, True])
def test_a_model_that_cannot_be_captured_goes_through_the_backend(asks, tmp_path, recwarn):
    def make(kind, folder):
        changes = {"torch_compile_backend": "onnxrt"} if asks and kind is huggingface.Trainer else {}
        return trainer_for(kind, folder, BranchingInNumpy, eval_strategy="epoch", **changes)

    train_both(tmp_path, "the torch.compile backend 'onnxrt'", make)
    assert sum("cannot be captured whole" in str(warning.message) for warning in recwarn) == (not asks)


def test_the_model_and_the_trainer_are_left_as_they_were(tmp_path):
    model = bert()
    trainer = trainer_for(huggingface.Trainer, tmp_path, lambda: model, label_smoothing_factor=0.1, max_steps=1)
    theirs = trainer_for(transformers.Trainer, tmp_path, label_smoothing_factor=0.1, max_steps=1)
    for each in (trainer, theirs):
        each.train()
        each.evaluate()
    assert trainer.model is trainer.model_wrapped is model
    assert vars(model).keys() == vars(theirs.model).keys()
    assert vars(trainer).keys() - vars(theirs).keys() == {"_ort_steps"}
    assert vars(trainer.accelerator).keys() == vars(theirs.accelerator).keys()
    pickle.loads(pickle.dumps(trainer._ort_steps))
