"""Turns nested state into a JSON tree that keeps its types, plus the arrays that the tree refers to, and back.

Nothing that a tree names is ever imported or called.
"""

import base64
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ort_trainer._base.errors import CheckpointError
from ort_trainer.checkpoint import _dtypes
from ort_trainer.checkpoint._container import METADATA_KEY
from ort_trainer.checkpoint._schema import MAX_DEPTH, MAX_VALUES, damaged
from ort_trainer.checkpoint._stored import StoredArray

KeyPath = tuple[object, ...]
# Decides what an array leaf becomes, given its tag in the tree and its path.
MakeLeaf = Callable[[StoredArray, str, KeyPath], object]

_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_ARRAY_TAGS = ("array", "tensor", "parameter", "frozen_parameter")
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS).items()}
_WHAT_FITS = (
    "Convert it to plain data (None, bool, int, float, complex, str, bytes, list, tuple, set, dict), "
    "a NumPy array or a dense tensor; many objects have a state_dict() for that."
)


def encode(state: dict[str, Any]) -> tuple[object, dict[str, np.ndarray]]:
    """Returns the tree, and its arrays by name, which are not copied. Refuses what would come back changed."""
    encoder = _Encoder()
    return encoder.encode(state, ()), encoder.tensors


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._weight_names: dict[int, str] = {}
        self._count = 0

    def encode(self, value: Any, path: KeyPath) -> object:
        self._check_limits(path)
        # Exact types only: a subclass, such as an enum or a named tuple, would come back as its base.
        kind = type(value)
        if kind in (type(None), bool, int, float, complex, str, bytes, bytearray):
            return _encode_atom(value)
        if kind is list:
            return [self.encode(item, (*path, index)) for index, item in enumerate(value)]
        if kind is tuple:
            return {"tuple": [self.encode(item, (*path, index)) for index, item in enumerate(value)]}
        if kind in (set, frozenset):
            return {_TAGS[kind]: [self._encode_key(item, path) for item in value]}
        if kind in _TAGS:
            pairs = [[self._encode_key(key, path), self.encode(item, (*path, key))] for key, item in value.items()]
            return {_TAGS[kind]: pairs}
        return self._encode_numeric(value, path)

    def _check_limits(self, path: KeyPath) -> None:
        self._count += 1
        if len(path) > MAX_DEPTH:
            raise _refusal(path[:4], f"it is nested over {MAX_DEPTH} levels deep, or contains itself. Flatten it.")
        if self._count > MAX_VALUES:
            raise _refusal(path[:2], f"the state has over {MAX_VALUES:,} values. Turn long lists into NumPy arrays.")

    def _encode_key(self, key: object, path: KeyPath) -> object:
        tensor_count = len(self.tensors)
        node = self.encode(key, (*path, key))
        if len(self.tensors) > tensor_count:
            raise _refusal(path, "a tensor is a key or a set member, and is found by identity. Use a name instead.")
        return node

    def _encode_numeric(self, value: Any, path: KeyPath) -> object:
        torch = sys.modules.get("torch")  # no tensor can exist unless its owner has imported torch
        if isinstance(value, np.generic):
            array = np.asarray(value)
            return {"scalar": [_dtype_name(array, path), _base64(array.tobytes())]}
        if type(value) is np.ndarray:
            return {"array": self._store(value, path)}
        if torch and type(value) is torch.Tensor:
            return {"tensor": self._store(_tensor_as_array(value, path), path)}
        if torch and type(value) is torch.nn.Parameter:
            tag = "parameter" if value.requires_grad else "frozen_parameter"
            return {tag: self._store(_tensor_as_array(value, path), path)}
        kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise _refusal(path, f"a value of type {kind} would not come back as it is. {_WHAT_FITS}")

    def _store(self, array: np.ndarray, path: KeyPath) -> list[str]:
        dtype_name = _dtype_name(array, path)
        is_weight = path[0] == "model"
        if is_weight and id(array) in self._weight_names:  # a tied weight
            return [self._weight_names[id(array)], dtype_name]
        name = "/".join(map(_escape, path))
        if name in self.tensors or name == METADATA_KEY:  # the keys 1 and "1" read the same
            name += f"%~{len(self.tensors)}"
        self.tensors[name] = array
        if is_weight:
            self._weight_names[id(array)] = name
        return [name, dtype_name]


def _encode_atom(value: object) -> object:
    match value:
        case int() if abs(value) >= 2**63:
            return {"int": hex(value)}  # Python caps the digits of decimal text, but not of hexadecimal
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case complex():
            return {"complex": [repr(value.real), repr(value.imag)]}
        case bytes() | bytearray():
            return {type(value).__name__: _base64(value)}
        case str() if not value.isascii() and value.encode(errors="replace").decode() != value:
            return {"str": _base64(value.encode(errors="surrogatepass"))}  # JSON would join two lone surrogates
    return value


