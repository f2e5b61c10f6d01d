"""A model that draws toy patients perfectly, and a clinician who edits its structure sets with pydicom alone."""

import json
from copy import deepcopy

import numpy as np
from pydicom.uid import generate_uid

from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from tests.toy import toy_case, toy_protocol

MODEL = {"name": "toy model", "date": "2026-03-04", "digest": "0123456789abcdef", "folds": ["0"], "precision": "int8"}
MODEL_IN_WORDS = "toy model, 2026-03-04, 0123456789abcdef, int8"
DRAWN = ("Ball_L", "Ball_R", "Tube")


def draw(images, model, output):
    """As the node's contourer: the true structures of ``toy_case(7)``, and a quality file."""
    series, folder = CtSeries.from_files(sorted(images.glob("*.dcm"))), output / images.name
    write_structure_set(folder / "rtstruct.dcm", series, [s for s in toy_case(7).structures if s.name in DRAWN])
    quality = {
        "protocol": "toy",
        "protocol_definition": toy_protocol().model_dump(mode="json", exclude_defaults=True),
        "models": [MODEL],
        "structures": {name: {"confidence": 0.9, "model": MODEL["digest"]} for name in DRAWN},
        "traits": {"slice_mm": 3.0},
    }
    (folder / "quality.json").write_text(json.dumps(quality))


def edited(delivered, *, status="APPROVED", moved=None, renamed=None, deleted=(), up_mm=0.0):
    """A copy as a planning system exports it: a new object, without this program's marks.

    Args:
        moved: For an ROI, by how many mm it goes to the patient's left.
        up_mm: How far all contours go towards the head, as on the slices of a resampled CT.
    """
    dataset = deepcopy(delivered)
    dataset.SOPInstanceUID = generate_uid()
    dataset.Manufacturer = dataset.ManufacturerModelName = dataset.StructureSetLabel = "Planner"
    dataset.ApprovalStatus = status
    for roi, drawn in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        name = roi.ROIName
        roi.ROIName = (renamed or {}).get(name, name)
        for keyword in ("ROIGenerationDescription", "ROIDescription"):
            roi.pop(keyword, None)
        if name in deleted:
            drawn.ContourSequence = []
        shift = ((moved or {}).get(name, 0), 0, up_mm)
        for contour in drawn.get("ContourSequence", []) if any(shift) else ():
            contour.ContourData = (np.reshape(contour.ContourData, (-1, 3)) + shift).round(3).ravel().tolist()
    dataset.ensure_file_meta()
    dataset.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2"
    dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
    return dataset
