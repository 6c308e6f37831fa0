import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

# Two test processes share two cores, where spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("ptrt", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("ptrt")


def folder_from_environment(variable):
    folder = os.environ.get(variable)
    if not folder or not Path(folder).is_dir():
        pytest.skip(f"{variable} names no folder")
    return Path(folder)


@pytest.fixture(scope="session")
def real_data():
    """Real scans, in train/, val/, external/ and head/."""
    return folder_from_environment("PTRT_TEST_DATA")


@pytest.fixture(scope="session")
def format_samples():
    """Public test files, in nifti/ and dicom/."""
    return folder_from_environment("PTRT_TEST_FORMATS")


@pytest.fixture(scope="session")
def ptrt():
    """Run the command line as a user would, and check its exit status."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "ptrt.cli", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def phantom_cohort(tmp_path_factory):
    """Five generated subjects with BraTS names."""
    from phantoms import write_subject

    root = tmp_path_factory.mktemp("cohort")
    for seed in range(5):
        write_subject(root, f"BraTS2021_{seed:05}", seed)
    return root


@pytest.fixture(scope="session")
def paper_bundle(tmp_path_factory, phantom_cohort, ptrt):
    """The `paper` preset, narrowed and barely trained."""
    pytest.importorskip("torch")
    # Exporting it takes a minute, so parallel workers share one copy.
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "paper"
    with FileLock(f"{folder}.lock"):
        if not (folder / "bundle").exists():
            narrowed = ("--preset", "paper", "--width", 0.04, "--steps", 3, "--threads", 1)
            ptrt("train", phantom_cohort, "--out", folder / "run", *narrowed)
            ptrt("export", folder / "run", "--out", folder / "bundle", "--threads", 1)
    return folder / "bundle"


@pytest.fixture(scope="session")
def synthesizer():
    from ptrt.runtime import Synthesizer

    with Synthesizer(backend="cpu") as loaded:
        yield loaded
