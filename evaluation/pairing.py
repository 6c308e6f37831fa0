"""Matching each method's files to the real ones, and saying why a file has no match."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from ptrt.evaluation.labels import is_label_map
from ptrt.evaluation.namesakes import Homes, several_subjects
from ptrt.evaluation.naming import Entry, describe, describe_real, is_deviation_map
from ptrt.runtime.catalogue.listing import grouped, scan_files
from ptrt.runtime.catalogue.sessions import read_catalogue
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_scan


@dataclass(frozen=True)
class Remark:
    method: str
    """Empty for a remark on the real folder."""
    file: str
    reason: str

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}" if self.file else self.reason


@dataclass(frozen=True)
class Pair:
    method: str
    contrast: str
    synthetic: Entry
    real: Entry
    companions: tuple[Entry, ...]
    """For a scan, the real label maps of its subject; for a label map, the real scans."""
    siblings: tuple[Entry, ...] = ()
    """The real scans of its subject's other contrasts."""

    @property
    def subject(self) -> str:
        return "/".join(self.real.subject)

    def remark(self, reason: str) -> Remark:
        """With the paths in `reason` cut down to what a report may show."""
        for entry in self.synthetic, self.real, *self.companions, *self.siblings:
            reason = reason.replace(str(entry.path), entry.shown)
        return Remark(self.method, self.synthetic.shown, reason.removeprefix(f"{self.synthetic.shown}: "))


@dataclass
class Pairing:
    methods: list[str]
    pairs: list[Pair] = field(default_factory=list)
    unpaired: list[Remark] = field(default_factory=list)
    failed: list[Remark] = field(default_factory=list)


