import json
from dataclasses import replace

import numpy as np
import pytest
import tomli_w
from pydicom import dcmread

from nnunet_pelvic import Options, contour, evaluate, load_model
from nnunet_pelvic.case import Structure
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.geometry.contours import Contours
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.phantoms.export import write_export
from tests.toy import toy_case

CASE = toy_case(5)
ENTRIES = [
    {"name": "Kugel", "from": "1:Ball_L", "color": "#010203"},
    {"name": "Rohr", "from": "2:Tube"},
    {"name": "Rohr_PRV", "from": "Rohr", "margin_mm": 4, "within": "External", "minus": "PTV"},
    {"name": "Boost", "from": "Kugel", "within": "GTV"},
    {"name": "PTV"},
    {"name": "GTV", "from": []},
]


def save(file, entries):
    file.write_text(tomli_w.dumps({"label": "Clinic", "structures": entries}))
    return file


@pytest.fixture(scope="module")
def run(_trained, tmp_path_factory):
    """One patient, through two models that draw the same structures."""
    home = tmp_path_factory.mktemp("templated")
    options = Options(template=save(home / "t.toml", ENTRIES))
    contour(write_export(CASE, home / "p"), [load_model(_trained.model)] * 2, home / "out", options)
    return home


def test_the_set_holds_the_templates_entries_and_its_label(run, dicom_errors):
    found = read_structures(run / "out/p/rtstruct.dcm")
    assert [structure.name for structure in found] == [entry["name"] for entry in ENTRIES]
    assert [structure.ours for structure in found] == [True, True, True, False, False, False]
    assert [found[0].color, found[0].original_name] == [(1, 2, 3), "Ball_L"]
    assert dcmread(run / "out/p/rtstruct.dcm").StructureSetLabel == "Clinic"
    assert dicom_errors(run / "out/p/rtstruct.dcm") == []


def test_a_derived_roi_names_its_model_and_the_cut_of_its_source(run):
    quality = json.loads((run / "out/p/quality.json").read_text())
    model, prv = quality["models"][1], read_structures(run / "out/p/rtstruct.dcm")[2]
    assert prv.model == ", ".join(model[key] for key in ("name", "date", "digest", "precision"))
    assert "Rohr: Cut above z = " in prv.note
    assert quality["structures"]["Rohr_PRV"]["notes"][0] in prv.note
    assert quality["structures"]["Rohr_PRV"]["confidence"] == quality["structures"]["Rohr"]["confidence"]


def test_the_quality_file_flags_what_was_left_empty(run):
    structures = json.loads((run / "out/p/quality.json").read_text())["structures"]
    assert list(structures) == ["Kugel", "Rohr", "Rohr_PRV", "Boost"]
    assert structures["Boost"]["flags"][0]["message"] == "Boost is left empty: GTV is missing."


@pytest.mark.parametrize("reference_names", [{}, {"Ball_L": "Kugel", "Tube": "Rohr"}])
def test_a_plain_evaluation_finds_the_renamed_structures_and_misses_no_other(run, tmp_path, reference_names):
    structures = tuple(replace(s, name=reference_names.get(s.name, s.name)) for s in CASE.structures)
    reference = write_export(replace(CASE, structures=structures), tmp_path / "p")
    evaluation = evaluate(reference, run / "out", tmp_path / "report", metrics_only=True)
    assert [score.structure for score in evaluation.scores] == ["Kugel", "Rohr"]
    assert evaluation.scores[0].metrics.dsc > 0.85
    assert evaluation.clipped == ("Rohr",)


def test_with_the_template_what_is_derived_is_scored_too(run, tmp_path):
    evaluation = evaluate(run / "p", run / "out", tmp_path / "report", template=run / "t.toml", metrics_only=True)
    assert [score.structure for score in evaluation.scores] == ["Kugel", "Rohr", "Rohr_PRV"]
    tube, prv = (score.metrics for score in evaluation.scores[1:])
    delivered = json.loads((run / "out/p/quality.json").read_text())["structures"]["Rohr_PRV"]
    assert prv.prediction_cc == pytest.approx(delivered["volume_cc"], abs=0.01)
    assert prv.reference_cc > 1.8 * tube.reference_cc  # a radius of 13 mm for 9, less the PTV
    assert evaluation.clipped == ("Rohr", "Rohr_PRV")


def test_adding_fills_the_empty_rois_and_leaves_the_target_alone(trained, tmp_path):
    rois = Structure("kugel", Contours(())), CASE.structures[3], Structure("GTV", Contours(()))
    scan = write_export(replace(CASE, structures=rois), tmp_path / "p")
    options = Options(template=save(tmp_path / "t.toml", [ENTRIES[0], *ENTRIES[4:]]), add=True)
    (result,) = contour(scan, trained.model, tmp_path / "out", options)
    found = read_structures(result.folder / "rtstruct.dcm")
    assert [(s.name, s.ours, s.shape.empty) for s in found] == [
        ("kugel", True, False),
        ("PTV", False, False),
        ("GTV", False, True),
    ]
    assert np.array_equal(found[1].shape.on(CASE.ct.grid).voxels, CASE.structures[3].shape.voxels)


def test_a_nifti_scan_gets_the_templates_masks_even_if_none_is_an_organ(trained, tmp_path):
    options = Options(template=save(tmp_path / "t.toml", [{"name": "Body"}, {"name": "PTV"}]))
    (result,) = contour(trained.home / "export" / "toy_0", trained.model, tmp_path / "out", options)
    assert sorted(file.name for file in (result.folder / "masks").iterdir()) == ["Body.nii.gz", "PTV.nii.gz"]


def test_a_mistyped_source_is_refused_before_the_network_runs(trained, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(Segmenter, "__call__", pytest.fail)
    template = save(tmp_path / "t.toml", [{"name": "Tube"}, {"name": "PRV", "from": "Tub", "margin_mm": 3}])
    outcome = cli("contour", trained.home / "export", "-m", trained.model, "-t", template, "-o", tmp_path / "out")
    assert (outcome.status, "PRV needs 'Tub'" in outcome.err) == (1, True)
    assert not (tmp_path / "out").exists()
