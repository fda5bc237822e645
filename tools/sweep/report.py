"""Words the results, for the terminal and for the manual."""

import collections
import json
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tools.sweep.architecture import Architecture
from tools.sweep.catalog import TIMM, TRANSFORMERS
from tools.sweep.comparison import Result

PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference" / "architectures.md"

_RESULTS = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_OUTCOMES = ("match", "refused", "wrong", "crashed")
_LIBRARIES = {"transformers": TRANSFORMERS, "timm": TIMM}


class Row(NamedTuple):
    name: str
    compared: Result
    random: Result | None  # None if the model has no randomness, or has failed without it

    @staticmethod
    def from_json(line: str) -> "Row":
        name, compared, random = json.loads(line)
        return Row(name, Result(*compared), random and Result(*random))

    def to_json(self) -> str:
        return json.dumps(self)

    @property
    def has_failed(self) -> bool:
        return any(result and result.outcome in ("wrong", "crashed") for result in (self.compared, self.random))


def line(row: Row) -> str:
    def words(result: Result) -> str:
        within = f"within {result.error:.0e}, builds: {result.builds}" if result.outcome == "match" else ""
        return " ".join(f"{result.outcome} in {result.seconds:.0f} s {within} {result.detail}".split())

    return f"{row.name}: {words(row.compared)}" + (f"; with randomness: {words(row.random)}" if row.random else "")


def totals(rows: list[Row]) -> str:
    counts = collections.Counter(row.compared.outcome for row in rows)
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in _OUTCOMES)


def write_page(rows: Mapping[str, Row]) -> None:
    """Replaces the part of the page between its two marks."""
    parts = [_summary(rows), *(_library(name, groups, rows) for name, groups in _LIBRARIES.items()), _failures(rows)]
    text = "\n\n".join("\n".join(part) for part in parts) + "\n"
    PAGE.write_text(_RESULTS.sub(lambda _: text, PAGE.read_text()))


def _summary(rows: Mapping[str, Row]) -> Iterator[str]:
    yield "| Library | Architectures | Match | Refused | Wrong | Crashed |"
    yield "|---|---|---|---|---|---|"
    for library, groups in _LIBRARIES.items():
        counts = collections.Counter(rows[row.name].compared.outcome for group in groups.values() for row in group)
        cells = " | ".join(str(counts[outcome]) for outcome in _OUTCOMES)
        yield f"| `{library}` {version(library)} | {counts.total()} | {cells} |"
    matches = [row for row in rows.values() if row.compared.outcome == "match"]
    nudged = sum(row.compared.detail == "nudged" for row in matches)
    random = [row.random.outcome for row in matches if row.random]
    yield ""
    yield (
        f"So {len(matches)} of {len(rows)} match, or {len(matches) / len(rows):.1%}, on the CPU with PyTorch "
        f"{version('torch')} and ONNX Runtime {version('onnxruntime')}. The largest difference in a match is "
        f"{max(row.compared.error for row in matches):.0e}, and {nudged} match only when PyTorch's weights are "
        f"[nudged](#what-is-compared). Of those that match, {len(random)} have randomness by "
        f"default, and {random.count('trains')} of these train with it. A † marks a model that needs "
        "another [build](../guides/builds.md) for its second batch, as one does that loops over its length."
    )


def _library(name: str, groups: Mapping[str, list[Architecture]], rows: Mapping[str, Row]) -> Iterator[str]:
    yield f"## Models of `{name}` that match\n"
    yield "| Kind | Models |"
    yield "|---|---|"
    for kind, group in groups.items():
        matches = [rows[row.name] for row in group if rows[row.name].compared.outcome == "match"]
        names = (f"`{row.name.removeprefix('timm/')}`{'†' * (row.compared.builds > 1)}" for row in matches)
        yield f"| {kind} | {', '.join(sorted(names))} |"


def _failures(rows: Mapping[str, Row]) -> Iterator[str]:
    yield "## Models that do not train\n"
    yield "| Model | Randomness | Outcome | Seconds | Message |"
    yield "|---|---|---|---|---|"
    for row in rows.values():
        for randomness, result in (("off", row.compared), ("default", row.random)):
            if result and result.outcome not in ("match", "trains"):
                message = _cell(result.detail)
                yield f"| `{row.name}` | {randomness} | {result.outcome} | {result.seconds:.1f} | {message} |"


def _cell(message: str) -> str:
    """Puts a message on one line, without its heading and without this machine's folders."""
    message = message.removeprefix("This model cannot be trained here:\n  - ")
    return re.sub(r"/\S*/(?=[^/\s]+\.py)", "", " ".join(message.split())).replace("|", "\\|")
