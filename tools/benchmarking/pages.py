"""Writes tables into the manual."""

import re
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PART_END = "<!-- End of written part -->"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def replace_part(page: Path, tool: str, part: str) -> None:
    """Replaces what this tool has written into the page."""
    start = f"<!-- Written by {tool} --write -->"
    before, after = re.split(f"{start}.*?{_PART_END}", page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(f"{before}{start}\n\n{part}\n\n{_PART_END}{after}", "utf-8")
