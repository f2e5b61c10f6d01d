"""RTDOSE: which files make up a plan's whole dose, and that dose in Gy."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pydicom import Dataset

from nnunet_pelvic.dicom.dose_grid import dose_volume, frame_count
from nnunet_pelvic.dicom.elements import code, items, number, numbers, open_dicom, reading, require_whole
from nnunet_pelvic.dicom.index import PARTS
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.volume import Volume

log = logging.getLogger(__name__)

WHOLE = ("PLAN", "MULTI_PLAN")
IMAGING = ("SETUP", "OPEN_PORTFILM", "TRMT_PORTFILM")
REMEDY = "Export the plan's total dose, in absolute units."

ASSUMPTION = (
    "that of fraction group 1, and is taken as the whole plan's: there is no RTPLAN to show that there are no others"
)
NO_FIELD = -1  # stands for the beams of a fraction group that lists none

PlanField = tuple[int, int]  # a fraction group's number, and the number of a beam or application setup in it


@dataclass(frozen=True, eq=False)
class _File:
    """What the header of an RTDOSE says.

    Attributes:
        groups: The fraction groups that it is the dose of, or of some `fields` of which.
        obstacle: Why it cannot be used, as the rest of a sentence.
        foreign: Whether it is no dose of this scan at all.
        other_planes: The other files of a dose that has one for each plane.
    """

    path: Path
    header: Dataset
    summation: str
    plans: frozenset[str]
    groups: frozenset[int]
    fields: frozenset[PlanField]
    obstacle: str | None
    foreign: bool
    other_planes: tuple["_File", ...] = ()


def read_dose(files: Iterable[Path], *, frame_of_reference: str | None = None) -> Volume:
    """The whole dose of one plan, in Gy, in the canonical orientation.

    A plan dose is preferred to beam doses, and never added to them. Beam doses are summed only if the RTPLAN shows that
    every beam is there once. Several plans are refused.

    Args:
        files: RTDOSE files, and the RTPLAN if there is one. Other DICOM objects are ignored.
        frame_of_reference: The UID of the structures' frame. A dose in another one is not used.
    """
    doses, plan = _choose([Path(file) for file in files], frame_of_reference)
    whole = [dose for dose in doses if dose.summation in WHOLE]
    if whole:
        _require_all_groups(whole[0], plan)
        return _volume(whole[0])
    if _is_lone_first_group(doses, plan):
        log.warning("%s is %s.", doses[0].path, ASSUMPTION)
        return _volume(doses[0])
    if plan is None:
        raise InputError(
            f"{doses[0].path.parent} holds doses of single beams or fraction groups ({_names(doses)}), but not their "
            "RTPLAN, which shows whether any is missing. Give a folder that holds the RTPLAN too, or export the plan's "
            "total dose."
        )
    return _sum_of_parts(doses, _planned(plan))


def assumption(files: list[Path]) -> str:
    """What `read_dose` has to assume of these files; empty if nothing."""
    return f"the dose is {ASSUMPTION}" if _is_lone_first_group(*_choose(files, None)) else ""


def _is_lone_first_group(doses: list[_File], plan: Path | None) -> bool:
    """By the standard that is a part of a plan, but Pinnacle so exports the total of a plan with one prescription."""
    if plan is not None or len(doses) > 1:
        return False
    (dose,) = doses
    is_first_group = dose.summation == "FRACTION" and dose.groups <= {1}
    return is_first_group and "pinnacle" in code(dose.header, "ManufacturerModelName").lower()


def _choose(files: list[Path], frame: str | None) -> tuple[list[_File], Path | None]:
    """The usable doses among the files, which are of one plan, and that plan if it is among them."""
    found, plans = {}, {}
    for path in files:
        with reading(path):
            header = open_dicom(path, pixels=False)
            uid = code(header, "SOPInstanceUID")
            if code(header, "Modality") == "RTDOSE":
                dose = _describe(path, header, frame)
                found[uid or path, dose.summation, dose.plans, dose.fields] = dose  # a copy counts once
            elif code(header, "Modality") == "RTPLAN":
                plans[uid] = path
    if not found:
        raise InputError(f"There is no RTDOSE in {name_some(files) or 'the input'}. {REMEDY}")
    doses = [dose for dose in found.values() if not dose.foreign] or list(found.values())
    usable = _join_planes([dose for dose in doses if not dose.obstacle])
    if not usable:
        raise InputError(f"{doses[0].path} {doses[0].obstacle}")
    several_totals = sum(dose.summation in WHOLE for dose in usable) > 1
    if several_totals or len({dose.plans for dose in doses}) > 1:
        raise InputError(
            f"{doses[0].path.parent} holds more than one plan's dose ({_names(doses)}), and plans are never summed. "
            "Keep one plan's files, or export a plan sum from the planning system."
        )
    return usable, plans.get(min(usable[0].plans, default=""))


def _join_planes(doses: list[_File]) -> list[_File]:
    """The 3D doses. If there is none, parallel planes of one dose count as one."""
    solid, stacks = [], defaultdict(list)
    for dose in doses:
        with reading(dose.path):
            if frame_count(dose.header) > 1:
                solid.append(dose)
            else:
                facing = tuple(numbers(dose.header, "ImageOrientationPatient").round(3))
                stacks[dose.summation, dose.plans, dose.groups, dose.fields, facing].append(dose)
    joined = [replace(first, other_planes=tuple(rest)) for first, *rest in stacks.values()]
    return solid or [dose for dose in joined if dose.other_planes] or joined[:1]


def _require_all_groups(dose: _File, plan: Path | None) -> None:
    """A dose may call itself the plan's, and yet name only some of its fraction groups."""
    if dose.summation != "PLAN" or not dose.groups:
        return
    lacking = {group for group, _ in _planned(plan)} - dose.groups if plan else set()
    if plan is None and 1 not in dose.groups:
        lacking = {1}
    if lacking:
        raise InputError(f"{dose.path} does not hold the dose of fraction group {min(lacking)} of its plan. {REMEDY}")


