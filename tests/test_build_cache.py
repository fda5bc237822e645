"""The build cache: what hits, what must not, and what a bad entry or a bad folder does."""

import copy
import dataclasses
import errno
import logging
import os
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from click.testing import CliRunner
from onnx import helper, numpy_helper
from torch import nn

from ort_trainer import ConfigError, ExportMismatchError, ORTTrainer, ORTTrainerOptions, optim, register_gradient
from ort_trainer._base import cache_folder
from ort_trainer._base.cache_folder import VARIABLE, CacheFolder, find_folder
from ort_trainer._cli import cli
from ort_trainer._compile.autodiff import RULES
from ort_trainer._runtime import step_cache
from ort_trainer._runtime.packed import PackedStep
from tests.support import ROOT, Lambda, assert_follows_pytorch, assert_identical, classification_batches, mlp

pytestmark = pytest.mark.exports

UNCHECKED = {"debug": {"check_model_export": False}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "cache"))
    return find_folder()


@pytest.fixture
def compiles():
    with mock.patch.object(step_cache, "compile_step", wraps=step_cache.compile_step) as spy:
        yield spy


def train(options=None):
    """Returns a trainer after two steps, the same each time."""
    torch.manual_seed(0)
    model = mlp()
    trainer = ORTTrainer(model, None, torch.optim.SGD(model.parameters(), lr=0.1), "cross_entropy", options)
    for batch in classification_batches(2):
        trainer.train_step(batch)
    return trainer


def weights(trainer):
    return trainer.state_dict(pytorch_format=True)


def forward_of(trainer):
    return trainer._programs._entries[-1].program.forward


def replace_entry(folder, trainer, change):
    """Stores another step under the key of the trainer's, with a checksum that holds."""
    key = step_cache._group(forward_of(trainer).digest), repr(trainer._programs._device.target)
    step = PackedStep.from_bytes(folder.read(*key))
    model = dataclasses.replace(step.model, serialized=change(step.model.serialized))
    folder.write(*key, dataclasses.replace(step, model=model).to_bytes())


def with_a_wrong_operator(serialized):
    model = onnx.load_from_string(serialized)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    return model.SerializeToString()


def test_a_hit_compiles_nothing_is_checked_and_trains_the_same(folder, compiles, caplog):
    first = train()
    with caplog.at_level(logging.INFO, "ort_trainer"):
        second = train()
    assert compiles.call_count == 1
    assert "agrees with PyTorch" in caplog.text
    assert_identical(weights(second), weights(first))
    assert second._frontend.cache.has(forward_of(second).digest)
    assert not second._frontend.cache.has("another digest")


def test_a_hit_reads_no_model_and_parses_no_graph(folder):
    forward = forward_of(trainer := train())
    program = trainer._programs._entries[-1].program
    without_model = mock.Mock(spec=["varying_numbers"], written=(), assumptions=(), digest=forward.digest)
    without_model.guards = forward.guards
    with mock.patch.object(ir, "from_proto", side_effect=AssertionError):
        hit = type(program)(without_model, program.state, program._device, program._gradient_memory, program._cache)
        hit.open()
    assert hit.is_from_cache
    assert hit.step == program.step


def test_noise_sites_survive_storing():
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 3))
    trainer = ORTTrainer(model, None, optim.SGDConfig(), "cross_entropy")
    trainer.train_step(*classification_batches(1))
    step = trainer._programs._entries[-1].program.step
    assert isinstance(step.noise[0].dims[0], ir.SymbolicDim)
    assert PackedStep.from_bytes(step.to_bytes()) == step


def test_the_digest_covers_the_fields_that_compiling_reads():
    forward = forward_of(train())
    changes = {
        "loss_index": None,
        "trainable": frozenset(["0.bias"]),
        "parameters": frozenset(),
        "guards": dataclasses.replace(forward.guards, dims={}),
    }
    digests = {dataclasses.replace(forward, **{name: value}).digest for name, value in changes.items()}
    assert len(digests - {forward.digest}) == len(changes)


