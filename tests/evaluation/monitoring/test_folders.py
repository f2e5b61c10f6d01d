import shutil
from dataclasses import replace

import pytest
from pydicom import dcmread

from nnunet_pelvic import InputError, evaluate, monitor
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.phantoms.export import write_export
from tests.clinician import DRAWN, MODEL_IN_WORDS, draw, edited
from tests.toy import toy_case


class Exports:
    """One patient's CT under ``approved``, and what was delivered for it."""

    def __init__(self, folder):
        self.root, self.delivered, self.approved = folder, folder / "delivered", folder / "approved"
        draw(write_export(toy_case(7), self.approved / "Smith", structures=False), None, self.delivered)
        self.sent = dcmread(self.delivered / "Smith" / "rtstruct.dcm")

    def save(self, name="back", time="235959", **changes):
        dataset = edited(self.sent, **changes)
        dataset.StructureSetTime = time
        dataset.save_as(self.approved / "Smith" / f"{name}.dcm", enforce_file_format=True)

    def record(self, **changes):
        self.save(**changes)
        (record,) = monitor(self.delivered, self.approved).records
        return record


@pytest.fixture
def exports(tmp_path):
    return Exports(tmp_path / "exports")


def figures(found):
    return {(r.case, name): (e.apl_mm, e.surface_dsc, e.dsc) for r in found.records for name, e in r.edits.items()}


def scores(evaluation):
    return {(s.case, s.structure): (s.metrics.apl_mm, s.metrics.surface_dsc, s.metrics.dsc) for s in evaluation.scores}


def test_the_figures_for_two_observers_are_those_of_evaluate(data, tmp_path):
    first, second = data / "two-observers" / "radiographer", data / "two-observers" / "oncologist"
    ours = figures(monitor(first, second))
    assert len(ours) == 4 * 21
    assert ours == scores(evaluate(second, first, tmp_path, metrics_only=True))


def test_the_figures_for_structure_sets_are_those_of_evaluate(exports, tmp_path):
    exports.save(moved={"Ball_L": 5, "Tube": 3})
    ours = figures(monitor(exports.delivered, exports.approved))
    theirs = scores(evaluate(exports.approved, exports.delivered, tmp_path / "report", metrics_only=True))
    assert ours == {("Smith", name): theirs["Smith", name] for name in DRAWN}
    assert ours["Smith", "Ball_L"][0] > 100 and ours["Smith", "Ball_R"][0] == 0


def test_a_contour_drawn_elsewhere_adds_its_whole_outline(exports):
    slices = len(exports.sent.ROIContourSequence[2].ContourSequence)
    edit = exports.record(moved={"Tube": 40}).edits["Tube"]
    assert edit.apl_mm == pytest.approx(slices * 2 * 3.1416 * 9, rel=0.1)


def test_one_folder_of_both_gives_the_same(exports):
    exports.save(moved={"Ball_L": 5}, status="UNAPPROVED")
    (together,), (apart,) = monitor(exports.root).records, monitor(exports.delivered, exports.approved).records
    assert together.edits == apart.edits and together.edits["Ball_L"].apl_mm > 0


def test_the_record_names_the_model_and_its_confidence(exports):
    assert exports.record().contours["Tube"].model_dump() == {"model": MODEL_IN_WORDS, "confidence": 0.9}


def test_a_lone_delivered_set_gets_its_traits_from_the_ct(exports):
    (exports.delivered / "Smith" / "quality.json").unlink()
    traits = exports.record().traits
    assert traits["noise_hu"] == pytest.approx(10, rel=0.1)
    assert traits["diameter_mm"] == pytest.approx(2 * (42 * 62) ** 0.5, abs=2)
    assert traits["slice_mm"] == 3


@pytest.mark.parametrize(
    ("status", "moved", "review", "counts"),
    [
        ("APPROVED", 0, "approved", True),
        ("UNAPPROVED", 0, "untouched", False),
        ("UNAPPROVED", 5, "unapproved", True),
        ("REJECTED", 5, "rejected", False),
    ],
)
def test_a_set_counts_if_it_was_approved_or_edited(exports, status, moved, review, counts):
    record = exports.record(status=status, moved={"Ball_L": moved})
    assert record.review == review
    assert bool(record.edits) == counts


