"""Tiny networks in TotalSegmentator's folders, against its steps as nibabel, SciPy and nnU-Net compute them."""

import shutil

import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from scipy import ndimage

from benchmarks import stand_in_parts
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.package import package
from nnunet_pelvic.model.totalsegmentator import PARTS
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.service.config import load_config
from nnunet_pelvic.service.contourer import LoadedModels
from nnunet_pelvic.structures.template import Template
from nnunet_pelvic.trainers.train import train
from tests.toy import dsc, toy_case, toy_protocol, write_toy_cohort

pytestmark = pytest.mark.filterwarnings("ignore:Detected old nnU-Net plans")

FOUND = {291: "urinary_bladder", 292: "sacrum", 294: "hip_left", 297: "hip_left", 298: "hip_left"}
TEMPLATE = Template.model_validate({"structures": [{"name": "urinary_bladder"}, {"name": "hip_left"}]})


def bright_spots(number):
    """It finds the brightest parts of a tile, moved to one side, so that a wrong orientation shows."""
    network = stand_in_parts._network((2, 2), len(PARTS[number].classes) + 1)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
                layer.weight.zero_(), layer.bias.zero_()
        first, second = (block.conv.weight for block in network.encoder.stages[0][0].convs)
        third, fourth = (block.conv.weight for block in network.decoder.stages[0].convs)
        first[0, 0] = 1
        second[0, 0, 1, 1, 1] = third[0, 2, 1, 0, 0] = fourth[0, 0, 1, 1, 0 if number == 291 else 2] = 1
        head, output = network.decoder.seg_layers[-1], PARTS[number].classes.index(FOUND[number]) + 1
        head.bias[1:] = -30
        head.weight[output, 0], head.bias[output] = 5, -15
    return network


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    home = tmp_path_factory.mktemp("weights")
    for number in FOUND:
        part, plans = PARTS[number], stand_in_parts._plans(number, 2)
        plans["configurations"]["3d_fullres"] |= {
            "patch_size": [24, 32, 32],
            "UNet_base_num_features": 2,
            "unet_max_num_features": 2,
        }
        plans["foreground_intensity_properties_per_channel"] = {
            "0": {"mean": 0, "std": 99, "percentile_00_5": 0, "percentile_99_5": 999}
        }
        folder = home / stand_in_parts.FOLDERS[number] / f"{part.trainer}__nnUNetPlans__3d_fullres"
        labels = {name: value for value, name in enumerate(["background", *part.classes])}
        write_json(folder / "plans.json", plans)
        write_json(folder / "dataset.json", {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"})
        (folder / "fold_0").mkdir()
        record = {"trainer_name": part.trainer, "init_args": {"configuration": "3d_fullres"}}
        torch.save(
            record | {"network_weights": bright_spots(number).state_dict()}, folder / "fold_0/checkpoint_final.pth"
        )
    return home


@pytest.fixture(autouse=True)
def _installed(weights, monkeypatch):
    monkeypatch.setenv("TOTALSEG_WEIGHTS_PATH", str(weights))


def labels_of(image, numbers):
    """Each voxel's class, for a NIfTI image in RAS."""
    values, spacing = image.get_fdata(), PARTS[numbers[0]].spacing_mm
    resampled = ndimage.zoom(values, np.divide(image.header.get_zooms(), spacing), order=1, mode="nearest").astype(int)
    painted = np.zeros(resampled.shape, np.uint16)
    for number in numbers:
        predictor = nnUNetPredictor(0.8, True, False, False, torch.device("cpu"), allow_tqdm=False)
        predictor.initialize_from_trained_model_folder(str(PARTS[number].folder(number)), (0,))
        found = predictor.predict_single_npy_array(resampled.T[None].astype(np.float32), {"spacing": [spacing] * 3})
        painted[found.T > 0] = number
    return ndimage.zoom(painted, np.divide(values.shape, painted.shape), order=0, mode="nearest")


def test_exact_takes_totalsegmentators_steps(tmp_path):
    write_volume(toy_case(7).ct, tmp_path / "ct.nii.gz")
    image = nibabel.as_closest_canonical(nibabel.load(tmp_path / "ct.nii.gz"))
    (found,) = ndimage.find_objects((labels_of(image, [298]) > 0).astype(int))
    margins = (20 / np.array(image.header.get_zooms())).astype(int)
    box = tuple(slice(max(part.start - mm, 0), part.stop + mm) for part, mm in zip(found, margins, strict=True))
    labels = np.zeros(image.shape, np.uint16)
    labels[box] = labels_of(image.slicer[box], [291, 294])
    nibabel.save(nibabel.Nifti1Image(labels, image.affine), tmp_path / "labels.nii.gz")
    expected = read_volume(tmp_path / "labels.nii.gz").array

    (result,) = contour(
        tmp_path / "ct.nii.gz", "totalsegmentator", tmp_path / "out", Options(template=TEMPLATE, exact=True)
    )
    drawn = {
        structure.name: structure.shape.to_array() for structure in find_cases(result.folder).cases[0].structures()
    }
    for number in (291, 294):
        ours, theirs = drawn[FOUND[number]], expected == number
        assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) > 0.99


def test_only_the_parts_that_a_template_needs_are_read():
    assert list(load_model("totalsegmentator", template=TEMPLATE).stages) == ["coarse", "part_294", "scout"]
    bladder = Template.model_validate({"structures": [{"name": "Bladder"}, {"name": "PTV"}]})
    assert load_model("totalsegmentator", template=bladder).protocol.names == ("urinary_bladder",)
    assert list(load_model("totalsegmentator-3mm").stages) == ["coarse", "scout"]


def test_missing_weights_name_the_command_that_fetches_them(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("TOTALSEG_WEIGHTS_PATH")
    monkeypatch.setenv("TOTALSEG_HOME_DIR", str(tmp_path / "home"))
    write_mask_folder(toy_case(7), tmp_path / "p")
    assert (
        "`totalseg_download_weights -t total`"
        in cli("contour", tmp_path / "p", "-m", "totalsegmentator", "-o", tmp_path / "o").err
    )
    with pytest.raises(InputError, match="-t total_fast"):
        load_model("totalsegmentator-3mm")


def test_weights_with_other_classes_are_refused(weights, tmp_path, monkeypatch):
    copy = shutil.copytree(weights, tmp_path / "weights")
    shutil.rmtree(copy / stand_in_parts.FOLDERS[292])
    shutil.copytree(copy / stand_in_parts.FOLDERS[291], copy / stand_in_parts.FOLDERS[292])
    monkeypatch.setenv("TOTALSEG_WEIGHTS_PATH", str(copy))
    with pytest.raises(InputError, match="not the model of 26 classes"):
        load_model("totalsegmentator")


def test_the_node_delivers_the_built_in_template(tmp_path):
    config = load_config(
        None, model=["totalsegmentator"], state=tmp_path / "s", allow=["CT"], import_folder=tmp_path / "i"
    )
    flags = LoadedModels(config)(
        write_export(toy_case(7), tmp_path / "p", structures=False), config.default, tmp_path / "o"
    )
    names = [roi.name for roi in find_cases(tmp_path / "o" / "p" / "rtstruct.dcm").cases[0].structures()]
    assert names[:5] == ["External", "Bladder", "Prostate", "Femur_L", "Femur_R"]
    assert "Prostate was not found." in flags


def test_a_package_of_its_parts_runs_without_them(weights, tmp_path, monkeypatch):
    write_mask_folder(toy_case(7), tmp_path / "p")
    before = sorted(weights.rglob("*"))
    manifest = package("totalsegmentator", tmp_path / "parts.zip", template=TEMPLATE, scans=tmp_path / "p")
    assert manifest.proof.patients == 1
    contour(tmp_path / "p", "totalsegmentator", tmp_path / "folders", Options(template=TEMPLATE))
    assert sorted(weights.rglob("*")) == before
    monkeypatch.setenv("TOTALSEG_WEIGHTS_PATH", str(tmp_path / "nowhere"))
    contour(tmp_path / "p", tmp_path / "parts.zip", tmp_path / "package", Options(template=TEMPLATE))
    first, second = (find_cases(tmp_path / name).cases[0].structures() for name in ("folders", "package"))
    assert min(dsc(a.shape, b.shape) for a, b in zip(first, second, strict=True)) > 0.97


def test_training_starts_from_the_part_that_has_the_protocols_organs(tmp_path, capsys):
    protocol = toy_protocol({"epochs": 1, "steps_per_epoch": 1}).model_dump()
    protocol["structures"] = [{"name": "Bone_Pelvic_L", "aliases": ["Ball_L", "hip_left"]}, {"name": "Tube"}]
    convert(write_toy_cohort(tmp_path / "export", 2), 1, type(toy_protocol()).model_validate(protocol))
    model = load_model(train(1, base="totalsegmentator", folds=["all"], device="cpu"))
    assert "outputs kept from the general model: Bone_Pelvic_L" in capsys.readouterr().err
    assert model.coarse.info.configuration.architecture.arch_kwargs["flips"] == [1, 2]
