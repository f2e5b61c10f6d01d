from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nnunet_pelvic.case import Case
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.site_check import locate, other_site_by_anatomy
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.structures.matching import protocol_masks
from tests.profiles import Drawing, profile_of, with_protocol

EXAMPLES = Path(__file__).parents[2] / "examples"
COARSE = (5.0, 4.0, 4.0)
PELVIS = load_protocol("pelvis")


@pytest.fixture(scope="module")
def pelvis_profile():
    return profile_of([phantom("pelvis", seed, spacing_mm=COARSE) for seed in range(3)], PELVIS)


@pytest.fixture(scope="module")
def unseen():
    return phantom("pelvis", 9, spacing_mm=COARSE)


def read(folder):
    return [Case(case.name, case.ct(), case.structures()) for case in find_cases(folder).cases[:12]]


def is_sure(profile, ct):
    return locate(profile, Patient(ct)).is_sure


def is_refused(profile, ct):
    return other_site_by_anatomy(locate(profile, Patient(ct))) is not None


@pytest.mark.parametrize("site", ["abdomen", "head-neck"])
def test_another_site_is_refused_whatever_the_network_draws_there(model, pelvis_profile, unseen, site):
    ct = phantom(site, 0, spacing_mm=COARSE).ct
    organs = protocol_masks(unseen.structures, PELVIS, ct.grid).masks
    segmenter = Drawing(with_protocol(model, PELVIS, pelvis_profile), masks=organs)
    with pytest.raises(InputError, match="does not seem to show the body site"):
        delineate(ct, segmenter)
    assert "other_site" in [flag.code for flag in delineate(ct, segmenter, force=True).quality.flags]


def test_open_ended_structures_and_unions_do_not_vouch_for_a_site(model, pelvis_profile, unseen):
    organs = protocol_masks(unseen.structures, PELVIS, unseen.ct.grid).masks
    vague = {name: mask for name, mask in organs.items() if PELVIS[name].open_ends or PELVIS[name].union_of}
    without_atlas = with_protocol(model, PELVIS, pelvis_profile.model_copy(update={"site": None}))
    with pytest.raises(InputError, match="only 0 of its 5 organs"):
        delineate(unseen.ct, Drawing(without_atlas, masks=vague))


@pytest.mark.parametrize("scale", [(1, 1, 1), (1.12, 1.12, 1.12), (1, 1.4, 1.4), (0.8, 0.8, 0.8)])
def test_a_patient_of_any_build_is_found(pelvis_profile, unseen, scale):
    grid = replace(unseen.ct.grid, spacing=tuple(np.multiply(COARSE, scale)))
    assert is_sure(pelvis_profile, Volume(unseen.ct.array, grid))


def test_a_thick_layer_of_fat_changes_nothing(pelvis_profile, unseen):
    array = np.pad(unseen.ct.array, [(0, 0), (15, 15), (15, 15)], constant_values=-1000)
    rows, columns = np.ogrid[-55:55, -55:55]
    array[(array < -200) & (np.hypot(rows / 45, columns / 53) < 1)] = -100
    assert is_sure(pelvis_profile, Volume(array, replace(unseen.ct.grid, shape=array.shape)))


def test_two_real_pelvises_know_a_third_and_refuse_its_upper_abdomen(data):
    cases = [case for name in "ab" for case in read(data / f"pelvis-raystation-{name}")]
    profile = profile_of(cases, load_protocol(EXAMPLES / "pelvis-raystation.toml"))
    third = read_volume(data / "abdomen-pelvis-3mm" / "ct.nii.gz")
    assert all(is_sure(profile, ct) for ct in (cases[0].ct, cases[1].ct, third))
    assert is_refused(profile, third.crop(np.s_[60:, :, :]))


def test_real_heads_are_found_with_a_board_and_raised_arms(data):
    profile = profile_of(read(data / "head-neck-cohort" / "train"), load_protocol(EXAMPLES / "openkbp.toml"))
    for case in read(data / "head-neck-cohort" / "test")[:4]:
        array = case.ct.array.copy()
        jaw = next(structure.shape for structure in case.structures if structure.name == "Mandible")
        head = Mask.from_array(array[jaw.box[0]] > -300, case.ct.grid)
        back, left, right = head.box[1].stop, head.box[2].start, head.box[2].stop
        array[:, back : back + 6, 15:-15] = 60
        for side in (slice(max(left - 22, 0), left - 1), slice(right + 1, right + 22)):
            array[jaw.box[0].start - 15 :, back - 30 : back - 8, side] = 40
        assert is_sure(profile, Volume(array, case.ct.grid)), case.name
