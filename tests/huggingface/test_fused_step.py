"""Runs that take the fused step, beside `transformers.Trainer`."""

import copy
import math

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import EarlyStoppingCallback

from ort_trainer import huggingface
from tests.huggingface.runs import (
    FUSED,
    accuracy,
    assert_same_data,
    assert_same_run,
    bert,
    collate,
    llama,
    rows,
    train_both,
    trainer_for,
)
from tests.live.twin import our_log
from tests.support import assert_identical


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def test_a_classifier_with_metrics_early_stopping_and_the_best_model(tmp_path):
    def make(kind, folder):
        settings = {"compute_metrics": accuracy, "callbacks": [EarlyStoppingCallback(2)]}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}
        return trainer_for(kind, folder, settings=settings, eval_strategy="epoch", num_train_epochs=9, **best)

    pair = train_both(tmp_path, FUSED, make)
    state = pair.ours.state
    assert state.best_global_step < state.global_step < state.max_steps
    assert sum(message.startswith("Building") for message in pair.log) == 2  # saves cost none
    predictions = [trainer.predict(rows("classes", 7, seed=2)) for trainer in (pair.ours, pair.theirs)]
    assert_same_data(*(result.metrics for result in predictions))
    assert_same_data(*(torch.tensor(result.predictions) for result in predictions))


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_windows_of_unequal_batches(counts_tokens, tmp_path):
    def make(kind, folder):
        trainer = trainer_for(kind, folder, llama, "tokens", gradient_accumulation_steps=4, max_grad_norm=limit)
        trainer.model_accepts_loss_kwargs = counts_tokens
        return trainer

    limit = 1.0 if counts_tokens else 0.0
    train_both(tmp_path, FUSED, make)


def test_adapters_and_save_model(tmp_path):
    pair = train_both(tmp_path, FUSED, model=lora, task="tokens", gradient_accumulation_steps=4)
    pair.ours.save_model()
    pair.theirs.save_model()
    assert (tmp_path / "ours" / "adapter_model.safetensors").exists()
    assert_same_run(pair.ours, pair.theirs)


def test_gradient_checkpointing(tmp_path):
    train_both(tmp_path, FUSED, model=lambda: llama(layers=2), task="tokens", gradient_checkpointing=True)


def test_the_users_optimizer_and_scheduler(tmp_path):
    def make(kind, folder):
        model = bert()
        groups = [{"params": model.bert.parameters()}, {"params": model.classifier.parameters(), "lr": 0.2}]
        optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.2], total_steps=13)
        return trainer_for(kind, folder, lambda: model, settings={"optimizers": (optimizer, scheduler)})

    train_both(tmp_path, FUSED, make)


def test_model_init_and_a_second_call(tmp_path):
    pair = train_both(tmp_path, FUSED, model=None, settings={"model_init": lambda: bert()}, num_train_epochs=1)
    for trainer in (pair.ours, pair.theirs):
        trainer.args.learning_rate = 0.02
        trainer.train()
    assert_same_run(pair.ours, pair.theirs)


def test_a_stream_and_a_collator_that_draws_from_pytorchs_generator(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows("classes"))

    def masking(batch):
        batch = collate(batch)
        return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.2)}

    settings = {"train_dataset": Stream(), "data_collator": masking}
    changes = {"gradient_accumulation_steps": 4, "max_steps": 5, "accelerator_config": {"dispatch_batches": False}}
    train_both(tmp_path, FUSED, settings=settings, **changes)


def test_a_batch_without_any_label(tmp_path):
    """Its loss is NaN, which the log leaves out, and its gradient is 0."""
    data = rows("classes", 12)
    data[4:8] = [row | {"labels": torch.tensor(-100)} for row in data[4:8]]

    class InOrder:
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(data, 4, collate_fn=collate)

    kinds = [type("Ordered", (InOrder, kind), {}) for kind in (huggingface.Trainer, transformers.Trainer)]
    train_both(tmp_path, FUSED, kinds=kinds, gradient_accumulation_steps=3)


def test_a_non_finite_gradient_is_logged_and_spoils_no_weight(tmp_path):
    trainer = trainer_for(huggingface.Trainer, tmp_path, max_steps=2)
    trainer.model.classifier.bias.data[0] = math.inf
    before = copy.deepcopy(trainer.model.state_dict())
    with pytest.warns(RuntimeWarning, match="non-finite gradient"):
        trainer.train()
    assert math.isnan(trainer.state.log_history[0]["grad_norm"])
    assert_identical(trainer.model.state_dict(), before)


def test_neftune_adds_noise_of_its_size_while_training(tmp_path):
    class Probe(nn.Module):
        """Its loss is the mean square of the noise, which is a third of the squared bound."""

        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.zeros(30, 500), freeze=False)

        def get_input_embeddings(self):
            return self.table

        def forward(self, input_ids, attention_mask, labels):
            embedded = self.table(input_ids)
            return {"loss": embedded.square().mean() * embedded[0].numel()}

    changes = {"neftune_noise_alpha": 3.0, "learning_rate": 0.0, "save_strategy": "no", "eval_strategy": "epoch"}
    trainer = trainer_for(huggingface.Trainer, tmp_path, Probe, **changes)
    with our_log() as log:
        trainer.train()
    assert log[0].startswith(FUSED) and sum(message.startswith("Building") for message in log) == 2
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert losses == pytest.approx([3.0] * 12, rel=0.05) and len(set(losses)) == 12
    assert [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row] == [0, 0]
