"""The library of native kernels, which the package's build compiles from the C files here if it finds a compiler."""

import ctypes
import functools
import sys
from pathlib import Path

DOMAIN = "ort_trainer.native"

_COMPILERS = {
    "win32": "MinGW-w64's gcc, on the PATH; Microsoft's cannot build them",
    "darwin": "run `xcode-select --install`",
}
HOW_TO_GET = (
    f"Install a C compiler ({_COMPILERS.get(sys.platform, 'gcc or clang')}), "
    "then install ort_trainer again with pip's --force-reinstall --no-deps --no-cache-dir."
)


@functools.cache
def library_path() -> Path | None:
    library = Path(__file__).with_name("kernels.dll" if sys.platform == "win32" else "kernels.so")
    return library if library.is_file() else None


def multiplies_bfloat16() -> bool:
    """Tells whether this processor has instructions for bfloat16 products, and the library has kernels for them."""
    library = library_path()
    return library is not None and bool(ctypes.CDLL(str(library)).MultipliesBfloat16())
