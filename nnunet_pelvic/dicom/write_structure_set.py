"""Writing structures as an RTSTRUCT that a planning system accepts."""

import colorsys
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from pydicom import DataElement, Dataset, dcmwrite
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

from nnunet_pelvic.case import CHECK, Color, Structure
from nnunet_pelvic.dicom.authorship import DRAWN_BY, PRODUCT, SYNTHETIC, Authorship
from nnunet_pelvic.dicom.contour_sequence import encode_contours
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.elements import code, items, number, raw, reading, text
from nnunet_pelvic.dicom.roi_names import description, printable, roi_names, shortened
from nnunet_pelvic.dicom.structure_set import is_our_structure_set, read_structure_set
from nnunet_pelvic.dicom.structure_set_header import (
    copied_header,
    frame_of,
    item,
    new_header,
    slice_references,
)
from nnunet_pelvic.dicom.verify import verify_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import output_file

log = logging.getLogger(__name__)

ROI_SEQUENCES = ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence")
MAX_ORIGINAL_NAME = 64
MAX_TEXT_BYTES = 980  # of the 1,024 of ROI Description; the rest is for the starts and ends of its lines
MAX_ORIGIN_BYTES = 240  # for the models, and again for the recipe
GOLDEN_RATIO = 0.618034  # steps of hue that keep any number of colours apart


def write_structure_set(
    path: Path | str,
    series: CtSeries,
    structures: Sequence[Structure],
    *,
    label: str | None = None,
    keyholes: bool = False,
    xor: bool = False,
    add_to: Path | str | None = None,
    into: Mapping[str, str] | None = None,
    overwrite: bool = False,
    verify: bool = False,
) -> list[str]:
    """Write an unapproved structure set for a CT.

    Args:
        path: The file to write.
        series: The CT that the structures lie on.
        structures: Masks are outlined exactly, and contours on the CT's slices keep their points. An empty structure
            becomes an ROI without contours.
        label: The structure set's label; it is cut to 16 characters. By default it is the program's name, and a copy
            keeps its own.
        keyholes: Whether to join holes to their outer contour instead of nesting them.
        xor: Whether the contours of an ROI with holes are of the type CLOSEDPLANAR_XOR.
        add_to: A structure set of the same CT. The file is then a copy of it, in which a structure fills the empty ROI
            of its name, or else comes after the others.
        into: For a structure's name, another ROI of `add_to` for it to fill: an empty one, or one that was derived.
        overwrite: Whether an unapproved structure set of this program's at `path` may be replaced. Nothing else is.
        verify: Whether `verify_structure_set` must pass before the file appears.

    Returns:
        The name that each structure got: that of the ROI that it fills, or its own unless that was too long or taken.
    """
    path, label = Path(path), printable(label or "")
    if not structures:
        raise InputError(f"There is no structure to write to {path}. Give at least one.")
    require_one_form_of_holes(keyholes=keyholes, xor=xor)
    inputs = [header.file for header in series.headers] + ([Path(add_to)] if add_to else [])
    with output_file(path, is_our_structure_set, inputs=inputs, overwrite=overwrite) as unfinished:
        letters = "".join(printable(structure.name) for structure in structures)
        if add_to:
            existing = read_structure_set(Path(add_to), series.frame_of_reference).structures
            dataset = copied_header(Path(add_to), series, label, letters)
        else:
            existing = ()
            dataset = new_header(series, label or PRODUCT, letters)
            _name_the_models(dataset, structures)
        writer = _RoiWriter(dataset, series, keyholes=keyholes, xor=xor, marked=label != SYNTHETIC)
        names = writer.write(structures, _places(structures, existing, into or {}))
        with reading(Path(add_to or series.files[0])):
            encoded = DicomBytesIO()
            dcmwrite(encoded, dataset, enforce_file_format=True)
        unfinished.write_bytes(encoded.getvalue())
        if verify:
            verify_structure_set(unfinished, series, structures, names)
    return names


def require_one_form_of_holes(*, keyholes: bool, xor: bool) -> None:
    if keyholes and xor:
        raise InputError("Holes are written in one way only. Leave out --keyholes or --xor.")


def _name_the_models(dataset: Dataset, structures: Sequence[Structure]) -> None:
    models = dict.fromkeys(model for structure in structures for model in structure.model.split("; ") if model)
    lines = [dataset.StructureSetDescription, *(DRAWN_BY + model for model in models)]
    dataset.StructureSetDescription = description("\n".join(lines), dataset.get("SpecificCharacterSet"), MAX_TEXT_BYTES)


def _places(
    structures: Sequence[Structure], existing: Sequence[Structure], into: Mapping[str, str]
) -> list[Structure | None]:
    """For each structure, the existing ROI whose place it takes. A drawn one never gives way, unless it is asked to."""
    uses = Counter(roi.name.casefold() for roi in existing)
    free = {roi.name.casefold(): roi for roi in existing if uses[roi.name.casefold()] == 1}
    places = []
    for structure in structures:
        asked = into.get(structure.name)
        names = [asked] if asked else [structure.name, shortened(printable(structure.name))]
        roi = next((free[name.casefold()] for name in names if name.casefold() in free), None)
        gives_way = roi is not None and (roi.shape.empty or bool(asked and roi.recipe))
        places.append(free.pop(roi.name.casefold()) if roi and gives_way else None)
    return places


