"""What a conversion did, for the user: the private pseudonym key, and the log."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.audit import mixed_definitions
from nnunet_pelvic.dataset_conversion.layout import Layout
from nnunet_pelvic.dataset_conversion.splits import FOLDS
from nnunet_pelvic.errors import name_some, spoken
from nnunet_pelvic.files import private_file
from nnunet_pelvic.scratch import PRIVATE, held_folder
from nnunet_pelvic.tables import write_table

log = logging.getLogger(__name__)

KEY_COLUMNS = ("pseudonym", "split", "fold", "case", "source", "unknown", "notes", "absent", "doubted", "scan")


def write_pseudonym_key(
    keys: Path, stem: str, layout: Layout, exports: Mapping[CaseSource, Path], left_out: list[str]
) -> Path:
    """Write the key under a name that no other key has, unless this very one is there."""
    infos = layout.info.cases | layout.info.held_out
    rows: list[dict[str, object]] = []
    for name, entry in layout.cases.items():
        member, audit = layout.roster.members[name], entry.record.audit
        source, export = entry.source.path, exports[entry.source]
        rows.append({
            "pseudonym": name,
            "split": member.split,
            "fold": member.fold if member.split == "train" else None,
            "case": entry.source.name,
            "source": (source if source.is_relative_to(export) else export).absolute(),
            "unknown": "; ".join(infos[name].unknown),
            "notes": " ".join([*_doubts(layout, name), *audit.collapses, *audit.notes]),
            "absent": "; ".join(infos[name].absent),
            "doubted": "; ".join(f"{n} ({doubt.reason})" for doubt in entry.verdict.doubts for n in doubt.structures),
            "scan": member.scan,
        })  # fmt: skip
    rows += [{"split": "left out", "notes": reason} for reason in left_out]
    with held_folder(keys, "key", mode=PRIVATE) as workplace:
        write_table(workplace / "key.csv", [{**row, "format_version": 1} for row in rows], KEY_COLUMNS)
        content = (workplace / "key.csv").read_bytes()
    names = (keys / (f"{stem}-{n}.csv" if n > 1 else f"{stem}.csv") for n in itertools.count(1))
    key = next(path for path in names if not path.exists() or path.read_bytes() == content)
    if not key.exists():
        with private_file(key) as partial:
            partial.write_bytes(content)
    return key


def _doubts(layout: Layout, name: str) -> Iterator[str]:
    for doubt in layout.cases[name].verdict.doubts:
        if name in layout.info.held_out:
            yield f"{doubt.message} It is not used as a reference."
        elif doubt.reason == "skipped":
            yield f"{doubt.message} These slices are left out of its loss."
        else:
            yield f"{doubt.message} It is left out of the loss."


def doubted_contours(layout: Layout) -> list[str]:
    """A sentence for each doubt, after its case's name."""
    return sorted(
        f"{entry.source.name}: {text}" for name, entry in layout.cases.items() for text in _doubts(layout, name)
    )


def report(layout: Layout, left_out: list[str], test: float | None) -> None:
    for entry in sorted(layout.cases.values(), key=lambda entry: entry.source.name):
        for note in (*entry.record.audit.notes, *entry.record.audit.collapses):
            log.warning("%s: %s", entry.source.name, note)
    doubted = doubted_contours(layout)
    for sentence in doubted:
        log.warning("Doubted: %s", sentence)
    if doubted:
        log.warning(spoken("If a doubted contour is right, overrule the doubt with --keep CASE:STRUCTURE."))
    for reason in left_out:
        log.warning("Left out: %s", reason)
    _report_structures(layout)
    _report_splits(layout, test)


def _report_structures(layout: Layout) -> None:
    for sentence in mixed_definitions([entry.verdict for entry in layout.cases.values()], layout.info.protocol):
        log.warning(sentence)
    cases = layout.info.cases.values()
    for name in layout.info.protocol.names:
        unknown = sum(name in case.unknown for case in cases)
        absent = sum(name in case.absent for case in cases)
        if unknown:
            log.info("%s is unknown in %d of %d training cases, which its loss leaves out.", name, unknown, len(cases))
        if absent:
            log.info("%s is absent in %d of %d training cases, where it is background.", name, absent, len(cases))
    if layout.dropped:
        log.warning(
            "No training patient has a contour of %s. The dataset and its models will lack these structures. "
            "If they go by other names, `nnunet-pelvic inspect` suggests aliases.",
            ", ".join(layout.dropped),
        )


def _report_splits(layout: Layout, test: float | None) -> None:
    if layout.moved:
        names = name_some(layout.cases[name].source.name for name in layout.moved)
        log.warning("These changed between training and the test, so earlier models saw other patients: %s.", names)
    held = len({layout.cases[name].source.patient_key for name in layout.info.held_out})
    if test is not None and test >= 1 and held != test:
        log.warning("%d patients are held out, and not %d, since each stays where they were or were named.", held, test)
    filled = [number for number, fold in enumerate(layout.folds) if fold["val"]]
    if len(filled) == 1:
        log.warning("Every training patient is in one fold, which so validates on what it was trained on.")
    elif len(filled) < FOLDS:
        log.warning("Only %d folds have patients to validate on: %s.", len(filled), name_some(filled))
