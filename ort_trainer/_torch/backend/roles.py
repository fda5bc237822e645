"""Sorts a graph's operations by where they can run, as far as that shows without a build."""

import enum
import inspect
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F

from ort_trainer._torch import compat
from ort_trainer._torch.backend.graph import REDEFINING, Graph, Method, Operation, tensors_among
from ort_trainer._torch.backend.values import NumberValue, TensorValue, Value
from ort_trainer._torch.operators.grouped import DECOMPOSITIONS_BY_NAME
from ort_trainer._torch.tracing.values import HALVES


class Role(enum.Enum):
    COMPUTES = enum.auto()  # in a piece, unless that is refused
    # These lie within a piece's stretch. They run inside it if it needs them, and after it if anything else does.
    FREE = enum.auto()  # a view, or arithmetic on numbers
    GRAD_MODE = enum.auto()
    DEFERRED = enum.auto()  # an assertion or the like, which always runs after it
    # These run outside. They compute nothing of the model, so they get no warning.
    UNWRAPS = enum.auto()  # takes a Python float out of the tensor that Dynamo passes it in, before all else
    SEPARATES = enum.auto()  # changes PyTorch's state, draws from its generator, or copies between devices
    IDLE = enum.auto()  # and this does not run at all


CONVERSIONS = frozenset({"bfloat16", "cpu", "cuda", "double", "float", "half", "to", "type", "type_as"})
# With PyTorch's own draws, a seed gives the same latents, time steps and dropped layers as without us.
_SAMPLERS = {
    torch.rand,
    torch.randn,
    torch.randint,
    torch.randperm,
    torch.multinomial,
    Method("multinomial"),
    torch.rand_like,
    torch.randn_like,
    torch.randint_like,
}
_BUILT_IN_NAMESPACES = ("aten", "prims", "higher_order")


def roles_of(graph: Graph) -> dict[Operation, Role]:
    """Call it in the state in which the graph starts."""
    ignores_autocast = not uses_autocast(graph)
    inputs = set(graph.inputs)
    roles = {operation: _role(operation, inputs, ignores_autocast) for operation in graph.operations}
    return roles | {operation: Role.SEPARATES for operation in _transformed(graph) if roles[operation] is Role.FREE}


def _role(operation: Operation, inputs: set[Value], ignores_autocast: bool) -> Role:
    function = operation.function
    operands = tensors_among(operation.operands)
    results = tensors_among(operation.results)
    if function is compat.set_grad_mode:
        return Role.GRAD_MODE
    if function in (compat.enter_autocast, compat.exit_autocast):
        return Role.IDLE if ignores_autocast else Role.SEPARATES
    if operation.name in compat.ASSERTIONS + compat.BOOKKEEPING:
        return Role.DEFERRED
    if function in _SAMPLERS or compat.is_numpy_sampler(function):
        return Role.SEPARATES
    if operation.name in REDEFINING or _is_transfer(operation):
        return Role.SEPARATES
    if _unwraps_float(operation, inputs):
        return Role.UNWRAPS
    if _may_edit(operation) or isinstance(function, compat.HigherOrderOperator) or _is_foreign(operation):
        return Role.COMPUTES
    if any(type(result) is Value for result in operation.results):
        return Role.COMPUTES if operands else Role.SEPARATES
    if results:
        shared = {operand.memory for operand in operands} - {None}
        is_view = all(result.memory in shared for result in results)
        return Role.FREE if is_view or function is torch.scalar_tensor else Role.COMPUTES
    if operation.returned is None or not operation.operands:
        return Role.SEPARATES
    reads_data = operands and any(isinstance(x, NumberValue) and x.depends_on_data for x in operation.results)
    return Role.COMPUTES if reads_data and operation.name in ("item", "tolist") else Role.FREE


def _may_edit(operation: Operation) -> bool:
    """Tells whether it may be there for a write to one of its operands, since it gives nothing new."""
    if operation.results or not any(tensor.is_written for tensor in tensors_among(operation.operands)):
        return False
    return operation.returned is not None or operation.name.endswith(("_", "setitem"))


def device_of(operation: Operation) -> torch.device:
    tensors = tensors_among(operation.results + operation.operands)
    return tensors[0].device if tensors else torch.device("cpu")


def uses_autocast(graph: Graph) -> bool:
    entries = (operation for operation in graph.operations if operation.function is compat.enter_autocast)
    is_on = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    return is_on or any(compat.enables_autocast(entry.args) for entry in entries)


def refusals_in(graph: Graph, roles: Mapping[Operation, Role]) -> dict[Operation, str]:
    """Returns the operations that compute and cannot run in the runtime, as far as that shows without a build."""
    computing = [operation for operation in graph.operations if roles[operation] is Role.COMPUTES]
    refusals = {operation: reason for operation in computing if (reason := next(_reasons_against(operation), None))}
    transformed = [operation for operation in _transformed(graph) if roles[operation] is Role.COMPUTES]
    return refusals | dict.fromkeys(transformed, "it is under a transform of torch.func, such as vmap or grad")


def _transformed(graph: Graph) -> Iterator[Operation]:
    depth = 0
    for operation in graph.operations:
        depth += compat.FUNCTION_TRANSFORMS.get(operation.name, 0)
        if depth or operation.name in compat.FUNCTION_TRANSFORMS:
            yield operation


def converts_half(operation: Operation) -> bool:
    """Tells whether it converts from or to 16 bits. Alone, as after autocast, that is a copy and not worth a piece."""
    tensors = tensors_among(operation.operands + operation.results)
    return operation.name in CONVERSIONS and any(tensor.dtype in HALVES for tensor in tensors)


def is_portable(value: Value) -> bool:
    """Tells whether a value can pass into the runtime and out of it."""
    return isinstance(value, NumberValue | TensorValue)


def _reasons_against(operation: Operation) -> Iterator[str]:
    values = operation.operands + operation.results
    if _is_foreign(operation):
        yield "it is a custom operator"
    if _has_sparse_gradient(operation):
        yield "its gradient is sparse"
    if isinstance(operation.function, compat.HigherOrderOperator) and operation.name != compat.CUSTOM_FUNCTION:
        yield "this higher-order operator is not built"
    if any(type(value) is Value for value in values):
        yield "it takes or gives an object that is neither a tensor nor a number"
    for tensor in tensors_among(values):
        if not tensor.is_plain:
            yield "it works on a sparse or nested tensor, or on a subclass"
        if tensor.device.type not in ("cpu", "cuda"):
            yield f"it runs on {tensor.device}"


def _is_foreign(operation: Operation) -> bool:
    """Tells whether it is an operator of another library, which may well have side effects."""
    namespace = compat.namespace_of(operation.function)
    is_known = f"{namespace}::{operation.name}" in DECOMPOSITIONS_BY_NAME
    return not is_known and namespace not in (None, *_BUILT_IN_NAMESPACES)


def _has_sparse_gradient(operation: Operation) -> bool:
    named = operation.kwargs
    if operation.function in (F.embedding, F.embedding_bag):
        named = inspect.signature(operation.function).bind(*operation.args, **named).arguments
    return bool(named.get("sparse") or named.get("sparse_grad"))


def _is_transfer(operation: Operation) -> bool:
    tensors: Sequence[TensorValue] = tensors_among(operation.operands[:1] + operation.results)
    return operation.name in CONVERSIONS and len({tensor.device for tensor in tensors}) > 1


def _unwraps_float(operation: Operation, inputs: set[Value]) -> bool:
    if operation.name != "item" or not inputs.issuperset(operation.operands):
        return False
    return all(isinstance(result, NumberValue) and not result.depends_on_data for result in operation.results)
