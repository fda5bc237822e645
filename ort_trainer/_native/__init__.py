"""The library of native kernels, which the package's build compiles from the C files here if it finds a compiler."""

import functools
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

DOMAIN = "ort_trainer.native"
HOW_TO_GET = "Install a C compiler (gcc or clang), then install ort_trainer again."


@functools.cache
def library_path() -> Path | None:
    candidates = (Path(__file__).with_name(f"kernels{suffix}") for suffix in EXTENSION_SUFFIXES)
    return next(filter(Path.is_file, candidates), None)
