"""Fine-tuning from models of nnU-Net's own trainers, and training its networks from scratch."""

import numpy as np
import pytest
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.experiment_planning.experiment_planners.resencUNet_planner import ResEncUNetPlanner

from nnunet_pelvic import paths
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.plans import CONFIGURATION
from nnunet_pelvic.trainers.adoption import adopt_plans
from nnunet_pelvic.trainers.jobs import FoldJob
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.run import Run
from nnunet_pelvic.trainers.train import train
from tests.stock_models import stock_model
from tests.toy import dsc, toy_case, toy_protocol, write_toy_cohort

SOFTMAX = {"background": 0, "liver": 1, "tube": 2}
REGIONS = {"background": 0, "liver": [1, 2], "tube": 2}


@pytest.mark.parametrize(
    ("labels", "planner", "reader", "spacing"),
    [
        (SOFTMAX, ExperimentPlanner, "NibabelIOWithReorient", [2.5, 2.5, 6.0]),
        (REGIONS, ResEncUNetPlanner, "SimpleITKIO", [3.0, 2.5, 2.5]),
    ],
)
def test_the_first_step_starts_from_what_the_base_computes(tmp_path, labels, planner, reader, spacing):
    folder = stock_model(CONFIGURATION, reader, spacing, labels, planner)
    base, is_ras = load_model(folder), reader != "SimpleITKIO"
    convert(write_toy_cohort(tmp_path / "export", 2), 1, toy_protocol())
    dataset = Dataset(paths.raw_dataset(1))
    plans = dataset.plans_like(base, "Tuned", orientation="LPS")
    dataset.preprocess(plans)
    trainer = FoldJob(plans, dataset.preprocessed, CONFIGURATION, "all", "cpu", Run(base=folder)).trainer()
    trainer.initialize()
    assert plans.configuration().spacing == tuple(spacing)

    tile = torch.randn(*base.coarse.info.patch)
    flips = (-1, -2) if is_ras else ()
    theirs = torch.from_numpy(base.coarse.ensemble("cpu").logits(tile.flip(flips).numpy(), 0)).flip(flips)
    ours = trainer.network(tile[None, None])[0][0, dataset.info.protocol.names.index("Tube")]
    torch.testing.assert_close(ours, theirs[2] - theirs[0] if labels is SOFTMAX else theirs[1], atol=1e-3, rtol=1e-3)


def test_a_base_of_unknown_orientation_is_refused(tmp_path):
    folder = stock_model(CONFIGURATION, "SimpleITKIO", [3.0, 2.5, 2.5])
    convert(write_toy_cohort(tmp_path / "export", 2), 1, toy_protocol())
    with pytest.raises(InputError, match="orientation="):
        train(1, base=folder)


def test_a_recipe_can_choose_nnunets_network(tmp_path):
    convert(
        write_toy_cohort(tmp_path / "export"),
        1,
        toy_protocol({"network": "nnunet-residual"}),
    )
    torch.manual_seed(0)
    model = load_model(train(1, folds=["all"], device="cpu"))
    assert model.coarse.info.trainer == "MaskedResidualTrainer"
    case = toy_case(7)
    masks = delineate(case.ct, Segmenter(model)).masks
    assert np.mean([dsc(masks[structure.name], structure.shape) for structure in case.structures[:2]]) > 0.8


def test_the_planned_network_is_kept_or_its_replacement_is_announced(tmp_path, caplog):
    plans = load_model(
        stock_model(CONFIGURATION, "SimpleITKIO", [3.0, 2.5, 2.5], planner=ResEncUNetPlanner)
    ).coarse.info.plans
    convert(write_toy_cohort(tmp_path / "export", 2), 1, toy_protocol())
    info = Dataset(paths.raw_dataset(1)).info
    planned = plans.configuration().architecture.arch_kwargs
    kept = adopt_plans(plans, CONFIGURATION, info, "nnunet-residual").configuration().architecture.arch_kwargs
    assert planned.items() <= kept.items()
    assert "in place of" not in caplog.text
    adopt_plans(plans, CONFIGURATION, info, "pelvic-unet")
    assert "To keep that one, use -tr MaskedResidualTrainer" in caplog.text
