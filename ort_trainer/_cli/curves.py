"""Draws the history of a run. It needs matplotlib, which is optional."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ort_trainer._base.atomic import atomic_write
from ort_trainer._base.errors import ConfigError
from ort_trainer._cli.text import printable
from ort_trainer._fit.metrics import Row

_MEANS = 100  # about as many as a smoothed curve has
_MAX_METRICS = 24
_FEW_POINTS = 40  # which each get a marker
_WIDE_RANGE = 100  # a ratio, beyond which an axis is logarithmic


def draw(rows: list[Row], title: str) -> Figure:
    metrics = list(dict.fromkeys(key for row in rows for key in row if key.startswith("eval_") and key != "eval_loss"))
    metrics = [key for key in metrics if len(_series(rows, key)[0])][:_MAX_METRICS]
    height = 2 + math.ceil(len(metrics) / 2)
    figure = Figure(figsize=(11, 3.5 * height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    loss, evaluation, *others, rate, throughput = figure.subplots(height, 2, sharex=True).flat
    if len(others) > len(metrics):
        others.pop().remove()
    for axes, key in zip(others, metrics, strict=True):
        _draw_line(axes, *_series(rows, key), "C1")
    _draw_loss(loss, *_series(rows, "loss"))
    _draw_evaluation(evaluation, *_series(rows, "eval_loss"))
    _draw_line(rate, *_series(rows, "lr"), "C2")
    _draw_noisy(throughput, *_series(rows, "samples_per_second"), "C4")
    names = [f"Evaluation {printable(key.removeprefix('eval_'))}" for key in metrics]
    titles = ("Training loss", "Evaluation loss", *names, "Learning rate", "Samples per second")
    for axes, name in zip(figure.axes, titles, strict=True):
        _style(axes, name)
    for axes in (rate, throughput):
        axes.set_xlabel("step")
        axes.set_ylim(0, 1.05 * axes.dataLim.y1 if axes.dataLim.y1 > 0 else 1)
    return figure


def save(figure: Figure, path: Path) -> None:
    kind = path.suffix[1:].lower() or "png"
    if kind not in FigureCanvasBase.get_supported_filetypes() or kind == "pgf":  # which needs LaTeX
        raise ConfigError(f"Cannot draw into a {path.suffix} file. End its name in .png, .svg or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, overwrite=True) as temporary:
        figure.savefig(temporary, format=kind, dpi=120)


def _series(rows: list[Row], key: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the steps and the values of one figure, without those that cannot be drawn."""
    numbers = {row["step"]: row[key] for row in rows if type(row.get(key)) in (int, float)}
    points = sorted(point for point in numbers.items() if all(abs(number) < 1e300 for number in point))
    steps, values = np.array(points, float).reshape(-1, 2).T
    return steps, values


def _draw_line(axes: Axes, steps: np.ndarray, values: np.ndarray, color: str) -> None:
    if len(steps):
        axes.plot(steps, values, color=color, marker="o" if len(steps) <= _FEW_POINTS else "", markersize=4)


def _draw_noisy(axes: Axes, steps: np.ndarray, values: np.ndarray, color: str) -> None:
    """Draws a line, and over a long one its running means."""
    if len(steps) <= _MEANS:
        _draw_line(axes, steps, values, color)
        return
    width = math.ceil(len(steps) / _MEANS)
    starts = np.arange(0, len(steps), width)
    means = [np.add.reduceat(series, starts) / np.diff(starts, append=len(steps)) for series in (steps, values)]
    axes.plot(steps, values, color=color, alpha=0.25, linewidth=0.7, label="each step")
    axes.plot(*means, color=color, label=f"mean of {width:,}")


def _draw_loss(axes: Axes, steps: np.ndarray, values: np.ndarray) -> None:
    _draw_noisy(axes, steps, values, "C0")
    _choose_scale(axes, values)


def _draw_evaluation(axes: Axes, steps: np.ndarray, values: np.ndarray) -> None:
    _draw_line(axes, steps, values, "C1")
    _choose_scale(axes, values)
    if len(steps):
        best = values.argmin()
        label = f"lowest: {values[best]:.4g} at step {steps[best]:,.0f}"
        axes.plot(steps[best], values[best], "*", color="C3", markersize=12, label=label)


def _choose_scale(axes: Axes, values: np.ndarray) -> None:
    if len(values) and 0 < values.min() * _WIDE_RANGE < values.max():
        axes.set_yscale("log")


def _style(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if not axes.lines:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "none in this run", transform=axes.transAxes, ha="center", color="0.5")
        return
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[1]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, frameon=False, borderaxespad=0)
