"""model_desc, options, configs, schedulers and scalers: what they take, and how they refuse."""

import copy
import functools
import inspect
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ort_trainer import (
    ConfigError,
    InputError,
    ORTTrainer,
    ORTTrainerError,
    ORTTrainerOptions,
    TrainStepInfo,
    amp,
    optim,
)
from tests.support import Lambda, classification_batches, mlp

INPUTS, OUTPUTS = [("input", ["batch", 6]), ("y", ["batch"])], [("loss", [], True), ("logits", ["batch", 3])]
DESC = {"inputs": INPUTS, "outputs": OUTPUTS}
GRAPHS = ["after_graph_transforms", "with_gradient_graph", "with_training_graph"]
GRAPHS += ["with_training_graph_after_optimization"]
DEFAULTS = {
    "batch": {"gradient_accumulation_steps": 1},
    "device": {"mem_limit": 0},
    "distributed": {
        "world_rank": 0,
        "local_rank": 0,
        "world_size": 1,
        "data_parallel_size": 1,
        "horizontal_parallel_size": 1,
        "allreduce_post_accumulation": False,
        "enable_adasum": False,
        "deepspeed_zero_optimization": {"stage": 0},
        "pipeline_parallel": {
            "pipeline_parallel_size": 1,
            "num_pipeline_micro_batches": 1,
            "pipeline_cut_info_string": "",
            "sliced_schema": {},
            "sliced_axes": {},
            "sliced_tensor_names": [],
        },
    },
    "lr_scheduler": None,
    "mixed_precision": {"enabled": False, "loss_scaler": None},
    "graph_transformer": {
        **dict.fromkeys(["attn_dropout_recompute", "gelu_recompute", "transformer_layer_recompute"], False),
        "number_recompute_layers": 0,
        "propagate_cast_ops_config": {"strategy": "FLOOD_FILL", "level": 1, "allow": []},
    },
    "utils": {
        "frozen_weights": [],
        "grad_norm_clip": True,
        **dict.fromkeys(["memory_efficient_gradient", "run_symbolic_shape_infer"], False),
    },
    "debug": {"deterministic_compute": False, "graph_save_paths": {f"model_{graph}_path": "" for graph in GRAPHS}},
    "_internal_use": {"enable_internal_postprocess": True, "extra_postprocess": None, "enable_onnx_contrib_ops": True},
    "provider_options": {},
    "session_options": None,
}


def nested(path, value):
    return functools.reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value)


def read_back(options, like):
    is_group = isinstance(like, dict) and like
    return {key: read_back(getattr(options, key), item) for key, item in like.items()} if is_group else options


def make_trainer(config=None, options=None, desc=DESC):
    return ORTTrainer(mlp(), desc, config or optim.SGDConfig(lr=0.1), "cross_entropy", options)


@pytest.mark.parametrize(
    "desc",
    [
        [INPUTS, OUTPUTS],
        {"inputs": INPUTS},
        {**DESC, "other": []},
        {**DESC, "inputs": []},
        {**DESC, "inputs": [("input", "batch")]},
        {**DESC, "inputs": [("input", ["batch", 6.0])]},
        {**DESC, "inputs": [("input", ["batch", 6], True)]},
        {**DESC, "inputs": INPUTS[:1] * 2},
        {**DESC, "outputs": OUTPUTS[1:]},
        {**DESC, "outputs": [("a", [], True), ("b", [], True)]},
        {**DESC, "outputs": [("loss", [], 1)]},
        {**DESC, "outputs": [OUTPUTS[0], ("logits", ["other", 3])]},
    ],
)
def test_a_bad_model_desc_is_refused(desc):
    with pytest.raises(ConfigError, match="model_desc"):
        make_trainer(desc=desc)


