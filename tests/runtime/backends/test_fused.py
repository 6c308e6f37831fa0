"""ptrt's CPU kernels, against plain NumPy and against one another."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from phantoms import phantom
from scipy import ndimage

pytest.importorskip("llvmlite")

from ptrt.runtime import BundleError
from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cpu.backend import CpuBackend
from ptrt.runtime.backends.cpu.compiler import host_targets, target_machine
from ptrt.runtime.backends.cpu.layout import AVX512, AVX_VNNI, MARGINS, PORTABLE
from ptrt.runtime.backends.cpu.program import Program
from ptrt.runtime.backends.cpu.workspace import Workspace
from ptrt.runtime.backends.cuda.driver import gpu_problem
from ptrt.runtime.bundle.graphs import FUSED, Graph
from ptrt.runtime.bundle.manifest import Bundle, GraphContent
from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.slices import MAX_SIDE

pytestmark = pytest.mark.plain_install

TASK = Task(("t1",), "t2")
# AVX-512's layout without its instructions, so that any processor checks its blocks and lanes.
WIDE = AVX512._replace(name="wide", features=(), byte_dot=None, short_dot=None)
TARGETS = pytest.mark.parametrize("target", [*host_targets(), PORTABLE, WIDE], ids=lambda target: target.name)


def random_graph(rng, wide, deep):
    """A U-Net with every kind of layer. Scales are powers of two, so that float rounding cannot differ."""
    operations = [{"op": "fold", "inputs": ["stack"], "output": f"plane {n}", "plane": n} for n in range(2)]
    operations.append({"op": "quantise", "inputs": ["plane 0", "plane 1"], "output": "x", "scale": 2**-6, "zero": 90})

    def layer(inputs, output, shape, zero=0, stride=1):
        scale = 2.0 ** -round(np.log2(60 * np.prod(shape[1:]) ** 0.5))
        arrays = {"weights": rng.integers(-127, 128, shape, np.int8), "scales": np.full(shape[0], scale, "f4")}
        arrays |= {name: rng.integers(20, 120, shape[0]).astype("f4") for name in ("biases", "blank")}
        geometry = {"stride": stride, "upsample": shape[-1] == 2, "zero": zero, "addend_scale": 0.5}
        operations.append({"op": "convolve", "inputs": inputs, "output": output, **geometry, **arrays})

    layer(["x"], "skip", (wide, 8, 3, 3), zero=30)
    layer(["skip"], "half", (deep, wide, 3, 3), stride=2)
    layer(["half"], "odd", (64, deep, 3, 3), stride=2)
    layer(["odd"], "mixed", (2 * wide, 64, 3, 3))
    layer(["mixed"], "quarter", (16, 2 * wide, 3, 3))
    layer(["quarter", "half"], "up", (deep, 16, 2, 2), zero=7)
    layer(["up"], "top", (wide, deep, 2, 2))
    layer(["top", "skip"], "sum", (wide, wide, 3, 3))
    layer(["sum"], "head", (4, wide, 1, 1), zero=None)
    return [*operations, {"op": "unfold", "inputs": ["head"], "output": "image"}]


def loaded(operations, folder, target):
    with (folder / "tensors").open("wb") as tensors:

        def store(array):
            return {"offset": tensors.tell(), "shape": array.shape, "bytes": tensors.write(array.tobytes())}

        (folder / "graph").write_text(json.dumps(operations, default=store))
    bundle = SimpleNamespace(
        folder=folder,
        network=Network((TASK,), 4, 8, 2, 2.0, True),
        content=lambda graph: GraphContent(
            (folder / "graph").read_bytes(), {"int8.tensors": (folder / "tensors").read_bytes()}
        ),
    )
    return Workspace(Program(bundle, Graph(TASK, FUSED), target))


def run(workspace, stack, mask, threads=1):
    workspace.plane("stack", *mask.shape)[:], workspace.plane("mask", *mask.shape)[:] = stack, mask
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda share: share(), workspace.shares(*mask.shape, threads)))
    return workspace.outputs(*mask.shape)[0][0].copy()


def in_numpy(operations, stack, mask):
    """As docs/bundle-format.md defines each operation."""
    height, width = mask.shape
    folded = stack.reshape(2, height // 2, 2, width // 2, 2).transpose(0, 2, 4, 1, 3).reshape(8, height // 2, -1)
    maps = {"x": (np.floor(folded * 64 + 90.5).clip(0, 255), 90)}
    for layer in operations[3:-1]:
        (source, zero), weights = maps[layer["inputs"][0]], layer["weights"].astype(float)
        if layer["upsample"]:
            sums = np.einsum("iyx,oiab->oyaxb", source - zero, weights).reshape(len(weights), 2 * source.shape[1], -1)
        else:
            side, step = weights.shape[-1], layer["stride"]
            patches = sliding_window_view(
                np.pad(source - zero, [(0, 0), *[(side // 2,) * 2] * 2]), (side, side), (1, 2)
            )
            sums = np.einsum("iyxab,oiab->oyx", patches[:, ::step, ::step], weights, optimize=True)
        made = sums * layer["scales"][:, None, None] + layer["biases"][:, None, None]
        made += sum(layer["addend_scale"] * maps[name][0] for name in layer["inputs"][1:])
        cell = height // made.shape[1]
        tissue = mask.reshape(-1, cell, width // cell, cell).any(axis=(1, 3))
        near = ndimage.maximum_filter(tissue, 2 * MARGINS[cell > 2] + 1, mode="constant")
        made = made if layer["zero"] is None else np.floor(made + 0.5).clip(0, 255)
        maps[layer["output"]] = np.where(near, made, layer["blank"][:, None, None]), layer["zero"]
    return maps["head"][0].reshape(2, 2, height // 2, -1).transpose(2, 0, 3, 1).reshape(height, width)


@TARGETS
@settings(max_examples=12)
@given(seed=st.integers(0, 999), wide=st.sampled_from([16, 48, 64]), deep=st.sampled_from([16, 64, 112]))
def test_any_size_and_mask_give_numpy_s_answer(target, tmp_path_factory, seed, wide, deep):
    rng = np.random.default_rng(seed)
    operations = random_graph(rng, wide, deep)
    workspace = loaded(operations, tmp_path_factory.mktemp("fused"), target)
    for share in (1, 0.003, 0, 0.03):  # one workspace, so that anything stale would show
        size = 8 * rng.integers(1, 9, 2)
        stack, mask = rng.integers(-200, 400, (2, *size)) / 128, rng.random(size) < share
        found = run(workspace, stack, mask, threads=int(rng.integers(1, 4)))
        np.testing.assert_array_equal(found, in_numpy(operations, stack, mask))


@TARGETS
@pytest.mark.parametrize("wide", [112, 128])
def test_extreme_weights_and_inputs_overflow_nothing(target, tmp_path, wide):
    """At 112 inputs Winograd's outputs just fit in 32 bits, and at 128 the layer must run directly."""
    rng = np.random.default_rng(0)
    operations = random_graph(rng, wide, 16)
    operations[9]["biases"][:] = 1e6  # every input of the next layer is 255
    operations[10]["weights"][::2], operations[10]["weights"][1::2] = 127, -128
    operations[10]["scales"][:] = 2.0**-19
    stack, mask = rng.integers(0, 256, (2, 24, 40)) / 128, np.ones((24, 40), bool)
    found = run(loaded(operations, tmp_path, target), stack, mask)
    np.testing.assert_array_equal(found, in_numpy(operations, stack, mask))


