"""A trained model, from nnU-Net's folder or from a package. Opening a package needs no torch."""

import datetime
import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, field_serializer

from nnunet_pelvic.errors import needs_whole_program
from nnunet_pelvic.geometry.grid import Shape, shape3
from nnunet_pelvic.model.calibration import Calibration
from nnunet_pelvic.model.compiled import CompiledEnsemble, Graph, is_available, on_this_processor
from nnunet_pelvic.model.ensemble import Ensemble
from nnunet_pelvic.model.identity import Identity
from nnunet_pelvic.model.plans import Configuration, Plans
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.provenance import Provenance
from nnunet_pelvic.model.short_cuts import NO_SHORT_CUTS, Precision, Proof, ShortCuts
from nnunet_pelvic.model.weights import joined_digest
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec

Shelf = tuple[Path, ...]  # where a compiled form is looked for, and written, in order

SCOUT = "scout"  # the stage that only finds where to look
HEAVY_WORK = 2e8  # a tile's voxels times the square of the first level's width; a tenth of the paper's network


class StageInfo(Table):
    """Attributes:
    plans: With the configuration that was trained, complete, as the only one.
    skill: Mean Dice on patches when training ended; 0 if unknown.
    digest: Of the folds' weights.
    date: The day on which the last fold ended, in UTC.
    held_out: Each structure's mean DSC on the patients that the folds did not train on.
    held_out_cases: How many those were.
    classes: For a part of TotalSegmentator, the name of each output after the background.
    """

    plans: Plans
    trainer: str
    folds: tuple[str, ...]
    skill: float = 0.0
    digest: str
    date: datetime.date
    held_out: dict[str, float] = Field(default_factory=dict)
    held_out_cases: int = 0
    classes: tuple[str, ...] = ()

    @field_serializer("plans")
    def _as_nnunet_takes_them(self, plans: Plans) -> dict[str, Any]:
        return plans.to_dict()

    @cached_property
    def configuration(self) -> Configuration:
        return self.plans.configuration(next(iter(self.plans.configurations)))

    @property
    def is_ours(self) -> bool:
        return self.configuration.architecture.is_ours

    @property
    def is_flat(self) -> bool:
        """Whether its networks see one slice at a time."""
        return len(self.configuration.patch_size) == 2

    @property
    def patch(self) -> Shape:
        """On the image's axes."""
        return self._on_image_axes(self.configuration.patch_size)

    @property
    def tile_step(self) -> Shape:
        """What the edges of a tile must be multiples of."""
        return self._on_image_axes(np.prod(self.configuration.architecture.arch_kwargs["strides"], axis=0))

    def _on_image_axes(self, sizes: Any) -> Shape:
        return shape3(np.take([1, *sizes][-3:], self.plans.transpose_backward))

    @property
    def width(self) -> int:
        """The features of the first level."""
        return self.configuration.architecture.arch_kwargs["features_per_stage"][0]

    @property
    def is_heavy(self) -> bool:
        """Whether its networks take long enough to gain from fewer bits."""
        return math.prod(self.patch) * self.width**2 >= HEAVY_WORK


@dataclass(frozen=True)
class Compiled:
    """A stage's form for the CPU. `graph` reads one fold's."""

    graph: Callable[[int], Graph]
    precision: Precision


@dataclass(eq=False)
class Stage:
    """The folds of one configuration.

    Attributes:
        networks: Builds a new torch network for each fold.
    """

    info: StageInfo
    networks: Callable[[], list[Any]]
    compiled: Compiled | None = None
    _loaded: dict[tuple[str | None, bool], tuple[Ensemble, Precision]] = field(default_factory=dict, init=False)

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
        info = self.info
        if self.compiled and not exact and is_available() and runs_on_cpu(device):
            precision = on_this_processor(self.compiled.precision)
            return CompiledEnsemble(self.compiled.graph, len(info.folds), info.patch, precision), precision
        require_torch("--exact, a GPU, or a package that was made without OpenVINO")
        from nnunet_pelvic.model.torch_backend import TorchEnsemble, choose_device, for_prediction

        chosen = choose_device(device)
        networks = [for_prediction(network) if info.is_ours else network for network in self.networks()]
        ensemble = TorchEnsemble(networks, info.configuration.patch_size, info.plans.transpose_forward, chosen)
        return ensemble, "float16" if chosen.type == "cuda" else "float32"


