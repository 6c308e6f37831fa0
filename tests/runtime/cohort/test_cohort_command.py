"""`ptrt batch` as whole processes: its exit status, and equal images after kills, from shards and from Dask."""

import csv
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from phantoms import write_subject

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")

TASK = ("--from", "t1", "--to", "t2")
SUBJECTS = 6
PTRT = (sys.executable, "-m", "ptrt.cli")

# Dies by SIGKILL just before the Nth time that it opens, renames or removes something in the output folder.
DOOMED = """
import itertools, os, signal, sys
from ptrt.cli.main import main
last, count, out = int(sys.argv.pop()), itertools.count(), sys.argv[3]
def hook(event, arguments):
    writes = event in ("os.rename", "os.remove") or event == "open" and str(arguments[0]).endswith(".part")
    if writes and str(arguments[0]).startswith(out) and next(count) == last:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
main()
"""
PLAIN_INSTALL = """
import sys
sys.modules.update(dict.fromkeys(["torch", "scipy", "skimage", "onnx", "dask", "distributed", "psutil"]))
def hook(event, arguments):
    assert not event.startswith("socket.connect"), event
sys.addaudithook(hook)
from ptrt.cli.main import main
main()
"""


def images(out):
    return {path.relative_to(out): path.read_bytes() for path in out.rglob("*.nii.gz")}


