"""`ptrt adapt`: a site's exams in, a profile and a picture out, or nothing."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ptrt.adaptation.building import add_int8_graphs, with_float_graphs
from ptrt.adaptation.judging import NO_NEARER, Judge, Scores, as_example, spread
from ptrt.adaptation.learning import Rows, learn, rows_of, site_sampler, usual_steps
from ptrt.adaptation.site import read_site
from ptrt.runtime.backends.reference import load_torch_model
from ptrt.runtime.bundle.graphs import FP32, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.bundle.profiles import is_profile, profile_bytes
from ptrt.runtime.core.errors import BundleError, InputError, OutputError
from ptrt.runtime.core.files import atomic_file, check_output, write_bytes
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.core.threads import granted_threads
from ptrt.runtime.imaging.pictures import picture_grid
from ptrt.training.memory import keep_freed_memory

SHARES = (1.0, 0.6, 0.3)  # of what was learnt. Less of it may keep the lesions that all of it loses.
CALIBRATION_SLICES = 6


class Lesson(NamedTuple):
    """What came of one task."""

    judge: Judge
    before: Scores
    after: Scores
    rows: Rows
    picture: list[np.ndarray]

    @property
    def shortfall(self) -> str | None:
        return self.after.shortfall(self.before)


def picture_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.png")


def adapt(
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    model: str | PathLike[str] | None = None,
    mask: str | PathLike[str] | None = None,
    steps: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    overwrite: bool = False,
    say: Callable[[str], None] = print,
) -> dict[Task, tuple[Scores, Scores]]:
    """Returns the held-out scores, before and after, of the tasks that the profile has."""
    data, out, bundle, threads = Path(data), Path(out), Bundle(model), threads or granted_threads()
    _check_request(data, out, bundle, overwrite)
    site, plain = read_site(data, bundle, threads, say, None if mask is None else Path(mask)), load_torch_model(bundle)
    say(f"{site.summary}; tasks: {len(site.tasks)}")
    keep_freed_memory()
    sampler, callers_threads = site_sampler(site, plain), torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            judges = [Judge(site, sampler, task) for task in site.tasks]
            torch.set_num_threads(threads)
            learnt = learn(plain, sampler, steps or usual_steps(site.tasks))
        torch.set_num_threads(1)  # from here on, each thread takes a task
        with ThreadPoolExecutor(threads) as pool:
            lessons = list(pool.map(lambda j: _lesson(bundle, j, rows_of(plain, j.task), learnt[j.task]), judges))
        say("\n".join(_table(lessons)))
        if not (kept := {lesson.judge.task: lesson for lesson in lessons if not lesson.shortfall}):
            raise InputError(f"{data}: no task improved on these exams, so no profile was written; go on without one")

        view = with_float_graphs(bundle, {task: lesson.rows for task, lesson in kept.items()}, threads)
        fitting = {}
        for task, index in ((task, site.tasks.index(task)) for task in kept):
            taught = site.pool.odds * sampler.subject_odds()[index, :, None] > 0
            fitting[task] = [as_example(sampler.plain(*spread(taught, CALIBRATION_SLICES), index, 1), task)]
        add_int8_graphs(view, fitting, {task: [lesson.judge.scored] for task, lesson in kept.items()}, threads, say)
    finally:
        torch.set_num_threads(callers_threads)

    scores = {task: {"before": one.before._asdict(), "after": one.after._asdict()} for task, one in kept.items()}
    with atomic_file(picture_path(out)) as staged:
        captions = ["first source", "before", "with the profile", "real"]
        staged.write_bytes(picture_grid([one.picture for one in kept.values()], captions, labels=list(map(str, kept))))
        write_bytes(out, profile_bytes(bundle, view.overlay.tasks, scores))
    return {task: (lesson.before, lesson.after) for task, lesson in kept.items()}


def _check_request(data: Path, out: Path, bundle: Bundle, overwrite: bool) -> None:
    if not data.is_dir():
        raise InputError(f"{data}: no such folder; give one with your exams")
    check_output(out, overwrite=overwrite)
    if out.exists() and not is_profile(out):
        raise OutputError(f"{out}: is not a profile, so it is not replaced; choose another name")
    check_output(picture_path(out), overwrite=overwrite)
    if "template" not in bundle.measured(Graph(bundle.network.tasks[0], FP32)):
        raise BundleError(f"{bundle.folder}: is from before profiles; run `ptrt export` on it, and adapt the result")
    if not bundle.network.croppable:
        raise BundleError(f"{bundle.folder}: the paper's network takes no profile; use `ptrt train --fine-tune`")


def _lesson(bundle: Bundle, judge: Judge, old: Rows, new: Rows) -> Lesson:
    before, plain = judge.scores(bundle, {})
    shown = len(plain) // 2
    lessons = []
    for share in SHARES:
        rows = {name: old[name] + np.float32(share) * (new[name] - old[name]) for name in new}
        after, adapted = judge.scores(bundle, rows)
        picture = [judge.scored.slices.centres()[shown], plain[shown], adapted[shown], judge.scored.real[shown]]
        lessons.append(Lesson(judge, before, after, rows, picture))
        if lessons[-1].shortfall in (None, NO_NEARER):
            break
    return lessons[0 if lessons[-1].shortfall else -1]


def _table(lessons: list[Lesson]) -> Iterator[str]:
    yield f"{'Task':22}{'SSIM':14}{'PSNR':14}{'Planted lesions kept':22}{'Real ones kept':18}{'Invented':10}"
    for lesson in lessons:
        judge, (ssim, psnr, *counts) = lesson.judge, zip(lesson.before, lesson.after, strict=True)
        scores = "".join(f"{before:.1f} -> {after:.1f}".ljust(14) for before, after in (ssim, psnr))
        planted, real, invented = (f"{before} -> {after}" for before, after in counts)
        lesions = f"{f'{planted} of {judge.planted}':22}{f'{real} of {judge.real}':18}{invented:10}"
        yield f"{judge.task!s:22}{scores}{lesions}{f'left out: {lesson.shortfall}' if lesson.shortfall else 'kept'}"
