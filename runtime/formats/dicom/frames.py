"""One record per slice, whether it is a classic file or a frame of an enhanced one."""

from collections.abc import MutableSequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.formats.dicom.files import Instance, damaged, parsing
from ptrt.runtime.formats.tags import AGENT_AMOUNTS, AGENT_GIVEN, AGENT_NAMES, KEYWORDS, Tags, agent_was_given, t2_echo

# Where an enhanced file keeps what a classic one has at its top level.
_ENHANCED_TIMES = {
    "RepetitionTime": ("MRTimingAndRelatedParametersSequence", "RepetitionTime"),
    "EchoTime": ("MREchoSequence", "EffectiveEchoTime"),
    "InversionTime": ("MRModifierSequence", "InversionTimes"),
}
_SEQUENCES = {
    ("EchoPulseSequence", "SPIN"): "SE",
    ("EchoPulseSequence", "GRADIENT"): "GR",
    ("EchoPlanarPulseSequence", "YES"): "EP",
}


@dataclass(frozen=True, eq=False)
class Frame:
    path: Path
    index: int | None
    """Its place in a multi-frame file, from 0. None in a classic file."""
    sop_class: str
    sop_instance: str
    number: int | None
    """Its instance number, in a classic file."""
    shape: tuple[int, int]
    """Rows and columns."""
    position: np.ndarray
    """The centre of its first pixel, in LPS millimetres."""
    orientation: np.ndarray
    """The direction along a row, then the direction down a column."""
    pixel_spacing: np.ndarray
    """Between rows, then between columns."""
    thickness: float | None
    slice_spacing: float | None
    slope: float
    intercept: float
    echo_time: float | None
    contrast_enhanced: bool

    @property
    def name(self) -> str:
        return self.path.name if self.index is None else f"frame {self.index + 1} of {self.path.name}"


def check_kind(instance: Instance) -> None:
    """Refuse an image that is not a plain greyscale MR slice or stack."""
    path, dataset = instance
    with parsing(path):
        modality, colours = dataset.get("Modality"), dataset.get("PhotometricInterpretation")
        kinds = set(np.atleast_1d(dataset.get("ImageType") or []))
        if modality != "MR":
            raise InputError(f"{path}: its modality is {modality or 'not stated'}, not MR; give an MR series")
        if colours == "MONOCHROME1" or "ModalityLUTSequence" in dataset:
            raise InputError(f"{path}: its grey values are inverted or remapped; give the scanner's original series")
        if colours != "MONOCHROME2" or dataset.SamplesPerPixel != 1:
            raise InputError(f"{path}: is a colour image ({colours}); give the scanner's original greyscale series")
        if "MOSAIC" in kinds:
            raise InputError(f"{path}: is a mosaic, as in functional and diffusion series; give a structural series")
        if kinds & {"P", "PHASE", "PHASE MAP"}:
            raise InputError(f"{path}: is a phase image; give a folder with only the magnitude images")


def count_frames(instance: Instance) -> int:
    with parsing(instance.path):
        return int(instance.dataset.get("NumberOfFrames") or 1)


def read_frames(instance: Instance) -> list[Frame]:
    """The file's slices, in the order of its pixel data."""
    path, dataset = instance
    count = count_frames(instance)
    with parsing(path):
        per_frame = dataset.get("PerFrameFunctionalGroupsSequence")
        if not per_frame:
            if count > 1:
                raise InputError(f"{path}: its {count} frames have no positions; give the scanner's original series")
            return [_read_frame(instance, None, [])]
        if len(per_frame) != count:
            raise damaged(path, f"it describes {len(per_frame)} of its {count} frames")
        shared = list(dataset.get("SharedFunctionalGroupsSequence") or [])
        return [_read_frame(instance, index, [own, *shared]) for index, own in enumerate(per_frame)]


