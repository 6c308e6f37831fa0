"""Moving one brain rigidly onto another, with SimpleITK."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as itk
from nibabel.affines import apply_affine, from_matvec

from ptrt.runtime.imaging.brain import Brain
from ptrt.runtime.imaging.geometry import axial_view, box_affine
from ptrt.runtime.imaging.intensity import brain_levels
from ptrt.runtime.imaging.scan import Scan

MARGIN_MM = 16
OUTLINE_MM = 4.2
TRIAL_TURN = np.radians(11)


class Level(NamedTuple):
    voxel_mm: float
    samples: int
    first_step_mm: float
    last_step_mm: float
    tissue_only: bool
    """The outline guides a rough start. But two masks differ, so only what both show may decide the end."""


COARSE, MIDDLE, FINE = (
    Level(5, 6000, 4, 0.3, False),
    Level(3, 7000, 2.5, 0.1, True),
    Level(1.5, 20_000, 0.4, 0.03, True),
)
SCOUT = MIDDLE._replace(samples=2500, first_step_mm=4, last_step_mm=0.5)


@dataclass(frozen=True)
class Volume:
    """A brain in the world, at each level's resolution."""

    name: str
    brain: Brain
    box_affine: np.ndarray
    margins: list[tuple[int, int]]
    """Of empty space around the box, which is evidence only where the scanner looked."""

    @classmethod
    def of(cls, scan: Scan, brain: Brain) -> "Volume":
        field = axial_view(scan.voxels, scan.affine).shape
        wanted = np.ceil(MARGIN_MM / brain.spacing - 1e-3).astype(int)
        margins = [
            (min(n, side.start), min(n, end - side.stop)) for n, side, end in zip(wanted, brain.box, field, strict=True)
        ]
        return cls(scan.name, brain, _settled(box_affine(scan.affine, scan.voxels.shape, brain.box)), margins)

    def mirrored(self) -> "Volume":
        flip = from_matvec(np.diag([-1, 1, 1]), [self.brain.mask.shape[2] - 1, 0, 0])
        return replace(self, box_affine=self.box_affine @ flip)

    @cached_property
    def levels(self) -> dict[float, tuple[Any, Any]]:
        """Small voxels are merged slice by slice, since copies of a fine scan would fill the memory."""
        brain, factors = self.brain, _factors(self.brain.spacing, self.brain.mask.shape, FINE)
        counts, margins = brain.mask.shape // factors, np.array(self.margins) // factors[:, None]
        volumes = np.zeros((2, *(counts + margins.sum(axis=1))), np.float32)
        inner = volumes[(slice(None), *map(slice, margins[:, 0], margins[:, 0] + counts))]
        for z in range(counts[0]):
            part = slice(z * factors[0], (z + 1) * factors[0])
            scores = ((brain.values(part) - brain.levels.mean) / np.float32(brain.levels.deviation)).clip(-3, 3)
            both = np.stack([scores * brain.mask[part], brain.mask[part]]) / np.float32(factors.prod())
            for dz, dy, dx in np.ndindex(*factors):
                inner[:, z] += both[:, dz, dy :: factors[1], dx :: factors[2]][:, : counts[1], : counts[2]]
        corner = (factors - 1) / 2 - margins[:, 0] * factors
        affine = self.box_affine @ from_matvec(np.diag(factors[::-1]), corner[::-1])
        values, mask = (_image(volume, affine) for volume in volumes)
        del volumes, inner
        return {level.voxel_mm: _coarsened(values, mask, level) for level in (COARSE, MIDDLE, FINE)}

    def points(self) -> np.ndarray:
        """Some places in the brain, in millimetres."""
        return apply_affine(self.box_affine, self.brain.places()[:, ::-1])


def _settled(affine: np.ndarray) -> np.ndarray:
    """Rounded to about 0.01 mm. Two converters' headers differ in their last digits, and so would the search's path."""
    return from_matvec(np.round(affine[:3, :3] * 2**13) / 2**13, np.round(affine[:3, 3] * 2**6) / 2**6)


def find_transform(fixed: Volume, moving: Volume, threads: int = 1, *, widely: bool = False) -> np.ndarray | None:
    """The 4 x 4 matrix that takes a place in the fixed scan to the same anatomy in the moving one. It repeats.

    `widely` takes longer: it ignores the outlines, which may mislead, and starts from several turns.
    None means that they share too little of the brain.
    """
    centre = fixed.points().mean(axis=0)
    # Headers are right if the patient lay still, and the centres if both scans cover the brain.
    as_it_lies, centred, unturned = np.zeros(3), moving.points().mean(axis=0) - centre, np.zeros(3)
    trials = [
        (unturned, as_it_lies, [MIDDLE]),
        *((unturned, shift, [COARSE, MIDDLE]) for shift in (as_it_lies, centred)),
    ]
    if widely:
        turns = TRIAL_TURN * np.concatenate([np.eye(3), -np.eye(3)])
        trials = [(turn, shift, [SCOUT]) for turn in turns for shift in (as_it_lies, centred)]
    _ = fixed.levels, moving.levels  # made once, before the threads want them
    starts = [itk.Euler3DTransform(centre, *turn, shift) for turn, shift, _ in trials]
    with ThreadPoolExecutor(threads) as pool:
        costs = list(pool.map(lambda start, trial: _refine(fixed, moving, start, *trial[2]), starts, trials))
    transform = starts[int(np.argmin(costs))]
    if not np.isfinite(_refine(fixed, moving, transform, *[MIDDLE] * widely, FINE)):
        return None
    turn = np.reshape(transform.GetMatrix(), (3, 3))
    return from_matvec(turn, np.array(transform.GetTranslation()) + centre - turn @ centre)


