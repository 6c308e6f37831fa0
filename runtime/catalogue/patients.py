"""Telling from names which sessions are of one person. In doubt they are: that only makes a split safer."""

import re
from pathlib import Path

from ptrt.runtime.formats.words import PROCESSING

VISIT = re.compile(
    r"(?:^|[-_. ]+)(?:ses-[a-z0-9]+|(?:ses|session|visit|timepoint|time|tp|week|wk|month|day|year|fu|followup|v|mr)"
    r"[-_ ]?\d+d?|(?:study|exam)[-_ ]?\d\d?|scan\d|t\d|mr_d\d+|baseline|follow[-_ ]?up|retest|(?:pre|post)[-_]?(?:op)?"
    r"|(?:19|20)\d\d-?[01]\d-?[0-3]\d(?:\d{6})?)(?![a-z0-9])",
    re.IGNORECASE,
)
_DATASETS = (
    (r"(sub-[a-zA-Z0-9+]+)(?:_[a-z]+-[a-zA-Z0-9+]+)*", r"\1"),
    (r"(BraTS-[A-Z]+-\d{5})-\d{3}", r"\1"),
    (r"(?i)brats1[789]_(.+)_\d", r"BraTS_\1"),  # these three years share their patients
    (r"(UPENN-GBM-\d{5})_\d\d", r"\1"),
)
STAGES = PROCESSING | {"anat", "dicom", "nifti", "nii", "mri", "images", "scans"}


def patient_of(folder: Path, name: str) -> str:
    """The first of the name and its folders that is more than a visit or a stage of processing. Empty if none is."""
    for part in (name, *reversed(folder.parts)):
        for pattern, patient in _DATASETS:
            if match := re.fullmatch(pattern, part):
                return match.expand(patient)
        rest = VISIT.sub("", part).strip("-_. ")
        if rest and not STAGES.issuperset(re.split(r"[-_. ]+", rest.lower())):
            return rest
    return ""
