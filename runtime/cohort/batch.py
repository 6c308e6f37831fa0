"""The front door for cohorts: a folder of scans in, a folder of synthetic scans out."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path

from ptrt.runtime.bundle.profiles import open_bundle
from ptrt.runtime.cohort import bids, channels, self_check, summary
from ptrt.runtime.cohort.executors import on_dask, on_threads
from ptrt.runtime.cohort.outputs import refuse_real_scans_in
from ptrt.runtime.cohort.planning import Case, Gap, make_plan
from ptrt.runtime.cohort.records import DONE, FAILED, PENDING, Record
from ptrt.runtime.cohort.request import ModelChoice, Request, code_hash
from ptrt.runtime.cohort.store import RECORDS, Store, bytes_writer
from ptrt.runtime.cohort.studies import refuse_another_study, study_of
from ptrt.runtime.core.choices import checked_sampling
from ptrt.runtime.core.errors import InputError, OutputError
from ptrt.runtime.core.tasks import CONTRASTS, contrast_named

Folder = str | PathLike[str]


@dataclass(frozen=True)
class Outcome:
    made: list[Record]
    failed: list[Record]
    kept: list[Record]
    """Up to date before this run."""
    records: list[Record]
    """The whole output folder's, with other shards', as the summary lists them."""
    lacking: list[Gap]
    """Each subject and contrast that was wanted and is not made, with the reason. Failures are not among them."""
    measured: list[self_check.Measured] = field(default_factory=list)
    """How near the results come, on a few subjects who have the real scan."""
    unscored: list[Record] = field(default_factory=list)
    """Those of them that could not be compared."""


class Cohort:
    """Making one reads headers and writes nothing; `run` does the work. It prints nothing.

    `fill` lists the contrasts to make where they are lacking: T1, T2 and FLAIR, unless `source` or `target` names a
    task. `mask` is a folder with a brain mask for each subject. `shard` is (I, N), with I counted from 0 or from 1.
    `layout="nnunet"` writes each subject's whole set for a segmenter. `dicom` also writes each result as a series.
    """

    def __init__(
        self,
        folder: Folder,
        out: Folder,
        *,
        source: str | None = None,
        target: str | None = None,
        fill: str | Sequence[str] | None = None,
        model: Folder | None = None,
        profile: Folder | None = None,
        backend: str = "auto",
        precision: str | None = None,
        mask: Folder | None = None,
        sd: bool = False,
        samples: int | None = None,
        seed: int = 0,
        threads: int | None = None,
        engines: Folder | None = None,
        overwrite: bool = False,
        shard: tuple[int, int] = (0, 1),
        layout: str | None = None,
        dicom: bool = False,
    ) -> None:
        source, target, wanted = contrast_named(source), contrast_named(target), _contrasts(fill)
        _check_choices(source, target, wanted, shard)
        _check_layout(layout, bool(source or target), dicom)
        samples, seed = checked_sampling(samples, seed, sd)
        root, results = Path(folder).resolve(), Path(out).resolve()
        if not root.is_dir():
            raise InputError(f"{folder}: no such folder; for one scan, use `ptrt synth`")
        self._bundle = bundle = open_bundle(model, profile)
        paths = (None if path is None else Path(path).resolve() for path in (model, profile, engines, mask))
        bundles, profiles, caches, masks = paths
        choice = ModelChoice(
            bundles, bundle.hash, backend, precision, threads, caches, code_hash(), profiles, bundle.overlay.hash
        )
        self._request = Request(
            root, study_of(root), results, masks, source, target, wanted, sd, samples, seed, choice, bool(layout), dicom
        )
        self._store, self._overwrite = Store(self._request), overwrite
        refuse_real_scans_in(results, root, lambda path: bool(layout) and path.parent == results)
        summary.check_summary_files(results)
        if bids.is_another_dataset(results):
            raise OutputError(f"{out}: is a BIDS dataset that ptrt did not make; choose a new folder")
        self.plan = make_plan(self._request, bundle)
        if layout:
            channels.check_folder(self._store, self.plan.channels)
        refuse_another_study(self._request, self._store, self.plan, overwrite)
        self.cases = self.plan.cases[shard[0] % shard[1] :: shard[1]]
        """This shard's."""
        self._all_checks = self_check.plan_checks(self._request, self.plan, bundle)
        self._checks = self._all_checks[shard[0] % shard[1] :: shard[1]]
        scans = sum(len(case.targets) for case in self.plan.cases)
        self._request = replace(self._request, model=replace(choice, scans=scans))

    def survey(self) -> tuple[list[Case], list[Record]]:
        """The cases that `run` would work on, and the records of the scans that it would keep."""
        waiting, kept = [], []
        for case in self.cases:
            records = {target: self._store.standing(case, target) for target in case.targets}
            # A failure is tried again, as its cause may have lain outside the input.
            redone = [target for target in records if self._overwrite or records[target].status in (PENDING, FAILED)]
            kept += [record for target, record in records.items() if target not in redone and record.status == DONE]
            if redone:
                waiting.append(replace(case, targets=tuple(redone)))
        return waiting, kept

    def waiting_checks(self, tried: Collection[str] = ()) -> list[Case]:
        """The real scans that `run` would make again, to score them."""
        return [case for checks in self._checks for case in checks.waiting(self._store, tried)]

    def run(
        self,
        *,
        scheduler: str | None = None,
        progress: Callable[[int, int, list[Record]], None] = lambda finished, total, records: None,
        notify: Callable[[str], None] = lambda message: None,
    ) -> Outcome:
        """A bad case is recorded and the rest go on. A failure of the machine, disk or bundle is raised at once.

        `progress` is called at the start and after each case. `scheduler` is a Dask scheduler's address.
        """
        if not (self.plan.cases or self.plan.unserved or (self._request.out / RECORDS).is_dir()):
            return Outcome([], [], [], [], [])
        (waiting, kept), new, finished, tried = self.survey(), [], 0, set[str]()
        if work := waiting + self.waiting_checks():
            executor = on_threads if scheduler is None else partial(on_dask, address=scheduler)
            with executor(self._request, notify) as execute:
                self._store.open()
                progress(0, len(waiting), [])
                while work:
                    for records in execute(work):
                        if self_check.is_check(records[0]):
                            tried.add(records[0].output)
                        else:
                            new += records
                            finished += 1
                            progress(finished, len(waiting), records)
                    work = self.waiting_checks(tried)
        new.sort(key=lambda record: record.output)
        made, failed = ([record for record in new if record.status == status] for status in (DONE, FAILED))
        records, checks = self._summarise(kept)
        measured, unscored = self_check.measured(checks, self._bundle), [one for one in checks if one.status == FAILED]
        return Outcome(made, failed, kept, records, summary.gaps(self.plan, records), measured, unscored)

    def _summarise(self, kept: list[Record]) -> tuple[list[Record], list[Record]]:
        """Returns the whole folder's results and checks."""
        store, out = self._store, self._request.out
        store.open()  # again, for a Dask worker that died meanwhile
        for record in kept:
            store.keep(record)
        # The records are read under the lock, so the last shard to finish sees everyone's.
        with store.shared_files() as write:
            summary.check_summary_files(out)
            if self.plan.is_bids and not self.plan.channels:
                not_bids = [RECORDS, summary.TABLE, summary.PAGE]
                for name, content in bids.dataset_files(self._request.root, out, not_bids).items():
                    if not os.path.lexists(out / name):  # they are the user's to complete
                        write(name, bytes_writer(content))
            records = summary.folder_records(store, self.plan)
            if self.plan.channels:
                for name, content in channels.shared_files(out, self.plan.channels, records).items():
                    write(name, bytes_writer(content))
            write(summary.TABLE, bytes_writer(summary.table_bytes(self.plan, records)))
            checks = [record for of_target in self._all_checks for record in of_target.records(store)]
            write(summary.PAGE, partial(summary.write_page, store, self.plan, records, checks, self._bundle))
        return records, checks


