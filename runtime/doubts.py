"""Reasons to look at a result before using it, and other things that its user should be told."""

from typing import Any

from ptrt.runtime.core.network import Network
from ptrt.runtime.core.tasks import ENHANCED, Task, display, without_agent
from ptrt.runtime.imaging.exam import FULL_COVERAGE
from ptrt.runtime.imaging.overlap import NEGLIGIBLE_PART
from ptrt.runtime.job import Job, Placed
from ptrt.runtime.synthesis import GUESSED_ENHANCEMENT

USUAL_BRAIN_ML = (800, 2100)
USUAL_BLANK_ML = 2
# By target, as a share of its median. About one result in 100 of the validation scans is above these.
USUAL_ERROR = {"t1": 0.4, "t1c": 1.45, "t2": 1.35, "flair": 0.85}


def doubts_of_scan(placed: Placed) -> list[str]:
    doubts = [doubt for doubt in (*placed.given.scan.notes, placed.identity.doubt) if doubt]
    if placed.blank_ml > USUAL_BLANK_ML:
        doubts.append(
            f"about {placed.blank_ml:.0f} mL inside the brain is blank, and counts as brain; "
            "unless that is fluid, what is made from it is wrong there"
        )
    return doubts


def doubts_of(job: Job, task: Task, least_certain: dict[str, Any] | None) -> list[str]:
    doubts = []
    for placed in job.scans:
        which = f"the {display(placed.identity.contrast)}: " * (len(job.scans) > 1)
        doubts += [which + doubt for doubt in doubts_of_scan(placed)]
    least, most = USUAL_BRAIN_ML
    if not least <= job.brain_ml <= most:
        doubts.append(f"the brain measures {job.brain_ml:.0f} mL, and {least} to {most} is usual")
    if least_certain and least_certain["error"] > USUAL_ERROR[task.target]:
        place = ", ".join(f"{mm:.0f}" for mm in least_certain["ras_mm"])
        doubts.append(
            f"the model expects to be wrong by {least_certain['error']:.0%} of typical tissue "
            f"around ({place}) mm, in RAS; look there"
        )
    return doubts


def notes_of(job: Job, task: Task) -> list[str]:
    notes = ["the scan was not a clean brain, so ptrt found the brain in it"] * job.skull_stripped
    for placed in job.scans:
        name = f"the {display(placed.identity.contrast)}"
        if placed.given.synthetic:
            notes.append(f"{name} is itself synthetic")
        notes += placed.moves
        if placed.coverage < 1 - NEGLIGIBLE_PART:
            notes.append(f"{name} covers {placed.coverage:.0%} of the brain, and the rest is made without it")
        if placed.off_grid > 1 - FULL_COVERAGE:
            notes.append(
                f"the result's grid holds only {1 - placed.off_grid:.0%} of the brain that {name} shows; "
                "give that scan first for all of it"
            )
    if task.target == ENHANCED:
        notes.append(GUESSED_ENHANCEMENT)
    elif task.target != "t1" and set(map(without_agent, task.sources)) == {"t1"}:
        notes.append(
            "a T1 shows few small lesions, so this image lacks most of them; a T2 or FLAIR among the sources keeps more"
        )
    return notes


def draw_notes(samples: int | None, network: Network) -> list[str]:
    if samples != 1:
        return []
    if not network.draw_steps:
        return ["this is a random draw of a model that has learnt no texture, so it may only be noisier"]
    return ["this is a random draw: its fine detail is invented, and can look like vessels or small lesions"]
