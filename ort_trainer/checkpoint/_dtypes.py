"""How NumPy's element types are named in a file."""

import re

import ml_dtypes
import numpy as np

DTYPE_OF_CODE: dict[str, np.dtype] = {
    "BOOL": np.dtype("?"),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "C64": np.dtype("<c8"),
}
CODE_OF_DTYPE = {dtype: code for code, dtype in DTYPE_OF_CODE.items()}

# Fixed-size types without pointers: any bytes at all are safe to read as one of these.
_PLAIN_TYPE = re.compile(r"[<>|](?:[biufcSU][1-9][0-9]{0,7}|[mM]8(?:\[[0-9]{0,9}[a-zA-Z]{1,2}\])?)")


def name_of(dtype: np.dtype) -> str | None:
    """The safetensors code, else NumPy's own type string, else None for a type that cannot be stored."""
    if dtype in CODE_OF_DTYPE:
        return CODE_OF_DTYPE[dtype]
    return dtype.str if _PLAIN_TYPE.fullmatch(dtype.str) and np.dtype(dtype.str) == dtype else None


def from_name(name: str) -> np.dtype:
    if name in DTYPE_OF_CODE:
        return DTYPE_OF_CODE[name]
    if not _PLAIN_TYPE.fullmatch(name):
        raise ValueError(f"unknown element type {name[:40]!r}")
    return np.dtype(name)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A flat byte view of a C-contiguous array. A memoryview would not do: it refuses bfloat16."""
    return array.reshape(-1).view(np.uint8)
