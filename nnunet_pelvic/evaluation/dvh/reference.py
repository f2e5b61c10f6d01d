"""A planning system's own DVHs, from Eclipse's text export or from inside an RTDOSE, as a cross-check."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray

from nnunet_pelvic.dicom.elements import items, number, numbers, reading, require_whole
from nnunet_pelvic.dicom.index import read_header
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.dvh.curve import Dvh, Index
from nnunet_pelvic.tables import decimal_mark, parse_number, read_text

log = logging.getLogger(__name__)

MEAN_TOLERANCE, MEAN_FLOOR_GY, VOLUME_TOLERANCE_PP = 0.01, 0.05, 1.0
GRAY = {"gy": 1.0, "cgy": 0.01}
REMEDY = "Export the DVH again from Eclipse, in English, as text."

_ENTRY = re.compile(r"([^:\[(]+?)\s*(?:[\[(]([^\])]*)[\])])?\s*:[\s;]*(.*)")
_HEADING = re.compile(r"([^\[\]]+)\[([^\]]*)\]")


def read_reference_dvhs(path: Path, structure_set: Path | None = None) -> dict[str, Dvh]:
    """DVHs by ROI name from a text export, or from an RTDOSE, whose ROI numbers need its `structure_set` file."""
    if path.suffix.lower() != ".dcm" and not (path.is_file() and read_header(path)):
        return read_eclipse_text(path)
    if structure_set is None:
        raise InputError(f"The DVHs in {path} are known by ROI number only. Give the structures as their RTSTRUCT.")
    return read_embedded(path, structure_set)


def _from_curve(gray: NDArray, volumes: NDArray, volume_cc: float | None, coverage_pct: float = 100) -> Dvh:
    if not len(gray) or not volumes[0] > 0:
        return Dvh.without_dose(volume_cc, None, "the planning system gives no DVH")
    if (
        not np.isfinite([gray, volumes]).all()
        or (np.diff(gray) <= 0).any()
        or (np.diff(volumes) > 1e-4 * volumes[0]).any()
    ):
        raise ValueError("is not a cumulative DVH")
    volumes = np.minimum.accumulate(volumes)
    mean = float(gray[0] + np.trapezoid(volumes, gray) / volumes[0])
    least = gray[np.count_nonzero(volumes >= volumes[0] * (1 - 1e-9)) - 1]
    most = gray[np.count_nonzero(volumes[:-1] > volumes[0] * 1e-9)]
    return Dvh(gray, volumes, volume_cc, coverage_pct, mean, float(least), float(most))


def _accumulate(bins: NDArray) -> NDArray:
    return np.append(bins[::-1].cumsum()[::-1], 0)


def read_embedded(dose: Path, structure_set: Path) -> dict[str, Dvh]:
    """The DVHs that an RTDOSE holds for single ROIs of this RTSTRUCT."""
    with reading(structure_set):
        rois = pydicom.dcmread(structure_set, force=True, specific_tags=["SOPInstanceUID", "StructureSetROISequence"])
        names = {roi.get("ROINumber"): str(roi.get("ROIName", "")) for roi in items(rois, "StructureSetROISequence")}
    with reading(dose):
        dataset = pydicom.dcmread(dose, force=True, stop_before_pixels=True)
        require_whole(dataset)
        if not dataset.get("DVHSequence"):
            raise InputError(f"{dose} holds no DVHs. Export the dose with its DVHs, or compare with a text export.")
    owners = {item.get("ReferencedSOPInstanceUID") for item in items(dataset, "ReferencedStructureSetSequence")}
    if owners and rois.get("SOPInstanceUID") not in owners:
        raise InputError(f"The DVHs in {dose} are of another structure set than {structure_set}. Give the plan's own.")
    found = {}
    for item in dataset.DVHSequence:
        parts = item.get("DVHReferencedROISequence", ())
        if len(parts) == 1 and parts[0].get("DVHROIContributionType") != "EXCLUDED":
            name = names.get(parts[0].get("ReferencedROINumber"))
            try:
                if name is not None:
                    found[name] = _embedded(item)
            except ValueError as error:
                log.warning("The embedded DVH of %s is left out: it %s.", name, error)
    return found


def _embedded(item: pydicom.Dataset) -> Dvh:
    if item.get("DoseUnits") != "GY":
        raise ValueError("is not in gray")
    if item.get("DVHType") not in ("CUMULATIVE", "DIFFERENTIAL") or item.get("DVHVolumeUnits") not in (
        "CM3",
        "PERCENT",
    ):
        raise ValueError("is neither cumulative nor differential in cc or per cent")
    values = numbers(item, "DVHData")
    if len(values) % 2 or not len(values):
        raise ValueError("has incomplete data")
    widths, volumes = values.reshape(-1, 2).T
    gray = np.append(0, widths.cumsum()) * (number(item, "DVHDoseScaling") or 1)
    volumes = np.append(volumes, 0) if item.DVHType == "CUMULATIVE" else _accumulate(volumes)
    return _from_curve(gray, volumes, float(volumes[0]) if item.DVHVolumeUnits == "CM3" else None)


@dataclass
class _Block:
    """The part of a text export that is about one structure, with the entries of the file's header."""

    where: str
    entries: dict[str, tuple[str, str]]  # unit and value, by name
    columns: list[tuple[str, str]] = field(default_factory=list)  # name and unit
    rows: list[tuple[str, list[str]]] = field(default_factory=list)  # place and cells

    def number(self, name: str, decimal: str) -> float | None:
        text = self.entries.get(name, ("", ""))[1]
        return parse_number(text, f"{self.where}, {name}", decimal) if re.match(r"[\d.,]", text) else None

    def gray_in(self, unit: str, decimal: str) -> float:
        if unit in GRAY:
            return GRAY[unit]
        for name in ("prescribed dose", "total dose"):
            if unit == "%" and (dose := self.number(name, decimal)) and self.entries[name][0] in GRAY:
                return dose * GRAY[self.entries[name][0]] / (self.number("% for dose", decimal) or 100)
        raise InputError(f"{self.where} gives dose in {unit!r} with no prescription in gray. Export absolute dose.")


