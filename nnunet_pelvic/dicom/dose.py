"""RTDOSE: which files make up a plan's whole dose, and that dose in Gy."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import POSITION_TOLERANCE_MM, Grid, triple
from nnunet_pelvic.geometry.volume import Volume

log = logging.getLogger(__name__)

WHOLE = ("PLAN", "MULTI_PLAN")
PARTS = ("FRACTION", "BEAM", "BRACHY")  # of the whole course; the other summation types are of one session or less
REMEDY = "Export the plan's total dose, in absolute units."

Field = tuple[int, int]  # a fraction group's number, and the number of a beam or application setup in it


@dataclass(frozen=True, eq=False)
class _File:
    path: Path
    header: Dataset

    @property
    def summation(self) -> str:
        return str(self.header.get("DoseSummationType") or "PLAN").upper()

    @property
    def plans(self) -> frozenset[str]:
        return frozenset(
            str(p.get("ReferencedSOPInstanceUID", "")) for p in self.header.get("ReferencedRTPlanSequence", ())
        )

    @property
    def groups(self) -> list[Dataset]:
        plans = self.header.get("ReferencedRTPlanSequence", ())
        return [group for plan in plans for group in plan.get("ReferencedFractionGroupSequence", ())]


def read_dose(files: Iterable[Path], *, frame_of_reference: str | None = None) -> Volume:
    """The whole dose of one plan, in Gy, in the canonical orientation.

    A plan dose is preferred to beam doses, and never added to them. Beam doses are summed only if the RTPLAN shows that
    every beam is there once. Several plans are refused.

    Args:
        files: RTDOSE files, and the RTPLAN if there is one. Other DICOM objects are ignored.
        frame_of_reference: The UID of the structures' frame. A dose in another one is not used.
    """
    found = [_File(path, _read(path, pixels=False)) for path in files]
    doses = list(
        {f.header.get("SOPInstanceUID") or f.path: f for f in found if f.header.get("Modality") == "RTDOSE"}.values()
    )
    plans = {str(f.header.get("SOPInstanceUID")): f.header for f in found if f.header.get("Modality") == "RTPLAN"}
    if not doses:
        raise InputError(f"There is no RTDOSE in {_names(found) or 'the input'}. {REMEDY}")
    obstacles = {dose: _obstacle(dose, frame_of_reference) for dose in doses}
    usable = [dose for dose in doses if not obstacles[dose]]
    if not usable:
        raise InputError(f"{doses[0].path} {obstacles[doses[0]]}")
    for dose in doses:
        if obstacles[dose]:
            log.warning("A dose file is not used: it %s", obstacles[dose])
    whole = [dose for dose in usable if dose.summation in WHOLE]
    if len(whole) > 1 or len({dose.plans for dose in usable}) > 1:
        raise InputError(
            f"{usable[0].path.parent} holds more than one plan's dose ({_names(usable)}), and plans are never summed. "
            "Keep one plan's files, or export a plan sum from the planning system."
        )
    if whole:
        return _volume(whole[0].path)
    return _sum_of_parts(usable, plans.get(min(usable[0].plans, default="")))


def _names(files: list[_File]) -> str:
    return ", ".join(file.path.name for file in files[:4]) + (", ..." if len(files) > 4 else "")


def _read(path: Path, *, pixels: bool) -> Dataset:
    return pydicom.dcmread(path, force=True, stop_before_pixels=not pixels)


def _obstacle(dose: _File, frame: str | None) -> str | None:
    """Why a file cannot be part of the dose, as the rest of a sentence."""
    header = dose.header
    if not header.get("Rows"):
        return f"holds no dose grid. {REMEDY}"
    if frame and (header.get("FrameOfReferenceUID") or frame) != frame:
        return "is in another frame of reference than the structures. Export the dose that was calculated on their CT."
    if (units := str(header.get("DoseUnits") or "unstated").upper()) != "GY":
        return f"has {units.lower()} dose units, not gray. {REMEDY}"
    if header.get("DoseType") == "ERROR":
        return f"is a dose difference or uncertainty (Dose Type ERROR). {REMEDY}"
    if dose.summation not in WHOLE + PARTS:
        return f"is not the dose of a whole course (Dose Summation Type {dose.summation}). {REMEDY}"
    return None


def _fields(group: Dataset, number: int) -> set[Field]:
    beams = [b.get("ReferencedBeamNumber") for b in group.get("ReferencedBeamSequence", ())]
    setups = [
        s.get("ReferencedBrachyApplicationSetupNumber")
        for s in group.get("ReferencedBrachyApplicationSetupSequence", ())
    ]
    return {(number, int(field)) for field in beams + setups if field is not None}


def _planned(plan: Dataset) -> set[Field]:
    """The fields that deliver dose: not set-up fields, and not those with no monitor units."""
    beams = [*plan.get("BeamSequence", ()), *plan.get("IonBeamSequence", ())]
    imaging = {b.get("BeamNumber") for b in beams if (b.get("TreatmentDeliveryType") or "TREATMENT") != "TREATMENT"}
    planned = set()
    for group in plan.get("FractionGroupSequence", ()):
        idle = {
            b.get("ReferencedBeamNumber") for b in group.get("ReferencedBeamSequence", ()) if b.get("BeamMeterset") == 0
        }
        planned |= {f for f in _fields(group, int(group.get("FractionGroupNumber") or 1)) if f[1] not in imaging | idle}
    return planned


def _delivered(dose: _File, planned: set[Field]) -> set[Field]:
    """The fields whose dose a file says it holds."""
    fields = set()
    for group in dose.groups:
        number = int(group.get("ReferencedFractionGroupNumber") or 1)
        fields |= {f for f in planned if f[0] == number} if dose.summation == "FRACTION" else _fields(group, number)
    if not dose.groups and dose.summation == "FRACTION" and len({group for group, _ in planned}) == 1:
        return planned
    return fields


def _sum_of_parts(parts: list[_File], plan: Dataset | None) -> Volume:
    folder = parts[0].path.parent
    planned = _planned(plan) if plan else set()
    if not planned:
        numbers = {int(group.get("ReferencedFractionGroupNumber") or 1) for group in parts[0].groups}
        if len(parts) == 1 and parts[0].summation == "FRACTION" and numbers <= {1}:
            return _volume(parts[0].path)  # how Pinnacle and others label the total of a plan with one prescription
        raise InputError(
            f"{folder} holds doses of single beams or fraction groups ({_names(parts)}), but not their RTPLAN, which "
            "shows whether any is missing. Give a folder that holds the RTPLAN too, or export the plan's total dose."
        )
    total: Volume | None = None
    summed: set[Field] = set()
    for part in sorted(parts, key=lambda part: -len(_delivered(part, planned))):
        fields = _delivered(part, planned)
        if fields and fields < summed:
            continue  # a larger part includes it
        volume = _volume(part.path)
        if len(fields) > 1 and not volume.array.any():
            continue  # Oncentra writes a placeholder that names every beam
        if not fields or fields & summed:
            raise InputError(f"{part.path} repeats a beam of another dose file, or names none. Remove it. {REMEDY}")
        summed |= fields
        total = volume if total is None else _add(total, volume, part.path)
    if total is None or planned - summed:
        beams = ", ".join(str(beam) for _, beam in sorted(planned - summed))
        raise InputError(
            f"The dose in {folder} is incomplete: beam {beams} of the plan is missing. "
            "Give a folder that holds the dose of every beam, or export the plan's total dose."
        )
    return total


def _add(total: Volume, part: Volume, path: Path) -> Volume:
    if not total.grid.matches(part.grid):
        raise InputError(f"{path} is on another grid than the plan's other beam doses. {REMEDY}")
    return Volume(total.array + part.array, total.grid)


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
    dataset = _read(path, pixels=True)
    try:
        grid = dose_grid(dataset)
        if not 0 < (scaling := float(dataset.get("DoseGridScaling") or 0)) < np.inf:
            raise ValueError("it has no Dose Grid Scaling")
        if not dataset.get("PixelData"):
            raise ValueError("it holds no dose values")
        if "TransferSyntaxUID" not in dataset.file_meta:
            dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        gray = (dataset.pixel_array * scaling).astype(np.float32)
        if gray.min() < -0.01 * gray.max():
            raise ValueError("it has negative values")
        return Volume(gray, grid).reoriented()
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".:")
        raise InputError(f"{path} cannot be used: {cause}. Export the 3D dose again.") from error
