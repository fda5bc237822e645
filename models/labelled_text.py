"""Reads sentences and their labels from a TSV or CSV file, as people and spreadsheets save one."""

import codecs
import csv
import io
from collections import Counter
from pathlib import Path

_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")
_TEXT_NAMES = ("sentence", "sentences", "text", "review")
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}

Row = tuple[int, list[str]]  # the line that it ends on, and its cells


class DataError(ValueError):
    pass


def read_labelled(path: Path) -> list[tuple[str, str]]:
    """Rows are a sentence and a label, unless a header row names other columns as `sentence` and `label`."""
    try:
        rows, (text_at, label_at), width = _strip_header(_parse(_decode(path.read_bytes())))
        pairs = []
        for line, cells in rows:
            cells = cells + [""] * (width - len(cells))
            if not cells[text_at] or not cells[label_at] or any(cells[width:]):
                raise DataError(f"line {line} should hold a sentence and a label, but has {str(cells)[:200]}.")
            pairs.append((cells[text_at], _plain_label(cells[label_at])))
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    if not pairs:
        raise DataError(f"{path} has no rows.")
    return pairs


def _plain_label(label: str) -> str:
    """Spreadsheets and data frames write the class 1 as 1.0 or 1E+00."""
    try:
        return str(int(float(label))) if float(label).is_integer() else label
    except ValueError:
        return label


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    for candidate in (encoding, "cp1252"):
        try:
            if "\0" not in (text := data.decode(candidate)):
                return text
        except UnicodeDecodeError:
            continue
    raise DataError("this is not a text file. Save it as CSV or TSV in UTF-8.")


def _parse(text: str) -> list[Row]:
    """By the dialect under which most rows are equally wide. In many a TSV file, quotes are only punctuation."""
    readings = []
    for delimiter in "\t,;|":
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            lines = io.StringIO(text.rstrip("\x1a"), newline="")
            reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
            try:
                rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
            except csv.Error:
                continue
            readings.append([(line, cells) for line, cells in rows if any(cells)])
    return max(readings, key=_regularity, default=[])


def _regularity(rows: list[Row]) -> tuple[float, int]:
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths.values(), default=0) / max(len(rows), 1), len(rows)


def _strip_header(rows: list[Row]) -> tuple[list[Row], tuple[int, int], int]:
    """The rows of data, the columns of sentence and label, and the number of columns."""
    for index, (_, cells) in enumerate(rows[:5]):
        names = [cell.lower() for cell in cells]
        text_at, label_at = ([names.index(n) for n in known if n in names] for known in (_TEXT_NAMES, _LABEL_NAMES))
        if label_at and (text_at or len(cells) == 2):
            data = [row for row in rows[index + 1 :] if row[1] != cells]  # joined files repeat it
            return data, (text_at[0] if text_at else 1 - label_at[0], label_at[0]), len(cells)
    return rows, (0, 1), 2
