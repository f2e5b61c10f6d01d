"""The page and the tables that `monitor` writes. Only the tables carry the cases' own names."""

from collections.abc import Callable, Iterable, Iterator
from datetime import date
from pathlib import Path

from nnunet_pelvic.evaluation.monitoring.result import Monitoring
from nnunet_pelvic.files import Contents, contains, has_columns
from nnunet_pelvic.tables import write_table

Rows = Iterator[dict[str, object]]
FORMAT_VERSION = 1
PAGE_FILE = "monitor.html"
NEXT_PATIENTS = 20
CONTENTS: Contents = {
    "edits.csv": has_columns("case", "outcome", "format_version"),
    "scans.csv": has_columns("case", "review", "format_version"),
    "drifts.csv": has_columns("subject", "found_at", "format_version"),
    "train_next.csv": has_columns("case", "most_edited", "format_version"),
    PAGE_FILE: contains("nnunet-pelvic", '<section id="drifts"'),
}


def write_monitoring(folder: Path, found: Monitoring, tolerance_mm: float, redact: Callable[[str], str]) -> None:
    from nnunet_pelvic.evaluation.monitoring.drawing import draw_subject
    from nnunet_pelvic.evaluation.pages import write_page

    _write(folder / "edits.csv", _edit_rows(found))
    _write(folder / "scans.csv", _scan_rows(found))
    _write(folder / "drifts.csv", _drift_rows(found))
    _write(folder / "train_next.csv", _next_rows(found))
    write_page(
        "monitor.html",
        folder / PAGE_FILE,
        found=found,
        draw=draw_subject,
        redact=redact,
        tolerance_mm=tolerance_mm,
        most=NEXT_PATIENTS,
        today=date.today(),
    )


def _write(path: Path, rows: Iterable[dict[str, object]]) -> None:
    versioned = [{**row, "format_version": FORMAT_VERSION} for row in rows]
    if versioned:
        write_table(path, versioned)


def _edit_rows(found: Monitoring) -> Rows:
    for number, record in enumerate(found.records, 1):
        for name, contour in record.contours.items():
            edit = record.edits.get(name)
            figures = {key: getattr(edit, key, None) for key in ("outcome", "apl_mm", "surface_dsc", "dsc")}
            yield {"number": number, "case": record.case, "structure": name, **figures, **contour.model_dump()}


def _scan_rows(found: Monitoring) -> Rows:
    for number, record in enumerate(found.records, 1):
        time = record.time and f"{record.time:%Y-%m-%d %H:%M}"
        yield {"number": number, "case": record.case, "delivered": time, "review": record.review, **record.traits}


def _drift_rows(found: Monitoring) -> Rows:
    for drift in found.drifts:
        yield {
            "subject": drift.chart.subject,
            "measure": drift.chart.measure.name,
            "direction": "rose" if drift.run.rose else "fell",
            "before": drift.before,
            "after": drift.after,
            "began_at": drift.began.number,
            "found_at": drift.found.number,
            "lasts": "yes" if drift in found.current_drifts else "no",
            "model": drift.chart.model,
        }


def _next_rows(found: Monitoring) -> Rows:
    ids = found.patient_ids
    for number, record in found.most_edited[:NEXT_PATIENTS]:
        yield {
            "case": record.case,
            **({"patient_id": ids.get(record.case)} if ids else {}),
            "number": number,
            "apl_mm": record.apl_mm,
            "most_edited": record.most_edited,
            "review": record.review,
        }
