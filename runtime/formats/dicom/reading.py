"""Reading a classic or enhanced DICOM MR series into an image that says nothing about the patient."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from ptrt.runtime.core.errors import InputError, install_hint
from ptrt.runtime.formats.dicom.files import Instance, find_series, import_pydicom, parsing
from ptrt.runtime.formats.dicom.frames import Frame, check_kind, count_frames, read_frames, read_tags
from ptrt.runtime.formats.dicom.geometry import stack_frames
from ptrt.runtime.formats.nifti_reading import oriented_image
from ptrt.runtime.formats.tags import Tags, says_synthetic, t2_echo
from ptrt.runtime.formats.volumes import MAX_SIDE, MAX_VOXELS, SYNTHETIC_MARK


@dataclass(frozen=True, eq=False)
class Series:
    image: nib.Nifti1Image = field(repr=False)
    """Float32 along columns, rows and slices, with the rescale applied."""
    files: tuple[Path, ...]
    """The files read, in the order of their slices, and then those of a proton-density echo."""
    contrast_enhanced: bool
    """Whether the contrast/bolus tags say that an agent was given."""
    frames: tuple[Frame, ...] = field(repr=False)
    """One for each slice of the image."""
    header: Any = field(repr=False)
    """The first file's dataset, from which a derived series takes its patient and study. Never log it."""
    tags: Tags = field(repr=False)
    """What that file says of the acquisition."""


def read_series(path: Path, files: Sequence[Path] = ()) -> Series:
    """Read a series folder, or just its `files`, or one enhanced file. What is not one regular MR volume is refused."""
    path = Path(path)
    instances = find_series(path, files)
    frames_of, frames, affine = _stacked(path, instances)

    place = {frame: at for at, frame in enumerate(frames)}
    slices = np.empty((len(frames), *frames[0].shape), np.float32)
    for instance in instances:
        with parsing(instance.path):
            for frame, pixels in zip(frames_of[instance.path], _decode(instance), strict=True):
                if frame in place:
                    slices[place[frame]] = pixels * frame.slope + frame.intercept
        del instance.dataset.PixelData

    first = next(instance for instance in instances if any(frame in place for frame in frames_of[instance.path]))
    image, tags = oriented_image(slices.T, affine), read_tags(first)
    if says_synthetic(tags):
        image.header["descrip"] = SYNTHETIC_MARK
    read = tuple(dict.fromkeys([*(frame.path for frame in frames), *frames_of]))
    return Series(image, read, any(frame.contrast_enhanced for frame in frames), tuple(frames), first.dataset, tags)


def open_series(path: Path, files: Sequence[Path] = ()) -> nib.Nifti1Image:
    """The series' geometry, from its headers alone. Its voxels are all zero."""
    _, frames, affine = _stacked(path, find_series(path, files))
    return oriented_image(np.broadcast_to(np.uint8(0), (*frames[0].shape[::-1], len(frames))), affine)


def _stacked(path: Path, instances: list[Instance]) -> tuple[dict[Path, list[Frame]], list[Frame], np.ndarray]:
    for instance in instances:
        check_kind(instance)
    _check_size(path, instances)
    frames_of = {instance.path: read_frames(instance) for instance in instances}
    frames = [frame for own in frames_of.values() for frame in own]
    if long := t2_echo(frame.echo_time or 0 for frame in frames):
        frames = [frame for frame in frames if (frame.echo_time or 0) >= long]
    return frames_of, *stack_frames(path, frames)


def _check_size(path: Path, instances: list[Instance]) -> None:
    """From the headers alone, before any pixel is read."""
    count = sum(map(count_frames, instances))
    for file, dataset in instances:
        with parsing(file):
            shape = (int(dataset.Columns), int(dataset.Rows), count)
        if math.prod(shape) > MAX_VOXELS or max(shape) > MAX_SIDE:
            raise InputError(
                f"{path}: {'x'.join(map(str, shape))} is over the limit of {MAX_VOXELS:,} voxels and {MAX_SIDE} "
                "a side; give one structural volume, cropped if need be"
            )


def _decode(instance: Instance) -> Iterator[np.ndarray]:
    pixels = import_pydicom().pixels
    syntax = instance.dataset.file_meta.TransferSyntaxUID
    try:
        plugins = pixels.get_decoder(syntax).available_plugins
    except NotImplementedError:
        plugins = ()
    if not plugins and not (syntax.is_transfer_syntax and not syntax.is_compressed):
        raise InputError(
            f"{instance.path}: no installed decoder reads its compression ({syntax.name}); "
            f"export it uncompressed, or {install_hint('dicom')}"
        )
    return pixels.iter_pixels(instance.dataset)
