"""A subject's real contrasts, stripped and aligned, as ground truth has to be."""

from typing import NamedTuple

import numpy as np

from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import CONTRASTS
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_real_scans
from ptrt.runtime.imaging.exam import Exam, Member, Mismatch
from ptrt.runtime.imaging.geometry import axial_view
from ptrt.runtime.imaging.scan import Scan, same_grid


class RealExam(NamedTuple):
    exam: Exam
    scans: dict[str, Scan]
    """By contrast. The first is the one whose grid they all lie on."""
    members: dict[str, Member]
    labels: np.ndarray | None
    """As axial slices of that grid."""
    left_out: list[str]
    """Why each scan that does not fit the others is missing here."""


def read_real_exam(subject: Subject, network: Network, *, with_labels: bool = False, threads: int = 1) -> RealExam:
    """The grid is that of the labels, or else of the first contrast."""
    kinds = [kind for kind in (*CONTRASTS, *[LABELS] * with_labels) if kind in subject.scans]
    scans = {kind: read_real_scans([subject.scans[kind]])[0] for kind in kinds}
    if (labels := scans.pop(LABELS, None)) is not None:
        scans = dict(sorted(scans.items(), key=lambda item: not same_grid(item[1], labels)))
    first = next(iter(scans.values()))
    if labels is not None and not same_grid(first, labels):
        raise InputError(f"{labels.name}: is not on the grid of any of its subject's scans; resample it onto one")
    exam = Exam(first, network, threads=threads)
    left_out = []
    for contrast in list(scans)[1:]:
        try:
            exam.add(scans[contrast])
        except Mismatch as error:
            left_out.append(str(error))
            del scans[contrast]
    members = dict(zip(scans, exam.members, strict=True))
    return RealExam(
        exam, scans, members, None if labels is None else axial_view(labels.voxels, labels.affine), left_out
    )
