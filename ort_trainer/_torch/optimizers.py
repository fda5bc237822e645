"""One view of `torch.optim` optimizers and `optim` configs: groups of named weights, their settings and state."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ort_trainer._base.errors import ConfigError, UnknownWeightError
from ort_trainer._base.validation import suggestion
from ort_trainer._compile.update import algorithms
from ort_trainer._compile.update.algorithms import Algorithm, Group
from ort_trainer._torch.capture.module_state import ModuleState
from ort_trainer._torch.compat import has_step_hooks, mark_stepped
from ort_trainer._torch.distributed.partition import Partition
from ort_trainer._torch.watch.identity import ContentsWatch
from ort_trainer.optim.config import AdamConfig, LambConfig, SGDConfig, _OptimizerConfig

_params = operator.itemgetter("params")


class Optimizer:
    name: str  # as in checkpoints
    weights: dict[str, Tensor]
    members: list[list[str]]  # of each group
    states: dict[Any, dict[str, Any]]
    partition = Partition()

    def attach(self, module_state: ModuleState) -> None:
        """Finds the weights' names. Called again when the model or the groups have changed."""
        raise NotImplementedError

    def regrouped(self) -> bool:
        raise NotImplementedError

    def settings(self) -> list[dict[str, Any]]:
        """A copy of each group's settings as they are now, under the keys of `torch.optim`."""
        raise NotImplementedError

    def algorithm(self, group: Group) -> Algorithm:
        raise NotImplementedError

    def state_key(self, name: str) -> Any:
        """The weight's key in `states`."""
        raise NotImplementedError

    def fits(self, name: str, slot: Tensor) -> bool:
        """Whether a tensor of the state has the weight's shape, or under ZeRO that of this rank's part."""
        weight = self.weights[name]
        return slot.shape == weight.shape or slot.shape == self.partition.part(name, weight).shape

    def own_part(self, name: str, slot: Tensor) -> Tensor:
        """This rank's part of a tensor of the state, which may have been cut already."""
        return self.partition.part(name, slot) if slot.shape == self.weights[name].shape else slot

    def new_counter(self, pending: Iterable[dict[str, Any]]) -> Tensor:
        """The step tensor for a weight without state. `pending` has entries that are about to join `states`."""
        return torch.zeros((), dtype=torch.float32, device="cpu")

    def mark_stepped(self) -> None:
        """Called after each update."""

    def reset_states(self) -> None:
        self.states.clear()


def wrap_optimizer(given: Any) -> Optimizer:
    if isinstance(given, SGDConfig | AdamConfig | LambConfig):
        return _ConfigOptimizer(given)
    if isinstance(given, torch.optim.Optimizer):
        return _TorchOptimizer(given)
    raise ConfigError(
        "optim_config must be a torch.optim optimizer, such as torch.optim.AdamW(model.parameters()), "
        f"or a config from ort_trainer.optim, not {given!r}."
    )


# Every update asks for its algorithms, and the same object is quicker to get and to compare than an equal one.
_Adam, _SGD = functools.cache(algorithms.Adam), functools.cache(algorithms.SGD)


def _adam(group: Group) -> Algorithm:
    decays, decoupled = group["weight_decay"] != 0, group["decoupled_weight_decay"]
    return _Adam(decays and not decoupled, decays and decoupled, group["amsgrad"])


_TORCH_ALGORITHMS: dict[str, Callable[[Group], Algorithm]] = {
    "SGD": lambda group: _SGD(group["weight_decay"] != 0, group["momentum"] != 0, group["nesterov"]),
    "Adam": _adam,  # AdamW is Adam with decoupled_weight_decay
    "RMSprop": lambda group: algorithms.RMSprop(group["weight_decay"] != 0, group["momentum"] > 0, group["centered"]),
    "Adagrad": lambda group: algorithms.Adagrad(group["weight_decay"] != 0),
    "Adadelta": lambda group: algorithms.Adadelta(group["weight_decay"] != 0),
}


