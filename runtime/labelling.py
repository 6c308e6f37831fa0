"""Checking that the real scans of an exam are what their names and tags say."""

from ptrt.runtime.bundle.identification import Classifier, identify
from ptrt.runtime.catalogue.exams import RealExam
from ptrt.runtime.core.errors import InputError


def mislabelled(real: RealExam, classifier: Classifier) -> dict[str, str]:
    """By contrast, why each scan that `ptrt synth` would refuse under its name is not that contrast."""
    reasons = {}
    for contrast, member in real.members.items():
        try:
            identify(real.scans[contrast].name, classifier.probabilities(member.slices), None, contrast, False, None)
        except InputError as error:
            reasons[contrast] = str(error)
    return reasons
