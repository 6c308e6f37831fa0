"""Finding the fewest layers that must be spared for a graph to be accurate. Only calibration slices decide."""

import threading
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ptrt.calibration.candidates import Candidates
from ptrt.calibration.examples import Example
from ptrt.calibration.fitting import some
from ptrt.export.exporter import backend_of_kind
from ptrt.runtime.bundle.agreement import REQUIRED_DB, compare
from ptrt.runtime.bundle.graphs import FP32, FUSED

AIM_DB = REQUIRED_DB["int8"] + 3  # over the trial slices, which leaves room for the worst unseen scan
TRIAL_SLICES = 4
MAX_FLOAT_SHARE = 0.35
FLOAT_LAYERS_AFTER_FAILING = 4


class Trial:
    """A few slices on which to compare one task's candidates with its FP32 graph."""

    def __init__(self, candidates: Candidates, examples: list[Example]) -> None:
        self.candidates = candidates
        self._examples = some(examples, -(-TRIAL_SLICES // len(examples[0].real)), turn=1)  # the typical ones

    @cached_property
    def _expected(self) -> np.ndarray:
        with backend_of_kind(self.candidates.bundle, FP32, 1) as backend:
            return self._in_brain([backend.run_unproven(e.slices, self.candidates.task) for e in self._examples])

    def _in_brain(self, answers: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([made[e.slices.mask] for made, e in zip(answers, self._examples, strict=True)])

    def decibels(self, kind: str, spared: Sequence[str]) -> float:
        found = self._in_brain(self.candidates.build(kind, False, tuple(sorted(spared))).answers(self._examples))
        return compare(self._expected, found, np.ones(len(found), bool)).decibels

    def ranking(self, kind: str) -> list[str]:
        """By the error that sparing each layer saves."""
        return sorted(sorted(self.candidates.layers), key=lambda layer: -self.decibels(kind, [layer]))


class Sparing:
    """The same layers are sensitive in every task of one shape, so the first of them ranks the layers for all."""

    def __init__(self, first_trials: dict[frozenset[str], Trial]) -> None:
        self._first_trials, self._lock = first_trials, threading.Lock()
        self._rankings: dict[tuple[str, frozenset[str]], list[str]] = {}

    def layers(self, trial: Trial, kind: str, failed: bool) -> tuple[str, ...]:
        """Once a graph has `failed` the gate, a fixed number are spared, whatever the trial says."""
        if kind == FUSED or (not failed and trial.decibels(kind, []) >= AIM_DB):
            return ()
        with self._lock:
            if (key := (kind, trial.candidates.layers)) not in self._rankings:
                self._rankings[key] = self._first_trials[key[1]].ranking(kind)
        ranked = self._rankings[key]
        if failed:
            return tuple(sorted(ranked[:FLOAT_LAYERS_AFTER_FAILING]))
        most = max(1, int(MAX_FLOAT_SHARE * len(ranked)))
        counts = (count for count in (1, 2, 4, 8) if count < most)
        return tuple(sorted(ranked[: next((n for n in counts if trial.decibels(kind, ranked[:n]) >= AIM_DB), most)]))
