"""The accuracy gate that an INT8 graph must pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ptrt.calibration.candidates import Candidates
from ptrt.calibration.examples import Example
from ptrt.calibration.fitting import DRAW
from ptrt.export.blueprints import Blueprint
from ptrt.export.exporter import probe_agreement
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.bundle.agreement import REQUIRED_DB, compare
from ptrt.runtime.bundle.graphs import FP32, Graph
from ptrt.runtime.imaging.comparison import plane_scores

MAX_SSIM_LOST = 0.3


class Verdict(NamedTuple):
    agreement_db: float
    """With PyTorch, on the worst scan."""
    ssim_lost: float
    """Against the real scan, in points, averaged over scans."""

    @property
    def passes(self) -> bool:
        return self.agreement_db >= REQUIRED_DB["int8"] and self.ssim_lost <= MAX_SSIM_LOST


class Gate:
    def __init__(self, examples: list[Example], references: list[np.ndarray]) -> None:
        self._examples, self._references = examples, references
        self._reference_ssim = slice_scores(examples, references)[0]

    def judge(self, answers: list[np.ndarray]) -> Verdict:
        triples = zip(self._references, answers, self._examples, strict=True)
        worst = min(compare(expected, found, example.slices.mask).decibels for expected, found, example in triples)
        return Verdict(worst, self._reference_ssim - slice_scores(self._examples, answers)[0])


def slice_scores(examples: list[Example], answers: list[np.ndarray]) -> tuple[float, float]:
    """The mean SSIM and PSNR against the real scans."""
    made = (answer.clip(min=1e-3) * example.slices.mask for answer, example in zip(answers, examples, strict=True))
    return plane_scores(
        pair for images, e in zip(made, examples, strict=True) for pair in zip(images, e.real, strict=True)
    )


class Judged(NamedTuple):
    blueprint: Blueprint
    verdict: Verdict
    measured: dict[str, Any]
    """For the manifest."""

    def line(self, graph: Graph) -> str:
        return (
            f"{graph.name:28} {self.verdict.agreement_db:.1f} dB, SSIM {-self.verdict.ssim_lost:+.2f}, "
            f"{len(self.measured['float_layers'])} layers in float: {'admitted' if self.verdict.passes else 'REJECTED'}"
        )


def judge(
    candidates: Candidates, kinds: Sequence[str], spare: Callable[[str, bool], tuple[str, ...]], examples: list[Example]
) -> dict[Graph, Judged]:
    """Each kind of graph, without noise and with it. `spare` names its spared layers, and more for a second try."""
    task, draws = candidates.task, (None, DRAW)
    with open_backend("torch", candidates.bundle, Settings(FP32)) as reference:
        gates = [Gate(examples, [reference.run_unproven(e.slices, task, draw) for e in examples]) for draw in draws]

    def judged(kind: str, noisy: bool, spared: tuple[str, ...]) -> Judged:
        candidate = candidates.build(kind, noisy, spared)
        verdict = gates[noisy].judge(candidate.answers(examples))
        measured: dict[str, Any] = {
            "agreement_db": round(verdict.agreement_db, 1),
            "measured_on": f"the worst of {len(examples)} scans that it was not calibrated on",
            "probe_db": probe_agreement(candidate.backend, candidate.graph),
            "ssim_lost": round(verdict.ssim_lost, 3),
            "float_layers": list(spared),
        }
        return Judged(candidate.blueprint, verdict, measured)

    found = {}
    for kind in kinds:
        spared = spare(kind, False)
        for noisy in (False, True):
            one = judged(kind, noisy, spared)
            if not one.verdict.passes and len(more := spare(kind, True)) > len(spared):
                one = judged(kind, noisy, more)
            found[Graph(task, kind, noisy)] = one
    return found
