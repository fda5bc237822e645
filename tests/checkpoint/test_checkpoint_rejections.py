"""One test for each rejection on docs/reference/checkpoint-format.md."""

import io
import json
import os

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ort_trainer import CheckpointError, checkpoint
from ort_trainer.checkpoint._format import header_checksum
from ort_trainer.checkpoint._read import open_checkpoint
from ort_trainer.checkpoint._schema import MAX_HEADER_BYTES
from ort_trainer.checkpoint._write import write

WEIGHT = "model/full_precision/w"


def make_file():
    file = io.BytesIO()
    state = {
        "model": {"full_precision": {"w": np.arange(6, dtype=np.float32)}},
        "train_step_info": {"step": 7, "optimization_step": 3},
        "user_dict": {"é": [np.ones(3, np.int8), np.zeros((0, 2)), 0.5]},
    }
    write(file, state)
    return file.getvalue()


WHOLE = make_file()
DATA_START = 8 + int.from_bytes(WHOLE[:8], "little")


def with_header(text):
    return len(text).to_bytes(8, "little") + text + WHOLE[DATA_START:]


def edited(entry=None, reseal=True, **metadata):
    """The file with a changed header, whose checksum is made to match unless `reseal` is false."""
    layout = json.loads(WHOLE[8:DATA_START])
    layout[WEIGHT].update(entry or {})
    metadata = {key: value for key, value in (layout.pop("__metadata__") | metadata).items() if value is not None}
    if reseal:
        metadata["header_checksum"] = header_checksum(layout, metadata)
    return with_header(json.dumps({"__metadata__": metadata, **layout}).encode())


def torch_file(**options):
    file = io.BytesIO()
    torch.save({"w": torch.ones(2)}, file, **options)
    return file.getvalue()


REJECTED = {
    "empty": (b"", "empty"),
    "cut in the length": (WHOLE[:5], "truncated"),
    "cut in the header": (WHOLE[:50], "truncated"),
    "cut in the tensors": (WHOLE[:-1], "truncated"),
    "extra bytes": (WHOLE + b"\0\0", "2 extra bytes"),
    "altered tensor": (WHOLE[:DATA_START] + b"\1" + WHOLE[DATA_START + 1 :], f"checksum fails for tensor '{WEIGHT}'"),
    "altered counter": (edited(train_step_info='{"step": 8, "optimization_step": 3}', reseal=False), "checksum"),
    "altered type": (edited({"dtype": "I32"}, reseal=False), "header does not match its checksum"),
    "altered shape": (edited({"shape": [2, 3]}, reseal=False), "header does not match its checksum"),
    "newer": (edited(format_version="2", state=None, reseal=False), "version 2, newer.*--upgrade"),
    "senseless version": (edited(format_version="one"), "format_version is 'one'"),
    "missing key": (edited(tensor_checksums=None), "lacks tensor_checksums"),
    "missing checksum": (edited(tensor_checksums="{}"), "one checksum per tensor"),
    "metadata not text": (edited(state=1), "not a table of strings"),
    "huge header": ((MAX_HEADER_BYTES + 1).to_bytes(8, "little") + WHOLE[8:], "over the limit"),
    "header not JSON": (with_header(b'{"a":'), "not valid JSON"),
    "deep header": (with_header(b'{"a":' + b"[" * 200_000), "nested too deeply"),
    "deep state": (edited(state="[" * 66 + "]" * 66), "nested too deeply"),
    "very deep state": (edited(state="[" * 200_000), "nested too deeply"),
    "shape against offsets": (edited({"shape": [10**12]}), "do not fit together"),
    "endless empty tensor": (edited({"shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}), "do not fit together"),
    "unknown type": (edited({"dtype": "O"}), "do not fit together"),
    "overlap": (edited({"data_offsets": [1, 25]}), "does not start where"),
    "unknown node": (edited(state='{"pickle":"gAQu"}'), "node 'pickle'"),
    "object scalar": (edited(state='{"scalar":["|O8","AAAAAAAAAAA="]}'), "unknown element type"),
    "dangling tensor": (edited(state='{"array":["gone","F32"]}'), "'gone' is missing"),
    "mistyped tensor": (edited(state=f'{{"array":["{WEIGHT}","F64"]}}'), "does not hold float64"),
    "no weights": (edited(state='{"dict":[]}'), "model/full_precision"),
    "bad counters": (edited(train_step_info='{"step": -1, "optimization_step": 0}'), "train_step_info"),
    "plain safetensors": (safetensors.numpy.save({"w": np.ones(2)}), "plain safetensors.*load_state_dict"),
    "torch.save": (torch_file(), r"torch\.save.*load_state_dict"),
    "old torch.save": (torch_file(_use_new_zipfile_serialization=False), r"torch\.save"),
    "ONNX": (onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])).SerializeToString(), "ONNX model"),
    "Git LFS": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "text": (b"step,loss\n1,0.5\n", "not an ort_trainer checkpoint"),
}


def test_the_unchanged_rewrite_loads():
    assert checkpoint.load(io.BytesIO(edited()))["train_step_info"] == {"step": 7, "optimization_step": 3}


@pytest.mark.parametrize("case", REJECTED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, case):
    content, cause = REJECTED[case]
    (tmp_path / "bad.ckpt").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"bad\.ckpt .*{cause}"), open_checkpoint(tmp_path / "bad.ckpt"):
        pytest.fail("the state was handed out")


def test_a_missing_file_is_also_a_file_not_found_error(tmp_path):
    with pytest.raises(CheckpointError, match="does not exist") as caught:
        checkpoint.load(tmp_path / "none.ckpt")
    assert isinstance(caught.value, FileNotFoundError)


def test_folders_and_pipes_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="is a folder"):
        checkpoint.load(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match="not a regular file"):
        checkpoint.load(tmp_path / "pipe")


def test_a_file_that_shrinks_while_open_raises(tmp_path):
    (tmp_path / "a.ckpt").write_bytes(WHOLE)
    with open_checkpoint(tmp_path / "a.ckpt") as state:
        os.truncate(tmp_path / "a.ckpt", DATA_START)
        with pytest.raises(CheckpointError, match="truncated while"):
            state["model"]["full_precision"]["w"].read()


def test_every_truncation_and_every_flipped_low_bit_is_caught():
    for position in range(len(WHOLE)):
        flipped = WHOLE[:position] + bytes([WHOLE[position] ^ 1]) + WHOLE[position + 1 :]
        for content in (WHOLE[:position], flipped):
            with pytest.raises(CheckpointError):
                checkpoint.load(io.BytesIO(content))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, len(WHOLE) - 1), st.integers(1, 255), min_size=1, max_size=4))
def test_random_damage_is_caught(flips):
    content = bytes(byte ^ flips.get(position, 0) for position, byte in enumerate(WHOLE))
    with pytest.raises(CheckpointError):
        checkpoint.load(io.BytesIO(content))


tags = st.sampled_from(["dict", "Counter", "set", "tuple", "array", "scalar", "int", "complex", "bytes", "str"])
trees = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "model", "F32", "<U9", "<f3", "AAAA", WEIGHT]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tags, inner, max_size=2),
    max_leaves=8,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(trees)
def test_a_senseless_tree_under_a_valid_checksum_raises_only_checkpoint_error(tree):
    with pytest.raises(CheckpointError, match="damaged"):
        checkpoint.load(io.BytesIO(edited(state=json.dumps(tree))))
