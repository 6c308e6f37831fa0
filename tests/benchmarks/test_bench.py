import json
from importlib.util import find_spec

import nibabel as nib
import pytest
from phantoms import phantom

for module in ("torch", "openvino", "matplotlib"):
    if find_spec(module) is None:
        pytest.skip(f"no {module}", allow_module_level=True)


def test_each_row_is_timed_and_gives_the_right_image(ptrt, tmp_path):
    nib.save(phantom("t1"), tmp_path / "in.nii")
    rows = ("--only", "openvino-int8", "--only", "onnxruntime-fp32", "--rounds", 2, "--slices", 3, "--device", "cpu")
    printed = ptrt("bench", "in.nii", "--from", "t1", "--json", "b.json", *rows, cwd=tmp_path).stdout
    results = json.loads((tmp_path / "b.json").read_text())
    named = {row["name"]: row for row in results["rows"]}
    peers = {"torch-eager", "openvino-int8", "onnxruntime-fp32"}
    assert named.keys() >= {"ptrt", "openvino-int8-cropped", *peers}
    assert results["slices"] == [3, 192, 192]
    assert named["onnxruntime-fp32"]["agreement_db"] > 90
    assert all(row["agreement_db"] > 25 and row["p95_ms"] >= row["median_ms"] > 0 for row in named.values())
    fastest = min(named[name]["median_ms"] for name in peers) / named["ptrt"]["median_ms"]
    assert results["speedups"]["fastest_peer"]["ratio"] == pytest.approx(fastest, abs=0.01)
    assert "same crop" in printed
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_a_whole_scan_is_also_timed_from_array_to_array(tmp_path):
    from ptrt.benchmarks.latency import array_to_array
    from ptrt.runtime.core.tasks import Task

    nib.save(phantom("t1"), tmp_path / "in.nii")
    stages = array_to_array(
        tmp_path / "in.nii", None, Task("t1", "t2"), threads=1, on_gpu=False, engines=None, rounds=1
    )
    assert list(stages) == ["prepare", "classify", "network", "restore", "total"]
    assert stages.pop("total") == pytest.approx(sum(stages.values()), abs=0.3)


def test_the_same_pixels_ratio_compares_the_row_that_skips_no_corner():
    from ptrt.benchmarks.latency import speedups

    times = {"ptrt": 10, "ptrt-whole-crop": 16, "torch-eager": 100, "peer": 50, "peer-cropped": 20}
    found = speedups([{"name": name, "median_ms": time} for name, time in times.items()])
    assert [entry["ratio"] for entry in found.values()] == [10, 5, 2, 1.25]
