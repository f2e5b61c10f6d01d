"""How a protocol's model is trained. Whatever is left as None is configured from the data, or by the size."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from nnunet_pelvic.schema import Table

Network = Literal["pelvic-unet", "resunet3d", "nnunet-plain", "nnunet-residual"]
Optimiser = Literal["adam", "muon"]
Mirror = Literal["superior-inferior", "left-right"]

_FIRST_PAPER = {
    "clip_percentiles": (5, 95),
    "output_bias": False,
    "frozen_norm_share": 0,
    "foreground_share": 0.33,
    "learning_rate": 0.01,
    "rotation_degrees": 15,
    "scale": (0.85, 1.25),
    "gamma": (0.7, 1.5),
    "mirror": ("superior-inferior", "left-right"),
}


class RecipeKeys(Table):
    """Triples are in the order superior-inferior, anterior-posterior, left-right."""

    spacing_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    patch: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    features: tuple[PositiveInt, ...] | None = Field(None, min_length=2)
    batch_size: PositiveInt | None = None
    clip_percentiles: tuple[float, float] | None = None
    window_hu: tuple[float, float] | None = None
    shuffle_attention: bool | None = None
    deep_supervision: bool | None = None
    structure_masks: bool | None = None
    output_bias: bool | None = None
    frozen_norm_share: float | None = Field(None, ge=0, lt=1)
    optimiser: Optimiser | None = None
    entropy_weight: PositiveFloat | None = None
    learning_rate: PositiveFloat | None = None
    epochs: PositiveInt | None = None
    steps_per_epoch: PositiveInt | None = None
    foreground_share: float | None = Field(None, ge=0, le=1)
    rotation_degrees: float | None = Field(None, ge=0, le=180)
    tilt_degrees: float | None = Field(None, ge=0, le=90)
    scale: tuple[PositiveFloat, PositiveFloat] | None = None
    gamma: tuple[PositiveFloat, PositiveFloat] | None = None
    noise_hu: float | None = Field(None, ge=0)
    elastic_mm: float | None = Field(None, ge=0)
    mirror: tuple[Mirror, ...] | None = None
    swap_sides: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("clip_percentiles", "window_hu", "scale", "gamma"):
            pair = getattr(self, key)
            if pair and pair[0] > pair[1]:
                raise ValueError(f"{key} must give the lower value first")
        if self.clip_percentiles and self.window_hu:
            raise ValueError("give clip_percentiles or window_hu, not both")
        if self.clip_percentiles and not 0 <= self.clip_percentiles[0] < self.clip_percentiles[1] <= 100:
            raise ValueError("clip_percentiles must be two different values from 0 to 100")
        if self.window_hu and self.window_hu[0] == self.window_hu[1]:
            raise ValueError("window_hu must be two different values")
        if self.features and any(width % 2 for width in self.features):
            raise ValueError("features must be even numbers")
        return self


class Recipe(RecipeKeys):
    """The ``[recipe]`` table.

    Attributes:
        paper: ``[recipe.paper]``, whose keys count at the size ``paper`` alone.
    """

    network: Network = "pelvic-unet"
    shuffle_attention: bool = True
    structure_masks: bool = True
    output_bias: bool = True
    steps_per_epoch: PositiveInt = 250
    paper: RecipeKeys | None = None

    def at(self, size: str) -> Self:
        """All that is stated for this size."""
        if size != "paper":
            return self._without_the_first_papers_keys()
        if self.paper is None:
            return self
        papers = self.paper.model_dump(exclude_none=True)
        if self.paper.clip_percentiles or self.paper.window_hu:  # either replaces the other
            papers = {"clip_percentiles": None, "window_hu": None} | papers
        return self.model_copy(update=papers)

    def _without_the_first_papers_keys(self) -> Self:
        """Stored copies of the protocol ``pelvis`` may hold its ``[recipe.paper]`` in ``[recipe]`` itself."""
        if any(getattr(self, key) != value for key, value in _FIRST_PAPER.items()):
            return self
        return self.model_copy(update={key: Recipe.model_fields[key].default for key in _FIRST_PAPER})


class Refinement(Table):
    """Adaptive spatial resolution: `structures` are segmented again, finely, in a region found from `landmarks`."""

    structures: tuple[str, ...] = Field(min_length=1)
    spacing_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (2.0, 1.0, 1.0)
    landmarks: tuple[str, ...] = ()