def _names(files: list[_File]) -> str:
    return name_some(file.path.name for file in files)


def _describe(path: Path, header: Dataset, frame: str | None) -> _File:
    units = code(header, "DoseUnits").upper()
    elsewhere = bool(frame) and code(header, "FrameOfReferenceUID") not in (frame, "")
    plans = items(header, "ReferencedRTPlanSequence")
    groups = {
        int(number(group, "ReferencedFractionGroupNumber") or 1): group
        for plan in plans
        for group in items(plan, "ReferencedFractionGroupSequence")
    }
    fields = frozenset((key, field) for key, group in groups.items() for field in _fields(group))
    summation = code(header, "DoseSummationType").upper() or ("BEAM" if fields else "FRACTION" if groups else "PLAN")
    of_a_course = summation in WHOLE + PARTS
    obstacles = {
        "is in another frame of reference than the structures. Export the dose on their own CT.": elsewhere,
        f"holds no dose grid. {REMEDY}": "Rows" not in header,
        f"has {units.lower() or 'no'} dose units, not gray. {REMEDY}": units != "GY",
        f"is a dose difference or uncertainty (Dose Type ERROR). {REMEDY}": code(header, "DoseType") == "ERROR",
        f"is not the dose of a whole course (Dose Summation Type {summation}). {REMEDY}": not of_a_course,
    }
    return _File(
        path,
        header,
        summation,
        frozenset(code(plan, "ReferencedSOPInstanceUID") for plan in plans),
        frozenset(groups),
        fields,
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


def _planned(path: Path) -> frozenset[PlanField]:
    """The fields of an RTPLAN that deliver dose."""
    with reading(path):
        plan = open_dicom(path)
        require_whole(plan)
        beams = items(plan, "BeamSequence") + items(plan, "IonBeamSequence")
        imaging = {number(beam, "BeamNumber") for beam in beams if code(beam, "TreatmentDeliveryType") in IMAGING}
        groups = {int(number(g, "FractionGroupNumber") or 1): g for g in items(plan, "FractionGroupSequence")}
        fields = frozenset((key, field) for key, group in groups.items() for field in _fields(group) - imaging)
        return fields or frozenset((key, NO_FIELD) for key in groups or [1])


def _delivered(dose: _File, planned: frozenset[PlanField]) -> frozenset[PlanField]:
    """The fields whose dose a file says it holds."""
    if dose.summation != "FRACTION":
        return dose.fields
    groups = {group for group, _ in planned}
    return frozenset(field for field in planned if field[0] in dose.groups or (not dose.groups and len(groups) == 1))


def _sum_of_parts(parts: list[_File], planned: frozenset[PlanField]) -> Volume:
    total: Volume | None = None
    summed: dict[frozenset[PlanField], str] = {}
    for part in sorted(parts, key=lambda part: (PARTS.index(part.summation), -len(_delivered(part, planned)))):
        fields = _delivered(part, planned)
        included = bool(fields) and any(fields <= larger for larger in summed)
        if included and summed.get(fields) != part.summation:
            continue  # it is included in the dose of its fraction group, or of several beams
        volume = _volume(part)
        if not volume.array.any():
            continue  # Oncentra writes a placeholder that names every beam
        if not fields or not fields <= planned or any(fields & other for other in summed):
            raise InputError(f"{part.path} repeats a beam, or names none of the plan's. Remove it. {REMEDY}")
        if total is not None and not total.grid.matches(volume.grid):
            raise InputError(f"{part.path} is on another grid than the plan's other beam doses. {REMEDY}")
        summed[fields] = part.summation
        total = volume if total is None else Volume(total.array + volume.array, total.grid)
    missing = sorted(planned.difference(*summed))
    if missing or total is None:
        groups = name_some(dict.fromkeys(group for group, _ in missing))
        beams = name_some(beam for _, beam in missing if beam != NO_FIELD)
        lacking = f"beam {beams}" if beams else "a part"
        raise InputError(
            f"The dose in {parts[0].path.parent} is incomplete: {lacking} of the plan is missing, in fraction group "
            f"{groups}. Give a folder that holds every part, or export the plan's total dose."
        )
    log.info("Summed %d dose files, which hold all %d beams of the plan.", len(summed), len(planned))
    return total


def _volume(dose: _File) -> Volume:
    files = (dose, *dose.other_planes)
    volume = dose_volume([file.path for file in files], [file.header for file in files])
    if volume.array.min() < -0.01 * volume.array.max():
        raise InputError(f"{dose.path} has negative values, so it is a dose difference. {REMEDY}")
    return volume
