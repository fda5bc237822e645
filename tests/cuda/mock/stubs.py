"""Writes C for each function of NVIDIA's that PyTorch or the provider calls. The handwritten ones override these."""

import re
import subprocess

_CREATES = re.compile(r"cu(dnn|blas).*Create")
_COMPUTES = re.compile(
    r"cublas.*([gG]emm|geam|gemv|dot|copy|scal)|cublasLtMatmul$"
    r"|cudnn(?!Get|Find).*(Forward|Backward|Execute$|ReduceTensor$|AddTensor)"
)
# Functions that give a size in bytes, each with the number of arguments before it.
_SIZES = {
    "cudnnDropoutGetStatesSize": 1,
    "cudnnGetBatchNormalizationBackwardExWorkspaceSize": 10,
    "cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize": 8,
    "cudnnGetBatchNormalizationTrainingExReserveSpaceSize": 5,
    "cudnnGetReductionIndicesSize": 4,
    "cudnnGetReductionWorkspaceSize": 4,
}


def called_by(libraries, provider):
    """The names that the libraries link to, and those that the provider looks up in cuDNN as it runs."""
    command = ["nm", "--dynamic", "--undefined-only", "--format=just-symbols", *libraries, provider]
    linked = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    looked_up = re.findall(rb"\0(cudnn[A-Z]\w*)(?=\0)", provider.read_bytes())
    return sorted({name.partition("@")[0] for name in linked} | {name.decode() for name in looked_up})


def source(names):
    stubs = [f"__attribute__((weak)) int {name}{_definition(name)}" for name in names]
    return "\n".join(["#include <stdlib.h>", '#include "mock.h"', *stubs, ""])


def _definition(name):
    if _CREATES.match(name):
        return "(void **handle) { *handle = calloc(1, 128); return 0; }"
    if _COMPUTES.match(name):
        return f'(void) {{ mock_record("library", "{name}"); return 0; }}'
    if name in _SIZES:
        ignored = "".join(f"void *ignored{index}, " for index in range(_SIZES[name]))
        return f"({ignored}size_t *size) {{ *size = 256; return 0; }}"
    return "(void) { return 0; }"
