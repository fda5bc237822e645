"""Other people's models and trainers, under the backend."""

import copy
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn

from tests.backend.compiling import STRICT, assert_trains_alike, compiled
from tests.distributed.ranks import joined_batches, run_ranks, share
from tests.support import Lambda, mlp

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
NO_DROPOUT = {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "feat_proj", "final")}


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)


def speech(*shapes):
    return [
        {"input_values": torch.randn(rows, length), "labels": torch.randint(1, 32, (rows, 3))}
        for rows, length in shapes
    ]


def text(*shapes):
    return [{"input_ids": (ids := torch.randint(32, shape)), "labels": ids} for shape in shapes]


@pytest.mark.slow  # a new interpreter. The other tests reach the backend through its entry point too
def test_the_name_needs_no_import():
    script = """
import sys, torch
assert "ort_trainer" not in sys.modules
torch.compile(torch.sin, backend="onnxrt")
print("ort_trainer._backend" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "True", result.stderr


def assert_wav2vec2_trains_alike(model, shapes, builds, tolerance):
    """SpecAugment and LayerDrop draw what they do in PyTorch. Only dropout does not, so the model must have none."""
    ran = []
    for layer in model.wav2vec2.encoder.layers:
        layer.final_layer_norm.weight.register_post_accumulate_grad_hook(ran.append)
    counts = []

    def batches():
        for batch in speech(*shapes):
            yield batch
            counts.append(builds())

    with torch._dynamo.config.patch(use_numpy_random_stream=True):
        assert_trains_alike(model.train(), batches(), STRICT, tolerance, seed_all, rate=1e-5)
    assert counts[-1] == counts[2]
    assert 0 < len(ran) < len(shapes) * len(model.wav2vec2.encoder.layers)
    assert model.wav2vec2.masked_spec_embed.grad.any()


def test_wav2vec2_with_spec_augment_layer_drop_and_ctc(builds):
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
    config = transformers.Wav2Vec2Config(num_hidden_layers=3, layerdrop=0.3, **SIZES, **convolutions, **NO_DROPOUT)
    shapes = [(2, 400), (3, 530), (4, 610), (2, 777), (5, 450)]
    assert_wav2vec2_trains_alike(transformers.Wav2Vec2ForCTC(config), shapes, builds, 1e-4)


@pytest.mark.slow
def test_the_pretrained_wav2vec2(builds):
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", **NO_DROPOUT)
    model.wav2vec2.masked_spec_embed.data.uniform_()  # the checkpoint lacks it
    assert_wav2vec2_trains_alike(model, [(2, 9000), (3, 10000), (2, 11111), (4, 8000)], builds, 1e-3)


@pytest.mark.slow
def test_experts_train_with_a_warning_for_their_products():
    config = transformers.MixtralConfig(num_hidden_layers=1, num_key_value_heads=1, num_local_experts=4, **SIZES)
    with pytest.warns(match="grouped_mm"):
        assert_trains_alike(transformers.MixtralForCausalLM(config), text((2, 5), (2, 5)), None)


def test_the_hugging_face_trainer_takes_the_name(tmp_path, request, builds):
    config = transformers.LlamaConfig(num_hidden_layers=1, **SIZES)
    start = transformers.LlamaForCausalLM(config)
    data = [{key: ids[0] for key, ids in row.items()} for row in text(*[(1, 6)] * 8)]
    logs = []
    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    for backend in (None, "onnxrt"):
        settings = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "logging_steps": 1, "use_cpu": True}
        with mock.patch.dict(os.environ):  # Accelerate may keep the backend there
            arguments = transformers.TrainingArguments(
                tmp_path, torch_compile_backend=backend, save_strategy="no", **settings
            )
            trainer = transformers.Trainer(copy.deepcopy(start), arguments, train_dataset=data)
            trainer.train()
        logs.append([(row["loss"], row["grad_norm"]) for row in trainer.state.log_history[:-1]])
    torch.testing.assert_close(*logs, rtol=1e-4, atol=0)
    assert builds()


def under_ddp(rank, size):
    torch.manual_seed(0)
    layers = nn.Sequential(mlp(6, 300), nn.Linear(300, 1000), nn.Tanh(), nn.Linear(1000, 300), nn.Linear(300, 3))
    model = Lambda(lambda self, x: self.layers(x), layers=layers)
    twin = copy.deepcopy(model)
    ours = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))  # so Dynamo splits the graph
    for x, y in (*joined_batches(1, 8), *joined_batches(2, 12)):
        own_x, own_y = share((x, y), rank, size)
        output = ours(own_x)
        assert output.grad_fn.name() == "ORTModuleFunctionBackward"
        nn.functional.cross_entropy(output, own_y).backward()
        nn.functional.cross_entropy(twin(x), y).backward()
    torch.testing.assert_close(*[[weight.grad for weight in one.parameters()] for one in (model, twin)])


@pytest.mark.slow  # two processes that each start Dynamo
def test_under_distributed_data_parallel():
    assert run_ranks(2, under_ddp) == [None, None]
