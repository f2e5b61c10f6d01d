"""Ratings and times, tied to the patients, structures and models of the evaluation that they are reported with."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from nnunet_pelvic.cohort.cohort_table import cases_named
from nnunet_pelvic.evaluation.notes import STRANGER, Note
from nnunet_pelvic.evaluation.report.times import WHOLE, Times, Timing, summarise_times
from nnunet_pelvic.evaluation.review.key import REFERENCE
from nnunet_pelvic.evaluation.review.ratings import Rating
from nnunet_pelvic.evaluation.scoring import Scoring


@dataclass(frozen=True)
class Scope:
    """What counts in an evaluation, under whichever name the user's files give it.

    Attributes:
        redact: Gives a structure's name as a page shows it.
        notes: Grows by what is left out.
    """

    scoring: Scoring
    redact: Callable[[str], str]
    notes: list[Note] = field(default_factory=list)

    def ratings(self, ratings: Sequence[Rating]) -> list[Rating]:
        drawn = {(s.case, s.model, s.structure) for s in self.scoring.evaluation.scores if not s.metrics.missed}
        kept = []
        for rating in ratings:
            case = self._case(rating.case)
            structure = self._structure(rating.structure)
            if case and structure:
                model = self._model(rating.model, rating.source)
                # A blind page may have taken for a miss what only lacked an alias.
                if rating.shown or (case, model, structure) not in drawn:
                    kept.append(replace(rating, case=case, structure=structure, model=model))
            else:
                answer = " ".join(filter(None, [str(rating.rating or ""), rating.comment]))
                detail = f"the rating of {rating.structure} in {rating.case} by {rating.observer} ({answer})"
                self.notes.append(Note(STRANGER, detail))
        return kept

    def times(self, timings: Sequence[Timing], manual_minutes: float | None) -> dict[str, Times]:
        """By model."""
        kept = defaultdict(list)
        strangers = [t for t in timings if t.structure != WHOLE and not self._structure(t.structure)]
        for timing in timings:
            case = self._case(timing.case)
            if case is None or timing in strangers:
                self.notes.append(Note(STRANGER, f"the time of {timing.structure or 'all'} in {timing.case}"))
                continue
            if timing.structure == WHOLE:
                timing = timing.without([s for s in strangers if (s.model, s.case) == (timing.model, timing.case)])
            else:
                timing = replace(timing, structure=self._structure(timing.structure) or WHOLE)
            kept[self._model(timing.model)].append(replace(timing, case=case))
        summaries = {model: summarise_times(rows, manual_minutes) for model, rows in kept.items()}
        return {model: times for model, times in summaries.items() if times}

    def _case(self, name: str) -> str | None:
        named = cases_named(name, [pair.reference for pair in self.scoring.comparison.pairs])
        counted = {score.case for score in self.scoring.evaluation.counted}
        return named[0].name if len(named) == 1 and named[0].name in counted else None

    def _structure(self, name: str) -> str | None:
        shown = {self.redact(structure): structure for structure in self.scoring.evaluation.structures}
        return self.scoring.structure_named(name) or shown.get(name)

    def _model(self, name: str, source: str = "") -> str:
        """The evaluation's name for a model; `name` itself for other contours, such as corrected ones."""
        comparison = self.scoring.comparison
        if name in ("", REFERENCE):
            return name
        clues = [
            lambda model: model.source == source,
            lambda model: source and _shared_end(model.source, source) == self._longest_shared_end(source) > 0,
            lambda model: name.casefold() in (model.name.casefold(), comparison.model_labels[model.name].casefold()),
            lambda model: not source and _shared_end(model.source, name) == len(PurePosixPath(name).parts),
            lambda model: not source and name == model.suffix.strip("_- "),
        ]
        for clue in clues:
            models = [model for model in comparison.models if clue(model)]
            if len(models) == 1:
                return models[0].name
        return name

    def _longest_shared_end(self, source: str) -> int:
        return max(_shared_end(model.source, source) for model in self.scoring.comparison.models)


def _shared_end(first: str, second: str) -> int:
    """In how many last parts two paths agree, as they do when a study's folder has been moved."""
    pairs = list(zip(PurePosixPath(first).parts[::-1], PurePosixPath(second).parts[::-1], strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))
