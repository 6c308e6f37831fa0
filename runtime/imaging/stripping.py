"""Finding the brain in a head scan with deepbet (Fisch et al., Computers in Biology and Medicine 2024)."""

import threading
import warnings

import nibabel as nib
import numpy as np

from ptrt.runtime.core.errors import InputError, require

# deepbet stretches the brain's box to 256 voxels a side, so finer detail only costs memory.
_MOST_VOXELS = 2**25
# It would stretch a slab in the same way, and then cuts deep into the cortex.
_LEAST_EXTENT_MM = 130
_ONE_AT_A_TIME = threading.Lock()  # each run takes a gigabyte, and sets PyTorch's thread count


def strip_skull(voxels: np.ndarray, affine: np.ndarray, threads: int) -> np.ndarray:
    """A boolean brain mask on the grid of `voxels`, which may have any axis order. `affine` is in millimetres."""
    to_ras = nib.io_orientation(affine)
    head = nib.apply_orientation(voxels, to_ras)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)[np.argsort(to_ras[:, 0])]

    strides = _strides(head.shape, spacing)
    coarse = _block_means(head, strides)
    margins = np.ceil((_LEAST_EXTENT_MM / (spacing * strides) - coarse.shape).round(2) / 2).astype(int).clip(0)
    # Mirror images continue a slab's skull and brain, where zeros would end them at an edge no head has.
    padded = np.pad(coarse, [(margin, margin) for margin in margins], mode="symmetric")

    mask = _run_deepbet(padded, threads)
    for axis, (side, stride, margin) in enumerate(zip(head.shape, strides, margins, strict=True)):
        mask = mask.take(margin + np.minimum(np.arange(side) // stride, coarse.shape[axis] - 1), axis)
    if not mask.any():
        raise _no_brain()
    return nib.apply_orientation(mask, nib.orientations.ornt_transform(nib.io_orientation(np.eye(4)), to_ras))


def _strides(shape: tuple[int, ...], spacing: np.ndarray) -> np.ndarray:
    """Halve the finest axis until the scan, once padded, is small enough."""
    strides = np.ones(3, int)
    while np.prod(np.maximum(shape, _LEAST_EXTENT_MM / spacing) / strides) > _MOST_VOXELS:
        strides[np.argmin(np.round(spacing * strides, 3))] *= 2
        if (strides > shape).any():
            raise _no_brain()
    return strides


def _block_means(head: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """Finite float32 means, taken without a full-size copy. A partial block at the end is left out."""
    shape = tuple(head.shape // strides)
    total = np.zeros(shape, np.float32)
    for offset in np.ndindex(*strides):
        corners = zip(offset, shape, strides, strict=True)
        part = head[tuple(slice(start, side * stride, stride) for start, side, stride in corners)]
        np.add(total, part, out=total, where=np.isfinite(part))
    total /= strides.prod()
    return total


def _run_deepbet(head: np.ndarray, threads: int) -> np.ndarray:
    """Call the two steps that work on a RAS array, since deepbet's own entry point copies the scan many times."""
    with _ONE_AT_A_TIME, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its models are TorchScript, which PyTorch now calls deprecated
        deepbet = require("deepbet", "strip", "skull stripping")
        torch = require("torch", "strip", "skull stripping")
        previous = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            extraction = deepbet.BrainExtraction(no_gpu=True)
            try:
                return extraction.postprocess(extraction.run_model(head) > 0.5)
            except (AssertionError, ValueError) as error:  # how it says that one of its two passes found nothing
                raise _no_brain() from error
        finally:
            torch.set_num_threads(previous)


def _no_brain() -> InputError:
    return InputError("skull stripping found no brain; check that this is a head scan, or pass --mask")
