"""Running the real Triton Inference Server from NVIDIA's nvidia-pytriton wheel, on this machine alone. Linux only.

pip install --no-deps --target DIR nvidia-pytriton==0.7.0
"""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ptrt.runtime.core.errors import BackendUnavailable
from ptrt.runtime.serving.repository import NAME, server_options
from ptrt.runtime.serving.requests import IMAGE, REPORT

STARTING_SECONDS, STOPPING_SECONDS = 300, 10


class Server(NamedTuple):
    http: str
    grpc: str
    pid: int

    def python_processes(self) -> list[int]:
        tasks = Path(f"/proc/{self.pid}/task").glob("*/children")
        return [int(pid) for children in tasks for pid in children.read_text().split()]

    def megabytes(self) -> float:
        """Resident, with its Python processes."""
        pages = (int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in (self.pid, *self.python_processes()))
        return sum(pages) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def serving(wheel: Path, repository: Path) -> Iterator[Server]:
    """`wheel` is where the wheel is installed. The server's log goes beside the repository."""
    home, python = wheel / "pytriton/tritonserver", f"{sys.version_info.major}.{sys.version_info.minor}"
    if not (stub := home / "python_backend_stubs" / python / "triton_python_backend_stub").is_file():
        raise BackendUnavailable(f"{wheel}: holds no Triton server for Python {python}; install nvidia-pytriton there")
    shutil.copy(stub, home / "backends/python")
    with ExitStack() as reserved:
        http, grpc = (reserved.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2))
    environment = {
        "LD_LIBRARY_PATH": f"{wheel / 'nvidia_pytriton.libs'}:{sysconfig.get_config_var('LIBDIR')}",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command: list[str | Path] = [
        home / "bin/tritonserver",
        "--backend-directory",
        home / "backends",
        "--model-repository",
        repository,
    ]
    command += [*server_options(), f"--http-port={http}", f"--grpc-port={grpc}", "--allow-metrics=false"]
    command += ["--exit-timeout-secs=3"]
    log = repository.with_name(f"{repository.name}.log")
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment) as process,
    ):
        try:
            _wait_until_ready(process, f"http://127.0.0.1:{http}/v2/models/{NAME}/ready", log)
            yield Server(f"127.0.0.1:{http}", f"127.0.0.1:{grpc}", process.pid)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOPPING_SECONDS)
            process.kill()


def _wait_until_ready(process: subprocess.Popen[bytes], address: str, log: Path) -> None:
    direct, end = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + STARTING_SECONDS
    while process.poll() is None and time.monotonic() < end:
        with suppress(OSError), direct.open(address, timeout=5):
            return
        time.sleep(0.2)
    raise BackendUnavailable(f"Triton did not start: {log.read_text(errors='replace')[-2000:]}")


def infer(protocol: Any, client: Any, scans: Mapping[str, bytes], **parameters: str) -> tuple[bytes, bytes]:
    """The image and the report. `protocol` is tritonclient.http or tritonclient.grpc."""
    inputs = [protocol.InferInput(name, [len(content)], "UINT8") for name, content in scans.items()]
    for tensor, content in zip(inputs, scans.values(), strict=True):
        tensor.set_data_from_numpy(np.frombuffer(content, np.uint8))
    result = client.infer(NAME, inputs, parameters=parameters or None)
    return result.as_numpy(IMAGE).tobytes(), result.as_numpy(REPORT).tobytes()
