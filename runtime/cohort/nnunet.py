"""nnU-Net's channels, and its names for them."""

from collections import Counter
from collections.abc import Sequence

from ptrt.runtime.catalogue.sessions import Session
from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED, UNENHANCED


def channels_of(sessions: Sequence[Session], fill: tuple[str, ...]) -> tuple[str, ...]:
    """The same for the whole cohort, in the order of nnU-Net's BraTS datasets."""
    has_t1c = [
        any(scan.contrast == ENHANCED for scan in (*session.scans, *dict(session.unread))) for session in sessions
    ]
    return CONTRASTS if ENHANCED in fill or all(has_t1c) or (any(has_t1c) and not fill) else UNENHANCED


def case_names(sessions: Sequence[Session]) -> list[str]:
    namesakes = Counter(session.name for session in sessions)
    whole = ("exam" if str(session) == "." else str(session).replace("/", "_") for session in sessions)
    return [
        one.name if one.name and namesakes[one.name] == 1 else path for one, path in zip(sessions, whole, strict=True)
    ]


def channel_names(case: str, channels: tuple[str, ...]) -> dict[str, tuple[str, str]]:
    """Each one's image and deviation map. nnU-Net would take a map beside the images for a channel."""
    return {
        contrast: (f"{case}_{at:04}.nii.gz", f"sd/{case}_{at:04}_sd.nii.gz") for at, contrast in enumerate(channels)
    }
