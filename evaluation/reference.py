"""The truth for a synthetic scan: the real scan as it is, or stripped and aligned if it is raw."""

from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from ptrt.evaluation.loading import in_ras, read_volume
from ptrt.evaluation.naming import Entry
from ptrt.evaluation.pairing import Pair
from ptrt.evaluation.truth import Truth
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue import listing
from ptrt.runtime.catalogue.exams import read_real_exam
from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import BEST_SOURCES
from ptrt.runtime.formats.declarations import Declaration
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.exam import TOLERATED_MM
from ptrt.runtime.imaging.plausibility import check_magnitude
from ptrt.runtime.imaging.scan import Scan, same_grid


class Reference:
    """For one real scan. Each form of it is made once, for all the methods that need it."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._prepared: dict[Entry, tuple[Truth, list[str]]] = {}

    def meet(self, entry: Entry) -> tuple[Truth, np.ndarray, list[str]]:
        """The truth on this synthetic scan's grid, that scan's voxels, and notes."""
        real, synthetic = self._real, read_volume(entry.path)
        if same_grid(synthetic, real) and self._as_it_is:
            return self._as_it_is[0], synthetic.voxels, list(self._as_it_is[1])
        anchor = self._sibling_on(synthetic, entry.source)
        if anchor is None:
            anchor, synthetic = self._pair.real, in_ras(synthetic, like=real)
        if anchor not in self._prepared:
            self._prepared[anchor] = self._prepare(anchor)
        truth, notes = self._prepared[anchor]
        return truth, np.where(truth.real.voxels != 0, synthetic.voxels, 0), list(notes)

    @cached_property
    def _real(self) -> Scan:
        check_magnitude(real := read_scan(self._pair.real.path, slices=self._pair.real.slices))
        return in_ras(real)

    @cached_property
    def _as_it_is(self) -> tuple[Truth, list[str]] | None:
        """None if it is more than a brain."""
        with suppress(InputError):
            return self._truth(self._real)
        return None

    def _sibling_on(self, synthetic: Scan, source: str | None) -> Entry | None:
        """Its source, or the likeliest. A real scan guides the alignment, so that no method's own errors can."""
        order = (source, *BEST_SOURCES[self._pair.contrast])
        for sibling in sorted(self._pair.siblings, key=lambda sibling: order.index(str(sibling.kind))):
            with suppress(InputError):
                if same_grid(listing.Entry(sibling.path, Declaration(), slices=sibling.slices).grid(Path()), synthetic):
                    return sibling
        return None

    def _prepare(self, anchor: Entry) -> tuple[Truth, list[str]]:
        pair, subject = self._pair, Subject(self._pair.subject)
        for entry in anchor, pair.real:
            subject.scans[str(entry.kind)], subject.slices[str(entry.kind)] = entry.path, entry.slices
        exam = read_real_exam(subject, _network(), onto=anchor.kind).complete()
        member = exam.members[pair.contrast]
        truth, notes = self._truth(in_ras(exam.stripped(pair.contrast)), is_moved=member.moved_mm > TOLERATED_MM)
        share = member.coverage
        scored = f"the real scan was raw, and is scored on {share:.0%} of the brain in {anchor.shown}"
        return truth, [scored, *exam.moves(), *notes]

    def _truth(self, real: Scan, *, is_moved: bool = False) -> tuple[Truth, list[str]]:
        """With its labels, and notes. Unusable labels cost only the scores that need them."""
        pair, labels, notes = self._pair, None, []
        if (count := len(pair.companions)) > 1:
            notes.append(f"no tumour scores: subject {pair.subject} has {count} real label maps; keep one")
        elif pair.companions and is_moved and same_grid(real, self._real):
            notes.append(
                "no tumour scores: the real scan was out of line with another on its grid, and the labels could "
                "follow either; align the scans and the labels yourself"
            )
        elif pair.companions:
            try:
                labels = read_volume(pair.companions[0].path, like=real).voxels
            except InputError as error:
                notes.append(f"no tumour scores: {error}")
        return Truth(real, labels), notes


@cache
def _network() -> Network:
    return Bundle().network
