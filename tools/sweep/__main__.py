"""The command."""

import contextlib
import functools
import logging
import os
import warnings
from pathlib import Path

import click

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import torch
import transformers

from tools.sweep import report
from tools.sweep.catalog import ARCHITECTURES
from tools.sweep.comparison import compare, crashed, train_with_randomness
from tools.sweep.isolation import in_a_fork


def _warm_up(names: list[str]) -> None:
    """Has this process do the imports that each of its forks would repeat."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.getLogger("ort_trainer").setLevel("ERROR")
    if any(name.startswith("timm/") for name in names):
        try:
            import timm  # noqa: F401
        except ImportError as error:
            raise click.ClickException(f"{error}. Run `pip install --group sweep`.") from error
    if len(names) > 2:
        with contextlib.suppress(Exception):  # its own trial will report that
            compare(ARCHITECTURES["gpt2"])


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(ARCHITECTURES)), metavar="[NAME]...")
@click.option("--timeout", default=300.0, show_default=True, help="Seconds for one trial.")
@click.option("--randomness/--no-randomness", default=True, help="Also train each model with its default randomness.")
@click.option("--log", type=click.Path(dir_okay=False, path_type=Path), help="Keep results here, and go on from them.")
@click.option("--write", is_flag=True, help="Write the results to the manual. It needs all of them.")
def main(names: tuple[str, ...], timeout: float, randomness: bool, log: Path | None, write: bool) -> None:
    """Trains shrunken architectures beside PyTorch: those named, or else all. Fails if one is wrong or crashes."""
    lines = log.read_text().splitlines() if log and log.exists() else []
    rows = {row.name: row for row in map(report.Row.from_json, lines)}
    pending = list(names) or [name for name in ARCHITECTURES if name not in rows]
    if write and not (randomness and ARCHITECTURES.keys() <= {*rows, *pending}):
        raise click.UsageError("--write needs every architecture, with its randomness too.")
    if pending:
        _warm_up(pending)
    for name in pending:
        architecture = ARCHITECTURES[name]
        compared = in_a_fork(functools.partial(compare, architecture), timeout, crashed)
        assert compared is not None
        is_due = randomness and compared.outcome == "match"
        random = in_a_fork(functools.partial(train_with_randomness, architecture), timeout, crashed) if is_due else None
        rows[name] = report.Row(name, compared, random)
        click.echo(report.line(rows[name]))
        if log:
            with log.open("a") as file:
                print(rows[name].to_json(), file=file)
    click.echo(report.totals(list(rows.values())))
    if write:
        report.write_page(rows)
    raise SystemExit(any(row.has_failed for row in rows.values()))


if __name__ == "__main__":
    main()
