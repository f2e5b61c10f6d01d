"""What an evaluation left out or doubts, and how the console and the report put it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_pelvic.errors import name_some, spoken

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Note:
    """Something that was left out or is in doubt. `detail` may name the patient, so it stays out of the report."""

    kind: str
    detail: str
    case: str = ""
    model: str = ""

    def __str__(self) -> str:
        return f"{self.case or self.model}: {self.kind}. {self.detail}" if self.case or self.model else self.detail


NOT_COMPARED = "reference ROI not compared"
NOT_IN_REFERENCE = "predicted ROI not compared"
IDENTICAL = "identical to the reference"
NO_PREDICTION = "no prediction"
BAD_PREDICTION = "unusable prediction"
BAD_REFERENCE = "unusable reference"
BAD_ROI = "unreadable ROI"
NO_REFERENCE = "no reference"
LEFT_OUT = "left out"
NO_DOSE = "unusable dose"
SKIPPED = "skipped"
DOUBT = "doubt"
NO_PROTOCOL = "protocol unknown"
UNCHECKED = "training patients unknown"
STRANGER = "not in the evaluation"
TRAINING_PATIENT = "training patient"
REJECTED = "rejected reference"
UNREVIEWED = "unreviewed reference"
COPY = "copy of the reference"

FAILURES = (BAD_REFERENCE, BAD_PREDICTION, BAD_ROI)
# Why a case that was scored does not count towards the verdict.
EXCLUSIONS = {
    TRAINING_PATIENT: "a model was trained on the patient",
    REJECTED: "the reference is a rejected structure set",
    UNREVIEWED: "the reference is this program's own output, which nobody has approved",
    COPY: "the prediction is just a copy of the reference",
}
CAVEATS = {
    NO_PREDICTION: "Cases without a prediction, whose structures count as missed",
    BAD_PREDICTION: "Predictions that could not be used, whose structures count as missed",
    BAD_REFERENCE: "Reference cases that could not be used, and are not scored",
    BAD_ROI: "ROIs that could not be read; a predicted one counts as missed",
    SKIPPED: "Reference cases that were left out on request, as they have no prediction",
    NO_REFERENCE: "Predictions that belong to no reference case",
    NO_DOSE: "Doses that could not be used",
    LEFT_OUT: "Files or scans that were left out",
    IDENTICAL: "Predicted contours that are identical to the reference's, and may be copies",
    DOUBT: "Doubts about which ROI or scan was meant",
    NO_PROTOCOL: "Models whose protocol is unknown, so that their open ends may be scored",
    UNCHECKED: "Models that may have been trained on these patients, as nothing could rule that out",
    STRANGER: "Ratings, times or criteria that were left out, as their patient or structure does not count here",
}
_ROI_LISTS = {
    NOT_COMPARED: "these reference ROIs were not compared",
    NOT_IN_REFERENCE: "these predicted ROIs have no reference",
    IDENTICAL: "these predictions are identical to the reference (if they are copies of it, see --suffix)",
}


def warn(notes: Sequence[Note]) -> None:
    """Log each note, but those about single ROIs in one line for each kind."""
    for note in notes:
        if note.kind not in (*_ROI_LISTS, SKIPPED, STRANGER):
            log.warning("%s", spoken(str(note)))
    for kind, text in _ROI_LISTS.items():
        rois = dict.fromkeys(note.detail for note in notes if note.kind == kind)
        if rois:
            log.warning("In some or all cases, %s: %s.", spoken(text), name_some(rois, 20))
    strangers = [note.detail for note in notes if note.kind == STRANGER]
    if strangers:
        log.warning(
            "Left out, as the patient or structure does not count in this evaluation: %s.", name_some(strangers)
        )
