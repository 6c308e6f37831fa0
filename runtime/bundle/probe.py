"""A small generated input with PyTorch's answers, with which a back end proves itself on the user's machine."""

from io import BytesIO
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from ptrt.runtime.bundle.manifest import PROBE, Bundle
from ptrt.runtime.core.network import DEVIATION
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Slices

PROBE_DRAW = Draw(seed=0, number=0)


class Probe(NamedTuple):
    slices: Slices
    image: np.ndarray
    deviation: np.ndarray | None


def answer_key(task: Task, noisy: bool) -> str:
    return f"{task.key}{'.noisy' * noisy}"


def deviation_key(task: Task) -> str:
    return f"{task.key}.{DEVIATION}"


def read_probe(bundle: Bundle, task: Task, noisy: bool) -> Probe:
    try:
        with np.load(BytesIO(bundle.read(PROBE)), allow_pickle=False) as stored:
            slices = probe_slices([stored[source] for source in task.sources])
            own = bundle.overlay.tasks[task].answers if task in bundle.overlay.tasks else {}

            def answer(key: str) -> np.ndarray:
                image = stored[key]
                if own:
                    image[slices.mask] = own[key]
                return image

            deviation = answer(deviation_key(task)) if DEVIATION in bundle.network.outputs else None
            return Probe(slices, answer(answer_key(task, noisy)), deviation)
    except (KeyError, ValueError, BadZipFile) as error:
        raise bundle.damaged(PROBE, str(error)) from error


def probe_slices(sources: list[np.ndarray]) -> Slices:
    """Each source is [N, context, H, W]."""
    context, planes = sources[0].shape[1], np.stack([np.concatenate(stacks) for stacks in sources], dtype=np.float32)
    return Slices(planes, planes[0] != 0, sources[0][:, context // 2] > 0, context, context, 1)
