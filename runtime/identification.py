"""Deciding which contrast a scan has: from the caller, from its name, or from the image."""

from typing import NamedTuple

import numpy as np

from ptrt.runtime.bundle import CLASSIFIER, Bundle
from ptrt.runtime.contrasts import CONTRASTS
from ptrt.runtime.errors import InputError
from ptrt.runtime.onnx_sessions import cpu_session
from ptrt.runtime.slices import Slices

VOTING_SLICES = 7
SURE = 0.7
IMPLAUSIBLE = 0.1


class Identity(NamedTuple):
    contrast: str
    basis: str
    """`given`, `name` or `image`."""
    probability: float
    """The classifier's, for that contrast."""
    doubt: str | None = None


class Classifier:
    def __init__(self, bundle: Bundle) -> None:
        self._session = cpu_session(bundle.path(CLASSIFIER))

    def probabilities(self, slices: Slices) -> dict[str, float]:
        """Averaged over slices through the bulk of the brain. The rest, up to 1, is for none of the contrasts."""
        areas = np.array([np.count_nonzero(plane) for plane in slices.mask])
        wide = np.flatnonzero(areas >= 0.6 * areas.max())
        voters = np.unique(wide[np.linspace(0, len(wide) - 1, VOTING_SLICES).astype(int)])
        logits = self._session.run(None, {"slices": slices.stacks[voters, slices.context // 2][:, None]})[0]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return dict(zip(CONTRASTS, (odds / odds.sum(axis=1, keepdims=True)).mean(axis=0).tolist(), strict=False))


def identify(scan: str, probabilities: dict[str, float], given: str | None, named: str | None) -> Identity:
    seen = max(probabilities, key=lambda contrast: probabilities[contrast])
    sure, ask = probabilities[seen] >= SURE, "say which it is with --from t1, t2 or flair"
    claimed = given or named
    if claimed is None:
        if not sure:
            raise InputError(f"{scan}: neither its name nor the image shows its contrast for certain; {ask}")
        return Identity(seen, "image", probabilities[seen])
    doubt = None
    if probabilities[claimed] < IMPLAUSIBLE:
        if sure and not given:
            raise InputError(f"{scan}: its name says {claimed.upper()}, but the image looks like {seen.upper()}; {ask}")
        doubt = f"the image does not look like {claimed.upper()}" + (f", but like {seen.upper()}" if sure else "")
    return Identity(claimed, "given" if given else "name", probabilities[claimed], doubt)
