"""Quality flags: where a model is unsure, and what it has never seen."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

import numpy as np
from scipy.special import expit

from nnunet_pelvic.geometry.metal import largest_metal
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.segment import Finding, Segmenter
from nnunet_pelvic.inference.stock import known_orientation
from nnunet_pelvic.model.islands import wrong_columns
from nnunet_pelvic.model.profile import sections
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.schema import Table

SLICES_TO_CHECK = 3
RANGE_TOLERANCE = 1.25  # a factor past the training cases' extremes, for volumes, lengths and spacings
SECTION_TOLERANCE = 1.35
WRONG_SIDE_SHARE = 0.25
METAL_CC = 0.5
ISLANDS_SHARE = 0.05
# A model must have learnt its organs before their absence says anything about the scan.
LEAST_SKILL, LEAST_VOLUME_SHARE, LEAST_ORGAN_SHARE = 0.6, 0.25, 1 / 3

Found = tuple[str, str]


class Flag(Table):
    code: str
    message: str


class Slice(Table):
    """`number` counts from 1 at the lowest slice; `doubt_mm2` is the area that is expected to be wrong."""

    number: int
    z_mm: float
    doubt_mm2: float


class StructureQuality(Table):
    """`confidence` is the DSC to expect if the model's doubt were its only error; it ranks, and promises nothing."""

    confidence: float
    volume_cc: float
    check_first: tuple[Slice, ...]
    flags: tuple[Flag, ...]


class Quality(Table):
    """``quality.json``. It names no patient."""

    format_version: Literal[1] = 1
    protocol: str
    folds: tuple[str, ...]
    confidence_from: Literal["fold disagreement", "logits"]
    seconds: float = 0.0
    flags: tuple[Flag, ...]
    structures: dict[str, StructureQuality]

    @classmethod
    def of(cls, model: Model, flags: Sequence[Found], structures: dict[str, StructureQuality]) -> Self:
        folds = model.coarse.info.folds
        source: Literal["fold disagreement", "logits"] = "fold disagreement" if len(folds) > 1 else "logits"
        return cls(
            protocol=model.protocol.name,
            folds=folds,
            confidence_from=source,
            flags=_flags(flags),
            structures=structures,
        )

    @property
    def messages(self) -> list[str]:
        return [flag.message for part in (self, *self.structures.values()) for flag in part.flags]  # type: ignore[attr-defined]


def _flags(found: Sequence[Found]) -> tuple[Flag, ...]:
    return tuple(Flag(code=code, message=message) for code, message in found)


def other_site_by_shape(body: Mask, model: Model) -> str | None:
    """A reason, if no slice has a body of the size that most structures lay in. It needs no network."""
    if not model.profile or not model.profile.structures:
        return None
    sizes = sections(body)
    homes = [
        ((sizes * SECTION_TOLERANCE >= seen.section[0]) & (sizes / SECTION_TOLERANCE <= seen.section[1]))
        .all(axis=1)
        .any()
        for seen in model.profile.structures.values()
    ]
    if np.mean(homes) >= 0.5:
        return None
    return f"for {len(homes) - sum(homes)} of {len(homes)} structures, no slice has a body of the size seen in training"


def other_site_by_organs(masks: Mapping[str, Mask], model: Model) -> str | None:
    if not model.profile or model.coarse.info.skill < LEAST_SKILL:
        return None
    found = [
        masks[name].volume_cc >= LEAST_VOLUME_SHARE * seen.volume_cc[0]
        for name, seen in model.profile.structures.items()
    ]
    return None if np.mean(found) > LEAST_ORGAN_SHARE else f"only {sum(found)} of its {len(found)} structures are there"


