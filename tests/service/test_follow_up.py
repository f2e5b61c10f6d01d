"""Structure sets that come back to the node."""

import hashlib
import logging
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from pydicom import dcmread
from pydicom.uid import ImplicitVRLittleEndian, generate_uid

from nnunet_pelvic import InputError, evaluate, health, monitor, status
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.service.ledger import Ledger
from nnunet_pelvic.service.node import running
from tests.clinician import DRAWN, MODEL_IN_WORDS, draw, edited
from tests.toy import toy_case

VERSION_1 = Path(__file__).parents[1] / "stored" / "version-1-node.zip"


def toy_slices(tps, patient="ZX-4711", seed=7):
    export = write_export(replace(toy_case(seed), name=patient), tps.folder / "ct" / patient, structures=False)
    return sorted(map(dcmread, export.iterdir()), key=lambda image: image.InstanceNumber)


@pytest.fixture
def sent(tps):
    """The structure set that a running node has delivered."""
    tps.stack.enter_context(tps.node(draw, quiet_seconds=0.1))
    tps.send(toy_slices(tps))
    tps.job("sent")
    return tps.received[0]


def send_back(tps, *datasets):
    """The first series' record, once the node has dealt with these."""
    assert set(tps.send(datasets, syntax=ImplicitVRLittleEndian)) == {0}
    tps.until(lambda: not list((tps.state / "inbox").glob("[0-9]*")))
    return status(tps.state)[0].record


def changed(record):
    return [name for name, edit in record.edits.items() if edit.apl_mm]


def on_another_series(dataset):
    study = dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    study.RTReferencedSeriesSequence[0].SeriesInstanceUID = uid = generate_uid()
    return uid


def test_the_nodes_figures_are_those_of_evaluate(tps, sent):
    back = edited(sent, moved={"Ball_L": 5, "Tube": 3})
    record = send_back(tps, back)
    back.save_as(tps.folder / "ct" / "ZX-4711" / "back.dcm", enforce_file_format=True)
    evaluation = evaluate(tps.folder / "ct", tps.state / "results", tps.folder / "report", metrics_only=True)
    theirs = {score.structure: (score.metrics.apl_mm, score.metrics.surface_dsc) for score in evaluation.scores}
    assert {name: (edit.apl_mm, edit.surface_dsc) for name, edit in record.edits.items()} == {
        name: theirs[name] for name in DRAWN
    }


def test_later_sets_replace_earlier_ones_but_repeats_and_drafts_replace_no_approved_one(tps, sent):
    first, second = edited(sent, moved={"Ball_L": 5}), edited(sent, moved={"Ball_R": 5})
    draft = edited(sent, moved={"Tube": 5}, status="UNAPPROVED")
    assert send_back(tps, edited(sent, status="UNAPPROVED")).review == "untouched"
    assert changed(send_back(tps, draft)) == ["Tube"]
    assert changed(send_back(tps, first, second, first, edited(draft, status="UNAPPROVED"))) == ["Ball_R"]
    assert len(monitor(tps.state).records) == 1


def test_a_set_on_a_resampled_ct_is_found_by_its_frame_of_reference(tps, sent):
    back = edited(sent, moved={"Ball_L": 5}, up_mm=1.0)
    on_another_series(back)
    assert changed(send_back(tps, back)) == ["Ball_L"]


def test_the_set_of_another_patient_or_of_another_ct_in_the_frame_is_no_edit(tps, sent):
    stranger, other_phase = edited(sent), edited(sent)
    stranger.PatientID = "ZX-4712"
    image = dcmread(next((tps.folder / "ct" / "ZX-4711").iterdir()))
    image.SeriesInstanceUID = on_another_series(other_phase)
    tps.send([image])
    assert send_back(tps, stranger, other_phase).review == "not returned"


def test_a_set_that_came_with_the_ct_is_no_edit_even_if_it_comes_again(tps):
    datasets = sorted(map(dcmread, write_export(toy_case(7), tps.folder / "all").iterdir()), key=lambda d: d.Modality)
    datasets[-1].ApprovalStatus = "APPROVED"
    with tps.node(draw):
        tps.send(datasets)
        tps.job("sent")
        assert send_back(tps, datasets[-1]).review == "not returned"


def test_a_set_that_cannot_be_measured_holds_up_no_other(tps, sent):
    broken = edited(sent)
    for contour in (contour for roi in broken.ROIContourSequence for contour in roi.ContourSequence):
        contour.ContourData = [0, 0, 0, 5, 0, 40, 5, 5, 80]
    assert changed(send_back(tps, broken, edited(sent, moved={"Tube": 5}))) == ["Tube"]


