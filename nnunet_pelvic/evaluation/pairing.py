"""Which prediction belongs to which reference case: by DICOM references, then by name, and never by order."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_pelvic.cohort.cohort_table import Statement
from nnunet_pelvic.cohort.find import CaseSource, find_contours
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation.notes import DOUBT, LEFT_OUT, NO_PREDICTION, NO_REFERENCE, Note
from nnunet_pelvic.evaluation.options import PairingOptions
from nnunet_pelvic.evaluation.origin import Origin, read_origins
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.paths import CHANNEL
from nnunet_pelvic.tables import read_table


@dataclass(eq=False)
class Pair:
    """A reference case, and its prediction by each model that has one.

    Attributes:
        origins: Where each of the predictions comes from.
        stated: What the cohort table says of the case.
    """

    reference: CaseSource
    predictions: dict[str, CaseSource] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    stated: Statement = field(default_factory=Statement)

    def ct(self) -> Volume | None:
        """The reference's CT, or else a prediction's."""
        return next((source.ct() for source in (self.reference, *self.predictions.values()) if source.has_ct), None)


@dataclass(frozen=True)
class Contender:
    """One model's contours: those in `path` whose names end in `suffix`."""

    name: str
    path: Path
    suffix: str

    @property
    def source(self) -> str:
        """The same under whatever name the contours are given."""
        return f"{self.path.resolve().as_posix()} {self.suffix}".strip()


def contenders(paths: Sequence[Path], options: PairingOptions) -> list[Contender]:
    sets = [(path, suffix) for path in paths for suffix in options.suffixes or [""]]
    names = options.names or (model_names(paths, options.suffixes) if paths else [])
    if not len(set(names)) == len(names) == len(sets):
        raise InputError(f"There are {len(sets)} predictions. Give each a name of its own, or none.")
    return [Contender(name, path, suffix) for name, (path, suffix) in zip(names, sets, strict=True)]


def model_names(paths: Sequence[Path], suffixes: Sequence[str]) -> list[str]:
    """For each path and suffix, as few of the path's last parts as tell it from the others."""
    parts = [path.resolve().parts[1:] for path in paths]
    if len(set(parts)) < len(parts):
        raise InputError("The same prediction is given twice. Give each once.")
    depth = next(n for n in range(1, max(map(len, parts)) + 2) if len({p[-n:] for p in parts}) == len(parts))
    names = ["/".join(p[-depth:]) for p in parts]
    if not suffixes:
        return names
    return [
        f"{name} {suffix}" if len(names) > 1 else suffix.strip("_- ") or suffix for name in names for suffix in suffixes
    ]


def pair_cases(
    reference: Path, models: Sequence[Contender], options: PairingOptions, *, bare: bool = False
) -> tuple[list[Pair], list[Note]]:
    """Find the cases of both sides, and pair them. Raises `InputError` if a prediction fits no case at all.

    With `bare`, a reference may be a CT without contours.
    """
    key = read_table(Path(options.pseudonyms), ("pseudonym", "case")) if options.pseudonyms else []
    real = {row["pseudonym"]: row["case"] for row in key}
    truth = find_contours(reference, structure_set=options.structure_set, plan=options.plan)
    found = {reference.resolve(): truth}
    for model in models:
        if model.path.resolve() not in found:
            found[model.path.resolve()] = find_contours(model.path)
    notes = [Note(LEFT_OUT, problem) for cohort in found.values() for problem in cohort.problems]
    pairs = {case: Pair(case) for case in truth.cases if case.has_structures or (bare and models)}
    notes += [Note(LEFT_OUT, f"{c.path} has no structures.", c.name) for c in truth.cases if c not in pairs]
    if not pairs:
        raise InputError(f"{reference} holds no structure set or masks. Give the reference contours.")

    for model in models:
        offered = [case for case in found[model.path.resolve()].cases if case.has_structures]
        matches = matches_of(model, offered, reference, list(pairs), real)
        origins = read_origins(list(matches.values()))
        for case, pair in pairs.items():
            match = matches.get(case)
            if match is None:
                detail = f"{model.path} has no prediction for this scan."
                notes.append(Note(NO_PREDICTION, detail, case.name, model.name))
                continue
            pair.predictions[model.name] = match
            pair.origins[model.name] = origins[match]
            if case.series_uid and match.series_uid and case.series_uid != match.series_uid:
                notes.append(Note(DOUBT, f"{match.path} names another CT series of this frame.", case.name, model.name))
        spare = (case for case in offered if case not in matches.values())
        notes += [Note(NO_REFERENCE, f"{case.path} belongs to no reference case.", model=model.name) for case in spare]
    return list(pairs.values()), notes


