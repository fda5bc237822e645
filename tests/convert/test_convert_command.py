"""`ort-trainer convert` on the files that users hold."""

import errno
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from ort_trainer._convert import fused, runtime, upgrades
from tests.convert.support import assert_same, command, operators, parse, random_feeds, run, session
from tests.support import ROOT, shared_file

OLD_MODELS = [
    "bert_toy_optimized_opset10",
    "bert_toy_optimized_opset12",
    "bias_trainabledropout_residual_fusion",
    "dropout_opset10",
    "test_training_model_opset9",
]
MATCH = "outputs match the input's"


def network(opset=9, middle="TrainableDropout"):
    body = f"h = MatMul (x, w) d = {middle} (h) y = Softmax (d)"
    return parse(f"g (float[n, 2, 32] x) => (float[n, 2, 32] y) {{ {body} }}", opset, w=(32, 32))


def assert_is_the_network(path):
    plain = network(middle="Identity")
    assert_same(run(path, random_feeds(plain)), run(plain, random_feeds(plain)))


def save_with_external_data(model, path, location="weights.bin"):
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0, convert_attribute=True)


@pytest.fixture
def source(tmp_path):
    onnx.save(network(), path := tmp_path / "old.onnx")
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "new.onnx"


@pytest.fixture
def refusal(tmp_path):
    """The message of a command that must fail and leave every file as it was."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def refusal(*arguments):
        before, result = contents(), command(*arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        assert contents() == before
        return result.stderr

    return refusal


@pytest.mark.parametrize("options", [[], ["--opset", 20], ["--inference"]], ids=str)
@pytest.mark.parametrize("name", OLD_MODELS)
def test_microsofts_old_models_convert_and_run(name, options, target, tmp_path):
    source = shared_file(f"original/old-models/{name}.onnx")
    result = command(source, target, *options)
    assert (result.exit_code, result.stderr) == (0, "")
    assert MATCH in result.stdout
    onnx.checker.check_model(target, full_check=True)
    old, tokens = onnx.load(source), np.random.default_rng(0).integers(0, 90, (3, 7))
    feeds = random_feeds(old) or {"input_ids": tokens, "token_type_ids": tokens % 2, "input_mask": (tokens > 9) * 1}
    feeds = {value.name: feeds[value.name] for value in session(target).get_inputs()}
    if name.startswith("bias"):
        expected = [feeds["A"] + feeds["B"] + feeds["R"]]
    else:  # the runtime's old Dropout says that it kept nothing
        expected = [np.ones_like(array) if array.dtype == bool else array for array in run(old, feeds)]
    assert_same(run(target, feeds), expected)
    again = command(target, tmp_path / "again.onnx", *options)
    assert "nothing to change" in again.stdout
    assert (tmp_path / "again.onnx").read_bytes() == target.read_bytes()


def test_the_tool_reports_its_changes_and_imports_no_torch(source, target):
    call = [sys.executable, "-X", "importtime", ROOT / "tools/convert_model.py", source, target]
    result = subprocess.run(call, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 0
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime.capi" in imported
    assert "torch._C" not in imported
    for text in ("opset 9 -> 12", "1 x TrainableDropout", MATCH, "'training_mode' is true"):
        assert text in result.stdout
    assert_is_the_network(target)


def test_the_interface_and_the_metadata_stay(source, target):
    old = network()
    old.doc_string, old.model_version, old.graph.node[0].name = "Résumé", 3, "projection"
    old.metadata_props.add(key="labels", value="猫,犬")
    onnx.save(old, source)
    command(source, target, "--inference", "--opset", 18)
    new = onnx.load(target)
    for field in ("doc_string", "model_version", "metadata_props"):
        assert getattr(new, field) == getattr(old, field)
    for field in ("input", "output", "initializer"):
        assert getattr(new.graph, field) == getattr(old.graph, field)
    assert new.graph.node[0].name == "projection"


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
def test_weights_that_are_listed_as_inputs(ir_version, inputs, source, target):
    """IR 3 had to list them. Later it means that they can be fed."""
    old = network(8, "Dropout")
    old.ir_version = ir_version
    old.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [32, 32]))
    onnx.save(old, source)
    assert MATCH in command(source, target).stdout
    assert [value.name for value in onnx.load(target).graph.input] == [*inputs, "training_mode"]
    assert_is_the_network(target)


def test_the_habits_of_early_exporters(source, target):
    old = network()
    old.opset_import[0].domain, old.graph.name = "ai.onnx", ""
    for node in old.graph.node:
        node.name = "layer"
    old.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    old.graph.output[0].type.tensor_type.ClearField("shape")
    old.graph.value_info.append(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT, [7]))
    old.graph.node[0].doc_string = "C:/Users/Ren?/model.py"
    source.write_bytes(old.SerializeToString().replace(b"Ren?", "René".encode("cp1252")))
    assert command(source, target).exit_code == 0
    onnx.checker.check_model(target, full_check=True)
    assert_is_the_network(target)


def test_an_output_whose_rank_only_a_run_tells(source, target):
    onnx.save(parse("g (float[n, 1, 4] x) => (float[] y) { y = Squeeze (x) }", 9), source)
    assert command(source, target).stderr == ""
    onnx.checker.check_model(target, full_check=True)


def test_an_input_without_a_shape_converts_with_a_warning(source, target):
    onnx.save(parse("g (float[] x) => (float[] y) { y = Softmax (x) }", 9), source)
    assert "how many axes 'x' has" in command(source, target, "--opset", 13).stderr
    assert_same(run(target, {"x": np.ones((1, 2, 2), np.float32)}), [np.full((1, 2, 2), 0.25, np.float32)])


def test_a_model_of_the_newest_opset_comes_down_to_the_runtimes(source, target):
    text = "g (float[2] x) => (float[2] y) { y = Relu (x) }"
    onnx.save(parse(text, onnx.defs.onnx_opset_version(), ir_version=onnx.IR_VERSION), source)
    assert command(source, target).exit_code == 0
    assert run(target, {"x": np.float32([-1, 1])})[0].tolist() == [0, 1]


def test_a_file_that_the_runtime_optimized(source, target):
    body = """h = MatMul (x, w) b = Add (h, c) s = Div (b, root) e = Erf (s) p = Add (e, one) m = Mul (b, p)
        g = Mul (m, half) r = Add (g, x) y = LayerNormalization (r, c, c)"""
    numbers = {name: np.array(value, np.float32) for name, value in {"root": 2**0.5, "one": 1, "half": 0.5}.items()}
    old = parse(f"g (float[n, 5, 8] x) => (float[n, 5, 8] y) {{ {body} }}", 17, w=(8, 8), c=(8,), **numbers)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(source)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(old.SerializeToString(), options, providers=["CPUExecutionProvider"])
    assert "com.microsoft.BiasGelu" in operators(onnx.load(source))
    assert MATCH in command(source, target, "--opset", 12).stdout
    assert [entry.domain for entry in onnx.load(target).opset_import] == [""]
    assert_same(run(target, random_feeds(old)), run(old, random_feeds(old)), 1e-4)


def test_an_operator_that_only_the_runtime_has_stays_with_a_warning(source, target):
    onnx.save(parse("g (float[3, 3] x) => (float[3, 3] y) { y = ms.Inverse (x) }", 9), source)
    result = command(source, target)
    assert MATCH in result.stdout
    assert "only ONNX Runtime has them: Inverse" in result.stderr


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (float[n, 4] x) => (float[n, 4] y) { y = ms.BiasDropout (x, b) }", "does not load"),
        ("g (float[n, 4] x) => (float[77, 4] y) { y = Reshape (x, s) }", "does not run on made-up data"),
        ("g (float[n, 4] x) => (float[n, 4] y) { y = RandomUniformLike (x) }", "all outputs are random"),
    ],
)
def test_it_says_when_it_could_not_compare(text, reason, source, target):
    onnx.save(parse(text, 12, b=(4,), s=np.int64([77, 4])), source)
    result = command(source, target)
    assert result.exit_code == 0
    assert reason in result.stderr
    assert MATCH not in result.stdout


def test_a_conversion_that_changes_the_outputs_is_not_written(source, target, refusal, monkeypatch):
    monkeypatch.delitem(upgrades.RULES, ("Softmax", 13))
    target.write_text("earlier")
    assert "output 'y' differs" in refusal(source, target, "--opset", 13)
    assert MATCH not in command(source, target, "--opset", 13, "--no-check").stdout
    assert onnx.load(target).opset_import[0].version == 13


def test_a_result_that_the_runtime_cannot_load_is_not_written(source, target, refusal, monkeypatch):
    monkeypatch.setitem(
        fused.RULES, "Gelu", lambda op, node: op.cast_like(op.Erf(op.Cast(*node.inputs, to=16)), *node.inputs)
    )
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = ms.Gelu (x) }", 13), source)
    assert "does not load in ONNX Runtime" in refusal(source, target)


@pytest.mark.parametrize("middle", ["TrainableDropout", "Identity"])
def test_external_data_comes_along(middle, source, tmp_path):
    old = network(middle=middle)
    old.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(np.ones(9))))
    save_with_external_data(old, source)
    target = tmp_path / "ein neuer Ordner" / "模型.onnx"
    assert MATCH in command(source, target).stdout
    (tmp_path / "weights.bin").unlink()
    assert_is_the_network(target)


def test_links_as_in_a_hugging_face_cache(tmp_path, target):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    save_with_external_data(network(middle="Identity"), snapshot / "model.onnx")
    for index, path in enumerate(list(snapshot.iterdir())):
        path.symlink_to(path.replace(blobs / str(index)))
    assert MATCH in command(snapshot / "model.onnx", target).stdout
    assert_is_the_network(target)


def test_external_data_that_is_missing_short_or_elsewhere(tmp_path, target, refusal):
    (folder := tmp_path / "model").mkdir()
    save_with_external_data(network(), source := folder / "old.onnx")
    assert "belongs to the input" in refusal(source, folder / "weights.bin")
    outside = (folder / "weights.bin").replace(tmp_path / "outside.bin")
    assert "its weights are in 'weights.bin', and there is no such file" in refusal(source, target)
    (folder / "weights.bin").symlink_to(outside)
    assert "outside its folder" in refusal(source, target)
    outside.replace(folder / "weights.bin").write_bytes(bytes(100))
    assert "cut short" in refusal(source, target)


def test_the_input_is_never_the_output(source, tmp_path, refusal):
    (tmp_path / "link.onnx").symlink_to(source)
    for name in ("old.onnx", "link.onnx", f"../{tmp_path.name}/old.onnx"):
        assert "never changed" in refusal(source, tmp_path / name)


def test_an_existing_output_is_replaced_only_if_it_is_a_model(source, target, tmp_path, refusal):
    assert "Wrote" in command(source, target).stdout
    assert "Replaced" in command(source, target, "--opset", 14).stdout
    assert onnx.load(target).opset_import[0].version == 14
    np.savez(tmp_path / "data.npz", x=np.ones(3))
    assert "not an ONNX model" in refusal(source, tmp_path / "data.npz")
    assert "is a folder" in refusal(source, tmp_path)


def test_an_output_that_cannot_be_written(source, target, refusal, monkeypatch):
    assert "Cannot write" in refusal(source, source / "new.onnx")

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert f"Cannot write {str(target)!r}: No space left" in refusal(source, target)


def test_sigterm_leaves_nothing_behind(source, target, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx.checker, "check_model", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert command(source, target).exit_code == 143
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (b"some notes\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (network().SerializeToString()[:2000], "cut short"),
        (network(6, "Relu").SerializeToString(), "the oldest that converts is 7"),
        (network(9, "Mystery").SerializeToString(), "Mystery (the node that gives 'd'): this operator is not known"),
        (network(9, "ms.Mystery").SerializeToString(), "com.microsoft.Mystery"),
        (network(9, "local.Mystery").SerializeToString(), "local.Mystery"),
        (network(9, "Round").SerializeToString(), "own opset, 9, does not have this operator"),
        (network(9, "Pad").SerializeToString(), "Pad (the node that gives 'd'): its inputs or attributes"),
        (network(12, "Gather").SerializeToString(), "not valid ONNX"),
        (network(9, "Constant <worth = 1>").SerializeToString(), "Constant (the node that gives 'd'): its inputs"),
        (parse("g (float x) => (float y) { y = Add (x, lost) }", 9).SerializeToString(), "uses 'lost'"),
        (parse("g (float x) => (float y) { y = Add (x, z) z = Neg (y) }", 9).SerializeToString(), "cycle"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_bad_file_gets_a_clear_message(content, message, source, target, refusal):
    source.write_bytes(content)
    assert message in refusal(source, target)


def test_bad_arguments_get_a_clear_message(source, target, tmp_path, refusal):
    assert "There is no file" in refusal(tmp_path / "absent.onnx", target)
    assert "Cannot read" in refusal(tmp_path, target)
    assert "12 or later, not 11" in refusal(source, target, "--opset", 11)
    assert "opset" in refusal(source, target, "--opset", runtime.newest_opset() + 1)


def test_a_file_with_changed_bytes_converts_or_is_refused(source, target):
    body = """h = Gemm <transB = 1> (x, w, b) d, m = TrainableDropout <seed = 5> (h, r) c = Clip <max = 1.0> (d)
        u = Unsqueeze <axes = [0]> (c) g = ms.BiasGelu (u, b) y = Softmax (g)"""
    old = parse(f"g (float[n, 2] x) => (float[1, n, 2] y) {{ {body} }}", 9, w=(2, 2), b=(2,), r=np.float32([0.1]))
    random, statuses = np.random.default_rng(0), set()
    for _ in range(150):
        content = bytearray(old.SerializeToString())
        content[random.integers(len(content))] = random.integers(256 if random.integers(2) else 24)
        source.write_bytes(content)
        target.unlink(missing_ok=True)
        statuses.add(status := command(source, target, "--opset", 18).exit_code)
        assert set(source.parent.iterdir()) == ({source} if status else {source, target})
    assert statuses == {0, 1}


@pytest.mark.slow
def test_a_model_of_more_than_2_gib(source, target, tmp_path):
    rows, width = 300_000, 1024
    body = "a = Gather (p, ids) b = Gather (q, ids) s = Add (a, b) y = TrainableDropout (s)"
    old, size = parse(f"g (int64[n] ids) => (float[n, {width}] y) {{ {body} }}", 9), rows * width * 4
    data = np.memmap(tmp_path / "weights.bin", np.float32, "w+", shape=(2, rows, width))
    data[0, 1], data[0, -1], data[1, -1] = 1, 2, 3
    data.flush()
    for index, name in enumerate("pq"):
        tensor = old.graph.initializer.add(name=name, dims=[rows, width], data_type=1, data_location=1)
        for key, value in {"location": "weights.bin", "offset": index * size, "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
    source.write_bytes(old.SerializeToString())
    assert MATCH in command(source, target).stdout
    assert {path.name for path in tmp_path.iterdir()} == {"old.onnx", "weights.bin", "new.onnx", "new.onnx.data"}
    (tmp_path / "weights.bin").unlink()
    assert run(target, {"ids": np.int64([0, 1, rows - 1])})[0].mean(1).tolist() == [0, 1, 5]
    (tmp_path / "new.onnx.data").unlink()
