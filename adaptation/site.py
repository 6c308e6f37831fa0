"""A site's exams: read, checked, and divided into slices to learn from and slices to judge by."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ptrt.runtime.bundle.identification import Classifier
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.exams import RealExam, read_real_exam
from ptrt.runtime.catalogue.grouping import Place
from ptrt.runtime.catalogue.listing import Grids
from ptrt.runtime.catalogue.masks import Masks
from ptrt.runtime.catalogue.sessions import read_catalogue
from ptrt.runtime.catalogue.subjects import Subject, one_of_each, subject_of
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import CONTRASTS, Task
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.labelling import mislabelled
from ptrt.training.pool import Pool
from ptrt.training.subjects import ANY_NETWORK, DEPTH, SLICE_MM, Block, block_of, can_teach

MOST_SUBJECTS = 12  # a profile has too few numbers to gain from more
FEWEST_SLICES = 25  # so that some are left beside the slabs
HELD_OUT_SHARE = 0.25
SLABS, SLAB_SLICES = (0.25, 0.52, 0.79), 3  # where they lie, as shares of the brain's volume below them


@dataclass(frozen=True)
class Site:
    pool: Pool
    """Its odds are zero for the slices that are held out."""
    tasks: list[Task]
    tissue: Tensor
    """[slot, depth]: the odds of every slice."""
    held_out: dict[Task, Tensor]
    """[slot, depth]: the slices that judge each task."""
    summary: str


def read_site(data: Path, bundle: Bundle, threads: int, say: Callable[[str], None], masks: Path | None = None) -> Site:
    """Scans that cannot be trusted are named and left out."""
    tasks = bundle.network.tasks
    found = [subject for subject in _subjects(data, masks, say) if _taught(tasks, [subject])]
    found.sort(key=lambda subject: (-len(_taught(tasks, [subject])), _shuffled(subject.patient), subject.name))
    classifier, subjects, blocks = Classifier(bundle), list[Subject](), dict[str, Block]()
    with ThreadPoolExecutor(min(threads, 4)) as readers:
        while found and (room := MOST_SUBJECTS - len(subjects)):
            batch, found = found[:room], found[room:]
            for subject, block, reasons in readers.map(lambda subject: _read(subject, classifier), batch):
                for reason in reasons:
                    say(f"left out {reason}")
                if block and _taught(tasks, [subject]):
                    subjects.append(subject)
                    blocks[subject.name] = block
    if not subjects:
        raise InputError(
            f"{data}: needs a subject with two real contrasts that fit together, named like SUBJECT_t1.nii.gz, "
            "in BIDS or as DICOM"
        )
    with closing(Pool(subjects, DEPTH, torch.device("cpu"), load=lambda subject, *_: blocks.pop(subject.name))) as pool:
        by_slot = sorted(subjects, key=lambda subject: pool.names.index(subject.name))
    return _divided(pool, by_slot, _taught(tasks, subjects), len(found))


def _subjects(data: Path, mask_folder: Path | None, say: Callable[[str], None]) -> Iterator[Subject]:
    catalogue = read_catalogue(data)
    masks, labels = Masks(catalogue, mask_folder), dict(catalogue.labels)
    for session in (session for session in catalogue.sessions if len({scan.contrast for scan in session.scans}) > 1):
        try:
            scans = one_of_each(session)
            subject = subject_of(data, scans, masks.of(session, scans, Grids(data)))
        except InputError as error:
            say(f"left out {session}, because of {error}")
            continue
        if label := labels.get(Place(session.folder, session.name)):
            subject.scans[LABELS] = data / label.path
        yield replace(subject, name=str(session), patient=session.patient)


def _taught(tasks: Sequence[Task], subjects: Sequence[Subject]) -> list[Task]:
    return [task for task in tasks if any(can_teach(subject, task) for subject in subjects)]


def _shuffled(patient: str) -> bytes:
    return hashlib.sha256(patient.encode()).digest()


def _without(subject: Subject, kinds: Sequence[str]) -> Subject:
    return replace(subject, scans={kind: path for kind, path in subject.scans.items() if kind not in kinds})


def _read(subject: Subject, classifier: Classifier) -> tuple[Subject, Block | None, list[str]]:
    """The subject with only its sound scans, their slices, and why the others are left out."""
    reasons: list[str] = []
    while len(subject.scans.keys() & CONTRASTS) > 1:
        try:
            real = read_real_exam(subject, ANY_NETWORK, with_labels=True)
            if not (wrong := _odd_leader(real) or mislabelled(real, classifier).suspect):
                if (block := block_of(real, DEPTH)).planes[:, :-1].any(axis=(1, 2, 3)).sum() < FEWEST_SLICES:
                    raise InputError(f"{real.first.name}: shows under {FEWEST_SLICES * SLICE_MM:.0f} mm of the brain")
                misfits = [contrast for contrast in CONTRASTS if contrast not in real.scans]
                return _without(subject, misfits), block, reasons + real.left_out
        except InputError as error:
            if not (culprits := [kind for kind, path in subject.scans.items() if str(error).startswith(f"{path}: ")]):
                return subject, None, [*reasons, f"{subject.name}, because of {error}"]
            wrong = {culprits[0]: str(error)}
        subject, reasons = _without(subject, list(wrong)), [*reasons, *wrong.values()]
    return subject, None, reasons


def _odd_leader(real: RealExam) -> dict[str, str]:
    """If none of several scans fits the first, the first is the likelier stranger."""
    if len(real.scans) > 1 or len(real.left_out) < 2:
        return {}
    return {next(iter(real.scans)): f"{real.first.name}: lines up with none of its subject's other scans"}


def _divided(pool: Pool, subjects: list[Subject], tasks: list[Task], unused: int) -> Site:
    """Whole patients are held out where the others can teach every task. A task that none of them has gets slabs."""
    patients, held = sorted({subject.patient for subject in subjects}, key=_shuffled), set[str]()
    for patient in patients:
        others = [subject for subject in subjects if subject.patient not in {*held, patient}]
        if len(held) < HELD_OUT_SHARE * len(patients) and _taught(tasks, others) == tasks:
            held.add(patient)
    is_held, tissue = torch.tensor([subject.patient in held for subject in subjects]), pool.odds.clone()
    wide = tissue > 0.4 * tissue.amax(1, keepdim=True)
    below = tissue.cumsum(1) / tissue.sum(1, keepdim=True)
    middles = torch.searchsorted(below, torch.tensor(SLABS).repeat(len(subjects), 1))
    distance = (torch.arange(DEPTH) - middles[..., None]).abs().amin(1)
    held_out = {}
    for task in tasks:
        able = torch.tensor([can_teach(subject, task) for subject in subjects])
        if (able & is_held).any():
            held_out[task] = (able & is_held)[:, None] & wide
        else:
            held_out[task] = able[:, None] & (distance <= SLAB_SLICES // 2) & (tissue > 0)
            pool.odds[able[:, None] & (distance <= SLAB_SLICES // 2 + 1)] = 0  # with a slice between the two sides
    pool.odds[is_held], pool.healthy[:] = 0, False

    judges = f"{int(is_held.sum())} held out" if held else "slabs held out"
    more = f"; {unused} more would add little" * bool(unused)
    return Site(pool, tasks, tissue, held_out, f"subjects: {len(subjects)}, with {judges} to judge by{more}")
