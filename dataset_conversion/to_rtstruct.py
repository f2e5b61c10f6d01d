"""A mask folder, or a label file from ``nnUNetv2_predict``, as an RTSTRUCT of its CT."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import CaseSource, find_cases
from nnunet_pelvic.cohort.label_file import TABLE_NAME, label_file_protocol, read_label_file
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.structure_set import StructureSet, is_our_structure_set, read_structure_set
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import output_file
from nnunet_pelvic.geometry.belonging import require_on_scan, require_same_scan
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.image_files import image_stem
from nnunet_pelvic.inference.label_files import as_delivered
from nnunet_pelvic.structures.loading import load_protocol, load_template
from nnunet_pelvic.structures.matching import match_name, protocol_masks
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.structures.sources import ModelOutput, empty_rois_for, require_known_sources
from nnunet_pelvic.structures.template import Template

log = logging.getLogger(__name__)


def to_rtstruct(
    ct_dir: Path | str,
    segmentation: Path | str,
    output: Path | str,
    *,
    protocol: Protocol | Path | str | None = None,
    template: Template | Path | str | None = None,
    series: str | None = None,
    verify: bool = False,
    keyholes: bool = False,
    xor: bool = False,
    add_to: Path | str | None = None,
    force: bool = False,
    overwrite: bool = False,
) -> list[str]:
    """Write a segmentation as an RTSTRUCT, and return the names of its new ROIs.

    Args:
        ct_dir: A folder or zip with the DICOM CT that was segmented.
        segmentation: A mask folder, or a label file with its ``dataset.json`` beside it. A prediction is trimmed
            as `contour` trims it.
        output: The file to write.
        protocol: Gives names, colours, types, codes, unions and the body outline. For a label file it defaults to
            its model's.
        template: What to deliver, from these structures and the patient's own: those of `add_to`, or else of the
            structure set in `ct_dir`.
        series: The CT's series description, number or UID, if `ct_dir` holds several.
        verify: Whether to read the file back, through rt-utils too, and write nothing if it differs.
        keyholes: Whether to join holes to their outer contour instead of nesting them.
        xor: Whether the contours of an ROI with holes are of the type CLOSEDPLANAR_XOR.
        add_to: A structure set of this CT. The output is a copy of it, with its empty ROIs filled and the rest added.
        force: Whether to take a label file whose scan seems to be of another body site than its model's.
        overwrite: Whether `output` may be replaced.
    """
    segmentation = Path(segmentation)
    chosen = None if protocol is None else load_protocol(protocol)
    template = None if template is None else load_template(template)
    case, ct = _find_ct(Path(ct_dir), series)
    with output_file(output, is_our_structure_set, inputs=[*case.files(), add_to], overwrite=overwrite) as partial:
        if segmentation.is_file() and image_stem(segmentation):
            labels = read_label_file(segmentation)
            require_on_scan((structure.shape for structure in labels), ct.grid, segmentation, vouched=False)
            structures = as_delivered(labels, segmentation, case, force=force)
            chosen = chosen or label_file_protocol(segmentation)
        else:
            structures = _read_mask_folder(segmentation, ct)
        if chosen:
            structures = _under_protocol(structures, chosen, ct)
        own = read_structure_set(Path(add_to), ct.frame_of_reference) if add_to else None
        if template:
            structures = _under_template(template, ModelOutput(structures, chosen, is_joined=True), case, ct, own)
        return write_structure_set(
            partial,
            ct,
            structures,
            label=template.label if template and not add_to else None,
            keyholes=keyholes,
            xor=xor,
            add_to=add_to,
            into=empty_rois_for(structures, own.structures if own else ()),
            verify=verify,
        )


def _under_template(
    template: Template, masks: ModelOutput, case: CaseSource, ct: CtSeries, added_to: StructureSet | None
) -> list[Structure]:
    from nnunet_pelvic.structures.derivation import Sources, apply_template, report

    rois = added_to.structures if added_to else case.structures()
    unreadable = added_to.unreadable if added_to else case.unreadable()
    require_known_sources(template, [masks], rois, unreadable)
    approval = added_to.approval if added_to else case.approval()
    given = Sources(ct.grid, [masks], rois, unreadable, lambda: body_mask(ct.volume()), approval == "REJECTED")
    pieces = apply_template(template, given, "add" if added_to else "new").values()
    report(pieces)
    return [piece.delivered for piece in pieces if not (added_to and piece.in_set)]


def _find_ct(path: Path, series: str | None) -> tuple[CaseSource, CtSeries]:
    cohort = find_cases(path, series=series)
    found = [(case, case.series) for case in cohort.cases if case.series]
    if not found:
        cause = " ".join(cohort.problems[:3]) or "An RTSTRUCT refers to DICOM slices: give the CT's DICOM folder."
        raise InputError(f"{path} holds no DICOM CT that can be used. {cause}")
    if len(found) > 1:
        raise InputError(f"{path} holds {len(found)} CTs. Give the folder of one, or choose with --series.")
    return found[0]


def _read_mask_folder(folder: Path, ct: CtSeries) -> tuple[Structure, ...]:
    if (folder / TABLE_NAME).exists():
        raise InputError(f"{folder} holds nnU-Net's label files, not masks. Give the one file that belongs to this CT.")
    cases = [case for case in find_cases(folder).cases if case.has_structures and not case.structure_set_file()]
    if len(cases) != 1:
        cause = f"holds the masks of {len(cases)} patients" if cases else "is no mask folder"
        raise InputError(
            f"{folder} {cause}. Give one patient's folder with masks/<name>.nii.gz, or one file from nnUNetv2_predict."
        )
    (case,) = cases
    structures = case.structures()
    if case.unreadable():
        raise InputError(" ".join(case.unreadable().values()))
    if case.has_ct:
        require_same_scan(case.ct(), ct.volume(), folder)
    require_on_scan((structure.shape for structure in structures), ct.grid, folder, vouched=case.has_ct)
    return structures


def _under_protocol(structures: Sequence[Structure], protocol: Protocol, ct: CtSeries) -> tuple[Structure, ...]:
    """The protocol's structures in its order, and then all others as they are."""
    matched = protocol_masks(structures, protocol, ct.grid)
    for note in matched.notes:
        log.warning("%s", note)
    if matched.unmatched:
        log.info("Not in the protocol, and written under their own names: %s.", ", ".join(matched.unmatched))
    empty = {s: name for s in structures if s.shape.empty and (name := match_name(s.name, protocol))}
    shapes = {name: structure.shape for structure, name in empty.items()} | matched.masks
    for spec in protocol.structures:
        if spec.outline and spec.name not in matched.masks:
            shapes[spec.name] = body_mask(ct.volume())
    used = {*empty, *(matched.chosen[name] for name in matched.masks if name in matched.chosen)}
    named = []
    for spec in (spec for spec in protocol.structures if spec.name in shapes):
        own = matched.chosen.get(spec.name) or next((s for s in empty if empty[s] == spec.name), None)
        structure = spec.with_shape(shapes[spec.name])
        named.append(replace(structure, note=own.note, ours=own.ours, model=own.model) if own else structure)
    return (*named, *(structure for structure in structures if structure not in used))
