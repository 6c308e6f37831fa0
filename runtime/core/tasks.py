"""Contrasts, and the tasks that make one of them from others."""

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

from ptrt.runtime.core.errors import InputError

CONTRASTS = ("t1", "t1c", "t2", "flair")
ENHANCED = "t1c"
UNENHANCED = tuple(contrast for contrast in CONTRASTS if contrast != ENHANCED)
ALIASES = {"t1ce": ENHANCED}
DEFAULT_TARGET = {"t1": "t2", "t1c": "t2", "t2": "flair", "flair": "t1"}
BEST_SOURCES = {
    "t1": ("t2", "flair", "t1c"),
    "t1c": ("t1", "t2", "flair"),
    "t2": ("t1", "flair", "t1c"),
    "flair": ("t2", "t1", "t1c"),
}
"""For each target, the order in which the network takes its sources. The bridge starts from the first."""


def contrast_named(name: str | None) -> str | None:
    """Check a caller's word for a contrast, and give ptrt's own."""
    if name is None:
        return None
    if (contrast := ALIASES.get(str(name).lower(), str(name).lower())) not in CONTRASTS:
        raise InputError(f"there is no contrast {str(name)[:40]!r}; choose {', '.join(CONTRASTS)}")
    return contrast


def without_agent(contrast: str) -> str:
    return "t1" if contrast == ENHANCED else contrast


def display(contrast: str) -> str:
    return "T1c" if contrast == ENHANCED else contrast.upper()


class Task(NamedTuple):
    sources: tuple[str, ...]
    target: str

    @classmethod
    def of(cls, sources: Iterable[str], target: str) -> "Task":
        """The task for these sources, in whatever order they come. The target cannot be among them."""
        return cls(tuple(sorted(sources, key=BEST_SOURCES[target].index)), target)

    @property
    def key(self) -> str:
        """The spelling used in manifests, file names and JSON, such as `t1+flair-t2`."""
        return f"{'+'.join(self.sources)}-{self.target}"

    @property
    def contrasts(self) -> set[str]:
        return {*self.sources, self.target}

    @classmethod
    def from_key(cls, key: str) -> "Task":
        sources, _, target = key.partition("-")
        return cls(tuple(sources.split("+")), target)

    def __str__(self) -> str:
        return f"{'+'.join(map(display, self.sources))}->{display(self.target)}"


PAPER_TASKS = tuple(Task((source,), DEFAULT_TARGET[source]) for source in UNENHANCED)
ALL_TASKS = tuple(
    Task(sources, target)
    for count in (1, 2, 3)
    for target in CONTRASTS
    for sources in combinations(BEST_SOURCES[target], count)
)
