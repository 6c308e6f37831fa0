import json
from importlib.util import find_spec

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom

from ptrt.benchmarks.latency import Inputs, array_to_array, median_and_tail, paper_slices, speedups
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.bundle.agreement import compare
from ptrt.runtime.bundle.manifest import Bundle

for module in ("torch", "openvino", "matplotlib"):
    if find_spec(module) is None:
        pytest.skip(f"no {module}", allow_module_level=True)


GEOMETRY = {"shape": (132, 156, 12), "spacing": (1, 1, 9)}


@pytest.fixture(scope="module")
def exam():
    return Inputs.read(phantom("flair", **GEOMETRY), [("t1", phantom("t1", **GEOMETRY))], "flair")


def test_each_row_is_timed_and_gives_the_right_image(ptrt, tmp_path):
    for name, contrast in ("in", "t1"), ("other", "t2"), ("flair", "flair"):
        nib.save(phantom(contrast, **GEOMETRY), tmp_path / f"{name}.nii")
    task = ("--from", "t1", "--with", "t2=other.nii", "--with", "flair.nii", "--to", "t1c")
    rows = ("--only", "openvino-int8", "--rounds", 1, "--slices", 1, "--threads", 1, "--device", "cpu")
    printed = ptrt("bench", "in.nii", *task, "--json", "b.json", *rows, cwd=tmp_path).stdout
    results = json.loads((tmp_path / "b.json").read_text())
    named = {row["name"]: row for row in results["rows"]}
    peers = {"torch-eager", "openvino-int8"}
    assert named.keys() >= {"ptrt", "openvino-int8-cropped", *peers}
    assert (results["task"], results["slices"]) == ("t1+t2+flair-t1c", [1, 192, 192])
    assert all(row["agreement_db"] > 25 and row["median_ms"] > 0 for row in named.values())
    fastest = min(named[name]["median_ms"] for name in peers) / named["ptrt"]["median_ms"]
    assert results["speedups"]["fastest_peer"]["ratio"] == pytest.approx(fastest, abs=0.01)
    assert "same crop" in printed
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_the_timed_slices_are_the_runtimes_with_blank_margins(synthesizer, exam):
    task, slices = paper_slices(exam, None, None, 1)
    own = exam.prepare(synthesizer).passes(task, synthesizer.bundle.network)[0].slices
    assert (task.key, slices.mask.shape) == ("t1+flair-t2", (12, 192, 192))
    for source in range(len(task.sources)):
        timed, real = (part.stacks[:, source, part.context // 2][part.mask] for part in (slices, own))
        np.testing.assert_array_equal(timed, real)


def test_peers_run_the_image_alone_and_agree_with_the_runtime(exam, tmp_path):
    import onnx

    from ptrt.benchmarks import peers
    from ptrt.benchmarks.contenders import Workload, contenders

    task, slices = paper_slices(exam, None, None, 1)
    bundle, slices = Bundle(), slices.select(slice(5, 8))
    for on_gpu in True, False:
        peers.write_stock_graphs(bundle, task, slices.select(slice(1)), tmp_path, on_gpu=on_gpu)
    for name in "fp16", "fp32", "int8":
        assert [output.name for output in onnx.load(tmp_path / f"{name}.onnx").graph.output] == ["image"]
    rows, answers = contenders(Workload(None, task, slices, 1, False, tmp_path, None)), {}
    least = {"onnxruntime-fp32": 90, "openvino-int8": 25, "ptrt-whole-crop": 35}
    for name in "torch-eager", *least:
        with rows[name].start(bundle, Settings(rows[name].precision, 1, 2)) as backend:
            answers[name] = backend.run_unproven(slices, task, windows=peers.whole_slices(slices, 2))
    for name, decibels in least.items():
        assert compare(answers["torch-eager"], answers[name], slices.mask).decibels > decibels, name


def test_the_tail_is_the_95th_percentile():
    assert median_and_tail([0.9, *(ms / 1000 for ms in range(1, 21))]) == {"median_ms": 11, "p95_ms": 20}


def test_a_whole_scan_is_also_timed_from_array_to_array(exam):
    stages = array_to_array(exam, None, "t2", threads=1, on_gpu=False, engines=None, rounds=1)
    assert list(stages) == ["prepare", "classify", "network", "restore", "total"]
    assert stages.pop("total") == pytest.approx(sum(stages.values()), abs=0.3)


def test_the_same_pixels_ratio_compares_the_row_that_skips_no_corner():
    times = {"ptrt": 10, "ptrt-whole-crop": 16, "torch-eager": 100, "peer": 50, "peer-cropped": 20}
    found = speedups([{"name": name, "median_ms": time} for name, time in times.items()])
    assert [entry["ratio"] for entry in found.values()] == [10, 5, 2, 1.25]
