"""Folders of tiny scans, for tests that read no voxels."""

import nibabel as nib
import numpy as np

TINY = nib.Nifti1Image(np.ones((2, 2, 2), np.float32), np.eye(4))
WHOLE = nib.Nifti1Image(np.ones((4, 4, 4), np.float32), np.diag([40, 40, 40, 1]))  # room for a brain


def lay_out(root, names, image=TINY):
    """A name without a suffix gets .nii.gz. One in a format that nibabel does not write is an empty file."""
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".mnc", ".HEAD", ".BRIK", ".PAR", ".nrrd", ".txt")):
            (root / name).touch()
        else:
            nib.save(image, root / (name if name.endswith((".nii", ".gz", ".hdr")) else f"{name}.nii.gz"))
    return root
