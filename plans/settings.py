"""What a recipe leaves out, for each network and size."""

from typing import Any, Literal

from nnunet_pelvic.structures.recipe import Recipe

Size = Literal["paper", "small"]

_COMMON: dict[str, Any] = {"foreground_share": 0.8, "frozen_norm_share": 0.1, "optimiser": "adam", "mirror": ()}
DEFAULTS: dict[str, dict[str, Any]] = {
    "pelvic-unet": _COMMON
    | {
        "features": (32, 64, 128, 256, 320, 320),
        "deep_supervision": True,
        "learning_rate": 0.01,
        "epochs": 1000,
        "rotation_degrees": 15.0,
        "scale": (0.85, 1.25),
        "gamma": (0.7, 1.5),
        "elastic_mm": 0.0,
    },
    "resunet3d": _COMMON
    | {
        "features": (64, 128, 256, 512, 512),
        "deep_supervision": False,
        "learning_rate": 0.002,
        "epochs": 300,
        "rotation_degrees": 0.0,
        "scale": (1.0, 1.0),
        "gamma": (1.0, 1.0),
        "elastic_mm": 4.0,
    },
}
SMALL_DEFAULTS: dict[str, dict[str, Any]] = {
    "pelvic-unet": {"optimiser": "muon", "entropy_weight": 10.0, "swap_sides": True},
    "resunet3d": {},
}
SMALL_FEATURES = (16, 32, 64, 128)
SMALL_EPOCHS = 8


def complete(recipe: Recipe, size: Size = "paper") -> Recipe:
    """Fill in all that does not depend on the data.

    The small size overrides what a few thousand steps on a CPU cannot afford.
    """
    small = SMALL_DEFAULTS[recipe.network] if size == "small" else {}
    values = DEFAULTS[recipe.network] | small | recipe.model_dump(exclude_none=True)
    if size == "small":
        values |= {
            "features": min(SMALL_FEATURES, values["features"]),
            "epochs": min(SMALL_EPOCHS, values["epochs"]),
            "batch_size": 2,
            "mirror": (),
            "output_bias": True,
            "frozen_norm_share": values["frozen_norm_share"] or _COMMON["frozen_norm_share"],
        }
    return Recipe(**values)
