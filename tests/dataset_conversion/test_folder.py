"""Nothing is lost, and nothing damaged passes for whole."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.mask_folder import ImageCase
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.phantoms.export import write_export
from tests.toy import toy_case


@pytest.mark.parametrize("file", ["imagesTr/case_0001_0000.nii.gz", "held_out/case_0002/ct.nii.gz", "dataset.json"])
def test_a_truncated_file_is_named_and_then_mended(cohort, protocol, file):
    export = cohort(2)
    path = convert(export, 1, protocol, test=1).folder / file
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    with pytest.raises(InputError, match=f"{file} is missing, damaged"):
        convert(export, 1, protocol, test=1)
    assert convert(export, 1, protocol, test=1, overwrite=True).changed
    assert path.read_bytes() == whole


@pytest.fixture(params=["convert", "masks"])
def limited(request, protocol, cli, tmp_path):
    """Run a command on a DICOM CT of 125 kB, which packs to 70 kB, while no file may pass a size."""
    resource = pytest.importorskip("resource")
    export = write_export(toy_case(0), tmp_path / "export")
    protocol.write_text('name = "own"\nstructures = [{name = "Tube"}]')
    options = ("-d", 1, "-p", protocol) if request.param == "convert" else ("-o", tmp_path / "out")

    def run(most_bytes):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
        try:
            return cli(request.param, export, *options).status
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return run


def test_a_command_that_runs_out_of_room_fails_and_leaves_no_image(limited, tmp_path):
    assert limited(20_000) == 1
    assert not list(tmp_path.rglob("*.nii.gz"))


def test_an_image_that_only_fits_when_packed_is_written_whole(limited, tmp_path):
    assert limited(100_000) == 0
    (file,) = [*tmp_path.glob("out/ct.nii.gz"), *tmp_path.glob("nnUNet_raw/*/imagesTr/*")]
    exported = np.maximum(toy_case(0).ct.array, -1024)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(file)), exported)


def test_overwriting_deletes_only_what_was_written_or_derived(cohort, protocol):
    export = cohort(3)
    raw = convert(export, 1, protocol, test=1).folder
    preprocessed = paths.root("nnUNet_preprocessed") / raw.name
    theirs = [raw / "notes.txt", raw / "held_out/case_0003/masks/Mine.nii.gz", preprocessed / "notes.txt"]
    stale = [preprocessed / "PelvicPlans.json", preprocessed / "own_3d/case_0001.pkl"]
    for path in theirs + stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    convert(export, 1, protocol, test=0, overwrite=True)
    assert [path for path in theirs + stale if path.exists()] == theirs
    assert not (raw / "imagesTs").exists()


def test_a_second_conversion_under_one_number_is_refused(cohort, protocol, monkeypatch):
    export, original, started, tried = cohort(1), ImageCase.unchecked_ct, Event(), Event()

    def waiting(case):
        started.set()
        tried.wait(30)
        return original(case)

    monkeypatch.setattr(ImageCase, "unchecked_ct", waiting)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(convert, export, 1, protocol)
        started.wait(30)
        with pytest.raises(InputError, match="Another command is writing"):
            convert(export, 1, protocol)
        tried.set()
        assert running.result().training == ("case_0001",)


def test_a_terminated_run_leaves_nothing(cohort, protocol, monkeypatch, tmp_path):
    original = ImageCase.unchecked_ct

    def terminated(case):
        if case.name == "Svensson1":
            raise SystemExit(143)
        return original(case)

    monkeypatch.setattr(ImageCase, "unchecked_ct", terminated)
    with pytest.raises(SystemExit):
        convert(cohort(2), 1, protocol, workers=1)
    assert list(tmp_path.glob("nnUNet_*/*")) == []


def test_an_edited_draft_is_never_replaced(cohort, cli, tmp_path):
    arguments = ("inspect", cohort(1), "-o", tmp_path / "audit", "--overwrite")
    assert [cli(*arguments).status, cli(*arguments).status] == [0, 0]
    draft = tmp_path / "audit" / "draft.toml"
    draft.write_text(draft.read_text().replace('"draft"', '"ours"'))
    assert cli(*arguments).status == 1
    assert '"ours"' in draft.read_text()


def test_a_clinics_protocol_is_never_replaced_by_a_built_in_one(protocol, cli):
    before = protocol.read_text()
    assert cli("protocols", "pelvis", "-o", protocol, "--overwrite").status == 1
    assert protocol.read_text() == before
