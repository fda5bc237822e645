"""Makes the tensors that a run is given pass for the model's own, however the forward reaches and inspects them."""

import contextlib
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Size, Tensor, nn
from torch.overrides import TorchFunctionMode

from ort_trainer._torch.compat import PARAMETER_MARK, tree_map_only
from ort_trainer._torch.watch.libraries import is_model_code
from ort_trainer._torch.watch.reads import Reads
from ort_trainer._torch.watch.walk import Walk

_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_SEQUENCES = (list, tuple)
_NESTS = (list, tuple, dict, deque)


class Substitution(TorchFunctionMode):
    """Substitutes for the tensors that the forward reaches past the modules, as through a list or a closure.

    A substitute requires a gradient only if it trains. So where the model asks for `requires_grad`, its own tensor
    answers, and `requires_grad_read` notes the answer.
    """

    def __init__(
        self, own: Mapping[str, Tensor], substitutes: Mapping[str, Tensor], requires_grad_read: dict[str, bool]
    ) -> None:
        super().__init__()
        self.substitutes = {id(tensor): substitutes[name] for name, tensor in own.items()}
        self._names = {id(substitutes[name]): name for name in own}
        self._own = own
        self._requires_grad_read = requires_grad_read

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._may_hold_own((*args, *kwargs.values())):
            args, kwargs = tree_map_only(Tensor, lambda t: self.substitutes.get(id(t), t), (args, kwargs))
        name = self._names.get(id(args[0])) if function == _REQUIRES_GRAD else None
        if name is not None and is_model_code(sys._getframe(1).f_globals):
            self._requires_grad_read[name] = self._own[name].requires_grad
            return self._requires_grad_read[name]
        return function(*args, **kwargs)

    def _may_hold_own(self, values: Iterable[Any]) -> bool:
        """Spares most calls the slow walk through a pytree."""
        for value in values:
            if type(value) in _SEQUENCES:
                if self._may_hold_own(value):
                    return True
            elif id(value) in self.substitutes or (isinstance(value, _NESTS) and type(value) is not Size):
                return True
        return False


def may_tell_apart(parameters: Collection[Tensor], walk: Walk, reads: Reads) -> bool:
    """Tells whether the forward could know a parameter from its substitute: by identity, as a key, or by class."""
    names = reads.attributes.union(*(used.read for used in reads.globals.values()))
    if reads.takes_id_of_tensor or "Parameter" in names or any(type(p) is not nn.Parameter for p in parameters):
        return True
    held = [place.value for place in walk.places.values()]
    keys = [key for value in held if isinstance(value, dict | set | frozenset) for key in value]
    # The function `id` itself may be held under another name, and `reads` would not see that called.
    return not set(map(id, (*parameters, id))).isdisjoint(map(id, (*held, *keys)))


@contextlib.contextmanager
def lent_attributes(own: Mapping[str, Tensor], substitutes: Mapping[str, Tensor]) -> Iterator[None]:
    """Gives each substitute its tensor's attributes, such as `weight.no_decay`, and makes it a Parameter like it."""
    lent = []
    try:
        for name, tensor in own.items():
            attributes = vars(tensor) | ({PARAMETER_MARK: True} if isinstance(tensor, nn.Parameter) else {})
            namespace = vars(substitutes[name])
            for key in attributes.keys() - namespace.keys():
                lent.append((namespace, key))
                namespace[key] = attributes[key]
        yield
    finally:
        for namespace, key in lent:
            namespace.pop(key, None)