def assess_scan(ct: Volume, body: Mask, position: str | None, segmenter: Segmenter) -> list[Found]:
    found, profile = [], segmenter.model.profile
    if metal := largest_metal(ct, METAL_CC, body):
        where = f"{metal.volume_cc:.1f} cc at z = {metal.centre[2]:.0f} mm"
        found.append(("metal", f"The body holds metal ({where}). Check the slices that its streaks cross."))
    if profile is None:
        found.append(
            ("no_profile", "The model does not describe its training data, so the scan's site was not checked.")
        )
        if known_orientation(segmenter.model.coarse.info) is None:
            orientation = segmenter.settings.orientation
            found.append(("orientation", f"The model's training images are taken to be {orientation} (--orientation)."))
        return found
    if position and profile.positions and position not in profile.positions:
        found.append(("position", f"The patient lies {position}; training had only {', '.join(profile.positions)}."))
    (finest, coarsest), spacing = profile.spacing_mm, np.array(ct.grid.spacing)
    if (spacing * RANGE_TOLERANCE < finest).any() or (spacing / RANGE_TOLERANCE > coarsest).any():
        here, low, high = (" x ".join(f"{mm:.2g}" for mm in values) for values in (spacing, finest, coarsest))
        found.append(("spacing", f"Voxels are {here} mm; in training they were from {low} to {high} mm."))
    return found


def assess_structure(finding: Finding, mask: Mask, body: Mask, model: Model, *, cut: bool) -> StructureQuality:
    """`cut` says whether its top was cut above a target."""
    confidence, slices = _doubt(finding, mask)
    problems = [("refinement", finding.problem)] if finding.problem else []
    problems += [("not_found", "was not found")] if mask.empty else _problems(finding, mask, body, model, cut)
    flags = _flags([(code, f"{finding.name} {text}.") for code, text in problems])
    return StructureQuality(confidence=confidence, volume_cc=round(mask.volume_cc, 2), check_first=slices, flags=flags)


def _doubt(finding: Finding, mask: Mask) -> tuple[float, tuple[Slice, ...]]:
    if finding.field is None or mask.empty:
        return 0.0, ()
    logits, votes = finding.field.logits, finding.field.votes
    inside, belief = logits.array > 0, expit(logits.array)
    if votes is not None:
        belief = (belief + votes) / 2  # a few votes alone are too coarse a scale
    confidence = 2 * belief[inside].sum() / max(inside.sum() + belief.sum(), 1)
    doubt = Volume(np.abs(inside - belief), logits.grid).reoriented()
    areas = doubt.array.sum(axis=(1, 2)) * doubt.grid.spacing[1] * doubt.grid.spacing[2]
    middle = np.array(doubt.grid.shape) / 2
    slices: dict[int, Slice] = {}
    for k in np.argsort(-areas):
        index = mask.grid.to_index(doubt.grid.to_patient([k, *middle[1:]]))
        number = int(np.clip(round(index[0]), mask.box[0].start - 1, mask.box[0].stop).clip(0, mask.grid.shape[0] - 1))
        z = mask.grid.to_patient([number, *index[1:]])[2]
        slices.setdefault(number, Slice(number=number + 1, z_mm=round(z, 2), doubt_mm2=round(float(areas[k]), 1)))
        if len(slices) == SLICES_TO_CHECK:
            break
    return round(float(confidence), 4), tuple(slices.values())


def _problems(finding: Finding, mask: Mask, body: Mask, model: Model, cut: bool) -> list[Found]:
    spec, grid, found = model.protocol[finding.name], mask.grid, []
    if any(part.start == 0 or part.stop == size for part, size in zip(mask.box, grid.shape, strict=True)):
        found.append(("cut_off", "reaches the edge of the scan, so it may be incomplete"))
    if finding.islands_cc > ISLANDS_SHARE * mask.volume_cc:
        found.append(("islands", f"had {finding.islands_cc:.1f} cc of separate pieces, which were removed"))
    if cut:
        found.append(("cut", "was cut 2 cm above the target"))
    if spec.side:
        share = mask.voxels[..., wrong_columns(grid.crop(mask.box), spec.side, body)].sum() / mask.voxels.sum()
        if share > WRONG_SIDE_SHARE:
            found.append(("wrong_side", f"is not on the patient's {spec.side} side, with {share:.0%} of its volume"))
    if model.profile and (seen := model.profile.structures.get(spec.name)):
        least, most = seen.volume_cc
        if not least / RANGE_TOLERANCE <= mask.volume_cc <= most * RANGE_TOLERANCE:
            found.append(("volume", f"has {mask.volume_cc:.3g} cc; in training it had {least:.3g} to {most:.3g} cc"))
        length = grid.thicknesses[mask.box[0]].sum()
        if spec.open_ends and length > seen.longest_mm + grid.spacing[0]:
            text = f"is {length:.0f} mm long, past its trained open end: contours were at most {seen.longest_mm:.0f} mm"
            found.append(("open_end", text))
    return found
