import numpy as np
import pytest
import torch

from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.model.prediction import Field
from nnunet_pelvic.trainers.distill import distill
from nnunet_pelvic.trainers.student import beliefs_on, spacings_that_keep, student_plans
from tests.toy import toy_case

GRID = Grid((40, 90, 90), (3.0, 1.0, 1.0))


def ball(radius_mm):
    offsets = (np.moveaxis(np.indices(GRID.shape), 0, -1) - np.divide(GRID.shape, 2)) * GRID.spacing
    return Field(Volume(np.float32(4) * (radius_mm - np.linalg.norm(offsets, axis=-1)).astype(np.float32), GRID))


def test_beliefs_on_coarse_voxels_keep_the_volume():
    coarse = GRID.with_shape((30, 30, 30))
    assert beliefs_on(ball(20), coarse).sum() * np.prod(coarse.spacing) == pytest.approx(
        4 / 3 * np.pi * 20**3, rel=0.02
    )


def test_a_small_structure_keeps_the_voxels_fine():
    def coarsest(**fields):
        return next(spacings_that_keep([fields], list(fields), GRID.spacing)).tolist()

    assert coarsest(large=ball(40)) == [4, 4, 4]
    assert coarsest(large=ball(40), lens=ball(3.2))[1] < 2


def test_a_student_is_no_wider_than_its_teacher(trained):
    with pytest.raises(InputError, match="from 2 to 8"):
        student_plans(load_model(trained.model).coarse.info.plans, np.array([3, 3, 3]), 16)


def test_a_student_learns_from_the_ensemble_and_is_scored_beside_it(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.trainers.student.VOXELS_MM", (3.2,))
    monkeypatch.setattr("nnunet_pelvic.trainers.student.LEAST_KEPT", 0)
    monkeypatch.setattr("nnunet_pelvic.trainers.distill.MEAN_LOSS", 0.2)
    monkeypatch.setattr("nnunet_pelvic.trainers.distill.WORST_LOSS", 0.2)
    write_mask_folder(toy_case(7), tmp_path / "test" / "a")
    write_mask_folder(toy_case(8, without=("Ball_L", "Ball_R", "Tube")), tmp_path / "more" / "b")
    torch.manual_seed(0)
    result = distill(trained.model, unlabelled=tmp_path / "more", test=tmp_path / "test", width=8)
    student = load_model(result.student).coarse.info
    assert student.folds == ("all",)
    assert student.configuration.spacing == (3.2, 3.2, 3.2)
    assert student.configuration.architecture.arch_kwargs["attention_groups"] is None
    assert result.held_out
    assert result.passed
    assert min(result.evaluation.mean_dsc(name)["a"] for name in ("ensemble", "student")) > 0.8


def test_a_student_that_fails_its_check_is_followed_by_a_larger_one(trained, monkeypatch):
    monkeypatch.setattr("nnunet_pelvic.trainers.student.VOXELS_MM", ())
    monkeypatch.setattr("nnunet_pelvic.trainers.distill.COMPARED_PATIENTS", 1)
    monkeypatch.setattr("nnunet_pelvic.trainers.distill.MEAN_LOSS", -1)
    monkeypatch.setattr("nnunet_pelvic.trainers.distill.MOST_WIDTH", 4)
    result = distill(trained.model, minutes=0.01)
    assert load_model(result.student).coarse.info.width == 8
    assert len(list(result.student.parent.glob("*Student__*"))) == 2
    assert "FAILS its check" in result.verdict
