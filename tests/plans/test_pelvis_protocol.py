"""The first paper's recipe, from the built-in protocol to nnU-Net's own export."""

import numpy as np
import pytest
import torch
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.plugin.labels import OverlapLabelManager
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.trainers.pelvic import PelvicSATrainer
from nnunet_pelvic.trainers.preparation import Dataset


@pytest.fixture
def patient():
    return phantom("pelvis", 0)


@pytest.fixture
def dataset(tmp_path, patient):
    write_mask_folder(patient, tmp_path / "export" / "a")
    return Dataset(convert(tmp_path / "export", 1, "pelvis").folder)


def test_plans_and_trainer_follow_the_paper(dataset):
    plans = dataset.plan("paper").to_dict()
    configuration = plans["configurations"]["3d_fullres"]
    assert [configuration[key] for key in ("spacing", "patch_size", "batch_size")] == [[3, 1, 1], [80, 160, 160], 2]
    ct, labels = (read_volume(next((dataset.raw / part).iterdir())).array for part in ("imagesTr", "labelsTr"))
    organs, intensity = ct[labels > 0], plans["foreground_intensity_properties_per_channel"]["0"]
    planned = [intensity[key] for key in ("mean", "std", "percentile_00_5", "percentile_99_5")]
    assert planned == pytest.approx([organs.mean(), organs.std(), *np.percentile(organs, [5, 95])], abs=1)

    trainer = PelvicSATrainer(plans, "3d_fullres", "all", dataset.json, torch.device("cpu"))
    trainer.initialize()
    assert sum(parameter.numel() for parameter in trainer.network.parameters()) == 27_645_782
    assert (type(trainer.optimizer), trainer.initial_lr, trainer.schedule.total_steps) == (
        torch.optim.Adam,
        0.01,
        250_000,
    )


@pytest.mark.parametrize("save_probabilities", [False, True])
def test_perfect_logits_give_all_ten_structures_back(dataset, patient, tmp_path, save_probabilities):
    plans = dataset.plan("paper").to_dict()
    plans["configurations"]["3d_fullres"]["spacing"] = list(patient.ct.grid.spacing)
    manager = PlansManager(plans)
    configuration = manager.get_configuration("3d_fullres")
    image, labels = (str(next((dataset.raw / part).iterdir())) for part in ("imagesTr", "labelsTr"))
    _, seg, properties = configuration.preprocessor_class(False).run_case(
        [image], labels, manager, configuration, dataset.json
    )
    regions = manager.get_label_manager(dataset.json).foreground_regions
    logits = torch.from_numpy(np.stack([np.where(np.isin(seg[0], region), 9.0, -9.0) for region in regions])).half()

    out = str(tmp_path / "out")
    export_prediction_from_logits(logits, properties, configuration, manager, dataset.json, out, save_probabilities, 2)
    found = decode(read_volume(tmp_path / "out.nii.gz"), dataset.info)
    truth = {structure.name: structure.shape for structure in patient.structures}
    assert len(found) == 10
    assert all(np.array_equal(mask.to_array(), truth[name].to_array()) for name, mask in found.items())


def test_a_combination_without_a_code_becomes_the_likeliest_one_with():
    manager = OverlapLabelManager({"background": 0, "a": [1, 1], "b": [2, 3], "c": [3, 3]}, [1, 2, 3])
    logits = np.array([[5, 1, -1, -2], [2, 4, -1, -1], [-3, 3, -1, 6]], np.float32)[:, None, None]
    assert manager.convert_logits_to_segmentation(logits).ravel().tolist() == [1, 3, 0, 3]