def _contrasts(fill: str | Sequence[str] | None) -> tuple[str, ...]:
    names = re.findall(r"[^\s,;]+", fill) if isinstance(fill, str) else fill
    named = {contrast_named(name) for name in names or ()}
    if fill is not None and not named:
        raise InputError("--fill names no contrast; write, for example, --fill t1,t2,flair")
    return tuple(contrast for contrast in CONTRASTS if contrast in named)


def _check_layout(layout: str | None, has_task: bool, dicom: bool) -> None:
    if layout not in (None, "nnunet"):
        raise InputError(f"there is no layout {layout!r}; choose nnunet, or leave it out to follow the input's")
    if layout and has_task:
        raise InputError(
            "--layout nnunet uses every real scan and makes the rest; choose with --fill, not --from or --to"
        )
    if layout and dicom:
        raise InputError("--layout nnunet writes NIfTI alone; for --dicom, run again into another folder")


def _check_choices(source: str | None, target: str | None, fill: tuple[str, ...], shard: tuple[int, int]) -> None:
    if source and source == target:
        raise InputError(f"--from and --to must be two different contrasts; choose from {', '.join(CONTRASTS)}")
    if target and fill:
        raise InputError("--to makes a contrast for every subject, and --fill only where it is lacking; choose one")
    index, count = shard
    if count < 1 or not 0 <= index <= count:
        raise InputError(f"there is no shard {index}/{count}; number N shards from 0 to N-1, or from 1 to N")
