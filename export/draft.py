"""A bundle while it is being written."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ptrt.export.blueprints import Blueprint, Place
from ptrt.runtime.bundle.graphs import TENSOR_FILES, Graph
from ptrt.runtime.bundle.manifest import MANIFEST, Bundle, manifest_hash
from ptrt.runtime.core.files import json_bytes
from ptrt.runtime.core.tasks import Task

ALIGNMENT = 64
ROW_ALIGNMENT = 8


class Draft:
    """Writes into a staging folder. Tensors that graphs have in common are stored once."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder, self.manifest = folder, manifest
        self._offsets: dict[tuple[str, bytes], int] = {}

    def add_file(self, name: str, content: bytes) -> None:
        (self.folder / name).write_bytes(content)

    def add_graphs(self, kind: str, graphs: Iterable[tuple[Task, Sequence[Blueprint]]]) -> None:
        """Each task's graph without noise and with it. The first task of each shape lends its name to the files."""
        known: dict[bytes, bytes] = {}
        groups: dict[tuple[bytes, bytes], dict[Task, tuple[Blueprint, Blueprint]]] = defaultdict(dict)
        for task, (plain, noisy) in graphs:
            for blueprint in (plain, noisy):
                blueprint.share_constants(known)
            groups[plain.shape, noisy.shape][task] = plain, noisy
        for group in groups.values():
            self._add_group(kind, group)

    def _add_group(self, kind: str, group: dict[Task, tuple[Blueprint, Blueprint]]) -> None:
        template, rows = Graph(next(iter(group)), kind), [bytearray() for _ in group]
        columns: dict[tuple[bytes, ...], Place] = {}

        def place(column: tuple[bytes, ...], most_inline: int) -> Place | None:
            """`column` is one constant, as each task has it."""
            if len(set(column)) == 1:
                return self.store(TENSOR_FILES[kind], column[0]) if len(column[0]) > most_inline else None
            if column not in columns:
                columns[column] = Place(template.table, len(rows[0]), len(column[0]))
                for row, content in zip(rows, column, strict=True):
                    row += content + bytes(-len(content) % ROW_ALIGNMENT)
            return columns[column]

        for noisy, blueprints in zip((False, True), zip(*group.values(), strict=True), strict=True):
            constants = zip(*(blueprint.constants for blueprint in blueprints), strict=True)
            places = [place(column, blueprints[0].most_inline) for column in constants]
            self.add_file(template._replace(noisy=noisy).file, blueprints[0].file(places))
        if size := len(rows[0]):
            self.add_file(template.table, b"".join(rows))
        for number, task in enumerate(group):
            where = {"template": template.task.key, **({"row": [number * size, (number + 1) * size]} if size else {})}
            for noisy in (False, True):
                self.manifest["graphs"][Graph(task, kind, noisy).name] = {**where, "agreement_db": 0, "probe_db": 0}

    def store(self, file: str, content: bytes) -> Place:
        key = file, hashlib.sha256(content).digest()
        if key not in self._offsets:
            with (self.folder / file).open("ab") as store:
                self._offsets[key] = store.tell()
                store.write(content + bytes(-len(content) % ALIGNMENT))
        return Place(file, self._offsets[key], len(content))

    def record(self, graph: Graph, **measured: Any) -> None:
        self.manifest["graphs"][graph.name].update(measured)

    def withdraw(self, graph: Graph) -> None:
        del self.manifest["graphs"][graph.name]

    def seal(self) -> Bundle:
        """Write the manifest for the files as they now are."""
        files = sorted(path for path in self.folder.iterdir() if path.name != MANIFEST)
        self.manifest["files"] = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
        self.manifest["hash"] = manifest_hash(self.manifest)
        self.add_file(MANIFEST, json_bytes(self.manifest))
        return Bundle(self.folder)
