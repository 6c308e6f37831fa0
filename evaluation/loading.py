"""Reading a pair's files as RAS arrays on one grid."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nibabel import orientations

from ptrt.evaluation.labels import tissues
from ptrt.evaluation.pairing import Pair
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.scan import Scan, same_grid


@dataclass(frozen=True)
class Numbering:
    """How each side numbers its labels: a key of `labels.NUMBERINGS`."""

    real: str = "brats"
    synthetic: str = "brats"


def in_ras(scan: Scan, like: Scan | None = None) -> Scan:
    """Axes are swapped and flipped, but nothing is resampled: a grid other than that of `like` is refused."""
    turn = orientations.io_orientation(scan.affine)
    affine = scan.affine @ orientations.inv_ornt_aff(turn, scan.voxels.shape)
    scan = replace(scan, voxels=orientations.apply_orientation(scan.voxels, turn), affine=affine)
    if like is not None and not same_grid(scan, like):
        difference = _grid_difference(scan, like)
        raise InputError(f"{scan.name}: not on the grid of {like.name} ({difference}); resample it to that grid")
    return scan


def read_volume(path: Path, like: Scan | None = None) -> Scan:
    return in_ras(read_scan(path), like)


def read_labels(pair: Pair, numbering: Numbering) -> tuple[np.ndarray, np.ndarray, Scan]:
    """The predicted and the real tissues, and the real map as read."""
    real = read_volume(pair.real.path)
    predicted = read_volume(pair.synthetic.path, like=real)
    return (
        tissues(predicted.voxels, numbering.synthetic, predicted.name),
        tissues(real.voxels, numbering.real, real.name),
        real,
    )


def _grid_difference(scan: Scan, other: Scan) -> str:
    if scan.voxels.shape != other.voxels.shape:
        return " against ".join("x".join(map(str, v.voxels.shape)) for v in (scan, other)) + " voxels"
    return f"their affines differ by up to {np.abs(scan.affine - other.affine).max():.3g} mm"
