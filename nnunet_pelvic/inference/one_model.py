"""What one model delivers for one patient."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.geometry.grid import shape3
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.inference.doubt import Doubt
from nnunet_pelvic.inference.flags import scan_flags, structure_flags
from nnunet_pelvic.inference.open_ends import Cut, find_cuts
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.quality import Flag, StructureQuality
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.inference.sighting import Sighting
from nnunet_pelvic.inference.site_check import Located, locate, other_site, other_site_by_anatomy, other_site_by_organs
from nnunet_pelvic.inference.trimming import Trimmer, is_its_parts
from nnunet_pelvic.model.calibration import Signals
from nnunet_pelvic.model.levels import slice_heights

UNUSUAL_SCAN = "The scan is less like the training scans than nearly all of those were. Check every contour."


@dataclass(frozen=True)
class Drawn:
    structure: Structure
    mask: Mask
    quality: StructureQuality


def with_one_model(
    patient: Patient, segmenter: Segmenter, *, smooth: bool, force: bool
) -> tuple[dict[str, Drawn], list[Flag]]:
    """The structures by name, and the flags that concern the whole scan. Another body site is refused."""
    model = segmenter.model
    located = locate(model.profile, patient)
    reason = other_site_by_anatomy(located)
    if reason and not force:
        raise other_site(model.protocol, reason)
    drawn = _deliver(_segment(patient, segmenter, located), patient, segmenter, located, smooth)
    masks = {name: drawn[name].mask for name in drawn}
    reason = reason or other_site_by_organs(masks, model.protocol, model.profile, model.coarse.info.skill, located)
    if model.is_totalsegmentator and all(mask.empty for mask in masks.values()):
        reason = "it holds none of the structures that were asked for"
    if reason and not force:
        raise other_site(model.protocol, reason)
    flags = scan_flags(patient, segmenter)
    if reason:
        flags.append(Flag(code="other_site", message=f"The scan may show another body site: {reason}."))
    elif located and located.match.score < located.site.usual_score:
        flags.append(Flag(code="unusual_scan", message=UNUSUAL_SCAN))
    return drawn, flags


def _segment(patient: Patient, segmenter: Segmenter, located: Located | None) -> list[Sighting]:
    """Only the slices of the site are read, and no fewer than fill a tile, so that it sees what it saw in training."""
    ct, model = patient.ct, segmenter.model
    if located is None or not located.is_sure or segmenter.short_cuts.tiles == "all":
        return list(segmenter(ct, patient.body))
    site_height = located.height

    def cuts(masks: Mapping[str, Mask]) -> dict[str, list[Cut]]:
        return find_cuts(model.protocol, model.profile, masks, patient.target, site_height)

    covered = np.flatnonzero(located.covers(slice_heights(ct.grid), segmenter.tile_length_mm))
    part = ct.crop((slice(covered[0], covered[-1] + 1), slice(None), slice(None)))
    body = patient.body.between(covered[0], covered[-1])
    start = shape3(np.subtract(body.start, (covered[0], 0, 0)))
    return list(segmenter(part, Mask(body.voxels, part.grid, start), cuts))


def _deliver(
    sightings: list[Sighting], patient: Patient, segmenter: Segmenter, located: Located | None, smooth: bool
) -> dict[str, Drawn]:
    model, protocol = segmenter.model, segmenter.model.protocol
    uncut = {f.name: f.field.mask() for f in sightings if f.field and protocol.has_open_ends}
    trim = Trimmer.for_patient(patient, protocol, model.profile, uncut, located)
    if model.profile is None and segmenter.settings.exact:
        trim = replace(trim, keep_in_body=False)
    drawn = {}
    doubts: dict[str, Doubt] = {}
    for sighting in sightings:
        spec, field = protocol[sighting.name], sighting.field
        trimmed = trim(spec.name, field, smooth=smooth)
        if is_its_parts(spec.name, model.profile):
            doubt = Doubt.total([doubts[part] for part in spec.union_of])
        else:
            doubt = Doubt.of(field, trimmed, patient.body)
        doubts[spec.name] = doubt
        shape = trimmed.contours or trimmed.mask
        expected = None
        if model.calibration and located and not trimmed.mask.empty:
            signals = Signals.of(spec, trimmed.mask, doubt.soft_dsc, located.match.score)
            expected = model.calibration.expect(spec.name, signals)
        quality = StructureQuality(
            confidence=expected.dsc if expected else round(doubt.voted_dsc, 4),
            interval=expected.interval if expected else None,
            volume_cc=round(trimmed.mask.volume_cc, 2),
            check_first=doubt.check_first(trimmed.mask),
            flags=tuple(structure_flags(sighting, trimmed, patient, model, expected)),
            cuts=trimmed.cuts,
            model=model.identity.digest,
        )
        drawn[spec.name] = Drawn(replace(spec.with_shape(shape), note=trimmed.note), trimmed.mask, quality)
    return drawn