def _tensor_as_array(tensor: Any, path: KeyPath) -> np.ndarray:
    torch = sys.modules["torch"]
    dtype = _dtypes.from_torch(tensor.dtype)
    if dtype is None:
        raise _refusal(path, f"tensors of type {tensor.dtype} cannot be stored. Convert it, as with .float().")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise _refusal(path, "sparse, nested and meta tensors cannot be stored. Give a dense tensor with data.")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and dtype.itemsize <= 2:  # torch hands neither bfloat16 nor float8 to NumPy
        tensor = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    return tensor.numpy().view(dtype)


def _dtype_name(array: np.ndarray, path: KeyPath) -> str:
    name = _dtypes.name_of(array.dtype)
    if name is None:
        raise _refusal(path, f"NumPy data of type {array.dtype} cannot be stored. Use a numeric type, or .tolist().")
    return name


def _escape(key: object) -> str:
    return key_text(key, quoted=False).replace("%", "%25").replace("/", "%2F").encode(errors="replace").decode()


def key_text(key: object, *, quoted: bool) -> str:
    try:
        return repr(key) if quoted else str(key)
    except ValueError:  # an integer with more digits than Python will print
        return type(key).__name__


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def describe_path(path: KeyPath) -> str:
    """Spells a path as the user would type it: user_dict['history'][3]."""
    return f"{path[0]}" + "".join(f"[{key_text(key, quoted=True)}]" for key in path[1:])


def _refusal(path: KeyPath, reason: str) -> CheckpointError:
    return CheckpointError(f"Cannot save {describe_path(path) if path else 'the state'}: {reason}")


def decode(tree: object, tensors: Mapping[str, StoredArray], make_leaf: MakeLeaf) -> Any:
    """Rebuilds the state from its tree."""
    try:
        return _Decoder(tensors, make_leaf).decode(tree, ())
    except (ValueError, TypeError) as error:
        raise damaged(f"its state tree is malformed ({error})") from error


class _Decoder:
    def __init__(self, tensors: Mapping[str, StoredArray], make_leaf: MakeLeaf) -> None:
        self._tensors = tensors
        self._make_leaf = make_leaf
        self._leaves: dict[str, object] = {}

    def decode(self, node: Any, path: KeyPath) -> object:
        if len(path) > MAX_DEPTH:
            raise damaged(f"its state is nested too deeply, over {MAX_DEPTH} levels")
        if isinstance(node, list):
            return [self.decode(item, (*path, index)) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self._decode_pair(key, value, path) for key, value in body))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(list(body), path))
        if tag in _ARRAY_TAGS:
            name, dtype_name = body
            if name not in self._leaves:  # the names of a tied weight share one object
                self._leaves[name] = self._make_leaf(self._find(name, dtype_name), tag, path)
            return self._leaves[name]
        return _decode_atom(tag, body)

    def _decode_pair(self, key_node: object, value_node: object, path: KeyPath) -> tuple[object, object]:
        key = self.decode(key_node, (*path, None))
        return key, self.decode(value_node, (*path, key))

    def _find(self, name: str, dtype_name: str) -> StoredArray:
        if name not in self._tensors:
            raise ValueError(f"tensor {name!r} is missing")
        tensor = self._tensors[name]
        if dtype_name == tensor.dtype_name:
            return tensor
        dtype = _dtypes.from_name(dtype_name)
        if tensor.dtype_name != "U8" or tensor.shape[-1:] != (dtype.itemsize,):
            raise ValueError(f"tensor {name!r} does not hold {dtype} values")
        return replace(tensor, shape=tensor.shape[:-1], dtype_name=dtype_name)


def _decode_atom(tag: str, body: object) -> object:
    match tag, body:
        case "int", str(digits):
            return int(digits, 16)
        case "float", str(text):
            return float(text)
        case "complex", [str(real), str(imaginary)]:
            return complex(float(real), float(imaginary))
        case "bytes", str(text):
            return base64.b64decode(text, validate=True)
        case "bytearray", str(text):
            return bytearray(base64.b64decode(text, validate=True))
        case "str", str(text):
            return base64.b64decode(text, validate=True).decode(errors="surrogatepass")
        case "scalar", [str(dtype_name), str(text)]:
            (scalar,) = np.frombuffer(base64.b64decode(text, validate=True), _dtypes.from_name(dtype_name))
            return scalar
    raise ValueError(f"unknown or ill-formed node {tag[:40]!r}")
