"""What an operator sees and does."""

import os
import signal
import subprocess

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from pydicom import dcmread

from nnunet_pelvic import health, status
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.service.node import running
from tests.toy import toy_case


def test_a_patient_is_found_by_id_even_while_the_series_waits(tps, cli):
    with tps.node():
        tps.send(tps.slices("ZX-4711"))
        tps.send(tps.slices("007")[::2])
        sent, waiting = tps.job("sent"), tps.job("receiving", "gap")
    assert [job.id for job in status(tps.state, " zx-4711 ")] == [sent.id]
    shown = cli("status", "--state", tps.state, "--patient", "007").out
    assert waiting.id in shown and sent.id not in shown
    assert "leading zeros" in cli("status", "--state", tps.state, "--patient", "7").err


def test_nobody_is_found_without_the_key(tps, cli):
    with tps.node():
        tps.send(tps.slices())
    (tps.state / "ledger.key").write_bytes(bytes(32))
    assert status(tps.state, "ZX-4711") == []


@pytest.mark.skipif(os.name == "nt", reason="needs SIGSTOP")
def test_status_tells_a_running_node_from_a_frozen_one_and_a_killed_one(tps, cli):
    node = tps.spawn_node(
        "-m", "general", "--state", tps.state, "--port", tps.port, "--allow", "CT1", "--import-folder", tps.folder,
        "--quiet-seconds", 0.2,
    )  # fmt: skip
    tps.until(lambda: "The node is running." in cli("status", "--state", tps.state).out)
    node.send_signal(signal.SIGSTOP)
    os.waitpid(node.pid, os.WUNTRACED)
    os.utime(tps.state / "pulse.json", (1e9, 1e9))
    assert health(tps.state).state == "not responding"
    node.kill()
    node.wait()
    assert "The node is DOWN. Its last sign of life was at 2001-09" in cli("status", "--state", tps.state).out


def test_a_step_that_keeps_failing_is_shown(tps):
    watched = tps.folder / "share"
    watched.mkdir()
    with tps.node(watch=watched):
        watched.rmdir()
        tps.until(lambda: "TROUBLE. The step 'scan' failed" in str(health(tps.state)))
        watched.mkdir()
        tps.until(lambda: "TROUBLE" not in str(health(tps.state)))


def test_rows_fit_the_screen_and_one_series_is_shown_in_full(tps, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    flags = [f"Structure {number} is much smaller than in any of the training patients." for number in range(9)]
    with tps.node(lambda *arguments: tps.outline(*arguments) or flags):
        tps.send(tps.slices())
        job = tps.job("sent")
    lines = cli("status", "--state", tps.state).out.splitlines()
    assert len(lines) == 5 and max(map(len, lines)) <= 80
    assert " ".join(flags) in " ".join(cli("status", "--state", tps.state, "--series", job.id).out.split())


def test_a_sent_result_is_sent_again_as_it_was(tps, cli):
    with tps.node():
        tps.send(tps.slices())
        assert cli("status", "--state", tps.state, "--retry", tps.job("sent").id[:8]).status == 0
        tps.job("sent")
    assert tps.received == [tps.received[0]] * 2


def test_a_deleted_result_is_made_again_once_its_ct_has_been_sent_again(tps, cli):
    slices = tps.slices()
    with tps.node():
        tps.send(slices)
        job = tps.job("sent")
    with tps.node(keep_days=1e-9):
        tps.until(lambda: status(tps.state)[0].purged)
    assert "Send the CT to the node again" in cli("status", "--state", tps.state, "--resend", job.id).err
    with tps.node():
        tps.send(slices)
        assert cli("status", "--state", tps.state, "--resend", job.id).status == 0
        tps.job("sent")
    assert tps.sizes() == [12, 12]


def test_the_quality_page_names_its_patient_and_travels_as_sound_dicom(clinic, trained, monkeypatch):
    slices = sorted(map(dcmread, write_export(toy_case(7), clinic.folder / "ct", structures=False).iterdir()), key=str)
    for image in slices:
        image.PatientName = "Müller^Zoë"
    texts, write = [], Figure.text
    monkeypatch.setattr(Figure, "text", lambda self, x, y, s, *a, **k: texts.append(s) or write(self, x, y, s, *a, **k))
    imports = clinic.folder / "import"
    with running(clinic.config(model=trained.model, send_to=None, import_folder=imports, send_quality_page=True)):
        clinic.send(slices)
        job = clinic.job("sent")
    for expected in ("Müller, Zoë · toy_7", "CT of 2020-01-01", str(job.record.models[0])):
        assert expected in " ".join(texts)
    results = clinic.state / "results" / job.id
    assert "toy_7" not in (results / "quality.json").read_text()

    (file,) = imports.glob("SC.*.dcm")
    page = dcmread(file)
    assert page.PatientName == "Müller^Zoë" and page.StudyInstanceUID == slices[0].StudyInstanceUID
    assert np.array_equal(page.pixel_array, np.array(Image.open(results / "quality.png"))[..., :3])
    verdict = subprocess.run([clinic.tool("dciodvfy"), file], capture_output=True, text=True, errors="replace").stderr
    assert "SCImage" in verdict and "Error" not in verdict


def test_a_destination_that_takes_no_pictures_still_gets_its_structure_set_once(tps):
    def with_page(images, model, output):
        tps.outline(images, model, output)
        Image.new("RGB", (9, 9)).save(output / images.name / "quality.png")

    with tps.node(with_page, send_quality_page=True):
        tps.send(tps.slices())
        tps.job("sent", "quality page, a Secondary Capture image, was not delivered")
    assert len(tps.received) == 1
