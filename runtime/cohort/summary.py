"""The whole output folder as one table, and as one page of thumbnails with the cases that need a look first."""

import base64
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from ptrt.runtime.cohort.planning import Plan
from ptrt.runtime.cohort.records import DONE, FAILED, PENDING, SKIPPED, Record
from ptrt.runtime.cohort.store import Store
from ptrt.runtime.core.errors import OutputError
from ptrt.runtime.core.files import check_output
from ptrt.runtime.core.tables import csv_bytes
from ptrt.runtime.formats.names import scan_stem

TABLE, PAGE = "summary.csv", "summary.html"
_REPORTED = ("source_basis", "source_probability", "brain_ml", "skull_stripped", "backend", "precision", "device")
COLUMNS = (
    *("status", "output", "source", "from", "to", "reason", "doubts", "mask"),
    *_REPORTED,
    *("samples", "seed", "model_hash", "seconds"),
)
_PAGE_START = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="ptrt batch">\n'
_SIGNATURES = {TABLE: ",".join(COLUMNS[:5]).encode(), PAGE: _PAGE_START.encode()}
_HEAD = """\
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>ptrt cohort</title>
<style>
body { margin: 24px; background: #15171a; color: #e4e6e9; font: 14px/1.4 system-ui, sans-serif }
h1 { margin: 0 } h2 { margin: 28px 0 10px; font-size: 17px } small, .lead { color: #a3a9b1 }
.cards { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)) }
figure { margin: 0; background: #22252a; border: 2px solid #22252a; border-radius: 6px; overflow: hidden }
figure.doubtful { border-color: #e0a030 } .doubt { color: #f0bc60 } .failed { color: #ff9088 }
img { display: block; width: 100%; aspect-ratio: 5 / 9; object-fit: contain; background: #000 }
figcaption { padding: 8px } figcaption > * { display: block } figcaption, li { overflow-wrap: anywhere }
details { margin-top: 20px } summary { cursor: pointer }
</style>
<h1>ptrt cohort</h1>
"""


def check_summary_files(out: Path) -> None:
    """They are replaced at every run, so they must be ptrt's own."""
    for name, signature in _SIGNATURES.items():
        check_output(out / name, overwrite=True)
        if (out / name).exists():
            with (out / name).open("rb") as stream:
                if stream.read(len(signature)) != signature:
                    raise OutputError(f"{out / name}: ptrt batch did not write it; move it or choose another folder")


def folder_records(store: Store, plan: Plan) -> list[Record]:
    """Every shard's, and the finished scans of other commands too, in the order in which to look at them."""
    records = {record.output: record for record in store.finished_records()}
    records |= {case.output(target): store.standing(case, target) for case in plan.cases for target in case.targets}

    def urgency(record: Record) -> tuple[int, int, float, str]:
        certainty = record.report["source_probability"] if record.doubts else 1
        return (FAILED, DONE, PENDING, SKIPPED).index(record.status), -len(record.doubts), certainty, record.output

    return sorted(records.values(), key=urgency)


def table_bytes(records: Sequence[Record]) -> bytes:
    return csv_bytes(COLUMNS, map(_row, records))


def write_page(store: Store, plan: Plan, records: Sequence[Record], path: Path) -> None:
    """Streamed, so that a cohort's thumbnails are never in memory together."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        stream.writelines(_page(store, plan, records))


def _row(record: Record) -> dict[str, object]:
    return {
        **record.recipe,
        **{column: record.report[column] for column in _REPORTED if record.report},
        "status": record.status,
        "output": record.output,
        "source": record.source,
        "from": record.report.get("source", record.recipe["from"]),
        "reason": record.reason,
        "doubts": "; ".join(record.doubts),
        "seconds": round(sum(record.report["timings"].values()), 3) if record.report else None,
    }


def _page(store: Store, plan: Plan, records: Sequence[Record]) -> Iterator[str]:
    counts = Counter(record.status for record in records)
    done = [record for record in records if record.status == DONE]
    doubtful = [record for record in done if record.doubts]
    yield _PAGE_START + _HEAD
    yield (
        f'<p class="lead">{counts[DONE]} made, {len(doubtful)} of them doubtful; {counts[FAILED]} failed; '
        f"{counts[PENDING]} pending. Synthetic scans are for research, not for diagnosis. "
        "The patient's left is on the left.</p>\n"
    )
    if failures := dict.fromkeys((record.source, record.reason) for record in records if record.status == FAILED):
        yield f'<h2 class="failed">Failed</h2>\n{_list(list(failures))}'
    for title, group in ("Doubtful", doubtful), ("No doubts raised", done[len(doubtful) :]):
        if group:
            yield f'<h2>{title} ({len(group)})</h2>\n<div class="cards">\n'
            yield from (_card(record, store.thumbnail_path(record.output)) for record in group)
            yield "</div>\n"
    lists = {
        "Pending": [(record.output, f"from {record.source}") for record in records if record.status == PENDING],
        "Subjects without a source": [(subject, f"for {target.upper()}") for subject, target in plan.unserved],
        "Images not used": plan.ignored,
    }
    for title, entries in lists.items():
        if entries:
            yield f"<details><summary>{title} ({len(entries)})</summary>\n{_list(entries)}</details>\n"


def _list(entries: Sequence[tuple[str, str]]) -> str:
    return "<ul>\n" + "".join(f"<li><b>{escape(name)}</b>: {escape(text)}</li>\n" for name, text in entries) + "</ul>\n"


def _card(record: Record, thumbnail: Path) -> str:
    report = record.report
    try:
        encoded = base64.b64encode(thumbnail.read_bytes()).decode()
        picture = f'<img alt="Source and result at three levels" src="data:image/jpeg;base64,{encoded}">'
    except FileNotFoundError:
        picture = "<small>Its thumbnail was deleted.</small>"
    facts = f"from {record.source}; brain {report['brain_ml']:.0f} mL"
    facts += "; skull stripped by deepbet" * report["skull_stripped"]
    facts += "; contrast told from the image" * (report["source_basis"] == "image")
    doubts = "".join(f'<span class="doubt">{escape(doubt)}</span>' for doubt in record.doubts)
    return (
        f'<figure class="{"doubtful" if doubts else "plain"}">{picture}<figcaption>'
        f"<b>{escape(scan_stem(Path(record.output)))}</b>{doubts}<small>{escape(facts)}</small></figcaption></figure>\n"
    )