def read_eclipse_text(path: Path) -> dict[str, Dvh]:
    """One plan's DVHs from Eclipse's tabular export: Gy, cGy or %, cumulative or differential, either decimal mark."""
    header = _Block(str(path), {})
    blocks, block, plans = [], header, set()
    # Older releases write the 3 of cm3 in the Windows code page; no value depends on that character.
    for count, line in enumerate(read_text(path, errors="replace").split("\n"), 1):
        line = line.replace('"', "").strip().strip(";,").strip()
        if entry := _ENTRY.fullmatch(line[:500]):
            name = " ".join(entry[1].lower().split())
            if name == "structure":
                blocks.append(block := _Block(f"{path}, line {count}", dict(header.entries)))
            elif name in ("plan", "plan sum") and block is not header:
                plans.add(entry[3])
            block.entries[name] = (entry[2] or "").strip().lower(), entry[3]
        elif block.columns and re.match(r"[\d.,+-]", line) and re.search(r"\d", line):
            block.rows.append((f"{path}, line {count}", re.split(r"[\s;]+", line)))
        elif block is not header and (columns := _HEADING.findall(line[:500].lower())):
            block.columns = [(name.strip(" \t;"), unit.replace(" ", "")) for name, unit in columns]
    if not blocks:
        raise InputError(f"{path} has no line that begins with 'Structure:', or is not UTF-8 text. {REMEDY}")
    names = [block.entries["structure"][1] for block in blocks]
    if len(plans) > 1 or len(set(names)) < len(names):
        raise InputError(f"{path} holds the DVHs of several plans, or a structure twice. Export one plan's DVHs.")
    return {name: _from_text(block) for name, block in zip(names, blocks, strict=True)}


