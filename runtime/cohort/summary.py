"""The whole output folder as one table, and as one page of thumbnails with the cases that need a look first."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.catalogue.listing import Entry
from ptrt.runtime.cohort import self_check
from ptrt.runtime.cohort.planning import Gap, Plan
from ptrt.runtime.cohort.records import DONE, FAILED, PENDING, SKIPPED, Record, files_of, unchanged
from ptrt.runtime.cohort.request import code_hash
from ptrt.runtime.cohort.store import Store
from ptrt.runtime.core.errors import InputError, OutputError
from ptrt.runtime.core.files import check_output
from ptrt.runtime.core.tables import csv_bytes
from ptrt.runtime.core.tasks import display

TABLE, PAGE = "summary.csv", "summary.html"
LACKING = "lacking"
NOT_AGAIN = "and this command does not make it again; make it again or delete it"
OUTDATED = f"another version of ptrt made it, {NOT_AGAIN}"
SUPERSEDED = f"its sources have changed since it was made, {NOT_AGAIN}"
_REPORTED = ("source_basis", "source_probability", "brain_ml", "skull_stripped", "backend", "precision", "device")
COLUMNS = (
    *("status", "output", "source", "from", "to", "reason", "doubts", "mask"),
    *_REPORTED,
    *("samples", "seed", "model_hash", "seconds", "other_sources", "left_out", "notes", "sd", "profile"),
)
_PAGE_START = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="ptrt batch">\n'
_SIGNATURES = {TABLE: ",".join(COLUMNS[:5]).encode(), PAGE: _PAGE_START.encode()}


def check_summary_files(out: Path) -> None:
    for name, signature in _SIGNATURES.items():
        check_own_file(out / name, signature)


def check_own_file(path: Path, signature: bytes) -> None:
    """One that is replaced at every run must be ptrt's own, which start with `signature`."""
    check_output(path, overwrite=True)
    if path.exists():
        with path.open("rb") as stream:
            if stream.read(len(signature)) != signature:
                raise OutputError(f"{path}: ptrt did not write it; move it or choose another folder")


def folder_records(store: Store, plan: Plan) -> list[Record]:
    """Every shard's, and the scans of other commands too, in the order in which to look at them."""
    scans = {scan.path.as_posix(): scan for session in plan.catalogue.sessions for scan in session.scans}
    records = {case.output(target): store.standing(case, target) for case in plan.cases for target in case.targets}
    for record in (one for one in store.records() if one.output not in records and store.has_result(one)):
        if record.status == FAILED:
            listed = replace(record, reason=f"{record.reason}; the file is an earlier result, {NOT_AGAIN}")
        else:
            listed = replace(record, doubts=[*_outdated(record, plan.catalogue.root, scans), *record.doubts])
        records[record.output] = listed

    def urgency(record: Record) -> tuple[int, int, float, str]:
        certainty = record.report["source_probability"] if record.doubts else 1
        return (FAILED, DONE, PENDING, SKIPPED).index(record.status), -len(record.doubts), certainty, record.output

    return sorted(records.values(), key=urgency)


def _outdated(record: Record, root: Path, scans: dict[str, Entry]) -> list[str]:
    """Doubts about a result that is no longer planned. Sources that have been taken away raise none."""
    present = [scans[name] for name in takewhile(scans.__contains__, (record.source, *record.others))]
    try:
        is_changed = not all(map(unchanged, files_of(root, present, ()), record.inputs))
    except InputError:
        is_changed = True
    return [SUPERSEDED] * is_changed + [OUTDATED] * (record.recipe.get("code") != code_hash())


def gaps(plan: Plan, records: Sequence[Record]) -> list[Gap]:
    """What subjects lack and did not get, other than by a failure."""
    skipped = (record for record in records if record.status == SKIPPED)
    return plan.unserved + [
        Gap(record.source, record.recipe["to"], record.reason)
        for record in skipped
        if record.reason != f"the image is {display(record.recipe['to'])}"
    ]


def table_bytes(plan: Plan, records: Sequence[Record]) -> bytes:
    lacking = (
        {"status": LACKING, "source": gap.subject, "to": gap.target, "reason": gap.reason} for gap in plan.unserved
    )
    return csv_bytes(COLUMNS, [*map(_row, records), *lacking])


def write_page(
    store: Store, plan: Plan, records: Sequence[Record], checks: Sequence[Record], bundle: Bundle, path: Path
) -> None:
    """Streamed, so that a cohort's thumbnails are never in memory together."""
    from jinja2 import StrictUndefined, Template

    def thumbnail(record: Record) -> str | None:
        with suppress(FileNotFoundError):
            return base64.b64encode(store.thumbnail_path(record.output).read_bytes()).decode()
        return None

    def having(status: str) -> list[Record]:
        return [record for record in records if record.status == status]

    text = Path(__file__).with_name(PAGE).read_text(encoding="utf-8")
    parts = Template(text, autoescape=True, trim_blocks=True, undefined=StrictUndefined).generate(
        thumbnail=thumbnail,
        profile=bundle.overlay.name,
        measured=(measured := self_check.measured(checks, bundle)),
        should_adapt=not bundle.overlay.name and any(check.is_low for check in measured),
        unchecked=[(record.others[-1], record.reason) for record in checks if record.status == FAILED],
        doubtful=[record for record in having(DONE) if record.doubts],
        plain=[record for record in having(DONE) if not record.doubts],
        failures=[(record.output, f"from {record.source}: {record.reason}") for record in having(FAILED)],
        pending=[(record.output, f"from {record.source}") for record in having(PENDING)],
        gaps=[(gap.subject, f"{display(gap.target)}; {gap.reason}") for gap in gaps(plan, records)],
        without_t1c=[(subject, "") for subject in plan.without_t1c],
        ignored=plan.ignored,
    )
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        stream.writelines(parts)


def _row(record: Record) -> dict[str, object]:
    report = record.report
    return {
        **{column: value for column, value in record.recipe.items() if column in COLUMNS},
        **{column: report[column] for column in _REPORTED if column in report},
        "status": record.status,
        "output": record.output,
        "source": record.source,
        "from": "+".join(report.get("sources", [report["source"]])) if report else record.recipe["from"],
        "reason": record.reason,
        "doubts": "; ".join(record.doubts),
        "seconds": round(sum(report["timings"].values()), 3) if report else None,
        "other_sources": "; ".join(record.others),
        "left_out": "; ".join(f"{name} ({reason})" for name, reason in record.left_out.items()),
        "profile": report["profile"] if report.get("adapted") else None,
        "notes": "; ".join(record.notes),
    }
