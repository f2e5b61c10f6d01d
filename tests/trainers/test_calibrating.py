from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.package import package
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.calibration import read_outcomes
from nnunet_pelvic.trainers import base
from nnunet_pelvic.trainers.train import train
from tests.toy import dsc, toy_case, toy_protocol, write_toy_cohort


def test_each_fold_records_its_held_out_contours(trained):
    outcomes = read_outcomes(trained.model, ["0", "1"])
    assert [outcome.structure for outcome in outcomes].count("Ball_L") == 2
    assert min(outcome.dsc for outcome in outcomes) > 0.5


def test_a_model_of_every_case_is_calibrated_on_patients_before_it_trains_on_them(tmp_path, monkeypatch):
    seen, calibrate = [], base.calibrate

    def watched(trainer, withheld, deadline):
        seen.extend([{case.stem.name for case in trainer.dataloader_train.cases}, set(withheld), trainer])
        calibrate(trainer, withheld, deadline)

    monkeypatch.setattr(base, "calibrate", watched)
    convert(write_toy_cohort(tmp_path / "export", 25), 1, toy_protocol({"epochs": 1, "steps_per_epoch": 100}))
    folder = train(1, folds=["all"], device="cpu")
    before, withheld, trainer = seen
    assert len(withheld) == 5
    assert not before & withheld
    assert len(trainer.dataloader_train.cases) == 25

    package(folder, tmp_path / "model.zip", int8=False)
    case = toy_case(30)
    result = delineate(case.ct, Segmenter(load_model(tmp_path / "model.zip")))
    ball = result.quality.structures["Ball_L"]
    assert abs(ball.confidence - dsc(case.structures[0].shape, result.masks["Ball_L"])) < 0.05
    assert ball.interval[0] < ball.confidence < ball.interval[1]
    assert result.quality.confidence_from == "held-out patients"