class _TorchOptimizer(Optimizer):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        # Going by the step function admits subclasses that keep it, and no others.
        step = inspect.unwrap(type(optimizer).step)
        kinds = [kind for kind in _TORCH_ALGORITHMS if inspect.unwrap(getattr(torch.optim, kind).step) is step]
        if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
            raise ConfigError(
                "ZeroRedundancyOptimizer is not supported. Pass the plain optimizer, and set the option "
                "distributed.deepspeed_zero_optimization.stage to 1."
            )
        if not kinds:
            raise ConfigError(
                f"The optimizer {type(optimizer).__name__} is not supported. Use SGD, Adam, AdamW, RMSprop, Adagrad "
                "or Adadelta from torch.optim, or a config from ort_trainer.optim."
            )
        self.name = f"{kinds[0]}Optimizer"
        self._make_algorithm = _TORCH_ALGORITHMS[kinds[0]]
        self._optimizer = optimizer

    def attach(self, module_state: ModuleState) -> None:
        if any(group.get("differentiable") for group in self._optimizer.param_groups):
            raise ConfigError("The optimizer setting differentiable=True is not supported.")
        self._groups, self.states = self._optimizer.param_groups, self._optimizer.state
        self._watch = ContentsWatch([self._groups, *(group["params"] for group in self._groups)])
        self._lists = [group["params"] for group in self._groups]
        self.weights, self.members = {}, []
        for index, group in enumerate(self._groups):
            # A weight outside the model, such as a temperature that loss_fn closes over, is named by its place.
            named = {
                module_state.names.get(id(weight), f"param_groups.{index}.{position}"): weight
                for position, weight in enumerate(group["params"])
            }
            self.weights |= named
            self.members.append(list(named))

    def regrouped(self) -> bool:
        optimizer = self._optimizer
        if optimizer.param_groups is not self._groups or optimizer.state is not self.states or self._watch.changed():
            return True
        return not all(map(operator.is_, map(_params, self._groups), self._lists))

    def settings(self) -> list[dict[str, Any]]:
        if has_step_hooks(self._optimizer):
            raise ConfigError("The optimizer's step hooks would never run. Remove them, and act after train_step.")
        return [{**group, "lr": float(group["lr"])} for group in self._groups]

    def algorithm(self, group: Group) -> Algorithm:
        return self._make_algorithm(group)

    def state_key(self, name: str) -> Any:
        return self.weights[name]

    def mark_stepped(self) -> None:
        mark_stepped(self._optimizer)

    def reset_states(self) -> None:
        super().reset_states()
        if isinstance(self._optimizer, torch.optim.Adagrad):  # PyTorch 2.11 makes its state in the constructor alone
            for group in self._groups:
                start = group["initial_accumulator_value"]
                self.states.update(torch.optim.Adagrad(group["params"], initial_accumulator_value=start).state)


class _ConfigOptimizer(Optimizer):
    def __init__(self, config: _OptimizerConfig) -> None:
        self.name = config.name
        self.states = {}
        self._config = config

    def attach(self, module_state: ModuleState) -> None:
        self._names = [list(names) for names, _ in self._config._groups()[1:]]
        tensors = module_state.tensors.items()
        self.weights = {name: t for name, t in tensors if name in module_state.parameters and t.is_floating_point()}
        group_of = dict.fromkeys(self.weights, 0)
        for index, names in enumerate(self._names, 1):
            for name in known_weights(names, module_state, "A group of optim_config"):
                group_of[name] = index
        self.members = [[name for name in self.weights if group_of[name] == i] for i in range(len(self._names) + 1)]
        # The state of a layer that was replaced by one of another size goes with it.
        for name, state in list(self.states.items()):
            if name not in self.weights or any(t.dim() and not self.fits(name, t) for t in state.values()):
                del self.states[name]

    def regrouped(self) -> bool:
        return [list(group.get("params", ())) for group in self._config.params] != self._names

    def settings(self) -> list[dict[str, Any]]:
        return [_in_torch_terms(settings) for _, settings in self._config._groups()]

    def algorithm(self, group: Group) -> Algorithm:
        if isinstance(self._config, AdamConfig):
            return _Adam(decoupled_decay=group["weight_decay"] != 0)
        return algorithms.Lamb() if isinstance(self._config, LambConfig) else _SGD()

    def state_key(self, name: str) -> Any:
        return name

    def new_counter(self, pending: Iterable[dict[str, Any]]) -> Tensor:
        if isinstance(self._config, LambConfig):  # it counts for all weights together
            for state in itertools.chain(self.states.values(), pending):
                if "step" in state:
                    shared: Tensor = state["step"]
                    return shared
        return torch.zeros((), dtype=torch.int64, device="cpu")


def _in_torch_terms(settings: dict[str, Any]) -> dict[str, Any]:
    if "alpha" not in settings:
        return settings
    return settings | {
        "betas": (settings["alpha"], settings["beta"]),
        "eps": settings["epsilon"],
        "weight_decay": settings["lambda_coef"],
        "bias_correction": settings["do_bias_correction"],
        "decay_after_update": settings.get("weight_decay_mode") == AdamConfig.DecayMode.AFTER_WEIGHT_UPDATE,
    }


def known_weights(names: list[str], module_state: ModuleState, where: str) -> list[str]:
    """The first name of each of these tensors, which may be tied."""
    first_names = {name: name for name in module_state.tensors} | module_state.saved
    for name in names:
        if name not in first_names:
            raise UnknownWeightError(f"{where} names {name!r}, which the model lacks.{suggestion(name, first_names)}")
    return [first_names[name] for name in names]
