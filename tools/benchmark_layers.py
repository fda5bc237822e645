"""Times both passes of the layers in tools/layers.txt beside PyTorch, to find those that take over twice as long.

Run it as `python -m tools.benchmark_layers`. Give words to run only the cases that contain one of them. Each case
runs through ORTModule, on one thread, with a time limit. The times leave out what the same calls take with
no work in them. The exit status is 1 if any case is too slow or fails.
"""

import functools
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor, nn

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from ort_trainer import ORTModule, ORTTrainer, optim
from tools.benchmark_operators import milliseconds
from tools.sweep.isolation import in_forks

LIMIT = 2.0  # times PyTorch's time
UNCACHED = {"utils": {"cache_dir": False}}
UNCHECKED = {**UNCACHED, "debug": {"check_model_export": False}}
NAMES = {
    **vars(nn),
    "F": nn.functional,
    "torch": torch,
    "x": lambda *shape: torch.randn(shape, requires_grad=True),
    "p": lambda *shape: torch.empty(shape).uniform_(0.01, 0.99).requires_grad_(),
    "ids": lambda limit, *shape: torch.randint(limit, shape),
    "signs": lambda *shape: torch.randn(shape).sign(),
}


class Timing(NamedTuple):
    ours: float = float("nan")
    theirs: float = float("nan")
    remark: str = ""

    @property
    def passes(self) -> bool:
        return self.ours <= LIMIT * self.theirs


class FirstResult(nn.Module):
    def __init__(self, layer: Callable[..., Any]) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *inputs: Any) -> Tensor:
        result = self.layer(*inputs)
        return result[0] if isinstance(result, tuple) else result


class WithLoss(nn.Module):
    """Gives a trainer a reason to compute the same gradients."""

    def __init__(self, model: FirstResult, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.model = model
        self.has_gradient = list(map(needs_gradient, inputs))
        self.zero = nn.Parameter(torch.zeros(()))

    def forward(self, *inputs: Any) -> Tensor:
        shifted = [x + self.zero if wanted else x for x, wanted in zip(inputs, self.has_gradient, strict=True)]
        return self.model(*shifted).square().mean()


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def read_cases() -> list[str]:
    lines = Path(__file__).with_name("layers.txt").read_text("utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def make(case: str) -> tuple[FirstResult, list[Any]]:
    torch.manual_seed(0)
    layer, inputs = (eval(part, dict(NAMES)) for part in case.split(" | "))
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    leaves = {id(x): x.detach().requires_grad_() for x in inputs if needs_gradient(x)}
    return FirstResult(layer), [leaves.get(id(x), x) for x in inputs]


def both_passes(forward: nn.Module, inputs: Sequence[Any]) -> Callable[[], object]:
    wanted = [*filter(needs_gradient, inputs), *forward.parameters()]
    cotangent = torch.randn_like(forward(*inputs))
    return lambda: torch.autograd.grad(forward(*inputs), wanted, cotangent, allow_unused=True)


@functools.cache
def empty_calls() -> tuple[Callable[[], object], Callable[[], object]]:
    """Returns passes with next to no work, through ORTModule and in PyTorch."""
    model, inputs = make("Tanh() | x(2)")
    return both_passes(ORTModule(model, UNCHECKED), inputs), both_passes(model, inputs)


def measure(case: str, check: bool, explain: bool) -> Timing:
    model, inputs = make(case)
    calls = both_passes(ORTModule(model, UNCACHED if check else UNCHECKED), inputs), both_passes(model, inputs)
    ours, theirs, our_call, their_call = milliseconds(*calls, *empty_calls(), seconds=0.06)
    timing = Timing(ours - our_call, theirs - their_call)
    if timing.passes or not explain:
        return timing
    trainer = ORTTrainer(WithLoss(model, inputs), optim_config=optim.SGDConfig(), options=UNCHECKED)
    costs = trainer.profile(*(x.detach() if needs_gradient(x) else x for x in inputs)).by_operator()
    slowest = [f"{cost.calls} {name} {cost.milliseconds:.1f}" for name, cost in list(costs.items())[:4]]
    return timing._replace(remark=", ".join(slowest))


@click.command(help=__doc__)
@click.argument("words", nargs=-1)
@click.option("--check", is_flag=True, help="Also compare each layer's results and gradients with PyTorch's.")
@click.option("--explain", is_flag=True, help="Name the slowest operators of each case that is too slow.")
@click.option("--timeout", default=20.0, show_default=True, help="Seconds for one case, with its build.")
def main(words: Sequence[str], check: bool, explain: bool, timeout: float) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cases = [case for case in read_cases() if not words or any(word in case for word in words)]
    if not cases:
        raise click.UsageError("No case in tools/layers.txt contains any of these words.")
    measure("Sequential(Linear(2, 2), Softplus()) | x(2, 2)", check, explain=False)  # so that no fork has to import
    gc.freeze()
    click.echo("| Layer | Inputs | ort_trainer, ms | PyTorch, ms | Times as long | |\n|---|---|---|---|---|---|")
    failures = 0
    trials = [functools.partial(measure, case, check, explain) for case in cases]
    timings = in_forks(trials, timeout, lambda reason, _: Timing(remark=" ".join(reason.split())[:200]))
    for case, timing in zip(cases, timings, strict=True):
        failures += not timing.passes
        figures = f"{timing.ours:.2f} | {timing.theirs:.2f} | {timing.ours / timing.theirs:.1f}"
        click.echo(f"| {case} | {figures} | {'' if timing.passes else timing.remark or 'too slow'} |")
    click.echo(f"\n{failures} of {len(cases)} cases fail or take over {LIMIT:g} times as long as in PyTorch.")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
