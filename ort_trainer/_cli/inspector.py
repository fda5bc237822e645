"""The commands that read checkpoints: `inspect`, `verify`, `diff` and `extract`. None of them imports PyTorch."""

import json
from pathlib import Path

import click

from ort_trainer._cli.report import render_folder, render_summary
from ort_trainer._cli.text import ANY_PATH, plural, printable


@click.command()
@click.argument("path", metavar="CKPT", type=ANY_PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
@click.option(
    "--tensors", is_flag=True, help="Add each tensor's shape, statistics and NaN count. Reads the whole file."
)
def inspect(path: Path, as_json: bool, tensors: bool) -> None:
    """Summarise a checkpoint, or list the checkpoints in a folder.

    Shows the step counters, optimizer, learning rate, parameter counts and sizes.
    The tensors are not checked for damage: `verify` does that.
    """
    from ort_trainer.checkpoint._summary import best_path, summarize, summarize_folder

    if not path.is_dir():
        summary = summarize(path, tensors=tensors)
        click.echo(json.dumps(summary, indent=2) if as_json else render_summary(summary))
        return
    if tensors:
        raise click.UsageError("--tensors needs one checkpoint, not a folder.")
    summaries = summarize_folder(path)
    if not summaries:
        raise click.ClickException(printable(f"{path} holds no checkpoints."))
    best = best_path(summaries)
    listing = {"checkpoints": summaries, "best": best}
    click.echo(json.dumps(listing, indent=2) if as_json else render_folder(summaries, best))


@click.command()
@click.argument("path", metavar="CKPT", type=ANY_PATH)
def verify(path: Path) -> None:
    """Check that a checkpoint is whole.

    Reads all of it and tests every checksum. The status is 0 if it is whole, and 1 if not.
    """
    from ort_trainer.checkpoint._read import open_file

    with open_file(path) as file:
        if file.format_version:
            verdict = "all checksums match."
        else:
            verdict = "all of it is readable. The original's format has no checksums, so altered values go unnoticed."
    click.echo(printable(f"{path}: OK, {verdict}"))


@click.command()
@click.argument("first", metavar="A", type=ANY_PATH)
@click.argument("second", metavar="B", type=ANY_PATH)
def diff(first: Path, second: Path) -> None:
    """Show how two checkpoints differ.

    Compares weights, optimizer state, counters, resume state and user_dict; tensors bit for bit.
    The status is 0 if they are equal, and 1 if not.
    """
    from ort_trainer.checkpoint._compare import compare

    differences = compare(first, second)
    click.echo("\n".join(map(printable, differences)) or "The checkpoints are equal.")
    if differences:
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("paths", metavar="CKPT...", nargs=-1, required=True, type=ANY_PATH)
@click.argument("out", metavar="OUT.safetensors", type=ANY_PATH)
@click.option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
def extract(paths: tuple[Path, ...], out: Path, overwrite: bool) -> None:
    """Copy the weights to a plain safetensors file.

    They keep their PyTorch names, ready for model.load_state_dict(safetensors.torch.load_file(OUT)).
    For a ZeRO run, give all of its shards.
    """
    from ort_trainer.checkpoint._extract import extract_weights

    try:
        count, lacking = extract_weights(paths, out, overwrite=overwrite)
    except FileExistsError:
        message = f"{out} already exists. The last argument is the output: name a new file, or pass --overwrite."
        raise click.ClickException(printable(message)) from None
    click.echo(printable(f"Wrote {plural(count, 'tensor')} to {out}"))
    if lacking:
        click.echo(f"The checkpoint lacks {plural(lacking, 'frozen weight')}, so load these with strict=False.")
