"""Exports to an nnU-Net raw dataset."""

import logging
import re
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.layout import HELD_OUT, Layout, lay_out, read_json, write_dataset
from nnunet_pelvic.dataset_conversion.splits import FOLDS, check_test_size, group_patients, hold_out
from nnunet_pelvic.dataset_conversion.staging import Record, Stage
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import PARTIAL_PREFIX
from nnunet_pelvic.structures.dataset_info import KEY
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.tables import write_table
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversion:
    """Attributes:
    folder: The raw dataset.
    key: The private table of pseudonyms, and of who was left out.
    training: Pseudonyms of the training cases.
    test: Pseudonyms of the held-out cases.
    left_out: A sentence for each patient or file that was not used, with the reason.
    dropped: Structures that no training patient has. The dataset and its models lack them.
    changed: False if the dataset was there already.
    """

    folder: Path
    key: Path
    training: tuple[str, ...]
    test: tuple[str, ...]
    left_out: tuple[str, ...]
    dropped: tuple[str, ...]
    changed: bool

    @property
    def held_out(self) -> Path:
        """The test cases as mask folders, for `contour` and `evaluate`."""
        return self.folder / HELD_OUT


def convert(
    exports: str | Path | Sequence[str | Path],
    dataset_id: int,
    protocol: str | Path | Protocol,
    *,
    test: float = 0,
    exclude: Collection[str] = (),
    exclude_metal: bool = False,
    series: str | None = None,
    structure_set: str | None = None,
    keys: Path | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> Conversion:
    """Make one raw dataset of one or more exports. Run again, it resumes, or does nothing if nothing changed.

    Args:
        exports: DICOM trees, zip files or folders of mask folders.
        test: How many patients to hold out or, below 1, which share of them.
        exclude: Names of cases to leave out, as `inspect` shows them.
        exclude_metal: Whether to leave out patients with metal of the size of a prosthesis.
        series: Which CT to use where a patient has several; see `find_cases`.
        structure_set: Which structure set to use where a CT has several.
        keys: The private folder for pseudonym keys; by default ``<nnUNet_raw>_keys``.
        workers: How many patients to convert at once; by default one for each core, up to eight.
        overwrite: Whether to replace a different dataset of this number, and what was preprocessed from it.
    """
    protocol = load_protocol(protocol)
    check_test_size(test)
    folders = [Path(export) for export in ([exports] if isinstance(exports, str | Path) else exports)]
    existing = paths.dataset_folders("nnUNet_raw", dataset_id)
    preprocessed = paths.dataset_folders("nnUNet_preprocessed", dataset_id)
    raw, number = paths.root("nnUNet_raw"), f"Dataset{dataset_id:03d}"
    keys = keys or raw.with_name(f"{raw.name}_keys")
    _guard(dataset_id, folders, keys, overwrite)
    sources, problems = _find(folders, exclude, series, structure_set)
    if sources:  # too large a test split is refused before the work, where that can be told
        hold_out(group_patients({source.name: [source.patient_key] for source in sources}), test)

    stage = Stage(protocol, raw / f"{PARTIAL_PREFIX}{number}", keys / f".{number}", exclude_metal)
    _make_private(keys, stage.records)

    def survey(write: bool) -> tuple[Layout, list[str]]:
        converted, left_out = [], list(problems)
        outcomes = each(lambda s: stage.convert(s, sources[s], write=write), [*sources], "Converting", workers=workers)
        for source, outcome in outcomes:
            if isinstance(outcome, Record):
                converted.append((source, outcome))
            else:
                left_out.append(f"{source.name}: {outcome}")
        if not converted:
            more = f" And {len(left_out) - 3} more." if len(left_out) > 3 else ""
            raise InputError(
                f"No patient of {', '.join(map(str, folders))} can be used. {' '.join(left_out[:3])}{more}"
            )
        return lay_out(converted, protocol, test), left_out

    try:
        layout, left_out = survey(write=not existing)
        changed = len(existing) != 1 or not layout.is_in(existing[0])
        if changed and existing:
            if not overwrite:
                raise _occupied(existing[0], "differs from what these exports, protocol and options give")
            layout, left_out = survey(write=True)
        folder = raw / _folder_name(dataset_id, protocol) if changed else existing[0]
        key = keys / f"{folder.name}-{layout.info.digest[:8]}.csv"
        partial = stage.images / "new"
        if changed:
            _remove(partial)
            write_dataset(layout, stage, partial, workers)
        _write_key(key, layout, sources, left_out)
        if changed:
            _swap_in(partial, folder, list(dict.fromkeys(preprocessed + existing)))
    except InputError:  # after anything else, such as an interruption, the work so far is kept for the next run
        _remove(stage.images)
        if not existing:
            _remove(stage.records)
            with suppress(OSError):
                keys.rmdir()
        raise
    _remove(stage.images)
    current = {record.signature for _, record in layout.cases.values()}
    for path in stage.records.iterdir():
        if path.stem not in current:
            _remove(path)
    _report(layout, left_out)
    return Conversion(folder, key, tuple(layout.info.cases), layout.test, tuple(left_out), layout.dropped, changed)


def _occupied(folder: Path, cause: str) -> InputError:
    return InputError(
        f"{folder} already exists, and {cause}. Choose another number, or pass --overwrite to replace it."
    )


def _guard(dataset_id: int, exports: list[Path], keys: Path, overwrite: bool) -> None:
    """Refuse, before any work, what would lose data or put identifiers where datasets are shared from."""
    raw, preprocessed, models = (paths.dataset_folders(name, dataset_id) for name in paths.ROOTS)
    for folder in raw + preprocessed:
        if inside := [path for path in exports if path.resolve().is_relative_to(folder.resolve())]:
            raise InputError(f"{inside[0]} lies in {folder}, which would be replaced. Choose another number.")
        if any(map(folder.samefile, models)):
            raise InputError(f"{folder} may hold models, and would be replaced. Give nnUNet_results its own folder.")
    for folder in raw or preprocessed:
        content = read_json(folder / "dataset.json")
        if not overwrite and any(folder.glob("*")) and not (isinstance(content, dict) and KEY in content):
            raise _occupied(folder, "was not made by `convert`")
    for name in paths.ROOTS:
        if keys.resolve().is_relative_to(paths.root(name).resolve()):
            raise InputError(f"{keys} lies in {name}, which gets copied and shared. Give --keys a folder outside it.")


def _find(
    exports: list[Path], exclude: Collection[str], series: str | None, structure_set: str | None
) -> tuple[dict[CaseSource, Path], list[str]]:
    """The cases of all exports, each with its export, and what was left out."""
    sources: dict[CaseSource, Path] = {}
    problems: list[str] = []
    for export in dict.fromkeys(exports):
        cohort = find_cases(export, series=series, structure_set=structure_set)
        problems += cohort.problems
        earlier = {(source.path.resolve(), source.series_uid) for source in sources}
        for source in cohort.cases:
            if (source.path.resolve(), source.series_uid) in earlier:
                problems.append(f"{source.name}: It is part of an earlier export too, and is used once.")
            else:
                sources[source] = export
    uses = Counter(source.name for source in sources)
    for source, export in sources.items():
        if uses[source.name] > 1:
            source.name = (export / source.name).as_posix()
    if unknown := sorted(set(exclude) - {source.name for source in sources}):
        raise InputError(f"--exclude names {unknown[0]!r}, which is no case here. `nnunet-pelvic inspect` lists them.")
    problems += [f"{source.name}: It was excluded on request." for source in sources if source.name in exclude]
    return {source: export for source, export in sources.items() if source.name not in exclude}, problems


def _make_private(keys: Path, records: Path) -> None:
    try:
        keys.mkdir(0o700, parents=True, exist_ok=True)
        records.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{keys} cannot hold the pseudonym key: {error.strerror}. Give --keys a private folder of yours."
        ) from error