def runs_on_cpu(device: str | None) -> bool:
    """Without spending seconds on importing torch, unless there may be a GPU."""
    if device == "cpu" or (device is None and not (shutil.which("nvidia-smi") and has_torch())):
        return True
    require_torch(f"--device {device}")
    from nnunet_pelvic.model.torch_backend import choose_device

    return choose_device(device).type == "cpu"


def has_torch() -> bool:
    return find_spec("torch") is not None


def require_torch(purpose: str) -> None:
    if not has_torch():
        raise needs_whole_program(f"torch for {purpose}")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Attributes:
    fine: The second stage of adaptive spatial resolution.
    profile: None for a model that one of nnU-Net's own trainers made.
    island_gains: The DSC that removing islands gained on held-out patients, summed, by structure.
    notes: What a user must be told of its folds: those that are missing, or were left out.
    calibration: None if too few held-out patients were scored.
    parts: For TotalSegmentator, its networks other than `coarse`.
    orientation: How the training images of another project's model were stored, if its package says so.
    checked_short_cuts, proof: None until the model has been compiled.
    shelf: Empty for a package.
    """

    dataset_json: dict[str, Any]
    coarse: Stage
    fine: Stage | None = None
    profile: Profile | None = None
    island_gains: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    calibration: Calibration | None = None
    parts: Mapping[str, Stage] = field(default_factory=dict)
    orientation: str | None = None
    checked_short_cuts: ShortCuts | None = None
    proof: Proof | None = None
    shelf: Shelf = ()

    def __repr__(self) -> str:
        return f"Model({self.identity})"

    @property
    def stages(self) -> dict[str, Stage]:
        return {"coarse": self.coarse, **({"fine": self.fine} if self.fine else {}), **self.parts}

    def with_stages(self, stages: Mapping[str, Stage]) -> Self:
        parts = {name: stage for name, stage in stages.items() if name not in ("coarse", "fine")}
        return replace(self, coarse=stages["coarse"], fine=stages.get("fine"), parts=parts)

    @property
    def is_heavy(self) -> bool:
        return any(stage.info.is_heavy for stage in self.stages.values())

    @property
    def needs_calibration(self) -> bool:
        """Whether its INT8 form needs patients of its own, besides those that it is checked on."""
        return self.is_heavy and not self.coarse.info.configuration.architecture.has_instance_norm

    @property
    def is_totalsegmentator(self) -> bool:
        return bool(self.coarse.info.classes)

    @property
    def short_cuts(self) -> ShortCuts:
        """Until they are checked, tiles keep their planned size and every fold is run."""
        return self.checked_short_cuts or (ShortCuts(tiles="planned") if self.coarse.info.is_ours else NO_SHORT_CUTS)

    @property
    def name(self) -> str:
        return self.dataset_json["name"] if self.is_totalsegmentator else self.coarse.info.plans.dataset_name

    @cached_property
    def identity(self) -> Identity:
        plans = self.coarse.info.plans
        return Identity(
            name=self.name if self.is_totalsegmentator else f"{self.name} {plans.plans_name}",
            date=max(stage.info.date for stage in self.stages.values()),
            digest=joined_digest(stage.info.digest for stage in self.stages.values()),
            folds=self.coarse.info.folds,
        )

    def identity_on(self, device: str | None = None, *, exact: bool = False) -> Identity:
        """`identity`, with the precision of a run with these settings. It loads the networks as that run does."""
        precisions = dict.fromkeys(
            stage.precision(device, exact=exact) for name, stage in self.stages.items() if name != SCOUT
        )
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
        return Protocol.model_construct(name=self.name, structures=specs)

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
