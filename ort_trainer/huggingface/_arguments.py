"""Turns a run's arguments into our options, and refuses those that cannot be honoured."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, DistributedType, DynamoBackend
from torch import nn
from transformers import PreTrainedModel

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.validation import warn
from ort_trainer._torch.devices import gains_from_bfloat16, largest_weight

BACKEND = "onnxrt"

_USE_TORCHRUN = "For several devices, launch with torchrun, which keeps the whole model on each."
_AS_LOADED = "Leave it out, and load the model in the type to evaluate in."
# The arguments that must be off, each with its way out.
_REFUSED = {
    "deepspeed": _USE_TORCHRUN,
    "fsdp": _USE_TORCHRUN,
    "parallelism_config": _USE_TORCHRUN,
    "use_liger_kernel": "Leave it out: ONNX Runtime has kernels of its own.",
    "bf16_full_eval": _AS_LOADED,
    "fp16_full_eval": _AS_LOADED,
}
_LAYOUTS = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_HALF_TYPES = {"bf16": "bfloat16", "fp16": "float16"}


def check_arguments(args: Any) -> None:
    for name, way_out in _REFUSED.items():
        if getattr(args, name, None):
            raise _refusal(f"the argument {name}", way_out)
    if "underflow_overflow" in args.debug:
        raise _refusal("debug='underflow_overflow'", "It looks at each layer's values, so it needs PyTorch.")
    if args.n_gpu > 1:
        raise _refusal(f"{args.n_gpu} GPUs in one process", "Launch with torchrun, or set CUDA_VISIBLE_DEVICES to one.")


def check_accelerator(accelerator: Accelerator) -> None:
    """Looks at the accelerator too, since `accelerate launch` configures it without the arguments."""
    if accelerator.distributed_type not in _LAYOUTS:
        raise _refusal(f"Accelerate's {accelerator.distributed_type.value}", _USE_TORCHRUN)
    if accelerator.device.type not in ("cpu", "cuda"):
        raise _refusal(f"the device {accelerator.device}", "Pass use_cpu=True.")
    if accelerator.mixed_precision not in ("no", *_HALF_TYPES):
        raise _refusal(f"{accelerator.mixed_precision} precision", "Use bf16.")
    if (backend := compile_backend(accelerator)) not in (None, BACKEND):
        way_out = f"Leave torch_compile out, or pass torch_compile_backend='{BACKEND}'."
        raise _refusal(f"the torch.compile backend {backend!r}", way_out)


def check_model(model: nn.Module) -> None:
    if getattr(model, "hf_quantizer", None) is not None:
        raise _refusal("a quantized model", "Load it without a quantization_config.")
    if len({weight.device for weight in model.parameters()}) > 1:
        raise _refusal("a model that is spread over several devices", "Load it without a device_map.")


def settle_config(model: nn.Module, args: Any) -> None:
    """Writes to the model's config what its first save would. After a build, that change would cost another."""
    if isinstance(model, PreTrainedModel) and args.save_strategy != "no":
        model.config.dtype = str(model.dtype).removeprefix("torch.")
        model.config.architectures = [type(model).__name__]


def compile_backend(accelerator: Accelerator) -> str | None:
    name: str = accelerator.state.dynamo_plugin.backend.value.lower()
    return None if name == "no" else name


def take_over_precision(accelerator: Accelerator) -> None:
    """Turns Accelerate's autocast off, and says what happens instead. Its scaling of the loss for fp16 stays."""
    if not accelerator.native_amp:
        return
    accelerator.autocast_handler = AutocastKwargs(enabled=False)
    if not _depends_on_model(accelerator):
        _explain_precision(accelerator, rounds=accelerator.device.type == "cuda")


def explain_precision_for(model: nn.Module, accelerator: Accelerator) -> None:
    """Says what `take_over_precision` could not, before there was a model."""
    if _depends_on_model(accelerator):
        _explain_precision(accelerator, rounds=_half_type(model, accelerator) is not None)


def _depends_on_model(accelerator: Accelerator) -> bool:
    return accelerator.native_amp and accelerator.device.type == "cpu" and accelerator.mixed_precision == "bf16"


def _explain_precision(accelerator: Accelerator, *, rounds: bool) -> None:
    name = accelerator.mixed_precision
    if rounds:
        warn(
            f"With {name}=True, ONNX Runtime computes the model's matrix products and convolutions in 16 bits, and "
            "all else runs in float32. So the results differ from those of PyTorch's autocast by rounding."
        )
    else:
        warn(
            f"{name}=True has no effect on the CPU, unless bfloat16 is faster: for large layers, on a processor that "
            f"has it. The results are those of {name}=False. Pass that to be rid of this warning."
        )


def prepare_plainly(accelerator: Accelerator, prepare_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keeps Accelerate from compiling the model and from putting autocast around it. Our options cover both."""
    with (
        mock.patch.object(accelerator, "native_amp", False),
        mock.patch.object(accelerator.state.dynamo_plugin, "backend", DynamoBackend.NO),
    ):
        return prepare_model(*args, **kwargs)


def model_options(model: nn.Module, args: Any, accelerator: Accelerator) -> dict[str, Any]:
    """Returns the options that the fused step and ORTModule share."""
    options: dict[str, Any] = {"debug": {"deterministic_compute": bool(args.full_determinism)}}
    if (dtype := _half_type(model, accelerator)) is not None:
        options["mixed_precision"] = {"enabled": True, "dtype": dtype}
    return options


def _half_type(model: nn.Module, accelerator: Accelerator) -> str | None:
    if _depends_on_model(accelerator):
        return "bfloat16" if gains_from_bfloat16(largest_weight(model)) else None
    is_wanted = accelerator.native_amp and accelerator.device.type == "cuda"
    return _HALF_TYPES[accelerator.mixed_precision] if is_wanted else None


def _refusal(what: str, way_out: str) -> ConfigError:
    return ConfigError(f"ort_trainer.huggingface does not support {what}. {way_out}")
