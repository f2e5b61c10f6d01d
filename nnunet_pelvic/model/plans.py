"""nnU-Net's plans, typed. They go back to nnU-Net just as they came, with the keys that only it or a user knows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, JsonValue, ValidationError

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.recipe import PLANS_VERSION, Size
from nnunet_pelvic.networks.architecture import CLASSES
from nnunet_pelvic.preprocessing import Intensities, PlansPart, Sampling
from nnunet_pelvic.schema import describe
from nnunet_pelvic.structures.dataset_info import KEY

CONFIGURATION = "3d_fullres"
PLANS_FILE = "plans.json"


class Architecture(PlansPart):
    network_class_name: str
    arch_kwargs: dict[str, Any]
    requires_import: tuple[str, ...] = Field((), alias="_kw_requires_import")

    @property
    def is_ours(self) -> bool:
        return self.network_class_name in CLASSES.values()

    @property
    def has_instance_norm(self) -> bool:
        """Its result then depends far more on a tile's size than that of shuffle attention does."""
        return "InstanceNorm" in str(self.arch_kwargs.get("norm_op"))


class Configuration(Sampling):
    """One configuration, with all that it inherits. Sizes are on the network's axes; a 2D one has two."""

    data_identifier: str
    preprocessor_name: str
    batch_size: int
    patch_size: tuple[int, ...]
    architecture: Architecture
    resampling_fn_probabilities: str
    resampling_fn_probabilities_kwargs: dict[str, JsonValue]
    previous_stage: str | None = None


class PlansOrigin(PlansPart):
    """Our entry in the plans.

    Attributes:
        digest: That of the dataset that they were made for.
        derived_from: That of the dataset of the model that this one was fine-tuned or distilled from.
        parent: The digest of that model's weights.
        inherited_scans: The digests of the scans that it, and the models before it, trained on.
        own_scans: The digests of the training scans, for a dataset of format 1, which holds none itself.
    """

    format_version: Literal[1, 2]
    digest: str
    size: Size
    derived_from: str | None = None
    parent: str | None = None
    inherited_scans: tuple[str, ...] = ()
    own_scans: tuple[str, ...] = ()

    def with_scans_of(self, other: "PlansOrigin") -> Self:
        """No scan that either records is forgotten."""
        inherited = tuple(sorted({*self.inherited_scans, *other.inherited_scans}))
        own = self.own_scans or other.own_scans
        if (inherited, own) == (self.inherited_scans, self.own_scans):
            return self
        return self.changed(inherited_scans=inherited, own_scans=own)


class Plans(PlansPart):
    """Attributes:
    configurations: As written, which may be partial. `configuration` gives one whole and typed.
    origin: None if neither our planner nor our trainers have seen these plans.
    """

    dataset_name: str
    plans_name: str
    image_reader_writer: str
    transpose_forward: tuple[int, int, int]
    transpose_backward: tuple[int, int, int]
    foreground_intensity_properties_per_channel: dict[str, Intensities] = Field(
        validation_alias=AliasChoices(
            "foreground_intensity_properties_per_channel", "foreground_intensity_properties_by_modality"
        )
    )
    configurations: dict[str, dict[str, JsonValue]]
    label_manager: str = "LabelManager"
    origin: PlansOrigin | None = Field(None, alias="nnunet_pelvic")

    @classmethod
    def from_dict(cls, plans: Mapping[str, Any], where: object = PLANS_FILE) -> Self:
        """`where` names the file in messages."""
        # Through JSON, since nnU-Net's planners leave tuples in their plans.
        content = json.loads(json.dumps(plans))
        content.pop("continue_training", None)  # an argument of nnUNetv2_train, which it passes this way
        refuse_newer(content.get(KEY, {}), PLANS_VERSION, where)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise _unreadable(where, describe(error, cls, content)) from error

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls.from_dict(read_json(file), file)

    @property
    def intensities(self) -> Intensities:
        return self.foreground_intensity_properties_per_channel["0"]

    @property
    def ours(self) -> PlansOrigin:
        """`origin`, where there must be one."""
        if self.origin is None:
            raise InputError(f"{self.plans_name} of {self.dataset_name} are another project's plans. Plan it again.")
        return self.origin

    def configuration(self, name: str = CONFIGURATION) -> Configuration:
        entry: dict[str, JsonValue] = {}
        lineage: list[JsonValue] = [name]
        while lineage[-1] is not None:
            current = str(lineage[-1])
            if current not in self.configurations or current in lineage[:-1]:
                known = " or ".join(self.configurations)
                raise InputError(f"{self.plans_name} gives no whole configuration {current}. It has {known}.")
            entry = self.configurations[current] | entry
            lineage.append(entry.pop("inherits_from", None))
        try:
            return Configuration.model_validate(entry)
        except ValidationError as error:
            where = f"Configuration {name} of {self.plans_name}"
            raise _unreadable(where, describe(error, Configuration, entry)) from error

    def train_alike(self, other: "Plans") -> bool:
        """Whether a fold trained with these is one of `other`. Their records of scans may differ."""
        parents = {plans.origin.parent for plans in (self, other) if plans.origin} - {None}  # format 1 names none
        records = {"origin": {"parent", "inherited_scans", "own_scans"}}
        return len(parents) < 2 and self.model_dump(exclude=records) == other.model_dump(exclude=records)

    def with_configurations(self, configurations: Mapping[str, Configuration]) -> Self:
        """These plans with no other configurations than those."""
        return self.changed(configurations={name: entry.to_dict() for name, entry in configurations.items()})


def read_json(file: Path) -> dict[str, Any]:
    """One of a model's or a dataset's JSON files, which users may edit."""
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{file} is missing. Copy its folder again, whole.") from error
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON ({error}). Correct it, or copy it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} holds no JSON object. Copy it again.")
    return content


def refuse_newer(record: Mapping[str, Any], known: int, where: object) -> None:
    version = record.get("format_version")
    if isinstance(version, int) and version > known:
        raise InputError(f"{where} has format {version}, from a newer release. Upgrade nnunet-pelvic.")


def _unreadable(where: object, cause: str) -> InputError:
    return InputError(f"{where} cannot be read as plans: {cause}. Correct that, or plan again.")
