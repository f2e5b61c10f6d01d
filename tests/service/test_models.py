"""The node with a trained model in place of the light contourer."""

import logging
import shutil
from collections import Counter

import pytest
from pydicom import dcmread

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.service.node import running
from tests.toy import toy_case


def test_a_series_comes_back_contoured_and_another_site_is_set_aside(tps, trained, tmp_path):
    with running(tps.config(model=trained.model)):
        for name, case in (("usual", toy_case(7)), ("larger", toy_case(8, scale=2))):
            files = write_export(case, tmp_path / name, structures=False).iterdir()
            tps.send(sorted(map(dcmread, files), key=lambda image: image.InstanceNumber))
        tps.job("sent")
        tps.job("set aside", "body site")
    (structure_set,) = tps.received
    assert [roi.ROIName for roi in structure_set.StructureSetROISequence] == [
        "Ball_L",
        "Ball_R",
        "Balls",
        "Tube",
        "External",
    ]
    assert all(roi.ContourSequence for roi in structure_set.ROIContourSequence)


def test_a_bad_model_stops_the_start(tps, tmp_path):
    with pytest.raises(InputError, match="not a model folder"), running(tps.config(model=tmp_path)):
        pass


def test_damaged_weights_stop_the_start(clinic, trained, tmp_path):
    model = shutil.copytree(trained.model, tmp_path / "model")
    checkpoint = model / "fold_0" / "checkpoint_final.pth"
    content = bytearray(checkpoint.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    checkpoint.write_bytes(content)
    with pytest.raises(InputError, match="damaged"), running(clinic.config(model=model)):
        pass


def test_a_device_that_is_not_there_stops_the_start(clinic, trained):
    with pytest.raises(InputError, match="cuda:99"), running(clinic.config(model=trained.model, device="cuda:99")):
        pass


def test_an_open_end_is_cut_2_cm_past_a_target_that_came_with_the_ct(tps, trained, tmp_path):
    case = toy_case(7)
    datasets = sorted(map(dcmread, write_export(case, tmp_path / "export").iterdir()), key=lambda d: d.Modality)
    with running(tps.config(model=trained.model)):
        tps.send(datasets)
        tps.job("sent")
    assert top(tps.received[0], "Tube") == pytest.approx(top(datasets[-1], "PTV") + 20, abs=3)


TEMPLATE = """
[[structures]]
name = "Kugel_L"
from = ["1:Ball_L"]

[[structures]]
name = "Ball_R"
from = ["2:Ball_R"]

[[structures]]
name = "Shell"
from = ["Kugel_L"]
wall_mm = 3
"""


@pytest.mark.parametrize(
    ("holes", "form", "most_on_a_slice"),
    [(None, "CLOSED_PLANAR", 1), ("nested", "CLOSED_PLANAR", 2), ("xor", "CLOSEDPLANAR_XOR", 2)],
)
def test_a_rule_with_two_models_and_a_template_gives_holes_in_the_chosen_form(
    tps, trained, tmp_path, holes, form, most_on_a_slice
):
    (tmp_path / "clinic.toml").write_text(TEMPLATE)
    rule = {"match": {"Modality": "CT"}, "model": [trained.model] * 2, "template": tmp_path / "clinic.toml"}
    with running(tps.config(model=None, rules=[rule], holes=holes)):
        tps.send(map(dcmread, write_export(toy_case(7), tmp_path / "ct", structures=False).iterdir()))
        job = tps.job("sent")
    (structure_set,) = tps.received
    assert [roi.ROIName for roi in structure_set.StructureSetROISequence] == ["Kugel_L", "Ball_R", "Shell"]
    shell = structure_set.ROIContourSequence[2].ContourSequence
    assert {contour.ContourGeometricType for contour in shell} == {form}
    assert max(Counter(contour.ContourData[2] for contour in shell).values()) == most_on_a_slice
    assert list(job.record.contours) == ["Kugel_L", "Ball_R"]  # the shell only follows its source


@pytest.mark.parametrize(("template", "message"), [(None, "More than one model"), ("Bal_R", "Bal_R")])
def test_models_that_clash_or_a_mistyped_template_stop_the_start(clinic, trained, tmp_path, template, message):
    (tmp_path / "clinic.toml").write_text(TEMPLATE.replace("2:Ball_R", template or ""))
    config = clinic.config(model=[trained.model] * 2, template=template and tmp_path / "clinic.toml")
    with pytest.raises(InputError, match=message), running(config):
        pass


def test_a_surname_in_the_roi_names_that_came_with_the_ct_stays_out_of_the_log(tps, trained, tmp_path, caplog):
    datasets = sorted(map(dcmread, write_export(toy_case(7), tmp_path / "export").iterdir()), key=lambda d: d.Modality)
    for dataset in datasets:
        dataset.PatientName = "HANSEN^Eva"
    datasets[-1].StructureSetROISequence[0].ROIName = "GTV_Hansen2"
    datasets[-1].ROIContourSequence[0].ContourSequence[0].ContourData = [0, 0, 0, 5, 0, 40, 5, 5, 80]
    with caplog.at_level(logging.INFO, "nnunet_pelvic"), running(tps.config(model=trained.model)):
        tps.send(datasets)
        job = tps.job("sent")
    assert "GTV_***2" in caplog.text and "Hansen" not in caplog.text + job.reason


def top(structure_set, name):
    index = [roi.ROIName for roi in structure_set.StructureSetROISequence].index(name)
    return max(contour.ContourData[2] for contour in structure_set.ROIContourSequence[index].ContourSequence)
