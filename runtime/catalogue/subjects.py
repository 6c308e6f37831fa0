"""Finding scans in a folder tree and grouping them by subject."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.names import parse_name, scan_suffix


@dataclass
class Subject:
    name: str
    scans: dict[str, Path] = field(default_factory=dict)
    """By kind: a contrast, ENHANCED or LABELS."""


def scan_files(root: Path, skip_folders: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Every image under `root`, sorted, without hidden files. An hdr/img pair counts once, as its header."""
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot list this folder ({error.strerror}); check its permissions")

    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=refuse):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in skip_folders)
        for name in sorted(names):
            path = Path(folder, name)
            if not name.startswith(".") and scan_suffix(path) not in (None, ".img", ".img.gz"):
                yield path


def find_subjects(root: Path) -> list[Subject]:
    """Group the scans whose names give a contrast. Two scans that claim one place are refused."""
    subjects: dict[str, Subject] = {}
    for path in scan_files(root):
        name, kind = parse_name(path)
        if kind is None:
            continue
        name = name or path.absolute().parent.name
        scans = subjects.setdefault(name, Subject(name)).scans
        if kind in scans:
            raise InputError(f"{path}: {scans[kind]} is also the {kind} of subject {name}; keep one of them")
        scans[kind] = path
    return [subjects[name] for name in sorted(subjects)]


def subject_groups(root: Path) -> list[list[Subject]]:
    """Those of train/ and those of val/ if `root` has both folders, else all of them as one group."""
    folders = [root / "train", root / "val"]
    return [find_subjects(folder) for folder in (folders if all(map(Path.is_dir, folders)) else [root])]