def test_of_several_sets_the_latest_approved_one_counts(exports):
    exports.save("c", "235951", moved={"Ball_L": 5})
    exports.save("b", "235952", moved={"Ball_R": 5})
    record = exports.record(name="a", moved={"Tube": 5}, status="UNAPPROVED")
    assert [name for name, edit in record.edits.items() if edit.apl_mm] == ["Ball_R"]


def test_a_renamed_roi_is_known_by_its_shape(exports):
    before = exports.record(moved={"Ball_L": 3}).edits["Ball_L"]
    after = exports.record(moved={"Ball_L": 3}, renamed={"Ball_L": "Kugel Dr Who"}).edits["Ball_L"]
    assert after == before.model_copy(update={"outcome": "renamed"})


@pytest.mark.parametrize(
    "changes",
    [
        {"deleted": ["Ball_L"]},
        {"renamed": {"Ball_L": "PTV_60"}},
        {"renamed": {"Ball_L": "Node"}, "moved": {"Ball_L": -20}},
    ],
)
def test_a_deleted_roi_is_counted_as_such_and_not_as_unedited(exports, changes):
    edits = exports.record(**changes).edits
    assert edits["Ball_L"].model_dump(exclude_none=True) == {"outcome": "deleted"}
    assert edits["Ball_R"].outcome == "kept"


def test_the_clinics_own_contour_counts_where_ours_was_left_beside_it(exports):
    dataset = edited(exports.sent, renamed={"Ball_R": "Ball_L", "Ball_L": "Ball_L_2"})
    dataset.StructureSetROISequence[0].update(exports.sent.StructureSetROISequence[0])
    dataset.save_as(exports.approved / "Smith" / "back.dcm", enforce_file_format=True)
    assert monitor(exports.delivered, exports.approved).records[0].edits["Ball_L"].dsc == 0


def test_a_set_of_other_structures_is_not_taken_for_deleting_everything(exports):
    assert exports.record(deleted=DRAWN[:2], renamed={"Tube": "PTV"}).review == "not returned"


def test_contours_on_resampled_slices_are_no_edits(exports):
    for file in (exports.approved / "Smith").glob("CT.*"):
        shutil.move(file, exports.delivered / "Smith")
    assert exports.record(up_mm=1.0).apl_mm == 0


def test_one_damaged_patient_does_not_stop_the_rest(exports, cli, tmp_path):
    exports.save(moved={"Ball_L": 5})
    draw(
        write_export(replace(toy_case(7), name="b"), exports.approved / "Jones", structures=False),
        None,
        exports.delivered,
    )
    (exports.delivered / "Jones" / "quality.json").write_text("{")
    outcome = cli("monitor", exports.delivered, exports.approved)
    assert outcome.status == 1 and "Jones" in outcome.err
    assert "next to train on: Smith" in outcome.out


def test_mask_folders_are_in_the_order_of_their_numbers_and_the_page_names_nobody(tmp_path):
    for side, names in {"a": ("p10", "p9", "p11"), "b": ("p10", "p9")}.items():
        for name in names:
            case = toy_case(7, without=("Tube", "PTV", "Ball_R"))
            case = replace(case, ct=None, structures=(replace(case.structures[0], name="Ball p10"),))
            write_mask_folder(case, tmp_path / side / name)
    found = monitor(tmp_path / "a", tmp_path / "b", tmp_path / "out")
    assert [(r.case, r.review) for r in found.records] == [
        ("p9", "approved"),
        ("p10", "approved"),
        ("p11", "not returned"),
    ]
    assert "Ball p10" not in (tmp_path / "out" / "monitor.html").read_text("utf-8")


def test_a_folder_without_delivered_sets_is_refused(tmp_path):
    write_export(toy_case(7), tmp_path)
    with pytest.raises(InputError, match="as two folders"):
        monitor(tmp_path)
