"""Heads, stripped brains and tumours at 2 mm, each with its distance from the brain's surface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.extractor.inputs import OUTLINE_MM
from ptrt.runtime.imaging.foreground import fill_holes
from ptrt.runtime.imaging.geometry import axial_spacing, axial_view, bounding_box, resample
from ptrt.training.extractor.labels import strip_skull

CONTRASTS = ("t1", "t2", "flair", "t1ce")
MARGIN = 12  # cells around a stripped brain, where a skull can be drawn


@dataclass(frozen=True)
class Anatomy:
    volume: Tensor
    """[1, 2, z, y, x]: brightness, which is 1 at the brain's median, and millimetres inside the brain's surface."""
    centre: Tensor
    surface: Tensor
    """Cells on the brain's surface, as [n, 3] indices."""
    values: Tensor
    """A sample of the brain's brightness."""
    oriented: bool = True


@dataclass(frozen=True)
class Collection:
    heads: list[list[Anatomy]]
    """One list for each contrast."""
    brains: list[Anatomy]
    shapes: list[Anatomy]
    tumours: list[Tensor]
    """[1, 2, z, y, x]: brightness and opacity."""


class Head(NamedTuple):
    contrast: str
    image: nib.Nifti1Image
    mask: np.ndarray


def at_2_mm(voxels: np.ndarray, affine: np.ndarray) -> np.ndarray:
    volume = axial_view(voxels, affine)
    shape = np.round(axial_spacing(affine) * volume.shape / OUTLINE_MM).astype(int)
    return resample(np.ascontiguousarray(volume, np.float32), tuple(shape)).clip(0)


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    image = nib.Nifti1Image.from_filename(path)
    return np.asarray(image.dataobj), image.affine


def anatomy(image: np.ndarray, share: np.ndarray, oriented: bool = True) -> Anatomy:
    """`share` is the brain's part of each cell, which places the surface between cells."""
    mask = share > 0.5
    cells = np.where(mask, ndimage.distance_transform_edt(mask) - 0.5, 0.5 - ndimage.distance_transform_edt(~mask))
    depth = OUTLINE_MM * np.where(np.abs(cells) < 0.6, share.clip(0, 1) - 0.5, cells)
    image = image / np.median(image[mask])
    return Anatomy(
        torch.tensor(np.stack([image, depth])[None], dtype=torch.float32),
        torch.tensor(np.argwhere(mask).mean(axis=0), dtype=torch.float32),
        torch.tensor(np.argwhere(np.abs(cells) < 0.6)[::7], dtype=torch.float32),
        torch.tensor(image[mask][::199], dtype=torch.float32),
        oriented,
    )


def stripped(image: np.ndarray, share: np.ndarray, oriented: bool = True) -> Anatomy:
    """The tissue is continued outward, so that a new edge can be cut without darkening it."""
    box = bounding_box(share > 0.5, 1)
    image, share = np.pad(image[box], MARGIN), np.pad(share[box], MARGIN)
    share = np.where(ndimage.binary_erosion(fill_holes(share > 0.5)), 1, share)
    around = ndimage.uniform_filter(image, 5) / ndimage.uniform_filter(share, 5).clip(1e-3)
    return anatomy(np.where(share > 0.3, image / share.clip(0.3), around).clip(0), share, oriented)


def shape(random: np.random.Generator) -> Anatomy:
    """A folded ellipsoid. It has no up or front, so the surveyor learns to say when it cannot tell."""
    axes = np.array([56, 76, 62]) * random.uniform(0.85, 1.15, 3)
    places = (np.indices((72, 92, 76)).T - [35.5, 45.5, 37.5]) * OUTLINE_MM
    radius = np.linalg.norm(places / axes, axis=-1).T
    folds = ndimage.gaussian_filter(random.standard_normal(radius.shape), random.uniform(1.2, 3))
    layers = np.digitize(radius + random.uniform(0.05, 0.2) * folds / folds.std(), [random.uniform(0.6, 0.85), 1])
    for tissue in (2, 2, 3):
        blob = np.linalg.norm((places - random.normal(0, 12, 3)) / random.uniform(5, 25, 3), axis=-1).T
        layers[blob < 1] = tissue
    share = (0.5 + (1 - radius) * axes.mean() / OUTLINE_MM).clip(0, 1)
    values = np.array([1, random.uniform(0.6, 1.5), random.choice([0.25, 2.5]), random.uniform(0.4, 2.2)])
    return stripped(ndimage.gaussian_filter(values[layers], 0.5) * share, share, oriented=False)


def tumour(brain: np.ndarray, labels: np.ndarray) -> Tensor:
    opacity = (2 * ndimage.gaussian_filter(labels, 1.5)).clip(0, 1) * ndimage.binary_erosion(brain > 0.05 * brain.max())
    box = bounding_box(opacity > 0.05, 1)
    brightness = brain / np.median(brain[brain > 0.05 * brain.max()])
    return torch.tensor(np.stack([brightness[box], opacity[box]])[None], dtype=torch.float32)


def labelled_heads(folder: Path, is_wanted: Callable[[str], bool]) -> Iterator[Head]:
    paths = [(kind, path) for kind in CONTRASTS for path in sorted(folder.glob(f"*/*_{kind}.nii.gz"))]
    if not (paths := [(kind, path) for kind, path in paths if is_wanted(path.name)]):
        raise InputError(f"{folder}: holds no SUBJECT/SUBJECT_t1.nii.gz or such to use; check it and --hold-out")
    for kind, path in paths:
        if (mask := path.with_name(path.name.replace(".nii", "_brain_mask.nii"))).exists():
            inside = _read(mask)[0] > 0
        elif kind == "t1":
            inside = strip_skull(*_read(path), threads=1)
        else:
            raise InputError(f"{path}: has no mask, and deepbet labels only T1; add {mask.name}")
        yield Head(kind, nib.Nifti1Image.from_filename(path), inside)


def collect(heads: Path, brains: Path, held_out: list[str]) -> Collection:
    """One contrast of each stripped subject is enough: the subjects take turns."""
    by_contrast: dict[str, list[Anatomy]] = {}
    for kind, head, mask in labelled_heads(heads, lambda subject: not any(name in subject for name in held_out)):
        image, share = (at_2_mm(voxels, head.affine) for voxels in (np.asarray(head.dataobj), mask))
        by_contrast.setdefault(kind, []).append(anatomy(image, share))
    clean, tumours = [], []
    for index, labels in enumerate(sorted(brains.glob("*/*_seg.nii.gz"))):
        voxels, affine = _read(labels.with_name(labels.name.replace("_seg", f"_{CONTRASTS[index % len(CONTRASTS)]}")))
        image, share, lesion = (at_2_mm(array, affine) for array in (voxels, voxels > 0, _read(labels)[0] > 0))
        clean.append(stripped(image, share))
        tumours.append(tumour(image, lesion))
    if not clean:
        raise InputError(f"{brains}: holds no SUBJECT/SUBJECT_seg.nii.gz; give a folder of BraTS subjects")
    random = np.random.default_rng(0)
    return Collection(list(by_contrast.values()), clean, [shape(random) for _ in range(16)], tumours)
