"""Checking that the real scans of an exam are what their names and tags say."""

from ptrt.runtime.bundle.identification import IMPLAUSIBLE, Classifier, identify
from ptrt.runtime.catalogue.exams import RealExam
from ptrt.runtime.core.errors import InputError

CLEARLY_NOT = 0.05


def mislabelled(real: RealExam, classifier: Classifier, *, strictly: bool = False) -> dict[str, str]:
    """By contrast, why each scan that `ptrt synth` would refuse under its name is not that contrast.

    `strictly` adds those that it would doubt most, such as a T1 that is clearly enhanced.
    """
    reasons = {}
    for contrast, member in real.members.items():
        name, seen = real.scans[contrast].name, classifier.probabilities(member.slices)
        try:
            identity = identify(name, seen, None, contrast, False, None)
        except InputError as error:
            reasons[contrast] = str(error)
            continue
        if strictly and (identity.probability < IMPLAUSIBLE or seen.get(contrast, 1) < CLEARLY_NOT):
            reasons[contrast] = f"{name}: {identity.doubt}"
    return reasons
