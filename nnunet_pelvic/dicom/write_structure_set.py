"""Writing structures as an RTSTRUCT that a planning system accepts."""

import colorsys
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from pydicom import DataElement, Dataset, dcmwrite
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

from nnunet_pelvic.case import Color, Structure
from nnunet_pelvic.dicom.authorship import PRODUCT, SYNTHETIC, Authorship
from nnunet_pelvic.dicom.contour_sequence import encode_contours
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.elements import code, items, number, reading
from nnunet_pelvic.dicom.roi_names import description, printable, roi_names
from nnunet_pelvic.dicom.structure_set import is_our_structure_set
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
MAX_ORIGINAL_NAME, MAX_NOTE_BYTES = 64, 760  # together within the 1,024 bytes of ROI Description
GOLDEN_RATIO = 0.618034  # steps of hue that keep any number of colours apart


def write_structure_set(
    path: Path | str,
    series: CtSeries,
    structures: Sequence[Structure],
    *,
    label: str = PRODUCT,
    keyholes: bool = False,
    add_to: Path | str | None = None,
    overwrite: bool = False,
    verify: bool = False,
) -> list[str]:
    """Write an unapproved structure set for a CT.

    Args:
        path: The file to write.
        series: The CT that the structures lie on.
        structures: Masks are outlined exactly, and contours on the CT's slices keep their points. An empty structure
            becomes an ROI without contours.
        label: The structure set's label; it is cut to 16 characters.
        keyholes: Whether to join holes to their outer contour instead of nesting them.
        add_to: A structure set of the same CT. The file is then a copy of it, with `structures` after its own.
        overwrite: Whether an unapproved structure set of this program's at `path` may be replaced. Nothing else is.
        verify: Whether `verify_structure_set` must pass before the file appears.

    Returns:
        The name that each structure got, which is its own unless that was too long or taken.
    """
    path, label = Path(path), printable(label) or PRODUCT
    if not structures:
        raise InputError(f"There is no structure to write to {path}. Give at least one.")
    inputs = [header.file for header in series.headers] + ([Path(add_to)] if add_to else [])
    with output_file(path, is_our_structure_set, inputs=inputs, overwrite=overwrite) as partial:
        text = "".join(printable(structure.name) for structure in structures)
        dataset = copied_header(Path(add_to), series, label, text) if add_to else new_header(series, label, text)
        names = _add_rois(dataset, series, structures, keyholes)
        with reading(Path(add_to or series.files[0])):
            encoded = DicomBytesIO()
            dcmwrite(encoded, dataset, enforce_file_format=True)
        partial.write_bytes(encoded.getvalue())
        if verify:
            verify_structure_set(partial, series, structures)
    return names


def _add_rois(dataset: Dataset, series: CtSeries, structures: Sequence[Structure], keyholes: bool) -> list[str]:
    rois, contours, observations = (items(dataset, keyword) for keyword in ROI_SEQUENCES)
    names = roi_names([s.name for s in structures], taken=[str(roi.get("ROIName") or "") for roi in rois])
    numbering = ("ROINumber", "ReferencedROINumber", "ObservationNumber")
    last = int(max((number(i, key) or 0 for i in rois + contours + observations for key in numbering), default=0))
    kinds = {code(observation, "RTROIInterpretedType") for observation in observations}
    images = [_encoded(reference) for reference in slice_references(series)]

    for index, (structure, name) in enumerate(zip(structures, names, strict=True), last + 1):
        roi = item(
            ROINumber=index,
            ReferencedFrameOfReferenceUID=frame_of(series),
            ROIName=name,
            ROIGenerationAlgorithm="AUTOMATIC",
        )
        if name != structure.name:
            log.warning("%r is written as %r: names must be unique, with at most 16 characters.", structure.name, name)
        original_name = printable(structure.name)[:MAX_ORIGINAL_NAME] if name != structure.name else ""
        note = description(structure.note, dataset.get("SpecificCharacterSet"), MAX_NOTE_BYTES)
        Authorship(dataset.StructureSetLabel != SYNTHETIC, original_name, note).record(roi)
        rois.append(roi)

        drawn = item(ROIDisplayColor=[int(c) for c in structure.color or _color(index)], ReferencedROINumber=index)
        if sequence := encode_contours(structure.shape, series.grid, images, keyholes=keyholes):
            drawn.add(DataElement("ContourSequence", "OB", sequence))  # implicit VR does not store the "OB"
        else:
            log.warning("%r is empty, and is written without contours.", name)
        contours.append(drawn)

        kind = re.sub("[^A-Z0-9_]", "_", structure.kind.strip().upper())[:16]
        if kind == "EXTERNAL" and kind in kinds:
            log.warning("%r is written as an ORGAN: a structure set has only one EXTERNAL.", name)
            kind = "ORGAN"
        kinds.add(kind)
        observations.append(_observation(index, name, kind, structure.fma))
    dataset.update(item(**dict(zip(ROI_SEQUENCES, (rois, contours, observations), strict=True))))
    return names


def _observation(index: int, name: str, kind: str, fma: int | None) -> Dataset:
    observation = item(ObservationNumber=index, ReferencedROINumber=index, RTROIInterpretedType=kind, ROIInterpreter="")
    if fma is not None:
        observation.RTROIIdentificationCodeSequence = [
            item(CodeValue=str(fma), CodingSchemeDesignator="FMA", CodingSchemeVersion="3.2", CodeMeaning=name)
        ]
    return observation


def _color(index: int) -> Color:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(index * GOLDEN_RATIO % 1, 0.85, 1))
    return red, green, blue


def _encoded(dataset: Dataset) -> bytes:
    stream = DicomBytesIO()
    stream.is_implicit_VR = stream.is_little_endian = True
    write_dataset(stream, dataset)
    return stream.getvalue()
