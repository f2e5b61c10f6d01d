"""The body site that a model knows: its atlas, and where the structures lay in it."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Triple, triple
from nnunet_pelvic.geometry.tissues import Tissues
from nnunet_pelvic.model.atlas import Atlas, Match
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.protocol import Protocol

Places = Mapping[str, NDArray]  # one patient's structures, each as three points: its centre, and its box's corners

SURE_SCORE = 0.58  # no other site has come near it
LEAST_SCORE = 0.42  # or this share of what nearly all training patients reach, if that is lower:
LEAST_SHARE = 0.8
ALIGNMENTS = 5
MATCHED_PATIENTS = 60  # enough to tell the usual score and place
USUAL_SCORE_PATIENTS = 15  # fewer match their own mean much better than a new patient would
USUAL_SCORE_MARGIN = 0.1


class Home(Table):
    """Where a structure's centre lay, from the centre of the atlas, and how far from there it could lie."""

    offset_mm: Triple
    radius_mm: float


class LearntSite(Table):
    """Attributes:
    least_score: A scan that matches the atlas less shows another site.
    usual_score: One that matches less is unusual; 0 if there were too few patients to tell.
    span_mm: How far below and above the centre of the atlas any contour reached.
    homes: Those of the structures whose centres do not depend on where a contourer stopped.
    """

    atlas: Atlas
    least_score: float
    usual_score: float = 0.0
    span_mm: tuple[float, float]
    homes: dict[str, Home]

    def find(self, patient: Tissues) -> Match:
        return self.atlas.find(patient, enough=SURE_SCORE)


def learn_site(
    protocol: Protocol, patients: Sequence[Tissues], places: Sequence[Places]
) -> tuple[LearntSite, list[NDArray]]:
    """The site, and where its centre lies in each patient. Each patient must have a structure."""
    steady = [spec.name for spec in protocol.learnt if not spec.open_ends and not spec.union_of]
    guides = [{name: own[name] for name in steady if name in own} or own for own in places]
    origins = _aligned(guides)
    boxes = np.array([np.median(points, axis=0) for points in _relative(guides, origins).values()])
    low, high = boxes[:, 1].min(axis=0), boxes[:, 2].max(axis=0)
    centres = [origin + (low + high) / 2 for origin in origins]
    atlas = Atlas.of(patients, centres, high - low)

    step = -(-len(patients) // MATCHED_PATIENTS)
    matches = [atlas.find(patient, enough=-1) for patient in patients[::step]]
    errors = [np.linalg.norm(match.centre - centre) for match, centre in zip(matches, centres[::step], strict=True)]
    low_score, median_score = np.quantile([match.score for match in matches], [0.05, 0.5])
    usual_score = min(low_score, median_score - USUAL_SCORE_MARGIN) if len(matches) >= USUAL_SCORE_PATIENTS else 0

    relative = _relative(places, centres)
    corners = np.concatenate([points[:, 1:, 2].ravel() for points in relative.values()])
    homes = {name: _home(relative[name][:, 0], float(np.quantile(errors, 0.9))) for name in steady if name in relative}
    site = LearntSite(
        atlas=atlas,
        least_score=round(min(LEAST_SCORE, LEAST_SHARE * low_score), 3),
        usual_score=round(usual_score, 3),
        span_mm=(round(corners.min(), 1), round(corners.max(), 1)),
        homes=homes,
    )
    return site, centres


def _home(centres: NDArray, atlas_error_mm: float) -> Home:
    usual = np.median(centres, axis=0)
    spread = np.quantile(np.linalg.norm(centres - usual, axis=1), 0.95)
    return Home(offset_mm=triple(usual.round(1)), radius_mm=round(np.hypot(spread, atlas_error_mm), 1))


def _relative(places: Sequence[Places], origins: Sequence[NDArray]) -> dict[str, NDArray]:
    """For each structure, its points ``(patients, 3, 3)`` from their patient's origin."""
    found: dict[str, list[NDArray]] = {}
    for own, origin in zip(places, origins, strict=True):
        for name, points in own.items():
            found.setdefault(name, []).append(points - origin)
    return {name: np.array(points) for name, points in found.items()}


def _aligned(places: Sequence[Places]) -> list[NDArray]:
    """An origin in each patient that brings the structures together, whichever of them that patient has."""
    origins = [np.mean([points[0] for points in own.values()], axis=0) for own in places]
    for _ in range(ALIGNMENTS):
        usual = {name: np.median(points[:, 0], axis=0) for name, points in _relative(places, origins).items()}
        origins = [np.median([points[0] - usual[name] for name, points in own.items()], axis=0) for own in places]
    return origins
