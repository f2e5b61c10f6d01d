"""The DVH table of one patient."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation.dvh import compute_dvh, dvh_row, parse_indices
from nnunet_pelvic.evaluation.dvh.inputs import Drawing, open_dose, open_structures
from nnunet_pelvic.evaluation.dvh.reference import cross_check, find_reference, read_reference_dvhs
from nnunet_pelvic.files import require_free
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.geometry.grid import Grid, shape3, triple
from nnunet_pelvic.tables import write_table
from nnunet_pelvic.work import each

if TYPE_CHECKING:
    from nnunet_pelvic.structures.protocol import Protocol

log = logging.getLogger(__name__)

UNION_PIXELS = 700  # across the parts of a union


def dvh_table(
    structures: Path | str,
    dose: Path | str,
    output: Path | str | None = None,
    *,
    protocol: "Protocol | Path | str | None" = None,
    indices: Iterable[str] = (),
    compare: Path | str | None = None,
    structure_set: str | None = None,
    plan: str | None = None,
    dose_unit: str | None = None,
    overwrite: bool = False,
) -> list[dict[str, str | float | None]]:
    """A row of DVH indices for each structure that has a volume. No CT is needed.

    Args:
        structures: An RTSTRUCT, a folder that holds one, or a mask folder.
        dose: An RTDOSE, a folder of beam doses with their plan, or a NIfTI, NRRD or MHA dose.
        output: The CSV file to write, if any.
        protocol: Report this protocol's structures under its names, unions included, instead of every ROI.
        indices: More indices than the default ones, such as ``D0.03cc`` or ``V45Gy_cc``.
        compare: Eclipse's DVH text export, or an RTDOSE that holds DVHs, to set beside ours.
        structure_set: Of several in a folder, the one with this file name, label or UID.
        plan: Of several in a folder, the one with this label, file name or UID.
        dose_unit: ``Gy`` or ``cGy``, for a dose image.
    """
    wanted = parse_indices(indices)
    if output is not None:
        require_free(Path(output), overwrite=overwrite)
    drawing = open_structures(Path(structures), structure_set)
    volume = open_dose(Path(dose), drawing, plan=plan, unit=dose_unit)
    references = {}
    if compare is not None:
        references = read_reference_dvhs(Path(compare), drawing.header.file if drawing.header.kind else None)
    if empty := [structure.name for structure in drawing.structures if structure.shape.empty]:
        log.info("Empty, and left out: %s.", name_some(empty, 20))
    chosen = [(s, s.name) for s in drawing.structures if not s.shape.empty]
    if protocol is not None:
        chosen = _under_protocol(drawing, protocol)
    if not chosen:
        raise InputError(f"{structures} holds no structure with a volume{' that the protocol knows' * bool(protocol)}.")

    rows = []
    for (structure, roi), dvh in each(
        lambda pair: compute_dvh(pair[0], volume, scan=drawing.scan, others=drawing.structures),
        chosen,
        "Computing DVHs",
    ):
        if isinstance(dvh, InputError):
            raise dvh
        if dvh.volume_cc == 0:
            log.info("Enclosing no area, and left out: %s.", structure.name)
            continue
        rows.append(row := dvh_row(structure.name, dvh, wanted))
        if protocol is not None:
            row["roi"] = roi
        if compare is not None:
            row |= cross_check(dvh, find_reference(roi, references), wanted)
    if all(row["coverage_pct"] in (0, None) for row in rows):
        raise InputError(
            f"No structure of {structures} has a volume inside the dose grid of {dose}. Check that they are of one "
            "scan, and that an image has kept its origin and direction."
        )
    if compare is not None and all(row["tps_volume_cc"] is row["tps_dmean_gy"] is None for row in rows):
        raise InputError(f"{compare} has no DVH of these structures, but of {name_some(references)}. Give this plan's.")
    for row in rows:
        if row["note"]:
            log.warning("%s: %s.", row["structure"], str(row["note"]).rstrip("."))
    if differing := [row["structure"] for row in rows if row.get("tps_agrees") == "no"]:
        log.warning("Differing from the planning system's DVH: %s.", name_some(differing, 20))
    if output is not None:
        write_table(Path(output), rows, overwrite=overwrite)
    return rows


def _under_protocol(drawing: Drawing, name_or_path: "Protocol | Path | str") -> list[tuple[Structure, str]]:
    """The protocol's structures, each with the ROI that it is; a union that was built from its parts has none."""
    from nnunet_pelvic.structures.loading import load_protocol
    from nnunet_pelvic.structures.matching import match_structures, protocol_masks

    protocol = load_protocol(name_or_path)
    matches = match_structures(drawing.structures, protocol)
    found = {name: (Structure(name, roi.shape), roi.name) for name, roi in matches.chosen.items()}
    unions = [
        spec.name for spec in protocol.structures if not matches.chosen.keys().isdisjoint(protocol.parts(spec.name))
    ]
    notes = list(matches.notes)
    if unions:
        members = {name for union in unions for name in (union, *protocol.parts(union))}
        rois = [roi for name, roi in matches.chosen.items() if name in members]
        built = protocol_masks(rois, protocol, drawing.scan or _grid_around(rois, drawing))
        notes += built.notes
        for name in unions:
            if name in built.masks:
                found[name] = Structure(name, built.masks[name]), found[name][1] if name in found else ""
    for note in notes:
        log.warning("%s", note)
    if matches.unmatched:
        log.info("Not in the protocol, and left out: %s.", name_some(matches.unmatched, 20))
    return [found[spec.name] for spec in protocol.structures if spec.name in found]


def _grid_around(rois: list[Structure], drawing: Drawing) -> Grid:
    """Fine pixels around these contours, on the closest slices that the structure set uses."""
    points = np.concatenate([p for roi in rois if isinstance(roi.shape, Contours) for p in roi.shape.polygons])
    low, size = points.min(axis=0), np.ptp(points, axis=0)[::-1]
    axial = Grid((1, 1, 1), (1, 1, 1))
    stacks = (s.shape.planes(axial)[0] for s in drawing.structures if isinstance(s.shape, Contours))
    gap = min((np.median(np.diff(planes)) for planes in stacks if len(planes) > 1), default=None)
    if gap is None:
        raise InputError(f"{drawing.header.file} does not show its slice thickness. Give the folder with its CT.")
    spacing = np.array([gap, *[max(size[1:].max(), 1) / UNION_PIXELS] * 2])
    return Grid(shape3(np.round(size / spacing) + 1), triple(spacing), triple(low))
