"""Runs one job with `transformers`' trainer and with ours, and compares all that each leaves behind."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from ort_trainer import huggingface
from tests.live.twin import our_log

VOCABULARY = 30
FUSED = "Training with the fused step"
MODULE = "Training with ORTModule"
_TIMINGS = ("_runtime", "_per_second", "_time")


def bert(kind=transformers.BertForSequenceClassification, dropout=0.0, **settings):
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return kind(transformers.BertConfig(vocab_size=VOCABULARY, initializer_range=0.3, **sizes, **dropouts, **settings))


def llama(layers=1):
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, **sizes)
    return transformers.LlamaForCausalLM(config)


def t5():
    torch.manual_seed(1)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.table = nn.Embedding(30, 8)
        self.heads = nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 2)])

    def forward(self, input_ids, attention_mask, labels):
        features = self.table(input_ids).mean(1)
        logits = self.heads[0](features) if self.is_odd(input_ids) else self.heads[1](features)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def is_odd(self, input_ids):
        return input_ids.sum() % 2


class BranchingInNumpy(Branching):
    def is_odd(self, input_ids):
        return input_ids.numpy().sum() % 2


def rows(task, count=22, seed=0):
    """Sentences of unequal length. With batches of 4 and windows of 4, the last batch and window are short."""
    generator = torch.Generator().manual_seed(seed)

    def sentence():
        length = int(torch.randint(3, 10, (), generator=generator))
        return torch.randint(3, VOCABULARY, (length,), generator=generator)

    labels = {"classes": lambda ids: ids[0] % 2, "tokens": lambda ids: ids, "texts": lambda ids: sentence()}[task]
    return [{"input_ids": ids, "labels": labels(ids)} for ids in (sentence() for _ in range(count))]


def collate(batch):
    ids = pad_sequence([row["input_ids"] for row in batch], batch_first=True)
    labels = [row["labels"] for row in batch]
    labels = pad_sequence(labels, batch_first=True, padding_value=-100) if labels[0].dim() else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def accuracy(result):
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    usual = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-4,  # or Adam would blow up the rounding of a gradient that is truly 0, as a key bias's is
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "epoch",
    }
    return kind(output_dir=str(folder), **usual | changes)


def trainer_for(kind, folder, model=bert, task="classes", settings=None, **changes):
    """`settings` are further arguments of the trainer itself, and `changes` those of its TrainingArguments."""
    data = {"train_dataset": rows(task), "eval_dataset": rows(task, 10, seed=1), "data_collator": collate}
    is_seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    args_kind = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    return kind(model=model and model(), args=arguments(folder, args_kind, **changes), **data | (settings or {}))


class Products(transformers.TrainerCallback):
    """Counts the matrix products that PyTorch computes from the second epoch on, when all builds are done."""

    def on_epoch_begin(self, args, state, control, **_):
        if state.epoch == 1:
            self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            self._profile.start()

    def on_train_end(self, args, state, control, **_):
        self._profile.stop()
        self.count = sum(event.name in ("aten::mm", "aten::addmm", "aten::bmm") for event in self._profile.events())


@dataclass
class Pair:
    ours: Any
    theirs: Any
    log: list[str]

    @property
    def ways(self):
        return [message for message in self.log if message.startswith("Training with")]


def train_both(folder, way, make=trainer_for, kinds=(huggingface.Trainer, transformers.Trainer), **keywords):
    """Trains `make(kind, folder, **keywords)` for each kind. `way` is a part of what our log must say of the way."""
    theirs = make(kinds[1], folder / "theirs", **keywords)
    theirs.train()
    ours = make(kinds[0], folder / "ours", **keywords)
    with our_log() as log:
        ours.train()
    pair = Pair(ours, theirs, log)
    assert way in pair.ways[-1]
    assert_same_run(ours, theirs)
    return pair


def assert_same_run(ours, theirs):
    assert_same_data(ours.state.log_history, theirs.state.log_history)
    assert_same_data(ours.model.state_dict(), theirs.model.state_dict())
    assert_same_folder(Path(ours.args.output_dir), Path(theirs.args.output_dir))


def assert_same_folder(ours, theirs):
    names, expected = (sorted(path.relative_to(root) for path in root.rglob("*")) for root in (ours, theirs))
    assert names == expected
    for name in names:
        assert_same_data(_contents(ours, name), _contents(theirs, name), str(name))


def _contents(root, name):
    path = root / name
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix == ".json":
        return json.loads(path.read_text().replace(str(root), ""))
    if path.suffix == ".pth":
        return torch.load(path, weights_only=False)["cpu"]
    return torch.load(path, "cpu") if path.suffix == ".pt" else None


def assert_same_data(ours, theirs, where=""):
    """Numbers may differ by rounding, and timings in any way."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            if not str(key).endswith(_TIMINGS):
                assert_same_data(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same_data(*pair, f"{where}/{index}")
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5, msg=lambda text: f"{where}: {text}")
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-7, nan_ok=True), where
    else:
        assert ours == theirs, where
