import json
from dataclasses import replace

import numpy as np
import pytest

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.loading import load_protocol

RAS = ((0, 0, 1), (0, -1, 0), (-1, 0, 0))
PROTOCOL = """
name = "test"
[[structures]]
name = "Bladder"
aliases = ["Vesica"]
color = [9, 8, 7]
fma = 15900
[[structures]]
name = "Rectum"
[[structures]]
name = "External"
kind = "EXTERNAL"
outline = true
"""
LABELS = np.zeros((4, 20, 20), np.uint8)
LABELS[1:3, 4:9, 3:8], LABELS[1:3, 9:11, 3:8], LABELS[2:, 11:15, 5:9] = 1, 3, 2


@pytest.fixture(scope="module")
def ct(make_ct):
    return make_ct("HFP")


@pytest.fixture
def protocol(tmp_path):
    (tmp_path / "test.toml").write_text(PROTOCOL)
    return tmp_path / "test.toml"


@pytest.fixture
def convert(cli, ct, tmp_path):
    """Run the command. Gives the written masks by name, or the message if it refuses."""

    def run(segmentation, *options):
        outcome = cli("rtstruct", ct.files[0].parent, segmentation, "-o", tmp_path / "rs.dcm", *options)
        assert (tmp_path / "rs.dcm").exists() == (outcome.status == 0)
        if outcome.status:
            return outcome.err
        return {s.name: s.shape.on(ct.grid).to_array() for s in read_structures(tmp_path / "rs.dcm")}

    return run


def save(path, volume, table=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_volume(volume, path)
    if table is not None:
        (path.parent / "dataset.json").write_text(json.dumps(table))
    return path


def our_table(protocol):
    codes = ((), ("Bladder",), ("Rectum",), ("Bladder", "Rectum"))
    return DatasetInfo(digest="0", protocol=load_protocol(protocol), codes=codes, cases={}).to_dataset_json()


@pytest.mark.usefixtures("second_reader")
def test_overlap_codes_in_another_orientation_are_decoded_and_get_the_outline(convert, ct, protocol, tmp_path):
    file = save(tmp_path / "p" / "case.nii.gz", Volume(LABELS, ct.grid).reoriented(RAS), our_table(protocol))
    masks = convert(file, "--verify")
    assert list(masks) == ["Bladder", "Rectum", "External"]
    assert np.array_equal(masks["Bladder"], np.isin(LABELS, (1, 3)))
    assert np.array_equal(masks["Rectum"], np.isin(LABELS, (2, 3)))
    assert np.array_equal(masks["External"], ct.volume().array > -1000)


def test_a_stock_models_labels_and_regions_are_read(convert, ct, tmp_path):
    table = {"labels": {"background": 0, "core": 1, "whole": [1, 2, 3], "absent": 4, "ignore": 5}}
    masks = convert(save(tmp_path / "p" / "case.nrrd", Volume(LABELS, ct.grid), table))
    assert {name: mask.sum() for name, mask in masks.items()} == {"core": 50, "whole": 102, "absent": 0}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, "no dataset.json beside it"),
        ({"labels": {"background": 0, "a": 1, "b": 2}}, "The value 3 is none of its labels"),
        ({"labels": {"0": "background"}}, "as nnU-Net v2 does"),
        ([], "not a JSON object"),
    ],
)
def test_labels_are_never_decoded_without_their_table(convert, ct, protocol, tmp_path, table, message):
    assert message in convert(save(tmp_path / "p" / "case.nii.gz", Volume(LABELS, ct.grid), table), "-p", protocol)


def test_a_folder_of_predictions_is_not_taken_for_masks(convert, ct, protocol, tmp_path):
    file = save(tmp_path / "p" / "case.nii.gz", Volume(LABELS == 1, ct.grid), our_table(protocol))
    assert "label files, not masks" in convert(file.parent)


@pytest.mark.parametrize("change", ["shifted", "other pixels", "shorter"])
def test_a_grid_of_another_scan_is_refused(convert, ct, protocol, tmp_path, change):
    volume = {
        "shifted": Volume(LABELS, replace(ct.grid, origin=tuple(np.add(ct.grid.origin, (1, 0, 0))))),
        "other pixels": Volume(LABELS, replace(ct.grid, spacing=(3, 1.01, 1.01))),
        "shorter": Volume(LABELS, ct.grid).crop(np.s_[1:, :, :]),
    }[change]
    assert "does not fit the CT" in convert(save(tmp_path / "p" / "case.nii.gz", volume, our_table(protocol)))


@pytest.mark.parametrize("form", ["cropped", "finer"])
def test_a_mask_of_the_same_space_is_accepted(convert, ct, tmp_path, form):
    mask = Volume(LABELS > 0, ct.grid)
    stored = (
        mask.crop(np.s_[1:, 3:16, 2:10]) if form == "cropped" else mask.on(ct.grid.with_shape((4, 40, 40)), order=0)
    )
    save(tmp_path / "case" / "masks" / "All.nii.gz", stored)
    assert np.array_equal(convert(tmp_path / "case")["All"], LABELS > 0)


def test_masks_of_another_patient_on_the_same_grid_are_refused(convert, make_ct, tmp_path):
    other = make_ct("HFP", seed=1).volume()
    save(tmp_path / "case" / "ct.nii.gz", other)
    save(tmp_path / "case" / "masks" / "All.nii.gz", Volume(LABELS > 0, other.grid))
    assert "belongs to another scan" in convert(tmp_path / "case")


def test_a_protocol_names_the_masks_it_knows_and_keeps_the_rest(convert, ct, protocol, tmp_path):
    save(tmp_path / "case" / "ct.nii.gz", ct.volume())
    for name, label in {"vesica": 1, "PTV": 2, "rectum": 9}.items():
        save(tmp_path / "case" / "masks" / f"{name}.nii.gz", Volume(label == LABELS, ct.grid))
    masks = convert(tmp_path / "case", "-p", protocol, "--keyholes")
    assert list(masks) == ["Bladder", "Rectum", "External", "PTV"]
    bladder = read_structures(tmp_path / "rs.dcm")[0]
    assert (bladder.color, bladder.fma) == ((9, 8, 7), 15900)


def test_a_nifti_ct_is_refused(cli, ct, tmp_path):
    save(tmp_path / "case" / "ct.nii.gz", ct.volume())
    outcome = cli("rtstruct", tmp_path / "case", tmp_path / "case", "-o", tmp_path / "rs.dcm")
    assert outcome.status and "holds no DICOM CT" in outcome.err


@pytest.mark.usefixtures("second_reader")
def test_real_masks_come_back_voxel_for_voxel_and_only_on_their_own_ct(cli, data, tmp_path, dicom_errors):
    folder, dicom = data / "head-neck-cohort/test/pt_293", data / "head-neck-dicom/test"
    assert "another scan" in cli("rtstruct", dicom / "pt_304", folder, "-o", tmp_path / "rs.dcm").err
    assert cli("rtstruct", dicom / "pt_293", folder, "-o", tmp_path / "rs.dcm", "--verify").status == 0
    written = {structure.name: structure.shape for structure in read_structures(tmp_path / "rs.dcm")}
    for file in find_cases(folder).cases[0].mask_files:
        mask = read_volume(file)
        assert np.array_equal(written[file.name.split(".")[0]].on(mask.grid).to_array(), mask.array > 0)
    assert dicom_errors(tmp_path / "rs.dcm") == []
