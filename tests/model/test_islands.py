import numpy as np
import pytest

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.model.islands import stray_voxels, wrong_columns

GRID = Grid((6, 10, 60), (3.0, 2.0, 2.0), (100.0, 0.0, 0.0))
BODY = Mask.from_array(np.ones(GRID.shape, bool), GRID)


def test_the_midline_is_that_of_the_body_on_the_same_slices():
    body = np.ones(GRID.shape, bool)
    body[3:, :, 40:] = False
    wrong = wrong_columns(GRID.crop(np.s_[4:6, 2:5, 10:50]), "left", Mask.from_array(body, GRID))
    assert (np.flatnonzero(wrong) + 10).tolist() == list(range(10, 17))


@pytest.mark.parametrize(
    ("side", "left_width", "kept"),
    [("left", 6, (False, True)), ("right", 6, (True, False)), ("left", 2, (True, False)), ("left", 0, (True, False))],
)
def test_a_piece_on_the_wrong_side_goes_only_if_it_has_a_rival_on_the_right_one(side, left_width, kept):
    voxels = np.zeros(GRID.shape, bool)
    voxels[1:4, 2:6, 2:12] = voxels[1:4, 2:6, 48 : 48 + left_width] = True
    left_over = voxels & ~stray_voxels(voxels, GRID.spacing, wrong_columns(GRID, side, BODY))
    assert (left_over[..., :30].any(), left_over[..., 30:].any()) == kept
