import os
import re
from types import SimpleNamespace

import pytest

from ptrt.runtime.backends.cuda.driver import gpu_problem
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.checks import diagnosis, machine
from ptrt.runtime.checks.diagnosis import BackendState, installation_problems
from ptrt.runtime.checks.machine import Driver

pytestmark = pytest.mark.plain_install

CUDA_12 = Driver("550.54.15", (12, 4), ("NVIDIA A100, sm_80, 40.0 GiB",))


def hide(monkeypatch, folder, module, source):
    """Child processes find this module in place of the installed one."""
    (folder / f"{module}.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)


@pytest.mark.skipif(not gpu_problem(), reason="this machine has a GPU")
def test_a_plain_install_with_no_gpu(ptrt, monkeypatch, tmp_path):
    hide(monkeypatch, tmp_path, "torch", "raise ImportError('No module named torch')")
    done = ptrt("doctor")
    assert done.stderr == ""
    assert re.search(r"^Libraries .*onnxruntime \d", done.stdout, re.MULTILINE)
    assert f"hash {Bundle().hash[:12]}" in done.stdout
    for name in ("tensorrt", "torch-cuda", "onnx-cuda"):
        assert re.search(rf"^{name} fp16 +unavailable: no usable GPU: .*nvidia-smi", done.stdout, re.MULTILINE)
    assert float(re.search(r"^cpu \w+ +ok: CPU, probe (\S+) dB", done.stdout, re.MULTILINE)[1]) > 30
    assert re.search(r"^torch fp32 +unavailable: .*pip install '.\[train\]'", done.stdout, re.MULTILINE)


@pytest.mark.skipif(not gpu_problem(), reason="this machine has a GPU")
def test_broken_libraries_are_reported_and_the_doctor_survives(ptrt, monkeypatch, tmp_path):
    hide(monkeypatch, tmp_path, "torch", "import os; os._exit(139)")
    hide(monkeypatch, tmp_path, "onnxruntime", "print('noise', end=''); raise OSError('bad\\nELF header')")
    done = ptrt("doctor", status=1)
    assert "unavailable: OSError: bad ELF header; reinstall" in done.stdout
    assert "unavailable: crashed with status 139" in done.stdout
    assert done.stderr == "ptrt: no back end works here; repair one as shown above\n"


def test_with_a_gpu_each_precision_is_tried_until_one_works(monkeypatch):
    def attempt(name, precision, *_):
        detail = "not installed" if name == "tensorrt" else precision
        return BackendState(name, precision, name != "tensorrt" and precision != "int8", detail)

    monkeypatch.setattr(diagnosis, "gpu_problem", lambda: None)
    monkeypatch.setattr(diagnosis, "try_backend", attempt)
    assert [state[:3] for state in diagnosis.backend_states(Bundle(), None, {})] == [
        ("tensorrt", "fp16", False),
        ("torch-cuda", "fp16", True),
        ("onnx-cuda", "fp16", True),
        ("cpu", "int8", False),
        ("cpu", "fp32", True),
        ("onnx-cpu", "int8", False),
        ("onnx-cpu", "fp32", True),
        ("torch", "fp32", True),
    ]


def test_the_two_onnx_runtimes_clash(monkeypatch, tmp_path):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (folder := tmp_path / f"{name}-1.99.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.99\n")
    (tmp_path / "hollow-1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    libraries = {name: version for name, version in machine.find_libraries().items() if "onnxruntime" in name}
    assert libraries == {"onnxruntime": "1.99", "onnxruntime-gpu": "1.99"}
    (without_gpu,), (with_gpu,) = (installation_problems(libraries, driver) for driver in (None, CUDA_12))
    assert without_gpu.endswith("pip install onnxruntime`")
    assert "pip install 'onnxruntime-gpu" in with_gpu
    assert installation_problems({"onnxruntime-gpu": "1.99"}, CUDA_12) == []


def test_libraries_too_new_for_the_driver():
    libraries = {"cuda-bindings": "13.0.1", "tensorrt": "11.0", "tensorrt-cu13": "11.0", "tensorrt-rtx-cu12": "1.7"}
    bindings, tensorrt = installation_problems(libraries, CUDA_12)
    assert bindings.endswith("run `pip install 'cuda-bindings<13'`")
    assert tensorrt.endswith("pip install tensorrt-cu12`")
    assert installation_problems(libraries, CUDA_12._replace(cuda=(13, 0))) == []


@pytest.mark.parametrize(
    ("cpuinfo", "features"),
    [
        ("model name\t: Xeon\nflags\t\t: sse avx2 avx512_vnni\n", ("avx2", "avx512_vnni")),
        ("model name\t: Xeon\nFeatures\t: fp asimd asimddp\n", ("asimd", "asimddp")),
        ("model name\t: Xeon\n", None),
    ],
)
def test_cpu_features(monkeypatch, tmp_path, cpuinfo, features):
    monkeypatch.setattr(machine, "CPUINFO", tmp_path / "cpuinfo")
    machine.CPUINFO.write_text(cpuinfo)
    assert machine.find_processor() == ("Xeon", features)


def test_the_driver_and_its_gpus(monkeypatch, tmp_path):
    def give(pointer, value):
        getattr(pointer, "_obj", pointer).value = value
        return 0

    driver = SimpleNamespace(
        cuDriverGetVersion=lambda out: give(out, 12040),
        cuDeviceGetCount=lambda out: give(out, 2),
        cuDeviceGet=lambda out, index: 999 if index else give(out, 0),
        cuDeviceGetName=lambda out, size, device: give(out, b"NVIDIA A100"),
        cuDeviceGetAttribute=lambda out, which, device: give(out, {75: 8, 76: 0}[which]),
        cuDeviceTotalMem_v2=lambda out, device: give(out, 40 * 2**30),
    )
    monkeypatch.setattr(machine, "load_driver", lambda: driver)
    monkeypatch.setattr("ptrt.runtime.backends.cuda.driver.load_driver", lambda: driver)
    monkeypatch.setattr(machine, "gpu_problem", lambda: None)
    monkeypatch.setattr(machine, "DRIVER_RELEASE", tmp_path / "version")
    machine.DRIVER_RELEASE.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024\n")
    assert machine.find_driver() == CUDA_12._replace(gpus=(*CUDA_12.gpus, "device 1 does not answer (CUDA error 999)"))
