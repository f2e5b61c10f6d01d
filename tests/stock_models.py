"""Model folders as nnU-Net's own planners and trainer leave them, for a dataset that this project did not make."""

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_pelvic import paths
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.image_files import write_volume
from tests.toy import toy_case

LABELS = {"background": 0, "a_rather_long_structure_name": 1, "kidney_left": 2}


def stock_model(configuration, reader, spacing, labels=LABELS, planner=ExperimentPlanner):
    """A stock network with large random weights, whose many ragged surfaces make a hard test."""
    raw = paths.root("nnUNet_raw") / "Dataset007_public"
    dataset = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": 1, "file_ending": ".nii.gz"}
    has_regions = any(isinstance(value, list) for value in labels.values())
    dataset |= {"regions_class_order": [1, 2]} if has_regions else {}
    write_json(raw / "dataset.json", dataset := dataset | {"overwrite_image_reader_writer": reader})
    (raw / "imagesTr").mkdir()
    write_volume(toy_case(0).ct, raw / "imagesTr" / "a_0000.nii.gz")
    intensities = {"0": {"mean": 0, "std": 200, "percentile_00_5": -900, "percentile_99_5": 400}}
    fingerprint = {"spacings": [spacing], "shapes_after_crop": [[16, 24, 24]], "median_relative_size_after_cropping": 1}
    write_json(
        paths.root("nnUNet_preprocessed") / raw.name / "dataset_fingerprint.json",
        fingerprint | {"foreground_intensity_properties_per_channel": intensities},
    )
    planner = planner(7)
    planner.UNet_base_num_features = 4
    plans = planner.plan_experiment()
    torch.manual_seed(1)
    manager = PlansManager(plans)
    network = nnUNetTrainer.build_network_architecture(
        manager, manager.get_configuration(configuration), 1, 3 - has_regions, False
    )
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
