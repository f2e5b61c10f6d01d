import tomllib

import numpy as np
import pytest

from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.dataset_conversion.draft import draft_protocol
from nnunet_pelvic.dataset_conversion.inspect import inspect
from nnunet_pelvic.structures.protocol import Protocol

LEFT, RIGHT = np.s_[0:5, 10:16, 30:35], np.s_[0:5, 10:16, 5:10]


def test_a_clean_cohort_needs_no_attention(cohort, protocol):
    result = inspect(cohort(4), protocol)
    assert result.findings == ()
    assert result.volumes["Svensson0"]["Bladder"] == pytest.approx(4 * 6 * 8 * 0.064)


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        ({"changes": {"Bladder_old": np.s_[2, 4, 16]}}, "unmatched", "resembles Bladder"),
        ({"changes": {"Blase": np.s_[2, 4, 16]}}, "doubtful", "each match Bladder"),
        ({"changes": {"Rectum": None}}, "missing", "Rectum is missing in 1 of 5 (odd)"),
        ({"changes": {"Femur left": RIGHT, "Femur right": LEFT}}, "swapped", "Femur_L"),
        ({"changes": {"Rectum": np.s_[[1, 2, 3, 5, 6, 7], 9:14, 18:22]}}, "skipped", "z = 16.0 mm"),
        ({"changes": {"Bladder": np.s_[2, 4:8, 16:20]}}, "outlier", "Bladder is 1.0 cc"),
        ({"metal": np.s_[0:8, 10:16, 29:35]}, "metal", "18 cc"),
        ({"seed": 0}, "duplicate", "same CT as Svensson0"),
    ],
)
def test_one_fault_gives_one_finding(cohort, patient, protocol, fault, kind, text):
    patient("odd", **{"seed": 9, **fault})
    (finding,) = inspect(cohort(4), protocol).findings
    assert (finding.kind, finding.case in ("", "odd")) == (kind, True)
    assert text in finding.message


@pytest.mark.parametrize(("place", "swapped"), [(LEFT, False), (RIGHT, True)])
def test_an_organ_without_its_partner_is_checked_against_the_body(patient, export, protocol, place, swapped):
    patient("a", 0, {"Femur left": place, "Femur right": None})
    assert any(finding.kind == "swapped" for finding in inspect(export, protocol).findings) == swapped


def test_the_saved_draft_converts_the_cohort(cohort, cli, tmp_path):
    export = cohort(2)
    assert "Svensson1" in cli("inspect", export, "-o", tmp_path / "audit").out
    result = convert(export, 1, tmp_path / "audit" / "draft.toml")
    assert (len(result.training), result.dropped) == (2, ())


def test_the_draft_joins_synonyms_and_nothing_else():
    names = ["Retto", "Rectum", "Anorectum", "Rectum_Wall", "PTV70", "Lt Kidney", "Bowel", "BowelLoops", "Hypopharynx"]
    protocol, _ = draft_protocol(dict.fromkeys(names, 2), 4)
    assert {spec.name: spec.aliases for spec in protocol.structures} == {
        "Rectum": ("Retto",),
        "Anorectum": (),
        "Kidney_L": ("Lt Kidney",),
        "Bowel": (),
        "BowelLoops": (),
        "Hypopharynx": (),
    }


def test_awkward_names_give_a_valid_draft():
    names = ['a"b', "a\\c", "line\nbreak", "background", "???", "A very long name one", "A very long name two", "膀胱"]
    protocol, text = draft_protocol(dict.fromkeys(names, 1), 1)
    assert Protocol.model_validate(tomllib.loads(text)) == protocol
    assert {"A very long name one", "A very long name two"} <= {a for s in protocol.structures for a in s.aliases}


def test_an_export_without_contours_gets_a_message(patient, export, cli):
    patient("a", 0)
    for mask in export.glob("a/masks/*"):
        mask.unlink()
    outcome = cli("inspect", export)
    assert outcome.status == 1
    assert "no contoured structure" in outcome.err
