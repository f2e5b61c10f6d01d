"""Whether a scan shows a model's body site. The atlas decides; where it leaves doubt, so do the organs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.model.atlas import Match
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.site import SURE_SCORE, LearntSite
from nnunet_pelvic.structures.protocol import Protocol

SPAN_MARGIN_MM = 50.0  # past the furthest training contour; nothing further out is delivered
HOME_MARGIN_MM = 20.0
LIKELY_SCORE = 0.5  # decides for a model that has no organ to ask
LEAST_SKILL = 0.6  # a model must have learnt its organs before their absence alone says anything about the scan
VOLUME_SHARES = (0.25, 2.5)  # of the least and the greatest volume in training


@dataclass(frozen=True, eq=False)
class Located:
    """The best place for a model's site in a scan."""

    site: LearntSite
    match: Match

    @property
    def is_sure(self) -> bool:
        return self.match.score >= SURE_SCORE

    @property
    def height(self) -> float:
        return float(self.match.centre[2])

    def covers(self, heights: NDArray, least_mm: float = 0.0) -> NDArray[np.bool_]:
        """Which heights can hold a structure of the model. They span at least `least_mm`."""
        low, high = (self.match.place((0, 0, z))[2] for z in self.site.span_mm)
        reach = max((high - low) / 2 + SPAN_MARGIN_MM, least_mm / 2)
        return np.abs(heights - (low + high) / 2) <= reach

    def is_at_home(self, name: str, mask: Mask) -> bool:
        home = self.site.homes[name]
        distance = np.linalg.norm(mask.centre - self.match.place(home.offset_mm))
        return bool(distance <= home.radius_mm + HOME_MARGIN_MM)


def locate(profile: Profile | None, patient: Patient) -> Located | None:
    """None for a model without an atlas."""
    if profile is None or profile.site is None:
        return None
    return Located(profile.site, profile.site.find(patient.tissues))


def other_site(protocol: Protocol, reason: str) -> InputError:
    return InputError(
        f"The scan does not seem to show the body site of the model {protocol.name}: {reason}. "
        "Use the model for its site, or pass --force."
    )


def other_site_by_anatomy(located: Located | None) -> str | None:
    """A reason, if the scan is plainly of another site. It needs no network."""
    if located is None or located.match.score >= located.site.least_score:
        return None
    return _likeness(located)


def _likeness(located: Located) -> str:
    return f"its bones and tissues match those of the training scans by only {located.match.score:.0%}"


def other_site_by_organs(
    masks: Mapping[str, Mask], protocol: Protocol, profile: Profile | None, skill: float, located: Located | None
) -> str | None:
    """A reason, if too few organs are there. Open-ended structures and unions turn up anywhere, so do not count."""
    if profile is None:
        return None
    in_doubt = located is not None and not located.is_sure
    if not in_doubt and skill < LEAST_SKILL:
        return None
    learnt = profile.structures
    steady = [name for name in learnt if not protocol[name].open_ends and not protocol[name].union_of]
    witnesses = [name for name in steady if not learnt[name].may_be_absent]
    if not witnesses:
        return _likeness(located) if located and located.match.score < LIKELY_SCORE else None

    def is_there(name: str) -> bool:
        least, most = np.multiply(learnt[name].volume_cc, VOLUME_SHARES)
        if not least <= masks[name].volume_cc <= most:
            return False
        return located is None or located.is_sure or located.is_at_home(name, masks[name])

    count = sum(map(is_there, witnesses))
    vouched = located is not None and located.is_sure
    needed = 1 if vouched else len(witnesses) // 2 + 1
    if count >= needed:
        return None
    reason = f"only {count} of its {len(witnesses)} organs of fixed extent are there"
    return f"{_likeness(located)}, and {reason}" if located and in_doubt else reason
