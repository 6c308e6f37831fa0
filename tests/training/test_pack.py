import pytest

from ptrt.runtime import InputError
from ptrt.runtime.catalogue.subjects import find_subjects
from ptrt.training.pack import pack


def test_parts_hold_whole_subjects_within_the_size_and_together_hold_all(phantom_cohort, tmp_path):
    megabytes = 0.45e-6 * sum(file.stat().st_size for file in phantom_cohort.rglob("*.gz"))
    parts = []
    for part in (1, 2, 3):
        pack(phantom_cohort, tmp_path / str(part), megabytes, part)
        parts.append(find_subjects(tmp_path / str(part)))
    assert [[len(subject.scans) for subject in part] for part in parts] == [[3, 3], [3, 3], [3]]
    assert len({subject.name for part in parts for subject in part}) == 5
    with pytest.raises(InputError, match="only 3 parts"):
        pack(phantom_cohort, tmp_path / "4", megabytes, 4)
