"""Patients keep their pseudonym, split and fold."""

import json
import shutil

import numpy as np
import pytest

from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.structures.loading import load_protocol
from tests.dataset_conversion.reading import document, places, snapshot


@pytest.fixture
def first(cohort, protocol):
    return convert(cohort(6), 1, protocol, test=2)


def one_of(result, split):
    return max((place, case) for case, place in places(result).items() if place[1] == split)[1]


def as_format_1(result):
    """Take from a dataset and its keys what version 0.1 did not write."""
    content = document(result)
    own = content["nnunet_pelvic"]
    own |= {"format_version": 1, "cases": {name: {"unknown": case["unknown"]} for name, case in own["cases"].items()}}
    del own["held_out"]
    (result.folder / "dataset.json").write_text(json.dumps(content))
    for file in (result.folder / "written.json", *result.held_out.glob("*/nnunet-pelvic-case.json")):
        file.unlink()
    shutil.rmtree(result.key.parent / "rosters")
    result.key.write_text("".join(",".join(line.split(",")[:5]) + "\n" for line in result.key.read_text().splitlines()))


@pytest.mark.parametrize("earlier", ["as written", "format 1", "keys lost", "dataset lost"])
def test_everyone_stays_when_the_cohort_grows_is_edited_and_moves(first, patient, export, protocol, earlier):
    before = places(first)
    if earlier == "format 1":
        as_format_1(first)
    elif earlier != "as written":
        shutil.rmtree(first.key.parent if earlier == "keys lost" else first.folder)
    patient("Andersson", 20)
    patient("Svensson0", 0, {"Bladder": np.s_[2:7, 4:10, 16:24]})
    (export / "Svensson1").rename(export / "renamed")
    after = places(convert(export.rename(export.with_name("moved")), 1, protocol, test=2, overwrite=True))
    assert after.pop("Andersson") == ("case_0007", "train", "4")
    after["Svensson1"] = after.pop("renamed")
    assert after == before


def test_nobody_takes_the_place_of_a_test_patient_who_left(first, export, protocol):
    before, gone = places(first), one_of(first, "test")
    del before[gone]
    for _ in range(2):
        assert places(convert(export, 1, protocol, test=2, exclude=[gone], overwrite=True)) == before


def test_a_patient_who_returns_gets_their_place_back(first, patient, export, protocol):
    before = places(first)
    convert(export, 1, protocol, exclude=[one_of(first, "test"), one_of(first, "train")], overwrite=True)
    patient("Andersson", 20)
    assert places(convert(export, 1, protocol, overwrite=True)).items() > before.items()


def test_another_patient_in_a_reused_folder_gets_a_new_pseudonym(first, patient, export, protocol):
    patient("Svensson0", 20)
    assert places(convert(export, 1, protocol, overwrite=True))["Svensson0"][0] == "case_0007"


def test_a_copy_of_a_test_patients_scan_is_never_trained_on(first, export, protocol):
    shutil.copytree(export / one_of(first, "test"), export / "copy")
    assert places(convert(export, 1, protocol, overwrite=True))["copy"][1] == "test"


def test_a_new_number_keeps_the_places_too(first, patient, export, protocol):
    patient("Andersson", 20)
    assert places(convert(export, 2, protocol, test=2)).items() > places(first).items()


def test_a_new_number_holds_out_nobody_unasked(first, export, protocol):
    assert convert(export, 2, protocol).test == ()


def test_asking_for_a_larger_test_split_moves_no_more_than_it_must(first, export, protocol):
    before = places(first)
    after = places(convert(export, 1, protocol, test=3, overwrite=True))
    assert [after[case][1] for case in before if after[case] != before[case]] == ["test"]


def test_the_user_can_name_the_test_patients(cohort, protocol, cli):
    assert cli("convert", cohort(3), "-d", 1, "-p", protocol, "--test-case", "Svensson1").status == 0
    result = convert(cohort(3), 1, protocol)
    assert [case for case, place in places(result).items() if place[1] == "test"] == ["Svensson1"]


def test_a_misspelt_test_patient_is_refused(cohort, protocol, tmp_path):
    (tmp_path / "cohort.csv").write_text("case,split\nSvensson0,train\nSvenson1,test\n")
    with pytest.raises(InputError, match="line 3: the test patient 'Svenson1'"):
        convert(cohort(2), 1, protocol, cohort=tmp_path / "cohort.csv")


def test_no_key_is_ever_replaced(first, export, protocol):
    before = first.key.read_bytes()
    second = convert(export.rename(export.with_name("moved")), 1, protocol, test=2)
    assert second.key != first.key
    assert first.key.read_bytes() == before


def test_an_unchanged_dataset_of_format_1_is_left_as_it_is(first, export, protocol):
    as_format_1(first)
    before = snapshot(first.folder)
    assert not convert(export, 1, protocol, test=2).changed
    assert snapshot(first.folder) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_earlier_edition_of_a_built_in_protocol_stays_until_it_is_overwritten(cohort, overwrite):
    export = cohort(2)
    today = load_protocol("male-pelvis")
    earlier = today.model_copy(update={"recipe": today.recipe.at("paper").model_copy(update={"paper": None})})
    as_format_1(convert(export, 1, earlier, test=1))
    assert convert(export, 1, "male-pelvis", test=1, overwrite=overwrite).changed == overwrite
