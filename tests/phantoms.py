"""Generated brains: folded tissue, ventricles and a lesion, drawn in each contrast."""

from functools import cache
from itertools import permutations, product

import nibabel as nib
import numpy as np
from scipy import ndimage

# Background, fluid, grey matter, white matter, lesion.
TISSUE_VALUES = {
    "t1": [0, 250, 650, 950, 550],
    "t1c": [0, 250, 700, 900, 1700],
    "t2": [0, 1900, 950, 650, 1500],
    "flair": [0, 200, 950, 720, 1500],
}


def tissue_map(seed, shape, spacing):
    rng = np.random.default_rng(seed)
    x, y, z = np.meshgrid(
        *[(np.arange(n) - (n - 1) / 2) * d for n, d in zip(shape, spacing, strict=True)], indexing="ij"
    )
    folds = ndimage.gaussian_filter(rng.standard_normal(shape), [3.5 / d for d in spacing])
    radius = np.sqrt((x / 58) ** 2 + (y / 72) ** 2 + (z / 52) ** 2)
    depth = radius + 0.13 * folds / folds.std()
    tissue = np.select([depth > 1.02, depth > 0.78], [1, 2], 3)
    tissue[((abs(x) - 9) / 6) ** 2 + (y / 26) ** 2 + (z / 14) ** 2 < 1] = 1
    at = rng.uniform(-22, 22, 3)
    tissue[(x - at[0]) ** 2 + (y - at[1]) ** 2 + (z - at[2]) ** 2 < 11**2] = 4
    return np.where(radius < 1, tissue, 0)


def phantom(contrast="t1", seed=0, shape=(132, 156, 30), spacing=(1, 1, 4)):
    """A skull-stripped RAS scan, or with contrast "seg" its lesion's label map."""
    tissue = tissue_map(seed, shape, spacing)
    if contrast == "seg":
        voxels = (tissue == 4) * 2
    else:
        voxels = ndimage.gaussian_filter(np.take(TISSUE_VALUES[contrast], tissue).astype(float), (0.8, 0.8, 0))
        voxels += np.random.default_rng(seed).normal(0, 12, shape)
        voxels = np.maximum(voxels, 1) * (tissue > 0)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -(np.array(shape) - 1) / 2 * spacing
    return nib.Nifti1Image(voxels.astype(np.int16), affine)


def write_subject(root, name, seed=0, kinds=("t1", "t2", "flair"), **geometry):
    """A folder with BraTS 2021 names."""
    folder = root / name
    folder.mkdir(parents=True)
    for kind in kinds:
        nib.save(phantom(kind, seed, **geometry), folder / f"{name}_{kind}.nii.gz")
    return folder


AXIS_ORDERS = [np.array([axes, flips]).T for axes in permutations(range(3)) for flips in product((1, -1), repeat=3)]


@cache
def coarse(contrast, seed=0, shift_mm=0):
    """Quick to synthesise, and just fine enough to register. A shift moves the patient, and so the grid."""
    image = phantom(contrast, seed, shape=(66, 78, 28), spacing=(2, 2, 4))
    return nib.Nifti1Image(
        np.asarray(image.dataobj), nib.affines.from_matvec(np.eye(3), [shift_mm, 0, 0]) @ image.affine
    )