def _refine(fixed: Volume, moving: Volume, transform: Any, *levels: Level) -> float:
    """Improve the transform in place, and return the mutual information, negated and weighed by the overlap."""
    for level in levels:
        (still, still_mask), (moved, moved_mask) = fixed.levels[level.voxel_mm], moving.levels[level.voxel_mm]
        if level is FINE:  # at the outline, tissue is blurred with whatever each scan shows beyond it
            radii = [int(OUTLINE_MM / mm) for mm in still.GetSpacing()]
            still_mask = itk.BinaryErode(still_mask, radii, itk.sitkCross)
        method, share = itk.ImageRegistrationMethod(), 1.0
        method.SetNumberOfThreads(1)  # sums in another order would give another answer
        method.SetNumberOfWorkUnits(1)
        method.SetMetricAsMattesMutualInformation(32)
        if level.tissue_only:
            method.SetMetricFixedMask(still_mask)
            method.SetMetricMovingMask(moved_mask)
            share = float(np.mean(itk.GetArrayViewFromImage(still_mask)))
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(min(1.0, level.samples / max(1, share * still.GetNumberOfPixels())), seed=1)
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInterpolator(itk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(level.first_step_mm, level.last_step_mm, 80, 0.65, 1e-9)
        method.SetOptimizerScales([60.0**2] * 3 + [1.0] * 3)  # a radian moves the cortex about 60 mm
        method.SetInitialTransform(transform, inPlace=True)
        try:
            method.Execute(still, moved)
        except RuntimeError:  # no sample lies in both
            return np.inf
    # A sliver of overlap can match well by chance.
    wanted = min(level.samples, share * still.GetNumberOfPixels())
    return float(method.GetMetricValue() * (method.GetMetricNumberOfValidPoints() / wanted) ** 2)


def moved_by(transform: np.ndarray, fixed: Volume) -> np.ndarray:
    """How far it takes some places in the brain, in millimetres."""
    points = fixed.points()
    return np.linalg.norm(apply_affine(transform, points) - points, axis=1)


def resampled(brain: Brain, affine: np.ndarray, first: Scan, onto: Brain, threads: int = 1) -> Brain:
    """What a brain shows of `onto`, on the first scan's voxels. `affine` places its box in that scan's world."""
    onto_affine = _settled(box_affine(first.affine, first.voxels.shape, onto.box))
    reference = _image(np.zeros(onto.mask.shape, np.uint8), onto_affine)
    # Around the median, tissue fades to typical tissue at the mask's edge, and not to black.
    values = _image((brain.values() - np.float32(brain.levels.median)) * brain.mask, affine)
    # Voxels that are much finer than the fixed ones are averaged first, as the scanner would have.
    extents = np.abs(np.linalg.solve(affine[:3, :3], onto_affine[:3, :3])).max(axis=1)
    if (radii := ((extents - 0.5) // 2).clip(min=0).astype(int)).any():
        values = itk.Mean(values, radii.tolist())

    def sampled(image: Any, interpolator: int) -> np.ndarray:
        resampler = itk.ResampleImageFilter()
        resampler.SetNumberOfThreads(threads)
        resampler.SetReferenceImage(reference)
        resampler.SetInterpolator(interpolator)
        return itk.GetArrayFromImage(resampler.Execute(image))

    voxels = sampled(values, itk.sitkBSpline2)
    del values
    voxels += np.float32(brain.levels.median)
    inside = sampled(_image(brain.mask.view(np.uint8), affine), itk.sitkNearestNeighbor).view(bool) & onto.mask
    return replace(onto, voxels=voxels, mask=inside, levels=brain_levels(voxels, inside), stripped=brain.stripped)


def _coarsened(values: Any, mask: Any, level: Level) -> tuple[Any, Any]:
    """The image and the mask of its voxels that lie wholly in tissue."""
    if level is not FINE:
        factors = _factors(np.array(values.GetSpacing()), values.GetSize(), level).tolist()
        values, mask = itk.BinShrink(values, factors), itk.BinShrink(mask, factors)
    # Without a step at the outline, nothing pulls a scan towards its own mask's edge.
    return values if level.tissue_only else values + 4 * mask, mask > 0.9


def _factors(spacing: np.ndarray, shape: tuple[int, ...], level: Level) -> np.ndarray:
    """How many voxels make one of the level's, along each axis."""
    return np.round(level.voxel_mm / spacing - 0.01).astype(int).clip(1, (np.array(shape) // 4).clip(min=1))


def _image(voxels: np.ndarray, affine: np.ndarray) -> Any:
    image, spacing = itk.GetImageFromArray(voxels), np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image