def _from_text(block: _Block) -> Dvh:
    for where, cells in block.rows:
        if len(cells) != len(block.columns):
            raise InputError(f"{where} has {len(cells)} values under {len(block.columns)} headings. {REMEDY}")
    texts = [cell for _, cells in block.rows[:200] for cell in cells] or [block.entries.get("volume", ("", ""))[1]]
    decimal = decimal_mark(texts) or ("," if any("," in text for text in texts) else ".")
    volume_cc, coverage = block.number("volume", decimal), block.number("dose cover.", decimal)
    if not block.rows and not volume_cc:
        return Dvh.without_dose(volume_cc, None, "the planning system gives no DVH")
    doses = [i for i, (name, _) in enumerate(block.columns) if "volume" not in name and "dose" in name]
    volumes = [i for i, (name, _) in enumerate(block.columns) if "volume" in name]
    if not doses or not volumes or len(block.rows) < 2:
        raise InputError(f"{block.where}: this structure has no table of dose and volume. {REMEDY}")
    table = np.array([[parse_number(cell, where, decimal) for cell in cells] for where, cells in block.rows]).T
    dose = min(doses, key=lambda i: block.columns[i][1] not in GRAY)
    gray, values = table[dose] * block.gray_in(block.columns[dose][1], decimal), table[volumes[0]]
    unit, _, per = block.columns[volumes[0]][1].partition("/")
    if per or "differential" in block.entries.get("type", ("", ""))[1].lower():
        step = np.gradient(gray)  # the doses are the bins' centres
        edges = np.append(gray - step / 2, gray[-1] + step[-1] / 2).clip(0)
        in_column = {u: table[i] for i, (_, u) in enumerate(block.columns) if i in doses}
        widths = (
            1 if not per else np.gradient(in_column[per]) if per in in_column else step / block.gray_in(per, decimal)
        )
        gray, values = edges, _accumulate(values * widths)
    if unit == "%" and volume_cc:
        values = values * volume_cc / 100
    elif unit != "%":
        volume_cc = volume_cc or float(values[0])
    whole = (volume_cc or 100) * (coverage or 100) / 100
    if values[-1] > 0.02 * values[0] + 0.05 * (unit != "%") or (values[0] < 0.97 * whole - 0.1):
        raise InputError(f"{block.where}: this structure's table is cut short. {REMEDY}")
    try:
        return _from_curve(gray, values, volume_cc, coverage or 100)
    except ValueError as error:
        raise InputError(f"{block.where}: this structure's table {error}. {REMEDY}") from error


def find_reference(name: str, references: Mapping[str, Dvh]) -> Dvh | None:
    """The planning system's DVH of an ROI. Letters beyond ASCII may have been lost from the text."""
    alike = [dvh for other, dvh in references.items() if _ascii(other) == _ascii(name)]
    return references.get(name) or (alike[0] if len(alike) == 1 else None)


def _ascii(name: str) -> bytes:
    return name.strip().lower().encode("ascii", "replace")


def agrees(ours: Dvh, theirs: Dvh) -> bool | None:
    """Whether Dmean is within 1% (or 0.05 Gy) and V10Gy to V50Gy within 1 percentage point; None if unknown."""
    if not (ours.covered and theirs.covered):
        return None
    limits = {"Dmean": max(MEAN_TOLERANCE * (theirs.mean_gy or 0), MEAN_FLOOR_GY)}
    limits |= {f"V{gray}Gy": VOLUME_TOLERANCE_PP for gray in range(10, 60, 10)}
    return all(abs((ours[name] or 0) - (theirs[name] or 0)) <= limit for name, limit in limits.items())


def cross_check(ours: Dvh, theirs: Dvh | None, indices: Iterable[Index] | None = None) -> dict[str, str | float | None]:
    """Columns to add to a `dvh_row`: the verdict of `agrees`, and the planning system's values as ``tps_...``."""
    theirs = theirs or Dvh.without_dose(None, None, "")
    verdict = {True: "yes", False: "no", None: None}[agrees(ours, theirs)]
    return {"tps_agrees": verdict, **{f"tps_{column}": value for column, value in theirs.values(indices).items()}}
