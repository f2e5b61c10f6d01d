"""Which ROIs of a structure set this program drew, and what it recorded about them."""

from dataclasses import dataclass

from pydicom import Dataset

from nnunet_pelvic.dicom.elements import Elements, code, items, number, text
from nnunet_pelvic.dicom.plain import Plain

PRODUCT = "nnunet-pelvic"
RENAMED = f"{PRODUCT}, renamed"  # as ROI Generation Description: the first line of ROI Description is the ROI's name
SYNTHETIC = "SYNTHETIC"  # the label of a phantom's true structures, which no model drew
DRAWN_BY, DERIVED = "Drawn by ", "Derived from "  # each begins a line of ROI Description, before the note
NEW_LINE = "\r\n"
# Exactly what version 0.1 wrote for an ROI, and for each of its contours. It left no other mark.
UNMARKED_ROI = {"ROINumber", "ReferencedFrameOfReferenceUID", "ROIName", "ROIGenerationAlgorithm", "ROIDescription"}
UNMARKED_CONTOUR = {
    "ContourImageSequence", "ContourGeometricType", "NumberOfContourPoints", "ContourNumber", "ContourData",
}  # fmt: skip


@dataclass(frozen=True)
class Authorship:
    """The fields of `Structure` with the same names."""

    ours: bool = False
    original_name: str = ""
    note: str = ""
    model: str = ""
    recipe: str = ""

    def record(self, roi: Dataset) -> None:
        """Store it in an item of the Structure Set ROI Sequence."""
        if self.ours:
            roi.ROIGenerationDescription = RENAMED if self.original_name else PRODUCT
        origin = self.recipe and DERIVED + self.recipe, self.model and DRAWN_BY + self.model
        description = NEW_LINE.join(line for line in (self.original_name, *origin, *self.note.splitlines()) if line)
        if description:
            roi.ROIDescription = description


def authorship(dataset: Elements) -> list[Authorship]:
    """For each item of a structure set's Structure Set ROI Sequence."""
    rois = items(dataset, "StructureSetROISequence")
    marks = [code(roi, "ROIGenerationDescription") for roi in rois]
    descriptions = [text(roi, "ROIDescription") for roi in rois]
    if PRODUCT not in marks and RENAMED not in marks:
        for index in range(_first_unmarked(dataset, rois), len(rois)):
            marks[index] = RENAMED if descriptions[index] else PRODUCT
    found = []
    for mark, description in zip(marks, descriptions, strict=True):
        lines = description.splitlines()
        original_name = lines.pop(0) if mark == RENAMED and lines else ""
        ours = mark in (PRODUCT, RENAMED)
        recipe = _take(lines, DERIVED) if ours else ""
        model = _take(lines, DRAWN_BY) if ours else ""
        found.append(Authorship(ours, original_name, "\n".join(lines), model, recipe))
    return found


def _take(lines: list[str], start: str) -> str:
    return lines.pop(0).removeprefix(start) if lines and lines[0].startswith(start) else ""


def _first_unmarked(dataset: Elements, rois: list[Elements]) -> int:
    """Where the ROIs begin that version 0.1 wrote, which always come last; ``len(rois)`` if there are none."""
    label = code(dataset, "StructureSetLabel")
    made_here = PRODUCT in (code(dataset, "Manufacturer"), code(dataset, "ManufacturerModelName"))
    is_copy = "PredecessorStructureSetSequence" in dataset
    if label == SYNTHETIC or not (made_here or label == PRODUCT):
        return len(rois)
    if made_here and not is_copy:
        return 0
    drawn = {number(item, "ReferencedROINumber"): item for item in items(dataset, "ROIContourSequence")}
    taken: set[str] = set()  # names that the added ROIs had to give up, so those of copied ones
    for index, roi in reversed(list(enumerate(rois))):
        contours = items(drawn.get(number(roi, "ROINumber"), Plain()), "ContourSequence")
        if text(roi, "ROIName").casefold() in taken or not _looks_unmarked(roi, contours[:1]):
            return index + 1
        taken.add(text(roi, "ROIDescription").casefold())
    return 0


def _looks_unmarked(roi: Elements, contours: list[Elements]) -> bool:
    if code(roi, "ROIGenerationAlgorithm") != "AUTOMATIC" or not set(roi.dir()) <= UNMARKED_ROI:
        return False
    return all(set(first.dir()) == UNMARKED_CONTOUR and number(first, "ContourNumber") == 1 for first in contours)
