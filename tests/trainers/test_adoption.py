import torch

from nnunet_pelvic import paths
from nnunet_pelvic.trainers.adoption import recipe_for
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.resunet import ResUNet3DTrainer
from tests.toy import RECIPE


def test_the_other_networks_trainer_keeps_the_protocols_recipe_and_says_so(trained, caplog):
    dataset = Dataset(paths.raw_dataset(1))
    trainer = ResUNet3DTrainer(dataset.plan("full").to_dict(), "3d_fullres", 0, dataset.json, torch.device("cpu"))
    assert trainer.initial_lr == RECIPE["learning_rate"]
    assert trainer.configuration_manager.network_arch_init_kwargs["features_per_stage"] == RECIPE["features"]
    assert "has a recipe for pelvic-unet" in caplog.text


def test_plans_of_an_earlier_release_go_on_with_the_recipe_that_they_began_with(trained):
    dataset = Dataset(paths.raw_dataset(1))
    plans = dataset.plan("full")
    earlier = plans.changed(origin=plans.ours.changed(format_version=1, size="paper"))
    assert recipe_for(earlier, dataset.info, "resunet3d").learning_rate == 0.002
