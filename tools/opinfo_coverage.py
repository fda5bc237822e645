"""Runs PyTorch's own operator database (OpInfo) through the trainer, with the check against PyTorch off.

Each differentiable float32 entry is sorted by its samples. It is wrong if any sample trains without complaint and has
other outputs or gradients than in PyTorch; refused if any sample evaluates but does not train; right if some train and
all of those agree; and not exported if no sample's forward runs. Samples that are random, or for which PyTorch has no
finite real gradient, prove nothing and are left out.
"""

import collections
import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click
import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations as database

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ["ORT_TRAINER_CACHE"] = "0"  # its thousands of steps would push out the user's

from ort_trainer import ORTTrainer, ORTTrainerError
from ort_trainer._torch.compat import tree_leaves

VERDICTS = ("wrong", "refused", "right", "not exported")  # of an entry's samples, the first that occurs decides
TOLERANCE = 1e-3  # of the difference's norm, relative to that of PyTorch's result or to 1


class Sample(nn.Module):
    """One call of an operator, with its differentiable arguments as parameters."""

    def __init__(self, function: Callable[..., Any], sample: Any) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        args = self._adopt((sample.input, *sample.args))
        kwargs = {key: self._adopt(value) for key, value in sample.kwargs.items()}
        self.call = lambda: function(*args, **kwargs)

    def _adopt(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.requires_grad:
            is_dense = value.layout == torch.strided
            self.weights.append(nn.Parameter(value.detach().contiguous().clone() if is_dense else value.detach()))
            return self.weights[-1]
        return type(value)(map(self._adopt, value)) if type(value) in (list, tuple) else value

    def forward(self) -> list[Tensor]:
        return [y.float() for y in tree_leaves(self.call()) if isinstance(y, Tensor) and y.is_floating_point()]


class Samples(nn.ModuleList):
    """Several samples share one export. The loss weighs every element differently."""

    def forward(self, one: Tensor) -> list[Tensor]:
        outputs = [y for sample in self for y in sample()]
        return [one * sum((y * torch.arange(y.numel()).cos().view(y.shape)).sum() for y in outputs), *outputs]


def reference(model: Samples) -> tuple[list[Tensor], list[Tensor]]:
    outputs = model(torch.ones(()))
    gradients = torch.autograd.grad(outputs[0], list(model.parameters()), materialize_grads=True)
    return [output.detach() for output in outputs], list(gradients)


def is_usable(sample: Sample) -> bool:
    if not all(weight.dtype == torch.float32 and weight.layout == torch.strided for weight in sample.weights):
        return False
    try:
        generator = torch.get_rng_state()
        outputs, gradients = reference(Samples([sample]))
        is_finite = all(tensor.isfinite().all() for tensor in (*outputs, *gradients))
    except Exception:
        return False
    return is_finite and torch.equal(generator, torch.get_rng_state())


def agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool((ours.cpu() - theirs).norm() <= TOLERANCE * max(theirs.norm().item(), 1))


def judge(model: Samples, device: str) -> tuple[str, str]:
    outputs, gradients = reference(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)  # its first buffers are the gradients
    options = {"device": {"id": device}, "debug": {"check_model_export": False}}
    trainer = ORTTrainer(model, optim_config=optimizer, options=options)
    try:
        results = trainer.train_step(torch.ones(()))
    except ORTTrainerError as error:
        reason = " ".join(str(error).split())[:240]
        if "no ONNX translation" in reason:
            return "not exported", reason
        try:
            trainer.eval_step(torch.ones(()))
        except ORTTrainerError:
            return "not exported", reason
        return "refused", reason
    if not all(map(agree, results[1:], outputs[1:])):
        return "wrong", "outputs"
    if not trainer.train_step_info.all_finite:
        return "wrong", "a gradient is not finite"
    found = [optimizer.state[weight].get("momentum_buffer", torch.zeros_like(weight)) for weight in model.parameters()]
    return ("right", "") if all(map(agree, found, gradients)) else ("wrong", "gradients")


def judge_safely(samples: list[Sample], device: str) -> tuple[str, str]:
    model = Samples(samples)
    try:
        return judge(model, device)
    except Exception as error:  # anything but a clear refusal is our fault
        return "wrong", f"raised {error!r}"[:240]
    finally:
        model.cpu()  # for the next reference


def entry_name(entry: Any) -> str:
    return ".".join(filter(None, (entry.name, entry.variant_test_name)))


def judge_entry(job: tuple[int, int, str]) -> tuple[str, str, str] | None:
    position, limit, device = job
    entry = database.op_db[position]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # so that randomness shows
    inputs = entry.sample_inputs("cpu", torch.float32, requires_grad=True)
    samples = [sample for sample in (Sample(entry.op, given) for given in inputs) if is_usable(sample)]
    if not samples:
        return None
    if len(samples) > limit:
        samples = [samples[index] for index in torch.linspace(len(samples) - 1, 0, limit).long()]
    verdicts = [judge_safely(samples, device)]
    if verdicts[0][0] != "right" and len(samples) > 1:
        verdicts = [judge_safely([sample], device) for sample in samples]
    return entry_name(entry), *min(verdicts, key=lambda verdict: VERDICTS.index(verdict[0]))


def selected(pattern: str) -> Iterator[int]:
    for index, entry in enumerate(database.op_db):
        is_differentiable = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
        if is_differentiable and re.search(pattern, entry_name(entry)):
            yield index


def judge_entries(pattern: str, samples: int, processes: int, device: str) -> Iterator[tuple[str, str, str] | None]:
    jobs = [(index, samples, device) for index in selected(pattern)]
    if processes == 1:
        yield from map(judge_entry, jobs)
        return
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        yield from pool.imap(judge_entry, jobs)


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option("--samples", type=click.IntRange(min=1), default=8, show_default=True, help="At most, evenly spread.")
@click.option("--jobs", type=click.IntRange(min=1), default=os.cpu_count() or 1, help="Processes.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
def main(pattern: str, samples: int, jobs: int, device: str) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for name, verdict, reason in filter(None, judge_entries(pattern, samples, jobs, device)):
        counts[verdict] += 1
        click.echo(f"{name}: {verdict}{reason and f' ({reason})'}")
    exported = counts.total() - counts["not exported"]
    click.echo(f"\n{', '.join(f'{counts[verdict]} {verdict}' for verdict in VERDICTS)}")
    click.echo(f"{counts['right'] / max(exported, 1):.1%} right of the {exported} whose forward exports and runs")
    sys.exit(1 if counts["wrong"] else 0)


if __name__ == "__main__":
    main()
