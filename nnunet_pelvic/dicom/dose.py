"""RTDOSE: which files make up a plan's whole dose, and that dose in Gy."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset

from nnunet_pelvic.dicom.elements import cause_of, code, items, number, reading, require_whole
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.grid import POSITION_TOLERANCE_MM, Grid, triple
from nnunet_pelvic.geometry.volume import Volume

log = logging.getLogger(__name__)

WHOLE = ("PLAN", "MULTI_PLAN")
PARTS = ("FRACTION", "BEAM", "BRACHY")  # of the whole course; the other summation types are of one session or less
IMAGING = ("SETUP", "OPEN_PORTFILM", "TRMT_PORTFILM")
REMEDY = "Export the plan's total dose, in absolute units."

Field = tuple[int, int]  # a fraction group's number, and the number of a beam or application setup in it


@dataclass(frozen=True)
class _File:
    """What the header of an RTDOSE says.

    Attributes:
        groups: The fraction groups that it is the dose of, or of some `fields` of which.
        obstacle: Why it cannot be used, as the rest of a sentence.
        foreign: Whether it is no dose of this scan at all.
    """

    path: Path
    summation: str
    plans: frozenset[str]
    groups: frozenset[int]
    fields: frozenset[Field]
    obstacle: str | None
    foreign: bool


def read_dose(files: Iterable[Path], *, frame_of_reference: str | None = None) -> Volume:
    """The whole dose of one plan, in Gy, in the canonical orientation.

    A plan dose is preferred to beam doses, and never added to them. Beam doses are summed only if the RTPLAN shows that
    every beam is there once. Several plans are refused.

    Args:
        files: RTDOSE files, and the RTPLAN if there is one. Other DICOM objects are ignored.
        frame_of_reference: The UID of the structures' frame. A dose in another one is not used.
    """
    files, found, plans = [Path(file) for file in files], {}, {}
    for path in files:
        with reading(path):
            header = pydicom.dcmread(path, force=True, stop_before_pixels=True)
            uid, modality = code(header, "SOPInstanceUID"), code(header, "Modality")
            if modality == "RTDOSE":
                dose = _describe(path, header, frame_of_reference)
                found[uid or path, dose.summation, dose.plans, dose.fields] = dose  # a copy counts once
            elif modality == "RTPLAN":
                plans[uid] = path
    if not found:
        raise InputError(f"There is no RTDOSE in {name_some(files) or 'the input'}. {REMEDY}")
    doses = [dose for dose in found.values() if not dose.foreign] or list(found.values())
    usable = [dose for dose in doses if not dose.obstacle]
    if not usable:
        raise InputError(f"{doses[0].path} {doses[0].obstacle}")
    whole = [dose for dose in usable if dose.summation in WHOLE]
    if len(whole) > 1 or len({dose.plans for dose in doses}) > 1:
        raise InputError(
            f"{doses[0].path.parent} holds more than one plan's dose ({_names(doses)}), and plans are never summed. "
            "Keep one plan's files, or export a plan sum from the planning system."
        )
    if whole:
        return _volume(whole[0].path)
    plan = plans.get(min(usable[0].plans, default=""))
    return _sum_of_parts(usable, _planned(plan) if plan else frozenset())


def needs_plan(path: Path) -> bool:
    """Whether an RTDOSE is of a part of a plan, so that only the RTPLAN can show what is missing."""
    with reading(path):
        header = pydicom.dcmread(path, force=True, specific_tags=["DoseSummationType"])
        return code(header, "DoseSummationType").upper() in PARTS


def _names(files: list[_File]) -> str:
    return name_some(file.path.name for file in files)


def _describe(path: Path, header: Dataset, frame: str | None) -> _File:
    summation, units = code(header, "DoseSummationType").upper() or "PLAN", code(header, "DoseUnits").upper()
    elsewhere = bool(frame) and code(header, "FrameOfReferenceUID") not in (frame, "")
    obstacles = {
        "is in another frame of reference than the structures. Export the dose on their own CT.": elsewhere,
        f"holds no dose grid. {REMEDY}": "Rows" not in header,
        f"has {units.lower() or 'no'} dose units, not gray. {REMEDY}": units != "GY",
        f"is a dose difference or uncertainty (Dose Type ERROR). {REMEDY}": code(header, "DoseType") == "ERROR",
        f"is not the dose of a whole course (Dose Summation Type {summation}). {REMEDY}": summation
        not in WHOLE + PARTS,
    }
    plans = items(header, "ReferencedRTPlanSequence")
    groups = {
        int(number(group, "ReferencedFractionGroupNumber") or 1): group
        for plan in plans
        for group in items(plan, "ReferencedFractionGroupSequence")
    }
    return _File(
        path,
        summation,
        frozenset(code(plan, "ReferencedSOPInstanceUID") for plan in plans),
        frozenset(groups),
        frozenset((key, field) for key, group in groups.items() for field in _fields(group)),
        next((text for text, applies in obstacles.items() if applies), None),
        elsewhere or "Rows" not in header,
    )


def _fields(group: Dataset) -> set[int]:
    """The numbers of a fraction group's beams or application setups, without those that have no monitor units."""
    beams = [beam for beam in items(group, "ReferencedBeamSequence") if number(beam, "BeamMeterset") != 0]
    setups = items(group, "ReferencedBrachyApplicationSetupSequence")
    found = [number(beam, "ReferencedBeamNumber") for beam in beams]
    found += [number(setup, "ReferencedBrachyApplicationSetupNumber") for setup in setups]
    return {int(field) for field in found if field is not None}


