"""Checking that the real scans of an exam are what their names and tags say."""

from typing import NamedTuple

from ptrt.runtime.bundle.identification import IMPLAUSIBLE, Classifier, identify
from ptrt.runtime.catalogue.exams import RealExam
from ptrt.runtime.core.errors import InputError

CLEARLY_NOT = 0.05


class Mislabelled(NamedTuple):
    """By contrast, why a scan is not what it says."""

    refused: dict[str, str]
    """Those that `ptrt synth` would refuse under their names."""
    suspect: dict[str, str]
    """Those, and the ones that it would doubt most, such as a T1 that is clearly enhanced."""


def mislabelled(real: RealExam, classifier: Classifier) -> Mislabelled:
    refused, suspect = {}, {}
    for contrast, member in real.members.items():
        name, seen = real.scans[contrast].name, classifier.probabilities(member.slices)
        try:
            identity = identify(name, seen, None, contrast, False, None)
        except InputError as error:
            refused[contrast] = suspect[contrast] = str(error)
            continue
        if identity.probability < IMPLAUSIBLE or seen.get(contrast, 1) < CLEARLY_NOT:
            suspect[contrast] = f"{name}: {identity.doubt}"
    return Mislabelled(refused, suspect)
