import math

import numpy as np
import pytest
import torch

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.model.recipe import resolve
from nnunet_pelvic.structures.annotation import annotated_ranges
from nnunet_pelvic.structures.codes import code_table
from nnunet_pelvic.structures.dataset_info import CaseInfo, DatasetInfo
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.recipe import Recipe
from nnunet_pelvic.trainers.data.cases import TrainingCase
from nnunet_pelvic.trainers.data.patches import Patches
from tests.toy import toy_protocol

PROTOCOL = toy_protocol()
INFO = DatasetInfo(digest="", protocol=PROTOCOL, codes=code_table(PROTOCOL), cases={})
GRID = Grid((12, 16, 20), (3.0, 2.0, 2.0))
LEFT, RIGHT, BALLS, TUBE = range(4)


def only(**keys):
    """A recipe with no other augmentation than this."""
    nothing = {"rotation_degrees": 0, "scale": (1, 1), "gamma": (1, 1), "foreground_share": 0}
    return resolve(Recipe(**nothing | keys), "paper")


def stream(folder, *, top=6, unknown=(), recipe=None, patch=GRID.shape, forward=(0, 1, 2)):
    """The image holds each voxel's code + 1, so that it shows where the labels must be."""
    codes, body = np.zeros(GRID.shape, np.uint8), np.zeros(GRID.shape, bool)
    body[:, 2:14, 2:18] = True
    codes[2:6, 4:8, 12:16] = INFO.codes.index(("Ball_L", "Balls"))
    codes[3 : top + 1, 9:13, 6:12] = INFO.codes.index(("Tube",))
    case = TrainingCase.write(
        folder / "case", Volume(codes + 1.0, GRID), codes, Mask.from_array(body, GRID), INFO, CaseInfo(unknown=unknown)
    )
    return Patches(
        [case], INFO, recipe or only(), names=PROTOCOL.names, patch=np.take(patch, forward),
        spacing=np.take(GRID.spacing, forward), batch_size=1, device=torch.device("cpu"), forward=forward, seed=0,
    ), body  # fmt: skip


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


def test_scan_extension_appends_eight_ever_more_warped_copies_where_contours_touch_the_end(tmp_path):
    patches, drifts = stream(tmp_path, top=11, patch=(20, 16, 20))[0], []
    for _ in range(20):
        batch = next(patches)
        tube = batch["target"][0, TUBE]
        assert tube.flatten(1).any(1).tolist() == [False] * 3 + [True] * 17
        assert tube[(batch["data"][0, 0] - 1 - INFO.codes.index(("Tube",))).abs() < 0.01].all()
        drifts.append((tube[12:] != tube[11]).sum((1, 2)).numpy())
    assert np.mean(drifts, axis=0)[0] < np.mean(drifts, axis=0)[3] < np.mean(drifts, axis=0)[7]


def test_nothing_is_appended_where_contours_stop_short_of_the_end(tmp_path):
    batch = next(stream(tmp_path, patch=(20, 16, 20))[0])
    assert batch["mask"][0, LEFT].flatten(1).any(1).sum() == 12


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
        cases, info, only(swap_sides=True), names=names, patch=GRID.shape, spacing=(3, 2, 4), batch_size=24,
        device=torch.device("cpu"), seed=0,
    )  # fmt: skip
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
