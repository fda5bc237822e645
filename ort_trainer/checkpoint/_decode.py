"""Rebuilds nested state from the typed JSON tree. Nothing that the tree names is ever imported or called."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ort_trainer.checkpoint import _dtypes
from ort_trainer.checkpoint._encode import COLLECTIONS, MAPPINGS, KeyPath
from ort_trainer.checkpoint._limits import MAX_DEPTH, damaged
from ort_trainer.checkpoint._stored import StoredArray

# Decides what an array leaf becomes, given its tag in the tree and its path.
MakeLeaf = Callable[[StoredArray, str, KeyPath], object]

_ARRAY_TAGS = ("array", "tensor", "parameter", "frozen_parameter")


def decode(tree: object, tensors: Mapping[str, StoredArray], make_leaf: MakeLeaf) -> Any:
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
        if tag in MAPPINGS:
            return MAPPINGS[tag](dict(self._decode_pair(key, value, path) for key, value in body))
        if tag in COLLECTIONS:
            return COLLECTIONS[tag](self.decode(list(body), path))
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