class _RoiWriter:
    """Attributes:
    marked: Whether what it writes is marked as this program's.
    """

    def __init__(self, dataset: Dataset, series: CtSeries, *, keyholes: bool, xor: bool, marked: bool) -> None:
        self.dataset = dataset
        self.frame = frame_of(series)
        self.marked = marked
        self.rois, self.contours, self.observations = (items(dataset, keyword) for keyword in ROI_SEQUENCES)
        images = [_encoded(reference) for reference in slice_references(series)]
        self.encode = partial(encode_contours, grid=series.grid, images=images, keyholes=keyholes, xor=xor)

    def write(self, structures: Sequence[Structure], places: Sequence[Structure | None]) -> list[str]:
        taken = [text(roi, "ROIName") for roi in self.rois]
        wanted = [structure.name for structure, place in zip(structures, places, strict=True) if place is None]
        new_names = iter(roi_names(wanted, taken))
        names = []
        for structure, place in zip(structures, places, strict=True):
            name = place.name if place else next(new_names)
            names.append(name)
            if place is None:
                self._fill(self._new_roi(name, structure), name, structure, "")
            elif not (structure.clinical and structure.shape.empty):
                if name.casefold() != structure.name.casefold() and place.shape.empty:
                    log.info("%r fills the set's empty %r.", structure.name, name)
                is_clinics = not place.ours and not place.note.startswith(CHECK)
                self._fill(self.rois[taken.index(name)], name, structure, place.note if is_clinics else "")
        sequences = self.rois, self.contours, self.observations
        self.dataset.update(item(**dict(zip(ROI_SEQUENCES, sequences, strict=True))))
        return names

    def _new_roi(self, name: str, structure: Structure) -> Dataset:
        if name != structure.name:
            log.warning("%r is written as %r: names must be unique, with at most 16 characters.", structure.name, name)
        self.rois.append(item(ROINumber=self._free_number(), ReferencedFrameOfReferenceUID=self.frame, ROIName=name))
        return self.rois[-1]

    def _free_number(self) -> int:
        numbering = ("ROINumber", "ReferencedROINumber", "ObservationNumber")
        everything = self.rois + self.contours + self.observations
        return int(max((number(entry, key) or 0 for entry in everything for key in numbering), default=0)) + 1

    def _fill(self, roi: Dataset, name: str, structure: Structure, own_note: str) -> None:
        """An ROI that was there keeps its number, colour, type and code."""
        index = int(number(roi, "ROINumber") or 0)
        for keyword in ("ROIGenerationDescription", "ROIDescription", "ROIVolume"):
            roi.pop(keyword, None)
        roi.ROIGenerationAlgorithm = "" if structure.clinical else "AUTOMATIC"
        self._authorship(structure, name, own_note).record(roi)

        drawn = _item_of(self.contours, index)
        if not raw(drawn, "ROIDisplayColor").strip():
            drawn.ROIDisplayColor = [int(part) for part in structure.color or _color(index)]
        drawn.pop("ContourSequence", None)
        sequence = self.encode(structure.shape)
        if sequence:
            drawn.add(DataElement("ContourSequence", "OB", sequence))  # implicit VR does not store the "OB"
        elif not (structure.clinical or CHECK in structure.note):
            log.warning("%r is empty, and is written without contours.", name)

        observation = _item_of(self.observations, index)
        if "ObservationNumber" not in observation:
            used = {number(other, "ObservationNumber") for other in self.observations}
            observation.ObservationNumber = self._free_number() if index in used else index
            observation.ROIInterpreter = ""
        if not code(observation, "RTROIInterpretedType"):
            observation.RTROIInterpretedType = self._kind(structure, name)
        if structure.fma is not None and not items(observation, "RTROIIdentificationCodeSequence"):
            fma = item(CodeValue=str(structure.fma), CodingSchemeDesignator="FMA", CodingSchemeVersion="3.2")
            fma.CodeMeaning = name[:MAX_ORIGINAL_NAME]
            observation.RTROIIdentificationCodeSequence = [fma]

    def _authorship(self, structure: Structure, name: str, own_note: str) -> Authorship:
        def fitted(words: str, max_bytes: int) -> str:
            return description(words, self.dataset.get("SpecificCharacterSet"), max_bytes)

        if structure.clinical:
            return Authorship(note=fitted(f"{structure.note}\n{own_note}", MAX_TEXT_BYTES))
        original_name = structure.original_name or (structure.name if name != structure.name else "")
        original_name = fitted(printable(original_name)[:MAX_ORIGINAL_NAME], MAX_ORIGIN_BYTES)
        model = fitted(structure.model, MAX_ORIGIN_BYTES)
        steps, separator, last = structure.recipe.rpartition("; ")  # the last is the volume, which must not be lost
        recipe = fitted(steps, MAX_ORIGIN_BYTES) + separator + fitted(last, MAX_ORIGINAL_NAME)
        room = MAX_TEXT_BYTES - len((original_name + model + recipe).encode())
        note = fitted(f"{structure.note}\n{own_note}", room)
        return Authorship(self.marked, original_name, note, model, recipe)

    def _kind(self, structure: Structure, name: str) -> str:
        kind = re.sub("[^A-Z0-9_]", "_", structure.kind.strip().upper())[:16]
        if kind == "EXTERNAL" and any(code(other, "RTROIInterpretedType") == kind for other in self.observations):
            log.warning("%r is written as an ORGAN: a structure set has only one EXTERNAL.", name)
            return "ORGAN"
        return kind


def _item_of(sequence: list[Dataset], index: int) -> Dataset:
    """The item that refers to an ROI. One is added if there is none."""
    for entry in sequence:
        if (number(entry, "ReferencedROINumber") or 0) == index:
            return entry
    sequence.append(item(ReferencedROINumber=index))
    return sequence[-1]


def _color(index: int) -> Color:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.85, 1))
    return red, green, blue


def _encoded(dataset: Dataset) -> bytes:
    stream = DicomBytesIO()
    stream.is_implicit_VR = stream.is_little_endian = True
    write_dataset(stream, dataset)
    return stream.getvalue()
