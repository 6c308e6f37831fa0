"""Writing results so that a failure or a kill never leaves half a file under its final name."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ptrt.runtime.core.errors import OutputError


def check_output(path: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, a file that must not or cannot be written."""
    if path.exists():
        if any(source.exists() and path.samefile(source) for source in inputs):
            raise OutputError(f"{path}: the output is also an input; choose another name")
        if not path.is_file():
            raise OutputError(f"{path}: exists and is not a regular file; choose another name")
        if not overwrite:
            raise OutputError(f"{path}: already exists; choose another name or pass --overwrite")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise OutputError(f"{path}: cannot write in {folder}; choose another folder")


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".ptrt-{os.urandom(6).hex()}.part")


@contextmanager
def _staging(path: Path) -> Iterator[Path]:
    staged = _hidden_sibling(path.absolute())
    try:
        staged.parent.mkdir(parents=True, exist_ok=True)
        yield staged
    except OSError as error:
        raise OutputError(f"{path}: cannot write ({error.strerror or error}); free space or choose another") from error
    finally:
        if staged.is_dir():
            shutil.rmtree(staged, ignore_errors=True)
        elif staged.exists():
            staged.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a hidden name to write to, which becomes `path` only if the block succeeds."""
    with _staging(path) as staged:
        yield staged
        staged.replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which replaces `path` whole. The caller decides that it may."""
    with _staging(path) as staged:
        staged.mkdir()
        yield staged
        replaced = _hidden_sibling(staged)
        if path.exists():
            path.rename(replaced)
        staged.rename(path)
        shutil.rmtree(replaced, ignore_errors=True)


@contextmanager
def temporary_files(contents: Mapping[str, bytes]) -> Iterator[Path]:
    """A folder that holds these files for as long as the block lasts."""
    with tempfile.TemporaryDirectory(prefix="ptrt-", ignore_cleanup_errors=True) as folder:
        try:
            for name, content in contents.items():
                Path(folder, name).write_bytes(content)
        except OSError as error:
            raise OutputError(f"{folder}: cannot write ({error.strerror}); free space or set TMPDIR") from error
        yield Path(folder)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as staged:
        staged.write_bytes(content)


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json_bytes(content))
