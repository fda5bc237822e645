"""PyTorch's side of training on a GPU. None of it has run on a GPU yet."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from ort_trainer._errors import ConfigError, DeviceError
from ort_trainer._graph.noise import Distribution
from ort_trainer._lowering.cuda.tf32 import Tf32
from ort_trainer._options import ORTTrainerOptions
from ort_trainer._runtime.cuda import PROVIDER, Gpu
from ort_trainer._runtime.cuda_install import load_libraries, why_no_provider
from ort_trainer._runtime.noise import draw
from ort_trainer._torch_compat import storage_at_address

_OWN_STREAM = "the trainer orders the streams itself"
_REFUSED_OPTIONS = {
    "device_id": "the option device.id chooses the GPU",
    "enable_cuda_graph": "capturing a CUDA graph would apply an update several times",
    "user_compute_stream": _OWN_STREAM,
    "has_user_compute_stream": _OWN_STREAM,
}


def require_cuda() -> None:
    problems = []
    if PROVIDER not in ort.get_available_providers():
        problems.append(why_no_provider())
    if not torch.backends.cuda.is_built():
        version = torch.__version__.partition("+")[0]
        problems.append(
            f"This PyTorch is built without CUDA. On Linux, run: pip uninstall -y torch && pip install torch=={version}"
        )
    elif not torch.cuda.is_available():
        problems.append("PyTorch finds no GPU. Look at nvidia-smi and CUDA_VISIBLE_DEVICES.")
    if problems:
        lines = [f"  - {problem}" for problem in problems]
        raise DeviceError("\n".join(["Cannot train on CUDA:", *lines, "Or set the option device.id to 'cpu'."]))
    load_libraries(torch.version.cuda)


def gpu_settings(index: int, options: ORTTrainerOptions) -> Gpu:
    given = options.provider_options.get(PROVIDER, {})
    if not isinstance(given, Mapping) or set(options.provider_options) - {PROVIDER, "CPUExecutionProvider"}:
        raise ConfigError(f"Write provider_options as {{{PROVIDER!r}: {{...}}}}, not {options.provider_options!r}.")
    deterministic = (
        options.debug.deterministic_compute
        or torch.are_deterministic_algorithms_enabled()
        or torch.backends.cudnn.deterministic
    )
    # The runtime's default is to time every algorithm for every shape. The fastest may differ from run to run.
    times_algorithms = torch.backends.cudnn.benchmark and not deterministic
    chosen = {
        "cudnn_conv_algo_search": "EXHAUSTIVE" if times_algorithms else "HEURISTIC",
        **({"gpu_mem_limit": options.device.mem_limit} if options.device.mem_limit else {}),
        **given,
    }
    as_text = {key: str(int(value) if isinstance(value, bool) else value) for key, value in chosen.items()}
    for key, reason in _REFUSED_OPTIONS.items():
        if key in as_text and as_text[key] != (str(index) if key == "device_id" else "0"):
            raise ConfigError(f"Remove {key!r} from provider_options: {reason}.")
    return Gpu(index, as_text, functools.partial(_after_torch, index), deterministic, _tf32_in_pytorch())


def _tf32_in_pytorch() -> Tf32:
    switches = {
        Tf32.MATMUL: torch.backends.cuda.matmul,
        Tf32.CONVOLUTION: torch.backends.cudnn.conv,  # type: ignore[attr-defined]
        Tf32.RECURRENCE: torch.backends.cudnn.rnn,
    }
    allowed = Tf32.NONE
    for kind, switch in switches.items():
        if switch.fp32_precision == "tf32":
            allowed |= kind
    return allowed


@contextlib.contextmanager
def _after_torch(index: int) -> Iterator[None]:
    # The runtime has a stream of its own, as it cannot share PyTorch's default one, and it changes the current GPU.
    with torch.cuda.device(index):
        torch.cuda.current_stream().synchronize()
        yield


def copy_outputs(values: list[Any], device: str) -> list[Tensor]:
    """Copies OrtValues, so that a result which the caller keeps does not hold on to the session's whole arena."""
    copies = []
    for value in values:
        dtype = to_torch_dtype(ir.DataType(value.element_type()))
        copies.append(copy := torch.empty(value.shape(), dtype=dtype, device=device))
        if copy.numel():  # DLPack is missing from older runtimes, and has no booleans in others
            memory: Any = storage_at_address(value.data_ptr(), copy.device, copy.nbytes)
            copy.untyped_storage().copy_(memory)
    if copies and copies[0].is_cuda:
        torch.cuda.current_stream(device).synchronize()  # the runtime is about to reuse that memory
    return copies


def draw_noise(distribution: Distribution, key: int, count: int, device: str, *, pinned: bool) -> Tensor:
    """What `noise.draw` gives. Dropout's bits are made on the device; other draws are few, and are sent there."""
    if distribution != "bits":
        return torch.from_numpy(draw(distribution, key, count, pinned=pinned)).to(device)
    # PyTorch hashes, since the CUDA provider has no XOR. Each int32 holds two draws.
    x = torch.arange(-(-count // 2), dtype=torch.int32, device=device).add_(_signed(key))
    x = _folded(x, 16).mul_(0x7FEB352D).bitwise_xor_(_signed(key >> 32))
    return _folded(_folded(x, 15).mul_(_signed(0x846CA68B)), 16)


def _signed(word: int) -> int:
    return (word & 0x7FFFFFFF) - (word & 0x80000000)


def _folded(x: Tensor, places: int) -> Tensor:
    return x.bitwise_xor_((x >> places).bitwise_and_((1 << 32 - places) - 1))  # the mask undoes the sign's spread
