"""CSV that a spreadsheet opens safely."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path

from ptrt.runtime.core.files import write_bytes

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_bytes(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """UTF-8 with a header line. None, NaN and absent keys are empty cells; a key that is no column is an error."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writerow({column: _cell(column) for column in columns})
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")  # file names need not be valid Unicode


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    write_bytes(path, csv_bytes(columns, rows))


def _cell(value: object) -> object:
    """Numbers stay numbers. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, Real):
        return "" if math.isnan(value) else value
    text = "" if value is None else str(value)
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS) else text
