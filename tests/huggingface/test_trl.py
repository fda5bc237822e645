"""The guide's recipe for TRL, beside TRL's own trainer."""

import datasets
import peft
import pytest
import tokenizers
import transformers
import trl

from ort_trainer import huggingface
from tests.huggingface.runs import VOCABULARY, Products, arguments, llama, rows, train_both


class SFTTrainer(huggingface.Trainer, trl.SFTTrainer):
    pass


class DPOTrainer(huggingface.Trainer, trl.DPOTrainer):
    pass


def word_tokenizer():
    words = ["<pad>", "<unk>", "<eos>", *map(str, range(3, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def texts(count, seed=0):
    sentences = [" ".join(map(str, row["input_ids"].tolist())) for row in rows("tokens", count, seed)]
    return datasets.Dataset.from_dict({"text": sentences})


@pytest.mark.parametrize("adapts", [pytest.param(False, marks=pytest.mark.slow), True])
def test_sft(adapts, tmp_path):
    def make(kind, folder):
        counters.append(Products())
        # Ours keeps TRL's default of bf16, which on the CPU gives the results of float32.
        changes = {"bf16": kind is SFTTrainer, "gradient_accumulation_steps": 4, "eval_strategy": "epoch"}
        return kind(
            model=llama(layers=2),
            args=arguments(folder, trl.SFTConfig, **changes),
            train_dataset=texts(22),
            eval_dataset=texts(10, seed=1),
            processing_class=word_tokenizer(),
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM") if adapts else None,
            callbacks=[counters[-1]],
        )

    counters = []
    with pytest.warns(UserWarning, match="bf16=True has no effect"):
        pair = train_both(tmp_path, "ORTModule", make, (SFTTrainer, trl.SFTTrainer))
    assert {"entropy", "mean_token_accuracy"} <= pair.ours.state.log_history[0].keys()
    assert sum(message.startswith("Building") for message in pair.log) == 2
    theirs, ours = (counter.count for counter in counters)
    assert ours == 0 < theirs


@pytest.mark.slow
def test_dpo_with_the_adapters_off_for_the_reference(tmp_path):
    def make(kind, folder):
        prompts, chosen, rejected = (texts(10, seed)["text"] for seed in range(3))
        answers = {"chosen": [f" {text}" for text in chosen], "rejected": [f" {text}" for text in rejected]}
        return kind(
            model=llama(layers=2),
            args=arguments(folder, trl.DPOConfig, bf16=False),
            train_dataset=datasets.Dataset.from_dict({"prompt": list(prompts), **answers}),
            processing_class=word_tokenizer(),
            peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
        )

    pair = train_both(tmp_path, "ORTModule", make, (DPOTrainer, trl.DPOTrainer))
    assert sum(message.startswith("Building") for message in pair.log) == 2
