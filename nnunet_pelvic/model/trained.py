"""A trained model, from nnU-Net's folder or from a package. Opening a package needs no torch."""

import datetime
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pydantic import Field, field_serializer

from nnunet_pelvic.model.calibration import Calibration
from nnunet_pelvic.model.identity import Identity
from nnunet_pelvic.model.plans import Configuration, Plans
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.provenance import Provenance
from nnunet_pelvic.model.tiling import Ensemble
from nnunet_pelvic.model.weights import joined_digest
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec

Precision = Literal["float32", "float16", "int8"]


class StageInfo(Table):
    """Attributes:
    plans: With the configuration that was trained, complete, as the only one.
    skill: Mean Dice on patches when training ended; 0 if unknown.
    digest: Of the folds' weights.
    date: The day on which the last fold ended, in UTC.
    held_out: Each structure's mean DSC on the patients that the folds did not train on.
    held_out_cases: How many those were.
    """

    plans: Plans
    trainer: str
    folds: tuple[str, ...]
    skill: float = 0.0
    digest: str
    date: datetime.date
    held_out: dict[str, float] = Field(default_factory=dict)
    held_out_cases: int = 0

    @field_serializer("plans")
    def _as_nnunet_takes_them(self, plans: Plans) -> dict[str, Any]:
        return plans.to_dict()

    @cached_property
    def configuration(self) -> Configuration:
        return self.plans.configuration(next(iter(self.plans.configurations)))

    @property
    def is_ours(self) -> bool:
        return self.configuration.architecture.is_ours


@dataclass(eq=False)
class Stage:
    """The folds of one configuration.

    Attributes:
        networks: Builds a new torch network for each fold.
        compiled: Loads their OpenVINO form, if there is one.
    """

    info: StageInfo
    networks: Callable[[], list[Any]]
    compiled: Callable[[], Ensemble] | None = None
    compiled_precision: Precision = "float32"
    _loaded: dict[tuple[str | None, bool], tuple[Ensemble, Precision]] = field(default_factory=dict)

    def ensemble(self, device: str | None = None, *, exact: bool = False) -> Ensemble:
        """Ready to run, and kept for the next patient. The compiled form serves on a CPU, unless `exact`."""
        return self._kept(device, exact)[0]

    def precision(self, device: str | None = None, *, exact: bool = False) -> Precision:
        """What `ensemble` computes in."""
        return self._kept(device, exact)[1]

    def _kept(self, device: str | None, exact: bool) -> tuple[Ensemble, Precision]:
        if (device, exact) not in self._loaded:
            self._loaded[device, exact] = self._load(device, exact)
        return self._loaded[device, exact]

    def _load(self, device: str | None, exact: bool) -> tuple[Ensemble, Precision]:
        compiled = None if exact else self.compiled
        surely_cpu = device == "cpu" or (device is None and not shutil.which("nvidia-smi"))
        if compiled and surely_cpu:  # without spending seconds on importing torch
            return compiled(), self.compiled_precision
        from nnunet_pelvic.model.torch_backend import TorchEnsemble, choose_device, for_prediction

        chosen = choose_device(device)
        if compiled and chosen.type == "cpu":
            return compiled(), self.compiled_precision
        networks = [for_prediction(network) if self.info.is_ours else network for network in self.networks()]
        patch = self.info.configuration.patch_size
        ensemble = TorchEnsemble(networks, patch, self.info.plans.transpose_forward, chosen)
        return ensemble, "float16" if chosen.type == "cuda" else "float32"


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Attributes:
    fine: The second stage of adaptive spatial resolution.
    profile: None for a model that one of nnU-Net's own trainers made.
    island_gains: The DSC that removing islands gained on held-out patients, summed, by structure.
    notes: What a user must be told of its folds: those that are missing, or were left out.
    calibration: None if too few held-out patients were scored.
    """

    dataset_json: dict[str, Any]
    coarse: Stage
    fine: Stage | None = None
    profile: Profile | None = None
    island_gains: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    calibration: Calibration | None = None

    def __repr__(self) -> str:
        return f"Model({self.identity})"

    @property
    def stages(self) -> dict[str, Stage]:
        return {"coarse": self.coarse, "fine": self.fine} if self.fine else {"coarse": self.coarse}

    @cached_property
    def identity(self) -> Identity:
        plans = self.coarse.info.plans
        return Identity(
            name=f"{plans.dataset_name} {plans.plans_name}",
            date=max(stage.info.date for stage in self.stages.values()),
            digest=joined_digest(stage.info.digest for stage in self.stages.values()),
            folds=self.coarse.info.folds,
        )

    def identity_on(self, device: str | None = None, *, exact: bool = False) -> Identity:
        """`identity`, with the precision of a run with these settings. It loads the networks as that run does."""
        precisions = dict.fromkeys(stage.precision(device, exact=exact) for stage in self.stages.values())
        return self.identity.model_copy(update={"precision": "+".join(precisions)})

    @cached_property
    def trained_on(self) -> frozenset[str]:
        """The digests of the scans that it, or a model that it came from, trained on. Empty if it does not say."""
        return Provenance.of(self.dataset_json, self.coarse.info.plans).trained_on

    @cached_property
    def protocol(self) -> Protocol:
        if KEY in self.dataset_json:
            return DatasetInfo.from_dataset_json(self.dataset_json).protocol
        names = [name for name, value in self._labels.items() if value not in (0, [0])]
        # Another project's names need not follow a protocol's rules; they are shortened when they are written.
        specs = tuple(StructureSpec.model_construct(name=name) for name in names)
        return Protocol.model_construct(name=self.coarse.info.plans.dataset_name, structures=specs)

    @property
    def _labels(self) -> dict[str, Any]:
        return {name: value for name, value in self.dataset_json["labels"].items() if name != "ignore"}

    @property
    def softmax_outputs(self) -> list[int] | None:
        """Each structure's output if the outputs compete, the background among them; None if they are independent."""
        if any(isinstance(value, list) and len(value) > 1 for value in self._labels.values()):
            return None
        values = [int(value[0] if isinstance(value, list) else value) for value in self._labels.values()]
        return [sorted(set(values)).index(value) for value in values if value]

    def removes_islands(self, name: str) -> bool:
        seen = self.profile.structures.get(name) if self.profile else None
        return bool(seen and seen.one_piece and self.island_gains.get(name, 0) >= 0)
