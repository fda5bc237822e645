"""From the arguments of a step to the model's call and a flat list of tensors."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ort_trainer._base import nesting
from ort_trainer._base.errors import InputError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.nesting import Constant, Container, Layout, Named, Opaque
from ort_trainer._engine.frontend import Call, RequiringGradient
from ort_trainer._torch.tensors import TENSOR_TYPES, bindable, is_bindable
from ort_trainer._torch.watch.values import is_plain, plain_summary

_ONLY_TENSORS = {Tensor}
_MAX_FORMS = 1024
_OTHER = Named("")  # a part of the batch that is no tensor, before it has its name


class _Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: tuple[Any, ...]  # empty or one item


class _Form(NamedTuple):
    """How to read all batches of one layout."""

    call: Call
    order: list[int]  # for each tensor of the call, its index in the batch
    names: list[tuple[str, int]]  # for each other part, its name in the call and its index in the batch


class _Leaf:
    """Takes the place of a tensor, or of another part, while the arguments are sorted out."""

    def __init__(self, index: int, is_tensor: bool) -> None:
        self.index = index
        self.is_tensor = is_tensor


@dataclass
class _SplitBatch:
    """Splits the arguments of a step into tensors, which a graph takes, and other parts, which are Python state."""

    is_in_optimizer: Callable[[Tensor], bool]  # a weight that is passed in is state, and no input
    tensors: list[Any] = field(default_factory=list)
    others: list[Any] = field(default_factory=list)  # the largest parts that hold no tensor

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Layout:
        """Collects the parts, and returns their layout. A single container may be the whole batch, so it is opened."""
        is_single = len(args) == 1 and not kwargs
        return Container(tuple, None, (self._split(args, 2 if is_single else 1), self._split(kwargs, 1)))

    def _split(self, value: Any, open_levels: int = 0) -> Layout:
        if isinstance(value, TENSOR_TYPES) and not self._is_weight(value):
            self.tensors.append(value)
            return None
        if value is None or isinstance(value, bool):
            return Constant(type(value), value)
        if (contents := nesting.children_of(value)) is not None:
            keys, items = contents
            tensor_count, other_count = len(self.tensors), len(self.others)
            children = tuple([self._split(item, open_levels - 1) for item in items])
            if open_levels > 0 or len(self.tensors) > tensor_count:
                return Container(type(value), keys, children)
            del self.others[other_count:]
        self.others.append(value)
        return _OTHER

    def _is_weight(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and self.is_in_optimizer(value)


class BatchReader:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        desc: ModelDesc | None,
        device: str,
        is_in_optimizer: Callable[[Tensor], bool],
    ) -> None:
        self._device = device
        self._is_in_optimizer = is_in_optimizer
        self._model = model
        self._has_loss_fn = loss_fn is not None
        self._desc = desc
        self._label_name = "label" if desc is None else desc.inputs[-1].name
        self._forms: dict[tuple[bool, Any], _Form] = {}
        self._calls: dict[Hashable, Call] = {}
        # The latest form of a training batch, which settles whether one for evaluation has a label.
        self._training_count: int | None = None  # of arguments, label included
        self._training_inputs: Layout = None  # without the label
        self._labels_is_input = False  # whether it had `labels` for the model, besides another label for loss_fn

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> tuple[Call, list[Tensor]]:
        if not kwargs and set(map(type, args)) == _ONLY_TENSORS and all(map(is_bindable, args)):
            form = self._forms.get((training, len(args))) or self._learn(len(args), training)
            return form.call, list(map(args.__getitem__, form.order))
        call, tensors = self.split(args, kwargs, training)
        if requiring := _requiring_gradients(tensors):
            call = self._calls.setdefault((call, requiring), replace(call, requiring_gradients=requiring))
        for index, tensor in enumerate(tensors):
            if type(tensor) is not Tensor or not is_bindable(tensor):
                tensors[index] = bindable(tensor, call.names[index], training, self._device)
        return call, tensors

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> tuple[Call, list[Any]]:
        """Returns the tensors and arrays as the user has given them."""
        parts = _SplitBatch(self._is_in_optimizer)
        layout = parts.split(args, kwargs)
        call, order, names = self._forms.get((training, layout)) or self._learn(layout, training)
        for name, index in names:
            # An equal value leaves the old one in its place, so that the watch sees no change.
            if name not in call.arguments or not _is_same(call.arguments[name], parts.others[index]):
                call.arguments[name] = parts.others[index]
        return call, [parts.tensors[index] for index in order]

    def _learn(self, layout: Any, training: bool) -> _Form:
        """Works out the form of a new layout. An int is that many positional tensors."""
        self._signature = inspect.signature(self._model.forward)  # anew, since it may have been patched
        if len(self._forms) >= _MAX_FORMS:
            self._forms.clear()
            self._calls.clear()
        tensors = (_Leaf(index, True) for index in itertools.count())
        others = itertools.count()
        if isinstance(layout, int):
            args = tuple(itertools.islice(tensors, layout))
            kwargs = {}
        else:
            args, kwargs = nesting.join(layout, tensors, lambda _: _Leaf(next(others), False))
        arguments = self._unpack(args, kwargs, training)
        if training:
            self._training_count = len(arguments.args) + len(arguments.kwargs) + len(arguments.label)
            self._training_inputs = _layout_of((arguments.args, arguments.kwargs))
            self._labels_is_input = any(arguments.kwargs.get("labels", one) is not one for one in arguments.label)
        self._forms[training, layout] = self._form_of(arguments, training)
        return self._forms[training, layout]

    def _form_of(self, arguments: _Arguments, training: bool) -> _Form:
        values = [*arguments.args, *arguments.kwargs.values(), *arguments.label]
        titles = self._titles(arguments)
        leaves = list[_Leaf]()
        other_names = list[str]()
        layouts = [_layout_of(value, leaves) for value in values]
        parts = [_with_names(layout, title, other_names) for title, layout in zip(titles, layouts, strict=True)]
        count = len(arguments.args)
        end = count + len(arguments.kwargs)
        positional = Container(tuple, None, tuple(parts[:count]))
        keywords = Container(dict, tuple(arguments.kwargs), tuple(parts[count:end]))
        layout = Container(tuple, None, (positional, keywords, *parts[end:]))
        titled = list(zip(titles, parts, strict=True))
        names = tuple(path for title, part in titled for path in nesting.leaf_paths(part, title))
        flags = tuple((title, part.value) for title, part in titled if isinstance(part, Constant))
        call = self._calls.setdefault((training, layout), Call(layout, names, flags=flags))
        others = [leaf.index for leaf in leaves if not leaf.is_tensor]
        order = [leaf.index for leaf in leaves if leaf.is_tensor]
        return _Form(call, order, list(zip(other_names, others, strict=True)))

    def _unpack(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> _Arguments:
        """Takes one list, tuple or mapping for the whole batch, unless it fits only as the model's one argument."""
        if len(args) != 1 or kwargs or not isinstance(args[0], list | tuple | Mapping):
            return self._resolve(args, kwargs, training)
        if not training and _layout_of((args, kwargs)) == self._training_inputs:
            return self._resolve(args, kwargs, training)
        inner = ((), dict(args[0])) if isinstance(args[0], Mapping) else (tuple(args[0]), {})
        try:
            return self._resolve(*inner, training)
        except InputError as error:
            try:
                return self._resolve(args, kwargs, training)
            except InputError:
                raise error from None

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> _Arguments:
        if self._desc is not None:
            arguments = self._by_description(self._desc, args, kwargs)
        elif self._has_loss_fn:
            arguments = self._split_label(args, kwargs, training)
            if not arguments.label and kwargs.get("labels") is not None and (training or self._labels_is_label(args)):
                arguments = self._split_labels(args, kwargs)
        else:
            arguments = _Arguments(args, kwargs, ())
        if problem := self._binding_error(arguments.args, arguments.kwargs):
            label = " The last input is the label for loss_fn." if arguments.label else ""
            title = f"{type(self._model).__name__}.forward({', '.join(self._signature.parameters)})"
            raise InputError(f"The batch does not fit {title}: {problem}.{label}")
        if training and self._has_loss_fn and not arguments.label:
            name = self._label_name
            raise InputError(f"The input {name!r} is missing. loss_fn needs it: pass it last, or by keyword.")
        return arguments

    def _binding_error(self, args: tuple[Any, ...], kwargs: Mapping[Any, Any]) -> str | None:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
        return None if args or kwargs else "it has no inputs"

    def _split_label(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> _Arguments:
        unknown = [key for key in kwargs if key not in self._signature.parameters]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._signature.parameters.values())
        if "label" in kwargs or (len(unknown) == 1 and not takes_any):
            key = "label" if "label" in kwargs else unknown[0]
            return _Arguments(args, {k: value for k, value in kwargs.items() if k != key}, (kwargs[key],))
        if unknown and not takes_any:  # so that the error names one of them
            return _Arguments(args, kwargs, ())
        is_short = not training and len(args) + len(kwargs) < (self._training_count or 0)
        model_takes_all = not self._binding_error(args, kwargs) and (is_short or self._binding_error(args[:-1], kwargs))
        if not args or model_takes_all:
            return _Arguments(args, kwargs, ())
        return _Arguments(args[:-1], kwargs, args[-1:])

    def _labels_is_label(self, args: tuple[Any, ...]) -> bool:
        """Settles that for an evaluation. Before any training, `eval_step(x, labels=c)` is a call of the model."""
        if self._training_count is None:
            return not (args and "labels" in self._signature.parameters)
        return not self._labels_is_input

    def _split_labels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        """Takes the keyword `labels` for the label. A forward that names it gets it too, as it may shape the output."""
        needs_them = "labels" in self._signature.parameters and not _uses_labels_for_own_loss_only(self._model)
        inputs = {key: value for key, value in kwargs.items() if key != "labels" or needs_them}
        return _Arguments(args, inputs, (kwargs["labels"],))

    def _by_description(self, desc: ModelDesc, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        names = [entry.name for entry in desc.inputs]
        alias = next((key for key in ("label", "labels") if key in kwargs and key not in names), None)
        if self._has_loss_fn and alias and (alias == "label" or names[-1] not in kwargs):
            kwargs = {names[-1] if key == alias else key: value for key, value in kwargs.items()}
        if len(args) > len(names) or not set(kwargs) <= set(names[len(args) :]):
            raise InputError(
                f"model_desc lists the inputs {names}, but got {len(args)} and the keywords {list(kwargs)}."
            )
        given = dict(zip(names, args, strict=False)) | kwargs
        label = (given.pop(names[-1]),) if self._has_loss_fn and names[-1] in given else ()
        names = names[:-1] if self._has_loss_fn else names
        if missing := [name for name in names if name not in given]:
            raise InputError(f"The input {missing[0]!r} of model_desc is missing.")
        if names != list(self._signature.parameters)[: len(names)] and not self._binding_error((), given):
            return _Arguments((), {name: given[name] for name in names}, label)
        return _Arguments(tuple(given[name] for name in names), {}, label)

    def _titles(self, arguments: _Arguments) -> list[str]:
        """Names each positional argument, each keyword and the label."""
        if self._desc is not None:
            positional = [entry.name for entry in self._desc.inputs]
        else:
            kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            positional = [p.name for p in self._signature.parameters.values() if p.kind in kinds]
        positional += [f"input_{index}" for index in range(len(positional), len(arguments.args))]
        return [*positional[: len(arguments.args)], *arguments.kwargs, *(self._label_name for _ in arguments.label)]


def _requiring_gradients(tensors: list[Any]) -> tuple[RequiringGradient, ...]:
    firsts: dict[int, int] = {}
    return tuple(
        RequiringGradient(position, firsts.setdefault(id(tensor), position), tensor.is_leaf)
        for position, tensor in enumerate(tensors)
        if getattr(tensor, "requires_grad", False)
    )


def _uses_labels_for_own_loss_only(model: nn.Module) -> bool:
    """Tells whether it is one of Hugging Face's models, except those that make their decoder's input of the labels."""
    library = str(getattr(model.forward, "__module__", "")).partition(".")[0]
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return library in ("transformers", "peft") and not is_encoder_decoder


class CallReader(BatchReader):
    """Reads the arguments of the model's own call, which need no sorting out."""

    def __init__(self, model: nn.Module, device: str) -> None:
        super().__init__(model, None, None, device, lambda tensor: False)

    def _unpack(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> _Arguments:
        self._signature.bind(*args, **kwargs)  # raises TypeError, as the call would
        return _Arguments(args, kwargs, ())


def _is_same(a: Any, b: Any) -> bool:
    """Tells whether two of the other parts are alike to any model."""
    return a is b or nesting.split(a, [], _summary) == nesting.split(b, [], _summary)


def _with_names(layout: Layout, prefix: str, names: list[str]) -> Layout:
    """Names each of the other parts, as in `batch['path']`, and appends the names."""
    if isinstance(layout, Named):
        names.append(f"{prefix} of loss_fn" if prefix in names else prefix)  # the model may take a `label` too
        return Named(names[-1])
    if not isinstance(layout, Container):
        return layout
    pairs = zip(layout.keys or range(len(layout.children)), layout.children, strict=True)
    return layout._replace(children=tuple([_with_names(child, f"{prefix}[{key!r}]", names) for key, child in pairs]))


def _summary(value: Any) -> Constant:
    return Constant(type(value), plain_summary(value) if is_plain(value) else Opaque(value))


def _layout_of(value: Any, leaves: list[_Leaf] | None = None) -> Layout:
    """Returns the layout of nested `_Leaf`s, and appends them to `leaves`."""

    def sort_leaf(leaf: Any) -> Constant | Named | None:
        if not isinstance(leaf, _Leaf):
            return Constant(type(leaf), leaf)
        if leaves is not None:
            leaves.append(leaf)
        return None if leaf.is_tensor else _OTHER

    return nesting.split(value, [], sort_leaf)
