"""Keeps a patient out of the node's log and queue. Messages quote headers, and people type surnames into ROI names."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydicom import Dataset

IDENTIFIERS = (
    "PatientID", "PatientName", "OtherPatientIDs", "PatientBirthDate", "AccessionNumber", "StudyDescription",
    "SeriesDescription",
)  # fmt: skip
UID = r"\d+(\.\d+){4,}"
ANYWHERE, ALONE = "(?i:{})", r"(?<![^\W_]){}(?![^\W_])"
LONG_NAME = 4  # letters, from which a name is recognised in any case, and even inside a word


def anonymous(message: str, header: Dataset) -> str:
    """`message` without the patient's details or any UID."""
    values = [str(header.get(keyword) or "").strip() for keyword in IDENTIFIERS]
    names = re.split(r"[\^=,\s-]+", str(header.get("PatientName") or ""))
    words = sorted(filter(None, {*values, *names}), key=len, reverse=True)
    anywhere = {name for name in names if len(name) >= LONG_NAME}
    patterns = [(ANYWHERE if word in anywhere else ALONE).format(re.escape(word)) for word in words]
    return re.sub("|".join([UID, *patterns]), "***", message)


@contextmanager
def anonymous_log(header: Dataset) -> Iterator[None]:
    """While the block runs, what the readers and `contour` log is `anonymous`."""

    def redact(record: logging.LogRecord) -> bool:
        record.msg = anonymous(record.getMessage(), header)
        record.args = ()
        return True

    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("nnunet_pelvic.")]
    with ExitStack() as stack:
        for logger in (logging.getLogger(name) for name in names if not name.startswith("nnunet_pelvic.service")):
            logger.addFilter(redact)
            stack.callback(logger.removeFilter, redact)
        yield
