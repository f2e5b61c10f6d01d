"""Keeping patients' names out of pages. People type them into ROI names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from pydicom import dcmread

from nnunet_pelvic.cohort.source import CaseSource
from nnunet_pelvic.dicom.elements import reading
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.pairing import Pair
from nnunet_pelvic.structures.names import organ_named, plain, words
from nnunet_pelvic.structures.protocol import Protocol

IDENTIFYING = ("PatientName", "PatientID", "OtherPatientNames", "OtherPatientIDs", "PatientBirthName")
LONG_WORD = 4  # letters, from which a name is recognised even inside a word
# How names are typed without their own letters: spelt out, or with the nearest one.
SPELT_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa", "æ": "ae", "þ": "th", "đ": "dj"})
NEAREST = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th"})
_PLANNING_AID = re.compile(r"([cgip]tv[a-z]?|bolus|couch(surface|interior)?)\d{0,4}(gy)?")


class Redactor:
    """Takes the patients' names, IDs and folder names out of a text."""

    def __init__(self, pairs: Sequence[Pair], protocol: Protocol | None) -> None:
        self._protocol_names = {spec.name for spec in protocol.structures} if protocol else set()
        names = [pair.reference.name for pair in pairs]
        parts = Counter(part for name in names for part in set(words(name)))
        texts = {*names, *(pair.reference.patient_key for pair in pairs)}
        texts |= {part for part, count in parts.items() if count == 1 and part.isalpha() and len(part) >= LONG_WORD}
        texts = {text for text in texts if len(text) >= 3 or not text.isascii()}
        for source in {source for pair in pairs for source in (pair.reference, *pair.predictions.values())}:
            texts.update(text for text in _identifiers(source) if len(text) > 1 or not text.isascii())
        folded = {unicodedata.normalize("NFC", text).casefold() for text in texts}
        texts |= {text.translate(letters) for text in folded for letters in (SPELT_OUT, NEAREST)}
        self._telling = {plain(text) for text in texts if not organ_named(text)} - {""}
        self._anywhere = [word for word in self._telling if len(word) >= LONG_WORD or not word.isascii()]

    def __call__(self, text: str) -> str:
        if organ_named(text) or text in self._protocol_names:
            return text
        blanked = re.sub(
            r"[^\W_]+", lambda run: "…" if self._tells(run[0]) else run[0], unicodedata.normalize("NFC", text)
        )
        return "…" if self._tells(blanked) else blanked  # an ID may run across punctuation

    def _tells(self, text: str) -> bool:
        folded = plain(text)
        pieces = {folded, *words(text), *re.findall(r"\d+|\D+", folded)}
        return not self._telling.isdisjoint(pieces) or any(word in folded for word in self._anywhere)

    def is_impersonal(self, roi: str) -> bool:
        """Whether it is a name that clinics share. Any other may hold a surname that an anonymised file has lost."""
        usual = organ_named(roi) or roi in self._protocol_names or _PLANNING_AID.fullmatch(plain(roi))
        return bool(usual) and self(roi) == roi


def _identifiers(source: CaseSource) -> Iterator[str]:
    """What the CT's header and the structure set call the patient, in whole and in parts."""
    headers = [source.series.header] if source.series else []
    try:
        file = source.structure_set_file()
        if file:
            with reading(file):
                headers.append(dcmread(file, force=True, specific_tags=list(IDENTIFYING)))
    except InputError:
        pass  # no ROI of this file is on the page
    for header in headers:
        for keyword in IDENTIFYING:
            yield from re.split(r"[\^=,\s\\'\[\]]+" if "ID" in keyword else r"[\W_]+", str(header.get(keyword) or ""))
