import math

import numpy as np
import pytest
import torch

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.model.recipe import resolve
from nnunet_pelvic.preprocessing import Intensities
from nnunet_pelvic.structures.annotation import annotated_ranges
from nnunet_pelvic.structures.codes import code_table
from nnunet_pelvic.structures.dataset_info import CaseInfo, DatasetInfo
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.recipe import Recipe
from nnunet_pelvic.trainers.data.augmentation import Appearance
from nnunet_pelvic.trainers.data.cases import TrainingCase
from nnunet_pelvic.trainers.data.patches import Patches
from tests.toy import toy_protocol

STRUCTURES = [spec.model_dump() for spec in toy_protocol().structures]
PROTOCOL = toy_protocol(structures=[spec | {"extend": False} for spec in STRUCTURES])
WINDOW = Intensities(mean=0, std=100, percentile_00_5=-200, percentile_99_5=300, tail_slope=0.25)
INFO = DatasetInfo(digest="", protocol=PROTOCOL, codes=code_table(PROTOCOL), cases={})
EXTENDED = INFO.model_copy(update={"protocol": toy_protocol()})
GRID = Grid((12, 16, 20), (3.0, 2.0, 2.0))
LEFT, RIGHT, BALLS, TUBE = range(4)


def only(**keys):
    """A recipe with no other augmentation than this."""
    nothing = {"rotation_degrees": 0, "scale": (1, 1), "gamma": (1, 1), "foreground_share": 0}
    return resolve(Recipe(**nothing | keys), "paper")


def stream(
    folder, *, bottom=3, top=6, unknown=(), recipe=None, case=None, info=INFO, patch=GRID.shape, forward=(0, 1, 2)
):
    """The image holds each voxel's code + 1, so that it shows where the labels must be."""
    codes, body = np.zeros(GRID.shape, np.uint8), np.zeros(GRID.shape, bool)
    body[:, 2:14, 2:18] = True
    codes[2:6, 4:8, 12:16] = INFO.codes.index(("Ball_L", "Balls"))
    codes[bottom : top + 1, 9:13, 6:12] = INFO.codes.index(("Tube",))
    case = TrainingCase.write(
        folder / "case",
        Volume(codes + 1.0, GRID),
        codes,
        Mask.from_array(body, GRID),
        info,
        case or CaseInfo(unknown=unknown),
    )
    return Patches(
        [case],
        info,
        recipe or only(),
        intensities=WINDOW,
        names=PROTOCOL.names,
        patch=np.take(patch, forward),
        spacing=np.take(GRID.spacing, forward),
        batch_size=1,
        device=torch.device("cpu"),
        forward=forward,
        seed=0,
    ), body


def test_only_the_body_beyond_an_open_end_leaves_that_structures_loss(tmp_path):
    patches, body = stream(tmp_path)
    mask = next(patches)["mask"][0].numpy()
    assert np.array_equal(~mask[TUBE], body & (np.arange(12) > 6)[:, None, None])
    assert mask[[LEFT, RIGHT, BALLS]].all()


def test_a_structure_that_was_not_contoured_is_supervised_in_air_and_its_union_in_the_known_part(tmp_path):
    patches, body = stream(tmp_path, unknown=("Ball_R", "Balls"))
    batch = next(patches)
    mask, target = batch["mask"][0].numpy(), batch["target"][0].numpy()
    assert np.array_equal(mask[RIGHT], ~body)
    assert np.array_equal(mask[BALLS], ~body | target[LEFT])
    assert mask[LEFT].all()


def test_padding_is_zero_and_leaves_every_loss(tmp_path):
    batch = next(stream(tmp_path, patch=(16, 24, 24))[0])
    padding = batch["data"][0, 0] == 0
    assert padding.sum() == 16 * 24 * 24 - math.prod(GRID.shape)
    assert not batch["mask"][0][:, padding].any()


def test_transposed_plans_get_the_same_patches_transposed(tmp_path):
    recipe = only(rotation_degrees=15, scale=(0.85, 1.25), mirror=("superior-inferior",))
    plain, turned = stream(tmp_path, recipe=recipe)[0], stream(tmp_path, recipe=recipe, forward=(1, 2, 0))[0]
    for _ in range(8):
        a, b = next(plain), next(turned)
        assert all(torch.equal(a[key].permute(0, 1, 3, 4, 2), b[key]) for key in a)