@pytest.mark.skipif(not host_targets(), reason="LLVM may lack x86 here")
@pytest.mark.parametrize("target", [AVX512, AVX_VNNI], ids=lambda target: target.name)
def test_the_vnni_kernels_are_valid_and_compile_to_its_dot_product(target):
    from llvmlite import binding

    from ptrt.runtime.backends.cpu.kernels import build

    (module := binding.parse_assembly(str(build(target)))).verify()
    code = target_machine(target).emit_assembly(module)
    assert "vpdpbusd" in code and "vpdpwssd" in code and "vpmaddwd" not in code
    assert ("zmm" in code) == (target is AVX512)


def test_the_largest_slice_fits_and_a_larger_one_is_refused(tmp_path):
    rng = np.random.default_rng(0)
    operations = random_graph(rng, 16, 16)
    workspace = loaded(operations, tmp_path, next(iter(host_targets()), PORTABLE))
    stack, mask = rng.integers(0, 256, (2, MAX_SIDE, MAX_SIDE)) / 128, np.ones((MAX_SIDE, MAX_SIDE), bool)
    np.testing.assert_array_equal(run(workspace, stack, mask), in_numpy(operations, stack, mask))
    for size in ((MAX_SIDE + 8, 8), (12, 16), (0, 8)):
        with pytest.raises(ValueError, match="does not suit"):
            workspace.shares(*size)


