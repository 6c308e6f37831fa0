import pytest
from cohorts import put

from ptrt.runtime.bundle.identification import Classifier


@pytest.fixture
def seen(monkeypatch):
    """What the classifier answers. The bundled one was trained on brains, not phantoms."""
    answer = dict.fromkeys(("t1", "t2", "flair"), 0.33)
    monkeypatch.setattr(Classifier, "probabilities", lambda self, slices: answer)
    return answer


@pytest.fixture
def root(tmp_path, seen):
    put(tmp_path / "in/a_t1.nii.gz")
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