def test_augmentation_moves_image_target_and_mask_together(tmp_path):
    recipe = only(rotation_degrees=15, scale=(0.85, 1.25), mirror=("superior-inferior", "left-right"))
    patches, tops = stream(tmp_path, recipe=recipe)[0], set()
    for _ in range(30):
        batch = next(patches)
        image, target, mask = batch["data"][0, 0], batch["target"][0], batch["mask"][0]
        assert target[TUBE][(image - 1 - INFO.codes.index(("Tube",))).abs() < 0.01].all()
        assert not target[:, (image - 1).abs() < 0.01].any()
        drawn, unknown = (
            x.flatten(1).any(1).nonzero().flatten().tolist() for x in (target[TUBE], mask[LEFT] & ~mask[TUBE])
        )
        assert (drawn, unknown) in [([3, 4, 5, 6], [7, 8, 9, 10, 11]), ([5, 6, 7, 8], [0, 1, 2, 3, 4])]
        tops.add(drawn[0])
    assert tops == {3, 5}


def tube_lengths(patches):
    """In each of some patches: how many slices hold the tube, and how many are not padding."""
    batches = [next(patches) for _ in range(40)]
    return {tuple(int(x.flatten(1).any(1).sum()) for x in (b["target"][0, TUBE], b["mask"][0, LEFT])) for b in batches}


def test_scan_extension_appends_eight_ever_more_warped_copies_where_contours_touch_the_end(tmp_path):
    patches, drifts = stream(tmp_path, bottom=9, top=11, patch=(20, 16, 20), info=EXTENDED)[0], []
    for _ in range(20):
        batch = next(patches)
        tube = batch["target"][0, TUBE]
        assert tube.flatten(1).any(1).tolist() == [False] * 9 + [True] * 11
        assert tube[(batch["data"][0, 0] - 1 - INFO.codes.index(("Tube",))).abs() < 0.01].all()
        drifts.append((tube[12:] != tube[11]).sum((1, 2)).numpy())
    assert np.mean(drifts, axis=0)[0] < np.mean(drifts, axis=0)[3] < np.mean(drifts, axis=0)[7]


def test_scan_extension_starts_at_the_last_contoured_slice(tmp_path):
    patches, _ = stream(tmp_path, bottom=8, top=9, patch=(20, 16, 20), info=EXTENDED)
    as_scanned, extended = (2, 12), (2 + 8, 10 + 8)
    assert tube_lengths(patches) == {as_scanned, extended}


def test_a_structure_that_is_not_marked_is_not_extended(tmp_path):
    assert tube_lengths(stream(tmp_path, bottom=9, top=11, patch=(20, 16, 20))[0]) == {(3, 12)}


def test_an_absent_organ_is_taught_as_background(tmp_path):
    batch = next(stream(tmp_path, top=0, case=CaseInfo(absent=("Tube",)))[0])
    assert batch["mask"][0, TUBE].all()
    assert not batch["target"][0, TUBE].any()


def test_a_skipped_slice_leaves_that_structures_loss(tmp_path):
    patches, body = stream(tmp_path, case=CaseInfo(skipped={"Ball_R": (4,)}))
    mask = next(patches)["mask"][0].numpy()
    assert np.array_equal(~mask[RIGHT], body & (np.arange(12) == 4)[:, None, None])
    assert mask[LEFT].all()


def test_in_a_tilted_patch_the_loss_still_stops_at_the_open_end(tmp_path):
    patches, _ = stream(tmp_path, recipe=only(tilt_degrees=30))
    np.save(tmp_path / "case_image.npy", np.indices(GRID.shape)[0].astype(np.float16))  # the slice that a voxel is on
    tilted = 0
    for _ in range(30):
        batch = next(patches)
        level, unknown = batch["data"][0, 0], batch["mask"][0, LEFT] & ~batch["mask"][0, TUBE]
        assert 6.49 < level[unknown].min() <= 7
        assert level[batch["target"][0, TUBE]].max() < 6.51
        tilted += bool(level[6, 4:12, 4:16].std() > 0.1)
    assert tilted > 0


