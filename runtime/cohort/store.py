"""The output folder, which any number of processes may share and any of them may leave by being killed.

Files are staged under fixed names while a lock is held, so whatever is staged under a free lock is a leftover.
A record is put in place before its files are. So every file that ptrt wrote has a record that says so, and a
record whose files do not match it is unfinished work.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock

from ptrt.runtime.cohort.planning import Case
from ptrt.runtime.cohort.records import DONE, FAILED, Record, Stamp, input_files, pending_record, stamp, unchanged
from ptrt.runtime.cohort.request import Request
from ptrt.runtime.core.errors import InputError, OutputError
from ptrt.runtime.core.files import json_bytes

RECORDS = "ptrt-records"
Writer = Callable[[Path], object]


class Occupied(OutputError):
    """Someone else's file is in the way. Unlike a full disk, this concerns one case."""


class Store:
    def __init__(self, request: Request) -> None:
        self._request, self.folder = request, request.out
        self.work = self.folder / ".ptrt"

    def record(self, output: str) -> Record | None:
        try:
            return Record(**json.loads(self._record_path(output).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None  # a damaged record vouches for no file, so nothing is overwritten on its word

    def records(self) -> Iterator[Record]:
        """Whichever command made them."""
        for path in sorted((self.folder / RECORDS).rglob("*.json")):
            if record := self.record(f"{path.relative_to(self.folder / RECORDS).with_suffix('').as_posix()}.nii.gz"):
                yield record

    def has_result(self, record: Record) -> bool:
        """Whether it is finished and whole, or failed and left an earlier result in place."""
        if record.status == FAILED:
            return any((self.folder / name).exists() for name in record.earlier_files)
        return record.status == DONE and self._intact(record)

    def standing(self, case: Case, target: str) -> Record:
        """The record, if it still describes this input, model, settings and output. Else a pending one."""
        wanted, record = pending_record(self._request, case, target), self.record(case.output(target))
        # A series stays when a later run does not ask for it.
        has_series = record and record.status == DONE and record.recipe.get("dicom")
        recipe = wanted.recipe | {"dicom": True} if has_series else wanted.recipe
        if not record or (record.source, record.others, record.recipe) != (wanted.source, wanted.others, recipe):
            return wanted
        if record.status == FAILED:
            return record
        try:
            inputs = input_files(self._request, case)
        except InputError:
            return wanted
        same = len(inputs) == len(record.inputs) and all(map(unchanged, inputs, record.inputs))
        if same and not case.problem and self._intact(record):
            return replace(record, study=wanted.study, left_out=wanted.left_out)
        return wanted

    def keep(self, record: Record) -> None:
        """Save what `standing` brought up to date: the input may have moved, or gained a scan that is left out."""
        if record != self.record(record.output):
            with self._staging(record.output) as stage:
                self._write_record(stage, record)

    def thumbnail_path(self, output: str) -> Path:
        return self._record_path(output).with_suffix(".jpg")

    def check_free(self, output: str, names: Iterable[str]) -> dict[str, Stamp]:
        """Refuse names held by files that are not this output's own. Returns those that are."""
        record = self.record(output)
        known = [*record.earlier_files.items(), *record.files.items()] if record else []
        own = {name: was for name, was in known if self._is_inside(name) and unchanged(self.folder / name, was)}
        for name in names:
            if name not in own and os.path.lexists(self.folder / name):
                raise Occupied(f"{name} is in the way, and is not as ptrt batch wrote it; move or delete it")
        return own

    def publish(self, record: Record, files: Mapping[str, Writer], thumbnail: bytes | None = None) -> Record:
        """Put a record and its files in place of the output's earlier ones. A writer may make a folder of files."""
        with self._staging(record.output) as stage:
            staged = dict(pair for name, write in files.items() for pair in _members(name, stage(write)))
            earlier = self.check_free(record.output, staged)
            stamps = {name: stamp(path, will_move=True) for name, path in staged.items()}
            record = replace(record, files=stamps, earlier_files=earlier)
            if thumbnail:
                _move(stage(bytes_writer(thumbnail)), self.thumbnail_path(record.output))
            self._write_record(stage, record)
            if record.status != FAILED:
                for name in earlier.keys() - staged.keys():  # such as the deviation map of a run with samples
                    (self.folder / name).unlink()
            for name, path in staged.items():
                _move(path, self.folder / name)
        return record

    @contextmanager
    def shared_files(self) -> Iterator[Callable[[str, Writer], None]]:
        """Yield a function that writes a file of the whole cohort. One process at a time is in this block."""
        with self._staging("") as stage:
            yield lambda name, write: _move(stage(write), self.folder / name)

    def open(self) -> None:
        """Make the folder, and clear what killed runs left staged."""
        with self._writing():
            self.work.mkdir(parents=True, exist_ok=True)
            for path in self.work.glob("*-*.part"):
                with self._lock(path.name.partition("-")[0]):
                    _remove(path)

    @contextmanager
    def _staging(self, output: str) -> Iterator[Callable[[Writer], Path]]:
        # Outputs share 256 locks, so that a large cohort does not leave a lock file for each.
        key = hashlib.sha256(os.fsencode(output)).hexdigest()[:2] if output else "cohort"
        staged: list[Path] = []
        with self._writing(), self._lock(key), ExitStack() as cleanup:

            def stage(write: Writer) -> Path:
                staged.append(self.work / f"{key}-{len(staged)}.part")
                cleanup.callback(_remove, staged[-1])
                write(staged[-1])
                return staged[-1]

            yield stage

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, NotImplementedError) as error:  # the second is filelock's, on a file system without locks
            raise OutputError(f"{self.folder}: cannot write ({error}); free space or choose another folder") from error

    def _write_record(self, stage: Callable[[Writer], Path], record: Record) -> None:
        _move(stage(bytes_writer(json_bytes(asdict(record)))), self._record_path(record.output))

    def _lock(self, key: str) -> FileLock:
        return FileLock(self.work / f"{key}.lock")

    def _record_path(self, output: str) -> Path:
        return self.folder / RECORDS / f"{output.removesuffix('.nii.gz')}.json"

    def _intact(self, record: Record) -> bool:
        return all(unchanged(self.folder / name, known) for name, known in record.files.items())

    def _is_inside(self, name: str) -> bool:
        """A record is a file that anyone may edit, and what it lists can be deleted."""
        return Path(os.path.normpath(self.folder / name)).is_relative_to(self.folder)


def bytes_writer(content: bytes) -> Writer:
    return lambda path: path.write_bytes(content)


def _members(name: str, staged: Path) -> list[tuple[str, Path]]:
    if not staged.is_dir():
        return [(name, staged)]
    files = sorted(path for path in staged.rglob("*") if path.is_file())
    return [(f"{name}/{path.relative_to(staged).as_posix()}", path) for path in files]


def _remove(staged: Path) -> None:
    if staged.is_dir():
        shutil.rmtree(staged)
    else:
        staged.unlink(missing_ok=True)


def _move(staged: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    staged.replace(destination)
