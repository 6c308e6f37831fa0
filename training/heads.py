"""Adding raw heads to the bundled model's training set: `python -m ptrt.training.heads DATA OUT`.

DATA has train/, val/ and other/, which are linked into OUT, and heads/, whose scans still have their skulls.
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np

from ptrt.runtime.core.errors import require
from ptrt.training.extractor.labels import strip_skull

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
    itk = require("SimpleITK", "train", "registering the training heads")

    def read(kind: str) -> object:
        return itk.ReadImage(folder / f"{folder.name}_{kind}.nii.gz", itk.sitkFloat32)

    def array(image: object) -> np.ndarray:
        return itk.GetArrayFromImage(image).T

    flair, mask = read("flair"), read("flair_brain_mask")
    volumes, inside = {"flair": array(flair)}, array(mask) > 0
    for kind in ("t1", "t2"):
        if not (folder / f"{folder.name}_{kind}.nii.gz").exists():
            continue
        scan = read(kind)
        method = itk.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(48)
        method.SetMetricFixedMask(itk.BinaryDilate(itk.Greater(mask, 0), (4, 4, 1)))
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(0.1, seed=1)
        method.SetInterpolator(itk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(1.0, 1e-3, 100, gradientMagnitudeTolerance=1e-8)
        method.SetOptimizerScalesFromPhysicalShift()
        method.SetShrinkFactorsPerLevel([2, 1])
        method.SetSmoothingSigmasPerLevel([2, 0])
        start = itk.CenteredTransformInitializer(mask, read(f"{kind}_brain_mask"), itk.Euler3DTransform())
        method.SetInitialTransform(start)
        moved = array(itk.Resample(scan, flair, method.Execute(flair, scan), itk.sitkBSpline, np.nan))
        volumes["t1c" if kind == "t1" and folder.name.endswith(ENHANCED) else kind] = np.nan_to_num(moved)
        inside &= np.isfinite(moved)
    affine = nib.Nifti1Image.from_filename(folder / f"{folder.name}_flair.nii.gz").affine
    _save(out / folder.name, {kind: np.maximum(volume, 1) * inside for kind, volume in volumes.items()}, affine)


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
    main(*map(Path, sys.argv[1:3]))