@pytest.mark.parametrize(
    "options",
    [
        {"utils": {"frozen_weights": ["0.bias"]}},
        {"utils": {"native_kernels": False}},
        {"device": {"threads": 7}},
        {"mixed_precision": {"enabled": True, "dtype": "bfloat16"}},
    ],
    ids=str,
)
def test_an_option_that_changes_the_step_has_its_own_entry(folder, options):
    train()
    count = len(folder.entries())
    cached = train(options)
    assert len(folder.entries()) > count
    uncached = ORTTrainerOptions(options)
    uncached.utils.cache_dir = False
    assert_identical(weights(cached), weights(train(uncached)))


def test_another_installation_does_not_hit(folder, compiles, monkeypatch):
    train()
    monkeypatch.setattr(step_cache.metadata, "version", lambda name: "0.1")
    monkeypatch.setattr(step_cache, "_INSTALLATION", step_cache._describe_installation())
    train()
    assert compiles.call_count == 2


def test_an_edit_to_our_source_is_another_installation(tmp_path, monkeypatch):
    monkeypatch.setattr(step_cache, "__file__", str(tmp_path / "_runtime" / "step_cache.py"))
    assert step_cache._describe_installation() is None
    (tmp_path / "rule.py").write_text("slope = 1")
    before = step_cache._describe_installation()
    (tmp_path / "rule.py").write_text("slope = 2")
    assert step_cache._describe_installation() not in (before, None)


def test_a_registered_rule_neither_reads_nor_writes_the_cache(folder, monkeypatch):
    usual = weights(train(UNCHECKED))
    (entry,) = folder.entries()
    stored = entry.path.read_bytes()
    monkeypatch.setitem(RULES, "Tanh", RULES["Tanh"])  # restores it afterwards
    register_gradient("Tanh")(lambda op, node, grad: [grad])
    assert not torch.equal(weights(train(UNCHECKED))["0.weight"], usual["0.weight"])
    assert [entry.path.read_bytes() for entry in folder.entries()] == [stored]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_entry_is_built_again_and_mended(folder, compiles, damage):
    expected = weights(train(UNCHECKED))
    (entry,) = folder.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert_identical(weights(train(UNCHECKED)), expected)
    train()
    assert compiles.call_count == 2


@pytest.mark.parametrize("is_read_only", [False, True])
@pytest.mark.parametrize("change", [with_a_wrong_operator, lambda _: b"no model"], ids=["wrong", "unloadable"])
def test_a_cached_step_that_fails_is_dropped_and_built_once_more(folder, compiles, change, is_read_only, monkeypatch):
    options = {"utils": {"native_kernels": False}}
    first = train(options)
    replace_entry(folder, first, change)
    if is_read_only:
        monkeypatch.setattr(CacheFolder, "remove", lambda self, group: None)
    assert_identical(weights(train(options)), weights(first))
    assert compiles.call_count == 2
    assert len(folder.entries()) == is_read_only


