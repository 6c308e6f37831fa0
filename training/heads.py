"""Adding raw heads to the bundled model's training set: `python -m ptrt.training.heads DATA OUT`.

DATA has train/, val/ and other/, which are linked into OUT, and heads/, whose scans still have their skulls.
"""

from pathlib import Path

import nibabel as nib
import numpy as np
import typer

from ptrt.runtime.catalogue.exams import read_real_exam
from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.errors import as_exit_status
from ptrt.runtime.core.tasks import UNENHANCED
from ptrt.training.extractor.labels import strip_skull
from ptrt.training.subjects import ANY_NETWORK

HELD_OUT = ("IXI162", "IXI239", "IXI260", "IXI353", "IXI443", "IXI546")
ENHANCED = ("patient01-study2", "patient03-study2", "patient04-study1", "patient19-study2")
"""Exams whose T1 has a bright choroid plexus and sinuses, though its name says nothing of an agent."""


def add_healthy(folder: Path, out: Path) -> None:
    """Strip the T1. Its empty label file says that it has no lesion."""
    head = nib.Nifti1Image.from_filename(folder / f"{folder.name}_t1.nii.gz")
    voxels = head.get_fdata(dtype=np.float32)
    brain = np.maximum(voxels, 1) * strip_skull(voxels, head.affine, threads=1)
    _save(out / folder.name, {"t1": brain, "seg": np.zeros_like(brain)}, head.affine)


def add_exam(folder: Path, out: Path) -> None:
    """Register every contrast onto the FLAIR, and cut each to the FLAIR's brain mask."""
    scans = {kind: path for kind in UNENHANCED if (path := folder / f"{folder.name}_{kind}.nii.gz").exists()}
    masks: dict[str, Path | None] = {kind: folder / f"{folder.name}_{kind}_brain_mask.nii.gz" for kind in scans}
    real = read_real_exam(Subject(folder.name, scans, masks=masks), ANY_NETWORK, onto="flair").complete()
    volumes = {kind: real.stripped(kind).voxels for kind in scans}
    if folder.name.endswith(ENHANCED):
        volumes["t1c"] = volumes.pop("t1")
    _save(out / folder.name, volumes, real.first.affine)


def _save(folder: Path, volumes: dict[str, np.ndarray], affine: np.ndarray) -> None:
    folder.mkdir(parents=True)
    for kind, volume in volumes.items():
        nib.save(nib.Nifti1Image(volume.astype(np.float32), affine), folder / f"{folder.name}_{kind}.nii.gz")


def main(data: Path, out: Path) -> None:
    for part in ("train", "val"):
        (out / part).mkdir(parents=True)
        for subject in (data / part).iterdir():
            (out / part / subject.name).symlink_to(subject.resolve())
    (out / "other").symlink_to((data / "other").resolve())
    for folder in sorted((data / "heads").iterdir(), reverse=True):
        if folder.name.startswith("IXI"):
            add_healthy(folder, out / ("healthy" if folder.name.startswith(HELD_OUT) else "train"))
        else:
            add_exam(folder, out / "train")


if __name__ == "__main__":
    with as_exit_status():
        typer.run(main)
