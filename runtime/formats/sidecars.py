"""The JSON files that describe a scan: its own, those that it inherits in BIDS, and nnU-Net's dataset.json."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.names import BIDS_NAME, entities, scan_stem
from ptrt.runtime.formats.tags import AGENT_AMOUNTS, TIMES, Tags

MAX_BYTES = 2**24
NNUNET_NAME = re.compile(r"(?P<case>.+)_(?P<channel>00\d\d)")
NNUNET_FOLDER = re.compile(r"(images|labels)(T[rs]|Val)")


def read_object(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise ValueError("it is not a regular file, or a link to nothing")
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        content = path.read_bytes()
        # Converters copy a scanner's text as it is, with its control characters and in its own encoding.
        fields = json.loads(content.decode(json.detect_encoding(content), "replace"), strict=False)
        if not isinstance(fields, dict):
            raise ValueError("it does not hold a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: describes a scan, but cannot be read ({error}); mend it or move it away") from error
    return fields


class Sidecars:
    """Remembers what it has listed and what scans share, so that a cohort's folders are each read once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[tuple[str, str | None], list[Path]]] = {}
        self._datasets: dict[Path, dict[str, Any]] = {}

    def files(self, scan: Path) -> list[Path]:
        """From the most general to the scan's own."""
        stem, found = scan_stem(scan), []
        if BIDS_NAME.fullmatch(stem):
            named, suffix = entities(stem), stem.rpartition("_")[2]
            for folder in _bids_levels(scan):
                listing = self._listing(folder)
                candidates = [*listing.get((suffix, None), ()), *listing.get((suffix, named["sub"]), ())]
                applicable = (path for path in candidates if entities(path.stem).items() <= named.items())
                found += sorted(applicable, key=lambda path: (len(entities(path.stem)), path))
            return found
        own = (scan.with_name(stem + suffix) for suffix in (".json", ".JSON"))
        return [path for path in own if os.path.lexists(path)][:1]

    def tags(self, scan: Path) -> Tags:
        merged: dict[str, Any] = {}
        for path in self.files(scan):
            fields = read_object(path)
            for keyword in fields.keys() & {*TIMES, *AGENT_AMOUNTS}:
                number = _number(path, keyword, fields[keyword])
                fields[keyword] = number and number * (1000 if keyword in TIMES else 1)  # BIDS has seconds
            merged |= fields
        return merged

    def channel(self, scan: Path) -> str | None:
        """The dataset's name for the channel of an nnU-Net file, such as `case_001_0000.nii.gz`."""
        if not (match := NNUNET_NAME.fullmatch(scan_stem(scan))):
            return None
        for folder in Path(os.path.abspath(scan)).parents[:2]:  # noqa: PTH100 (links are not to be followed)
            path = folder / "dataset.json"
            if path not in self._datasets:
                self._datasets[path] = read_object(path) if os.path.lexists(path) else {}
            names = self._datasets[path].get("channel_names") or self._datasets[path].get("modality")
            if isinstance(names, dict):
                by_number = {key.strip().zfill(4): name for key, name in names.items()}
                return str(by_number.get(match["channel"], ""))
        return None

    def _listing(self, folder: Path) -> dict[tuple[str, str | None], list[Path]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            for path in folder.glob("*.json"):
                if all("-" in part for part in path.stem.split("_")[:-1]) and not path.name.startswith("."):
                    listing[path.stem.rpartition("_")[2], entities(path.stem).get("sub")].append(path)
        return self._listings[folder]


def _bids_levels(scan: Path) -> list[Path]:
    """From the dataset's folder down to the scan's. A scan outside its subject's folder has only its own."""
    parents = list(Path(os.path.abspath(scan)).parents[:4])  # noqa: PTH100 (links are not to be followed)
    subject = scan.name.partition("_")[0]
    top = next((at + 1 for at, folder in enumerate(parents[:3]) if folder.name == subject), 0)
    return parents[top::-1]


def _number(path: Path, keyword: str, value: Any) -> float | None:
    """A list is a time for each volume or inversion, which says nothing of one contrast."""
    if isinstance(value, list) or str(value).strip().lower() in ("none", "", "n/a"):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: its {keyword} is not a number, such as 2.3; mend it") from error