def matches_of(
    model: Contender, offered: list[CaseSource], reference: Path, cases: list[CaseSource], real: Mapping[str, str]
) -> dict[CaseSource, CaseSource]:
    """One model's prediction for each of the reference's cases that has one; at least one."""
    if not offered:
        raise InputError(f"{model.path} holds no structure set, masks or label files. Give the predicted contours.")
    matches = _match(cases, offered, real)
    if not matches and len(cases) == len(offered) == 1 and _meant(cases[0], reference, offered[0], model.path):
        matches = {cases[0]: offered[0]}
    if not matches:
        raise InputError(
            f"No case of {model.path} ({name_some(c.name for c in offered)}) belongs to a case of {reference} "
            f"({name_some(c.name for c in cases)}). An RTSTRUCT must refer to the reference's CT or frame of "
            "reference; masks and label files must bear the name of the reference's case (see --pseudonyms)."
        )
    if model.path.is_file() and reference.is_dir() and not model.suffix:
        _require_other_file(next(iter(matches)), model.path)
    return matches


def _require_other_file(reference: CaseSource, prediction: Path) -> None:
    """A prediction saved into the patient's folder is the newest structure set there, and so may pass for the truth."""
    file = reference.structure_set_file()
    if file and file.samefile(prediction):
        raise InputError(
            f"{prediction} would be both the prediction and the reference. Give the reference's RTSTRUCT file, or "
            "choose it with --structure-set; for two sets inside one file, use --suffix."
        )


def _contradict(a: CaseSource, b: CaseSource) -> bool:
    """Whether DICOM says that they are of different scans."""
    if a.series_uid and a.series_uid == b.series_uid:
        return False
    both_known = bool(a.frame_of_reference and b.frame_of_reference)
    return both_known and a.frame_of_reference != b.frame_of_reference


def _match(
    references: list[CaseSource], predictions: list[CaseSource], real: Mapping[str, str]
) -> dict[CaseSource, CaseSource]:
    """Each clue in turn pairs the cases that it singles out on both sides."""

    def name(case: CaseSource) -> str:
        return real.get(case.name, case.name).casefold().removesuffix(CHANNEL)

    known_series = {case.series_uid for case in references} - {None}
    clues: list[Callable[[CaseSource], tuple[Hashable, ...]]] = [
        lambda case: (case.series_uid,),
        lambda case: (case.series_uid, name(case)),
        lambda case: (case.frame_of_reference, case.patient_key),
        lambda case: (name(case),),
        lambda case: (case.patient_key,),
    ]
    matches: dict[CaseSource, CaseSource] = {}
    for clue in clues:
        sides: defaultdict[Hashable, tuple[list, list]] = defaultdict(lambda: ([], []))
        for side, cases in enumerate((references, predictions)):
            for case in (case for case in cases if all(clue(case))):
                sides[clue(case)][side].append(case)
        taken = set(matches.values())
        for ours, theirs in sides.values():
            if not len(ours) == len(theirs) == 1:
                continue
            free = ours[0] not in matches and theirs[0] not in taken
            of_another_case = theirs[0].series_uid in known_series - {ours[0].series_uid}
            if free and not of_another_case and not _contradict(ours[0], theirs[0]):
                matches[ours[0]] = theirs[0]
    return matches


def _meant(reference: CaseSource, reference_path: Path, prediction: CaseSource, prediction_path: Path) -> bool:
    """Whether the user has pointed at one case on each side, and not at cohorts that happen to hold one each."""
    direct = [
        path.is_file() or case.path == path
        for case, path in ((reference, reference_path), (prediction, prediction_path))
    ]
    numbered_alike = re.sub(r"\d+", "#", reference.name) == re.sub(r"\d+", "#", prediction.name)
    if _contradict(reference, prediction):
        return False
    return all(direct) or (any(direct) and not numbered_alike)
