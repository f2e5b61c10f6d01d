"""The real command line against DCMTK."""

import os
import random
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydicom import dcmread

from nnunet_pelvic.service.status import status


def storescu(clinic, title, folder):
    command = [clinic.tool("storescu"), "-aet", title, "-aec", "NODE", "+sd", "127.0.0.1", str(clinic.port), folder]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TCP_NODELAY": "1"})


def test_storescu_sends_a_real_pelvis_and_storescp_gets_a_valid_structure_set(clinic, data):
    pelvis, inbox = data / "pelvis-raystation-a", clinic.folder / "inbox"
    inbox.mkdir()
    with socket.create_server(("127.0.0.1", clinic.peer_port)) as server:
        node = clinic.spawn_node(
            "-m", "model", "--port", clinic.port, "--ae-title", "NODE", "--allow", "CT1", "--state", clinic.state,
            "--send-to", f"TPS@127.0.0.1:{clinic.peer_port}", "--quiet-seconds", 0.5,
        )  # fmt: skip
        assert "Calling AE Title Not Recognized" in storescu(clinic, "STRANGER", pelvis).stderr
        assert storescu(clinic, "CT1", pelvis).returncode == 0
        server.settimeout(120)
        with server.accept()[0] as connection:  # on its own, storescp would listen on every interface
            clinic.spawn(clinic.tool("storescp"), "--inetd", "-od", inbox, stdin=connection, cwd=clinic.folder)
        clinic.job("sent")
    node.terminate()
    assert node.wait() == 0

    (result,) = inbox.glob("RS*")
    slices = [dcmread(file, stop_before_pixels=True) for file in pelvis.glob("CT*")]
    assert clinic.covered(dcmread(result)) == {image.SOPInstanceUID for image in slices}
    report = subprocess.run([clinic.tool("dciodvfy"), result], capture_output=True, text=True).stderr
    assert "RTStructureSet" in report and "Error" not in report, report
    assert slices[0].PatientID not in (clinic.folder / "node.log").read_text()


@pytest.mark.parametrize("seed", range(int(os.environ.get("NNUNET_PELVIC_KILL_ROUNDS", 1))))
def test_twenty_series_from_four_senders_survive_kills_and_a_dead_destination(clinic, seed):
    clinic.tool("storescu")
    rng, exports = random.Random(seed), [clinic.export(f"P{n:02}") for n in range(20)]
    (settings := clinic.folder / "node.toml").write_text(
        f"model = 'm'\nstate = 'state'\nae_title = 'NODE'\nport = {clinic.port}\nallow = ['CT0', 'CT1', 'CT2', 'CT3']\n"
        f"send_to = 'TPS@127.0.0.1:{clinic.peer_port}'\nquiet_seconds = 0.1\nretry_seconds = 0.02\nmin_free_gb = 0"
    )

    up = threading.Event()  # spares the senders retries while the node starts

    def scanner(number):
        for export in exports[number::4]:
            clinic.until(lambda export=export: up.wait(1) and storescu(clinic, f"CT{number}", export).returncode == 0)

    def progress():
        """Rises as slices come and as series move on, so that kills fall in every phase on any machine."""
        steps = {"contouring": 6, "sending": 12, "sent": 24}
        return sum(job.slices + steps.get(job.state, 0) for job in status(clinic.state))

    node = clinic.spawn_node(settings)
    up.set()
    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(scanner, number) for number in range(4)]
        for mark in range(0, 720, 120):
            if mark == 360:
                clinic.job("sending", "does not answer")
                clinic.start_planning_system()
            clinic.until(lambda goal=mark + rng.uniform(0, 120): progress() >= goal)  # noqa: B008
            time.sleep(rng.uniform(0, 0.05))
            up.clear()
            node.kill()
            node.wait()
            node = clinic.spawn_node(settings)
            up.set()
        for sender in senders:
            sender.result()
    clinic.until(lambda: [job.state for job in status(clinic.state)] == ["sent"] * 20)

    distinct = {result.SOPInstanceUID: result for result in clinic.received}
    assert sorted(result.PatientID for result in distinct.values()) == [export.name for export in exports]
    assert all(result == distinct[result.SOPInstanceUID] for result in clinic.received)
    assert set(clinic.sizes()) == {12}
