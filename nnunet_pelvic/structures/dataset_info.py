"""Our part of nnU-Net's ``dataset.json``, which nnU-Net copies into models and predictions."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import ValidationError

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.protocol import Protocol

KEY = "nnunet_pelvic"


class CaseInfo(Table):
    """What the labels of one training case cannot say themselves. It holds no patient identifier.

    Attributes:
        unknown: Structures that were not contoured, and unions that have a part missing and no contour of their own.
        position: DICOM's Patient Position, if known.
    """

    unknown: tuple[str, ...] = ()
    position: str | None = None


class DatasetInfo(Table):
    """Attributes:
    digest: Changes whenever a case, a split or the protocol does, so that stale derived data can be told.
    codes: For each label value, from 0, the structures that such a voxel belongs to.
    cases: The training cases, by pseudonym.
    """

    format_version: Literal[1] = 1
    digest: str
    protocol: Protocol
    codes: tuple[tuple[str, ...], ...]
    cases: dict[str, CaseInfo]

    @classmethod
    def from_dataset_json(cls, dataset_json: Mapping[str, Any], where: object = "dataset.json") -> Self:
        if KEY not in dataset_json:
            raise InputError(f"{where} holds no protocol. Make the dataset with `nnunet-pelvic convert`.")
        try:
            return cls.model_validate(dataset_json[KEY])
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"]))
            raise InputError(
                f"{where} is damaged or comes from a newer release ({field}: {problem['msg']}). "
                "Upgrade nnunet-pelvic, or restore the file."
            ) from error

    def region(self, name: str) -> list[int]:
        """The label values that belong to a structure."""
        return [code for code, members in enumerate(self.codes) if name in members]

    def to_dataset_json(self) -> dict[str, Any]:
        regions = {name: self.region(name) for name in self.protocol.names}
        # nnU-Net trains with softmax unless some region lists two values; repeating one keeps the sigmoid outputs.
        labels = {name: codes * 2 if len(codes) == 1 else codes for name, codes in regions.items()}
        return {
            "channel_names": {"0": "CT"},
            "labels": {"background": 0, **labels},
            "regions_class_order": [min(codes, key=lambda c: len(self.codes[c])) for codes in regions.values()],
            "numTraining": len(self.cases),
            "file_ending": ".nii.gz",
            # Without this list, nnU-Net starts twelve processes each time it looks for the files.
            "dataset": {
                case: {"images": [f"imagesTr/{case}_0000.nii.gz"], "label": f"labelsTr/{case}.nii.gz"}
                for case in self.cases
            },
            "overwrite_image_reader_writer": "PelvicIO",
            KEY: self.model_dump(mode="json", exclude_none=True),
        }
