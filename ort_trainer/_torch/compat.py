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
import typing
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
    from torch._C import _DisableTorchDispatch as dispatch_modes_off
    from torch._C import _storage_address as storage_address  # type: ignore[attr-defined]
    from torch._C._nn import cross_entropy_loss, huber_loss, leaky_relu, nll_loss_nd, smooth_l1_loss
    from torch._decomp import decomposition_table
    from torch._ops import HigherOrderOperator
    from torch.autograd.function import FunctionMeta, _is_setup_context_defined, _SingleLevelFunction
    from torch.fx.experimental import _config
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
    from torch.onnx._internal.exporter import _core
    from torch.onnx._internal.exporter._core import _exported_program_to_onnx_program as to_onnx_program
    from torch.onnx._internal.exporter._decomp import (
        create_onnx_friendly_decomposition_table,
        get_onnx_implemented_overloads,
    )
    from torch.onnx._internal.exporter._fx_passes import insert_type_promotion_nodes, remove_assertion_nodes
    from torch.onnx._internal.exporter._registration import OnnxDecompMeta, ONNXRegistry
    from torch.onnx._internal.exporter._tensors import SymbolicTensor
    from torch.utils._python_dispatch import TorchDispatchMode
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
PARAMETER_MARK = "_is_param"  # the attribute with which any tensor is an instance of nn.Parameter


def is_flat_parameter(tensor: Tensor) -> bool:
    """Tells whether FSDP made it by joining the shards of several weights."""
    return hasattr(tensor, "_is_flat_param")


class UncompiledDispatchMode(TorchDispatchMode):
    """A mode whose code `torch.compile` leaves alone. PyTorch's own way to do that takes a second to import Dynamo."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls._should_skip_dynamo():
            frames = torch._C._dynamo.eval_frame
            strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, strategy)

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


# Optimizers and schedulers


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_stepped(optimizer: Any) -> None:
    """Keeps schedulers from warning that they are stepped before their optimizer."""
    optimizer._opt_called = True


def member_schedulers(scheduler: Any) -> list[Any]:
    """Returns the schedulers inside a SequentialLR or ChainedScheduler."""
    return list(getattr(scheduler, "_schedulers", ()))


# The export

CAUSAL_MASK_DETECTOR = "torch.nn.modules.transformer._detect_is_causal_mask"


def is_composite(operator: Any) -> bool:
    """Tells whether PyTorch itself computes it by calling other operators."""
    return bool(operator._can_decompose())


def distributions_validate() -> bool:
    return torch.distributions.Distribution._validate_args


def size_oblivious(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Keeps the export, if enabled, from fixing the axes whose example has size 1."""
    return _config.patch(backed_size_oblivious=enabled)  # type: ignore[attr-defined]


def pooling_of_any_size() -> contextlib.AbstractContextManager[Any]:
    """Keeps PyTorch 2.11 from branching on a remainder as it counts windows, which would rule out odd sizes."""
    return mock.patch("torch._meta_registrations.div_rtn", floordiv)


@contextlib.contextmanager
def quick_export() -> Iterator[None]:
    """Spares one export work that it would repeat or that we discard. A release that lacks a name is only slower."""
    from torch._export import utils
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with contextlib.ExitStack() as stack:

        def replace(owner: Any, name: str, change: Callable[[Any], Any]) -> None:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, change(getattr(owner, name))))

        replace(torch.fx.config, "do_not_emit_stack_traces", lambda _: True)
        # It lists all composite operators, once for each namespace.
        replace(utils, "_materialize_cpp_cia_ops", functools.cache)
        # Each of some ten thousand registrations evaluates an annotation, which only typing's Callable remembers.
        replace(torch._ops, "Callable", lambda _: typing.Callable)
        if not hasattr(ShapeEnv, "_get_symop_cache"):  # PyTorch 2.16 remembers these itself
            for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "sym_max"):
                replace(SymNode, name, _remembering)
        yield


def _remembering(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Memoizes arithmetic on symbolic sizes. Each fake tensor computes the same few strides again.

    These operations only build an expression. Guards arise when one is evaluated, which is never memoized here. Nor
    can a result go stale: a node applies the latest equalities among symbols whenever its expression is read.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    results: dict[Any, dict[str, Any]] = {}

    def remembered(left: Any, right: Any) -> Any:
        if type(left.hint) not in (int, bool) or type(right.hint) not in (int, bool) or get_proxy_mode():
            return operation(left, right)  # a size that depends on data, or arithmetic that the graph records
        key = left.shape_env, left.shape_env._version_counter, left._expr, right._expr, left.pytype, right.pytype
        if key not in results:
            results[key] = vars(operation(left, right))
        node = object.__new__(type(left))  # the tracer tells equal sizes apart by their identity
        vars(node).update(results[key])
        return node

    return remembered


def add_translated_node(node: Any) -> None:
    """Adds an ONNX node to those of the translation that is running."""
    assert _core.current_tracer is not None
    _core.current_tracer.nodes.append(node)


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
    """Sets the grad mode unseen by the export, which did not see the change that this one undoes."""
    before = torch.is_grad_enabled()
    with function_modes_off():
        torch.set_grad_enabled(enabled)
    try:
        yield
    finally:
        with function_modes_off():
            torch.set_grad_enabled(before)
