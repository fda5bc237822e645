"""Reads an .npz file, fits its arrays to a model's inputs, and cuts them into batches."""

import math
import reprlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ort_trainer._base.errors import InputError
from ort_trainer._base.validation import warn
from ort_trainer._onnx.labels import IGNORED, are_listed, require_binary
from ort_trainer._onnx.scores import Classes

Arrays = dict[str, np.ndarray]


def read_arrays(
    path: Path, inputs: Sequence[ir.Value], label: str | None, loss: str | None, classes: Classes
) -> Arrays:
    """Returns an array for each input, in its type, and then the label. One without axes goes with every batch."""
    arrays = _load(path, [*(str(value.name) for value in inputs), *filter(None, [label])], has_loss=loss is not None)
    if label is not None and arrays[label].dtype.kind in "US" and classes:
        arrays[label] = _numbered(arrays[label], classes)
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise InputError(f"The array {name!r} of {str(path)!r} does not hold numbers. Encode it as numbers first.")
    for value in inputs:
        name = str(value.name)
        array = _in_shape(arrays[name], value.shape)
        arrays[name] = array if value.dtype is None else _in_type(array, value.dtype.numpy(), name)
    if label is not None:
        array = arrays[label]
        holds_classes = loss == "cross_entropy" and (array.dtype.kind != "f" or not _are_probabilities(array))
        arrays[label] = _in_type(array, np.dtype(np.int64 if holds_classes else np.float32), label)
    counts = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise InputError(f"The arrays of {str(path)!r} need the same number of samples, and at least one: {counts}.")
    return arrays


def settle_labels(sets: Sequence[Arrays], label: str, loss: str | None, classes: Classes) -> None:
    """Judges all labels at once, where a trainer sees one batch. Numbers of columns become the file's classes."""
    numbered = [name for name in classes if isinstance(name, int)]
    values = np.concatenate([np.unique(arrays[label]) for arrays in sets])
    first = sets[0][label]
    names_classes = first.size == len(np.atleast_1d(first)) or not set(values.tolist()) <= {0, 1}  # or it is one-hot
    takes_classes = len(numbered) == 2 if loss == "bce_with_logits" else bool(numbered)
    if takes_classes and names_classes and (values == values.round()).all():
        if not are_listed(values, numbered):
            for arrays in sets:
                columns = arrays[label].astype(np.int64)
                listed = np.where(columns == IGNORED, IGNORED, np.take(numbered, columns, mode="clip"))
                arrays[label] = listed.astype(first.dtype)
    elif loss == "bce_with_logits":
        require_binary(values)


def _numbered(names: np.ndarray, classes: Classes) -> np.ndarray:
    """Turns labels that are text into their columns, or into their classes if the file's classes are numbers."""
    numbers = {str(name): name if isinstance(name, int) else column for column, name in enumerate(classes)}
    names = names.astype(str)
    if strangers := sorted(set(names.ravel().tolist()) - numbers.keys()):
        raise InputError(f"The labels have {strangers[0]!r}, but the file lists the classes {reprlib.repr(classes)}.")
    return np.array([numbers[name] for name in names.ravel()], np.int64).reshape(names.shape)


def _load(path: Path, names: Sequence[str], *, has_loss: bool) -> Arrays:
    title = repr(str(path))
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{title} is not an .npz file, or is cut short. Write one with numpy.savez.")
            file.seek(0)
            archive = np.load(file, allow_pickle=False)
            _check_names(title, archive.files, names, has_loss)
            return {name: np.asarray(archive[name]) for name in names}
    except FileNotFoundError:
        raise InputError(f"There is no file {title}.") from None
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{title} holds Python objects. Pad rows of unequal length, and save numbers.") from error
        raise InputError(f"{title} is damaged: {error}.") from error


def _check_names(title: str, present: Sequence[str], names: Sequence[str], has_loss: bool) -> None:
    if missing := [name for name in names if name not in present]:
        raise InputError(
            f"{title} has no array {missing[0]!r}, only {list(present)}. Name the arrays {list(names)}, "
            f"as in numpy.savez(path, **{{{names[0]!r}: array, ...}})."
        )
    if (unused := [name for name in present if name not in names]) and (has_loss or unused != ["label"]):
        warn(f"The model takes no {' or '.join(map(repr, unused))}, so that part of {title} is not used.")


def _are_probabilities(label: np.ndarray) -> bool:
    """Tells probabilities from numbers of classes that were saved as floats."""
    axes = [axis for axis in (1, -1) if label.ndim > 1 and label.shape[axis] > 1]
    return any(np.allclose(label.sum(axis), 1) for axis in axes) or bool(axes and (label != np.round(label)).any())


def _in_shape(array: np.ndarray, shape: ir.Shape | None) -> np.ndarray:
    """Adds or drops axes of size 1, and flattens samples. Nothing else is sure to keep the elements' meaning."""
    if shape is None or not array.ndim or len(shape) in (0, array.ndim):
        return array
    sample = [dim for dim in shape[1:] if isinstance(dim, int)]
    if len(sample) < len(shape) - 1 or math.prod(sample) != math.prod(array.shape[1:]):
        return array
    is_same = [size for size in sample if size != 1] == [size for size in array.shape[1:] if size != 1]
    return array.reshape(len(array), *sample) if is_same or len(sample) == 1 else array


def _in_type(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    is_bad = ~np.isfinite(cast) if dtype.kind == "f" else cast != array
    if is_bad.any():
        place = np.unravel_index(is_bad.argmax(), is_bad.shape)
        wanted = f"finite {dtype}" if dtype.kind == "f" else dtype
        raise InputError(f"The array {name!r} has {array[place]} at {list(map(int, place))}, but must hold {wanted}.")
    return cast


def sample_count(arrays: Mapping[str, np.ndarray]) -> int:
    return next(len(array) for array in arrays.values() if array.ndim)


def take(arrays: Mapping[str, np.ndarray], rows: np.ndarray) -> Arrays:
    return {name: array[rows] if array.ndim else array for name, array in arrays.items()}


@dataclass
class Batches:
    """A loader whose order depends on nothing but the seed and the epoch."""

    arrays: Arrays
    size: int
    seed: int | None  # None keeps the order
    least: int = 1  # a shorter last batch joins the one before it or, if the model takes one size only, is left out
    is_fixed: bool = False
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        whole, rest = divmod(sample_count(self.arrays), self.size)
        return whole + (not self.is_fixed and (rest >= self.least or not whole))

    def __iter__(self) -> Iterator[Arrays]:
        count = sample_count(self.arrays)
        order = np.arange(count)
        if self.seed is not None:
            order = np.random.default_rng([self.seed, self.epoch]).permutation(count)
        for index in range(len(self)):
            is_last = index == len(self) - 1 and not self.is_fixed
            yield take(self.arrays, order[index * self.size : None if is_last else (index + 1) * self.size])
