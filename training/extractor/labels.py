"""Model-labelled masks for healthy T1 heads, from deepbet (Fisch et al., Computers in Biology and Medicine 2024)."""

import warnings

import nibabel as nib
import numpy as np
import torch

from ptrt.runtime.core.errors import require


def strip_skull(voxels: np.ndarray, affine: np.ndarray, threads: int) -> np.ndarray:
    """A brain mask on the grid of `voxels`, which must show the whole brain."""
    to_ras = nib.io_orientation(affine)
    head = np.ascontiguousarray(nib.apply_orientation(voxels, to_ras), np.float32)
    torch.set_num_threads(threads)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its models are TorchScript, which PyTorch now calls deprecated
        extraction = require("deepbet", "labels", "labelling a head that has no mask").BrainExtraction(no_gpu=True)
        mask = extraction.postprocess(extraction.run_model(head) > 0.5)
    return nib.apply_orientation(mask, nib.orientations.ornt_transform(nib.io_orientation(np.eye(4)), to_ras))
