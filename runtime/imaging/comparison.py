"""How close a synthetic volume is to the real one: pure functions of RAS-ordered (x, y, z) arrays.

MRI units are arbitrary, so the synthetic volume is first multiplied by the one least-squares gain that matches it to
the real one inside the brain, the real scan's non-zero voxels. SSIM is in per cent and PSNR in dB. A score with
nothing to measure, such as an empty middle slice, is NaN.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.filters import REACH, WINDOW, eroded, ssim_map
from ptrt.runtime.imaging.geometry import Box, bounding_box

FRAME = 192  # the paper's centre crop
SLAB_VOXELS = 2**18  # few enough that SSIM's temporaries stay in the cache
MIN_SQUARED_ERROR = 1e-12  # equal images score 120 dB
DETAIL_MARGIN = 3

Scores = dict[str, float]


def plane_scores(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float]:
    """The mean SSIM and PSNR of pairs of a synthetic and a real [y, x] slice, each scored as a middle one is."""
    volumes = ([np.pad(plane.T[..., None], [(0, 0), (0, 0), (REACH, REACH)]) for plane in pair] for pair in pairs)
    scores = [list(Comparison(made, real).mid_slice().values()) for made, real in volumes if real.max() > 0]
    ssim, decibels = np.mean(scores, axis=0).tolist()
    return ssim, decibels


def psnr(squared_error: float) -> float:
    """From the mean squared error of images that span 0 to 1."""
    return -10 * math.log10(max(squared_error, MIN_SQUARED_ERROR))


def check_shapes(*volumes: np.ndarray | None) -> None:
    if len({volume.shape for volume in volumes if volume is not None}) > 1:
        raise InputError("the volumes differ in shape; resample them to one grid")


def fitted_gain(synthetic: np.ndarray, real: np.ndarray) -> float:
    """From the two scans' values inside the brain."""
    if not synthetic.any():
        raise InputError("the synthetic scan is all zero inside the real brain")
    return float(np.einsum("i,i", synthetic, real, dtype=float) / np.einsum("i,i", synthetic, synthetic, dtype=float))


def labelled(labels: np.ndarray) -> np.ndarray:
    """The half keeps an interpolated mask at its size."""
    return labels if labels.dtype == bool else labels > 0.5


