"""What needs a look. What is normal for the training cohort does not, and one cause gives one flag."""

import numpy as np

from nnunet_pelvic.geometry.metal import METAL_CC, largest_metal
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.quality import Flag
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.inference.sighting import Sighting
from nnunet_pelvic.inference.trimming import Trimmed, is_its_parts
from nnunet_pelvic.model.calibration import Expectation
from nnunet_pelvic.model.islands import wrong_columns
from nnunet_pelvic.model.levels import ends_at_scan_edge
from nnunet_pelvic.model.profile import StructureProfile
from nnunet_pelvic.model.totalsegmentator import LONG_CLASSES
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.structures.protocol import End, StructureSpec

RANGE_TOLERANCE = 1.25  # a factor past the training cases' extremes, for volumes and spacings
METAL_TOLERANCE = 2.0  # a factor past the most that is usual
OPEN_END_TOLERANCE = 2.0  # for the volume of a structure whose length is a matter of choice
WRONG_SIDE_SHARE = 0.25
REMOVED_SHARE = 0.1  # of a structure's volume, as islands or outside the body
UNSURE_FACTOR, UNSURE_DROP = 1.25, 0.08  # how much more error than usual is expected, as a factor and in DSC

Problem = tuple[str, str]  # a code, and words that follow the structure's name


def scan_flags(patient: Patient, segmenter: Segmenter) -> list[Flag]:
    profile, found = segmenter.model.profile, {}
    usual_cc = profile.usual_metal_cc if profile else 0.0
    metal = largest_metal(patient.ct, max(METAL_CC, METAL_TOLERANCE * usual_cc), patient.body)
    if metal:
        where = f"{metal.volume_cc:.1f} cc at z = {metal.centre[2]:.0f} mm"
        found["metal"] = f"The body holds metal ({where}). Check the slices that its streaks cross."
    if profile is None and not segmenter.model.is_totalsegmentator:  # which knows every site
        found["no_profile"] = "The model does not describe its training data, so the scan's site was not checked."
    if profile:
        if patient.position and profile.positions and patient.position not in profile.positions:
            trained = ", ".join(profile.positions)
            found["position"] = f"The patient lies {patient.position}; training had only {trained}."
        finest, coarsest = profile.spacing_mm
        spacing = np.array(patient.ct.grid.spacing)
        if (spacing * RANGE_TOLERANCE < finest).any() or (spacing / RANGE_TOLERANCE > coarsest).any():
            here, low, high = (" x ".join(f"{mm:.2g}" for mm in values) for values in (spacing, finest, coarsest))
            found["spacing"] = f"Voxels are {here} mm; in training they were from {low} to {high} mm."
    return [Flag(code=code, message=message) for code, message in found.items()]


def structure_flags(
    sighting: Sighting, trimmed: Trimmed, patient: Patient, model: Model, expected: Expectation | None
) -> list[Flag]:
    """A union that is its parts has none: they are its parts'."""
    if is_its_parts(sighting.name, model.profile):
        return []
    spec = model.protocol[sighting.name]
    seen = model.profile.structures.get(spec.name) if model.profile else None
    if sighting.problem:
        problems = [("refinement", sighting.problem)]
    elif trimmed.mask.empty:
        problems = _not_found(spec, patient)
    else:
        causes = [
            *_other_sex(spec, patient),
            *_cut_off(spec, trimmed, patient, _normal_ends(spec, model, seen)),
            *_wrong_side(spec, trimmed.mask, patient.body),
            *_removed(sighting, trimmed),
        ]
        problems = _stops_short(trimmed) + (causes or _unusual_volume(spec, trimmed.mask, seen) or _unsure(expected))
    return [Flag(code=code, message=f"{spec.name} {text}.") for code, text in problems]


def _is_of_other_sex(spec: StructureSpec, patient: Patient) -> bool:
    return spec.only_in is not None and patient.sex is not None and spec.only_in != patient.sex


def _not_found(spec: StructureSpec, patient: Patient) -> list[Problem]:
    return [] if _is_of_other_sex(spec, patient) else [("not_found", "was not found")]


def _other_sex(spec: StructureSpec, patient: Patient) -> list[Problem]:
    if not _is_of_other_sex(spec, patient):
        return []
    return [("other_sex", f"was drawn, although the patient is recorded as {patient.sex}")]


def _normal_ends(spec: StructureSpec, model: Model, seen: StructureProfile | None) -> set[End]:
    """Those at which it is normal for the structure to leave the scan."""
    if model.is_totalsegmentator and spec.name in LONG_CLASSES:
        return {"superior", "inferior"}
    return {*spec.open_ends, *(seen.leaves_scan if seen else ())}


def _cut_off(spec: StructureSpec, trimmed: Trimmed, patient: Patient, free_ends: set[End]) -> list[Problem]:
    mask = trimmed.mask
    if set(ends_at_scan_edge(mask, patient.body)) - free_ends:
        return [("cut_off", "reaches the end of the scan, so it may be incomplete")]
    if (mask.voxels.any(axis=0) & patient.field_edge[mask.box[1:]]).any():
        return [("cut_off", "reaches the edge of the field of view, so it may be incomplete")]
    allowed = np.pad(trimmed.slices, 1, constant_values=True)
    beyond = {"inferior": mask.box[0].start, "superior": mask.box[0].stop + 1}
    if not all(allowed[index] for end, index in beyond.items() if end not in spec.open_ends):
        return [("cut_off", "runs out of the part of the body that the model knows, and was cut there")]
    return []


def _wrong_side(spec: StructureSpec, mask: Mask, body: Mask) -> list[Problem]:
    if not spec.side:
        return []
    wrong = wrong_columns(mask.grid.crop(mask.box), spec.side, body)
    share = mask.voxels[..., wrong].sum() / mask.voxels.sum()
    if share <= WRONG_SIDE_SHARE:
        return []
    return [("wrong_side", f"is not on the patient's {spec.side} side, with {share:.0%} of its volume")]


def _removed(sighting: Sighting, trimmed: Trimmed) -> list[Problem]:
    least_cc = REMOVED_SHARE * trimmed.mask.volume_cc
    if trimmed.outside_cc > least_cc:
        return [("outside_body", f"had {trimmed.outside_cc:.1f} cc outside the body, which were removed")]
    if sighting.islands_cc > least_cc:
        return [("islands", f"had {sighting.islands_cc:.1f} cc of separate pieces, which were removed")]
    return []


def _stops_short(trimmed: Trimmed) -> list[Problem]:
    return [
        ("open_end", f"stops {cut.short_mm:.0f} mm short of 2 cm past the target, since training went no further")
        for cut in trimmed.cuts
        if cut.short_mm
    ]


def _unusual_volume(spec: StructureSpec, mask: Mask, seen: StructureProfile | None) -> list[Problem]:
    if seen is None:
        return []
    least, most = seen.volume_cc
    tolerance = OPEN_END_TOLERANCE if spec.open_ends else RANGE_TOLERANCE
    if least / tolerance <= mask.volume_cc <= most * tolerance:
        return []
    return [("volume", f"has {mask.volume_cc:.3g} cc; in training it had {least:.3g} to {most:.3g} cc")]


def _unsure(expected: Expectation | None) -> list[Problem]:
    if expected is None:
        return []
    drop = expected.usual_dsc - expected.dsc
    if drop < UNSURE_DROP or 1 - expected.dsc < UNSURE_FACTOR * (1 - expected.usual_dsc):
        return []
    return [
        ("low_confidence", f"is expected to reach a DSC of {expected.dsc:.2f}, where {expected.usual_dsc:.2f} is usual")
    ]
