import numpy as np
import torch

from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.package import package
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.trainers.train import train
from tests.toy import dsc, toy_case, toy_protocol, write_toy_cohort


def test_two_stages_are_one_model_and_nothing_is_invented_without_a_landmark(tmp_path):
    refine = {"structures": ["Ball_R"], "landmarks": ["Ball_L"], "spacing_mm": [3, 2.5, 2.5]}
    recipe = {"spacing_mm": [6, 5, 5], "patch": [16, 16, 24], "epochs": 1, "steps_per_epoch": 100}
    convert(write_toy_cohort(tmp_path / "export"), 1, toy_protocol(recipe, refine=refine))
    torch.manual_seed(0)
    folder = train(1, folds=["all"])
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]
    package(folder, tmp_path / "model.zip", int8=False)
    segmenter, case = Segmenter(load_model(tmp_path / "model.zip")), toy_case(7)
    truth = {structure.name: structure.shape for structure in case.structures}

    found = delineate(case.ct, segmenter).masks
    assert dsc(truth["Ball_R"], found["Ball_R"]) > 0.9
    assert found["Balls"].to_array()[found["Ball_R"].to_array()].all()

    blind = delineate(
        Volume(np.where(truth["Ball_L"].to_array(), 0, case.ct.array), case.ct.grid), segmenter, force=True
    )
    assert blind.masks["Ball_R"].empty
    assert "none of its landmarks" in blind.quality.structures["Ball_R"].flags[0].message
