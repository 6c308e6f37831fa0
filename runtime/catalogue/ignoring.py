"""The user's list of scans to pass over, which settles a choice without moving anything in an archive."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

from ptrt.runtime.catalogue.listing import Entry
from ptrt.runtime.core.errors import InputError

IGNORE_LIST = "ptrt-ignore.txt"
HOW_TO_IGNORE = f"in {IGNORE_LIST}, in the input or output folder"


class IgnoreList:
    """A line is a path from the input folder, and may have `*` and `?`."""

    def __init__(self, folders: Iterable[Path]) -> None:
        lines = {line.strip().removeprefix("./").rstrip("/") for folder in folders for line in _lines(folder)} - {""}
        patterns = [fnmatch.translate(line) for line in lines if "*" in line or "?" in line]
        self._paths, self._pattern = lines, re.compile("|".join(patterns) or "(?!)")

    def __contains__(self, entry: Entry) -> bool:
        names = (path.as_posix() for path in (entry.path, *entry.path.parents) if path.parts)
        return bool(self._paths) and any(name in self._paths or self._pattern.match(name) for name in names)


def _lines(folder: Path) -> list[str]:
    path = folder / IGNORE_LIST
    try:
        return path.read_text("utf-8-sig").splitlines() if path.is_file() else []
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}); save it as UTF-8 text") from error
