"""What is saved comes back with the same types and bits, or is refused at the save."""

import enum
import io
import json
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from ort_trainer import CheckpointError, checkpoint
from ort_trainer.checkpoint import _tree, _write
from ort_trainer.checkpoint._load import to_torch
from ort_trainer.checkpoint._read import StoredArray, open_checkpoint
from ort_trainer.checkpoint._schema import MAX_DEPTH
from ort_trainer.checkpoint._write import write


def make_state(weights=None, **parts):
    return {
        "model": {"full_precision": weights or {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}},
        "trainer_options": {"optimizer_name": "AdamOptimizer"},
        **parts,
        "train_step_info": {"step": 7, "optimization_step": 3},
    }


def round_trip(value, **options):
    file = io.BytesIO()
    write(file, make_state(user_dict={"value": value}))
    with open_checkpoint(file, **options) as state:
        return state["user_dict"]["value"]


def fingerprint(value):
    """Equal only for values of the same types, order and contents, NaN and -0.0 included."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), tuple((fingerprint(key), fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(fingerprint, value))
    if isinstance(value, set | frozenset):
        return type(value), frozenset(map(fingerprint, value))
    return type(value), value if isinstance(value, int) else repr(value)


def nest(depth):
    value = 0
    for _ in range(depth):
        value = {"k": value}
    return value


texts = st.text(st.characters(), max_size=6) | st.sampled_from(["a/b", "%2F", "1", "dict", "\ud83d\ude00", "\x00"])
keys = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts | st.binary(max_size=6)
keys |= st.tuples(keys, keys) | st.frozensets(keys, max_size=2)
arrays = hnp.arrays(hnp.scalar_dtypes() | hnp.unicode_string_dtypes(), hnp.array_shapes(min_dims=0, min_side=0))
scalars = hnp.arrays(hnp.scalar_dtypes(), ()).map(lambda array: array[()])
values = st.recursive(
    keys | st.floats() | st.complex_numbers() | arrays | arrays.map(np.transpose) | scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.sets(keys, max_size=3)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(values)
def test_any_plain_data_comes_back_and_is_valid_safetensors(value):
    file = io.BytesIO()
    state = make_state(user_dict={"value": value})
    write(file, state)
    assert fingerprint(checkpoint.load(file)) == fingerprint(state)
    assert "model/full_precision/w" in dict(safetensors.deserialize(file.getvalue()))


@pytest.mark.parametrize(
    "value",
    [
        pytest.param([10**5000, {-(10**5000): np.ones(1)}], id="more digits than Python prints"),
        [float("nan"), float("-inf"), -0.0, complex("nan-infj")],
        Counter("abca"),
        bytearray(b"\x00\xff"),
        {1: np.zeros(1), "1": np.ones(1), "a/b": np.zeros(2), "a": {"b": np.ones(2)}},
        {"tuple": [1], "array": ["w", "F32"]},
        [np.str_("é"), np.str_(""), np.bytes_(b"a"), np.float64(1), ml_dtypes.bfloat16(1.5)],
        np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T,
        nest(MAX_DEPTH - 2),
    ],
)
def test_awkward_values_come_back(value):
    assert fingerprint(round_trip(value)) == fingerprint(value)


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ],
)
def test_tensors_come_back_as_tensors(dtype):
    matrix = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype))
    tensors = [matrix, matrix.T, matrix[:, ::2], matrix[1, 1], matrix[:0], matrix.conj(), matrix[0].expand(2, 4)]
    for loaded, saved in zip(round_trip(tensors, to_tensor=to_torch), tensors, strict=True):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_only_tensors_go_through_to_tensor():
    saved = [np.ones(2), torch.ones(2, requires_grad=True) * 2, torch.nn.Parameter(torch.ones(2))]
    loaded = round_trip(saved, to_tensor=torch.from_numpy)
    assert list(map(type, loaded)) == [np.ndarray, torch.Tensor, torch.nn.Parameter]
    assert [tensor.requires_grad for tensor in loaded[1:]] == [False, True]
    assert {type(array) for array in round_trip(saved)} == {np.ndarray}


@pytest.mark.parametrize(
    "value",
    [
        object(),
        Path("data"),
        defaultdict(list),
        namedtuple("Point", "x")(1),
        enum.IntEnum("Color", "RED").RED,
        np.array([None]),
        np.zeros(1, [("a", "f4")]),
        np.ma.array([1]),
        torch.ones(1, device="meta"),
        torch.eye(2).to_sparse(),
        {torch.ones(1): 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_come_back_is_refused_by_path_before_anything_is_written(tmp_path, value):
    with pytest.raises(CheckpointError, match=r"user_dict\['log'\]\[1\]"):
        write(tmp_path / "new" / "a.ckpt", make_state(user_dict={"log": [0, value]}))
    assert list(tmp_path.iterdir()) == []


def test_deep_and_circular_values_are_refused():
    circular = []
    circular.append(circular)
    for value in (nest(MAX_DEPTH - 1), circular):
        with pytest.raises(CheckpointError, match=r"Cannot save user_dict.*nested over 64"):
            round_trip(value)


def test_too_many_values_are_refused(monkeypatch):
    monkeypatch.setattr(_tree, "MAX_VALUES", 1000)
    doubling = []
    for _ in range(50):
        doubling = [doubling, doubling]
    with pytest.raises(CheckpointError, match="over 1,000 values"):
        round_trip(doubling)


def test_a_header_over_the_limit_is_refused_at_the_save(monkeypatch):
    monkeypatch.setattr(_write, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(CheckpointError, match=r"Cannot save.*header.*limit"):
        round_trip("x" * 1000)


@pytest.mark.parametrize("change", [{"model": {}}, {"optimizer": {"w": 1}}, {"train_step_info": {"step": 1}}])
def test_a_state_that_the_reader_would_refuse_is_not_written(change):
    with pytest.raises(CheckpointError, match=f"Cannot save this state: {next(iter(change))}"):
        write(io.BytesIO(), make_state() | change)


def test_the_safetensors_library_sees_names_values_and_counters(tmp_path):
    strided = np.arange(6, dtype=np.float32).reshape(2, 3).T
    write(tmp_path / "a.ckpt", make_state({"flag": np.ones(3, bool), "a/b%c": strided}))
    tensors = safetensors.numpy.load_file(tmp_path / "a.ckpt")
    np.testing.assert_array_equal(tensors["model/full_precision/a%2Fb%25c"], strided)
    with safetensors.safe_open(tmp_path / "a.ckpt", "np") as file:
        metadata = file.metadata()
    assert metadata["format_version"] == "1"
    assert json.loads(metadata["train_step_info"]) == {"step": 7, "optimization_step": 3}
    safetensors.numpy.save_file(tensors, tmp_path / "copy.ckpt", metadata)
    assert fingerprint(checkpoint.load(tmp_path / "copy.ckpt")) == fingerprint(checkpoint.load(tmp_path / "a.ckpt"))


def test_a_tied_weight_is_stored_once_and_loaded_under_every_name(tmp_path):
    tied = np.ones((4, 2), np.float32)
    write(tmp_path / "a.ckpt", make_state({"embed": tied, "head": tied}))
    assert list(safetensors.numpy.load_file(tmp_path / "a.ckpt")) == ["model/full_precision/embed"]
    weights = checkpoint.load(tmp_path / "a.ckpt")["model"]["full_precision"]
    assert weights["head"] is weights["embed"]


def test_large_parts_stay_in_the_file_and_the_rest_does_not():
    file, ones = io.BytesIO(), np.ones(2, np.float32)
    write(file, make_state(optimizer={"w": {"Moment_1": ones}}, resume={"gradients": {"w": ones}, "random": ones}))
    with open_checkpoint(file) as state:
        stored = [state["model"]["full_precision"]["w"], state["optimizer"]["w"]["Moment_1"]]
        assert {type(array) for array in (*stored, state["resume"]["gradients"]["w"])} == {StoredArray}
        assert type(state["resume"]["random"]) is np.ndarray
        for misfit in (np.empty((3, 2), np.float32), np.empty((2, 3)), np.empty((3, 2), np.float32).T):
            with pytest.raises(ValueError, match="C-contiguous float32"):
                stored[0].read_into(misfit)


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T, lambda a: a.reshape(2, -1)[:, ::-1]])
def test_saving_and_loading_stream(tmp_path, view):
    weight = view(np.arange(6_000_000, dtype=np.float32).reshape(2000, 3000))
    out = np.empty(weight.shape, np.float32)
    tracemalloc.start()
    try:
        write(tmp_path / "a.ckpt", make_state({"w": weight}))
        with open_checkpoint(tmp_path / "a.ckpt") as state:
            state["model"]["full_precision"]["w"].read_into(out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(out, weight)
    assert peak < weight.nbytes / 4