@pytest.mark.parametrize(("stored", "slope"), [(0.4, 1.0), (5.0, 0.25)], ids=["40 HU", "1100 HU"])
def test_noise_is_that_of_the_ct_before_its_window(stored, slope):
    torch.manual_seed(0)
    noisy = Appearance(noise_hu=50).apply(torch.full((20000,), stored), WINDOW)
    assert noisy.mean().item() == pytest.approx(stored, abs=0.01)
    assert noisy.std().item() == pytest.approx(50 * slope / 100, rel=0.03)


@pytest.mark.parametrize(("unknown", "top"), [((), 30), (("Bowel_Small",), 40)])
def test_a_union_is_known_only_as_far_as_its_contoured_parts_are(unknown, top):
    extents = {"Bowel": (5, 40), "Bowel_Small": (9, 30), "Bowel_Large": (5, 40), "Bladder": (2, 9)}
    ranges = annotated_ranges(load_protocol("pelvis"), extents, unknown)
    assert (ranges["Bowel"], ranges["Bladder"]) == ((-math.inf, top), (-math.inf, math.inf))


def sided_stream(folder, right_columns, tube_columns, protocol=PROTOCOL, sloping=1):
    """Two cases, the second without its right ball. The first `sloping` slices rise towards the patient's left."""
    names = protocol.names
    info = DatasetInfo(digest="", protocol=protocol, codes=code_table(protocol), cases={})
    body, cases = Mask.from_array(np.ones(GRID.shape, bool), GRID), []
    for unknown in ((), names[1:3]):
        codes = np.zeros(GRID.shape, np.uint8)
        codes[2:6, 4:8, 15:19] = info.codes.index((names[0], "Balls"))
        codes[2:6, 4:8, right_columns] = 0 if unknown else info.codes.index((names[1], "Balls"))
        codes[3:9, 9:13, tube_columns] = info.codes.index(("Tube",))
        z, _, x = np.indices(GRID.shape)
        image = Volume(1.0 + x * (z < sloping), GRID)
        cases.append(
            TrainingCase.write(folder / f"case{len(unknown)}", image, codes, body, info, CaseInfo(unknown=unknown))
        )
    patches = Patches(
        cases,
        info,
        only(swap_sides=True),
        intensities=WINDOW,
        names=names,
        patch=GRID.shape,
        spacing=(3, 2, 4),
        batch_size=24,
        device=torch.device("cpu"),
        seed=0,
    )
    batch = next(patches)
    return batch, batch["data"][:, 0, 0, 0, 0] > 10


def test_a_mirrored_patch_has_left_on_the_left_and_the_masks_go_along(tmp_path):
    batch, mirrored = sided_stream(tmp_path, slice(1, 5), slice(8, 12))
    assert not batch["target"][:, LEFT, ..., :10].any() and not batch["target"][:, RIGHT, ..., 10:].any()
    known = batch["mask"].flatten(2).all(2)
    assert torch.equal(known[:, :2], batch["target"].flatten(2).any(2)[:, :2])
    assert known[mirrored, RIGHT].all() and known[~mirrored, LEFT].all()
    assert not known[mirrored, LEFT].all() and not known[~mirrored, RIGHT].all()


def test_anatomy_that_is_not_symmetric_is_not_mirrored(tmp_path):
    assert not sided_stream(tmp_path, slice(1, 5), slice(13, 19))[1].any()


def test_a_pair_that_looks_different_is_not_mirrored(tmp_path):
    assert not sided_stream(tmp_path, slice(1, 5), slice(8, 12), sloping=12)[1].any()


def test_a_pair_whose_names_hide_their_sides_is_not_mirrored(tmp_path):
    union = {"name": "Balls", "union_of": ["One", "Two"]}
    protocol = toy_protocol(structures=[{"name": "One"}, {"name": "Two"}, union, {"name": "Tube"}])
    assert not sided_stream(tmp_path, slice(1, 5), slice(8, 12), protocol)[1].any()