def statuses(out):
    with (out / "summary.csv").open() as stream:
        return [row["status"] for row in csv.DictReader(stream)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("brats")
    for seed in range(SUBJECTS):
        write_subject(root, f"BraTS2021_{seed:05}", seed, ("t1", "seg"), shape=(66, 78, 16), spacing=(2, 2, 7))
    return root


@pytest.fixture(scope="module")
def unbroken(root, tmp_path_factory):
    """Made with none of the extras, and no connection."""
    out = tmp_path_factory.mktemp("unbroken")
    done = subprocess.run([sys.executable, "-c", PLAIN_INSTALL, "batch", root, out, *TASK], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert len(set(images(out).values())) == SUBJECTS
    return images(out)


def test_a_dry_run_shows_the_plan_and_writes_nothing(ptrt, root, tmp_path):
    lines = ptrt("batch", root, tmp_path / "out", "--dry-run").stdout.splitlines()
    name = "BraTS2021_00000/BraTS2021_00000"
    assert f"make    {name}_flair.nii.gz from {name}_t1.nii.gz" in lines
    assert f"ignore  {name}_seg.nii.gz: a mask or label map" in lines
    assert lines[-1] == "Would make 12 and keep 0. Nothing was written."
    assert not (tmp_path / "out").exists()


def test_bad_cases_are_named_and_the_rest_go_on(ptrt, root, tmp_path):
    folder = shutil.copytree(root / "BraTS2021_00000", tmp_path / "in")
    (folder / "cut_t1.nii.gz").write_bytes((folder / "BraTS2021_00000_t1.nii.gz").read_bytes()[:5000])
    (folder / "gone\x1b_t1.nii.gz").symlink_to("nowhere")
    done = ptrt("batch", folder, tmp_path / "out", *TASK, status=3)
    assert "failed: cut_t1.nii.gz: cannot be read" in done.stderr
    assert "failed: gone\\x1b_t1.nii.gz: no such file" in done.stderr
    assert "3 of 3 scans" in done.stderr and "Made 1, kept 0, failed 2" in done.stdout


@pytest.mark.parametrize("options", [("--shard", "two"), ("--backend", "cpu", "--precision", "fp16")])
def test_a_refusal_is_one_line_and_writes_nothing(ptrt, root, tmp_path, options):
    done = ptrt("batch", root / "BraTS2021_00000", tmp_path / "out", *options, status=2)
    assert len([line for line in done.stderr.splitlines() if "note:" not in line]) == 1
    assert not (tmp_path / "out").exists()


def test_a_terminal_gets_a_progress_bar(root, tmp_path):
    import termios

    screen, terminal = os.openpty()
    if not hasattr(termios, "tcsetwinsize"):
        pytest.skip("needs Python 3.11 to size a terminal")
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([*PTRT, "batch", root, tmp_path, *TASK, "--shard", "1/3"], stderr=terminal, check=True)
    shown = os.read(screen, 2**16) if select.select([screen], [], [], 0)[0] else b""
    os.close(screen), os.close(terminal)
    assert b"%|" in shown and b"/2 [" in shown


def test_kills_at_random_points_change_nothing(root, unbroken, tmp_path):
    rng, kills, first_seen = random.Random(7), 0, {}
    while True:
        last = rng.randrange(16 + 2 * kills)
        command = [sys.executable, "-c", DOOMED, "batch", root, tmp_path, *TASK, str(last)]
        status = subprocess.run(command, capture_output=True).returncode
        assert images(tmp_path).items() <= unbroken.items()
        for path in tmp_path.rglob("*.nii.gz"):  # what is finished is not done again
            assert first_seen.setdefault(path, path.stat().st_mtime_ns) == path.stat().st_mtime_ns
        if status != -signal.SIGKILL:
            break
        kills += 1
    assert status == 0 and kills >= 4
    assert images(tmp_path) == unbroken and statuses(tmp_path) == ["done"] * SUBJECTS
    assert not list(tmp_path.rglob("*.part"))


def test_shards_share_a_folder(ptrt, root, unbroken, tmp_path):
    done = ptrt("batch", root, tmp_path, *TASK, "--shard", "1/3")
    assert "4 of other shards are pending" in done.stdout
    assert statuses(tmp_path) == ["done"] * 2 + ["pending"] * 4
    # The third runs twice over, as when a job is requeued while it still lives.
    command = [*PTRT, "batch", root, tmp_path, *TASK, "--threads", "1", "--shard"]
    shards = [subprocess.Popen([*command, share]) for share in ("2/3", "3/3", "3/3")]
    assert [shard.wait() for shard in shards] == [0, 0, 0]
    assert images(tmp_path) == unbroken and statuses(tmp_path) == ["done"] * SUBJECTS
    assert (tmp_path / "summary.html").read_text().count("<img") == SUBJECTS


def test_a_scheduler_that_does_not_answer_is_refused(ptrt, root, tmp_path):
    pytest.importorskip("distributed")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        impatient = {**os.environ, "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "200ms"}
        done = ptrt("batch", root, tmp_path / "out", "--scheduler", address, status=2, env=impatient)
    assert "cannot reach a Dask scheduler" in done.stderr and not (tmp_path / "out").exists()


def test_dask_outlives_a_worker(root, unbroken, tmp_path):
    distributed = pytest.importorskip("distributed")
    from distributed.utils import LoopRunner

    async def start():
        # Dask opens an HTTP port even with no dashboard, so that is put on the loopback too.
        scheduler = distributed.Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0")
        return await scheduler

    out, loop = tmp_path / "out", LoopRunner()
    with ExitStack() as stack:

        def spawn(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        loop.start()
        stack.callback(loop.stop)
        scheduler = loop.run_sync(start)
        stack.callback(loop.run_sync, scheduler.close)
        local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--no-nanny")
        worker = (sys.executable, "-m", "distributed.cli.dask_worker", scheduler.address, *local, "--nthreads", "1")
        logs = [tmp_path / f"{name}.log" for name in ("doomed", "spared")]
        doomed, _ = (
            spawn(*worker, "--name", log.stem, "--local-directory", tmp_path, stderr=stack.enter_context(log.open("w")))
            for log in logs
        )
        wait_until(lambda: len(scheduler.running) == 2)
        run = spawn(*PTRT, "batch", root, out, *TASK, "--scheduler", scheduler.address)
        wait_until(lambda: "ptrt loaded model" in logs[0].read_text() or run.poll() is not None)
        doomed.kill()
        assert len(images(out)) < SUBJECTS
        assert run.wait(120) == 0
    assert images(out) == unbroken and statuses(out) == ["done"] * SUBJECTS
    assert [log.read_text().count("ptrt loaded model") for log in logs] == [1, 1]
    assert "threads: 1" in logs[1].read_text()
    assert not list(out.rglob("*.part"))


def test_dask_gives_up_once_its_last_worker_is_gone(root, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    from ptrt.runtime import PtrtError
    from ptrt.runtime.cohort import Cohort, executors

    monkeypatch.setattr(executors, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(executors, "PATIENCE_SECONDS", 0.2)
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
    said = []
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, local_directory=tmp_path, **local) as cluster:
        cohort = Cohort(root, tmp_path / "out", source="t1")
        with pytest.raises(PtrtError, match="all of its workers are gone"):
            cohort.run(
                scheduler=cluster.scheduler_address,
                progress=lambda finished, total, records: finished and cluster.scale(0),
                notify=said.append,
            )
    assert "has lost its last worker" in said[-1]
