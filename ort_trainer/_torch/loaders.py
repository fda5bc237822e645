"""What can be told of a loader without reading it."""

import functools
from typing import Any

from torch.utils.data import IterableDataset

from ort_trainer._torch.generators import Generators

_PARTS = (["sampler"], ["batch_sampler"], ["batch_sampler", "sampler"], ["sampler", "sampler"], ["dataset"])


def parts_of(loader: Any) -> list[Any]:
    """The loader, then its samplers and its dataset, each once."""
    found = [functools.reduce(lambda owner, name: getattr(owner, name, None), path, loader) for path in _PARTS]
    return list({id(part): part for part in (loader, *found) if part is not None}.values())


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def has_workers(loader: Any) -> bool:
    return bool(getattr(loader, "num_workers", 0))


def keeps_workers(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def is_torchdata(loader: Any) -> bool:
    return any(kind.__module__.startswith("torchdata.stateful") for kind in type(loader).__mro__)


def has_sufficient_state(loader: Any) -> bool:
    """torchdata's state lacks the generators of workers, and those that a plain batch sampler or stream draws from."""
    if is_torchdata(loader) and not is_stateful(loader.dataset):
        return not (has_workers(loader) or loader.batch_size is None or isinstance(loader.dataset, IterableDataset))
    return is_stateful(loader)


def may_remember_passes(loader: Any) -> bool:
    """Whether the user's own `__iter__` runs in this process, where one pass can leave something for the next."""
    parts = parts_of(loader)
    if any(hasattr(part, "set_epoch") for part in parts):
        return False
    in_workers = getattr(loader, "dataset", None) if has_workers(loader) else None
    return any(_has_own_iteration(part) for part in parts if part is not in_workers)


def _has_own_iteration(value: Any) -> bool:
    module = getattr(getattr(type(value), "__iter__", None), "__module__", None)
    return module is not None and not module.startswith(("torch.", "torchdata.", "collections."))


def is_one_shot(loader: Any) -> bool:
    """A generator, or a built-in or PyTorch iterator. One that the user wrote may start again in `__iter__`."""
    return hasattr(type(loader), "__next__") and not _has_own_iteration(loader)


def generators_for(loader: Any, eval_loader: Any) -> Generators:
    # A loader with a state of its own knows best what its generators must be after a load.
    minds_itself = is_stateful(loader) and not is_torchdata(loader)
    return Generators(loader=None if minds_itself else loader, eval_loader=eval_loader)