def _planned(path: Path) -> frozenset[Field]:
    """The fields of an RTPLAN that deliver dose."""
    with reading(path):
        plan = pydicom.dcmread(path, force=True)
        require_whole(plan)
        beams = items(plan, "BeamSequence") + items(plan, "IonBeamSequence")
        imaging = {number(beam, "BeamNumber") for beam in beams if code(beam, "TreatmentDeliveryType") in IMAGING}
        return frozenset(
            (int(number(group, "FractionGroupNumber") or 1), field)
            for group in items(plan, "FractionGroupSequence")
            for field in _fields(group) - imaging
        )


def _delivered(dose: _File, planned: frozenset[Field]) -> frozenset[Field]:
    """The fields whose dose a file says it holds."""
    if dose.summation != "FRACTION":
        return dose.fields
    groups = {group for group, _ in planned}
    return frozenset(field for field in planned if field[0] in dose.groups or (not dose.groups and len(groups) == 1))


def _sum_of_parts(parts: list[_File], planned: frozenset[Field]) -> Volume:
    folder = parts[0].path.parent
    if not planned:
        if len(parts) == 1 and parts[0].summation == "FRACTION" and parts[0].groups <= {1}:
            return _volume(parts[0].path)  # how some systems label the total of a plan with one prescription
        raise InputError(
            f"{folder} holds doses of single beams or fraction groups ({_names(parts)}), but not their RTPLAN, which "
            "shows whether any is missing. Give a folder that holds the RTPLAN too, or export the plan's total dose."
        )
    total: Volume | None = None
    summed: dict[frozenset[Field], str] = {}
    for part in sorted(parts, key=lambda part: (PARTS.index(part.summation), -len(_delivered(part, planned)))):
        fields = _delivered(part, planned)
        if fields and summed.get(fields) != part.summation and any(fields <= larger for larger in summed):
            continue  # it is included in the dose of its fraction group, or of several beams
        volume = _volume(part.path)
        if not volume.array.any():
            continue  # Oncentra writes a placeholder that names every beam
        if not fields or not fields <= planned or any(fields & other for other in summed):
            raise InputError(f"{part.path} repeats a beam, or names none of the plan's. Remove it. {REMEDY}")
        if total is not None and not total.grid.matches(volume.grid):
            raise InputError(f"{part.path} is on another grid than the plan's other beam doses. {REMEDY}")
        summed[fields] = part.summation
        total = volume if total is None else Volume(total.array + volume.array, total.grid)
    if (missing := planned.difference(*summed)) or total is None:
        raise InputError(
            f"The dose in {folder} is incomplete: beam {', '.join(str(beam) for _, beam in sorted(missing))} of the "
            "plan is missing. Give a folder that holds the dose of every beam, or export the plan's total dose."
        )
    log.info("Summed %d dose files, which hold all %d beams of the plan.", len(summed), len(planned))
    return total


def dose_grid(header: Dataset) -> Grid:
    """Where an RTDOSE's values are, in the order in which they are stored. Raises `ValueError` if that is not clear."""
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns"):
        if not header.get(keyword):
            raise ValueError(f"it has no {keyword}")
    frames = int(header.get("NumberOfFrames") or 1)
    if frames < 2:
        raise ValueError("it is a single plane, not a 3D dose")
    offsets = np.array(header.get("GridFrameOffsetVector") or (), dtype=float, ndmin=1)
    if len(offsets) != frames:
        raise ValueError(f"it has {frames} frames and {len(offsets)} frame offsets")
    origin = triple(header.ImagePositionPatient)
    along_row, along_column = np.array(header.ImageOrientationPatient, dtype=float).reshape(2, 3)
    normal = np.cross(along_row, along_column)
    if abs(offsets[0]) > POSITION_TOLERANCE_MM:  # absolute: they are z coordinates
        if abs(offsets[0] - origin[2]) > 10 * POSITION_TOLERANCE_MM or abs(normal[2]) < 0.9999:
            raise ValueError("its frame offsets begin neither at 0 nor at the z coordinate of an axial first frame")
        offsets = (offsets - offsets[0]) * np.sign(normal[2])
    if offsets[-1] < 0:
        normal, offsets = -normal, -offsets
    if not (np.diff(offsets) > 0).all():
        raise ValueError("its frame offsets do not run one way")
    axes = triple(normal), triple(along_column), triple(along_row)
    first = Grid((1, int(header.Rows), int(header.Columns)), triple([1, *header.PixelSpacing]), origin, axes)
    return Grid.from_planes(offsets, first)


def _volume(path: Path) -> Volume:
    with reading(path):
        dataset = pydicom.dcmread(path, force=True)
        try:
            grid = dose_grid(dataset)
            if not (scaling := number(dataset, "DoseGridScaling") or 0) > 0:
                raise ValueError("it has no Dose Grid Scaling")
        except ValueError as error:
            raise InputError(f"{path} cannot be used: {cause_of(error)}. Export the 3D dose again.") from error
        if not dataset.get("PixelData"):
            raise ValueError("it holds no dose values")
        if "TransferSyntaxUID" not in dataset.file_meta:
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        gray = (dataset.pixel_array * scaling).astype(np.float32)
        if gray.min() < -0.01 * gray.max():
            raise InputError(f"{path} has negative values, so it is a dose difference. {REMEDY}")
        return Volume(gray, grid).reoriented()
