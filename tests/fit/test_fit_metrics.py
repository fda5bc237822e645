"""Metrics, and the label that is called `labels`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

from ort_trainer import ConfigError, ORTTrainer, optim
from ort_trainer._cli.curves import draw
from tests.fit.fitting import BATCHES, INPUTS, LABELS, logged, restart

UNEVEN = list(zip(INPUTS.split(7), LABELS.split(7), strict=True))


def accuracy(output, label):
    return (output.argmax(1) == label).float().mean()


def trainer_of(model, loss_fn=None):
    return ORTTrainer(model, None, torch.optim.SGD(model.parameters(), 0.1), loss_fn)


def test_functions_and_objects_give_the_figures_of_the_whole_set(tmp_path):
    trainer = restart()
    f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    both = torchmetrics.MetricCollection({"f1": f1.clone(), "auroc": torchmetrics.AUROC("multiclass", num_classes=3)})
    metrics = {"accuracy": accuracy, "hits": lambda output, label: output.argmax(1) == label, "f1": f1, "all": both}
    seen = []
    history = trainer.fit(
        BATCHES, epochs=2, eval_loader=UNEVEN, metrics=metrics, on_eval=seen.append, checkpoint_dir=tmp_path
    )
    logits = trainer.eval_step(INPUTS)
    functional = torchmetrics.functional
    expected = {
        "eval_accuracy": accuracy(logits, LABELS),
        "eval_hits": accuracy(logits, LABELS),
        "eval_f1": functional.f1_score(logits, LABELS, "multiclass", num_classes=3, average="macro"),
        "eval_all_auroc": functional.auroc(logits, LABELS, "multiclass", num_classes=3),
    }
    assert {key: history[-1][key] for key in expected} == pytest.approx({k: float(v) for k, v in expected.items()})
    assert seen == [history[2], history[5]] and logged(tmp_path) == history

    panels = {axes.get_title("left"): axes for axes in draw(history, "").axes}
    assert len(panels) == 4 + 5
    assert panels["Evaluation f1"].lines[0].get_xydata().tolist() == [[row["step"], row["eval_f1"]] for row in seen]


@pytest.mark.parametrize("has_loss_fn", [False, True])
def test_a_hugging_face_batch_and_output(has_loss_fn):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=20, num_labels=3, **sizes))
    batch = {"labels": LABELS, "input_ids": torch.randint(20, (18, 5))}
    smoothing = 0.3 * has_loss_fn

    def loss_fn(output, label):
        assert output.loss is None
        return F.cross_entropy(output.logits, label, label_smoothing=smoothing)

    metrics = {
        "function": lambda output, label: accuracy(output.logits, label),
        "object": torchmetrics.Accuracy("multiclass", num_classes=3),
    }
    trainer = trainer_of(model, loss_fn if has_loss_fn else None)
    (row,) = trainer.fit([batch], epochs=1, eval_loader=[batch], metrics=metrics)
    logits = model.eval()(batch["input_ids"]).logits
    assert row["eval_loss"] == pytest.approx(F.cross_entropy(logits, LABELS, label_smoothing=smoothing).item())
    assert [row["eval_function"], row["eval_object"]] == pytest.approx([accuracy(logits, LABELS).item()] * 2)


class Margin(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return logits if labels is None else logits - F.one_hot(labels, 3)


class Lenient(nn.Linear):
    def forward(self, x, **others):
        assert not others
        return super().forward(x)


@pytest.mark.parametrize(
    ("kind", "batch", "inputs", "label"),
    [
        (Lenient, {"x": INPUTS, "labels": LABELS}, [INPUTS], LABELS),
        (Margin, {"x": INPUTS, "labels": LABELS}, [INPUTS, LABELS], LABELS),
        (Margin, {"x": INPUTS, "labels": LABELS, "label": 2 - LABELS}, [INPUTS, LABELS], 2 - LABELS),
    ],
)
def test_loss_fn_takes_labels_and_a_forward_that_names_them_does_too(kind, batch, inputs, label):
    model = kind(6, 3)
    twin = copy.deepcopy(model)
    trainer = trainer_of(model, "cross_entropy")
    expected = F.cross_entropy(twin(*inputs), label)
    expected.backward()
    torch.testing.assert_close(trainer.eval_step(batch)[0], expected)
    torch.testing.assert_close(trainer.train_step(batch)[0], expected)
    torch.testing.assert_close(model.weight, twin.weight - 0.1 * twin.weight.grad)
    if "label" in batch:
        torch.testing.assert_close(trainer.eval_step(x=INPUTS, labels=LABELS), model(INPUTS, LABELS))


def test_an_onnx_file_has_metrics_too(tmp_path):
    source = restart()
    source.train_step(*BATCHES[0])
    source.export_for_inference(tmp_path / "model.onnx")
    trainer = ORTTrainer(tmp_path / "model.onnx", None, optim.SGDConfig(lr=0.1), "cross_entropy")
    batches = [{"input": x, "labels": y} for x, y in UNEVEN]
    history = trainer.fit(batches, epochs=2, eval_loader=batches, metrics={"accuracy": accuracy}, restore_best=True)
    assert history[-1]["eval_accuracy"] == pytest.approx(accuracy(trainer.eval_step(INPUTS), LABELS).item())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metrics": [accuracy]}, "metrics must be a dict"),
        ({"metrics": {"loss": accuracy}}, "cannot be named 'loss'"),
        ({"metrics": {"f1": torchmetrics.F1Score}}, "must be a function of"),
        ({"metrics": {"accuracy": accuracy}, "monitor": "accuracy"}, "Did you mean 'eval_accuracy'"),
        ({"metrics": {"table": torchmetrics.ConfusionMatrix("multiclass", num_classes=3)}}, r"shape \[3, 3\]"),
        ({"metrics": {"a": torchmetrics.Accuracy("multiclass", num_classes=3)}, "monitor": "eval_a_b"}, "one of"),
        ({"mode": "highest"}, "mode must be"),
        ({"patience": 0}, "patience must be"),
        ({"patience": 2, "eval_loader": None}, "no effect without eval_loader"),
        ({"restore_best": True, "eval_loader": None}, "no effect without eval_loader"),
        ({"on_eval": 3}, "on_eval must be"),
        ({"state": {"count": 3}}, "state_dict and load_state_dict"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        restart().fit(BATCHES, **{"epochs": 1, "eval_loader": BATCHES, **arguments})
