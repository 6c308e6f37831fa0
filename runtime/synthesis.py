"""The result of one synthesis, and saving it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from ptrt.runtime.core.errors import OutputError
from ptrt.runtime.core.files import atomic_file, check_output, json_bytes
from ptrt.runtime.core.tasks import ENHANCED, display
from ptrt.runtime.formats.names import scan_suffix
from ptrt.runtime.formats.nifti_writing import check_nifti_name, deviation_path, stream_nifti, write_nifti
from ptrt.runtime.formats.sources import Source

GUESSED_ENHANCEMENT = "no contrast agent was given, so where this T1c enhances, and where it does not, is a guess"


def made_from(target: str, sources: Sequence[str], samples: int | None = None) -> str:
    """A lone draw is named as one, since its detail is invented."""
    return f"{display(target)}{' draw' * (samples == 1)} from {'+'.join(map(display, sources))}"


class Timings(dict[str, float]):
    """Seconds, by stage."""

    @contextmanager
    def of(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[stage] = self.get(stage, 0.0) + time.perf_counter() - start


@dataclass(frozen=True)
class Synthesis:
    image: nib.Nifti1Image = field(repr=False)
    """Float32 on the input's grid: 0 outside the brain, and a median near 1000 inside. Or a draw, or their mean."""
    deviation: nib.Nifti1Image | None = field(repr=False)
    """With `sd` or several samples, the error to expect of each voxel."""
    input: Source = field(repr=False)
    others: tuple[Source, ...] = field(repr=False)
    model_files: tuple[Path, ...] = field(repr=False)
    placed_others: Callable[[], list[np.ndarray]] = field(repr=False)
    """Gives the others as the network saw them, on the input's voxels."""
    source: str
    """The input's contrast."""
    sources: tuple[str, ...]
    """That, and those of the others."""
    target: str
    source_basis: str
    """How the source contrast was known: `given`, `name` or `image`."""
    source_probability: float
    backend: str
    precision: str
    graph: str
    """The bundle's graph for this task and precision."""
    device: str
    model_hash: str
    profile: str | None
    """The name of its file."""
    profile_hash: str | None
    adapted: bool
    """Whether the profile has this task."""
    steps: int
    samples: int | None
    seed: int
    agreement_db: float
    """The bundle's record of this graph against PyTorch."""
    probe_db: float
    """This back end against PyTorch, on the bundle's probe, on this machine."""
    skull_stripped: bool
    brain_ml: float
    least_certain: dict[str, Any] | None
    """The 12 mm cube where the model expects its largest `error`, over the median, and its centre as `ras_mm`."""
    doubts: tuple[str, ...]
    """Reasons to look at this result before using it."""
    notes: tuple[str, ...]
    """The doubts, and whatever else a user should be told."""
    timings: Timings

    def label(self, *, deviation: bool) -> str:
        """What the image is, or what its deviation is that of."""
        return made_from(self.target, self.sources, None if deviation else self.samples)

    def report(self) -> dict[str, Any]:
        """Everything but the images, ready for JSON."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.repr}

    def save(
        self,
        path: str | PathLike[str],
        *,
        overwrite: bool = False,
        report: str | PathLike[str] | None = None,
        preview: str | PathLike[str] | None = None,
    ) -> list[Path]:
        """Write the image and the deviation beside it, and return their paths. A failure leaves no new file."""
        extras = [Path(extra) for extra in (report, preview) if extra is not None]
        sources, with_deviation = [self.input, *self.others], self.deviation is not None
        paths = check_destination(Path(path), sources, self.model_files, with_deviation, overwrite, extras)
        with ExitStack() as staging:
            if preview is not None:
                staging.enter_context(atomic_file(Path(preview))).write_bytes(self.preview())
            staged_report = None if report is None else staging.enter_context(atomic_file(Path(report)))
            if staged_report:  # tried before a DICOM series is written, which cannot be taken back
                staged_report.write_bytes(json_bytes(self.report()))
            with self.timings.of("write"):
                for destination, image in zip(paths, (self.image, self.deviation), strict=False):
                    assert image is not None
                    if suffix := scan_suffix(destination):
                        write_nifti(
                            image, staging.enter_context(atomic_file(destination)), compress=suffix == ".nii.gz"
                        )
                    else:
                        self._write_series(image, destination)
            if staged_report:
                staged_report.write_bytes(json_bytes(self.report()))
        return paths

    def to_bytes(self, *, deviation: bool = False) -> bytes:
        """The image, or its deviation, as the content of a .nii.gz file."""
        if (image := self.deviation if deviation else self.image) is None:
            raise OutputError("this result has no deviation; ask for one with sd or several samples")
        with self.timings.of("write"), BytesIO() as stream:
            stream_nifti(image, stream, compress=True)
            return stream.getvalue()

    def _write_series(self, image: nib.Nifti1Image, folder: Path) -> None:
        from ptrt.runtime.formats.dicom.writing import write_series

        spread, guessed = " SD" * (image is self.deviation), ", guessed" * (self.target == ENHANCED)
        made = self.label(deviation=bool(spread)).replace(" ", f"{spread} ", 1)
        description = f"Synthetic {made}{guessed}, not for diagnosis"
        write_series(self.input.series, np.asarray(image.dataobj), folder, description=description, target=self.target)

    def preview(self) -> bytes:
        """A PNG of three slices of each source, of the result and of its deviation."""
        from ptrt.runtime.imaging.pictures import scan_picture

        given = zip(self.sources, (self.input.scan.voxels, *self.placed_others()), strict=True)
        volumes = {f"source {display(contrast)}": voxels for contrast, voxels in given}
        volumes[f"synthetic {display(self.target)}{' draw' * (self.samples == 1)}"] = np.asarray(self.image.dataobj)
        if self.deviation is not None:
            volumes["standard deviation"] = np.asarray(self.deviation.dataobj)
        return scan_picture(volumes, self.input.scan.affine)


def check_destination(
    path: Path,
    sources: Sequence[Source],
    model_files: Sequence[Path],
    with_deviation: bool,
    overwrite: bool,
    extras: Sequence[Path] = (),
) -> list[Path]:
    """The images' paths that saving to `path` would write, or a refusal. `extras` are further files to write."""
    paths = [path, deviation_path(path)] if with_deviation else [path]
    inputs = [*(file for source in sources for file in source.files), *model_files]
    for destination in paths:
        if sources[0].series is not None and scan_suffix(path) is None:
            from ptrt.runtime.formats.dicom.writing import check_output_folder

            check_output_folder(destination, overwrite=overwrite, inputs=inputs)
        else:
            check_output(destination, overwrite=overwrite, inputs=inputs)
            check_nifti_name(destination)
    taken = [destination.resolve() for destination in paths]
    for extra in extras:
        check_output(extra, overwrite=overwrite, inputs=inputs)
        if any(extra.resolve().is_relative_to(other) or other.is_relative_to(extra.resolve()) for other in taken):
            raise OutputError(f"{extra}: another output goes there too; choose another name")
        taken.append(extra.resolve())
    return paths