def test_what_outlasts_the_images_names_nobody_and_still_measures_edits(tps, caplog):
    slices = toy_slices(tps)
    with caplog.at_level(logging.INFO, "nnunet_pelvic"):
        with tps.node(draw):
            tps.send(slices)
            tps.job("sent")
        back = edited(tps.received[0], moved={"Ball_L": 3}, renamed={"Ball_L": "Ball Hansen"})
        with tps.node(draw, keep_days=1e-9):
            tps.until(lambda: status(tps.state)[0].purged)
            assert send_back(tps, back).edits["Ball_L"].outcome == "renamed"
    files = [file for file in tps.state.rglob("*") if file.is_file()]
    assert {file.suffix for file in files} <= {".sqlite", ".sqlite-wal", ".sqlite-shm", ".key", ".npz", ".json", ""}
    (kept,) = (zipfile.ZipFile(file) for file in files if file.suffix == ".npz")
    contents = [*map(Path.read_bytes, files), *map(kept.read, kept.namelist())]
    ours = [record.getMessage() for record in caplog.records if record.name.startswith("nnunet_pelvic")]
    written = f"{ours} {files} {[content.replace(bytes(1), b'') for content in contents]}".casefold()
    uids = (slices[0].SeriesInstanceUID, slices[0].FrameOfReferenceUID, tps.received[0].SOPInstanceUID)
    hashes = [hashlib.sha256(text.encode()).hexdigest()[:20] for text in ("ZX-4711", "['ZX-4711']", "['zx-4711']")]
    secrets = ["zx-4711", "synthetic", "hansen", slices[0].StudyDate, *uids, *hashes]
    assert "ball_l" in written and [secret for secret in secrets if secret in written] == []
    assert (tps.state / "ledger.key").stat().st_mode & 0o077 == 0


def test_delivered_contours_are_deleted_in_time_and_their_figures_stay(tps):
    with tps.node(draw):
        tps.send(toy_slices(tps))
        tps.job("sent")
        send_back(tps, edited(tps.received[0], moved={"Tube": 5}))
    with tps.node(draw, keep_contours_days=1e-9):
        tps.until(lambda: not list((tps.state / "delivered").iterdir()))
        assert changed(send_back(tps, edited(tps.received[0], moved={"Ball_L": 5}))) == ["Tube"]


def test_the_most_edited_patients_are_named_from_the_clinics_own_list(tps, sent, cli):
    send_back(tps, edited(sent, moved={"Tube": 5}))
    (tps.folder / "list.csv").write_text("Patient ID\nZX-0001\nZX-4711\n")
    assert "ZX-4711" not in cli("monitor", "--state", tps.state).out
    assert "train on: ZX-4711" in cli("monitor", "--state", tps.state, "--patients", tps.folder / "list.csv").out


def test_the_model_is_in_the_log_and_in_the_record(tps, caplog, cli):
    with caplog.at_level(logging.INFO, "nnunet_pelvic"), tps.node(draw):
        tps.send(toy_slices(tps))
        job = tps.job("sent")
    assert f"Series {job.id}: drawn by {MODEL_IN_WORDS}." in caplog.messages
    assert MODEL_IN_WORDS in cli("status", "--state", tps.state, "--series", job.id[:6]).out


def test_a_drift_reaches_the_log_and_the_status(tps, sent, caplog):
    with closing(Ledger(tps.state)) as ledger:
        (entry,) = ledger.entries()
        for number in range(60):
            traits = {"slice_mm": 5.0 if number < 50 else 3.0}
            record = entry.record.model_copy(update={"case": f"a{number}", "traits": traits, "time": None})
            ledger.add(replace(entry, id=str(number), series=str(number), frame="", record=record))
    send_back(tps, edited(sent))
    tps.until(lambda: "DRIFT. Scans: slice spacing fell from 5 mm to 3 mm" in str(health(tps.state)))
    assert sum("slice spacing fell" in message for message in caplog.messages) == 1


def test_options_for_folders_are_refused_for_a_node(tps, sent):
    with pytest.raises(InputError, match="tolerance_mm="):
        monitor(tps.state, tolerance_mm=1)


def test_edits_reach_the_chart_across_a_restart_and_from_the_queue_of_the_first_release(tps, trained, cli, tab):
    """That release's node had delivered ZX-4711, and had been sent the first ten slices of ZX-0815."""
    zipfile.ZipFile(VERSION_1).extractall(tps.state)
    (result,) = (tps.state / "results").glob("*/*.dcm")
    config = tps.config(model=trained.model, keep_days=1e6)
    with running(config):
        tps.send(toy_slices(tps, "ZX-0815", 5)[10:])
        tps.until(lambda: [job.state for job in status(tps.state)] == ["sent", "sent"])
    with tps.node(keep_days=1e6, quiet_seconds=600):  # which is stopped before it has looked at them
        backs = [edited(dcmread(result), moved={"Ball_L": 10}), edited(tps.received[0], moved={"Ball_R": 5})]
        tps.send(backs, syntax=ImplicitVRLittleEndian)
    with tps.node(keep_days=1e6):
        tps.until(lambda: all(job.record.edits for job in status(tps.state)))
    (old,), (new,) = status(tps.state, "ZX-4711"), status(tps.state, "ZX-0815")
    assert old.record.most_edited == "Ball_L" and new.record.most_edited == "Ball_R"

    assert cli("monitor", "--state", tps.state, "-o", tps.folder / "charts").status == 0
    tab.goto((tps.folder / "charts" / "monitor.html").as_uri())
    assert "Of 2 delivered, 2 came back approved." in tab.inner_text("#drifts")
    assert new.record.models[0].digest in tab.inner_text("#drifts")
    assert f"{new.record.edits['Ball_R'].apl_mm:.0f} mm" in tab.inner_text("#structures")
    assert tab.locator("img[alt='Control charts of Ball_R']").count() == 2
