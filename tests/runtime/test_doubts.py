"""The doubt that comes from the model's own deviation."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import AXIS_ORDERS, phantom

from ptrt.runtime import doubts
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.formats.sources import read_source
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.exam import Exam
from ptrt.runtime.imaging.uncertainty import least_certain_cube

pytestmark = pytest.mark.plain_install

SCANS = {
    spacing: phantom("t1", 0, shape, spacing)
    for shape, spacing in (((132, 156, 30), (1, 1, 4)), ((66, 78, 56), (2, 2, 2)))
}


@given(
    spacing=st.sampled_from(list(SCANS)),
    order=st.sampled_from(AXIS_ORDERS),
    place=st.tuples(*[st.integers(-18, 18)] * 3),
)
def test_the_place_is_found_in_the_world_however_the_scan_is_stored(spacing, order, place):
    scan = read_scan(SCANS[spacing].as_reoriented(order))
    exam = Exam(scan, Bundle().network)
    world = nib.affines.apply_affine(SCANS[spacing].affine, np.moveaxis(np.indices(SCANS[spacing].shape), 0, -1))
    deviation = 0.1 + np.exp(-np.square(world - place).sum(-1) / 200).astype("f4")
    on_canvas = exam.grid.on_canvas(deviation.T[exam.brain.box])
    cube = least_certain_cube(on_canvas, exam.members[0].slices.mask, exam.grid.slice_mm)
    assert cube.error == pytest.approx(0.8, abs=0.16)
    assert exam.grid.in_the_world(cube.centre) == pytest.approx(place, abs=5)


def test_a_brain_with_no_room_for_a_cube_has_no_place():
    mask = np.zeros((3, 32, 32), bool)
    mask[:, :4] = True
    assert least_certain_cube(np.ones(mask.shape, "f4"), mask, 1.0) is None


def test_a_large_expected_error_is_a_doubt_with_its_place(synthesizer, monkeypatch):
    job = synthesizer.prepare(read_source(phantom("t1", 0, (132, 156, 14), (1, 1, 8))), source="t1")
    found = synthesizer.finish(job).least_certain
    for limit, expected in ((found["error"] + 0.01, 0), (found["error"] - 0.01, 1)):
        monkeypatch.setitem(doubts.USUAL_ERROR, "t2", limit)
        report = synthesizer.finish(job).report()
        raised = [doubt for doubt in report["doubts"] if f"around ({found['ras_mm'][0]:.0f}, " in doubt]
        assert (len(raised), set(raised) <= set(report["notes"])) == (expected, True)
