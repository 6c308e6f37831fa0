"""Many requests of mixed shapes to the real Triton server, beside `ptrt batch` on the same scans.

python -m ptrt.benchmarks.serving SCANS WHEEL_DIR
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ptrt.benchmarks import command
from ptrt.benchmarks.cohort_throughput import link_cohort, nifti_scans
from ptrt.benchmarks.latency import median_and_tail
from ptrt.benchmarks.triton_server import Server, infer, serving
from ptrt.runtime.cohort import Cohort
from ptrt.runtime.core.errors import require
from ptrt.runtime.core.files import write_json
from ptrt.runtime.serving.repository import write_repository

FIFTHS = 5


def load(server: Server, scans: list[Path], requests: int, clients: int) -> dict[str, Any]:
    protocol = require("tritonclient.grpc", "dev", "this benchmark")
    contents, client = [scan.read_bytes() for scan in scans], protocol.InferenceServerClient(server.grpc)

    def ask(turn: int) -> tuple[float, float]:
        start = time.perf_counter()
        infer(protocol, client, {"T1": contents[turn % len(contents)]}, target="t2")
        return time.perf_counter() - start, server.megabytes()

    start = time.perf_counter()
    with client, ThreadPoolExecutor(clients) as pool:
        seconds, memory = zip(*pool.map(ask, range(requests)), strict=True)
    fifths = (memory[requests * part // FIFTHS : requests * (part + 1) // FIFTHS] for part in range(FIFTHS))
    return {
        "seconds_per_scan": (time.perf_counter() - start) / requests,
        **median_and_tail(seconds),
        "peak_mb_by_fifth": [round(max(part)) for part in fifths if part],
    }


def benchmark(
    folder: Annotated[Path, Argument(metavar="SCANS", help="Real T1 scans with BraTS or BIDS names.")],
    wheel: Annotated[Path, Argument(metavar="WHEEL_DIR", help="Where nvidia-pytriton is installed.")],
    requests: Annotated[int, Option(min=1)] = 500,
    clients: Annotated[int, Option(min=1)] = 4,
    cohort: Annotated[int, Option(min=1, help="The scans for `ptrt batch`. Make it a multiple of their count.")] = 100,
    model: command.Model = None,
    json: Path | None = None,
) -> None:
    """Time the served model against a cohort."""
    scans = nifti_scans(folder, "t1")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        write_repository(scratch / "models", model=model)
        with serving(wheel, scratch / "models") as server:
            found = load(server, scans, requests, clients)
        link_cohort(scans, scratch / "in", "t1", cohort)
        start = time.perf_counter()
        made = Cohort(scratch / "in", scratch / "out", source="t1", model=model).run().made
        found["ratio_to_batch"] = found["seconds_per_scan"] / ((time.perf_counter() - start) / len(made))
    print(f"{requests} requests of {len(scans)} scans from {clients} clients")
    print("per scan     {seconds_per_scan:.3f} s, {ratio_to_batch:.2f}x that of ptrt batch".format(**found))
    print("latency      {median_ms:.0f} ms at the median, {p95_ms:.0f} ms at the 95th percentile".format(**found))
    print(f"peak memory  {', '.join(map(str, found['peak_mb_by_fifth']))} MB, by fifth of the run")
    if json:
        write_json(json, found)


if __name__ == "__main__":
    command.run(benchmark)
