"""Looks at the arguments of a training step, and picks from its results."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ort_trainer._base.errors import ConfigError
from ort_trainer._base.model_desc import ModelDesc
from ort_trainer._base.validation import suggestion, warn

_ITEM_COUNT = "num_items_in_batch"


def warn_of_item_count(tensor_names: Collection[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Warns if the batch suggests that its loss must not be averaged over micro-batches. Returns whether it has."""
    tables = [kwargs, *(argument for argument in args if isinstance(argument, Mapping))]
    if _ITEM_COUNT not in tensor_names and all(table.get(_ITEM_COUNT) is None for table in tables):
        return False
    warn(
        f"The batch has {_ITEM_COUNT}, so its loss is probably divided by the whole accumulation window's count "
        "already. The mean over a window of N micro-batches then makes the gradients N times too small. "
        "Set the option batch.reduction to 'sum'."
    )
    return True


def fetched(fetches: Sequence[str], results: Any, loss: Any, desc: ModelDesc | None) -> Any:
    """Returns the results of these names: one alone, or a list of several."""
    if desc is None:
        named = {"loss": loss, **(results if isinstance(results, Mapping) else {})}
    else:
        names = [output.name for output in desc.outputs]
        named = dict(zip(names, results if len(names) > 1 else [results], strict=True))
    for name in fetches:
        if name not in named:
            raise ConfigError(f"fetches names {name!r}, but the outputs are {list(named)}.{suggestion(name, named)}")
    return named[fetches[0]] if len(fetches) == 1 else [named[name] for name in fetches]
