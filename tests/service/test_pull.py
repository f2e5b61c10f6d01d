import json
import os
import socket
import subprocess

import pytest
from pydicom import dcmread

from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.service import pull as pulling
from nnunet_pelvic.service.patient_list import read_patient_ids
from nnunet_pelvic.service.pull import PullConfig, pull

FAST = os.environ | {"TCP_NODELAY": "1"}


@pytest.fixture
def orthanc(clinic):
    """Orthanc with no web server and no plugins, which answers only two titles at 127.0.0.1. Takes folders to hold."""
    settings = {
        "HttpServerEnabled": False, "RemoteAccessAllowed": False, "Plugins": [], "SyncStorageArea": False,
        "StorageDirectory": str(clinic.folder / "orthanc"), "DicomAet": "ARCHIVE", "DicomPort": clinic.peer_port,
        "DicomCheckCalledAet": True, "DicomCheckModalityHost": True, "DicomAlwaysAllowEcho": False,
        "DicomAlwaysAllowStore": False, "DefaultEncoding": "Utf8",
        "DicomModalities": {name: [name, "127.0.0.1", clinic.port] for name in ("NNUNET_PELVIC", "LOADER")},
    }  # fmt: skip
    (file := clinic.folder / "orthanc.json").write_text(json.dumps(settings))
    with (log := clinic.folder / "orthanc.log").open("w") as stream:
        process = clinic.spawn(clinic.tool("Orthanc"), file, stderr=stream, env=FAST)
    clinic.until(lambda: "Orthanc has started" in log.read_text() or process.poll() is not None)

    def load(*folders):
        options = ["-aet", "LOADER", "-aec", "ARCHIVE", "+sd", "+r", "127.0.0.1", str(clinic.peer_port)]
        subprocess.run([clinic.tool("storescu"), *options, *folders], check=True, env=FAST)
        return PullConfig(archive=f"ARCHIVE@127.0.0.1:{clinic.peer_port}", port=clinic.port, min_free_gb=0)

    return load


def objects(folder):
    datasets = map(dcmread, filter(lambda path: path.is_file(), folder.rglob("*")))
    return {dataset.SOPInstanceUID: dataset.get("PixelData") for dataset in datasets if dataset.Modality != "RTIMAGE"}


def test_real_patients_come_whole_from_orthanc(clinic, orthanc, data, cli):
    sources = [data / "pelvis-raystation-a", data / "pelvis-raystation-b", data / "oncentra-phantom"]
    ids = ["Pelvic-Ref-002", "Pelvic-Ref-003", "999999"]
    config, output = orthanc(*sources), clinic.folder / "cohort"
    (patients := clinic.folder / "ids.txt").write_text("\n".join(ids))
    outcome = cli("pull", patients, "--from", config.archive, "--port", clinic.port, "-o", output)
    assert outcome.status == 0, outcome.err
    assert not any(patient in outcome.err for patient in ids)
    for patient, source in zip(ids, sources, strict=True):
        assert objects(next(output.glob(f"{patient}*"))) == objects(source)
    pelvises = [case for case in find_cases(output).cases if case.name.startswith("Pelvic")]
    assert [(case.grid().shape[0], bool(case.structures())) for case in pelvises] == [(163, True), (145, True)]


def test_a_study_that_mixes_two_patient_ids_is_not_fetched(clinic, orthanc, data):
    (result,) = pull(["id"], clinic.folder / "cohort", orthanc(data / "eclipse-breast-dvh"))
    assert "another patient ID" in result.problem and not result.folder.exists()


def test_ids_match_exactly_and_one_unknown_patient_stops_nobody(clinic, orthanc):
    config = orthanc(clinic.export("007", structures=True), clinic.export("7"), clinic.export("Åb 1"))
    results = pull(["07", "007", "Åb 1"], clinic.folder / "cohort", config)
    assert "leading zeros" in results[0].problem and not results[0].folder.exists()
    assert results[1].objects == {"CT": 12, "RTSTRUCT": 1, "RTDOSE": 1}
    assert [{dcmread(file).PatientID for file in r.folder.iterdir()} for r in results[1:]] == [{"007"}, {"Åb 1"}]


def test_an_interrupted_pull_shows_no_half_patient_and_resumes(clinic, orthanc, monkeypatch):
    config, output = orthanc(export := clinic.export("A1", structures=True)), clinic.folder / "cohort"
    room = iter(range(5))

    def filling(*arguments):
        if next(room, None) is None:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(pulling, "require_room", filling)
        pull(["A1"], output, config)
    assert all(entry.name.startswith(".") for entry in output.iterdir())
    assert [pull(["A1"], output, config)[0].fetched for _ in range(2)] == [14 - 5, 0]
    assert objects(output / "A1") == objects(export)


def test_objects_that_the_archive_sends_to_another_port_are_reported(clinic, orthanc):
    config = orthanc(clinic.export("A1"))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    (result,) = pull(["A1"], clinic.folder / "cohort", config.model_copy(update={"port": port}))
    assert "12 of 12 objects did not come" in result.problem and not result.folder.exists()


def test_an_archive_that_is_down_is_named(clinic):
    config = PullConfig(archive=f"ARCHIVE@127.0.0.1:{clinic.peer_port}", port=clinic.port)
    with pytest.raises(InputError, match=r"ARCHIVE@.* does not answer"):
        pull(["A1"], clinic.folder / "cohort", config)


@pytest.mark.parametrize(
    "text",
    [
        "007\nAB-12\n",
        "\ufeff007\r\n\r\n  AB-12 \r\n007",
        '# anal cancer\n="007",,\n\'AB-12,,\n',
        "MRN\n007\nAB-12\n",
        'Cohort 2024;;\n\nID;Name;Patient ID\n1;"Doe; J";007\n2;Roe;AB-12\n;;\n',
        "Name\tPatientID\nDoe\t007\nRoe\tAB-12\u200b\n",
    ],
)
def test_lists_read_as_people_save_them(tmp_path, text):
    (file := tmp_path / "ids.csv").write_bytes(text.encode())
    assert read_patient_ids(file) == ["007", "AB-12"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\n1.23457E+11", "line 2: a spreadsheet"),
        ("A*", "no patient ID"),
        ("1,Doe", "several values"),
        ("MRN", "no patient"),
    ],
)
def test_lists_that_could_fetch_the_wrong_patient_are_refused(tmp_path, text, message):
    (file := tmp_path / "ids.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_patient_ids(file)


def test_an_id_that_looks_like_a_heading_hides_no_id_above_it(tmp_path):
    (file := tmp_path / "ids.txt").write_text("007\nid\n008")
    assert read_patient_ids(file) == ["007", "id", "008"]
