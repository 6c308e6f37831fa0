"""The result of one synthesis, and saving it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from ptrt.runtime.contrasts import scan_suffix
from ptrt.runtime.files import atomic_file, check_output
from ptrt.runtime.nifti_writing import check_nifti_name, deviation_path, write_nifti
from ptrt.runtime.sources import Source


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
    """Float32 on the input's grid: 0 outside the brain, and a median near 1000 inside. With samples, their mean."""
    deviation: nib.Nifti1Image | None = field(repr=False)
    """With samples, their standard deviation."""
    input: Source = field(repr=False)
    source: str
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
    steps: int
    samples: int | None
    seed: int
    agreement_db: float
    """The bundle's record of this graph against PyTorch."""
    probe_db: float
    """This back end against PyTorch, on the bundle's probe, on this machine."""
    skull_stripped: bool
    brain_ml: float
    notes: tuple[str, ...]
    timings: Timings

    def report(self) -> dict[str, Any]:
        """Everything but the images, ready for JSON."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.repr}

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> list[Path]:
        """Write the image, and the deviation beside it. Returns their paths."""
        paths = check_destination(Path(path), self.input, self.deviation is not None, overwrite)
        with self.timings.of("write"), ExitStack() as staging:
            for destination, image in zip(paths, (self.image, self.deviation), strict=False):
                assert image is not None
                if scan_suffix(destination):
                    compress = scan_suffix(destination) == ".nii.gz"
                    write_nifti(image, staging.enter_context(atomic_file(destination)), compress=compress)
                else:
                    self._write_series(image, destination)
        return paths

    def _write_series(self, image: nib.Nifti1Image, folder: Path) -> None:
        from ptrt.runtime.dicom_writing import write_series

        spread = " SD" if image is self.deviation else ""
        description = f"Synthetic {self.target.upper()}{spread} from {self.source.upper()}, not for diagnosis"
        write_series(self.input.series, np.asarray(image.dataobj), folder, description=description, target=self.target)

    def preview(self) -> bytes:
        """A PNG of three slices: the source, the result and, with samples, their deviation."""
        from ptrt.runtime.pictures import scan_picture

        volumes = {f"source {self.source.upper()}": self.input.scan.voxels}
        volumes[f"synthetic {self.target.upper()}"] = np.asarray(self.image.dataobj)
        if self.deviation is not None:
            volumes["standard deviation"] = np.asarray(self.deviation.dataobj)
        return scan_picture(volumes, self.input.scan.affine)


def check_destination(path: Path, source: Source, with_deviation: bool, overwrite: bool) -> list[Path]:
    """The paths that saving to `path` would write, or a refusal."""
    paths = [path, deviation_path(path)] if with_deviation else [path]
    for destination in paths:
        if source.series is not None and scan_suffix(path) is None:
            from ptrt.runtime.dicom_writing import check_output_folder

            check_output_folder(destination, overwrite=overwrite, inputs=source.files)
        else:
            check_output(destination, overwrite=overwrite, inputs=source.files)
            check_nifti_name(destination)
    return paths
