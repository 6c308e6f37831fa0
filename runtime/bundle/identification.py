"""Deciding which contrast a scan has: from the caller, from what its file declares, or from the image."""

from typing import NamedTuple

import numpy as np

from ptrt.runtime.bundle.manifest import CLASSIFIER, Bundle
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.onnx_sessions import cpu_session
from ptrt.runtime.core.tasks import ENHANCED, display, without_agent
from ptrt.runtime.imaging.slices import Slices, widest_slices

VOTING_SLICES = 7
SURE = 0.7  # to name a scan that nothing else names
LIKELY = 0.5
IMPLAUSIBLE = 0.1
OUT_OF_THE_QUESTION = 0.01


class Identity(NamedTuple):
    contrast: str
    basis: str
    """`given`, `name` or `image`."""
    probability: float
    """The classifier's, for that contrast. T1 and T1c count as one."""
    doubt: str | None = None


class Classifier:
    def __init__(self, bundle: Bundle) -> None:
        self._session, self._labels = cpu_session(bundle.read(CLASSIFIER)), bundle.network.labels

    def probabilities(self, slices: Slices) -> dict[str, float]:
        """From slices through the bulk of the brain. The rest, up to 1, is for none of the contrasts."""
        logits = self._session.run(None, {"slices": slices.centres(widest_slices(slices.mask, VOTING_SLICES))[:, None]})
        odds = np.exp((evidence := logits[0].mean(axis=0)) - evidence.max())
        return dict(zip(self._labels, (odds / odds.sum()).tolist(), strict=False))


def identify(
    scan: str, probabilities: dict[str, float], given: str | None, named: str | None, enhanced: bool, option: str | None
) -> Identity:
    """`enhanced` says that the file declares a contrast agent. `option` starts the way to say what it is, if any."""

    def of_sequence(contrast: str) -> float:
        return sum(share for label, share in probabilities.items() if without_agent(label) == without_agent(contrast))

    seen = max(probabilities, key=lambda label: (of_sequence(label), probabilities[label]))
    leans_enhanced = seen == ENHANCED
    if leans_enhanced and probabilities.get("t1", 0) > IMPLAUSIBLE:  # most scans that say nothing are plain
        seen = "t1"
    sure, ask = of_sequence(seen) >= SURE, "rename it or move it away"
    ask = f"say which it is with {option}t1, t1c, t2 or flair" if option else ask
    if given is None and named is None and not sure:
        raise InputError(f"{scan}: neither its name nor the image shows its contrast for certain; {ask}")
    contrast, doubt = given or named or seen, None
    if enhanced and contrast == "t1":
        contrast, doubt = (contrast, "its file declares a contrast agent") if given else (ENHANCED, None)
    if (probability := of_sequence(contrast)) < IMPLAUSIBLE:
        if not given and (sure or probability < OUT_OF_THE_QUESTION):
            looks = display(seen) if sure else "another sequence"
            raise InputError(f"{scan}: its name says {display(contrast)}, but the image looks like {looks}; {ask}")
        doubt = f"the image does not look like {display(contrast)}" + (f", but like {display(seen)}" if sure else "")
    elif probability < LIKELY:
        doubt = f"the classifier is only {probability:.0%} sure that it is {display(contrast)}"
    elif probabilities.get(contrast, 1) < IMPLAUSIBLE or (contrast == "t1" and leans_enhanced and not (given or named)):
        other = display(ENHANCED if contrast == "t1" else "t1")
        doubt = f"this {display(contrast)} looks like {other}; check whether a contrast agent was given"
    return Identity(contrast, "given" if given else "name" if named else "image", probability, doubt)
