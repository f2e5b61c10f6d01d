"""The DVH table of one patient."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.with_dose import DosedCase, read_with_dose
from nnunet_pelvic.dicom.scan import Choice
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.evaluation.dvh import Dvh, Index, compute_dvh, dvh_row, parse_indices
from nnunet_pelvic.evaluation.dvh.reference import cross_check, find_reference, read_reference_dvhs
from nnunet_pelvic.files import has_columns, output_file
from nnunet_pelvic.geometry.contours import Contours, grid_of_contours
from nnunet_pelvic.geometry.grid import Grid, shape3, triple
from nnunet_pelvic.geometry.limits import MAX_LENGTH_MM
from nnunet_pelvic.tables import write_table
from nnunet_pelvic.work import each

if TYPE_CHECKING:
    from nnunet_pelvic.structures.protocol import Protocol

log = logging.getLogger(__name__)

UNION_PIXELS = 700  # across the parts of a union

DvhRow = dict[str, str | float | None]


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
) -> list[DvhRow]:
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
    source = Path(structures)
    case = read_with_dose(source, Path(dose), Choice(structure_set=structure_set, plan=plan), dose_unit)
    if output is None:
        return _rows(case, source, protocol, wanted, compare)
    inputs = [source, compare, *case.files]
    with output_file(output, _is_our_table, inputs=inputs, overwrite=overwrite) as partial:
        rows = _rows(case, source, protocol, wanted, compare)
        write_table(partial, rows)
    return rows


def _is_our_table(file: Path) -> bool:
    """The table of `evaluate` has these columns too, and names its cases."""
    return has_columns("structure", "volume_cc", "dmean_gy", "coverage_pct")(file) and not has_columns("case")(file)


def _rows(
    case: DosedCase,
    source: Path,
    protocol: "Protocol | Path | str | None",
    wanted: tuple[Index, ...],
    compare: Path | str | None,
) -> list[DvhRow]:
    references = {} if compare is None else read_reference_dvhs(Path(compare), case.structure_set)
    empty = [structure.name for structure in case.structures if structure.shape.empty]
    if empty:
        log.info("Empty, and left out: %s.", name_some(empty, 20))
    chosen = [(s, s.name) for s in case.structures if not s.shape.empty]
    if protocol is not None:
        chosen = _under_protocol(case, protocol)
    if not chosen:
        raise InputError(f"{source} holds no structure with a volume{' that the protocol knows' * bool(protocol)}.")

    found = []
    for (structure, roi), dvh in each(
        lambda pair: compute_dvh(pair[0], case.dose, scan=case.scan, others=case.structures), chosen, "Computing DVHs"
    ):
        if isinstance(dvh, InputError):
            raise dvh
        if dvh.volume_cc == 0:
            log.info("Enclosing no area, and left out: %s.", structure.name)
        else:
            found.append((structure.name, roi, dvh))
    if all(dvh.coverage_pct in (0, None) for _, _, dvh in found):
        raise InputError(
            f"No structure of {source} has a volume inside the dose grid. Check that they and the dose are of one "
            "scan, and that an image has kept its origin and direction."
        )
    for name, _, dvh in found:
        if dvh.note:
            log.warning("%s: %s.", name, dvh.note.rstrip("."))
    if protocol is None:
        found += [
            (name, name, Dvh.without_dose(None, None, f"cannot be read: {cause}"))
            for name, cause in case.unreadable.items()
        ]

    rows = []
    for name, roi, dvh in found:
        row = dvh_row(name, dvh.assuming(case.assumption), wanted)
        if protocol is not None:
            row["roi"] = roi
        if compare is not None:
            row |= cross_check(dvh, find_reference(roi, references), wanted)
        rows.append(row)
    if compare is not None and all(row["tps_volume_cc"] is row["tps_dmean_gy"] is None for row in rows):
        raise InputError(f"{compare} has no DVH of these structures, but of {name_some(references)}. Give this plan's.")
    differing = [row["structure"] for row in rows if row.get("tps_agrees") == "no"]
    if differing:
        log.warning("Differing from the planning system's DVH: %s.", name_some(differing, 20))
    return rows


def _under_protocol(case: DosedCase, name_or_path: "Protocol | Path | str") -> list[tuple[Structure, str]]:
    """The protocol's structures, each with the ROI that it is; a union that was built from its parts has none."""
    from nnunet_pelvic.structures.loading import load_protocol
    from nnunet_pelvic.structures.matching import match_structures, protocol_masks

    protocol = load_protocol(name_or_path)
    matches = match_structures(case.structures, protocol)
    found = {name: (Structure(name, roi.shape), roi.name) for name, roi in matches.chosen.items()}
    unions = [
        spec.name for spec in protocol.structures if not matches.chosen.keys().isdisjoint(protocol.parts(spec.name))
    ]
    notes = list(matches.notes)
    if unions:
        members = {name for union in unions for name in (union, *protocol.parts(union))}
        rois = [roi for name, roi in matches.chosen.items() if name in members]
        built = protocol_masks(rois, protocol, case.scan or _grid_around(rois, case))
        notes += built.notes
        for name in unions:
            if name in built.masks:
                found[name] = Structure(name, built.masks[name]), found[name][1] if name in found else ""
    for note in notes:
        log.warning("%s", note)
    if matches.unmatched:
        log.info("Not in the protocol, and left out: %s.", name_some(matches.unmatched, 20))
    return [found[spec.name] for spec in protocol.structures if spec.name in found]


def _grid_around(rois: list[Structure], case: DosedCase) -> Grid:
    """Fine pixels around these contours, on the slices that the structure set uses."""
    shapes = [s.shape for s in case.structures if isinstance(s.shape, Contours)]
    parts = [roi.shape for roi in rois if isinstance(roi.shape, Contours) and not roi.shape.empty]
    points = np.concatenate([polygon for shape in parts for polygon in shape.polygons])[:, ::-1]
    size = np.ptp(points, axis=0)
    if size.max() > MAX_LENGTH_MM:
        raise InputError(f"The parts of a union in {case.structure_set} lie {size.max():g} mm apart. Correct them.")
    pixel = max(size[1:].max(), 1) / UNION_PIXELS
    spacing = np.array([grid_of_contours(shapes, pixel).spacing[0], pixel, pixel])
    return Grid(shape3(np.round(size / spacing) + 1), triple(spacing), triple(points.min(axis=0)[::-1]))
