"""Trains a few small models beside PyTorch, so that a user can trust their machine or report what fails on it."""

import functools
import os
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import nn

from ort_trainer._cli.self_check import behaviours, comparison, trials
from ort_trainer._cli.self_check.trials import Finding
from ort_trainer._runtime.cuda.install import runtime_cuda_version
from ort_trainer._torch.devices import DeviceSettings, training_device

Check = Callable[[torch.device], Finding]


def run_checks(device_name: str, write: Callable[[str], None]) -> bool:
    """Writes each result as it comes, so that even a crash leaves a report. Returns whether everything held."""
    start = time.perf_counter()
    device = training_device(nn.Identity(), DeviceSettings(id=device_name))
    for line in _describe(device):
        write(line)
    write(f"\n{comparison.LEGEND}\n")
    checks = checks_for(device)
    failed = [name for name, check in checks.items() if not _run(name, check, device, write)]
    write(f"\n{len(checks) - len(failed)} of {len(checks)} held on {device}, in {time.perf_counter() - start:.0f} s.")
    if failed:
        write(f"Do not rely on training on {device} here. To report this, send all of the above.")
    return not failed


def checks_for(device: torch.device) -> dict[str, Check]:
    checks: dict[str, Check] = {
        name: functools.partial(comparison.compare, trial) for name, trial in trials.for_device(device).items()
    }
    return checks | behaviours.for_device(device)


def _describe(device: torch.device) -> Iterator[str]:
    capability = torch.backends.cpu.get_cpu_capability()
    yield f"CPU: {os.cpu_count()} cores with {capability}, of which PyTorch uses {torch.get_num_threads()}"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        yield f"GPU: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        yield f"CUDA: {torch.version.cuda} in PyTorch, {runtime_cuda_version() or 'unknown'} in ONNX Runtime"
        yield f"cuDNN: {torch.backends.cudnn.version()}"


def _run(name: str, check: Check, device: torch.device, write: Callable[[str], None]) -> bool:
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as heard:
        try:
            finding = check(device)
            notes = []
        except Exception as error:  # the other checks still have something to tell
            finding = Finding(False, type(error).__name__)
            notes = [str(error)]
    write(f"{'held' if finding.held else 'FAILED':<6}  {name:<24}  {finding.detail}")
    notes += dict.fromkeys(f"Warning: {warning.message}" for warning in heard)
    for note in notes:
        write(textwrap.indent(note, " " * 8))
    return finding.held