def _read_frame(instance: Instance, index: int | None, groups: list[Any]) -> Frame:
    path, dataset = instance

    def items(sequence: str) -> list[Any]:
        return [item for group in groups for item in group.get(sequence) or []]

    def numbers(sequence: str, keyword: str) -> np.ndarray:
        """The frame's own value, else the shared one, else the classic top-level one."""
        values = (holder.get(keyword) for holder in [*items(sequence), dataset])
        return np.array(next((value for value in values if value not in (None, "")), []), dtype=float, ndmin=1)

    def optional(sequence: str, keyword: str) -> float | None:
        return next((float(value) for value in numbers(sequence, keyword)), None)

    def required(sequence: str, keyword: str, size: int) -> np.ndarray:
        values = numbers(sequence, keyword)
        if values.size != size or not np.isfinite(values).all():
            raise InputError(f"{path}: has no usable {keyword}, so it cannot be placed; export the original series")
        return values

    slope = optional("PixelValueTransformationSequence", "RescaleSlope")
    intercept = optional("PixelValueTransformationSequence", "RescaleIntercept") or 0.0
    if slope is not None and (slope == 0 or not np.isfinite(slope + intercept)):
        raise damaged(path, f"its rescale slope is {slope} and its intercept {intercept}")
    number = dataset.get("InstanceNumber") if index is None else None
    return Frame(
        path=path,
        index=index,
        sop_class=str(dataset.get("SOPClassUID") or ""),
        sop_instance=str(dataset.get("SOPInstanceUID") or ""),
        number=int(number) if isinstance(number, int) else None,
        shape=(int(dataset.Rows), int(dataset.Columns)),
        position=required("PlanePositionSequence", "ImagePositionPatient", 3),
        orientation=required("PlaneOrientationSequence", "ImageOrientationPatient", 6).reshape(2, 3),
        pixel_spacing=required("PixelMeasuresSequence", "PixelSpacing", 2),
        thickness=optional("PixelMeasuresSequence", "SliceThickness"),
        slice_spacing=optional("PixelMeasuresSequence", "SpacingBetweenSlices"),
        slope=slope or 1.0,
        intercept=intercept,
        echo_time=optional("MREchoSequence", "EchoTime" if index is None else "EffectiveEchoTime"),
        contrast_enhanced=bool(agent_was_given(_agent_tags(dataset, items("ContrastBolusUsageSequence")))),
    )


def read_tags(instance: Instance) -> Tags:
    """What the file says of its acquisition, whether at its top level or in its first frame's groups.

    A multi-frame file with a proton-density and a T2 echo is described by the T2.
    """
    path, dataset = instance
    with parsing(path):
        frames = dataset.get("PerFrameFunctionalGroupsSequence") or []
        echoes = {
            float(echo.get("EffectiveEchoTime") or 0): frame
            for frame in (*frames[:2], *frames[-1:])  # echoes alternate, or follow one another
            for echo in frame.get("MREchoSequence") or []
        }
        groups = [echoes[long]] if (long := t2_echo(echoes)) else [*frames[:1]]
        groups += dataset.get("SharedFunctionalGroupsSequence") or []

        def items(sequence: str) -> list[Any]:
            return [item for group in groups for item in group.get(sequence) or []]

        tags = {keyword: dataset.get(keyword) for keyword in (*KEYWORDS, "SyntheticData", "Manufacturer")}
        for keyword, (sequence, enhanced) in _ENHANCED_TIMES.items():
            for item in items(sequence):
                tags[keyword] = tags[keyword] or next(iter(np.atleast_1d(item.get(enhanced) or 0.0).tolist()))
        tags |= _agent_tags(dataset, items("ContrastBolusUsageSequence"))
        tags["ScanningSequence"] = tags["ScanningSequence"] or [
            _SEQUENCES.get((keyword, dataset.get(keyword))) for keyword in dict(_SEQUENCES.keys())
        ]
        return {
            keyword: list(value) if isinstance(value, MutableSequence) else value
            for keyword, value in tags.items()
            if value is not None
        }


def _agent_tags(dataset: Any, usages: list[Any]) -> dict[str, Any]:
    tags = {keyword: dataset.get(keyword) for keyword in (*AGENT_NAMES, *AGENT_AMOUNTS)}
    codes = [code.get("CodeMeaning") for code in dataset.get("ContrastBolusAgentSequence") or []]
    tags[AGENT_NAMES[0]] = [tags[AGENT_NAMES[0]], *codes]
    return {**tags, AGENT_GIVEN: [usage.get(AGENT_GIVEN) for usage in usages]}
