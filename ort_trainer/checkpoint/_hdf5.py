"""Reads the HDF5 checkpoints of Microsoft's ORTTrainer: a group for each dict, a dataset for each value."""

from typing import Any

import h5py
import numpy as np

from ort_trainer.checkpoint._container import checksum
from ort_trainer.checkpoint._pickle import read_user_dict
from ort_trainer.checkpoint._schema import MAX_DEPTH, State, damaged, foreign
from ort_trainer.checkpoint._stored import Source, StoredArray

_ARRAY_PARTS = ("model", "optimizer")
_MAX_COMPRESSION = 2000  # gzip reaches about 1000, on zeros
# h5py maps the HDF5 library's errors onto all of these.
_HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)


def read_state(source: Source, *, verify: bool) -> State:
    """Reads the state. These files have no checksums, so `verify` only makes sure that every value is readable."""
    try:
        with h5py.File(source.file, "r") as file:
            _check_origin(file)
            state = _Reader(source, verify).read_group(file, ())
    except _HDF5_ERRORS as error:
        raise damaged(f"the HDF5 library cannot read it ({error})") from error
    if isinstance(model := state["model"], dict) and isinstance(model.get("full_precision"), dict):
        model["full_precision"] = _flatten(model["full_precision"])
    for part in ("optimizer", "partition_info"):
        if isinstance(state.get(part), dict):
            state[part] = _group_by_weight(state[part])
    if "user_dict" in state:
        state["user_dict"] = read_user_dict(state["user_dict"], source.name)
    return state


def _check_origin(file: h5py.File) -> None:
    parts = set(file)
    if parts <= {"user_dict"}:
        raise foreign(
            "it is an HDF5 file without weights, as the original ORTTrainer wrote before its first step",
            "Give a checkpoint from later in the run.",
        )
    if "model" not in parts:
        raise foreign("it is an HDF5 file without a 'model' group")


class _Reader:
    def __init__(self, source: Source, verify: bool) -> None:
        self._source = source
        self._verify = verify
        self._seen_groups: set[object] = set()

    def read_group(self, group: h5py.Group, path: tuple[str, ...]) -> State:
        if len(path) > MAX_DEPTH or group.id in self._seen_groups:
            raise damaged(f"its groups are nested too deeply, over {MAX_DEPTH} levels, or one of them appears twice")
        self._seen_groups.add(group.id)
        return {name: self._read_member(group, (*path, name)) for name in group}

    def _read_member(self, group: h5py.Group, path: tuple[str, ...]) -> object:
        # Links and external storage would let a checkpoint pull in any other file on the machine.
        where = "/".join(path)
        if not isinstance(group.get(path[-1], getlink=True), h5py.HardLink):
            raise foreign(f"{where!r} is a link, which the original ORTTrainer never wrote")
        member = group[path[-1]]
        if isinstance(member, h5py.Group):
            return self.read_group(member, path)
        if not isinstance(member, h5py.Dataset) or member.shape is None or member.external or member.is_virtual:
            raise foreign(f"the data of {where!r} is not in the file")
        if member.nbytes > _MAX_COMPRESSION * min(member.id.get_storage_size(), self._source.size):
            raise damaged(f"{where!r} claims more data than the file holds")
        return self._read_dataset(member, path)

    def _read_dataset(self, dataset: h5py.Dataset, path: tuple[str, ...]) -> object:
        if dataset.shape == () and h5py.check_string_dtype(dataset.dtype):
            return dataset[()].decode(errors="replace")
        if dataset.dtype.kind not in "biufc":
            raise foreign(f"{'/'.join(path)!r} holds {dataset.dtype} values, which the original ORTTrainer never wrote")
        if path[0] in _ARRAY_PARTS:
            return self._locate(dataset) or np.asarray(dataset[()], dataset.dtype.newbyteorder("="))
        return dataset[()].item() if dataset.shape == () else dataset[()]

    def _locate(self, dataset: h5py.Dataset) -> StoredArray | None:
        """Returns the array unread, if it is one run of bytes as the original wrote it."""
        offset = dataset.id.get_offset()
        dtype = dataset.dtype
        if offset is None or not dtype.isnative or dataset.id.get_type() != h5py.h5t.py_create(dtype):
            return None
        stored = StoredArray(self._source, offset, dataset.shape, dtype.str)
        if offset + stored.nbytes > self._source.size:
            raise damaged(f"{dataset.name!r} claims more data than the file holds")
        if self._verify:
            checksum(stored)  # a bad sector must show up now, before the trainer has taken any weight
        return stored


def _flatten(group: State) -> State:
    """Joins the nested groups that HDF5 made of weight names with slashes."""
    flat = {}
    for name, member in group.items():
        if isinstance(member, dict):
            flat.update({f"{name}/{rest}": value for rest, value in _flatten(member).items()})
        else:
            flat[name] = member
    return flat


def _group_by_weight(group: State) -> State:
    by_weight: dict[str, dict[str, Any]] = {}
    for path, value in _flatten(group).items():
        weight, _, slot = path.rpartition("/")
        by_weight.setdefault(weight, {})[slot] = value
    return by_weight
