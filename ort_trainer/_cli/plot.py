"""`ort-trainer plot`."""

import importlib.util
from pathlib import Path

import click

from ort_trainer._cli.text import printable


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, readable=False))
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="The picture; its suffix gives the format, such as .png, .svg or .pdf.  [default: DIR/metrics.png]",
)
def plot(folder: Path, output: Path | None) -> None:
    """Draw a run's loss, evaluation loss, learning rate, throughput and metrics.

    DIR is the checkpoint_dir of fit, or the metrics.jsonl in it. The run may still be going.
    """
    from ort_trainer._fit.metrics import path_in, read_rows

    path = path_in(folder) if folder.is_dir() else folder
    if not path.is_file():
        raise click.ClickException(printable(f"There is no file {path}. Give a folder that fit has written to."))
    if not (rows := read_rows(path)):
        raise click.ClickException(printable(f"{path} holds no steps to draw."))
    if importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException("Drawing needs matplotlib. Run `pip install matplotlib`.")
    from ort_trainer._cli.curves import draw, save

    output = output or path.with_suffix(".png")
    save(draw(rows, printable(path.absolute().parent.name)), output)
    click.echo(printable(f"Wrote {output}"))
