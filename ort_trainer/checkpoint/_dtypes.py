"""How NumPy's element types are named in a file: by safetensors code, or else by NumPy's own type string."""

import re

import numpy as np

# Each safetensors code, with the name that NumPy and PyTorch share for it and its size in bytes.
CODES: dict[str, tuple[str, int]] = {
    "BOOL": ("bool", 1),
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "C64": ("complex64", 8),
}
_CODE_OF_NAME = {name: code for code, (name, _) in CODES.items()}
_NOT_IN_NUMPY = ("BF16", "F8_E4M3", "F8_E5M2")

# Fixed-size types without pointers: any bytes at all are safe to read as one of these.
_PLAIN_TYPE = re.compile(r"[<>|](?:[biufcSU][1-9][0-9]{0,7}|[mM]8(?:\[[0-9]{0,9}[a-zA-Z]{1,2}\])?)")


def code_of(dtype: np.dtype) -> str | None:
    return _CODE_OF_NAME.get(dtype.name) if dtype.isnative else None


def name_of(dtype: np.dtype) -> str | None:
    """Returns the type's name in a file, or None if it cannot be stored."""
    if code := code_of(dtype):
        return code
    return dtype.str if _PLAIN_TYPE.fullmatch(dtype.str) and np.dtype(dtype.str) == dtype else None


def from_name(name: str) -> np.dtype:
    if name in _NOT_IN_NUMPY:
        import ml_dtypes  # its import alone would take most of the second that a summary may take

        return np.dtype(getattr(ml_dtypes, CODES[name][0]))
    if name in CODES:
        return np.dtype(CODES[name][0])
    if not _PLAIN_TYPE.fullmatch(name):
        raise ValueError(f"unknown element type {name[:40]!r}")
    return np.dtype(name)


def from_torch(dtype: object) -> np.dtype | None:
    name = str(dtype).removeprefix("torch.")
    if name in _CODE_OF_NAME:
        return from_name(_CODE_OF_NAME[name])
    return np.dtype(name) if name == "complex128" else None


def itemsize(name: str) -> int:
    return CODES[name][1] if name in CODES else from_name(name).itemsize


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Returns a flat byte view of a C-contiguous array. A memoryview would not do: it refuses bfloat16."""
    return array.reshape(-1).view(np.uint8)
