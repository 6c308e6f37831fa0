"""Reading a pair's files as RAS arrays on one grid."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel import orientations

from ptrt.evaluation.labels import tissues
from ptrt.evaluation.metrics import Comparison
from ptrt.evaluation.pairing import Pair
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.volumes import read_scan

GRID_TOLERANCE = 1e-3  # on each entry of the affine, in millimetres


@dataclass(frozen=True)
class Volume:
    path: Path
    voxels: np.ndarray
    """In the axis order and directions nearest to RAS."""
    affine: np.ndarray

    @property
    def spacing(self) -> list[float]:
        return np.linalg.norm(self.affine[:3, :3], axis=0).tolist()


@dataclass(frozen=True)
class Numbering:
    """How each side numbers its labels: a key of `labels.NUMBERINGS`."""

    real: str = "brats"
    synthetic: str = "brats"


def read_volume(path: Path, like: Volume | None = None) -> Volume:
    """Axes are swapped and flipped, but nothing is resampled: a grid other than that of `like` is refused."""
    scan = read_scan(path)
    turn = orientations.io_orientation(scan.affine)
    affine = scan.affine @ orientations.inv_ornt_aff(turn, scan.voxels.shape)
    volume = Volume(path, orientations.apply_orientation(scan.voxels, turn), affine)
    if like is not None and (difference := _grid_difference(volume, like)):
        raise InputError(f"{path}: not on the grid of {like.path} ({difference}); resample it to that grid")
    return volume


def read_scans(pair: Pair) -> tuple[Comparison, Volume, list[str]]:
    """The matched scans, the real one as read, and notes. Unusable labels cost only the tumour scores."""
    real = read_volume(pair.real.path)
    synthetic = read_volume(pair.synthetic.path, like=real)
    tumour, notes = None, []
    if len(pair.companions) > 1:
        notes.append(f"no tumour scores: subject {pair.subject} has {len(pair.companions)} real label maps; keep one")
    elif pair.companions:
        try:
            tumour = read_volume(pair.companions[0].path, like=real).voxels > 0
        except InputError as error:
            notes.append(f"no tumour scores: {error}")
    return Comparison(synthetic.voxels, real.voxels, tumour), real, notes


def read_labels(pair: Pair, numbering: Numbering) -> tuple[np.ndarray, np.ndarray, Volume]:
    """The predicted and the real tissues, and the real map as read."""
    real = read_volume(pair.real.path)
    predicted = read_volume(pair.synthetic.path, like=real)
    return (
        tissues(predicted.voxels, numbering.synthetic, str(predicted.path)),
        tissues(real.voxels, numbering.real, str(real.path)),
        real,
    )


def _grid_difference(volume: Volume, other: Volume) -> str | None:
    if volume.voxels.shape != other.voxels.shape:
        return " against ".join("x".join(map(str, v.voxels.shape)) for v in (volume, other)) + " voxels"
    if not np.allclose(volume.affine, other.affine, atol=GRID_TOLERANCE):
        return f"their affines differ by up to {np.abs(volume.affine - other.affine).max():.3g} mm"
    return None
