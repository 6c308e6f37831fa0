"""An output folder for nnU-Net: what it may hold, and the files that say what its channels are."""

from collections.abc import Sequence
from pathlib import Path

from ptrt.runtime.catalogue.listing import scan_files
from ptrt.runtime.cohort.records import Record
from ptrt.runtime.cohort.store import Store
from ptrt.runtime.cohort.summary import check_own_file
from ptrt.runtime.core.errors import OutputError
from ptrt.runtime.core.files import json_bytes
from ptrt.runtime.core.tables import csv_bytes
from ptrt.runtime.core.tasks import display

DATASET, TABLE = "dataset.json", "channels.csv"
COLUMNS = ("case", "channel", "contrast", "synthetic", "status", "file", "sources")
_NAME = {"name": "Channels written by ptrt batch"}


def check_folder(store: Store, channels: tuple[str, ...]) -> None:
    """nnU-Net takes every scan in the folder, and knows a channel by its number alone."""
    _check_shared_files(store.folder)
    for path in scan_files(store.folder) if store.folder.is_dir() else ():
        if path.parent == store.folder:
            record = store.record(path.name)
            if not record or record.recipe.get("channels") != list(channels):
                raise OutputError(
                    f"{store.folder}: holds {path.name}, which ptrt did not write as one of the channels "
                    f"{', '.join(map(display, channels))}; choose a new folder"
                )


def shared_files(out: Path, channels: tuple[str, ...], records: Sequence[Record]) -> dict[str, bytes]:
    _check_shared_files(out)
    names = {str(at): display(contrast) for at, contrast in enumerate(channels)}
    own = sorted((record for record in records if "channels" in record.recipe), key=lambda record: record.output)
    return {
        DATASET: json_bytes({**_NAME, "channel_names": names, "file_ending": ".nii.gz"}),
        TABLE: csv_bytes(COLUMNS, map(_row, own)),
    }


def _check_shared_files(out: Path) -> None:
    check_own_file(out / DATASET, json_bytes(_NAME).rstrip(b"\n}"))
    check_own_file(out / TABLE, ",".join(COLUMNS).encode())


def _row(record: Record) -> dict[str, str]:
    (case, _, channel), recipe = record.output.removesuffix(".nii.gz").rpartition("_"), record.recipe
    return {
        "case": case,
        "channel": channel,
        "contrast": recipe["to"],
        "synthetic": "no" if recipe["real"] else "yes",
        "status": record.status,
        "file": record.output,
        "sources": recipe["scan"] if recipe["real"] else "; ".join([record.source, *record.others]),
    }
