"""Runs the forward in PyTorch before each export.

That tells a bad batch from a model that cannot be captured, and finds the Python state that the forward uses.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from ort_trainer._base.errors import InputError
from ort_trainer._graph.passes import refuse
from ort_trainer._runtime.runs import Conditions
from ort_trainer._torch.capture import kept_sizes, store_search, written_state
from ort_trainer._torch.capture.ablation import Ablation
from ort_trainer._torch.capture.functional_model import FunctionalModel, PythonState, RunAgainError
from ort_trainer._torch.capture.observed_calls import observe_calls
from ort_trainer._torch.capture.reference import Reference, named_values
from ort_trainer._torch.capture.substitution import may_tell_apart
from ort_trainer._torch.watch.values import is_number
from ort_trainer._torch.watch.walk import Walk

_MAX_NUMBERS = 4096  # that a graph may be fed from those that vary


@dataclass
class EagerRun:
    functional: FunctionalModel  # with `python` filled in, and with the outside tensors that it reads in its state
    reference: Reference | None  # its results and gradients, if they were asked for and can serve the check
    new_ablation: Callable[[], Ablation]  # which need not run the unedited model again


def run_eagerly(
    functional: FunctionalModel, inputs: Sequence[Tensor], usual: Mapping[str, str] | None = None
) -> FunctionalModel:
    """Returns the model with `python` filled in, and with the outside tensors that it reads added to its state.

    Nothing but `kept_sizes` is changed. `usual` describes the inputs of an earlier batch, for error messages.
    """
    return observe(functional, inputs, usual or {}, None).functional


def observe(
    functional: FunctionalModel,
    inputs: Sequence[Tensor],
    usual: Mapping[str, str],
    check: Conditions | None,
    *,
    has_kept_sizes: bool = False,
) -> EagerRun:
    """Does what `run_eagerly` does. The same run gives the reference for a `check` under those conditions."""
    if functional.has_backward:
        hooked = functional.module_state.backward_hooks()
        refuse(f"{module}: its backward hooks would never run. Remove them." for module in hooked)
    python = PythonState(functional.python.varying, functional.roots())
    functional = replace(functional, python=python)
    try:
        seen = observe_calls(functional, inputs, usual, check)
    except RunAgainError as error:
        if all(getattr(functional, name) == value for name, value in error.fields.items()):  # it would never end
            refuse(["the forward changes a parameter in a way that cannot be followed. Do that between steps."])
        return observe(replace(functional, **error.fields), inputs, usual, check)
    except InputError as error:
        if functional.keeps_parameters or not isinstance(error.__cause__, KeyError | AttributeError):
            raise
        # The forward may have looked for something that a parameter has and a detached tensor lacks.
        return observe(replace(functional, keeps_parameters=True), inputs, usual, check)
    new_ablation = functools.partial(Ablation, functional, inputs, seen.fingerprint)
    ablation = new_ablation()
    if python.has_custom_backward:
        ablation.record_backward_reads()
    walk = Walk(functional.roots(), ablation.reads)
    if _needs_own_parameters(functional, inputs, ablation, walk):
        del seen  # its gradients
        return observe(replace(functional, keeps_parameters=True), inputs, usual, check)
    written_state.refuse_if_carried(seen.writes, ablation, walk)
    if not has_kept_sizes and kept_sizes.keep_if_used(seen.written_once, ablation):
        del seen
        return observe(functional, inputs, usual, check, has_kept_sizes=True)
    python.filled = python.filled or written_state.texts_apart(seen.written_once, ablation)
    stores, python.overwritten = store_search.unread(list(seen.writes.stores), ablation, walk)
    if functional.caller is None:
        python.records = written_state.records(seen.writes, ablation, walk)
    else:
        python.records = written_state.unrepeated(seen.writes, stores)
    if stores:  # from now on, they are among the results of every run
        python.stores = stores
        python.reads = ablation.reads
        ablation = Ablation(functional, inputs)
        seen.reference = None
    hooks = written_state.idle_hooks(ablation, walk)
    python.records += map(written_state.describe_hook, hooks)
    if python.edits_arguments:
        python.records.append("the lists and dicts among the arguments")
    python.idle_hooks = [hook.path for hook in hooks]
    python.reads = ablation.reads
    python.varying = [path for path in python.varying if path in walk.places and is_number(walk.places[path].value)]
    if python.varying:
        python.numbers = torch.zeros(_MAX_NUMBERS, dtype=torch.float64, device="cpu")
        seen.outside.append(python.numbers)
    free_names = (name for index in count() if (name := f"outside.{index}") not in functional.state)
    outside = dict(zip(free_names, seen.outside, strict=False))
    functional = replace(functional, state=functional.state | outside)
    if functional.caller is not None and functional.has_backward:  # whose autograd leads on from any tensor
        functional.trainable |= {name for name, tensor in outside.items() if tensor.requires_grad}
        python.requires_grad_read |= {name: tensor.requires_grad for name, tensor in outside.items()}
    if seen.reference is not None:  # then the forward has left them as they are
        seen.reference.values |= named_values(functional, [], None, outside)
    return EagerRun(functional, seen.reference, new_ablation)


def _needs_own_parameters(
    functional: FunctionalModel, inputs: Sequence[Tensor], ablation: Ablation, walk: Walk
) -> bool:
    """Tells whether the forward computes something else with detached tensors than with the parameters themselves."""
    parameters = [functional.state[name] for name in functional.module_state.parameters]
    if functional.keeps_parameters or not may_tell_apart(parameters, walk, ablation.reads):
        return False
    if functional.python.has_custom_backward:  # which would get the parameters themselves, and differ for that alone
        forward_only = replace(functional.python, has_custom_backward=False)
        ablation = Ablation(replace(functional, python=forward_only), inputs)
    return not ablation.is_same_with(keeps_parameters=True)
