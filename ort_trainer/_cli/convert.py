"""The command `convert`. It never imports PyTorch."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ort_trainer._cli.text import ANY_PATH, printable, size

if TYPE_CHECKING:
    from ort_trainer._convert.files import Report

_OPSET_HELP = "12 or later.  [default: the model's own, or 12 if that is older]"


@click.command()
@click.argument("source", metavar="IN", type=ANY_PATH)
@click.argument("target", metavar="OUT", type=ANY_PATH)
@click.option("--opset", type=int, metavar="N", help=_OPSET_HELP)
@click.option("--inference", is_flag=True, help="Remove dropout altogether.")
@click.option("--no-check", is_flag=True, help="Do not load and compare the two models in ONNX Runtime.")
def convert(source: Path, target: Path, opset: int | None, inference: bool, no_check: bool) -> None:
    """Bring an old ONNX model to opset 12 or later, in standard operators.

    Each TrainableDropout and old Dropout becomes a standard Dropout, which drops only while the optional input
    `training_mode` is true. ONNX Runtime's fused operators are expanded.

    OUT is written, or replaced, only once the result has passed its checks. IN is never changed.
    """
    from ort_trainer._convert.files import convert_file

    # Unwinding removes the unfinished files.
    handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        report = convert_file(source, target, opset, inference=inference, check=not no_check)
    finally:
        signal.signal(signal.SIGTERM, handler)
    for line in _lines(source, report):
        click.echo(printable(line))
    for warning in report.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)


def _lines(source: Path, report: "Report") -> list[str]:
    before, after = report.opsets
    if before in (after, None):
        lines = [f"{source}: opset {after}{'' if report.changes else ', nothing to change'}."]
    else:
        lines = [f"{source}: opset {before} -> {after}{'' if report.changes else ', no operator had to change'}."]
    lines += [f"{count:>6} x {change}" for change, count in report.changes.items()]
    files = " and ".join(f"{path} ({size(path.stat().st_size)})" for path in report.files)
    lines += [f"{'Replaced' if report.replaced else 'Wrote'} {files}.", *report.checks]
    return lines + [f"Dropout is off until the optional input {name!r} is true." for name in report.switches]
