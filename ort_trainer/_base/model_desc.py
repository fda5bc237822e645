"""The original ORTTrainer's description of a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ort_trainer._base.errors import ConfigError, InputError


class Entry(NamedTuple):
    name: str
    shape: list[int | str]
    is_loss: bool = False


class ModelDesc:
    def __init__(self, description: Mapping[str, Any]) -> None:
        if not isinstance(description, Mapping) or set(description) != {"inputs", "outputs"}:
            raise ConfigError(
                "model_desc must be None or a dict with the keys 'inputs' and 'outputs', "
                f"not {_brief(description)}. To give only an optimizer, write optim_config=optimizer."
            )
        self.inputs = _entries(description, "inputs")
        self.outputs = _entries(description, "outputs")
        losses = [index for index, output in enumerate(self.outputs) if output.is_loss]
        if len(losses) != 1:
            raise ConfigError(f"Exactly one output of model_desc must have is_loss=True, but {len(losses)} have.")
        self.loss_index = losses[0]
        known = {dim for entry in self.inputs for dim in entry.shape}
        for output in self.outputs:
            for dim in output.shape:
                if isinstance(dim, str) and dim not in known:
                    raise ConfigError(f"model_desc: axis {dim!r} of output {output.name!r} occurs in no input.")

    def check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        sizes: dict[str, int] = {}
        for name, wanted, _ in self.inputs:
            if (shape := shapes.get(name)) is None:
                continue
            fits = len(shape) == len(wanted) and all(
                size == (sizes.setdefault(dim, size) if isinstance(dim, str) else dim)
                for dim, size in zip(wanted, shape, strict=True)
            )
            if not fits:
                named = "".join(f", with {dim} = {sizes[dim]}" for dim in wanted if dim in sizes)
                raise InputError(f"Input {name!r} has shape {list(shape)}, but model_desc says {wanted}{named}.")

    def select_outputs(self, returned: Any, tensors: list[Any]) -> list[Any]:
        """Returns the described outputs: by name if the model returns them by name, else in order."""
        if isinstance(returned, Mapping) and all(output.name in returned for output in self.outputs):
            return [returned[output.name] for output in self.outputs]
        if len(tensors) < len(self.outputs):
            raise ConfigError(f"model_desc lists {len(self.outputs)} outputs, but there are only {len(tensors)}.")
        return tensors[: len(self.outputs)]


def _brief(value: Any) -> str:
    return f"one with {list(value)}" if isinstance(value, Mapping) else type(value).__name__


def _entries(description: Mapping[str, Any], key: str) -> list[Entry]:
    given = description[key]
    if not isinstance(given, list | tuple) or not given:
        raise ConfigError(f"model_desc[{key!r}] must be a non-empty list.")
    lengths = (2,) if key == "inputs" else (2, 3)
    form = "(name, shape)" if key == "inputs" else "(name, shape) or (name, shape, is_loss)"
    for entry in given:
        is_valid = (
            isinstance(entry, list | tuple)
            and len(entry) in lengths
            and isinstance(entry[0], str)
            and isinstance(entry[1], list | tuple)
            and all(isinstance(dim, int | str) for dim in entry[1])
            and all(isinstance(flag, bool) for flag in entry[2:])
        )
        if not is_valid:
            raise ConfigError(f"model_desc[{key!r}] has {entry!r}. Write {form}, with a list of ints and strings.")
    if len({entry[0] for entry in given}) < len(given):
        raise ConfigError(f"model_desc[{key!r}] uses a name twice.")
    return [Entry(entry[0], list(entry[1]), *entry[2:]) for entry in given]
