"""Takes each operator that the model calls, and passes it on as calls that write nothing and have translations."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ort_trainer._torch import compat
from ort_trainer._torch.tracing.decomposing import decompositions_of, parts_of
from ort_trainer._torch.tracing.kinds import MAY_COPY, WITH_STATISTICS, Kind, kind_of, passes_gradient
from ort_trainer._torch.tracing.layouts import Layouts
from ort_trainer._torch.tracing.memory import Memory
from ort_trainer._torch.tracing.recorder import Recorder
from ort_trainer._torch.tracing.symbols import example_of
from ort_trainer._torch.tracing.tensor import TracedTensor, View, new_tensor
from ort_trainer._torch.tracing.twins import twin_of
from ort_trainer._torch.tracing.values import Origin, Value, leaves, mapped

aten = torch.ops.aten


class Tracer(compat.UncompiledDispatchMode):
    """Use it with autograd's dispatch turned off, so that operators such as `linear` arrive whole."""

    def __init__(self, locate: Callable[[], Origin]) -> None:
        super().__init__()
        self.recorder = Recorder()
        self.layouts = Layouts()
        self._memory = Memory(self.recorder, self.layouts, self._inside)
        self._locate = locate
        self._is_inside = False  # an operator, whose decomposition is running
        self._from_outside: dict[int, tuple[Tensor, TracedTensor]] = {}

    def add_input(self, example: Tensor, free_axes: Sequence[int] = ()) -> TracedTensor:
        recorder = self.recorder
        shape = list(example.shape)
        for axis in free_axes:
            shape[axis] = recorder.symbols.new_size(f"{len(recorder.inputs)}_{axis}", shape[axis])
        tensor = new_tensor(recorder.add_input(example.dtype, shape, example.requires_grad))
        self.layouts.note_input(tensor.alias, example)
        return tensor

    def tensors_from_outside(self) -> Iterator[Tensor]:
        """Yields the tensors that the model has used without being given them. They have become constants."""
        return (tensor for tensor, _ in self._from_outside.values())

    def value_of(self, tensor: Tensor) -> Value:
        """Returns what an operator would read from the tensor now."""
        traced = self._traced(tensor)
        value = self._memory.read(traced.alias)
        if not value.is_differentiable and traced.requires_grad:
            value = traced.alias.value = self.recorder.new_leaf(value)
        if value.is_differentiable and not (traced.requires_grad and torch.is_grad_enabled()):
            return self.recorder.without_gradient(value)
        return value

    def is_changed(self, tensor: Tensor, original: Tensor) -> bool:
        """Tells whether a copy has come to hold other elements than its original."""
        value = self._memory.read(self._traced(tensor).alias)
        return self.recorder.leaves.get(value, value) is not self._memory.read(self._traced(original).alias)

    def set_data(self, tensor: Tensor, data: Tensor) -> None:
        """Does what `tensor.data = data` does: its earlier views keep their values, and it keeps its gradient."""
        traced = self._traced(tensor)
        data = data.detach()
        with torch.enable_grad():
            old, new = self.value_of(traced), self.value_of(data)
        if new is self.recorder.without_gradient(old):  # as `Module.to` does, if it has nothing to convert
            return
        edited = new_tensor(self._memory.with_gradient_of(old, new)) if traced.requires_grad else self._traced(data)
        requires_grad = traced.requires_grad
        traced.become(edited)
        traced.requires_grad_(requires_grad)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("cpu")}
        args, kwargs = mapped(Tensor, self._traced, (args, kwargs))
        if not self._is_inside:
            self.recorder.origin = self._locate()
        return self._dispatch(operator, args, kwargs)

    def _dispatch(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        match kind_of(operator):
            case Kind.FUNCTION:
                results = mapped(Value, new_tensor, self._compute(operator, args, kwargs))
            case Kind.VIEW:
                results = self._view(operator, args, kwargs)
            case Kind.WRITE:
                return self._write_results(operator, args, kwargs)
            case Kind.RESHAPE_IN_PLACE:
                return self._reshape_in_place(operator, args, kwargs)
            case Kind.COMPOSITE:
                with self:
                    return self.recorder.symbols.generally(lambda: parts_of(operator)(*args, **kwargs))
            case Kind.ITEM:
                value = self.value_of(args[0])
                return self.recorder.number_in(value) if value.constant is None else value.constant.item()
            case Kind.NO_TENSORS:
                return operator(*args, **kwargs)
            case Kind.ASSERTION:
                return None
        if not self._is_inside:
            self.layouts.note_call(operator, args, kwargs, results)
        return results

    def _traced(self, tensor: Tensor) -> TracedTensor:
        if type(tensor) is TracedTensor:
            return tensor
        if id(tensor) not in self._from_outside:
            with compat.plain_tensors():
                traced = new_tensor(self.recorder.constant(tensor.detach().to("cpu", copy=True)))
            self.layouts.note_input(traced.alias, tensor)
            self._from_outside[id(tensor)] = tensor, traced
        return self._from_outside[id(tensor)][1]

    def _compute(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Returns the values that the operator gives, whether or not it would share memory."""
        results = self.recorder.symbols.generally(self._fold_decompose_or_record, operator, args, kwargs)
        if operator.overloadpacket in WITH_STATISTICS:
            return [results[0], *map(self.recorder.without_gradient, results[1:])]
        return results

    def _fold_decompose_or_record(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        values, named_values = mapped(TracedTensor, self.value_of, (args, kwargs))
        if (results := self.recorder.folded(operator, values, named_values)) is not NotImplemented:
            return results
        for decomposition in decompositions_of(operator):
            if (results := self._inside(decomposition, *args, **kwargs)) is not NotImplemented:
                return results
        is_wanted = any(getattr(x, "requires_grad", False) for x in leaves((args, *kwargs.values())))
        is_differentiable = is_wanted and torch.is_grad_enabled() and passes_gradient(operator)
        return self.recorder.record(operator, values, named_values, is_differentiable)

    def _inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Traces a function that stands for a part of one operator. Returns values in the place of its tensors."""
        before, self._is_inside = self._is_inside, True
        try:
            with self:
                results = function(*args, **kwargs)
            return mapped(Tensor, self.value_of, results)
        finally:
            self._is_inside = before

    def _view(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        base = args[0]
        parent = base.alias
        value = self.value_of(base)
        if value is not parent.value or operator is aten.detach.default:  # the first is a view under no_grad
            parent = parent.add_child(View(aten.detach.default, (), {}), self.recorder.without_gradient(value))
        if operator is aten.detach.default:
            return TracedTensor.of(parent, False)
        if operator in MAY_COPY:
            values = self._compute(MAY_COPY[operator], args, {})
        else:
            values = self._compute(operator, args, kwargs)

        def new_view(value: Value, position: int | None = None) -> TracedTensor:
            alias = parent.add_child(View(operator, args[1:], kwargs, position), value)
            alias.may_be_copy = operator in MAY_COPY and not self._is_inside
            return TracedTensor.of(alias, value.is_differentiable)

        if isinstance(values, Value):
            return new_view(values)
        return [new_view(value, position) for position, value in enumerate(values)]

    def _write_results(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        twin = twin_of(operator)
        if twin is None:
            raise NotImplementedError(f"{operator} writes in place, and has no ONNX translation")
        targets = [args[index] if index < len(args) else kwargs[name] for index, name in twin.written]
        options = {name: given for name, given in kwargs.items() if name not in twin.outs}
        results = self._inside(twin.function, *args, **options)
        count = len(compat.schema_of(operator).returns)
        results = results if len(targets) > 1 or count > 1 else [results]
        for target, value in zip(leaves(targets), leaves(results[-len(targets) :]), strict=True):
            if value.type.dtype != target.dtype:
                value = self._inside(Tensor.to, new_tensor(value), target.dtype)
            if twin.outs and list(map(example_of, value.type.shape)) != list(map(example_of, target.shape)):
                target.become(new_tensor(value))
            else:
                self._memory.write(target.alias, value)
        returned = targets if count == len(targets) else mapped(Value, new_tensor, results[:count])
        return None if not count else returned[0] if count == 1 else tuple(returned)

    def _reshape_in_place(self, operator: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        name = operator.overloadpacket.__name__.removesuffix("_")
        if name in ("resize", "resize_as", "set"):
            raise NotImplementedError(f"{operator} changes a tensor's memory in place")
        with self:
            view = getattr(aten, name)(*args, **kwargs)
        tensor: TracedTensor = args[0]
        tensor.become(view)
        return tensor
