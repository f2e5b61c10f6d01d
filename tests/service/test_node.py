import logging
import shutil
import sqlite3
import threading
from collections import namedtuple
from contextlib import closing
from copy import deepcopy

import pytest
from pydicom import dcmread
from pydicom.uid import RLELossless

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.service.queue import Queue
from nnunet_pelvic.service.status import status


def test_a_series_over_several_associations_and_out_of_order_gives_one_result(tps):
    slices = tps.slices()
    with tps.node():
        tps.send(slices[::-2])
        tps.job("receiving", "gap")
        tps.send(slices[::2])
        tps.job("sent")
    assert [tps.covered(result) for result in tps.received] == [{image.SOPInstanceUID for image in slices}]


def test_a_sender_that_pauses_is_waited_for(tps):
    slices = tps.slices()
    with tps.node():
        with tps.association() as association:
            for number, image in enumerate(slices):
                association.send_c_store(image)
                if number == 9:
                    tps.let_pass()
        tps.job("sent")
    assert tps.sizes() == [12]


def test_an_aborted_series_waits_for_its_rest_even_over_a_restart(tps):
    slices = tps.slices()
    with tps.node():
        tps.send(slices[:10], abort=True)
    with tps.node():
        tps.job("receiving", "broke off")
        tps.send(slices[10:])
        tps.job("sent")
    assert tps.sizes() == [12]


def test_a_person_can_accept_a_doubtful_series_but_not_a_gap(tps, cli):
    with tps.node(give_up_minutes=0.001):
        tps.send(tps.slices("cropped")[2:])
        tps.send(tps.slices("holed")[::2])
        cropped, holed = tps.job("set aside", "number 3"), tps.job("set aside", "gap")
        assert "gap" in cli("status", "--state", tps.state, "--accept", holed.id).err
        assert cli("status", "--state", tps.state, "--accept", cropped.id).status == 0
        tps.job("sent")
    assert tps.sizes() == [10]
    assert "1 sent, 1 set aside" in cli("status", "--state", tps.state).out


def test_a_slice_that_comes_during_contouring_voids_the_result(tps):
    slices, drawn, go_on = tps.slices(), threading.Event(), threading.Event()

    def slow(*arguments):
        tps.outline(*arguments)
        drawn.set()
        go_on.wait(60)

    with tps.node(slow):
        tps.send(slices[:10])
        tps.until(drawn.is_set)
        tps.send(slices[10:])
        go_on.set()
        tps.job("sent")
    assert tps.sizes() == [12]


def test_a_slice_that_comes_after_delivery_gives_a_marked_replacement(tps):
    slices = tps.slices()
    with tps.node():
        tps.send(slices[:10])
        tps.job("sent")
        tps.send(slices[10:])
        tps.job("sent", "Replaces")
    assert tps.sizes() == [10, 12]
    assert tps.received[1].StructureSetDescription.startswith("Replaces")


def test_a_series_sent_again_in_another_encoding_gives_one_result(tps):
    slices = tps.slices()
    with tps.node():
        tps.send(slices)
        tps.job("sent")
        for image in slices:
            image.compress(RLELossless, generate_instance_uid=False)
        assert set(tps.send(slices, syntax=RLELossless)) == {0}
        tps.let_pass()
    assert tps.sizes() == [12]


def test_images_are_deleted_in_time_and_a_straggler_is_not_contoured_alone(tps):
    slices = tps.slices()
    with tps.node():
        tps.send(slices[:10])
        tps.job("sent")
    with tps.node(keep_days=1e-9):
        tps.until(lambda: status(tps.state)[0].purged)
    assert not list(tps.state.rglob("*.dcm"))
    with tps.node():
        tps.send(slices[10:])
        tps.job("receiving", "10 of its slices")
    assert tps.sizes() == [10]


def test_a_retry_sends_the_same_object(clinic):
    clinic.answer = iter([0xA700, 0xC000, 0]).__next__
    with clinic.node():
        clinic.send(clinic.slices())
        clinic.job("sending", "does not answer")
    with clinic.node():
        clinic.start_planning_system()
        clinic.job("sent")
    assert clinic.received == [clinic.received[0]] * 3


def test_a_result_that_is_always_refused_is_set_aside_and_can_be_retried(tps, cli):
    tps.answer = lambda: 0xC000
    with tps.node(attempts=2):
        tps.send(tps.slices())
        job = tps.job("set aside", "0xC000")
        tps.answer = lambda: 0
        cli("status", "--state", tps.state, "--retry", job.id)
        tps.job("sent")
    assert tps.received == [tps.received[0]] * 3


