"""A trained model, from nnU-Net's folder or from a package. Opening a package needs no torch."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.tiling import Ensemble
from nnunet_pelvic.networks.architecture import CLASSES
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec


class StageInfo(Table):
    """Attributes:
    plans: nnU-Net's plans, with the configuration that was trained, complete, as the only one.
    skill: Mean Dice on patches when training ended; 0 if unknown.
    """

    plans: dict[str, Any]
    trainer: str
    folds: tuple[str, ...]
    skill: float = 0.0

    @property
    def configuration(self) -> dict[str, Any]:
        return next(iter(self.plans["configurations"].values()))

    @property
    def is_ours(self) -> bool:
        return self.configuration["architecture"]["network_class_name"] in CLASSES.values()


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
    _ensembles: dict[tuple[str | None, bool], Ensemble] = field(default_factory=dict)

    def ensemble(self, device: str | None = None, *, exact: bool = False) -> Ensemble:
        """Ready to run, and kept for the next patient. The compiled form serves on a CPU, unless `exact`."""
        if (device, exact) not in self._ensembles:
            self._ensembles[device, exact] = self._load(device, exact)
        return self._ensembles[device, exact]

    def _load(self, device: str | None, exact: bool) -> Ensemble:
        compiled = None if exact else self.compiled
        if compiled and device is None and not shutil.which("nvidia-smi"):
            return compiled()  # without spending seconds on importing torch to learn that there is no GPU
        from nnunet_pelvic.model.torch_backend import TorchEnsemble, choose_device, for_prediction

        chosen = choose_device(device)
        if compiled and chosen.type == "cpu":
            return compiled()
        networks = [for_prediction(network) if self.info.is_ours else network for network in self.networks()]
        return TorchEnsemble(
            networks, self.info.configuration["patch_size"], self.info.plans["transpose_forward"], chosen
        )


@dataclass(frozen=True, eq=False)
class Model:
    """Attributes:
    fine: The second stage of adaptive spatial resolution.
    profile: None for a model that one of nnU-Net's own trainers made.
    island_gains: The DSC that removing islands gained on held-out patients, summed, by structure.
    """

    dataset_json: dict[str, Any]
    coarse: Stage
    fine: Stage | None = None
    profile: Profile | None = None
    island_gains: dict[str, float] = field(default_factory=dict)

    @cached_property
    def protocol(self) -> Protocol:
        if KEY in self.dataset_json:
            return DatasetInfo.from_dataset_json(self.dataset_json).protocol
        names = [name for name, value in self._labels.items() if value not in (0, [0])]
        # Another project's names need not follow a protocol's rules; they are shortened when they are written.
        specs = tuple(StructureSpec.model_construct(name=name) for name in names)
        return Protocol.model_construct(name=self.coarse.info.plans["dataset_name"], structures=specs)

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