def test_batches_are_held_to_the_described_shapes():
    trainer = make_trainer()
    for size in (5, 2):
        loss, logits = trainer.train_step(*classification_batches(1, size)[0])
        assert (loss.shape, logits.shape, loss.requires_grad) == ((), (size, 3), False)
    with pytest.raises(InputError, match=r"'input' has shape \[5, 7\]"):
        trainer.train_step(*classification_batches(1, inputs=7)[0])
    with pytest.raises(InputError, match=r"'y'.*batch = 5"):
        trainer.train_step(torch.randn(5, 6), torch.zeros(4, dtype=torch.int64))
    assert [(entry.name, entry.is_loss) for entry in trainer.model_desc.outputs] == [("loss", True), ("logits", False)]


def test_a_model_with_its_own_loss_returns_the_described_outputs():
    def forward(module, x):
        return x * module.w, (x * module.w).sum(), x.sum()

    desc = {"inputs": [("x", [2])], "outputs": [("product", [2]), ("total", [], True)]}
    model = Lambda(forward, w=torch.ones(2))
    product, total = ORTTrainer(model, desc, optim.SGDConfig(lr=1.0)).train_step(torch.tensor([2.0, 3.0]))
    assert (product.tolist(), total.item(), model.w.tolist()) == ([2, 3], 5, [-1, -2])


def test_a_single_output_comes_back_bare():
    trainer = make_trainer(desc={**DESC, "outputs": OUTPUTS[:1]})
    assert trainer.train_step(*classification_batches(1)[0]).shape == ()


def test_fetches_choose_the_outputs_and_do_not_close_a_window():
    trainer = make_trainer(options={"batch": {"gradient_accumulation_steps": 4}})
    info, batch = trainer._train_step_info, classification_batches(1)[0]
    loss, logits = trainer.train_step(*batch)
    for fetches, expected in ((["logits"], logits), (["logits", "loss"], [logits, loss])):
        info.fetches = fetches
        torch.testing.assert_close(trainer.train_step(*batch), expected, rtol=0, atol=0)
    info.fetches = ["logit"]
    with pytest.raises(ConfigError, match="'logits'"):
        trainer.train_step(*batch)
    assert (info.step, info.optimization_step) == (3, 0)
    info.fetches = []
    assert len(trainer.train_step(*batch)) == 2
    assert (info.step, info.optimization_step, info.all_finite, info.lr) == (4, 1, True, 0.1)
    assert info is trainer.train_step_info and info.optimizer_config is trainer.optim_config


def test_train_step_info_takes_the_originals_arguments():
    info = TrainStepInfo("config", False, ["loss"], 2, 7)
    assert (info.all_finite, info.fetches, info.optimization_step, info.step) == (False, ["loss"], 2, 7)
    assert TrainStepInfo("config") == TrainStepInfo("config", True, [], 0, 0)


def test_the_originals_options_have_their_defaults_and_accept_them():
    for options in (ORTTrainerOptions(), ORTTrainerOptions(DEFAULTS), copy.deepcopy(ORTTrainerOptions())):
        assert read_back(options, DEFAULTS) == DEFAULTS
    ORTTrainerOptions().utils.frozen_weights.append("leak")
    assert ORTTrainerOptions().utils.frozen_weights == []


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("batch.gradient_accumulation_step", 2, "Did you mean 'batch.gradient_accumulation_steps'"),
        ("frozen_weights", [], "Did you mean 'utils.frozen_weights'"),
        ("util", {}, "Did you mean 'utils'"),
        ("batch", 4, "must be a dict"),
        ("batch.gradient_accumulation_steps", 0, "1 or more"),
        ("batch.gradient_accumulation_steps", 2.0, "whole number"),
        ("device.id", "tpu", "'cpu'"),
        ("utils.frozen_weights", "0.bias", "list of names"),
        ("utils.grad_norm_clip", 1.0, "True or False"),
        ("utils.max_grad_norm", 0, "above 0"),
        ("lr_scheduler", optim.LinearWarmupLRScheduler, "a scheduler"),
        ("lr_scheduler_interval", "step", "'update'"),
        ("session_options", {}, "SessionOptions"),
        ("distributed.horizontal_parallel_size", 2, "Tensor parallelism is not built"),
        ("distributed.enable_adasum", True, "Adasum is not built"),
        ("distributed.deepspeed_zero_optimization.stage", 2, "0 or 1"),
        ("distributed.pipeline_parallel.pipeline_parallel_size", 2, "Pipeline parallelism is not built"),
        ("mixed_precision.loss_scaler", 1024.0, "amp.LossScaler"),
        ("_internal_use.extra_postprocess", print, "not built"),
    ],
)
def test_a_bad_or_unbuilt_option_is_refused_by_name(path, value, message):
    with pytest.raises(ConfigError, match=message) as error:
        ORTTrainerOptions(nested(path, value))
    assert path in str(error.value)


