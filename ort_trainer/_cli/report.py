"""Lays out checkpoint summaries for people to read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ort_trainer._cli.text import plural, printable, size, table

_SHOWN_USER_KEYS = 20
_SHOWN_CHARACTERS = 100


def render_summary(summary: dict[str, Any]) -> str:
    text = table([*_run_rows(summary), *_size_rows(summary), *_user_rows(summary["user_dict"])])
    return f"{text}\n\n{_render_tensors(summary['tensors'])}" if "tensors" in summary else text


def render_folder(summaries: list[dict[str, Any]], best: str | None) -> str:
    readable = [summary for summary in summaries if "error" not in summary]
    optional = [key for key in ("epoch", "eval_loss") if any(summary[key] is not None for summary in readable)]
    monitored = [summary["monitor"] for summary in readable if summary["monitor"] in summary["figures"]]
    keys = list(dict.fromkeys(["step", "optimization_step", "lr", *optional, *monitored]))
    rows = [[*_folder_row(summary, keys), "best" if summary["path"] == best else ""] for summary in readable]
    lines = [table([["checkpoint", *keys, "size", ""], *rows], right_aligned=range(1, len(keys) + 2))] if rows else []
    return "\n".join(lines + [printable(summary["error"]) for summary in summaries if "error" in summary])


def _folder_row(summary: dict[str, Any], keys: list[str]) -> list[str]:
    figures = summary["figures"] | summary | (summary["train_step_info"] or {})
    return [Path(summary["path"]).name, *(_number(figures.get(key)) for key in keys), size(summary["file_bytes"])]


def _run_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    version = summary["format_version"]
    counters = summary["train_step_info"]
    options = summary["trainer_options"]
    yield "file", f"{summary['path']} ({size(summary['file_bytes'])})"
    yield "format", f"ort_trainer, version {version}" if version else "original ORTTrainer (HDF5)"
    if summary["is_shard"]:
        rank = f"rank {options.get('world_rank')} of {options.get('world_size')}"
        yield "shard", f"{rank}; figures are for this file only"
    yield "train_step_info", ", ".join(f"{key} {n}" for key, n in counters.items()) if counters else "not saved"
    if summary["accumulated"]:
        yield "open window", f"{summary['accumulated']} accumulated, not yet applied"
    if summary["epoch"] is not None:
        yield "position in data", f"epochs finished {summary['epoch']}, batches of the next {summary['batch']}"
    if summary["eval_loss"] is not None:
        yield "evaluation loss", _number(summary["eval_loss"])
    yield from ((key, _number(value)) for key, value in summary["figures"].items() if key != "eval_loss")
    yield "optimizer", str(summary["optimizer"] or "not saved")
    if summary["lr"] is not None:
        yield "learning rate", _number(summary["lr"])
    else:
        yield "learning rate", "none applied yet" if counters and not counters["optimization_step"] else "not saved"
    if options.get("mixed_precision"):
        yield "mixed precision", "on"


def _size_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    note = "" if summary["format_version"] else ", buffers included"
    yield "parameters", _totals(summary["parameters"]) + note
    if summary["frozen"]["tensors"]:
        yield "frozen, not saved", _totals(summary["frozen"])
    if summary["buffers"]["tensors"]:
        yield "buffers", _totals(summary["buffers"])
    yield "optimizer state", _totals(summary["optimizer_state"]) if summary["has_optimizer_state"] else "not saved"
    if summary["gradients"]["tensors"]:
        yield "gradients", _totals(summary["gradients"])


def _user_rows(user_dict: dict[str, object]) -> Iterator[tuple[str, str]]:
    lines = [_shorten(f"{key}: {value}") for key, value in list(user_dict.items())[:_SHOWN_USER_KEYS]]
    if len(user_dict) > len(lines):
        lines.append(f"and {len(user_dict) - len(lines):,} more, which --json lists")
    for index, line in enumerate(lines):
        yield "" if index else "user_dict", line


def _render_tensors(tensors: list[dict[str, Any]]) -> str:
    figures = ["min", "max", "mean", "std", "nan", "inf"]
    rows = [
        [tensor["name"], tensor["dtype"], str(tensor["shape"]), *(_number(tensor[key], digits=4) for key in figures)]
        for tensor in tensors
    ]
    header = ["tensor", "dtype", "shape", "min", "max", "mean", "std", "NaN", "Inf"]
    return table([header, *rows], right_aligned=range(3, len(header)))


def _totals(totals: dict[str, int]) -> str:
    if not totals["tensors"]:
        return "none"
    return f"{totals['elements']:,} in {plural(totals['tensors'], 'tensor')} ({size(totals['bytes'])})"


def _number(value: object, digits: int = 6) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)


def _shorten(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
