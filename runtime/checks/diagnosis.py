"""`ptrt doctor`: what is wrong with this installation, and what each back end does when asked the bundle's probe."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda.driver import gpu_problem, install_for_driver
from ptrt.runtime.backends.cuda.onnx_cuda import SWAP
from ptrt.runtime.backends.registry import BACKENDS, open_backend
from ptrt.runtime.bundle.identification import Classifier
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.checks.machine import Driver
from ptrt.runtime.core.errors import PtrtError, install_hint

CHECK_DRIVER = "check that `nvidia-smi` lists a GPU, and that a container is started with --gpus all"
# The start of the name of the distribution that each GPU back end needs, and how to get it.
NEEDS = {
    "tensorrt": ("tensorrt", install_for_driver("tensorrt")),
    "torch-cuda": ("triton", f"{install_hint('train')}, with PyTorch's CUDA build"),
    "onnx-cuda": ("onnxruntime-gpu", SWAP),
}
TRIAL = """
import sys
sys.path[:] = filter(None, sys.path)  # -c adds the working folder, where the ptrt command would not look
from ptrt.runtime.checks.diagnosis import _trial
_trial(*sys.argv[1:])
"""


class BackendState(NamedTuple):
    name: str
    precision: str
    works: bool
    detail: str
    """Its device and its agreement on the probe, or the cause and the remedy."""


def installation_problems(libraries: dict[str, str], driver: Driver | None) -> list[str]:
    """Each is one line that ends with its remedy."""
    problems = []
    if len(runtimes := [name for name in libraries if name in ("onnxruntime", "onnxruntime-gpu")]) > 1:
        for_cpu = "run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime`"
        problems.append(
            f"{' and '.join(runtimes)} are both installed, and overwrite each other's files; "
            f"{SWAP if driver and driver.gpus else for_cpu}"
        )
    if driver is None or not driver.gpus:
        return problems
    served = driver.cuda[0]
    for name, version in libraries.items():
        stem, suffix, built_for = name.partition("-cu")
        if name == "cuda-bindings":
            built_for, install = version.split(".")[0], f"pip install 'cuda-bindings<{served + 1}'"
        elif suffix:
            install = f"pip uninstall -y {stem} {name} {name}-libs {name}-bindings && pip install {stem}-cu{served}"
        else:
            continue
        if int(built_for) > served:
            problems.append(
                f"{name} {version} is for CUDA {built_for}, and the driver serves CUDA {served}; "
                f"update the driver, or run `{install}`"
            )
    return problems


def backend_states(bundle: Bundle, engines: Path | None, libraries: dict[str, str]) -> Iterator[BackendState]:
    """In the order that `auto` tries them. Where a back end's best precision fails, the next is tried too."""
    no_gpu = gpu_problem()
    for name, entry in BACKENDS.items():
        precisions = list(entry.kinds)
        if entry.on_gpu and no_gpu:
            needed, install = NEEDS[name]
            then = "" if any(library.startswith(needed) for library in libraries) else f", then {install}"
            yield BackendState(name, precisions[0], False, f"no usable GPU: {no_gpu}; {CHECK_DRIVER}{then}")
            continue
        causes = set()
        for precision in precisions:
            state = try_backend(name, precision, bundle, engines)
            if state.detail not in causes:
                yield state
            if state.works:
                break
            causes.add(state.detail)


def try_backend(name: str, precision: str, bundle: Bundle, engines: Path | None) -> BackendState:
    """In a process of its own, because a broken GPU library may crash, and may spoil the next one's CUDA context."""
    command = [sys.executable, "-c", TRIAL, name, precision, str(bundle.folder), str(engines or "")]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace", check=False)
    if done.returncode:
        detail = f"crashed with status {done.returncode}; reinstall its libraries, or choose another --backend"
        return BackendState(name, precision, False, detail)
    verdict = next(line for line in reversed(done.stdout.splitlines()) if line.startswith('{"works"'))
    return BackendState(name, precision, **json.loads(verdict))


def _trial(name: str, precision: str, folder: str, engines: str) -> None:
    settings = Settings(
        precision, engines=Path(engines) if engines else None, notify=lambda message: print(message, file=sys.stderr)
    )
    try:
        bundle = Bundle(folder)
        with open_backend(name, bundle, settings) as backend:
            task = bundle.network.tasks[0]
            works, detail = True, f"{backend.device}, probe {backend.prove(task):.1f} dB on {backend.graph(task).name}"
        Classifier(bundle)  # every synthesis needs it, and so ONNX Runtime, whatever the back end
    except PtrtError as error:
        works, detail = False, str(error).replace("run `ptrt doctor`, or ", "")
    except Exception as error:  # a broken library can raise anything, and reporting that is the job here
        works, detail = False, f"{type(error).__name__}: {error}; reinstall its libraries"
    print("\n" + json.dumps({"works": works, "detail": " ".join(detail.split())}))  # libraries may print too
