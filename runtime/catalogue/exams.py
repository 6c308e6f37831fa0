"""A subject's real contrasts, stripped and aligned, as ground truth has to be."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import CONTRASTS
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_real_scan, read_scan
from ptrt.runtime.imaging.exam import Exam, Member, Mismatch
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
        for contrast, member in self.members.items():
            yield from member.moved(contrast, next(iter(self.scans)))


def read_real_exam(
    subject: Subject, network: Network, *, with_labels: bool = False, onto: str | None = None, threads: int = 1
) -> RealExam:
    """The grid is that of the labels, or else of the contrast `onto`, or else of the first contrast."""
    kinds = [kind for kind in (*CONTRASTS, *[LABELS] * with_labels) if kind in subject.scans]
    kinds.sort(key=lambda kind: kind != onto)
    scans = {kind: read_real_scan(subject.scans[kind], subject.slices.get(kind, ())) for kind in kinds}
    if (labels := scans.pop(LABELS, None)) is not None:
        scans = dict(sorted(scans.items(), key=lambda item: not same_grid(item[1], labels)))
    leader, first = next(iter(scans.items()))
    if labels is not None and not same_grid(first, labels):
        raise InputError(f"{labels.name}: is not on the grid of any of its subject's scans; resample it onto one")
    masks = {kind: read_scan(path) for kind, path in subject.masks.items() if path}
    exam = Exam(first, network, masks.get(leader), threads=threads)
    left_out = []
    for contrast in list(scans)[1:]:
        try:
            exam.add(scans[contrast], masks.get(contrast))
        except Mismatch as error:
            left_out.append(str(error))
            del scans[contrast]
    members = dict(zip(scans, exam.members, strict=True))
    return RealExam(
        exam, scans, members, None if labels is None else axial_view(labels.voxels, labels.affine), left_out
    )
