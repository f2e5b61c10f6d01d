"""Which prediction belongs to which reference case: by DICOM references, then by name, and never by order."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_pelvic.cohort.find import CaseSource, Cohort
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation.results import DOUBT, LEFT_OUT, NO_PREDICTION, NO_REFERENCE, Note
from nnunet_pelvic.evaluation.sources import find_contours
from nnunet_pelvic.tables import read_table


@dataclass(eq=False)
class Pair:
    """A reference case, and its prediction by each model that has one."""

    reference: CaseSource
    predictions: dict[str, CaseSource] = field(default_factory=dict)


@dataclass(frozen=True)
class Pairing:
    """Attributes:
    suffixes: For each model, in the order given, the ending of its ROIs' names.
    cohorts: What each prediction's path holds.
    """

    pairs: list[Pair]
    suffixes: dict[str, str]
    cohorts: list[Cohort]
    notes: list[Note]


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
    reference: Path,
    predictions: Sequence[Path],
    *,
    names: Sequence[str] = (),
    suffixes: Sequence[str] = (),
    pseudonyms: Path | None = None,
    structure_set: str | None = None,
    plan: str | None = None,
    bare: bool = False,
) -> Pairing:
    """Find the cases of both sides, and pair them. Raises `InputError` if a prediction fits no case at all.

    The options are `evaluate`'s. With `bare`, a reference may be a CT without contours.
    """
    models = [(path, suffix) for path in predictions for suffix in suffixes or [""]]
    names = names or (model_names(predictions, suffixes) if predictions else [])
    if not len(set(names)) == len(names) == len(models):
        raise InputError(f"There are {len(models)} predictions. Give each a name of its own, or none.")
    real = (
        {row["pseudonym"]: row["case"] for row in read_table(pseudonyms, ("pseudonym", "case"))} if pseudonyms else {}
    )
    found = {reference.resolve(): (truth := find_contours(reference, structure_set=structure_set, plan=plan))}
    for path in predictions:
        if path.resolve() not in found:
            found[path.resolve()] = find_contours(path)
    notes = [Note(LEFT_OUT, problem) for cohort in found.values() for problem in cohort.problems]
    pairs = {case: Pair(case) for case in truth.cases if case.has_structures or (bare and predictions)}
    notes += [Note(LEFT_OUT, f"{c.path} has no structures.", c.name) for c in truth.cases if c not in pairs]
    if not pairs:
        raise InputError(f"{reference} holds no structure set or masks. Give the reference contours.")

    for name, (path, suffix) in zip(names, models, strict=True):
        offered = [case for case in found[path.resolve()].cases if case.has_structures]
        if not offered:
            raise InputError(f"{path} holds no structure set, masks or label files. Give the predicted contours.")
        matches = _match(list(pairs), offered, real)
        first = next(iter(pairs))
        if not matches and len(pairs) == len(offered) == 1 and _meant(first, reference, offered[0], path):
            matches = {first: offered[0]}
        if not matches:
            raise InputError(
                f"No case of {path} ({name_some(c.name for c in offered)}) belongs to a case of {reference} "
                f"({name_some(c.name for c in pairs)}). An RTSTRUCT must refer to the reference's CT or frame of "
                "reference; masks and label files must bear the name of the reference's case (see --pseudonyms)."
            )
        if path.is_file() and reference.is_dir() and not suffix:
            _require_other_file(next(iter(matches)), path)
        for case, pair in pairs.items():
            if (match := matches.get(case)) is None:
                notes.append(Note(NO_PREDICTION, f"{path} has no prediction for this scan.", case.name, name))
                continue
            pair.predictions[name] = match
            if case.series_uid and match.series_uid and case.series_uid != match.series_uid:
                notes.append(Note(DOUBT, f"{match.path} names another CT series of this frame.", case.name, name))
        spare = (case for case in offered if case not in matches.values())
        notes += [Note(NO_REFERENCE, f"{case.path} belongs to no reference case.", model=name) for case in spare]
    endings = {name: suffix for name, (_, suffix) in zip(names, models, strict=True)}
    return Pairing(list(pairs.values()), endings, [found[path.resolve()] for path in predictions], notes)


def _require_other_file(reference: CaseSource, prediction: Path) -> None:
    """A prediction saved into the patient's folder is the newest structure set there, and so may pass for the truth."""
    if (file := reference.structure_set_file()) and file.samefile(prediction):
        raise InputError(
            f"{prediction} would be both the prediction and the reference. Give the reference's RTSTRUCT file, or "
            "choose it with --structure-set; for two sets inside one file, use --suffix."
        )


def _contradict(a: CaseSource, b: CaseSource) -> bool:
    """Whether DICOM says that they are of different scans."""
    frames = {a.frame_of_reference, b.frame_of_reference}
    return len(frames) == 2 and None not in frames and not (a.series_uid and a.series_uid == b.series_uid)


def _match(
    references: list[CaseSource], predictions: list[CaseSource], real: Mapping[str, str]
) -> dict[CaseSource, CaseSource]:
    """Each clue in turn pairs the cases that it singles out on both sides."""

    def name(case: CaseSource) -> str:
        return real.get(case.name, case.name).casefold().removesuffix("_0000")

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
            if len(ours) == len(theirs) == 1 and ours[0] not in matches and theirs[0] not in taken:
                elsewhere = theirs[0].series_uid in known_series - {ours[0].series_uid}
                if not elsewhere and not _contradict(ours[0], theirs[0]):
                    matches[ours[0]] = theirs[0]
    return matches


def _meant(reference: CaseSource, reference_path: Path, prediction: CaseSource, prediction_path: Path) -> bool:
    """Whether the user has pointed at one case on each side, and not at cohorts that happen to hold one each."""
    direct = [
        path.is_file() or case.path == path
        for case, path in ((reference, reference_path), (prediction, prediction_path))
    ]
    numbered_alike = re.sub(r"\d+", "#", reference.name) == re.sub(r"\d+", "#", prediction.name)
    return not _contradict(reference, prediction) and (all(direct) or (any(direct) and not numbered_alike))
