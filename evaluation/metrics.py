"""How close a synthetic volume is to the real one: pure functions of RAS-ordered (x, y, z) arrays.

MRI units are arbitrary, so the synthetic volume is first multiplied by the one least-squares gain that matches it to
the real one inside the brain, the real scan's non-zero voxels. SSIM is in per cent and PSNR in dB. A score with
nothing to measure, such as an empty middle slice, is NaN.
"""

import math
from functools import cached_property

import numpy as np
from skimage.metrics import structural_similarity

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.imaging.geometry import Box, bounding_box

FRAME = 192  # the paper's centre crop
WINDOW = 7  # scikit-image's default
REACH = WINDOW // 2
SLAB_VOXELS = 2**20  # SSIM holds some 16 temporaries of its input's size
MIN_SQUARED_ERROR = 1e-12  # equal images score 120 dB

Scores = dict[str, float]


def mid_slice_scores(synthetic: np.ndarray, real: np.ndarray) -> Scores:
    """The paper's view alone, `mid_ssim` and `mid_psnr`: cheap enough for a training loop."""
    return Comparison(synthetic, real).mid_slice()


def image_scores(synthetic: np.ndarray, real: np.ndarray) -> Scores:
    """SSIM and PSNR as `mid_*`, `brain_*` and `z_gap_*`, and `detail`."""
    comparison = Comparison(synthetic, real)
    volume = comparison.volume()
    brain = {key: volume[key] for key in ("brain_ssim", "brain_psnr")}
    return comparison.mid_slice() | brain | comparison.z_gap() | comparison.detail()


def psnr(squared_error: float) -> float:
    """From the mean squared error of images that span 0 to 1."""
    return -10 * math.log10(max(squared_error, MIN_SQUARED_ERROR))


