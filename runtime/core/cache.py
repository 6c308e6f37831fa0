"""The folder of built engines, which processes share and which may be read-only."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from ptrt.runtime.core.errors import OutputError
from ptrt.runtime.core.files import write_bytes

CHECKSUM_SIZE = hashlib.sha256().digest_size


def default_folder() -> Path | None:
    """None for a user who has no home, as in some containers."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ptrt", "engines")
    except RuntimeError:
        return None


class EngineCache:
    """An entry is its content and then a checksum, since TensorRT may crash on a damaged plan.

    A named folder is the only one used. Without one, a private temporary folder stands in for a read-only home.
    """

    def __init__(self, folder: Path | None, notify: Callable[[str], None]) -> None:
        if folder is not None and os.access(folder, os.F_OK) and not folder.is_dir():
            raise OutputError(f"{folder}: is not a folder; choose another for --engines")
        self._named, self._first, self._notify = folder is not None, folder or default_folder(), notify

    @cached_property
    def writable(self) -> Path | None:
        """Where new entries go."""
        if self._first and _can_write(self._first):
            return self._first
        return None if self._named else _private_temporary_folder()

    def entries(self, name: str) -> Iterator[tuple[Path, bytes | None]]:
        """Each file of that name with its content, which is None if it is damaged."""
        for folder in dict.fromkeys((self.writable, self._first)):
            if folder is not None:
                try:
                    stored = (folder / name).read_bytes()
                except OSError:
                    continue
                content = stored[:-CHECKSUM_SIZE]
                yield folder / name, content if stored[-CHECKSUM_SIZE:] == _checksum(name, content) else None

    def read(self, name: str) -> bytes | None:
        return next((content for _, content in self.entries(name) if content is not None), None)

    def require_writable(self) -> Path:
        if self.writable is None:
            raise OutputError(f"{self._first or 'the engine cache'}: cannot write there; name a folder with --engines")
        return self.writable

    def write(self, name: str, content: bytes) -> Path:
        path = self.require_writable() / name
        write_bytes(path, content + _checksum(name, content))
        return path

    @contextmanager
    def building(self, name: str) -> Iterator[None]:
        """Spare other processes the same build. Writes are atomic, so where nothing can be locked only time is lost."""
        from filelock import FileLock, Timeout  # slow to import, and the CPU's kernels do without it

        with ExitStack() as held:
            if self.writable:
                lock = FileLock(self.writable / f".{name}.lock")
                with suppress(OSError, NotImplementedError):
                    try:
                        held.enter_context(lock.acquire(timeout=0))
                    except Timeout:
                        self._notify(f"Waiting for another process to build {name}")
                        held.enter_context(lock.acquire())
            yield


def _checksum(name: str, content: bytes) -> bytes:
    """Covers the name too, so that an entry copied over another is not taken for it."""
    return hashlib.sha256(name.encode() + content).digest()


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Not tempfile, which on Windows takes a refusal for a clash of names, and tries two billion others.
        (trial := folder / f".ptrt-{os.urandom(6).hex()}.part").touch(exist_ok=False)
        trial.unlink()
    except OSError:
        return False
    return True


def _private_temporary_folder() -> Path | None:
    """An engine is code, so a folder that someone else could have filled is not used."""
    try:
        user = os.getuid()
        folder = Path(tempfile.gettempdir(), f"ptrt-engines-{user}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except (OSError, AttributeError):  # Windows has no getuid
        return None
    private = stat.S_ISDIR(status.st_mode) and status.st_uid == user and not status.st_mode & 0o022
    return folder if private and _can_write(folder) else None
