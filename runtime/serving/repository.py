"""Writing a model repository for Triton. It holds copies of the bundle and the profile, so it can be moved."""

import json
from collections.abc import Iterable
from pathlib import Path

from ptrt.runtime.backends.registry import BACKENDS
from ptrt.runtime.bundle.manifest import MANIFEST
from ptrt.runtime.bundle.profiles import open_bundle
from ptrt.runtime.core.errors import InputError, OutputError
from ptrt.runtime.core.files import atomic_folder, json_bytes
from ptrt.runtime.serving.requests import IMAGE, INPUTS, REPORT

NAME = "ptrt"
SETTINGS, BUNDLE, PROFILES = "settings.json", "bundle", "profile"
NO_BYTECODE = "1/__pycache__"  # as a file, or what Python wrote there would make the server load the model again
LOADER = "from ptrt.runtime.serving.triton_model import TritonPythonModel  # noqa: F401\n"


def write_repository(
    folder: Path,
    *,
    model: Path | None = None,
    profile: Path | None = None,
    backend: str = "auto",
    precision: str | None = None,
    threads: int | None = None,
    engines: Path | None = None,
    instances: int = 2,
    overwrite: bool = False,
) -> Path:
    """Other models in the folder are left alone. Returns the folder of this one."""
    bundle, out = open_bundle(model, profile), folder / NAME
    if backend != "auto" and precision not in (None, *BACKENDS[backend].kinds):
        raise InputError(f"{backend} has no {precision}; choose --precision {' or '.join(BACKENDS[backend].kinds)}")
    files = {f"1/{BUNDLE}/{name}": bundle.read(name) for name in bundle.manifest["files"]} if model else {}
    files |= {f"1/{BUNDLE}/{MANIFEST}": (model / MANIFEST).read_bytes()} if model else {}
    files |= {f"1/{PROFILES}/{profile.name}": profile.read_bytes()} if profile else {}
    settings = {
        "model": BUNDLE if model else None,
        "profile": f"{PROFILES}/{profile.name}" if profile else None,
        "backend": backend,
        "precision": precision,
        "threads": threads,
        "engines": str(engines.resolve()) if engines else None,
        "files": sorted(files),
    }
    kind = "KIND_AUTO" if backend == "auto" else "KIND_GPU" if BACKENDS[backend].on_gpu else "KIND_CPU"
    fixed = {"config.pbtxt": _configuration(kind, instances), "1/model.py": LOADER.encode(), NO_BYTECODE: b""}
    fixed[f"1/{SETTINGS}"] = json_bytes(settings)
    _check_replaceable(out, overwrite, fixed)
    with atomic_folder(out) as staging:
        for name, content in (files | fixed).items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(content)
    return out


def server_options() -> list[str]:
    """By default it would listen to other machines, and stay broken once a Python process has died."""
    addresses = [f"--{service}-address=127.0.0.1" for service in ("http", "grpc", "metrics")]
    return [*addresses, "--model-control-mode=poll", "--repository-poll-secs=2"]


def _configuration(kind: str, instances: int) -> bytes:
    lines = [f'name: "{NAME}"', 'backend: "python"', "max_batch_size: 0"]
    lines += [f'input {{ name: "{name}" data_type: TYPE_UINT8 dims: [-1] optional: true }}' for name in INPUTS]
    lines += [f'output {{ name: "{name}" data_type: TYPE_UINT8 dims: [-1] }}' for name in (IMAGE, REPORT)]
    return "\n".join([*lines, f"instance_group {{ count: {instances} kind: {kind} }}", ""]).encode()


def _check_replaceable(out: Path, overwrite: bool, fixed: Iterable[str]) -> None:
    """Replacing the folder deletes what it holds, so it must hold only what ptrt wrote."""
    if not out.exists():
        return
    if not overwrite:
        raise OutputError(f"{out}: already exists; choose another folder or pass --overwrite")
    try:
        known = {*fixed, *json.loads((out / "1" / SETTINGS).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OutputError(f"{out}: is not a model that ptrt wrote, so it is not replaced; choose another") from error
    found = (path.relative_to(out) for path in out.rglob("*") if path.is_file())
    if others := sorted(path for path in found if path.as_posix() not in known):
        raise OutputError(f"{out}: also holds {others[0]}, which replacing it would delete; move that first")
