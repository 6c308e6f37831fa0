"""BIDS: its names, and the files that make an output folder a derivative dataset."""

import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ptrt.runtime.catalogue.sessions import BIDS_SUFFIXES
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.files import json_bytes
from ptrt.runtime.core.tasks import ENHANCED
from ptrt.runtime.formats.names import entities, scan_stem, tells_of_agent
from ptrt.runtime.formats.sidecars import read_object
from ptrt.runtime.synthesis import GUESSED_ENHANCEMENT, Synthesis

DESCRIPTION = "dataset_description.json"
_BEFORE_CE = ("sub", "ses", "task", "acq")

_README = """\
Synthetic brain MRI made by ptrt. These are a model's estimates, not acquired scans: for research, not for diagnosis.
Each sidecar names its source scans and model. summary.html shows every scan, with doubtful cases first.
"""


def derived_name(source: str, target: str, description: str) -> str:
    """The source's entities, less any that tell of its contrast agent. A T1c is `ce-synth`."""
    kept = [
        f"{key}-{value}"
        for key, value in entities(source).items()
        if key != "desc" and not tells_of_agent(f"{key}-{value}") and (key, target) != ("ce", ENHANCED)
    ]
    if target == ENHANCED:
        kept.insert(sum(part.partition("-")[0] in _BEFORE_CE for part in kept), "ce-synth")
    return f"{'_'.join(kept)}_desc-{description}_{BIDS_SUFFIXES[target]}.nii.gz"


def sidecar_name(image: str) -> str:
    return image.removesuffix(".nii.gz") + ".json"


def sidecar(sources: Sequence[Path], result: Synthesis, *, deviation: bool) -> bytes:
    """Nothing is copied from a source's sidecar: its sequence is not this image's, and it may name the patient."""
    made = f"{'Standard deviation of a' if deviation else 'A'} synthetic {result.label(deviation=deviation)}"
    guess = f": {GUESSED_ENHANCEMENT}" * (result.target == ENHANCED)
    uris, named = [f"bids:source:{source.as_posix()}" for source in sources], entities(scan_stem(sources[0]))
    content: dict[str, Any] = {
        "Description": f"{made}, made by ptrt{guess}. Not for diagnosis.",
        "Sources": uris,
        "SkullStripped": True,
        "Synthesis": {
            "ModelHash": result.model_hash,
            **({"Profile": result.profile, "ProfileHash": result.profile_hash} if result.adapted else {}),
            "Backend": result.backend,
            "Precision": result.precision,
            "Steps": result.steps,
            **({"Samples": result.samples, "Seed": result.seed} if result.samples else {}),
        },
    }
    if "space" in named:
        content["SpatialReference"] = uris[0]
    if "res" in named:
        content["Resolution"] = "That of the source scan"
    return json_bytes(content)


def dataset_files(root: Path, out: Path, not_bids: list[str]) -> dict[str, bytes]:
    description = {
        "Name": "Synthetic contrasts made by ptrt",
        "BIDSVersion": "1.10.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "ptrt", "Version": version("ptrt")}],
        "DatasetLinks": {"source": Path(os.path.relpath(root.resolve(), out.resolve())).as_posix()},
    }
    ignored = "".join(f"/{name}\n" for name in not_bids)
    return {DESCRIPTION: json_bytes(description), "README": _README.encode(), ".bidsignore": ignored.encode()}


def is_another_dataset(out: Path) -> bool:
    try:
        return os.path.lexists(out / DESCRIPTION) and read_object(out / DESCRIPTION)["GeneratedBy"][0]["Name"] != "ptrt"
    except (InputError, LookupError, TypeError):
        return True