@pytest.mark.parametrize(
    ("number", "change"),
    [
        (0, {"plane": 2}),
        (2, {"inputs": ["plane 0"]}),
        (2, {"inputs": ["plane 0", "nothing"]}),
        (3, {"inputs": ["plane 0"]}),
        (3, {"weights": {"offset": 10**7, "shape": [16, 8, 3, 3]}}),
        (3, {"weights": np.ones((16, 8, 5, 5), np.int8)}),
        (3, {"stride": 3}),
        (3, {"zero": 256}),
        (3, {"scales": np.ones(4, "f4")}),
        (3, {"weights": np.ones((16, 8, 2, 2), np.int8), "upsample": True}),
        (4, {"output": "skip"}),
        (8, {"inputs": ["quarter", "skip"]}),
        (10, {"addend_scale": "half"}),
        (11, {"stride": 2}),
        (12, {"inputs": ["sum"]}),
        (12, {"op": "exp", "output": "more"}),
    ],
)
def test_a_graph_whose_parts_do_not_fit_never_reaches_the_kernels(tmp_path, number, change):
    operations = random_graph(np.random.default_rng(0), 16, 16)
    operations[number] |= change
    with pytest.raises(BundleError, match="not a valid graph"):
        loaded(operations, tmp_path, PORTABLE)


def test_float_operations(tmp_path):
    steps = [("clip", ["x"], -6, 3), ("exp", ["clip"], 0, 0), ("product", ["exp", "y"], 0, 0)]
    steps += [("mix", ["product", "x"], 0.75, -2), ("unfold", ["mix"], 0, 0)]
    operations = [{"op": "fold", "inputs": ["stack"], "output": name, "plane": n} for n, name in enumerate("xy")]
    operations += [{"op": op, "inputs": inputs, "output": op, "a": a, "b": b} for op, inputs, a, b in steps]
    operations[-1]["output"] = "image"
    x, y = stack = np.random.default_rng(0).normal(0, 4, (2, 16, 24))
    found = run(loaded(operations, tmp_path, PORTABLE), stack, np.ones(x.shape, bool))
    np.testing.assert_allclose(found, 0.75 * np.exp(x.clip(-6, 3)) * y - 2 * x, rtol=1e-4, atol=1e-3)


@TARGETS
def test_every_instruction_set_answers_the_bundled_probe_as_calibration_did(target):
    bundle = Bundle()
    with CpuBackend(bundle, Settings(FUSED), target) as backend:
        for task, noisy in product((TASK, bundle.network.tasks[-1]), (False, True)):
            recorded = bundle.measured(Graph(task, FUSED, noisy))["probe_db"]
            assert backend.answer_probe(task, noisy) == pytest.approx(recorded, abs=0.051)


@pytest.mark.skipif(not host_targets() or not gpu_problem(), reason="the kernels are not the default here")
def test_a_broken_llvmlite_is_passed_over_aloud_or_refused(ptrt, tmp_path):
    (tmp_path / "llvmlite.py").write_text("raise OSError('bad ELF header')")
    phantom("t1", shape=(132, 156, 12), spacing=(1, 1, 9)).to_filename(tmp_path / "t1.nii")
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    assert "bad ELF header" in ptrt("synth", "t1.nii", "out.nii", "--backend", "cpu", status=2, **options).stderr
    done = ptrt("synth", "t1.nii", "out.nii", **options)
    assert "passed over cpu int8" in done.stderr
    assert "onnx-cpu, int8" in done.stdout


def test_without_avx2_the_cpu_back_end_runs_onnx_runtime_s_graph():
    with CpuBackend(Bundle(), Settings("int8"), PORTABLE) as backend:
        assert backend.graph(TASK).name == "t1-t2.int8"


@pytest.mark.skipif(not host_targets(), reason="this processor does not run the kernels")
def test_a_cold_warm_damaged_or_unwritable_cache_gives_the_same_file(ptrt, tmp_path):
    phantom("t1", shape=(132, 156, 12), spacing=(1, 1, 9)).to_filename(tmp_path / "t1.nii")

    def made(home):
        environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / home), "TMPDIR": str(tmp_path)}
        ptrt("synth", "t1.nii", "out.nii", "--backend", "cpu", "--overwrite", cwd=tmp_path, env=environment)
        return (tmp_path / "out.nii").read_bytes()

    cold = made("cache")
    (entry,) = (tmp_path / "cache").rglob("*.kernels")
    sound, written = entry.read_bytes(), entry.stat().st_ino
    assert (made("cache"), entry.stat().st_ino) == (cold, written)
    entry.write_bytes(sound[:1000] + bytes(1000) + sound[2000:])
    assert (made("cache"), entry.read_bytes()) == (cold, sound)
    assert made("t1.nii") == cold
