"""What a case's CTs can tell: whether a prediction is of this patient, and whether its model trained on them."""

import filecmp
from functools import cached_property

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.absence import recorded_case
from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.notes import TRAINING_PATIENT, UNCHECKED, Note
from nnunet_pelvic.evaluation.origin import Origin
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.geometry.belonging import require_same_scan
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.volume import Volume


class Scans:
    """The CTs of one case. Pixels are read only where UIDs and recorded digests leave the question open."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair

    @cached_property
    def _reference_ct(self) -> Volume | None:
        try:
            return self.pair.reference.unchecked_ct() if self.pair.reference.has_ct else None
        except InputError:
            return None  # its contours can still be scored

    @cached_property
    def _reference_digest(self) -> str | None:
        recorded = recorded_case(self.pair.reference)
        if recorded and recorded.scan:
            return recorded.scan
        return scan_digest(self._reference_ct) if self._reference_ct else None

    def require_same_patient(self, model: str) -> None:
        """Refuse a prediction that only bears this case's name."""
        reference = self.pair.reference
        prediction = self.pair.predictions[model]
        contoured = self.pair.origins[model].scan
        if prediction is reference or _linked(reference, prediction):
            return
        if contoured and contoured == self._reference_digest:
            return
        if prediction.has_ct and self._reference_ct:
            require_same_scan(prediction.unchecked_ct(), self._reference_ct, "It")
        elif contoured and self._reference_digest:
            raise InputError(
                "It belongs to another scan: its quality.json names another CT than this patient's. "
                "Contour the reference's CT again."
            )

    def training_notes(self, model: str) -> list[Note]:
        """A note if the model trained on this scan, or if it is a model of ours and nothing can tell."""
        origin = self.pair.origins[model]
        case = self.pair.reference.name
        trained = self._trained(origin, self.pair.predictions[model])
        if trained:
            detail = f"{model}, or a model that it started from, was trained on this scan."
            return [Note(TRAINING_PATIENT, detail, case, model)]
        if trained is not None or not origin.ours:
            return []
        if origin.trained_on is not None:
            detail = "Only the CTs can tell its training patients. Give them too."
        elif origin.dataset:
            detail = "It does not record its scans. Run its `train` again, which adds them, and give it with -p."
        else:
            detail = "Nothing says what it trained on. Give its folder or package with -p."
        return [Note(UNCHECKED, detail, model=model)]

    def _trained(self, origin: Origin, prediction: CaseSource) -> bool | None:
        if origin.trained_on is not None and not origin.trained_on:
            return False
        digest = self._digest(origin, prediction) if origin.trained_on else None
        if digest and origin.trained_on:
            return digest in origin.trained_on
        if origin.dataset is None:
            return None
        # Without digests, the pseudonyms of the model's own dataset still tell.
        name = prediction.name.removesuffix(paths.CHANNEL)
        if origin.held_out:
            recorded = origin.dataset.cases.get(name)
            return recorded.scan in (origin.trained_on or ()) if recorded and recorded.scan else None
        if name in origin.dataset.cases:
            return True
        return False if recorded_case(self.pair.reference) or name in origin.dataset.held_out else None

    def _digest(self, origin: Origin, prediction: CaseSource) -> str | None:
        if origin.scan or self._reference_digest:
            return origin.scan or self._reference_digest
        return scan_digest(prediction.unchecked_ct()) if prediction.has_ct else None


def _linked(reference: CaseSource, prediction: CaseSource) -> bool:
    """Whether DICOM's UIDs, or equal files, show that they are of one scan."""
    for uid in ("series_uid", "frame_of_reference"):
        if getattr(reference, uid) and getattr(reference, uid) == getattr(prediction, uid):
            return not (reference.has_ct and prediction.has_ct) or uid == "series_uid"
    files = [getattr(source, "ct_file", None) if source.has_ct else None for source in (reference, prediction)]
    return bool(files[0] and files[1] and filecmp.cmp(files[0], files[1], shallow=False))
