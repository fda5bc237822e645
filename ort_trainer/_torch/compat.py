"""Holds every private name of PyTorch that we use, and hides how the supported releases differ in them.

tests/test_torch_compat.py tries each name, so run it first on a new release. Only the names of operators, such as
`aten._safe_softmax`, stand elsewhere: in the tables that translate them.
"""
# ruff: noqa: F401

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter, floordiv
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ort_trainer._torch.releases import INSTALL_TESTED

try:
    from torch._C import DisableTorchFunction as function_modes_off
    from torch._C import _construct_storage_from_data_pointer as storage_at_address
    from torch._C import _disabled_torch_function_impl as no_torch_function
    from torch._C import _DisableTorchDispatch as dispatch_modes_off
    from torch._C import _storage_address as storage_address  # type: ignore[attr-defined]
    from torch._C._nn import cross_entropy_loss, huber_loss, leaky_relu, nll_loss_nd, smooth_l1_loss
    from torch._decomp import decomposition_table
    from torch._dispatch.python import enable_python_dispatcher
    from torch._ops import HigherOrderOperator
    from torch._refs import tensor as tensor_of_symbols
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.autograd.function import FunctionMeta, _is_setup_context_defined, _SingleLevelFunction
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import (
        DimDynamic,
        GuardOnDataDependentSymNode,
        ShapeEnv,
        SLoc,
        statically_known_true,
    )
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError as error:
    raise ImportError(f"ort_trainer cannot work with PyTorch {torch.__version__}: {error}. {INSTALL_TESTED}") from error

# Tensors and operators. The getters are called for every weight in every step, so they stay inside C.

