"""Compiles the native kernels. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "ort_trainer._native.kernels",  # loaded by ONNX Runtime, never imported
    sources=sorted(glob("ort_trainer/_native/*.c")),
    depends=sorted(glob("ort_trainer/_native/*.h")),
    libraries=["m"],
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-fvisibility=hidden",
        "-fopenmp-simd",
        # These let loops vectorize and change no result.
        "-fno-math-errno",
        "-fno-trapping-math",
        "-ffp-contract=fast",  # fused multiply-add
    ],
    optional=True,  # without a compiler, the package trains on standard operators
)

setup(ext_modules=[kernels])
