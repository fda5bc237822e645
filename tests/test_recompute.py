"""Recompute gives the same bits, from less memory."""

import dataclasses
import errno
import functools
import io
import math
import tempfile

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from ort_trainer import ORTModule, ORTTrainer, UnsupportedModelError, optim
from ort_trainer._compile.step import compile_step
from ort_trainer._graph.target import Recompute
from ort_trainer._runtime.device import CpuDevice
from ort_trainer._runtime.gradient_memory import GradientMemory
from ort_trainer._runtime.program import Program
from ort_trainer._runtime.runs import Conditions
from ort_trainer._torch import spilling
from ort_trainer._torch.tensors import as_ref
from tests.support import Lambda, assert_identical, classification_batches, mlp

EVERYTHING = dict.fromkeys(("transformer_layer_recompute", "gelu_recompute", "attn_dropout_recompute"), True)


class Block(nn.Module):
    """Attention and GELU as older models write them out."""

    def __init__(self):
        super().__init__()
        self.qkv, self.wide, self.narrow = nn.Linear(8, 24), nn.Linear(8, 32), nn.Linear(32, 8)
        self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        x = x + self.dropout((q @ k.mT).softmax(-1)) @ v
        wide = self.wide(x)
        return x + self.dropout(self.narrow(wide * 0.5 * (1 + torch.erf(wide / math.sqrt(2)))))


@pytest.fixture(scope="module")
def program():
    """Built with every option, and checked against PyTorch. The tests lower it again with others."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 32, activation="gelu", batch_first=True), Block(), Block())
    options = {"graph_transformer": EVERYTHING, "mixed_precision": {"enabled": True, "dtype": "bfloat16"}}
    trainer = ORTTrainer(model, None, optim.AdamConfig(), "mse", options)
    trainer.train_step(*torch.randn(2, 3, 5, 8))
    program = trainer._programs._entries[0].program
    assert program._device.target.recompute == Recompute(layers=True, gelu=True, attention_dropout=True)
    return program


def run_with(program, batch, **settings):
    """The outputs and gradients, and the graph that gave them."""
    device = CpuDevice(dataclasses.replace(program._device.target, **settings))
    variant = Program(program.forward, program.state, device, GradientMemory(device))
    noise_shapes = variant.noise_shapes(program.forward.guards.admit([x.shape for x in batch]))
    outcome = variant.run(list(map(as_ref, batch)), noise_shapes, Conditions((1, 2, 0)))
    return [x.numpy() for x in (*outcome.outputs, *outcome.gradients.values())], variant.step.model.unpack()


def kept_for_backward(model):
    """The kinds of the forward nodes whose results the backward pass reads."""
    nodes = list(model.graph)
    end = nodes.index(model.graph.outputs[0].producer()) + 1
    read = {value for node in nodes[end:] if node.op_type not in ("Shape", "Size") for value in node.inputs}
    return [
        node.op_type
        for node in nodes[:end]
        for value in node.outputs
        if value in read and value.dtype.is_floating_point()
    ]


def test_each_option_keeps_fewer_activations_and_gives_the_same_bits(program):
    batch, kept, results = torch.randn(2, 4, 7, 8).unbind(), {}, {}
    options = {
        "none": Recompute(),
        "gelu": Recompute(gelu=True),
        "attention": Recompute(attention_dropout=True),
        "one layer": Recompute(layers=True, layer_count=1),
        "layers": Recompute(layers=True),
    }
    for name, recompute in options.items():
        results[name], graph = run_with(program, batch, half=None, recompute=recompute)
        kept[name] = len(kept_for_backward(graph))
    assert_identical(results, dict.fromkeys(options, results["none"]))
    assert kept["layers"] < kept["one layer"] < kept["none"] > max(kept["gelu"], kept["attention"])
    assert kept["layers"] < 0.5 * kept["none"]


def test_all_options_together_in_mixed_precision_on_standard_operators(program):
    batch = torch.randn(2, 2, 3, 8).unbind()
    plain, _ = run_with(program, batch, native=False, recompute=Recompute())
    assert_identical(run_with(program, batch, native=False)[0], plain)


def test_copies_cannot_run_before_the_backward_pass_in_any_order(program):
    target = dataclasses.replace(program._device.target, recompute=Recompute(layers=True))
    model = compile_step(program.forward, target).model
    late = {model.graph.outputs[1]}  # the model's output
    for node in model.graph:
        if not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    copies = [node for node in model.graph if str(node.name).endswith("/again")]
    assert copies
    assert [node.name for node in copies if late.isdisjoint(node.outputs)] == []


CHECKPOINTS = {
    "none": lambda m, x: m.layers(x),
    "each layer": lambda m, x: functools.reduce(lambda h, f: checkpoint(f, h, use_reentrant=False), m.layers, x),
    "reentrant": lambda m, x: checkpoint_sequential([*m.layers, nn.Identity()], 5, x, use_reentrant=True),
}


def checkpointed(way):
    """One block serves three times, so the names of modules could not tell the checkpoints apart."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 32, batch_first=True), *[Block()] * 3)
    return Lambda(lambda m, x: CHECKPOINTS[way](m, m.first(x)).mul(0.1).sin(), first=nn.Linear(8, 8), layers=layers)


