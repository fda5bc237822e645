"""Reads sentences and their labels from a TSV or CSV file, as people and spreadsheets save one."""

import contextlib
import csv
import io
from collections import Counter
from pathlib import Path
from typing import Any

import chardet
import clevercsv
from clevercsv.consistency import ConsistencyDetector
from clevercsv.dialect import SimpleDialect

_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")
_TEXT_NAMES = ("sentence", "sentences", "text", "review")
_END_OF_FILE = "\x1a"  # which some Windows programs append
_SAVE_AGAIN = "Save it as CSV or TSV in UTF-8."

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Any bytes are valid in most of these, so a guess at one is too doubtful to train on. The refusal names it.
_REFUSED = (*(f"cp{page}" for page in (874, 932, 949, 1250, 1251, 1253, 1254, 1255, 1256, 1257)), "big5", "gb18030")
# Left to itself, CleverCSV would also take the apostrophes and backslashes of a sentence for quoting.
# In many a TSV file, even double quotes are only punctuation. Of two dialects that fit equally well, the first wins.
_DIALECTS = [SimpleDialect(delimiter, quote, "") for delimiter in "\t,;|" for quote in ('"', "")]

Row = tuple[int, list[str]]  # the line that it ends on, and its cells


class DataError(ValueError):
    pass


def read_labelled(path: Path) -> list[tuple[str, str]]:
    """Returns each row's sentence and label: its two cells, or those under a header's `sentence` and `label`."""
    try:
        rows, (text_at, label_at), width = _strip_header(_parse(_decode(path.read_bytes())))
        pairs = []
        for line, cells in rows:
            cells = cells + [""] * (width - len(cells))
            if not cells[text_at] or not cells[label_at] or any(cells[width:]):
                raise DataError(
                    f"line {line} should hold a sentence and a label, but has {str(cells)[:200]}. Mend it, or if "
                    "it is split in the wrong places, add a header row that names `sentence` and `label`."
                )
            pairs.append((cells[text_at], _plain_label(cells[label_at])))
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    if not pairs:
        raise DataError(f"{path} has no rows.")
    return pairs


def find_labels(train_rows: list[tuple[str, str]], dev_rows: list[tuple[str, str]]) -> list[str]:
    """Returns the classes in order. Raises DataError if the labels cannot be right."""
    counts = Counter(label for _, label in train_rows)
    # A label that occurs once is rather a typing error, a header or a sentence in the wrong column.
    if doubtful := [label for _, label in train_rows + dev_rows if counts[label] < 2]:
        raise DataError(
            f"The label {doubtful[0]!r} is on {counts[doubtful[0]]} of the training rows, and needs two or more. "
            "Rows are a sentence and then a label, unless a header names the columns `sentence` and `label`."
        )
    if len(counts) < 2:
        raise DataError("All training rows have the same label.")
    return sorted(counts)


def _plain_label(label: str) -> str:
    """Returns the label, with 1 for the 1.0 or 1E+00 that spreadsheets and data frames write."""
    try:
        return str(int(float(label))) if float(label).is_integer() else label
    except ValueError:
        return label


def _decode(data: bytes) -> str:
    """Returns the text of a file in Unicode or Windows-1252."""
    sample = data.removesuffix(_END_OF_FILE.encode())
    candidates = (*_UNICODE, "cp1252", *_REFUSED)
    encoding = chardet.detect(sample, max_bytes=len(data) + 1, include_encodings=candidates)["encoding"]
    if encoding is None:
        raise DataError(f"this is not a text file, or it is full of control characters. {_SAVE_AGAIN}")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise DataError(f"it seems to be in {encoding}, but byte {error.start} is not. {_SAVE_AGAIN}") from None
    if "\0" in text:
        raise DataError(f"this is not a text file, as it has NUL characters. {_SAVE_AGAIN}")
    if encoding.lower() not in _UNICODE and text != data.decode("cp1252", "replace"):
        raise DataError(f"its encoding seems to be {encoding}, but that is only a guess. {_SAVE_AGAIN}")
    return text.rstrip(_END_OF_FILE)


def _parse(text: str) -> list[Row]:
    """Returns the rows in the dialect that CleverCSV finds most consistent, of those in which the text is valid."""
    readings = {}
    for dialect in _DIALECTS:
        with contextlib.suppress(csv.Error):
            readings[dialect] = _rows(text, dialect)
    if not readings:
        raise DataError(f"a cell is longer than {csv.field_size_limit():,} characters. Put each row on its own line.")
    clevercsv.field_size_limit(len(text) + 1)  # to its parser, all that follows a stray quote is one cell
    scores = ConsistencyDetector().compute_consistency_scores(text, list(readings))
    return readings[max(readings, key=lambda dialect: scores[dialect].Q or 0)]


def _rows(text: str, dialect: SimpleDialect) -> list[Row]:
    form: Any = {"delimiter": dialect.delimiter, "quoting": csv.QUOTE_MINIMAL if dialect.quotechar else csv.QUOTE_NONE}
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True, strict=True, **form)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line, cells) for line, cells in rows if any(cells)]


def _strip_header(rows: list[Row]) -> tuple[list[Row], tuple[int, int], int]:
    """Returns the rows of data, the columns of sentence and label, and the number of columns."""
    for index, (_, cells) in enumerate(rows[:5]):
        text_at = _column(cells, _TEXT_NAMES)
        label_at = _column(cells, _LABEL_NAMES)
        if text_at is None and label_at is not None and len(cells) == 2:
            text_at = 1 - label_at
        if text_at is not None and label_at is not None:
            data = [row for row in rows[index + 1 :] if row[1] != cells]  # joined files repeat the header
            return data, (text_at, label_at), len(cells)
    return rows, (0, 1), 2


def _column(header: list[str], names: tuple[str, ...]) -> int | None:
    lowered = [cell.lower() for cell in header]
    return next((lowered.index(name) for name in names if name in lowered), None)
