"""Models from nnU-Net's own trainer, on a dataset that this project did not make."""

import json

import numpy as np
import pytest
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.segment import Segmenter, Settings
from tests.toy import toy_case

LABELS = {"background": 0, "a_rather_long_structure_name": 1, "kidney_left": 2}


def stock_model(configuration, reader, spacing):
    """A stock network with large random weights, whose many ragged surfaces make a hard test."""
    raw = paths.root("nnUNet_raw") / "Dataset007_public"
    dataset = {"channel_names": {"0": "CT"}, "labels": LABELS, "numTraining": 1, "file_ending": ".nii.gz"}
    write_json(raw / "dataset.json", dataset := dataset | {"overwrite_image_reader_writer": reader})
    (raw / "imagesTr").mkdir()
    write_volume(toy_case(0).ct, raw / "imagesTr" / "a_0000.nii.gz")
    intensities = {"0": {"mean": 0, "std": 200, "percentile_00_5": -900, "percentile_99_5": 400}}
    fingerprint = {"spacings": [spacing], "shapes_after_crop": [[16, 24, 24]], "median_relative_size_after_cropping": 1}
    write_json(
        paths.root("nnUNet_preprocessed") / raw.name / "dataset_fingerprint.json",
        fingerprint | {"foreground_intensity_properties_per_channel": intensities},
    )
    planner = ExperimentPlanner(7)
    planner.UNet_base_num_features = 4
    plans = planner.plan_experiment()
    torch.manual_seed(1)
    manager = PlansManager(plans)
    network = nnUNetTrainer.build_network_architecture(manager, manager.get_configuration(configuration), 1, 3, False)
    network.decoder.seg_layers[-1].weight.data *= 10
    folder = paths.root("nnUNet_results") / "model"
    write_json(folder / "plans.json", plans)
    write_json(folder / "dataset.json", dataset)
    (folder / "fold_0").mkdir()
    record = {
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": configuration},
        "_best_ema": np.float32(0.5),
    }
    torch.save(record | {"network_weights": network.state_dict()}, folder / "fold_0" / "checkpoint_final.pth")
    return folder


@pytest.mark.parametrize(
    ("configuration", "reader", "spacing"),
    [
        ("3d_fullres", "SimpleITKIO", [3.0, 2.5, 2.5]),
        ("3d_fullres", "NibabelIOWithReorient", [3.0, 4.0, 4.0]),
        ("3d_fullres", "SimpleITKIO", [10.0, 3.0, 3.0]),
        ("2d", "NibabelIO", [3.0, 2.0, 2.0]),
    ],
)
def test_contour_gives_nnunets_masks(tmp_path, configuration, reader, spacing):
    folder, ct = stock_model(configuration, reader, spacing), toy_case(7).ct
    write_volume(ct, tmp_path / "ct.nii.gz")
    predictor = nnUNetPredictor(
        use_mirroring=False, device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False
    )
    predictor.initialize_from_trained_model_folder(str(folder), (0,))
    io = predictor.plans_manager.image_reader_writer_class()
    image, properties = io.read_images([str(tmp_path / "ct.nii.gz")])
    io.write_seg(predictor.predict_single_npy_array(image, properties), str(tmp_path / "labels.nii.gz"), properties)
    labels = read_volume(tmp_path / "labels.nii.gz").array

    for name, mask in delineate(ct, Segmenter(load_model(folder), Settings(exact=True)), smooth=False).masks.items():
        # nnU-Net blends in 16 bits, which leaves no digits in the outermost voxels of a tile.
        ours, theirs = (voxels[3:-3, 4:-4, 4:-4] for voxels in (mask.to_array(), labels == LABELS[name]))
        assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) > 0.995


def test_plans_from_before_nnunet_2_4_give_the_same_network():
    folder = stock_model("3d_fullres", "SimpleITKIO", [3.0, 2.5, 2.5])
    tile = torch.randn(1, 1, *load_model(folder).coarse.info.configuration.patch_size)
    expected = load_model(folder).coarse.networks()[0](tile)
    plans = json.loads((folder / "plans.json").read_text())
    plans["foreground_intensity_properties_by_modality"] = plans.pop("foreground_intensity_properties_per_channel")
    configuration = plans["configurations"]["3d_fullres"]
    arguments = configuration.pop("architecture")["arch_kwargs"]
    configuration |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 4,
        "unet_max_num_features": 320,
        "n_conv_per_stage_encoder": arguments["n_conv_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "num_pool_per_axis": [2, 2, 2],
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
    }
    write_json(folder / "plans.json", plans)
    with pytest.warns(UserWarning, match="old nnU-Net plans"):
        model = load_model(folder)
    assert torch.equal(model.coarse.networks()[0](tile), expected)


def test_a_model_for_another_modality_is_refused():
    folder = stock_model("3d_fullres", "SimpleITKIO", [3.0, 2.5, 2.5])
    write_json(
        folder / "dataset.json", json.loads((folder / "dataset.json").read_text()) | {"channel_names": {"0": "T2"}}
    )
    with pytest.raises(InputError, match="a model for T2"):
        load_model(folder)