@pytest.mark.parametrize(("error", "calls"), [(InputError, 1), (MemoryError, 3)])
def test_a_failing_series_is_set_aside_with_a_reason_that_names_nobody(tps, caplog, error, calls):
    slices, failures = tps.slices(), []
    secrets = ["ZX-4711", "SYNTHETIC", slices[0].SeriesInstanceUID]

    def choosy(images, *arguments):
        if dcmread(next(images.iterdir())).PatientID == "ZX-4711":
            failures.append(images)
            raise error(f"too tall: {' '.join(secrets)}")
        tps.outline(images, *arguments)

    with caplog.at_level(logging.INFO, "nnunet_pelvic"), tps.node(choosy, attempts=3):
        tps.send(slices + tps.slices("other"))
        tps.job("set aside", "too tall")
        tps.job("sent")
    assert len(failures) == calls
    ours = [record.getMessage() for record in caplog.records if record.name.startswith("nnunet_pelvic")]
    written = f"{ours} {list(tps.state.rglob('*'))} {(tps.state / 'queue.sqlite').read_bytes()}"
    assert "too tall" in str(ours) and not any(secret in written for secret in secrets)


def test_quality_flags_reach_the_planning_system_and_the_status(tps):
    with tps.node(lambda *arguments: tps.outline(*arguments) or ["Bladder is empty."]):
        tps.send(tps.slices())
        tps.job("sent", "Bladder is empty.")
    assert tps.received[0].StructureSetDescription.startswith("Bladder is empty.")


def test_rules_choose_the_model(tps):
    rules = [
        {"match": {"SeriesDescription": "*cbct*"}, "model": "Skip"},
        {"match": {"BodyPartExamined": "pelvis", "ImageType": "AXIAL"}, "model": "pelvic"},
    ]
    changes = {"a": {"BodyPartExamined": "PELVIS"}, "b": {}, "c": {"SeriesDescription": "Daily CBCT"}}
    with tps.node(rules=rules):
        for patient, change in changes.items():
            slices = tps.slices(patient)
            for image in slices:
                image.update(change)
            tps.send(slices)
        tps.until(lambda: [job.state for job in status(tps.state)] == ["sent", "sent", "skipped"])
    assert {r.PatientID: r.StructureSetLabel for r in tps.received} == {"a": "pelvic", "b": "general"}


def test_a_full_disk_is_refused_and_the_short_series_waits(tps, monkeypatch):
    slices = tps.slices()
    with tps.node(), monkeypatch.context() as patch:
        with tps.association() as association:
            assert {association.send_c_store(image).Status for image in slices[:10]} == {0}
            assert len(list(tps.state.rglob("*.dcm"))) == 10
            patch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(0))
            assert association.send_c_store(slices[10]).Status == 0xA700
        tps.job("receiving", "refused")
        patch.undo()
        tps.send(slices[10:])
        tps.job("sent")
    assert tps.sizes() == [12]


def test_a_slice_that_the_queue_could_not_note_still_holds_its_series(tps, monkeypatch):
    slices = tps.slices()

    def full(*arguments):
        raise sqlite3.OperationalError("database or disk is full")

    with tps.node():
        with tps.association() as association:
            for image in slices[:10]:
                association.send_c_store(image)
            with monkeypatch.context() as patch:
                patch.setattr(Queue, "expect", full)
                assert association.send_c_store(slices[10]).Status == 0xA700
        tps.job("receiving", "refused")


def test_a_damaged_last_slice_is_refused_and_holds_its_series(tps):
    slices = tps.slices()
    cut = deepcopy(slices[-1])
    cut.PixelData = cut.PixelData[:100]
    with tps.node():
        assert tps.send([*slices[:-1], cut])[-1] == 0xC000
        tps.job("receiving", "refused")


def test_a_watched_folder_is_contoured_once_and_left_as_it_was(clinic):
    export, imports = clinic.export(structures=True), clinic.folder / "import"
    last = max(export.glob("CT.*"), key=lambda file: dcmread(file).InstanceNumber)
    whole, before = last.read_bytes(), set(export.iterdir())
    last.write_bytes(whole[:-500])  # a copy that has stalled
    settings = {"watch": export.parent, "import_folder": imports, "allow": None, "send_to": None}
    with clinic.node(**settings):
        clinic.job("receiving", "cut off")
        last.write_bytes(whole)
        clinic.job("sent")
    (result,) = imports.iterdir()
    assert len(clinic.covered(dcmread(result))) == 12
    result.unlink()
    with clinic.node(**settings):
        clinic.let_pass()
    assert not list(imports.iterdir()) and set(export.iterdir()) == before


def test_two_nodes_cannot_share_a_queue(clinic):
    with clinic.node(), pytest.raises(InputError, match="Another node"), clinic.node(port=clinic.peer_port):
        pass


def test_a_queue_of_another_format_is_refused(clinic, cli):
    Queue(clinic.folder, create=True).close()
    with closing(sqlite3.connect(clinic.folder / "queue.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    assert "format version 2" in cli("status", "--state", clinic.folder).err