def method_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many parents as it takes to tell them apart."""
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("a synthetic folder is given twice; give each method once")
    paths = [(folder.resolve() if folder.name in ("", "..") else folder.absolute()).parts for folder in folders]
    names = []
    for parts in paths:
        depth = 1
        while sum(other[-depth:] == parts[-depth:] for other in paths) > 1:
            depth += 1
        names.append(Path(*parts[-depth:]).as_posix())
    return names


def pair_folders(real_dir: Path, synthetic_dirs: Sequence[Path], contrast: str | None = None) -> Pairing:
    """Pair by subject and contrast. `contrast` is that of files whose names give none."""
    pairing = Pairing(method_names(synthetic_dirs))
    reals: dict[str, list[Entry]] = defaultdict(list)
    for entry in _real_entries(real_dir, synthetic_dirs, contrast, pairing):
        reals[entry.subject[-1]].append(entry)
    offered = {
        method: _synthetic_entries(folder, method, real_dir, contrast, reals)
        for method, folder in zip(pairing.methods, synthetic_dirs, strict=True)
    }
    by_name = grouped(chain(*offered.values()), lambda entry: entry.subject[-1])
    homes, placed = Homes(chain(*reals.values())), dict[Entry, Entry]()
    for name, entries in reals.items():
        entries = [_labels_recognised(entry) for entry in entries] if name in by_name else entries
        placed |= (apart := homes.told_apart(entries, by_name.get(name, [])))
        pairing.unpaired += [
            Remark("", entry.shown, f"could be of several subjects {name}; put it beside its own subject's scans")
            for entry in entries
            if apart and entry.kind == LABELS and entry not in apart
        ]
        reals[name] = [placed.get(entry, entry) for entry in entries]
    for method, entries in offered.items():
        _pair_method(method, [placed.get(entry, entry) for entry in entries], reals, pairing)
    return pairing


def _real_entries(root: Path, synthetic_dirs: Sequence[Path], contrast: str | None, pairing: Pairing) -> list[Entry]:
    nested = [folder for folder in synthetic_dirs if _strictly_inside(folder, root)]
    shared = any(folder.resolve() == root.resolve() for folder in synthetic_dirs)
    catalogue, entries = read_catalogue(root, outside=nested), []
    pairing.unpaired += [
        Remark("", f"{root.resolve().name}/{scan.path.as_posix()}", why)
        for scan, why in catalogue.unused
        if scan.unreadable
    ]
    for entry in sorted(describe_real(catalogue, root.resolve().name, contrast), key=lambda entry: entry.path):
        if is_deviation_map(entry.path):
            continue
        if not entry.synthetic:
            entries.append(entry)
        elif not shared:
            pairing.unpaired.append(Remark("", entry.shown, "is synthetic, so it is not taken as a real scan"))
    return entries


def _synthetic_entries(
    root: Path, method: str, real_dir: Path, contrast: str | None, subjects: Container[str]
) -> list[Entry]:
    shared = root.resolve() == real_dir.resolve()
    entries = []
    for path in _scans(root, outside=[real_dir] if _strictly_inside(real_dir, root) else []):
        entry = describe(path, root, method, contrast)
        if shared and not entry.synthetic:
            continue
        if entry.subject[-1] not in subjects:
            looser = describe(path, root, method, contrast, also_drop=Path(method).name)
            entry = looser if looser.subject[-1] in subjects else entry
        entries.append(entry)
    return entries


def _scans(root: Path, outside: Sequence[Path]) -> list[Path]:
    return [
        path
        for path in scan_files(root)
        if not is_deviation_map(path) and not any(path.parent.resolve().is_relative_to(o.resolve()) for o in outside)
    ]


def _strictly_inside(folder: Path, other: Path) -> bool:
    return other.resolve() in folder.resolve().parents


def _labels_recognised(entry: Entry) -> Entry:
    """nnU-Net calls a label map just `<subject>.nii.gz`, so only its voxels can tell."""
    try:
        return replace(entry, kind=LABELS) if not entry.kind and is_label_map(read_scan(entry.path).voxels) else entry
    except InputError:
        return entry  # it stays without a kind, and is named as unpaired


def _pair_method(method: str, entries: list[Entry], reals: dict[str, list[Entry]], pairing: Pairing) -> None:
    if not entries:
        pairing.unpaired.append(Remark(method, method, "holds no synthetic scans"))
    claims: dict[Entry, list[Pair]] = defaultdict(list)
    contested = set()
    for entry in entries:
        subject = "/".join(entry.subject)
        own = [real for real in reals.get(entry.subject[-1], []) if real.kind and real.same_subject(entry)]
        if not own:
            pairing.unpaired.append(Remark(method, entry.shown, f"no real scan of subject {subject}"))
            continue
        if namesakes := several_subjects(own):
            if entry.subject not in namesakes:
                contested.update(own)
                either = " or ".join(sorted(map("/".join, namesakes)))
                pairing.failed.append(
                    Remark(method, entry.shown, f"could be of {either}; put it in subfolders like that subject's")
                )
                continue
            own = [real for real in own if real.subject == entry.subject]
        entry = _labels_recognised(entry)
        matches = [real for real in own if real.kind == entry.kind]
        if entry.kind is None:
            reason = "its name gives no contrast and it does not read as a label map; pass --contrast"
            pairing.unpaired.append(Remark(method, entry.shown, reason))
        elif not matches:
            pairing.unpaired.append(Remark(method, entry.shown, f"subject {subject} has no real {entry.kind}"))
        elif len(matches) > 1:
            contested.update(matches)
            reason = f"matches {' and '.join(real.shown for real in matches)}; keep one real {entry.kind}"
            pairing.failed.append(Remark(method, entry.shown, reason))
        elif entry.path.resolve() == matches[0].path.resolve():
            pairing.unpaired.append(Remark(method, entry.shown, "is a link to the real file"))
        else:
            others = (real for real in own if (real.kind == LABELS) != (entry.kind == LABELS))
            companions = tuple(real for real in others if real.subject == matches[0].subject)
            scans = (real for real in own if real.kind not in (LABELS, entry.kind))
            siblings = tuple(real for real in scans if real.subject == matches[0].subject)
            claims[matches[0]].append(Pair(method, entry.kind, entry, matches[0], companions, siblings))
    for real, pairs in claims.items():
        if len(pairs) == 1:
            pairing.pairs += pairs
        else:
            reason = f"one of {len(pairs)} files for {real.shown}; give each variant a folder of its own"
            pairing.failed += [pair.remark(reason) for pair in pairs]
    kinds = {real.kind for real in claims}
    for real in (real for group in reals.values() for real in group):
        if real.kind in kinds and real not in claims and real not in contested:
            pairing.unpaired.append(Remark(method, real.shown, f"{method} has no {real.kind} for this subject"))
