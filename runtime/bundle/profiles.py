"""A profile: one file that replaces some tasks of one bundle. docs/bundle-format.md describes it."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ptrt.runtime.bundle.manifest import Bundle, check_entries
from ptrt.runtime.bundle.overlay import Overlay, OwnTask
from ptrt.runtime.core.errors import BundleError
from ptrt.runtime.core.tasks import Task

FORMAT_VERSION = 3  # the first that had profiles
MOST_BYTES = 2**26


def open_bundle(model: str | PathLike[str] | None, profile: str | PathLike[str] | None = None) -> Bundle:
    bundle = Bundle(model)
    return bundle if profile is None else bundle.under(_read(Path(profile), bundle))


def profile_bytes(bundle: Bundle, tasks: Mapping[Task, OwnTask], scores: Mapping[Task, Any]) -> bytes:
    from safetensors.numpy import save

    tensors: dict[str, np.ndarray] = {}
    for task, own in tasks.items():
        files = {name: np.frombuffer(content, np.uint8) for name, content in own.graphs.items()}
        for part, arrays in {"graphs": files, "weights": own.weights, "answers": own.answers}.items():
            tensors |= {f"{task.key}/{part}/{name}": np.ascontiguousarray(array) for name, array in arrays.items()}
        tensors[f"{task.key}/tensors"] = np.frombuffer(own.tensors, np.uint8)
    facts = {
        "format_version": FORMAT_VERSION,
        "bundle": bundle.hash,
        "tasks": {task.key: {"graphs": own.measured, "scores": scores[task]} for task, own in tasks.items()},
    }
    return save(tensors, {"ptrt_profile": json.dumps(facts | {"hash": _digest(facts, tensors)}, allow_nan=False)})


def is_profile(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    with suppress(SafetensorError, OSError), safe_open(path, "np") as stored:
        return "ptrt_profile" in (stored.metadata() or {})
    return False


def _read(path: Path, bundle: Bundle) -> Overlay:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise BundleError(f"{path}: is no file; make a profile with `ptrt adapt`")
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MB")
        with safe_open(path, "np") as stored:
            facts = json.loads((stored.metadata() or {})["ptrt_profile"])
            if facts["format_version"] > FORMAT_VERSION:
                raise BundleError(f"{path}: was written by a newer ptrt; upgrade ptrt")
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 (it is no dict)
        if (digest := facts.pop("hash")) != _digest(facts, tensors):
            raise ValueError("it does not match its own hash")
        if facts["bundle"] != bundle.hash:
            raise BundleError(
                f"{path}: was made for the model {facts['bundle'][:12]}, and this one is {bundle.hash[:12]}; "
                "choose that one with --model, or run `ptrt adapt` again"
            )
        tasks = {Task.from_key(key): _own_task(key, entry["graphs"], tensors) for key, entry in facts["tasks"].items()}
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if type(error) is KeyError else error
        raise BundleError(f"{path}: is not a whole profile ({cause}); copy it again, or run `ptrt adapt`") from error
    return Overlay(tasks, path, digest)


def _own_task(key: str, measured: dict[str, Any], tensors: dict[str, np.ndarray]) -> OwnTask:
    def part(name: str) -> dict[str, np.ndarray]:
        prefix = f"{key}/{name}/"
        return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}

    check_entries(measured)
    graphs = {name: tensors[f"{key}/graphs/{name}"].tobytes() for name in measured}
    return OwnTask(graphs, tensors[f"{key}/tensors"].tobytes(), measured, part("weights"), part("answers"))


def _digest(facts: dict[str, Any], tensors: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
