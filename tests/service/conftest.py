"""A small clinic on loopback: scanners, a node and a planning system."""

import os
import runpy
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from pydicom import dcmread
from pydicom.uid import (
    CTImageStorage,
    ExplicitVRLittleEndian,
    LegacyConvertedEnhancedCTImageStorage,
    RTStructureSetStorage,
)
from pynetdicom import AE, evt

from nnunet_pelvic.phantoms.anatomy import phantom
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.service.config import load_config
from nnunet_pelvic.service.node import running
from nnunet_pelvic.service.status import status

HOST = "127.0.0.1"
LIGHT_NODE = Path(__file__).with_name("light_node.py")


@cache
def small_patient():
    """12 slices of 32 x 32."""
    return phantom("pelvis", 0, spacing_mm=(19, 10, 10))


class Clinic:
    QUIET_S = 0.3
    outline = staticmethod(runpy.run_path(str(LIGHT_NODE))["outline"])

    def __init__(self, folder, stack):
        self.folder, self.stack, self.state = folder, stack, folder / "state"
        with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
            self.port, self.peer_port = first.getsockname()[1], second.getsockname()[1]
        self.received = []  # every structure set that was offered to the planning system
        self.answer = lambda: 0

    @staticmethod
    def tool(name):
        """A system program. pynetdicom installs its own storescu and storescp beside Python."""
        folders = [folder for folder in os.get_exec_path() if Path(folder) != Path(sys.executable).parent]
        return shutil.which(name, path=os.pathsep.join([*folders, "/usr/sbin"])) or pytest.skip(f"needs {name}")

    @staticmethod
    def until(condition, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.03)
        return result

    def export(self, patient="ZX-4711", *, structures=False):
        case = replace(small_patient(), name=patient)
        return write_export(case, self.folder / "scanner" / patient, structures=structures)

    def slices(self, patient="ZX-4711"):
        return sorted(map(dcmread, self.export(patient).iterdir()), key=lambda image: image.InstanceNumber)

    def config(self, **changes):
        settings = {
            "state": self.state, "model": Path("general"), "port": self.port, "allow": ["CT1"], "min_free_gb": 0,
            "send_to": f"TPS@{HOST}:{self.peer_port}", "quiet_seconds": self.QUIET_S, "retry_seconds": 0.02,
        }  # fmt: skip
        return load_config(**settings | changes)

    def node(self, contourer=None, **changes):
        return running(self.config(**changes), contourer or self.outline)

    def spawn(self, *command, **options):
        process = subprocess.Popen([str(word) for word in command], **options)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def spawn_node(self, *arguments):
        """The real command line in a process of its own, once it listens. It logs to ``node.log``."""
        log = self.folder / "node.log"
        # With compiled modules kept, a restart takes half as long.
        environment = os.environ | {
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(self.folder.parent / "pyc"),
        }
        with log.open("a") as file:
            starts = log.read_text().count("Listening")
            process = self.spawn(sys.executable, LIGHT_NODE, "serve", *arguments, stderr=file, env=environment)
        self.until(lambda: log.read_text().count("Listening") > starts or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def start_planning_system(self, tls=None):
        def store(event):
            self.received.append(event.dataset)
            return self.answer()

        entity = AE("TPS")
        entity.add_supported_context(RTStructureSetStorage)
        address, handlers = (HOST, self.peer_port), [(evt.EVT_C_STORE, store)]
        entity.start_server(address, block=False, evt_handlers=handlers, ssl_context=tls)
        self.stack.callback(entity.shutdown)

    @contextmanager
    def association(self, title="CT1", *, syntax=ExplicitVRLittleEndian, called="NNUNET_PELVIC", tls=None):
        entity = AE(title)
        for sop_class in (CTImageStorage, LegacyConvertedEnhancedCTImageStorage, RTStructureSetStorage):
            entity.add_requested_context(sop_class, syntax)
        association = entity.associate(HOST, self.port, ae_title=called, tls_args=tls and (tls, HOST))
        yield association
        association.release()

    def send(self, slices, *, abort=False, **options):
        """The status of each slice."""
        with self.association(**options) as association:
            statuses = [association.send_c_store(image).get("Status") for image in slices]
            if abort:
                association.abort()
        return statuses

    def job(self, state, reason=""):
        """The first series in this state and with this in its reason, as soon as there is one."""
        return self.until(lambda: [j for j in status(self.state) if j.state == state and reason in j.reason])[0]

    def let_pass(self):
        """Long enough for the node to do something that it should not."""
        time.sleep(3 * self.QUIET_S)

    @staticmethod
    def covered(structure_set):
        """The slices that its first ROI is drawn on."""
        contours = structure_set.ROIContourSequence[0].ContourSequence
        return {contour.ContourImageSequence[0].ReferencedSOPInstanceUID for contour in contours}

    def sizes(self):
        return [len(self.covered(structure_set)) for structure_set in self.received]


@pytest.fixture
def clinic(tmp_path):
    with ExitStack() as stack:
        yield Clinic(tmp_path, stack)


@pytest.fixture
def tps(clinic):
    """The clinic, with its planning system up."""
    clinic.start_planning_system()
    return clinic