def test_an_option_is_checked_when_it_is_set_later():
    with pytest.raises(ConfigError, match="not built"):
        ORTTrainerOptions().distributed.enable_adasum = True


def test_session_options_and_graph_save_paths_take_effect(tmp_path):
    session_options = onnxruntime.SessionOptions()
    session_options.enable_profiling, session_options.profile_file_prefix = True, str(tmp_path / "profile")
    paths = {f"model_{graph}_path": str(tmp_path / f"{graph}.onnx") for graph in GRAPHS}
    trainer = make_trainer(options={"session_options": session_options, "debug": {"graph_save_paths": paths}})
    trainer.train_step(*classification_batches(1)[0])
    forward, *training = ([output.name for output in onnx.load(path).graph.output] for path in paths.values())
    assert "gradient/0.weight" not in forward and all("gradient/0.weight" in outputs for outputs in training)
    assert list(tmp_path.glob("profile*.json"))


def test_the_forward_graph_is_saved_even_if_the_build_fails(tmp_path):
    paths = {"model_after_graph_transforms_path": str(tmp_path / "forward.onnx")}
    model = Lambda(lambda self, x: (x * self.scale).detach(), scale=torch.ones(6))
    trainer = ORTTrainer(model, None, optim.SGDConfig(), "cross_entropy", {"debug": {"graph_save_paths": paths}})
    with pytest.raises(ConfigError, match="no trainable weight"):
        trainer.train_step(*classification_batches(1)[0])
    assert onnx.load(tmp_path / "forward.onnx").graph.node


@pytest.mark.parametrize(
    ("kind", "defaults"),
    [
        (optim.SGDConfig, {"lr": 0.001}),
        (
            optim.AdamConfig,
            {"lr": 0.001, "alpha": 0.9, "beta": 0.999, "lambda_coef": 0.0, "epsilon": 1e-8, "max_norm_clip": 1.0}
            | {"do_bias_correction": True, "weight_decay_mode": optim.AdamConfig.DecayMode.BEFORE_WEIGHT_UPDATE},
        ),
        (
            optim.LambConfig,
            {"lr": 0.001, "alpha": 0.9, "beta": 0.999, "lambda_coef": 0.0, "ratio_min": -math.inf}
            | {"ratio_max": math.inf, "epsilon": 1e-6, "max_norm_clip": 1.0, "do_bias_correction": False},
        ),
    ],
)
def test_configs_keep_their_names_argument_order_and_defaults(kind, defaults):
    config = kind()
    assert list(inspect.signature(kind).parameters) == ["params", *defaults]
    assert {key: getattr(config, key) for key in defaults} == config.defaults == defaults
    assert (config.name, config.params) == (kind.__name__.replace("Config", "Optimizer"), [])


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        *[(optim.AdamConfig, {key: -0.1}, key) for key in ("lr", "alpha", "beta", "lambda_coef", "epsilon")],
        (optim.LambConfig, {"max_norm_clip": 0.0}, "max_norm_clip"),
        (optim.AdamConfig, {"weight_decay_mode": 2}, "weight_decay_mode"),
        (optim.SGDConfig, {"params": [{"params": ["a"]}]}, "empty"),
        (optim.AdamConfig, {"params": mlp().parameters()}, "list of groups"),
        (optim.AdamConfig, {"params": [{"params": ["a"]}]}, "a setting"),
        (optim.AdamConfig, {"params": [{"params": "a", "beta": 0.5}]}, "weight names"),
        (optim.AdamConfig, {"params": [{"params": ["a"], "lr": 0.1}]}, "'lr'"),
        (optim.AdamConfig, {"params": [{"params": ["a"], "alpah": 0.1}]}, "Did you mean 'alpha'"),
        (optim.LinearWarmupLRScheduler, {"total_steps": 0}, "total_steps"),
        (optim.ConstantWarmupLRScheduler, {"total_steps": 5, "warmup": 1.0}, "warmup"),
        (optim.CosineWarmupLRScheduler, {"total_steps": 5, "cycles": 0.0}, "cycles"),
        (optim.PolyWarmupLRScheduler, {"total_steps": 5, "power": -1.0}, "power"),
    ],
)
def test_bad_hyperparameters_raise_what_the_original_did(kind, arguments, message):
    with pytest.raises(AssertionError, match=message) as error:
        kind(**arguments)
    assert isinstance(error.value, ConfigError)


