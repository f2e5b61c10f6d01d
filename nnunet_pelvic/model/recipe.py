"""How a model is trained: a protocol's recipe, with all that it leaves out filled in for a network and a size."""

from typing import Any, Literal

from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.recipe import Mirror, Network, Optimiser, Recipe

Size = Literal["full", "paper", "small"]

PLANS_VERSION = 2
SMALL_FEATURES = (16, 32, 64, 128)
SMALL_EPOCHS = 8
DECAY_POWER = 0.9


class ResolvedRecipe(Table):
    """The keys mean what a protocol's do. Spacing, patch, batch and intensities depend on the data: see the plans."""

    network: Network
    features: tuple[int, ...]
    shuffle_attention: bool
    deep_supervision: bool
    structure_masks: bool
    output_bias: bool
    frozen_norm_share: float
    loss: Literal["dice-entropy", "weighted-entropy"]
    optimiser: Optimiser
    adam_decay: float
    rate_decay: Literal["polynomial", "second-half"]
    entropy_weight: float
    learning_rate: float
    epochs: int
    steps_per_epoch: int
    foreground_share: float
    deformed_share: float
    rotation_degrees: float
    tilt_degrees: float
    scale: tuple[float, float]
    gamma: tuple[float, float]
    noise_hu: float
    elastic_mm: float
    mirror: tuple[Mirror, ...]
    swap_sides: bool

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def rate_share(self, progress: float) -> float:
        """The share of the learning rate that is left when `progress`, from 0 to 1, of the run is done."""
        if self.rate_decay == "second-half":
            return min(1.0, 2 * (1 - progress))
        return (1 - progress) ** DECAY_POWER


_BOTH_PAPERS: dict[str, Any] = {
    "foreground_share": 0.8,
    "frozen_norm_share": 0.1,
    "optimiser": "adam",
    "entropy_weight": 1.0,
    "deformed_share": 0.2,  # nnU-Net's
    "tilt_degrees": 0.0,
    "noise_hu": 0.0,
    "mirror": (),
    "swap_sides": False,
}
PAPERS: dict[Network, dict[str, Any]] = {
    "pelvic-unet": {
        **_BOTH_PAPERS,
        "features": (32, 64, 128, 256, 320, 320),
        "deep_supervision": True,
        "loss": "dice-entropy",
        "adam_decay": 0.0,
        "rate_decay": "polynomial",
        "learning_rate": 0.01,
        "epochs": 1000,
        "rotation_degrees": 15.0,
        "scale": (0.85, 1.25),
        "gamma": (0.7, 1.5),
        "elastic_mm": 0.0,
    },
    "resunet3d": {
        **_BOTH_PAPERS,
        "features": (64, 128, 256, 512, 512),
        "deep_supervision": False,
        "loss": "weighted-entropy",
        "adam_decay": 5e-4,
        "rate_decay": "second-half",
        "learning_rate": 0.002,
        "epochs": 300,
        "rotation_degrees": 0.0,
        "scale": (1.0, 1.0),
        "gamma": (1.0, 1.0),
        "elastic_mm": 4.0,
    },
}
# nnU-Net's own networks are trained as the first paper's is.
PAPERS["nnunet-plain"] = PAPERS["nnunet-residual"] = PAPERS["pelvic-unet"]
_VERSION_1_SMALL: dict[Network, dict[str, Any]] = {
    network: {} if network == "resunet3d" else {"optimiser": "muon", "entropy_weight": 10.0, "swap_sides": True}
    for network in PAPERS
}
# Deforming more patches, or by more, costs accuracy on patients who lie as usual.
_ROBUSTNESS = {"deformed_share": 0.3, "rotation_degrees": 15.0, "tilt_degrees": 12.0, "noise_hu": 70.0}
IMPROVEMENTS = {network: keys | _ROBUSTNESS for network, keys in _VERSION_1_SMALL.items()}


def resolve(recipe: Recipe, size: Size, plans_version: int = PLANS_VERSION) -> ResolvedRecipe:
    """What the protocol states is kept, except that the small size limits the network's width and the run's length.

    Plans keep the recipe of their format version, so a fold that an earlier release began ends as it would have.
    """
    for_size = recipe if (size, plans_version) == ("small", 1) else recipe.at(size)
    stated = for_size.model_dump(include=set(ResolvedRecipe.model_fields), exclude_none=True)
    paper = PAPERS[recipe.network]
    if size == "paper":
        values = paper | stated
    elif plans_version == 1:
        values = paper | _VERSION_1_SMALL[recipe.network] | stated
        values |= {"mirror": (), "output_bias": True, "frozen_norm_share": values["frozen_norm_share"] or 0.1}
    else:
        values = paper | IMPROVEMENTS[recipe.network] | stated
    if size == "small":
        values["features"] = min(SMALL_FEATURES, values["features"])
        values["epochs"] = min(SMALL_EPOCHS, values["epochs"])
    return ResolvedRecipe(**values)
