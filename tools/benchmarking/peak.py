"""The processor's peak, and the operations of a step that are set against it."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_ROUNDS = 10_000_000  # some 50 ms


def step_operations(model: Any, forward: Callable[[Any], Any], batches: list[Any]) -> float:
    """Returns the floating-point operations in the products of an average step, padding included.

    The backward pass counts as two forward passes, or as one if most weights are frozen, as with LoRA.
    """
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # The counter does not see into fused LSTM and attention kernels.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        for batch in batches:
            forward(batch)
    weights = list(model.parameters())
    frozen = sum(weight.numel() for weight in weights if not weight.requires_grad)
    passes = 2 if 2 * frozen > sum(weight.numel() for weight in weights) else 3
    return passes * counter.get_total_flops() / len(batches)


def peak_loop(threads: int) -> Callable[[], int]:
    """Returns a function that runs the loop of peak.c on so many threads, and returns its number of operations."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "peak.so"))
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", library], check=True)
        loop = ctypes.CDLL(library).multiply_and_add
    loop.argtypes = [ctypes.c_int64]
    loop.restype = ctypes.c_int64
    pool = ThreadPoolExecutor(threads)
    return lambda: sum(pool.map(loop, [_ROUNDS] * threads))