write_count: Callable[[Tensor], int] = attrgetter("_version")
gradient_hooks: Callable[[Tensor], Any] = attrgetter("_backward_hooks")
accumulation_hooks: Callable[[Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")
schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")
autocast_enables: Callable[[torch.autocast], bool] = attrgetter("_enabled")
copy_all = torch._foreach_copy_
assume = torch._check  # of sizes, while tracing
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
PARAMETER_MARK = "_is_param"  # the attribute with which any tensor is an instance of nn.Parameter


def is_flat_parameter(tensor: Tensor) -> bool:
    """Tells whether FSDP made it by joining the shards of several weights."""
    return hasattr(tensor, "_is_flat_param")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transforming() -> bool:
    """Tells whether a transform of `torch.func`, or forward-mode differentiation, is under way."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def backward_keeps_graph() -> bool:
    """Tells whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # 2.16 has none


def is_exporting() -> bool:
    """In PyTorch 2.11, Dynamo takes `torch.compiler.is_exporting` for true under `torch.compile` as well."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Has `torch.compile` leave alone the function, and all that it calls, where compiled code happens to run it."""
    if UncompiledDispatchMode._should_skip_dynamo():
        return torch.compiler.disable(function)
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


class UncompiledDispatchMode(TorchDispatchMode):
    """A mode whose code `torch.compile` leaves alone. PyTorch's own way to do that takes a second to import Dynamo."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls._should_skip_dynamo():
            uncompiled(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Asks for PyTorch's own way, in a release that lacks one of our names."""
        return not {"_FrameExecStrategy", "_FrameAction", "set_code_exec_strategy"} <= set(
            dir(torch._C._dynamo.eval_frame)
        )


# Modules and loaders

own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
unsaved_buffer_names: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
TENSOR_AND_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
FORWARD_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOK_TABLES = ("_backward_hooks", "_backward_pre_hooks")
GLOBAL_FORWARD_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
GLOBAL_BACKWARD_HOOKS = (nn.modules.module._global_backward_hooks, nn.modules.module._global_backward_pre_hooks)
MODULE_CALL = "_call_impl"  # the method that is on the stack while a module runs
COMPILED_MODULE = "_orig_mod"  # where the result of torch.compile keeps the module
EXTRA_STATE_KEY = "_extra_state"  # in a state_dict
LOADER_ITERATOR = "_iterator"  # where a DataLoader keeps its persistent workers


@contextlib.contextmanager
def redirected_calls(module: nn.Module, function: Callable[..., Any] | None) -> Iterator[None]:
    """Sends calls of the module to the function, or with None to its own hooks and forward.

    `Module.compile` works the same way. The forward and its signature stay, and copies of the module are plain.
    """
    attributes = vars(module)
    earlier = attributes.pop("_compiled_call_impl", None)
    if function is not None:
        attributes["_compiled_call_impl"] = function
    try:
        yield
    finally:
        attributes.pop("_compiled_call_impl", None)
        if earlier is not None:
            attributes["_compiled_call_impl"] = earlier


class ModuleOverAnother(nn.Module):
    """Has the very tables of tensors and children that `module` has. So their names stay, under any parent."""

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        ModuleOverAnother.__setstate__(self, vars(nn.Module()) | {"module": module})
        del vars(self)["training"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        of_state_dicts = [name for name in vars(nn.Module()) if "state_dict" in name]  # their hooks
        shared = (*TENSOR_AND_MODULE_TABLES, "_non_persistent_buffers_set", *of_state_dicts)
        super().__setstate__(state | {name: vars(state["module"])[name] for name in shared})

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.module._apply(*args, **kwargs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)


# Optimizers and schedulers


# The attributes that PyTorch itself gives every optimizer, besides its groups and its state.
OPTIMIZER_PLUMBING = frozenset(
    (
        "_opt_called",
        "_optimizer_load_state_dict_post_hooks",
        "_optimizer_load_state_dict_pre_hooks",
        "_optimizer_state_dict_post_hooks",
        "_optimizer_state_dict_pre_hooks",
        "_optimizer_step_post_hooks",
        "_optimizer_step_pre_hooks",
        "_warned_capturable_if_run_uncaptured",
        "_zero_grad_profile_name",
    )
)


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]


def mark_stepped(optimizer: Any) -> None:
    """Keeps schedulers from warning that they are stepped before their optimizer."""
    optimizer._opt_called = True


def member_schedulers(scheduler: Any) -> list[Any]:
    """Returns the schedulers inside a SequentialLR or ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


# The trace

_CPU = torch.device("cpu")
SYMBOLIC_NUMBER_MODULES = (
    "torch",
    *(f"torch.fx.experimental.{name}" for name in ("sym_node", "symbolic_shapes", "recording")),
)
CAUSAL_MASK_DETECTOR = "torch.nn.modules.transformer._detect_is_causal_mask"


def is_composite(operator: Any) -> bool:
    """Tells whether PyTorch itself computes it by calling other operators."""
    return bool(operator._can_decompose())


def distributions_validate() -> bool:
    return torch.distributions.Distribution._validate_args


def pooling_of_any_size() -> contextlib.AbstractContextManager[Any]:
    """Keeps PyTorch 2.11 from branching on a remainder as it counts windows, which would rule out odd sizes."""
    return mock.patch("torch._meta_registrations.div_rtn", floordiv)


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Turns all modes off."""
    with function_modes_off(), _disable_current_modes():
        yield


def whole_operators() -> contextlib.AbstractContextManager[Any]:
    """Turns autograd's dispatch off. A dispatch mode then gets `linear`, not the operators that PyTorch makes of it."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def parametrizing_without_writes() -> contextlib.AbstractContextManager[Any]:
    """Keeps `register_parametrization` from setting a tensor to itself, and gives `cached` a table for this run.

    PEFT calls both in every forward of experts that have adapters.
    """
    from torch.nn.utils import parametrize

    original = parametrize._maybe_set
    return mock.patch.multiple(parametrize, _maybe_set=lambda old, new: old is new or original(old, new), _cache={})


def announced_export() -> contextlib.AbstractContextManager[Any]:
    """Has `torch.compiler.is_compiling` and `is_exporting` say yes. Libraries then do not branch on data."""
    from torch._export.utils import _compiling_state_context

    context: contextlib.AbstractContextManager[Any] = _compiling_state_context()
    return context


def tensor_without_memory(kind: type, shape: Any, strides: Any, dtype: torch.dtype, requires_grad: bool) -> Any:
    return Tensor._make_wrapper_subclass(
        kind, shape, strides, 0, dtype=dtype, device=_CPU, requires_grad=requires_grad, storage_size=0
    )


class ShapeEnvWithoutPlaces(ShapeEnv):
    """Does not note where each guard comes from, for which PyTorch would import all of torch.export."""

    def _get_stack_summary(self, *_: Any, **__: Any) -> tuple[SLoc, str]:
        return SLoc("the trace", None), ""


def fractions_in_order() -> contextlib.AbstractContextManager[Any]:
    """Keeps SymPy from turning `n * 0.1 * 3` into `n * 0.30000000000000004`, which rounds differently."""

    def closed(node: Any) -> Any:
        is_open = node.pytype is float and (node.expr.is_Add or node.expr.is_Mul)
        return node.float_truediv(node.wrap_float(1.0)) if is_open else node  # SymPy does not look into a quotient

    def in_order(operation: Any) -> Any:
        return lambda a, b: operation(closed(a), closed(b))

    return mock.patch.multiple(SymNode, **{name: in_order(getattr(SymNode, name)) for name in ("add", "sub", "mul")})


def fake_mode(sizes: ShapeEnv | None) -> FakeTensorMode:
    mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # no call comes twice
    return mode


def new_size(sizes: ShapeEnv, name: str, example: int) -> Any:
    """Returns a new symbol for a size of at least 1."""
    from torch._dynamo.source import ConstantSource
    from torch.utils._sympy.numbers import int_oo

    source = ConstantSource(name)
    symbol = sizes.create_symbol(example, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    sizes.constrain_symbol_range(symbol, 1, int_oo)
    return sizes.create_symintnode(symbol, hint=example, source=source)


def first_expression(number: Any) -> Any:
    """Returns a symbolic number's formula as it was made, before any symbol was found to equal another."""
    return number.node._expr


# The translation


@functools.cache
def onnx_exporter() -> types.SimpleNamespace:
    """Imports the parts of PyTorch's ONNX exporter that translate one operator. A cached build needs none of them."""
    from torch.onnx._internal.exporter._building import OpRecorder
    from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype
    from torch.onnx._internal.exporter._tensors import SymbolicTensor
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import get_torchlib_ops
    from torch.onnx._internal.fx.passes.type_promotion import TypePromotionTable, find_compatible_op_overload

    return types.SimpleNamespace(
        Recorder=OpRecorder,
        Value=SymbolicTensor,
        onnx_dtype=torch_dtype_to_onnx_dtype,
        own_translations=get_torchlib_ops,
        promotion_rule=TypePromotionTable().get_rule,
        overload_for=find_compatible_op_overload,
    )


# Function modes


def redispatch_function(function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
    """Runs the body of a Python function of PyTorch, so that function modes see the calls inside it instead."""
    if hasattr(torch.overrides, "redispatch_function"):  # since PyTorch 2.13
        return torch.overrides.redispatch_function(function, kinds, args, kwargs)
    return _ignoring_modes(function)(*args, **kwargs)


def _ignoring_modes(function: Any) -> Any:
    """Copies a function so that its opening question, whether to hand over to a mode, is answered with no."""
    if not inspect.isfunction(function):
        return function
    questions = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    namespace = function.__globals__ | dict.fromkeys(questions, lambda *_: False)
    # max_pool2d and its kin only choose between two functions in their closure, and those do the asking.
    cells = tuple(types.CellType(_ignoring_modes(cell.cell_contents)) for cell in function.__closure__ or ())
    body = types.FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


# Custom autograd Functions

Replacement = Callable[[Any, tuple[Any, ...], Mapping[str, Any]], Any]


def setup_context_of(function: Any) -> Callable[..., None] | None:
    """Returns the Function's `setup_context`, or None if its forward takes the context itself."""
    return function.setup_context if _is_setup_context_defined(function.setup_context) else None


@contextlib.contextmanager
def redirect_custom_functions(replacement: Replacement) -> Iterator[None]:
    """Makes `SomeFunction.apply(...)` call `replacement(SomeFunction, args, kwargs)`, on this thread alone.

    It also reaches an `apply` that was bound earlier, as in `reverse_gradient = Reversal.apply`.
    """
    is_written_in_python = inspect.ismethod(torch.autograd.Function.apply)  # up to PyTorch 2.13
    redirect = _redirect_base_apply if is_written_in_python else _redirect_forward
    with redirect(replacement, threading.current_thread()):
        yield


@contextlib.contextmanager
def _redirect_base_apply(replacement: Replacement, thread: threading.Thread) -> Iterator[None]:
    """Intercepts the `super().apply` in which `Function.apply` ends."""

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            return replacement(function, args, kwargs)
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield


@contextlib.contextmanager
def _redirect_forward(replacement: Replacement, thread: threading.Thread) -> Iterator[None]:
    """Intercepts what C++ asks of the class, since a bound `apply` leads straight there.

    It asks for `_backward_cls`, turns gradients off, and then asks for the `forward` that it calls.
    """
    grad_modes: dict[Any, bool] = {}  # of the caller, for a Function whose `apply` is between these two questions

    def forward(function: Any, grad_mode: bool, /, *args: Any, **kwargs: Any) -> Any:
        without_context = args if setup_context_of(function) else args[1:]
        with _unrecorded_grad_mode(grad_mode):
            return replacement(function, without_context, kwargs)

    def look_up(function: Any, name: str) -> Any:
        if threading.current_thread() is thread:
            if name == "_backward_cls":
                grad_modes[function] = torch.is_grad_enabled()
            elif name == "forward" and function in grad_modes:
                return functools.partial(forward, function, grad_modes.pop(function))
        return type.__getattribute__(function, name)

    with mock.patch.object(FunctionMeta, "__getattribute__", look_up):
        yield


@contextlib.contextmanager
def _unrecorded_grad_mode(enabled: bool) -> Iterator[None]:
    """Sets the grad mode unseen by function modes, which did not see the change that this one undoes."""
    before = torch.is_grad_enabled()
    with function_modes_off():
        torch.set_grad_enabled(enabled)
    try:
        yield
    finally:
        with function_modes_off():
            torch.set_grad_enabled(before)


# Dynamo's graphs

set_grad_mode = torch._C._set_grad_enabled
enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast
data_of = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
CUSTOM_FUNCTION = "autograd_function_apply"
ASSERTIONS = ("_assert", "_assert_async", "_assert_scalar", "_check", "_check_is_size", "sym_constrain_range_for_size")
BOOKKEEPING = ("_log_api_usage_once", "_sdpa_kernel", "_backend_from_string")  # has no say in any result
# By how much each changes the depth of the transforms of torch.func, and of forward-mode differentiation.
FUNCTION_TRANSFORMS = {
    **dict.fromkeys((f"_{name}_increment_nesting" for name in ("vmap", "grad", "jvp")), 1),
    **dict.fromkeys((f"_{name}_decrement_nesting" for name in ("vmap", "grad", "jvp")), -1),
    "_enter_dual_level": 1,
    "_exit_dual_level": -1,
}


def enables_autocast(arguments: tuple[Any, ...]) -> bool:
    """Takes those of `enter_autocast`: the device, and optionally the type and the switch."""
    return len(arguments) < 3 or bool(arguments[2])


def is_numpy_sampler(function: Any) -> bool:
    """Tells whether it is what Dynamo makes of a function in `numpy.random`. That draws from PyTorch's generator."""
    return getattr(getattr(function, "f", None), "__module__", None) == "torch._numpy.random"


def namespace_of(function: Any) -> str | None:
    """Returns the library of a registered operator, and None for any other function."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return str(function._qualified_op_name.partition("::")[0])
    return function.namespace if isinstance(function, torch._ops.OpOverload | HigherOrderOperator) else None


def is_plain_example(example: Tensor) -> bool:
    """Tells whether a tensor, or the one that a fake tensor stands for, is dense and of no subclass."""
    is_dense = example.layout is torch.strided and not example.is_nested and not example.is_quantized
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(example)
    return is_dense and not is_wrapped and type(example) in (Tensor, nn.Parameter, torch._subclasses.FakeTensor)
