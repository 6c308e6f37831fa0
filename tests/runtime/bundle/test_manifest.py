"""Bundles as they reach users: linked, or with a manifest that was edited."""

import json
import os
import shutil

import pytest

from ptrt.runtime import BundleError
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.registry import open_backend
from ptrt.runtime.bundle.graphs import FP32, Graph
from ptrt.runtime.bundle.manifest import BUNDLED, Bundle, manifest_hash
from ptrt.runtime.core.tasks import Task

pytestmark = pytest.mark.plain_install

TASK = Task(("t2", "t1"), "flair")


@pytest.mark.parametrize("link", [os.symlink, os.link], ids=["as DataLad keeps it", "as uv installs it"])
def test_a_bundle_of_links_runs(link, tmp_path):
    (tmp_path / "bundle").mkdir()
    for number, file in enumerate(BUNDLED.iterdir()):
        link(shutil.copy(file, tmp_path / f"object-{number}"), tmp_path / "bundle" / file.name)
    for precision in ("fp32", "int8"):
        with open_backend("onnx-cpu", Bundle(tmp_path / "bundle"), Settings(precision)) as backend:
            assert backend.prove(TASK) > 35


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("format_version",), "3"),
        (("network",), []),
        (("network", "steps"), 0),
        (("network", "stride"), 12),
        (("network", "stride"), "8"),
        (("network", "context_slices"), 4),
        (("network", "context_mm"), None),
        (("network", "tasks"), []),
        (("network", "tasks"), ["t1-t1"]),
        (("network", "tasks"), [7]),
        (("network", "labels"), ["ct"]),
        (("network", "outputs"), ["deviation"]),
        (("network", "colour"), "red"),
        (("files",), None),
        (("files", "../other"), "0"),
        (("graphs", "t1-t2.fp32"), {}),
        (("graphs", "t1-t2.fp32", "probe_db"), "high"),
        (("graphs", "t1-t2.fp32", "row"), [0]),
    ],
)
def test_a_bad_value_is_refused_even_under_a_matching_hash(keys, value, tmp_path):
    manifest = part = Bundle().manifest
    for key in keys[:-1]:
        part = part[key]
    part[keys[-1]] = value
    (tmp_path / "manifest.json").write_text(json.dumps({**manifest, "hash": manifest_hash(manifest)}))
    with pytest.raises(BundleError, match="the bundle is damaged"):
        Bundle(tmp_path)


def test_another_task_s_row_fails_the_probe():
    bundle = Bundle()
    bundle.measured(Graph(TASK, FP32))["row"] = bundle.measured(Graph(Task(("t2", "t1c"), "flair"), FP32))["row"]
    with open_backend("onnx-cpu", bundle, Settings(FP32)) as backend:
        assert backend.answer_probe(TASK, noisy=False) < 50


def test_auto_runs_a_fused_graph_whose_onnx_twin_was_rejected():
    from ptrt.runtime.backends.cpu.compiler import host_targets
    from ptrt.runtime.backends.selection import Selector

    if not host_targets():
        pytest.skip("this processor cannot run the fused kernels")
    bundle = Bundle()
    del bundle.manifest["graphs"][f"{TASK.key}.int8"]
    selector = Selector(bundle, "cpu", None, 1, None, print)
    backend, passed_over = selector.choose(TASK)[:2]
    assert (backend.graph(TASK).name, passed_over) == (f"{TASK.key}.fused", ())
    selector.close()
