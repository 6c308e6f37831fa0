"""Buckets, padding and buffer reuse, which every GPU back end shares."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from fake_gpu import FakeGpu, assert_mixed, mixing_network, random_slices

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda.gpu import CudaError
from ptrt.runtime.backends.cuda.replay import WHOLE_SLICE_BATCH, ReplayBackend
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import AccuracyError, PtrtError
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import MAX_SIDE, Window

pytestmark = pytest.mark.plain_install

TASK = Task(("t1",), "t2")
CONTEXT = Bundle().network.context_slices


class Mixing(ReplayBackend):
    name = "mixing"

    def __init__(self, batch=4, **network):
        self.best_batch = batch or self.best_batch
        bundle = Bundle()
        bundle.network = replace(bundle.network, **network)
        super().__init__(bundle, Settings("fp16", batch=batch), FakeGpu())

    def _enqueuer(self, lane, bucket):
        tensors = lane.tensors(bucket)
        return lambda: self.gpu.enqueue_network(lane.stream, mixing_network, tensors)

    def shapes(self):
        return sorted(bucket[1:] for lane in self.lanes for bucket in lane.launches)


@pytest.mark.parametrize("batch", [1, 2, 4, 16])
@pytest.mark.parametrize("spacing", [0.4, 1, 2, 2.9])  # neighbours that are interpolated, adjacent and further apart
def test_each_slice_gets_its_own_neighbours(batch, spacing):
    slices = random_slices(CONTEXT, spacing=spacing)
    with Mixing(batch) as backend:
        assert_mixed(backend.run_unproven(slices, TASK), slices)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("spacing", [0.4, 2])
def test_the_largest_slices_fit_the_buffers(batch, spacing):
    slices = random_slices(CONTEXT, count=3, sides=(MAX_SIDE, MAX_SIDE), spacing=spacing)
    with Mixing(batch) as backend:
        assert_mixed(backend.run_unproven(slices, TASK), slices)
        assert backend.shapes()[-1] == (batch, MAX_SIDE, MAX_SIDE)


@pytest.mark.parametrize(("count", "narrowest", "last"), [(9, 96, 1), (10, 64, 4)])
def test_a_short_batch_is_padded_unless_it_is_one_slice(count, narrowest, last, monkeypatch):
    monkeypatch.setattr("ptrt.runtime.imaging.slices.SMALL_MARGIN", 0)
    slices = random_slices(CONTEXT, count, spacing=0.4)
    with Mixing() as backend:
        assert_mixed(backend.run_unproven(slices, TASK), slices)
        assert backend.shapes() == sorted([(4, 64, narrowest), (4, 96, 128), (last, 96, 128)])


def test_a_second_scan_reuses_every_buffer_and_graph_and_sees_nothing_of_the_first():
    first, second = (random_slices(CONTEXT, 22, seed) for seed in (1, 2))
    with Mixing() as backend:
        kept = backend.run_unproven(first, TASK)
        before = backend.gpu.counts.copy()
        assert_mixed(backend.run_unproven(second, TASK), second)
        calls = backend.gpu.counts - before
    assert_mixed(kept, first)
    assert calls == {"upload": 6, "copy_rows": 6 * CONTEXT, "launch": 6, "download": 6, "wait": 6}


def test_shared_planes_cross_the_bus_once():
    with Mixing(16) as backend:
        backend.run_unproven(random_slices(CONTEXT, 16, spacing=1), TASK)
        assert backend.gpu.uploaded == 4 * 96 * 128 * (16 + CONTEXT - 1)


def test_what_a_failed_scan_left_in_the_padding_does_not_reach_the_next():
    poisoned, short = random_slices(CONTEXT, 4), random_slices(CONTEXT, 2)
    poisoned.planes[0, -1] = np.nan
    with Mixing() as backend:
        with pytest.raises(AccuracyError, match="not finite"):
            backend.run_unproven(poisoned, TASK)
        assert_mixed(backend.run_unproven(short, TASK), short)
        assert backend.shapes() == [(4, 96, 128)]


@pytest.mark.parametrize("batch", [1, 4])
def test_noise_belongs_to_the_slice(batch):
    slices, draw = random_slices(CONTEXT), Draw(seed=3, number=1)
    with Mixing(batch) as backend:
        whole = Window(*(slice(0, size) for size in slices.mask.shape))
        expected = mixing_network(**backend.inputs(slices, whole, draw))[0][:, 0]
        np.testing.assert_array_equal(backend.run_unproven(slices, TASK, draw)[slices.mask], expected[slices.mask])


def test_a_network_that_sees_whole_slices_takes_one_lane_and_small_batches():
    slices = random_slices(CONTEXT, 4)
    with Mixing(None, croppable=False) as backend:
        assert_mixed(backend.run_unproven(slices, TASK), slices)
        assert (len(backend.lanes), backend.shapes()) == (1, [(WHOLE_SLICE_BATCH, 96, 128)])


def test_threads_may_share_a_back_end():
    scans = [random_slices(CONTEXT, count, seed=count) for count in (1, 3, 9, 17)]
    with Mixing() as backend, ThreadPoolExecutor(4) as pool:
        for answer, slices in zip(pool.map(lambda scan: backend.run_unproven(scan, TASK), scans), scans, strict=True):
            assert_mixed(answer, slices)


def test_a_failed_capture_is_raised_and_not_remembered():
    slices = random_slices(CONTEXT)
    with Mixing() as backend:
        backend.gpu.fail = "capture"
        with pytest.raises(CudaError, match="capture failed"):
            backend.run_unproven(slices, TASK)
        backend.gpu.fail = None
        assert_mixed(backend.run_unproven(slices, TASK), slices)


def test_closing_frees_the_gpu_and_ends_use():
    backend = Mixing()
    backend.close()
    backend.close()
    assert backend.gpu.closed
    with pytest.raises(PtrtError, match="closed"):
        backend.run_unproven(random_slices(CONTEXT), TASK)
