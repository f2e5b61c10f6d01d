import numpy as np
import pytest

from benchmarks.analytic import GRIDS, draw_box
from nnunet_pelvic import evaluate
from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.structures.template import Template

GRID = GRIDS["2 x 2 x 3 mm"]


def scores(tmp_path, entries, reference, prediction, **options):
    """Each side is boxes of 20 x 21 mm in y and z, given by their extent in x. No side has a CT."""
    for side, boxes in ("reference", reference), ("prediction", prediction):
        masks = {name: draw_box((x, -9, -10.5), (end, 11, 10.5), GRID).on(GRID) for name, (x, end) in boxes.items()}
        cropped = {n: Mask.from_array(m.to_array()[13:22], GRID.crop(np.s_[13:22, :, :])) for n, m in masks.items()}
        write_mask_folder(Case("p", None, tuple(Structure(*item) for item in cropped.items())), tmp_path / side / "p")
    template = Template.model_validate({"structures": entries})
    paths = [tmp_path / name for name in ("reference", "prediction", "report")]
    evaluation = evaluate(*paths, template=template, metrics_only=True, **options)
    return {score.structure: score.metrics.dsc for score in evaluation.scores}, evaluation


def test_both_sides_are_cropped_by_the_references_target(tmp_path):
    entries = [
        {"name": "Enddarm", "from": "Rectum"},
        {"name": "Less", "from": "Enddarm", "minus": "PTV*"},
        {"name": "PTV"},
    ]
    found, _ = scores(tmp_path, entries, {"Retto": (-19, 21), "PTV": (1, 41)}, {"Rectum": (-9, 21), "Bladder": (1, 9)})
    assert found == pytest.approx({"Enddarm": 60 / 70, "Less": 20 / 30})


def test_a_drawn_target_stands_for_one_that_the_template_would_derive(tmp_path):
    entries = [{"name": "PTV", "from": "CTV", "margin_mm": 5}, {"name": "Less", "from": "Rectum", "minus": "PTV*"}]
    found, _ = scores(tmp_path, entries, {"Rectum": (-19, 21), "PTV": (1, 41)}, {"Rectum": (-9, 21)})
    assert found == pytest.approx({"Less": 20 / 30})


def test_a_margin_has_room_where_no_side_has_a_scan(tmp_path):
    entries = [{"name": "PRV", "from": "Rectum", "margin_mm": {"superior": 11}}]
    _, evaluation = scores(tmp_path, entries, {"Rectum": (-19, 21)}, {"Rectum": (-9, 21)})
    assert evaluation.scores[0].metrics.reference_cc == pytest.approx(40 * 20 * 33 / 1000)


def test_a_prediction_never_borrows_an_organ_from_the_reference(tmp_path):
    entries = [{"name": "Rectum"}, {"name": "Both", "from": ["Rectum", "Bladder"]}]
    reference = {"Rectum": (-19, 1), "Bladder": (1, 21)}
    found, evaluation = scores(tmp_path, entries, reference, {"Rectum": (-9, 1)}, protocol="pelvis")
    assert found["Both"] == 0
    assert any(note.detail == "Both is not derived: Bladder is missing." for note in evaluation.notes)


def test_a_union_that_the_reference_has_only_in_parts_is_a_source(tmp_path):
    entries = [{"name": "Left", "from": "Bowel", "half": "left"}]
    reference = {"Bowel_Small": (-19, 1), "Bowel_Large": (1, 21)}
    found, _ = scores(tmp_path, entries, reference, {"Bowel": (-19, 29)}, protocol="pelvis")
    assert found == pytest.approx({"Left": 2 * 16 / (20 + 24)})
