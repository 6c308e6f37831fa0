"""Checking that the real scans of an exam are what their names and tags say."""

from ptrt.runtime.bundle.identification import SURE, Classifier, identify
from ptrt.runtime.catalogue.exams import RealExam
from ptrt.runtime.core.errors import InputError

CLEARLY_NOT = 0.05


def mislabelled(real: RealExam, classifier: Classifier, *, by_agent: bool = False) -> dict[str, str]:
    """By contrast, why each scan that `ptrt synth` would refuse under its name is not that contrast.

    `by_agent` adds a T1 that is clearly enhanced, and a T1c that clearly is not.
    """
    reasons = {}
    for contrast, member in real.members.items():
        name, seen = real.scans[contrast].name, classifier.probabilities(member.slices)
        try:
            identity = identify(name, seen, None, contrast, False, None)
        except InputError as error:
            reasons[contrast] = str(error)
            continue
        if by_agent and identity.probability >= SURE and seen.get(contrast, 1) < CLEARLY_NOT:
            reasons[contrast] = f"{name}: {identity.doubt}"
    return reasons