class Comparison:
    """Two volumes and an optional tumour mask, matched in gain.

    They are kept as (z, y, x), so that an axial slice is contiguous, and cropped to where either is non-zero. SSIM is
    exactly 1 between two empty windows, so the crop changes no score.
    """

    def __init__(self, synthetic: np.ndarray, real: np.ndarray, tumour: np.ndarray | None = None) -> None:
        if synthetic.shape != real.shape or (tumour is not None and tumour.shape != real.shape):
            raise InputError("the volumes differ in shape; resample them to one grid")
        if real.ndim != 3 or min(real.shape) < WINDOW:
            raise InputError(f"SSIM needs a volume of {WINDOW} voxels or more a side, not {real.shape}")
        brain = real.T != 0
        if not brain.any():
            raise InputError("the real scan is all zero")
        self.shape = brain.shape
        self.box = bounding_box(brain | (synthetic.T != 0), 2 * REACH)
        self.brain = np.ascontiguousarray(brain[self.box])
        self.tumour = np.zeros_like(self.brain) if tumour is None else (tumour.T[self.box] != 0) & self.brain
        self.synthetic, self.real = (np.array(v.T[self.box], np.float32, order="C") for v in (synthetic, real))
        for name, volume in ("synthetic", self.synthetic), ("real", self.real):
            if not np.isfinite(volume).all():
                raise InputError(f"the {name} scan holds NaN or infinite voxels; set them to 0")
        inside = self.synthetic[self.brain].astype(np.float64)
        if not inside.any():
            raise InputError("the synthetic scan is all zero inside the real brain")
        self.gain = float((inside * self.real[self.brain]).sum() / np.square(inside).sum())
        self.synthetic *= np.float32(self.gain)

    def scores(self) -> Scores:
        """Everything that `ptrt eval` reports for one pair."""
        return self.mid_slice() | self.regions_2d() | self.volume() | self.z_gap() | self.detail()

    @cached_property
    def white(self) -> float:
        """The intensity that counts as 1 in 3D."""
        white = float(np.percentile(self.real[self.brain], 99.9))
        if white <= 0:
            raise InputError("the real scan is negative nearly everywhere; give a magnitude image")
        return white

    @property
    def middle(self) -> int:
        """The uncropped volume's middle slice, as an index of the crop, which it may miss."""
        return self.shape[0] // 2 - self.box[0].start

    @property
    def tumour_slice(self) -> int:
        """The slice with the most tumour. The middle one often has none."""
        return int(np.count_nonzero(self.tumour, axis=(1, 2)).argmax())

    def scaled(self, where: int | slice | Box, white: float) -> tuple[np.ndarray, np.ndarray]:
        """Part of the synthetic and of the real volume, from 0 to 1."""
        synthetic, real = (np.clip(v[where] / np.float32(white), 0, 1) for v in (self.synthetic, self.real))
        return synthetic, real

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
                ssim, error = _maps(*self.scaled(z, peak))
                scores |= _named(name, float(ssim[mask[z]].mean()), float(error[mask[z]].mean()))
            else:
                scores |= _named(name)
        return scores

    def volume(self) -> Scores:
        """3D windows over the whole volume, the brain and the tumour, a slab at a time to bound memory."""
        masks = {"brain": self.brain, "tumour": self.tumour}
        sums = {name: np.zeros(2) for name in masks}
        ssim_lost = error_sum = 0.0
        depth, thickness = len(self.real), max(SLAB_VOXELS // self.real[0].size, WINDOW)
        for start in range(0, depth, thickness):
            stop = min(start + thickness, depth)
            low = max(min(start - REACH, depth - WINDOW), 0)
            maps = _maps(*self.scaled(slice(low, stop + REACH), self.white))
            ssim, error = (whole[start - low : stop - low] for whole in maps)
            for name, mask in masks.items():
                sums[name] += [values[mask[start:stop]].sum(dtype=np.float64) for values in (ssim, error)]
            # scikit-image's mean leaves out the rim, where windows overhang.
            interior = ssim[max(REACH - start, 0) : max(depth - REACH - start, 0), REACH:-REACH, REACH:-REACH]
            ssim_lost += interior.size - float(interior.sum(dtype=np.float64))
            error_sum += float(error.sum(dtype=np.float64))
        scores = _named("volume", 1 - ssim_lost / _windows(self.shape), error_sum / math.prod(self.shape))
        for name, mask in masks.items():
            count = np.count_nonzero(mask)
            scores |= _named(name, *(sums[name] / count)) if count else _named(name)
        return scores

    def z_gap(self) -> Scores:
        """How alike neighbouring slices are, synthetic minus real. This SSIM is a fraction, as the paper gives it."""
        area = np.count_nonzero(self.brain, axis=(1, 2))
        gaps = []
        for z in np.flatnonzero(area[:-1] > area.max() / 4):
            synthetic, real = (_frame_scores(*map(self._framed, v)) for v in self.scaled(slice(z, z + 2), self.white))
            gaps.append((synthetic[0] - real[0], psnr(synthetic[1]) - psnr(real[1])))
        ssim, decibels = np.mean(gaps, axis=0) if gaps else (math.nan, math.nan)
        return {"z_gap_ssim": float(ssim), "z_gap_psnr": float(decibels)}

    def detail(self) -> Scores:
        """Mean in-plane gradient, synthetic over real, 3 voxels clear of the brain's edge. Low is blur."""
        inside = _eroded(self.brain, 3)[:, 1:-1, 1:-1]
        totals = np.zeros(2)
        for z in np.flatnonzero(inside.any(axis=(1, 2))):
            for index, image in enumerate(self.scaled(int(z), self.white)):
                squared = np.square(image[2:, 1:-1] - image[:-2, 1:-1]) + np.square(image[1:-1, 2:] - image[1:-1, :-2])
                totals[index] += np.sqrt(squared[inside[z]]).sum()
        return {"detail": float(totals[0] / totals[1]) if totals[1] else math.nan}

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


def _maps(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """SSIM and squared error at each voxel."""
    return structural_similarity(a, b, win_size=WINDOW, data_range=1, full=True)[1], np.square(a - b)


def _windows(shape: tuple[int, ...]) -> int:
    return math.prod(side - 2 * REACH for side in shape)


def _frame_scores(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Mean SSIM and mean squared error of two whole images, computed only where they are not both empty."""
    filled = (a != 0) | (b != 0)
    if not filled.any():
        return 1.0, 0.0
    box = bounding_box(filled, 2 * REACH)
    ssim, error = _maps(a[box], b[box])
    lost = _windows(ssim.shape) - float(ssim[REACH:-REACH, REACH:-REACH].sum(dtype=np.float64))
    return 1 - lost / _windows(a.shape), float(error.sum(dtype=np.float64)) / a.size


def _eroded(mask: np.ndarray, steps: int) -> np.ndarray:
    """SciPy's `binary_erosion` with its default cross, in a fraction of its time."""
    for _ in range(steps):
        core = mask[1:-1, 1:-1, 1:-1] & mask[2:, 1:-1, 1:-1] & mask[:-2, 1:-1, 1:-1]
        core &= mask[1:-1, 2:, 1:-1] & mask[1:-1, :-2, 1:-1] & mask[1:-1, 1:-1, 2:] & mask[1:-1, 1:-1, :-2]
        mask = np.pad(core, 1)
    return mask