@pytest.mark.parametrize(
    ("changes", "built_in"),
    [
        ({"model": 3}, ValueError),
        ({"optim_config": None}, ValueError),
        ({"loss_fn": lambda output: output}, ValueError),
        ({"options": {"utils": {"frozen_weights": ["nope"]}}}, RuntimeError),
    ],
)
def test_bad_arguments_raise_what_the_original_did(changes, built_in):
    with pytest.raises(built_in) as error:
        ORTTrainer(**{"model": mlp(), "model_desc": DESC, "optim_config": optim.SGDConfig()} | changes)
    assert isinstance(error.value, ORTTrainerError)


class Recording(optim.lr_scheduler._LRScheduler):
    def __init__(self):
        super().__init__()
        self.seen, self.result = [], None

    def get_lr(self, train_step_info):
        self.seen.append((train_step_info.step, train_step_info.optimization_step))
        return self.result or [np.float64(train_step_info.optimizer_config.lr) / (1 + self.seen[-1][1])]


def test_a_custom_scheduler_sees_the_counters_as_in_the_original():
    scheduler = Recording()
    trainer = make_trainer(options={"lr_scheduler": scheduler, "batch": {"gradient_accumulation_steps": 2}})
    assert scheduler.get_last_lr() == []
    for batch in classification_batches(4):
        trainer.train_step(*batch)
    assert scheduler.seen == [(1, 0), (2, 0), (3, 1), (4, 1)]
    assert scheduler.get_last_lr() == [trainer.train_step_info.lr] == [0.05]
    for scheduler.result in (0.1, [0.1, 0.2], [math.nan]):
        with pytest.raises(ConfigError, match=r"Recording\.get_lr"):
            trainer.train_step(*batch)
    assert trainer.train_step_info.step == 4


def test_the_rate_follows_edits_to_the_config_the_scheduler_and_the_counter():
    trainer, batch = make_trainer(), classification_batches(1)[0]

    def next_rate():
        trainer.train_step(*batch)
        return trainer.train_step_info.lr

    trainer.optim_config.lr = 0.5
    assert next_rate() == 0.5
    trainer.options.lr_scheduler = optim.LinearWarmupLRScheduler(10, warmup=0.0)
    assert next_rate() == pytest.approx(0.45)
    # How users of the original made up for a checkpoint without counters.
    trainer._train_step_info.optimization_step = 8
    assert next_rate() == pytest.approx(0.1)


def test_the_dynamic_loss_scaler():
    scaler = amp.DynamicLossScaler(True, 4.0, 2, 2.0, 8.0)
    outcomes = [True, True, True, True, True, False, True, False, False]
    assert [scaler.update(TrainStepInfo(None, finite)) for finite in outcomes] == [4, 8, 8, 8, 8, 4, 4, 2, 2]
    scaler.reset()
    assert (scaler.loss_scale, scaler.input_name) == (4, None)
    assert amp.DynamicLossScaler(automatic_update=False).update(TrainStepInfo(None, False)) == 65536
    with pytest.raises(NotImplementedError):
        amp.LossScaler(1.0).update(TrainStepInfo(None))