class Comparison:
    """Two volumes and an optional tumour mask, matched in gain.

    They are kept as (z, y, x), so that an axial slice is contiguous, and cropped to where either is non-zero. SSIM is
    exactly 1 between two empty windows, so the crop changes no score.
    """

    def __init__(
        self, synthetic: np.ndarray, real: np.ndarray, tumour: np.ndarray | None = None, *, known: dict | None = None
    ) -> None:
        """Give all comparisons with one real scan the same `known`, and what depends on it alone is measured once."""
        check_shapes(synthetic, real, tumour)
        if real.ndim != 3 or min(real.shape) < WINDOW:
            raise InputError(f"SSIM needs a volume of {WINDOW} voxels or more a side, not {real.shape}")
        brain = real.T != 0
        if not brain.any():
            raise InputError("the real scan is all zero")
        self.shape, self._known = brain.shape, {} if known is None else known
        self.box = bounding_box(brain | (synthetic.T != 0), 2 * REACH)
        self.brain = np.ascontiguousarray(brain[self.box])
        self.tumour = np.zeros_like(self.brain) if tumour is None else labelled(tumour.T[self.box]) & self.brain
        self.synthetic, self.real = (np.array(v.T[self.box], np.float32, order="C") for v in (synthetic, real))
        for name, volume in ("synthetic", self.synthetic), ("real", self.real):
            if not np.isfinite(volume).all():
                raise InputError(f"the {name} scan holds NaN or infinite voxels; set them to 0")
        self.gain = fitted_gain(self.synthetic[self.brain], self.real[self.brain])
        self.synthetic *= np.float32(self.gain)

    def scores(self) -> Scores:
        """Every SSIM and PSNR that `ptrt eval` reports for one pair, and `detail`."""
        return self.mid_slice() | self.regions_2d() | self.volume() | self.z_gap() | self.detail()

    @cached_property
    def white(self) -> float:
        """The intensity that counts as 1 in 3D."""
        if "white" not in self._known:
            self._known["white"] = float(np.percentile(self.real[self.brain], 99.9))
        if self._known["white"] <= 0:
            raise InputError("the real scan is negative nearly everywhere; give a magnitude image")
        return self._known["white"]

    @cached_property
    def _unit(self) -> tuple[np.ndarray, np.ndarray]:
        return self.scaled(slice(None), self.white)

    @property
    def middle(self) -> int:
        """The uncropped volume's middle slice, as an index of the crop, which it may miss."""
        return self.shape[0] // 2 - self.box[0].start

    @property
    def tumour_slice(self) -> int:
        """The slice with the most tumour. The middle one often has none."""
        return int(_areas(self.tumour).argmax())

    def scaled(self, where: int | slice | Box, white: float) -> tuple[np.ndarray, np.ndarray]:
        """Part of the synthetic and of the real volume, from 0 to 1."""
        synthetic, real = (v[where] / np.float32(white) for v in (self.synthetic, self.real))
        return synthetic.clip(0, 1, out=synthetic), real.clip(0, 1, out=real)

    def mid_slice(self) -> Scores:
        """The middle slice in the paper's frame, scaled by the real slice's maximum. Background counts."""
        if not (peak := self._peak(self.middle)):
            return _named("mid")
        return _named("mid", *_frame_scores(*map(self._framed, self.scaled(self.middle, peak))))

    def regions_2d(self) -> Scores:
        """The brain in the middle slice, and the tumour in its own slice."""
        scores: Scores = {}
        for name, z, mask in ("mid_brain", self.middle, self.brain), ("slice_tumour", self.tumour_slice, self.tumour):
            if (peak := self._peak(z)) and mask[z].any():
                synthetic, real = self.scaled(z, peak)
                maps = ssim_map(_mirrored(synthetic), _mirrored(real)), np.square(synthetic - real)
                scores |= _named(name, *(values[mask[z]].mean() for values in maps))
            else:
                scores |= _named(name)
        return scores

    def volume(self) -> Scores:
        """3D windows over the whole volume, the brain and the tumour."""
        synthetic, real = map(_mirrored, self._unit)
        ssim, thickness = np.empty_like(self.real), max(SLAB_VOXELS // self.real[0].size, 1)
        for start in range(0, len(ssim), thickness):
            slab = slice(start, start + thickness + 2 * REACH)
            ssim[start : start + thickness] = ssim_map(synthetic[slab], real[slab])
        del synthetic, real
        error = np.square(np.subtract(*self._unit))
        # scikit-image's mean leaves out the rim, where windows overhang.
        whole = _mean_ssim(ssim[(slice(REACH, -REACH),) * 3], self.shape)
        scores = _named("volume", whole, error.sum(dtype=float) / math.prod(self.shape))
        for name, mask in ("brain", self.brain), ("tumour", self.tumour):
            scores |= _named(name, *(values[mask].mean(dtype=float) for values in (ssim, error) if mask.any()))
        return scores

    def z_gap(self) -> Scores:
        """How alike neighbouring slices are, synthetic minus real. This SSIM is a fraction, as the paper gives it."""
        area = _areas(self.brain)
        wide = np.flatnonzero(area[:-1] > area.max() / 4)

        def likeness(volume: np.ndarray) -> np.ndarray:
            pairs = (_frame_scores(self._framed(volume[z]), self._framed(volume[z + 1])) for z in wide)
            return np.mean([(ssim, psnr(error)) for ssim, error in pairs] or [(math.nan, math.nan)], axis=0)

        if "likeness" not in self._known:
            self._known["likeness"] = likeness(self._unit[1])
        ssim, decibels = (likeness(self._unit[0]) - self._known["likeness"]).tolist()
        return {"z_gap_ssim": ssim, "z_gap_psnr": decibels}

    def detail(self) -> Scores:
        """Mean in-plane gradient, synthetic over real, 3 voxels clear of the brain's edge. Low is blur."""
        inside = eroded(self.brain, DETAIL_MARGIN)[:, 1:-1, 1:-1]

        def gradient(volume: np.ndarray) -> float:
            total = 0.0
            for image, where in zip(volume, inside, strict=True):
                squared = np.square(image[2:, 1:-1] - image[:-2, 1:-1]) + np.square(image[1:-1, 2:] - image[1:-1, :-2])
                total += float(np.sqrt(squared[where]).sum())
            return total

        if "gradient" not in self._known:
            self._known["gradient"] = gradient(self._unit[1])
        return {"detail": gradient(self._unit[0]) / (self._known["gradient"] or math.nan)}

    def _peak(self, z: int) -> float:
        return max(float(self.real[z].max()), 0) if 0 <= z < len(self.real) else 0

    def _framed(self, image: np.ndarray) -> np.ndarray:
        """A cropped slice as it lies in the centre of the uncropped one, cut or padded to the frame."""
        frame, source, target = np.zeros((FRAME, FRAME), np.float32), [], []
        for side, kept in zip(self.shape[1:], self.box[1:], strict=True):
            corner = (side - FRAME) // 2
            start = max(corner, kept.start)
            stop = max(min(corner + FRAME, kept.stop), start)
            source.append(slice(start - kept.start, stop - kept.start))
            target.append(slice(start - corner, stop - corner))
        frame[tuple(target)] = image[tuple(source)]
        return frame


def _named(region: str, ssim: float = math.nan, squared_error: float = math.nan) -> Scores:
    return {f"{region}_ssim": 100 * float(ssim), f"{region}_psnr": psnr(squared_error)}


def _areas(mask: np.ndarray) -> np.ndarray:
    return np.array([np.count_nonzero(plane) for plane in mask])


def _mirrored(image: np.ndarray) -> np.ndarray:
    """Padded as scikit-image pads it, so that every voxel has a window."""
    return np.pad(image, REACH, "symmetric")


def _mean_ssim(ssim: np.ndarray, shape: tuple[int, ...]) -> float:
    """Over every whole window of an image of `shape`, where those that `ssim` lacks are empty and score 1."""
    return 1 - (ssim.size - float(ssim.sum(dtype=float))) / math.prod(side - 2 * REACH for side in shape)


def _frame_scores(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Mean SSIM and mean squared error of two whole images, computed only where they are not both empty."""
    filled = (a != 0) | (b != 0)
    if not filled.any():
        return 1.0, 0.0
    box = bounding_box(filled, 2 * REACH)
    return _mean_ssim(ssim_map(a[box], b[box]), a.shape), float(np.square(a[box] - b[box]).sum(dtype=float)) / a.size
