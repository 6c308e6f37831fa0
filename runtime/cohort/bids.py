"""BIDS: its names, and the files that make an output folder a derivative dataset."""

import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ptrt.runtime.core.files import json_bytes
from ptrt.runtime.formats.names import scan_stem
from ptrt.runtime.synthesis import Synthesis

SUFFIXES = {"t1": "T1w", "t2": "T2w", "flair": "FLAIR"}
DESCRIPTION = "dataset_description.json"
NAME = re.compile(r"sub-[a-zA-Z0-9+]+(?:_[a-z]+-[a-zA-Z0-9+]+)*_[a-zA-Z0-9]+")

_README = """\
Synthetic brain MRI made by ptrt. These are a model's estimates, not acquired scans: for research, not for diagnosis.
Each sidecar names its source scan and model. summary.html shows every scan, with doubtful cases first.
"""


def is_dataset(root: Path) -> bool:
    return any(root.glob("sub-*/anat")) or any(root.glob("sub-*/ses-*/anat"))


def entities(path: Path) -> dict[str, str]:
    """In the name's order."""
    return dict(part.split("-", 1) for part in scan_stem(path).split("_")[:-1] if "-" in part)


def suffix(path: Path) -> str:
    return scan_stem(path).rpartition("_")[2]


def session(path: Path) -> str:
    """The scans that stand in for each other: those of one visit, in one space."""
    return "_".join(f"{key}-{value}" for key, value in entities(path).items() if key in ("sub", "ses", "space"))


def derived_name(source: Path, target: str, description: str = "synth") -> str:
    kept = (f"{key}-{value}" for key, value in entities(source).items() if key != "desc")
    return f"{'_'.join(kept)}_desc-{description}_{SUFFIXES[target]}.nii.gz"


def sidecar_name(image: str) -> str:
    return image.removesuffix(".nii.gz") + ".json"


def sidecar(source: Path, result: Synthesis, *, deviation: bool) -> bytes:
    """Nothing is copied from the source's sidecar: its sequence is not this image's, and it may name the patient."""
    made = f"synthetic {SUFFIXES[result.target]} from {SUFFIXES[result.source]}"
    uri, named = f"bids:source:{source.as_posix()}", entities(source)
    content: dict[str, Any] = {
        "Description": f"{'Standard deviation of a' if deviation else 'A'} {made}, made by ptrt. Not for diagnosis.",
        "Sources": [uri],
        "SkullStripped": True,
        "Synthesis": {
            "ModelHash": result.model_hash,
            "Backend": result.backend,
            "Precision": result.precision,
            "Steps": result.steps,
            **({"Samples": result.samples, "Seed": result.seed} if result.samples else {}),
        },
    }
    if "space" in named:
        content["SpatialReference"] = uri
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
        return json.loads((out / DESCRIPTION).read_bytes())["GeneratedBy"][0]["Name"] != "ptrt"
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, ValueError, LookupError, TypeError):
        return True