def _folder_name(dataset_id: int, protocol: Protocol) -> str:
    """nnU-Net stops if one number has two names, so where there are models, which are kept, their name stays."""
    if models := paths.dataset_folders("nnUNet_results", dataset_id):
        log.warning("The models in %s are kept. They were trained before this conversion.", models[0])
        return models[0].name
    return f"Dataset{dataset_id:03d}_{re.sub('[^A-Za-z0-9-]+', '_', protocol.name).strip('_') or 'protocol'}"


def _write_key(path: Path, layout: Layout, exports: dict[CaseSource, Path], left_out: list[str]) -> None:
    folds = {name: number for number, fold in enumerate(layout.folds) for name in fold["val"]}
    rows: list[dict[str, object]] = [
        {
            "pseudonym": name,
            "split": "train" if name in folds else "test",
            "fold": folds.get(name),
            "case": source.name,
            "source": (source.path if source.path.is_relative_to(exports[source]) else exports[source]).absolute(),
            "unknown": "; ".join(record.unknown),
            "notes": " ".join(record.notes),
        }
        for name, (source, record) in layout.cases.items()
    ]
    rows += [{"split": "left out", "notes": reason} for reason in left_out]
    write_table(path, [{**row, "format_version": 1} for row in rows], overwrite=True)
    path.chmod(0o600)


def _swap_in(partial: Path, folder: Path, stale: list[Path]) -> None:
    """Put a finished dataset in the place of what it replaces."""
    replaced = partial.with_name("old")
    _remove(replaced)
    for old in stale:
        if old == folder:
            old.rename(replaced)
        else:
            _remove(old)
    partial.rename(folder)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _report(layout: Layout, left_out: list[str]) -> None:
    for source, record in sorted(layout.cases.values(), key=lambda pair: pair[0].name):
        for note in record.notes:
            log.warning("%s: %s", source.name, note)
    for reason in left_out:
        log.warning("Left out: %s", reason)
    cases = layout.info.cases.values()
    for name in layout.info.protocol.names:
        if missing := sum(name in case.unknown for case in cases):
            log.info("%s is unknown in %d of %d training cases, which its loss leaves out.", name, missing, len(cases))
    if layout.dropped:
        log.warning(
            "No training patient has a contour of %s. The dataset and its models will lack these structures. "
            "If they go by other names, `nnunet-pelvic inspect` suggests aliases.",
            ", ".join(layout.dropped),
        )
    if len(layout.folds) == 1:
        log.warning("There is one training patient, so its one fold validates on what it was trained on.")
    elif len(layout.folds) < FOLDS:
        log.warning("There are only %d training patients, and as many folds.", len(layout.folds))
