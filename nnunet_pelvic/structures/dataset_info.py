"""Our part of nnU-Net's ``dataset.json``, which nnU-Net copies into models and predictions."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from nnunet_pelvic import paths
from nnunet_pelvic.case import Sex
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.schema import Table, describe
from nnunet_pelvic.structures.protocol import Protocol

KEY = "nnunet_pelvic"


class CaseInfo(Table):
    """What the labels of one case cannot say themselves. It holds no patient identifier.

    Attributes:
        unknown: Structures that were not contoured or are doubted, and unions that have such a part and no contour
            of their own.
        absent: Structures that the scan does not hold. They are background everywhere.
        skipped: For each structure, the slices of the case's image on which it was not drawn, although it goes on.
        scan: The digest of the CT, which identifies nobody. Format 1 lacks it.
        sex, position: The patient's sex and DICOM's Patient Position, if known.
    """

    unknown: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    skipped: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    scan: str | None = None
    sex: Sex | None = None
    position: str | None = None

    def without(self, names: Collection[str]) -> Self:
        """The same, for a protocol that lacks these structures."""
        unknown = tuple(name for name in self.unknown if name not in names)
        absent = tuple(name for name in self.absent if name not in names)
        skipped = {name: slices for name, slices in self.skipped.items() if name not in names}
        return self.model_copy(update={"unknown": unknown, "absent": absent, "skipped": skipped})


class DatasetInfo(Table):
    """Attributes:
    digest: Changes whenever a case, a split or the protocol does, so that stale derived data can be told.
    codes: For each label value, from 0, the structures that such a voxel belongs to.
    cases: The training cases, by pseudonym.
    held_out: The test cases, by pseudonym. Format 1 lacks them.
    """

    format_version: Literal[1, 2] = 2
    digest: str
    protocol: Protocol
    codes: tuple[tuple[str, ...], ...]
    cases: dict[str, CaseInfo]
    held_out: dict[str, CaseInfo] = Field(default_factory=dict)

    @property
    def scans(self) -> tuple[str, ...]:
        """The digests of the training scans. Format 1 has none."""
        return tuple(sorted({case.scan for case in self.cases.values() if case.scan}))

    @classmethod
    def from_dataset_json(cls, dataset_json: Mapping[str, Any], where: object = "dataset.json") -> Self:
        if KEY not in dataset_json:
            raise InputError(f"{where} holds no protocol. Make the dataset with `nnunet-pelvic convert`.")
        try:
            return cls.model_validate(dataset_json[KEY])
        except ValidationError as error:
            raise InputError(
                f"{where} is damaged or comes from a newer release ({describe(error, cls, dataset_json[KEY])}). "
                "Upgrade nnunet-pelvic, or restore the file."
            ) from error

    def region(self, name: str) -> list[int]:
        """The label values that belong to a structure."""
        return [code for code, members in enumerate(self.codes) if name in members]

    def to_dataset_json(self) -> dict[str, Any]:
        regions = {name: self.region(name) for name in self.protocol.names}
        # nnU-Net trains with softmax unless some region lists two values; repeating one keeps the sigmoid outputs.
        labels = {name: codes * 2 if len(codes) == 1 else codes for name, codes in regions.items()}
        own = self.model_dump(mode="json", exclude_none=True)
        if self.format_version == 1:  # as it was written, so that its copies in models still equal it
            del own["held_out"]
            own["cases"] = {name: _format_1(case) for name, case in own["cases"].items()}
        return {
            "channel_names": {"0": "CT"},
            "labels": {"background": 0, **labels},
            "regions_class_order": [min(codes, key=lambda c: len(self.codes[c])) for codes in regions.values()],
            "numTraining": len(self.cases),
            "file_ending": ".nii.gz",
            # Without this list, nnU-Net starts twelve processes each time it looks for the files.
            "dataset": {
                case: {"images": [paths.image_file(case)], "label": paths.label_file(case)} for case in self.cases
            },
            "overwrite_image_reader_writer": "PelvicIO",
            KEY: own,
        }


def _format_1(case: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in case.items() if key in ("unknown", "position")}
