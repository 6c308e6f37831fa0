"""How well the model does on this cohort: a few real scans are made again from their subjects' other scans."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.choosing import Chooser
from ptrt.runtime.catalogue.listing import Grids
from ptrt.runtime.catalogue.masks import Masks
from ptrt.runtime.cohort.planning import Case, Plan
from ptrt.runtime.cohort.records import CHECKED, Record
from ptrt.runtime.cohort.request import Request
from ptrt.runtime.cohort.store import Store
from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import Task, display
from ptrt.runtime.imaging.comparison import plane_scores
from ptrt.runtime.imaging.pictures import picture_grid
from ptrt.runtime.imaging.slices import widest_slices
from ptrt.runtime.job import Job
from ptrt.runtime.synthesis import Synthesis

FOLDER = "self-check"
FEW_RESULTS, CHECKS_OF_FEW, CHECKS_OF_MANY = 4, 2, 3
SPARE_CHECKS = 3
SCORED_SLICES = 5
LOW_BY = 2.0  # points of SSIM, or dB, under the model's own validation


class Measured(NamedTuple):
    """One task, on the cohort's own scans."""

    task: Task
    ssim: float
    psnr: float
    usual: tuple[float, float] | None
    """The same two on the model's validation scans."""
    records: list[Record]

    @property
    def is_low(self) -> bool:
        return self.usual is not None and min(self.ssim - self.usual[0], self.psnr - self.usual[1]) < -LOW_BY

    def __str__(self) -> str:
        usual = f"; the model's own validation gave {self.usual[0]:.1f} and {self.usual[1]:.1f}" if self.usual else ""
        scans = f"{len(self.records)} real scan{'s' * (len(self.records) > 1)}"
        return f"{self.task} against {scans}: SSIM {self.ssim:.1f}, PSNR {self.psnr:.1f} dB{usual}"


class Checks(NamedTuple):
    """Of one contrast."""

    wanted: int
    cases: list[Case]
    """Some more than that, in case real scans cannot be used."""

    def records(self, store: Store) -> list[Record]:
        """Failures only while they leave it short."""
        records = [store.standing(case, case.targets[0]) for case in self.cases]
        checked = [record for record in records if record.status == CHECKED]
        return checked[: self.wanted] if len(checked) >= self.wanted else records

    def waiting(self, store: Store, tried: Collection[str]) -> list[Case]:
        done = {record.output for record in self.records(store) if record.status == CHECKED}
        untried = [case for case in self.cases if case.output(case.targets[0]) not in {*done, *tried}]
        return untried[: self.wanted - len(done)]


def plan_checks(request: Request, plan: Plan, bundle: Bundle) -> list[Checks]:
    """For each contrast that is made, its commonest task, or else one with fewer of those sources."""
    made: Counter[Task] = Counter()
    for case in (case for case in plan.cases if not case.problem):
        sources = [scan.contrast for scan in case.scans if scan.contrast]
        made.update(Task.of(sources, target) for target in case.targets if sources and target not in sources)
    planned = []
    for task in {task.target: task for task, _ in reversed(made.most_common())}.values():
        wanted, patients = CHECKS_OF_FEW if made[task] <= FEW_RESULTS else CHECKS_OF_MANY, set[str]()
        lesser = {one for one in bundle.network.tasks if one.target == task.target and one.contrasts < task.contrasts}
        found = chain(*(_checks_of(task.target, tasks, patients, request, plan) for tasks in ({task}, lesser)))
        planned.append(Checks(wanted, list(islice(found, wanted + SPARE_CHECKS))))
    return planned


def _checks_of(target: str, tasks: set[Task], patients: set[str], request: Request, plan: Plan) -> Iterator[Case]:
    """One for each patient who is not yet among `patients`."""
    masks = Masks(plan.catalogue, request.masks)
    for session in plan.catalogue.sessions if tasks else ():
        real = [scan for scan in session.scans if scan.contrast == target]
        if len(real) != 1 or session.patient in patients:
            continue
        chooser = Chooser(grids := Grids(request.root), session, tasks)
        for choice in [choice for choice in chooser.choices(target) if not chooser.unsettled(choice)][:1]:
            scans = (choice.scan, *choice.others, *real)
            try:
                found = masks.of(session, scans, grids)
            except InputError:
                continue
            patients.add(session.patient)
            name = f"{FOLDER}/{target}-{hashlib.sha256(os.fsencode(real[0].path)).hexdigest()[:12]}.nii.gz"
            yield Case(scans[0], scans[1:], (), (target,), {target: (name, "")}, False, found, is_check=True)


def is_check(record: Record) -> bool:
    return record.recipe.get("check", False)


def without_target(job: Job, target: str) -> tuple[Job, np.ndarray]:
    """The job of a check's aligned scans, less the real target, and that target's voxels."""
    (real,) = (placed for placed in job.scans if placed.identity.contrast == target)
    return replace(job, scans=tuple(placed for placed in job.scans if placed is not real)), real.given.scan.voxels


def compared(job: Job, result: Synthesis, real_voxels: np.ndarray) -> tuple[dict[str, Any], bytes]:
    """The scores of a few slices near the middle of the brain, and a PNG of the middle one."""
    made, real = (job.grid.from_scan(voxels) for voxels in (np.asarray(result.image.dataobj), real_voxels))
    shared = (made != 0) & (real != 0)
    chosen = widest_slices(shared, 3 * SCORED_SLICES)
    chosen = chosen[len(chosen) // 3 : len(chosen) - len(chosen) // 3]  # validation scored the middle too
    ssim, psnr = plane_scores((made[z] * shared[z], real[z] * shared[z]) for z in chosen)
    middle, target = chosen[len(chosen) // 2], display(result.target)
    row = [job.scans[0].slices.centres()[middle], made[middle], real[middle]]
    picture = picture_grid([row], [f"real {display(result.source)}", f"synthetic {target}", f"real {target}"], zoom=1.2)
    return {"ssim": round(ssim, 2), "psnr": round(psnr, 2)}, picture


def measured(records: Sequence[Record], bundle: Bundle) -> list[Measured]:
    by_task: dict[Task, list[Record]] = {}
    for record in (record for record in records if record.status == CHECKED):
        by_task.setdefault(Task.of(record.report["sources"], record.report["target"]), []).append(record)
    validation, found = bundle.manifest["provenance"].get("validation") or {}, []
    for task, own in by_task.items():
        usual = (validation[task.key]["ssim"], validation[task.key]["psnr"]) if task.key in validation else None
        ssim, psnr = (fmean(record.report[name] for record in own) for name in ("ssim", "psnr"))
        found.append(Measured(task, ssim, psnr, usual, own))
    return found
