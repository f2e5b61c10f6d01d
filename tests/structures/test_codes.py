import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.codes import code_table, combine, decode, recode
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol
from nnunet_pelvic.structures.protocol import Protocol

GRID = Grid((6, 9, 10), (3, 1, 1))


def info_of(protocol, seen=()):
    return DatasetInfo(digest="", protocol=protocol, codes=code_table(protocol, seen), cases={})


@given(count=st.sampled_from([1, 3, 12, 70]), seed=st.integers(0, 1000))
def test_any_overlap_comes_back_exactly(count, seed):
    random = np.random.default_rng(seed)
    arrays = {f"S{i}": np.zeros(GRID.shape, dtype=bool) for i in range(count)}
    for array in arrays.values():
        corner = array[tuple(slice(start, None) for start in random.integers(0, 3, 3))]
        corner[:] = random.random(corner.shape) < 0.4
    labels, box, table = combine({name: Mask.from_array(array, GRID) for name, array in arrays.items()})
    info = info_of(Protocol.model_validate({"name": "own", "structures": [{"name": n} for n in arrays]}), table)
    decoded = decode(recode(labels, box, table, GRID, info), info)
    assert all(np.array_equal(decoded[name].to_array(), array) for name, array in arrays.items())


@pytest.mark.parametrize("name", built_in_protocols())
def test_every_structure_has_a_region_of_its_own_before_any_case_is_seen(name):
    info = info_of(load_protocol(name))
    regions = {tuple(info.region(name)) for name in info.protocol.names}
    assert len(regions - {()}) == len(info.protocol.names)


def test_a_declared_overlap_with_a_union_holds_for_its_parts():
    assert ("Spc_Bowel", "Bowel", "Bowel_Large", "Rectum") in code_table(load_protocol("pelvis"))


def test_no_code_has_a_part_without_its_union():
    codes = code_table(load_protocol("pelvis"), [("Bowel_Small", "Bladder")])
    assert all("Bowel" in members for members in codes if "Bowel_Small" in members)


@pytest.mark.parametrize("value", [200, -1, 1.5, np.nan])
def test_a_value_that_is_no_code_is_refused(value):
    with pytest.raises(InputError, match="whole numbers"):
        decode(Volume(np.full(GRID.shape, value), GRID), info_of(load_protocol("pelvis")))


def test_blank_labels_give_empty_masks():
    masks = decode(Volume(np.zeros(GRID.shape, np.uint8), GRID), info_of(load_protocol("pelvis")))
    assert [mask.empty for mask in masks.values()] == [True] * 10
