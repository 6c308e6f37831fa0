"""nnU-Net v2 as a tumour segmenter, run by the Python of another environment."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib

from ptrt.benchmarks import nnunet_script
from ptrt.evaluation.labels import ENHANCING, NECROSIS, OEDEMA, REGIONS, tissues
from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.cohort.nnunet import channel_names
from ptrt.runtime.core.errors import InputError, OutputError, PtrtError
from ptrt.runtime.core.files import write_json
from ptrt.runtime.core.tasks import CONTRASTS, display
from ptrt.runtime.formats.names import LABELS
from ptrt.runtime.formats.volumes import read_scan

ENDING = ".nii.gz"


def case_name(number: int) -> str:
    return f"case{number:04}"


def channel_file(case: str, contrast: str) -> str:
    return channel_names(case, CONTRASTS)[contrast][0]


def write_training_set(subjects: Sequence[Subject], folder: Path) -> None:
    """The four real contrasts as they are, and labels in BraTS's numbering."""
    images, labels = folder / "imagesTr", folder / "labelsTr"
    for part in (images, labels):
        part.mkdir(parents=True)
    for number, subject in enumerate(subjects):
        for contrast in CONTRASTS:
            shutil.copyfile(subject.scans[contrast], images / channel_file(case_name(number), contrast))
        truth = read_scan(subject.scans[LABELS])
        numbered = nib.Nifti1Image(tissues(truth.voxels, name=truth.name), truth.affine)
        numbered.to_filename(labels / f"{case_name(number)}{ENDING}")
    dataset = {
        "channel_names": {str(at): display(contrast) for at, contrast in enumerate(CONTRASTS)},
        "labels": {"background": 0, **REGIONS},
        "regions_class_order": [OEDEMA, NECROSIS, ENHANCING],
        "numTraining": len(subjects),
        "file_ending": ENDING,
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
    }
    write_json(folder / "dataset.json", dataset)


@dataclass(frozen=True)
class NnUNet:
    python: Path
    folder: Path
    """Holds its data, its model and its log."""
    device: str
    threads: int

    def train(self, subjects: Sequence[Subject], minutes: float) -> None:
        if self.folder.exists():
            raise OutputError(f"{self.folder}: already exists; remove it, or choose another --out")
        self.check()
        write_training_set(subjects, self.folder / nnunet_script.RAW / nnunet_script.DATASET)
        self._run("train", str(minutes))

    def training(self) -> dict[str, Any]:
        """How it was trained."""
        try:
            return json.loads((self.folder / nnunet_script.FACTS).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{self.folder}: holds no trained segmenter; make one with the `train` command") from error

    def segment(self, folders: Sequence[Path]) -> list[Path]:
        """For each folder of cases, the folder of their label maps."""
        self._run("predict", *(str(folder.resolve()) for folder in folders))
        return [folder / nnunet_script.PREDICTED for folder in folders]

    def check(self) -> None:
        python = shutil.which(self.python)
        if not python or subprocess.run([python, "-I", "-c", "import nnunetv2"], capture_output=True).returncode:
            raise InputError(f"{self.python}: is no Python that has nnU-Net; run `pip install nnunetv2` with it")

    def _run(self, job: str, *arguments: str) -> None:
        settings, log = (job, self.folder, self.device, str(self.threads)), self.folder / f"{job}.log"
        with log.open("wb") as stream:  # isolated, so that this folder's modules cannot hide any of nnU-Net's
            command = [self.python, "-I", nnunet_script.__file__, *settings, *arguments]
            if subprocess.run(list(map(str, command)), stdout=stream, stderr=subprocess.STDOUT).returncode:
                raise PtrtError(f"nnU-Net failed; see {log}")