def test_a_models_own_checkpoints_keep_their_inputs_alone_and_change_no_bit():
    batches, results, kept = torch.randn(2, 2, 3, 5, 8), {}, {}
    for way in CHECKPOINTS:
        trainer = ORTTrainer(checkpointed(way), None, optim.AdamConfig(), "mse", {"utils": {"seed": 1}})
        results[way] = [trainer.train_step(*batch) for batch in batches], trainer.state_dict()["model"]
        kept[way] = len(kept_for_backward(trainer._programs._entries[0].program.step.model.unpack()))
    assert_identical(results, dict.fromkeys(CHECKPOINTS, results["none"]))
    assert kept["reentrant"] == kept["each layer"] <= 10 < kept["none"] / 3


def test_checkpoints_inside_an_ortmodule():
    x, gradients, saved = torch.randn(3, 5, 8), {}, {}
    for way in ("none", "each layer"):
        model = checkpointed(way)
        sizes = saved[way] = []
        wrapped = ORTModule(model)
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()) or t, lambda t: t):
            y = wrapped(x)
        gradients[way] = torch.autograd.grad(y.sum(), list(model.parameters()))
    assert_identical(gradients["each layer"], gradients["none"])
    assert sum(saved["each layer"]) < sum(saved["none"]) / 2


def test_a_gated_gelu_is_recomputed():
    model = Lambda(lambda m, x: m.narrow(nn.functional.gelu(m.gate(x)) * m.wide(x)))
    model.gate, model.wide, model.narrow = nn.Linear(6, 8), nn.Linear(6, 8), nn.Linear(8, 3)
    options = {"graph_transformer": {"gelu_recompute": True}}
    trainer = ORTTrainer(model, None, optim.SGDConfig(), "cross_entropy", options)
    trainer.train_step(*classification_batches(1))
    graph = trainer._programs._entries[0].program.step.model.unpack().graph
    assert {node.op_type for node in graph if str(node.name).endswith("/again")} & {"GatedUnit", "Gelu"}


def test_a_model_with_nothing_to_recompute_warns():
    options = {"graph_transformer": {"gelu_recompute": True}}
    with pytest.warns(UserWarning, match="recompute GELUs, but the model has none"):
        ORTTrainer(mlp(), None, optim.SGDConfig(), "cross_entropy", options).train_step(*classification_batches(1))


@pytest.mark.parametrize("disk", ["free", "full"])
def test_pytorchs_activations_wait_in_a_file(disk, monkeypatch):
    weight = torch.randn(200, 200, requires_grad=True)

    def forward():
        hidden = (weight @ weight).tanh()
        return hidden[3:, ::2].T.square().sum(), torch.multiprocessing.reductions.StorageWeakRef(
            hidden.untyped_storage()
        )

    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    if disk == "full":
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda buffering: Full())
    expected = torch.autograd.grad(forward()[0], weight)
    with spilling.spilled_activations([weight]):
        loss, memory = forward()
        assert memory.expired() == (disk == "free")
        assert_identical(torch.autograd.grad(loss, weight), expected)


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_an_edit_to_a_saved_activation_is_an_error_wherever_it_waits(room):
    weight = torch.randn(200, 200, requires_grad=True)
    with spilling.spilled_activations([weight], room):
        loss = weight.tanh().add_(1).sum()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_torch_func_is_refused_by_name_and_not_for_the_hooks_that_spill():
    model = Lambda(lambda m, x: torch.func.grad(lambda y: m.layer(y).tanh().sum())(x).sum(), layer=nn.Linear(3, 1))
    with pytest.raises(UnsupportedModelError, match=r"torch\.func\.grad"):
        ORTTrainer(model, None, optim.SGDConfig()).train_step(torch.randn(2, 3))
