"""Where cases run: on this machine's threads, or on Dask's workers. Each yields a function from cases to records."""

import logging
import queue
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ptrt.runtime.cohort.planning import Case
from ptrt.runtime.cohort.records import Record
from ptrt.runtime.cohort.request import ModelChoice, Request
from ptrt.runtime.cohort.store import Store
from ptrt.runtime.cohort.worker import Worker, fail
from ptrt.runtime.core.errors import BackendUnavailable, InputError, PtrtError, require
from ptrt.runtime.core.threads import granted_threads

Execute = Callable[[Sequence[Case]], Iterator[list[Record]]]

POLL_SECONDS = 2.0
PATIENCE_SECONDS = 120.0  # long enough for a nanny to restart a worker


@contextmanager
def on_threads(request: Request, notify: Callable[[str], None]) -> Iterator[Execute]:
    worker = Worker(request.model, notify)
    pool = ThreadPoolExecutor(worker.scans_at_once, thread_name_prefix="ptrt-cohort")

    def execute(cases: Sequence[Case]) -> Iterator[list[Record]]:
        for future in as_completed([pool.submit(worker.process, request, case) for case in cases]):
            yield future.result()

    try:
        yield execute
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        worker.close()  # scans that still wait for the model now give up
        pool.shutdown()


@contextmanager
def on_dask(request: Request, notify: Callable[[str], None], address: str) -> Iterator[Execute]:
    distributed = require("distributed", "cluster", "--scheduler")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BackendUnavailable(f"{address}: cannot reach a Dask scheduler ({error}); check the address") from error

    def execute(cases: Sequence[Case]) -> Iterator[list[Record]]:
        run = uuid.uuid4().hex
        # Bound in a partial, because Dask looks inside a task's arguments for other tasks.
        futures = {
            client.submit(partial(_process_on_worker, request, case), key=f"ptrt-{run}-{index}"): case
            for index, case in enumerate(cases)
        }
        try:
            for future in _as_completed(client, list(futures), address, notify):
                try:
                    yield future.result()
                except distributed.KilledWorker:
                    yield fail(request, futures[future], "every Dask worker that took it died; give them more memory")
        except (CancelledError, OSError, RuntimeError) as error:  # a closed client raises the last
            raise PtrtError(f"{address}: lost the scheduler ({error}); run the same command to resume") from error

    with client:
        yield execute


def _as_completed(client: Any, futures: list[Any], address: str, notify: Callable[[str], None]) -> Iterator[Any]:
    """Dask waits for ever without workers. That suits a cluster that is still starting, but not one that has died."""
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    last_seen, alone = (time.monotonic(), False) if client.nthreads() else (None, True)
    if alone:
        notify(f"{address} has no workers yet; waiting for one")
    for _ in futures:
        while True:
            with suppress(queue.Empty):
                future = finished.get(timeout=POLL_SECONDS)
                break
            if client.nthreads():
                last_seen, alone = time.monotonic(), False
            elif not alone:
                alone = True
                notify(f"{address} has lost its last worker; waiting {PATIENCE_SECONDS:.0f} s for another")
            elif last_seen and time.monotonic() - last_seen > PATIENCE_SECONDS:
                raise PtrtError(
                    f"{address}: all of its workers are gone; start some, and run the same command to resume"
                )
        last_seen, alone = time.monotonic(), False
        yield future


_loading = threading.Lock()
_loaded: dict[ModelChoice, Worker] = {}
_users: Counter[ModelChoice] = Counter()


def _process_on_worker(request: Request, case: Case) -> list[Record]:
    """Runs in a Dask worker's process, which keeps its model until a run asks for another."""
    host = require("distributed", "cluster", "--scheduler").get_worker()
    for folder in (request.root, Store(request).work):
        if not folder.is_dir():
            raise InputError(f"{folder}: the Dask worker at {host.address} cannot see it; use a shared file system")
    # Several workers on a node may each see all of its cores, but were each told how many are theirs.
    model = replace(request.model, threads=request.model.threads or min(host.state.nthreads, granted_threads()))
    with _loading:
        if model not in _loaded:
            for idle in [other for other in _loaded if not _users[other]]:
                _loaded.pop(idle).close()
            log = logging.getLogger("distributed.worker").info
            _loaded[model] = Worker(model, log)
            log(f"ptrt loaded model {model.hash[:12]}; threads: {model.threads}")
        _users[model] += 1
    try:
        return _loaded[model].process(request, case)
    finally:
        with _loading:
            _users[model] -= 1
