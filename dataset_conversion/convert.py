"""Exports to an nnU-Net raw dataset."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.cohort_table import Statement, cases_named
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dataset_conversion.audit import Verdict, judge, statements
from nnunet_pelvic.dataset_conversion.folder import (
    INVENTORY,
    as_contents,
    json_if_whole,
    prune,
    read_info,
    read_inventory,
    remove,
    remove_derived,
    written_files,
)
from nnunet_pelvic.dataset_conversion.layout import Layout, UsableCase, difference, lay_out, write_dataset
from nnunet_pelvic.dataset_conversion.roster import Member, recall, recall_elsewhere, save_roster
from nnunet_pelvic.dataset_conversion.splits import wanted_for_test
from nnunet_pelvic.dataset_conversion.staging import StagedCase, Staging
from nnunet_pelvic.dataset_conversion.summary import doubted_contours, report, write_pseudonym_key
from nnunet_pelvic.errors import InputError, spoken
from nnunet_pelvic.files import exclusive, output_folder
from nnunet_pelvic.scratch import PARTIAL_PREFIX, clear_dead
from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.work import each

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Conversion:
    """Attributes:
    folder: The raw dataset.
    key: The private table of pseudonyms, of what was doubted, and of who was left out.
    training: Pseudonyms of the training cases.
    test: Pseudonyms of the held-out cases.
    left_out: A sentence for each patient or file that was not used, with the reason.
    dropped: Structures that no training patient has. The dataset and its models lack them.
    changed: False if the dataset was there already.
    doubted: A sentence for each contour of the other patients that was not used, or not on every slice.
    """

    folder: Path
    key: Path
    training: tuple[str, ...]
    test: tuple[str, ...]
    left_out: tuple[str, ...]
    dropped: tuple[str, ...]
    changed: bool
    doubted: tuple[str, ...] = ()

    @property
    def held_out(self) -> Path:
        """The test cases as mask folders, for `contour` and `evaluate`."""
        return self.folder / paths.HELD_OUT

    def __repr__(self) -> str:
        counts = f"{len(self.training)} training, {len(self.test)} test, {len(self.left_out)} left out"
        return f"Conversion({self.folder.name}: {counts}, {len(self.doubted)} doubted)"


def convert(
    exports: str | Path | Sequence[str | Path],
    dataset_id: int,
    protocol: str | Path | Protocol,
    *,
    test: float | None = None,
    test_cases: Collection[str] = (),
    cohort: str | Path | None = None,
    keep: Collection[str] = (),
    exclude: Collection[str] = (),
    exclude_metal: bool = False,
    series: str | None = None,
    structure_set: str | None = None,
    keys: str | Path | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> Conversion:
    """Make one raw dataset of one or more exports. Run again, it resumes, or does nothing if nothing changed.

    Patients keep the pseudonym, split and fold that an earlier conversion gave them.

    Args:
        exports: DICOM trees, zip files or folders of mask folders.
        test: How many patients to hold out or, below 1, which share of them.
        test_cases: Names of cases to hold out, as `inspect` shows them, or their patients' IDs.
        cohort: A CSV table of patients' sex, absent organs, split and overruled doubts.
        keep: Doubts to overrule: a kind of doubt, a structure, a case, or ``CASE:`` and one of the first two.
        exclude: Names of cases to leave out.
        exclude_metal: Whether to leave out patients with metal of the size of a prosthesis.
        series: Which CT to use where a patient has several; see `find_cases`.
        structure_set: Which structure set to use where a CT has several.
        keys: The private folder for pseudonym keys; by default ``<nnUNet_raw>_keys``.
        workers: How many patients to convert at once; by default one for each core, up to eight.
        overwrite: Whether to replace a different dataset of this number, and what was preprocessed from it.
    """
    protocol = load_protocol(protocol)
    folders = [Path(export) for export in ([exports] if isinstance(exports, str | Path) else exports)]
    raw, number = paths.root("nnUNet_raw"), f"Dataset{dataset_id:03d}"
    keys = Path(keys or raw.with_name(f"{raw.name}_keys"))
    with exclusive(raw / number):
        existing = _existing(dataset_id, folders, keys)
        if existing and not overwrite:
            protocol = _edition_in(existing, protocol)
        sources, problems = _find(folders, series, structure_set)
        stated = _with_test_cases(statements([*sources], protocol, cohort, keep), test_cases)
        problems += _exclude(sources, exclude)
        wanted_for_test(test or 0, len({source.patient_key for source in sources}))  # refuse before the work
        earlier = recall(keys, dataset_id)
        staging = Staging(protocol, raw / f"{PARTIAL_PREFIX}{number}", keys / f".{number}", exclude_metal)

        def plan(*, write: bool) -> tuple[Layout, list[str]]:
            entries, unusable = _survey(sources, stated, staging, workers, write=write)
            if not entries:
                raise _nobody(folders, problems + unusable)
            new = not earlier.members
            roster = recall_elsewhere(keys, [Member.of(e.source, e.record) for e in entries]) if new else earlier
            return lay_out(entries, protocol, roster, test, new=new), problems + unusable

        with _resumable(staging, keys, keep_records=existing is not None):
            only_compare = existing is not None and read_inventory(existing) is not None
            layout, left_out = plan(write=not only_compare)
            cause = difference(layout, existing, staging) if existing else None
            if cause and not overwrite:
                raise InputError(
                    f"{existing} already exists, and {cause}. Choose another number, or pass --overwrite to replace it."
                )
            if cause and only_compare:
                layout, left_out = plan(write=True)
            changed = existing is None or cause is not None
            folder = existing if existing and not changed else raw / _folder_name(dataset_id, protocol)
            with ExitStack() as publishing:
                if changed:
                    written = as_contents(written_files(existing, earlier.members) if existing else ())
                    output = output_folder(existing or folder, written, inputs=(), overwrite=True)
                    write_dataset(layout, staging, publishing.enter_context(output), workers)
                    for preprocessed in paths.dataset_folders("nnUNet_preprocessed", dataset_id):
                        remove_derived(preprocessed)
                info = layout.info if changed else read_info(folder) or layout.info  # format 1 keeps its digest
                save_roster(layout.roster, keys, dataset_id)  # no pseudonym is published before it is on record
                key = write_pseudonym_key(keys, f"{folder.name}-{info.digest[:8]}", layout, sources, left_out)
        if changed:
            _name_alike(dataset_id, folder.name)
        staging.keep_only(entry.record for entry in layout.cases.values())
    report(layout, left_out, test)
    training, held_out = tuple(layout.info.cases), tuple(layout.info.held_out)
    doubted = tuple(doubted_contours(layout))
    return Conversion(folder, key, training, held_out, tuple(left_out), layout.dropped, changed, doubted)


def _existing(dataset_id: int, exports: list[Path], keys: Path) -> Path | None:
    """Our earlier dataset of this number. Refuses what would lose data, or put identifiers among shared datasets."""
    raw, preprocessed, models = (paths.dataset_folders(name, dataset_id) for name in paths.ROOTS)
    for folder in raw + preprocessed:
        inside = [path for path in exports if path.resolve().is_relative_to(folder.resolve())]
        if inside:
            raise InputError(f"{inside[0]} lies in {folder}, which would be replaced. Choose another number.")
        if any(map(folder.samefile, models)):
            raise InputError(f"{folder} may hold models, and would be replaced. Give nnUNet_results its own folder.")
    for name in paths.ROOTS:
        if keys.resolve().is_relative_to(paths.root(name).resolve()):
            raise InputError(f"{keys} lies in {name}, which gets copied and shared. Give --keys a folder outside it.")
    for folder in raw + preprocessed:
        clear_dead(folder)
    raw = [folder for folder in raw if any(folder.glob("*"))]
    if len(raw) > 1:
        raise InputError(f"{raw[0]} and {raw[1].name} have one number. Move one away, or choose another number.")
    for folder in raw + preprocessed:
        if any(folder.glob("*")) and not _is_ours(folder, keys):
            raise InputError(
                f"{folder} already exists, and was not made by `convert`, so it is never replaced. "
                "Choose another number, or move it away."
            )
    return next(iter(raw), None)


def _edition_in(dataset: Path, protocol: Protocol) -> Protocol:
    """Built-in protocols change between releases. That alone must not part a dataset from its models."""
    info = read_info(dataset)
    if info is None or info.format_version != 1 or info.protocol.name != protocol.name:
        return protocol
    is_built_in = protocol.name in built_in_protocols() and protocol == load_protocol(protocol.name)
    if not is_built_in:
        return protocol
    log.info(spoken("%s keeps its earlier edition of %s. Pass --overwrite for today's."), dataset.name, protocol.name)
    return info.protocol


def _is_ours(folder: Path, keys: Path) -> bool:
    """Whether a raw or preprocessed dataset comes from `convert`. Its description decides, unless that is lost."""
    if json_if_whole(folder / "dataset.json") is not None:
        return read_info(folder) is not None
    has_inventory = (paths.root("nnUNet_raw") / folder.name / INVENTORY).exists()
    return has_inventory or any(key.name.startswith(f"{folder.name}-") for key in keys.glob("*.csv"))


def _find(
    exports: list[Path], series: str | None, structure_set: str | None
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
    return sources, problems


def _named(names: Collection[str], sources: Collection[CaseSource], option: str) -> list[CaseSource]:
    found = []
    for name in [names] if isinstance(names, str) else names:
        cases = cases_named(name, [*sources])
        if not cases:
            raise InputError(f"{option} names {name!r}, which is no case here. `nnunet-pelvic inspect` lists them.")
        found += cases
    return list(dict.fromkeys(found))


def _with_test_cases(stated: dict[CaseSource, Statement], names: Collection[str]) -> dict[CaseSource, Statement]:
    return stated | {source: replace(stated[source], split="test") for source in _named(names, stated, "--test-case")}


def _exclude(sources: dict[CaseSource, Path], names: Collection[str]) -> list[str]:
    """Take cases out of `sources`, and say so."""
    excluded = _named(names, sources, "--exclude")
    for source in excluded:
        del sources[source]
    return [f"{source.name}: It was excluded on request." for source in excluded]


def _survey(
    sources: Mapping[CaseSource, Path],
    stated: Mapping[CaseSource, Statement],
    staging: Staging,
    workers: int | None,
    *,
    write: bool,
) -> tuple[list[UsableCase], list[str]]:
    """The usable cases, and a sentence for each other."""

    def stage(source: CaseSource) -> StagedCase:
        return staging.convert(source, sources[source], stated[source], write=write)

    outcomes = dict(each(stage, [*sources], "Converting", workers=workers, in_python=True))
    audits = {source: record.audit for source, record in outcomes.items() if isinstance(record, StagedCase)}
    verdicts = judge(audits, staging.protocol, stated)
    entries, left_out = [], []
    for source, outcome in outcomes.items():
        if isinstance(outcome, InputError):
            left_out.append(f"{source.name}: {outcome}")
        elif verdicts[source].usable:
            entries.append(UsableCase(source, outcome, verdicts[source], stated[source].split))
        else:
            left_out.append(f"{source.name}: {_why_unusable(verdicts[source], staging.protocol)}")
    return entries, left_out


def _why_unusable(verdict: Verdict, protocol: Protocol) -> str:
    if verdict.doubts:
        causes = " ".join(doubt.message for doubt in verdict.doubts)
        return spoken(f"{causes} Correct the export, or overrule this with --keep {verdict.doubts[0].reason}.")
    unmatched = verdict.audit.unmatched[:12]
    sentences = [f"It has no contour of any structure of {protocol.name}."]
    sentences += [f"Its ROIs include {', '.join(map(repr, unmatched))}."] if unmatched else []
    return " ".join([*sentences, *verdict.audit.notes, "`nnunet-pelvic inspect` suggests aliases."])


def _nobody(exports: list[Path], left_out: list[str]) -> InputError:
    more = f" And {len(left_out) - 3} more." if len(left_out) > 3 else ""
    return InputError(f"No patient of {', '.join(map(str, exports))} can be used. {' '.join(left_out[:3])}{more}")


@contextmanager
def _resumable(staging: Staging, keys: Path, *, keep_records: bool) -> Iterator[None]:
    """Clear the staged images afterwards. Only Ctrl-C, or a kill, leaves them for the next run to go on with."""
    try:
        keys.mkdir(0o700, parents=True, exist_ok=True)
        staging.records.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{keys} cannot hold the pseudonym key: {error.strerror}. Give --keys a private folder of yours."
        ) from error
    try:
        yield
    except (Exception, SystemExit):
        remove(staging.images)
        if not keep_records:
            remove(staging.records)
            with suppress(OSError):
                keys.rmdir()
        raise
    remove(staging.images)


def _folder_name(dataset_id: int, protocol: Protocol) -> str:
    """Where there are models, which are kept, their name stays."""
    models = paths.dataset_folders("nnUNet_results", dataset_id)
    if models:
        log.warning("The models in %s are kept. They were trained before this conversion.", models[0])
        return models[0].name
    return f"Dataset{dataset_id:03d}_{re.sub('[^A-Za-z0-9-]+', '_', protocol.name).strip('_') or 'protocol'}"


def _name_alike(dataset_id: int, name: str) -> None:
    """nnU-Net stops if one number has two names."""
    for root in ("nnUNet_raw", "nnUNet_preprocessed"):
        for folder in paths.dataset_folders(root, dataset_id):
            prune(folder)
            if folder.exists() and folder.name != name:
                folder.rename(folder.with_name(name))
