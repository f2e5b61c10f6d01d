"""What may be delivered of a label file from ``nnUNetv2_predict``."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_pelvic import paths
from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.label_file import find_table
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import name_some
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.open_ends import find_target
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.site_check import locate, other_site, other_site_by_anatomy
from nnunet_pelvic.inference.trimming import Trimmer
from nnunet_pelvic.model.plans import read_json
from nnunet_pelvic.model.prediction import Field
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.provenance import PROFILE_KEY
from nnunet_pelvic.schema import validated
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo

log = logging.getLogger(__name__)

NOT_CUT = "Not cut at its open end: check where it should stop."


def as_delivered(
    structures: Sequence[Structure], file: Path, case: CaseSource, *, force: bool = False
) -> Sequence[Structure]:
    """A label file's structures, trimmed as `contour` trims them. `case` gives the CT, and any target.

    A dataset's own labels, and those of another project's model, stay as they are.

    Args:
        force: Whether to take a scan that seems to be of another body site.
    """
    table = find_table(file)
    if table is None or file.absolute().parent.name in paths.REFERENCE_LABELS:
        return structures
    content = read_json(table)
    if KEY not in content:
        return structures
    protocol = DatasetInfo.from_dataset_json(content, table).protocol
    profile = validated(Profile, content[PROFILE_KEY], table, "profile") if PROFILE_KEY in content else None
    ct = case.ct()
    patient = Patient(ct, target=find_target(case, ct.grid) if protocol.has_open_ends else None)
    located = locate(profile, patient)
    reason = other_site_by_anatomy(located)
    if reason and not force:
        raise other_site(protocol, reason)
    masks = {structure.name: structure.shape.on(ct.grid) for structure in structures}
    trim = Trimmer.for_patient(patient, protocol, profile, masks, located)
    done = {s.name: trim(s.name, _as_field(masks[s.name])) for s in protocol.parts_first if s.name in masks}
    notes = {name: trimmed.note for name, trimmed in done.items()}
    uncut = [name for name in trim.cuts if len(trim.cuts[name]) < len(protocol[name].open_ends)]
    if uncut:
        notes |= dict.fromkeys(uncut, NOT_CUT)
        log.warning(
            "%s does not say where the open ends of %s were trained, and there is no target to cut them by. Use "
            "`contour`, or run the model's `train` command again, which trains nothing, and predict again.",
            table,
            name_some(uncut),
        )
    model = f"{protocol.name}, through nnUNetv2_predict"  # its files say no more
    return [replace(s, shape=done[s.name].mask, note=notes[s.name], ours=True, model=model) for s in structures]


def _as_field(mask: Mask) -> Field | None:
    return None if mask.empty else Field(Volume(mask.voxels.view(np.int8), mask.grid.crop(mask.box)))
