"""Reads the pickled `user_dict` of the original's checkpoints without running anything in it.

Unpickling swaps every class and function that the pickle names for an inert record of the call. A second pass then
builds values from the records that are on the allow-list, and drops the dict entries that hold any other.
"""

import io
import pickle
import pickletools
import warnings
from collections import Counter, OrderedDict
from typing import Any

import numpy as np

from ort_trainer.checkpoint import _dtypes
from ort_trainer.checkpoint._schema import MAX_DEPTH, MAX_VALUES
from ort_trainer.checkpoint._tree import KeyPath, describe_path

_ATOMS = (type(None), bool, int, float, str, bytes, bytearray)
# Where Python 2 style protocols and NumPy 1 and 2 keep the same things.
_MODULE_ALIASES = {"__builtin__": "builtins"} | {
    f"numpy.{core}.{module}": "numpy" for core in ("core", "_core") for module in ("multiarray", "numeric")
}


def read_user_dict(hex_digits: Any, file_name: str) -> dict[Any, Any]:
    """Returns what is safe to read, and warns of the rest. It never fails, since the weights matter more."""
    restorer = _Restorer()
    try:
        user_dict = restorer.build(_unpickle(bytes.fromhex(hex_digits)), ("user_dict",))
        if not isinstance(user_dict, dict):
            raise _NotAllowedError(f"a {type(user_dict).__name__}, not a dict")
    except Exception as error:  # a broken pickle can raise nearly any type
        user_dict = {}
        restorer.left_out = [f"all of user_dict ({error})"]
    if restorer.left_out:
        more = f", and {len(restorer.left_out) - 10} more" if len(restorer.left_out) > 10 else ""
        warnings.warn(
            f"{file_name}: left out {', '.join(restorer.left_out[:10])}{more}. Only plain data and NumPy arrays are "
            "read from a pickle, as anything else could run code. The rest of the checkpoint is not affected.",
            stacklevel=2,
        )
    return user_dict


class _NotAllowedError(Exception):
    """Its message says what was found."""


class _Record:
    """Takes the place of an object that the pickle wants built, and notes how."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Record":
        record = super().__new__(cls)
        record.args = args
        record.items = {}
        return record

    def __call__(self, *args: Any) -> "_Record":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: list[Any]) -> None:
        self.items.update(enumerate(values, len(self.items)))

    def append(self, value: Any) -> None:
        self.extend([value])


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Record", (_Record,), {"name": f"{_MODULE_ALIASES.get(module, module)}.{name}"})


def _unpickle(data: bytes) -> Any:
    for opcode, argument, _ in pickletools.genops(data):
        # Extension codes can bypass find_class, and the unpickler allocates its memo up to any index it is given.
        if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(argument or 0) > len(data)):
            raise _NotAllowedError(f"a pickle that misuses {opcode.name}")
    return _InertUnpickler(io.BytesIO(data)).load()


class _Restorer:
    """Builds the values that are allowed, and lists those that it leaves out."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._arrays: dict[int, np.ndarray] = {}
        self._count = 0

    def build(self, value: Any, path: KeyPath) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise ValueError(f"over {MAX_VALUES:,} values")
        if len(path) > MAX_DEPTH:
            raise _NotAllowedError(f"nested over {MAX_DEPTH} levels deep")
        if type(value) in _ATOMS:
            return value
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self.build(item, (*path, index)) for index, item in enumerate(value))
        if type(value) is dict:
            return self._build_dict(value, path)
        if isinstance(value, _Record):
            return self._build_record(value, path)
        raise _NotAllowedError(repr(getattr(value, "name", type(value).__name__)))

    def _build_dict(self, items: dict[Any, Any], path: KeyPath) -> dict[Any, Any]:
        kept = {}
        for raw_key, value in items.items():
            where = path
            try:
                key = self.build(raw_key, (*path, None))
                where = (*path, key)
                kept[key] = self.build(value, where)
            except _NotAllowedError as found:
                self.left_out.append(f"{'a key of ' if where is path else ''}{describe_path(where)} ({found})")
        return kept

    def _build_record(self, record: _Record, path: KeyPath) -> Any:
        match record.name, record.args:
            case "builtins.complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case (("builtins.set" | "builtins.frozenset"), (list(members),)):
                return (set if record.name == "builtins.set" else frozenset)(self.build(members, path))
            case "builtins.bytearray", () | (_,):
                return bytearray(_bytes(record.args[0]) if record.args else b"")
            case (("builtins.bytes" | "_codecs.encode"), _):
                return _bytes(record)
            case "collections.OrderedDict", ():
                return OrderedDict(self._build_dict(record.items, path))
            case "collections.Counter", (dict(counts),):
                return Counter(self._build_dict(counts, path))
            case "numpy.scalar", (dtype, data):
                return np.frombuffer(_bytes(data), _dtype(dtype))[0]
            case (("numpy._reconstruct" | "numpy._frombuffer"), _):
                if id(record) not in self._arrays:  # each mention of one array must not cost another copy
                    self._arrays[id(record)] = _array(record)
                return self._arrays[id(record)]
        raise _NotAllowedError(repr(record.name))


def _bytes(value: Any) -> bytes:
    match value:
        case bytes() | bytearray():
            return bytes(value)
        case _Record(name="_codecs.encode", args=(str(text), "latin1")):  # how protocols 0 to 2 spell bytes
            return text.encode("latin1")
        case _Record(name="builtins.bytes", args=()):
            return b""
    raise _NotAllowedError("data that is not plain bytes")


def _dtype(record: Any) -> np.dtype:
    match record:
        case _Record(name="numpy.dtype", args=(str(code), *_), state=(3, str(byte_order), None, None, None, *_)):
            try:
                return _dtypes.from_name(byte_order + code)
            except (ValueError, TypeError):
                raise _NotAllowedError(f"NumPy data of type {code!r}") from None
    raise _NotAllowedError("NumPy data of a structured or time type")


def _array(record: _Record) -> np.ndarray:
    match record.args, record.state:
        case (kind, _, _), (1, tuple(shape), dtype, is_fortran, data) if getattr(kind, "name", "") == "numpy.ndarray":
            pass
        case (data, dtype, tuple(shape), "C" | "F" as order), None:
            is_fortran = order == "F"
        case _:
            raise _NotAllowedError("a subclass of numpy.ndarray")
    element_type = _dtype(dtype)
    return np.frombuffer(_bytes(data), element_type).reshape(shape, order="F" if is_fortran else "C").copy()
