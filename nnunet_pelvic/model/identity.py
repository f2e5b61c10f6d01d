"""Which model drew a contour."""

import datetime

from nnunet_pelvic.schema import Table


class Identity(Table):
    """It is in every structure set, ``quality.json``, node record and report.

    Attributes:
        date: The day on which its training ended, in UTC.
        digest: Of the weights of the folds in use. A folder and its package have the same.
        precision: What a run computed in, such as "int8"; "int8+float32" if two stages differ; None if not run.
    """

    name: str
    date: datetime.date
    digest: str
    folds: tuple[str, ...]
    precision: str | None = None

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.name, self.date.isoformat(), self.digest, self.precision]))
