"""A subject's real contrasts, stripped and aligned, as ground truth has to be."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import CONTRASTS, display
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_real_scan, read_scan
from ptrt.runtime.imaging.exam import FULL_COVERAGE, Exam, Member, Mismatch
from ptrt.runtime.imaging.geometry import Box, axial_view
from ptrt.runtime.imaging.scan import Scan, same_grid

LEAST_TISSUE = 0.001  # of the median


class RealExam(NamedTuple):
    exam: Exam
    scans: dict[str, Scan]
    """By contrast. The first is the one whose grid they all lie on."""
    members: dict[str, Member]
    labels: np.ndarray | None
    """As axial slices of that grid."""
    left_out: list[str]
    """Why each scan that does not fit the others is missing here."""

    @property
    def first(self) -> Scan:
        return next(iter(self.scans.values()))

    def complete(self) -> "RealExam":
        """Itself, unless a scan had to be left out."""
        if self.left_out:
            raise Mismatch(self.left_out[0])
        return self

    def stripped(self, contrast: str) -> Scan:
        """On the first scan's grid, in the scan's own units, and zero wherever it shows no brain."""
        member, own = self.members[contrast], self.scans[contrast]
        values = member.brain.values()
        # Interpolation undershoots at dark edges, and a magnitude image has nothing below zero.
        if member.transform is not None and not (own.voxels < 0).any():
            values = values.clip(min=np.float32(LEAST_TISSUE * member.brain.levels.median))
        scan = self.on_grid(np.where(member.brain.mask, values, np.float32(0)), self.exam.brain.box)
        return replace(scan, name=own.name, notes=own.notes)

    def mask(self) -> Scan:
        return self.on_grid(self.exam.brain.mask.astype(np.uint8), self.exam.brain.box)

    def on_grid(self, slices: np.ndarray, box: Box = ()) -> Scan:
        """Axial slices, of the whole grid or of a box in it, stored as the first scan is."""
        voxels = np.zeros(self.first.voxels.shape, slices.dtype, order="F")
        axial_view(voxels, self.first.affine)[box] = slices
        return replace(self.first, voxels=voxels, notes=())

    def moves(self) -> Iterator[str]:
        """Notes on each scan that was registered, or cut by the grid."""
        for contrast, member in self.members.items():
            yield from member.moved(contrast, leader := next(iter(self.scans)))
            if (kept := 1 - member.off_grid) < FULL_COVERAGE:
                yield f"the {display(leader)}'s grid holds only {kept:.0%} of the brain in the {display(contrast)}"


def read_real_exam(
    subject: Subject, network: Network, *, with_labels: bool = False, onto: str | None = None, threads: int = 1
) -> RealExam:
    """The grid is that of the labels, or else of the contrast `onto`, or else of the first that holds the brain."""
    kinds = [kind for kind in (*CONTRASTS, *[LABELS] * with_labels) if kind in subject.scans]
    kinds.sort(key=lambda kind: kind != onto)
    scans = {kind: read_real_scan(subject.scans[kind], subject.slices.get(kind, ())) for kind in kinds}
    if (labels := scans.pop(LABELS, None)) is not None:
        scans = dict(sorted(scans.items(), key=lambda item: not same_grid(item[1], labels)))
        if not same_grid(next(iter(scans.values())), labels):
            raise InputError(f"{labels.name}: is not on the grid of any of its subject's scans; resample it onto one")
    masks = {kind: read_scan(path) for kind, path in subject.masks.items() if path}
    real = _assembled(scans, masks, network, threads)
    if labels is not None:
        return real._replace(labels=axial_view(labels.voxels, labels.affine))
    sizes = {contrast: member.coverage / max(1 - member.off_grid, 1e-3) for contrast, member in real.members.items()}
    fullest = max(sizes, key=sizes.__getitem__)
    would_lose_mask = next(iter(scans)) in masks and fullest not in masks
    if onto is None and not would_lose_mask and sizes[fullest] > 1 / FULL_COVERAGE:
        del real
        return _assembled({fullest: scans[fullest]} | scans, masks, network, threads)
    return real


def _assembled(scans: dict[str, Scan], masks: dict[str, Scan], network: Network, threads: int) -> RealExam:
    (leader, first), *further = scans.items()
    exam, used, left_out = Exam(first, network, masks.get(leader), threads=threads), {leader: first}, []
    for contrast, scan in further:
        try:
            exam.add(scan, masks.get(contrast))
            used[contrast] = scan
        except Mismatch as error:
            left_out.append(str(error))
    return RealExam(exam, used, dict(zip(used, exam.members, strict=True)), None, left_out)
