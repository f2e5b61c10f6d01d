import pytest

from nnunet_pelvic.model.recipe import resolve
from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol
from nnunet_pelvic.structures.recipe import Recipe

# The [recipe] table of the protocol `pelvis` in datasets and models of format 1.
STORED = Recipe(
    spacing_mm=(3, 1, 1), patch=(80, 160, 160), features=(32, 64, 128, 256, 320, 320), batch_size=2,
    clip_percentiles=(5, 95), output_bias=False, frozen_norm_share=0, foreground_share=0.33, learning_rate=0.01,
    epochs=1000, rotation_degrees=15, scale=(0.85, 1.25), gamma=(0.7, 1.5), mirror=("superior-inferior", "left-right"),
)  # fmt: skip


@pytest.mark.parametrize("name", built_in_protocols())
def test_small_differs_from_full_only_in_size_and_length(name):
    full, small = (resolve(load_protocol(name).recipe, size).model_dump() for size in ("full", "small"))
    assert {key for key in full if full[key] != small[key]} == {"features", "epochs"}


@pytest.mark.parametrize("recipe", [load_protocol("pelvis").recipe, STORED], ids=["built in", "stored"])
def test_the_size_paper_is_the_first_papers(recipe):
    expected = {
        "optimiser": "adam",
        "learning_rate": 0.01,
        "entropy_weight": 1,
        "output_bias": False,
        "rotation_degrees": 15,
        "tilt_degrees": 0,
        "noise_hu": 0,
        "scale": (0.85, 1.25),
        "gamma": (0.7, 1.5),
        "mirror": ("superior-inferior", "left-right"),
    }
    assert resolve(recipe, "paper").model_dump(include=set(expected)) == expected


def test_a_stored_copy_of_pelvis_gets_the_default_recipe_too():
    assert resolve(STORED, "full") == resolve(load_protocol("pelvis").recipe, "full")
    assert STORED.at("full").clip_percentiles is None


def test_what_a_protocol_states_holds_at_every_size():
    recipe = Recipe(noise_hu=5, optimiser="adam", paper={"noise_hu": 9})
    resolved = [resolve(recipe, size) for size in ("full", "small", "paper")]
    assert [one.noise_hu for one in resolved] == [5, 5, 9]
    assert {one.optimiser for one in resolved} == {"adam"}


def test_small_plans_of_format_1_keep_their_recipe():
    expected = {
        "optimiser": "muon",
        "entropy_weight": 10,
        "foreground_share": 0.33,
        "frozen_norm_share": 0.1,
        "output_bias": True,
        "mirror": (),
        "deformed_share": 0.2,
        "tilt_degrees": 0,
        "noise_hu": 0,
    }
    assert resolve(STORED, "small", plans_version=1).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(("network", "shares"), [("pelvic-unet", [1, 0.536, 0.287]), ("resunet3d", [1, 1, 0.5])])
def test_each_papers_learning_rate_decays_as_it_says(network, shares):
    recipe = resolve(Recipe(network=network), "paper")
    assert [recipe.rate_share(progress) for progress in (0, 0.5, 0.75)] == pytest.approx(shares, abs=1e-3)
