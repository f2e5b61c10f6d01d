from dataclasses import replace

import numpy as np
import pytest

from nnunet_pelvic.case import Structure
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference import trimming
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.segment import Segmenter
from tests.profiles import Drawing, profile_of, with_protocol
from tests.toy import toy_case, toy_protocol

CASE = toy_case(5)
TRUTH = {structure.name: structure.shape for structure in CASE.structures}
BOTH = Mask.union([TRUTH["Ball_L"], TRUTH["Ball_R"]])


def bridged(case):
    """Both balls, and what lies between them."""
    both = Mask.union([structure.shape for structure in case.structures[:2]])
    return replace(both, voxels=np.ones_like(both.voxels))


def test_no_outline_passes_the_external_of_the_same_file(model):
    leaking = TRUTH["Ball_L"].to_array()
    leaking[10:14, 14:20, 40:] = True
    result = delineate(CASE.ct, Drawing(model, masks=TRUTH | {"Ball_L": Mask.from_array(leaking, CASE.ct.grid)}))
    fine = CASE.ct.grid.with_shape(np.multiply(CASE.ct.grid.shape, (1, 5, 5)))
    ball, external = (result.structures[index].shape.on(fine).to_array() for index in (0, 4))
    assert (ball & ~external).sum() < 0.002 * ball.sum()
    assert np.array_equal(result.masks["Ball_L"].to_array(), leaking & (CASE.ct.array > -500))


def test_a_union_that_was_its_parts_in_training_is_its_parts(model):
    result = delineate(CASE.ct, Drawing(model, masks=TRUTH | {"Balls": bridged(CASE)}))
    assert np.array_equal(result.masks["Balls"].to_array(), BOTH.to_array())
    assert np.array_equal(result.structures[2].shape.on(CASE.ct.grid).to_array(), BOTH.to_array())


def test_a_union_that_held_more_keeps_its_own_output(model):
    cases = [replace(c, structures=(*c.structures, Structure("Balls", bridged(c)))) for c in map(toy_case, range(3))]
    wider = with_protocol(model, toy_protocol(), profile_of(cases, toy_protocol()))
    result = delineate(CASE.ct, Drawing(wider, masks=TRUTH | {"Balls": bridged(CASE)}))
    assert result.masks["Balls"].volume_cc > 2 * BOTH.volume_cc


def test_nothing_is_delivered_far_from_the_site_of_a_long_scan(model):
    ct = toy_case(5, slices=140).ct
    grid = Grid(ct.grid.shape, ct.grid.spacing, ct.grid.origin)
    drawn = {name: replace(mask, grid=grid) for name, mask in TRUTH.items()}
    stray = replace(drawn["Ball_L"], start=(120, *drawn["Ball_L"].start[1:]))
    result = delineate(
        Volume(ct.array, grid), Drawing(model, masks=drawn | {"Ball_L": Mask.union([drawn["Ball_L"], stray])})
    )
    assert result.masks["Ball_L"].box == TRUTH["Ball_L"].box


def test_a_scan_that_is_trimmed_in_slabs_gives_the_same_outlines(model, monkeypatch):
    whole = delineate(CASE.ct, Segmenter(model))
    monkeypatch.setattr(trimming, "SLAB_VOXELS", 5 * 40 * 56)
    in_slabs = delineate(CASE.ct, Segmenter(model))
    for first, second in zip(whole.structures[:4], in_slabs.structures, strict=False):
        assert np.concatenate(second.shape.polygons) == pytest.approx(np.concatenate(first.shape.polygons), abs=1e-3)
    assert in_slabs.quality.structures == whole.quality.structures