def test_a_new_step_that_fails_its_check_is_not_kept(folder, compiles, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", RULES["Sigmoid"])
    with pytest.raises(ExportMismatchError):
        train()
    assert (compiles.call_count, folder.entries()) == (1, [])


def test_a_folder_that_cannot_be_made_means_building(tmp_path):
    (tmp_path / "file").touch()
    assert train({"utils": {"cache_dir": tmp_path / "file" / "cache"}}).train_step_info.step == 2


def test_a_full_disk_means_building_and_leaves_nothing(folder):
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert train().train_step_info.step == 2
    assert not list(folder.path.iterdir())


def test_the_option_goes_before_the_variable_and_that_before_the_default(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folder.platformdirs, "user_cache_dir", lambda name, appauthor: str(tmp_path / name))
    monkeypatch.delenv(VARIABLE)
    assert find_folder().path == tmp_path / "ort_trainer"
    monkeypatch.setenv(VARIABLE, "0")
    assert find_folder() is None
    train({"utils": {"cache_dir": str(tmp_path / "option")}})
    monkeypatch.setenv(VARIABLE, str(tmp_path / "variable"))
    train({"utils": {"cache_dir": False}})
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["option"]
    for wrong in (True, "", 0):
        with pytest.raises(ConfigError, match="a folder or False"):
            ORTTrainerOptions({"utils": {"cache_dir": wrong}})


def test_a_user_without_a_home_has_no_cache(monkeypatch):
    for variable in (VARIABLE, "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError))
    assert find_folder() is None


def test_options_that_were_pickled_before_there_was_a_cache_still_train():
    options = ORTTrainerOptions()
    del options.utils.cache_dir
    assert train(pickle.loads(pickle.dumps(options))).options.utils.cache_dir is None


def test_entries_hold_no_weights(folder):
    torch.manual_seed(0)
    model = Lambda(lambda self, x: (x @ self.frozen @ self.weight + self.outside).square().mean())
    model.weight = nn.Parameter(torch.randn(4, 4))
    model.frozen = nn.Parameter(torch.randn(4, 4), requires_grad=False)
    model.outside = torch.randn(4)
    before = copy.deepcopy([model.weight, model.frozen, model.outside])
    assert_follows_pytorch(model, [(torch.randn(3, 4),)])
    (entry,) = folder.entries()
    assert not any(tensor.detach().numpy().tobytes()[:8] in entry.path.read_bytes() for tensor in before)


@pytest.mark.parametrize(("table", "entries"), [(np.random.rand(20, 20), 0), (np.tri(20), 1)], ids=["learned", "mask"])
def test_a_step_with_an_array_that_looks_learned_is_not_stored(folder, table, entries):
    table = table.astype(np.float32)
    model = Lambda(lambda self, x: (x @ torch.from_numpy(table) * self.weight).square().mean(), weight=torch.ones(20))
    assert_follows_pytorch(model, [(torch.randn(3, 20),)], tolerance=1e-4)
    assert len(folder.entries()) == entries


def test_a_step_with_a_table_that_the_forward_computes_is_stored(folder):
    def forward(self, x):
        return (x @ torch.arange(400.0).sin().view(20, 20) * self.weight).square().mean()

    assert_follows_pytorch(Lambda(forward, weight=torch.ones(20)), [(torch.randn(3, 20),)], tolerance=1e-4)
    assert len(folder.entries()) == 1


@pytest.mark.parametrize(("width", "entries"), [(8, 0), (2, 1)])
def test_a_file_with_larger_constants_is_not_stored(folder, width, entries):
    quantized = numpy_helper.from_array(np.ones((width, width), np.int8), "quantized")
    weight = numpy_helper.from_array(np.random.rand(width, 3).astype(np.float32), "weight")
    nodes = [
        helper.make_node("Cast", ["quantized"], ["frozen"], to=onnx.TensorProto.FLOAT),
        helper.make_node("MatMul", ["x", "frozen"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "weight"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, ["n", size]) for name, size in (("x", width), ("y", 3)))
    graph = helper.make_graph(nodes, "file", [x], [y], [quantized, weight])
    file = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    for _ in range(2):
        trainer = ORTTrainer(file, None, optim.SGDConfig(), "cross_entropy")
        trainer.train_step(*classification_batches(1, inputs=width))
    assert len(folder.entries()) == entries
    assert trainer._programs._entries[-1].program.is_from_cache == entries


@pytest.mark.parametrize(("size", "count"), [(10_000, 100), (20_000, 9)])
def test_the_entries_used_least_recently_make_room(tmp_path, monkeypatch, size, count):
    monkeypatch.setattr(cache_folder, "MAX_BYTES", size)
    monkeypatch.setattr(cache_folder, "MAX_ENTRIES", count)
    folder = CacheFolder(tmp_path)
    for index in range(9):
        folder.write(str(index), "", bytes(1000))
        os.utime(folder._path(str(index), ""), (index, index))
    assert folder.read("0", "")
    folder.write("9", "", bytes(1000))
    folder.write("too large", "", bytes(5000))
    assert [name for name in [*"0123456789", "too large"] if not folder.has(name)] == ["1", "too large"]


def test_an_entry_under_another_name_is_not_taken(tmp_path):
    folder = CacheFolder(tmp_path)
    folder.write("one", "", b"content")
    folder._path("one", "").rename(folder._path("other", ""))
    assert folder.read("other", "") is None


def test_info_shows_the_cache_and_clears_only_what_is_ours(folder, monkeypatch):
    folder.write("group", "variant", b"content")
    (entry,) = folder.entries()
    (folder.path / f".{entry.path.name}.{'0' * 12}.partial").touch()  # of a process that was killed
    (folder.path / "inner").mkdir()
    foreign = [folder.path / name for name in ("notes.txt", "my.ortstep", f"inner/{entry.path.name}")]
    for path in foreign:
        path.touch()
    assert f"Build cache: {folder.path} (1 entry, 0.0 of 1024 MB)" in CliRunner().invoke(cli, ["info"]).stdout
    assert "(0 entries" in CliRunner().invoke(cli, ["info", "--clear-cache"]).stdout
    assert {path for path in folder.path.rglob("*") if path.is_file()} == set(foreign)
    monkeypatch.setenv(VARIABLE, "0")
    assert "Build cache: off" in CliRunner().invoke(cli, ["info", "--clear-cache"]).stdout


WRITER = """
import sys
from pathlib import Path
from ort_trainer._base.cache_folder import CacheFolder

folder = CacheFolder(Path(sys.argv[1]))
for _ in range(30):
    folder.write("group", "variant", sys.argv[2].encode() * 100_000)
    assert folder.read("group", "variant") in (b"a" * 100_000, b"b" * 100_000)
"""


def test_processes_that_write_one_entry_at_once_only_ever_read_a_whole_one(tmp_path):
    CacheFolder(tmp_path).write("group", "variant", b"a" * 100_000)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, letter], cwd=ROOT) for letter in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert len(list(tmp_path.iterdir())) == 1


MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.factor = 2.0

    def forward(self, x):
        y = self.linear(x).tanh() * self.factor
        if x.shape[0] > 8:
            y = y + 1
        return y.square().mean()
"""
# The trainer's own check is off, so only the key stands between an edit and a stale step.
SCRIPT = """
import logging, runpy, sys, torch
from tests.support import assert_follows_pytorch

logging.basicConfig(stream=sys.stdout)
logging.getLogger("ort_trainer").setLevel("INFO")
model = runpy.run_path(sys.argv[1])["Model"]()
assert_follows_pytorch(model, [(torch.randn(size, 4),) for size in (3, 12)])
"""


def hits_in_a_new_process(path, source):
    """Trains beside PyTorch on both sides of the branch. Tells for each side whether it came from the cache."""
    path.write_text(source)
    command = [sys.executable, "-c", SCRIPT, path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return ["from the cache" in build for build in result.stdout.split("Building for")[1:]]


def test_a_new_process_hits_until_the_model_is_edited(folder, tmp_path):
    path = tmp_path / "model.py"
    assert hits_in_a_new_process(path, MODEL) == [False, False]
    assert hits_in_a_new_process(path, MODEL) == [True, True]
    assert hits_in_a_new_process(path, MODEL.replace("y + 1", "y - 1")) == [True, False]
    assert hits_in_a_new_process(path, MODEL.replace("2.0", "3.0")) == [False, False]
    assert hits_in_a_new_process(path, MODEL.replace("tanh", "sin")) == [False, False]


def test_a_hit_loads_no_translations(folder, tmp_path):
    path = tmp_path / "model.py"
    path.write_text(MODEL)
    command = [sys.executable, "-c", f"{SCRIPT}print('onnxscript' in sys.modules)", path]
    outputs = [subprocess.check_output(command, cwd=ROOT, text=True) for _ in range(2)]
    assert [output.split()[-1] for output in outputs] == ["True", "False"]
