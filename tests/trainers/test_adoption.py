import pytest
import torch

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.trainers.adoption import adopt_plans, recipe_for
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.resunet import ResUNet3DTrainer
from tests.toy import toy_protocol


def test_a_trainer_that_would_drop_the_protocols_recipe_is_refused(trained):
    dataset = Dataset(paths.raw_dataset(1))
    with pytest.raises(InputError, match=r"learning_rate.*-tr PelvicSATrainer"):
        ResUNet3DTrainer(dataset.plan("full").to_dict(), "3d_fullres", 0, dataset.json, torch.device("cpu"))


def test_a_protocol_that_states_only_the_length_of_its_run_suits_either_trainer(trained):
    dataset = Dataset(paths.raw_dataset(1))
    info = dataset.info.model_copy(update={"protocol": toy_protocol({"features": None, "learning_rate": None})})
    plans = adopt_plans(dataset.plan("full"), "3d_fullres", info, "resunet3d")
    assert plans.configuration().architecture.network_class_name.endswith("ResUNet3D")
    assert recipe_for(plans, info, "resunet3d").epochs == 2
