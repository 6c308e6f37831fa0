import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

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
