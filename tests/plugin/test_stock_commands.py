"""nnU-Net's own programs, in processes of their own, with no variable but its three folders."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import SimpleITK as sitk

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.label_file import read_label_file
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.model.provenance import Provenance
from nnunet_pelvic.phantoms.export import write_export
from tests.toy import dsc, toy_case, toy_protocol

ONE_WORKER = ("-npp", 1, "-nps", 1, "-device", "cpu")


def run(program, *arguments):
    command = [str(word) for word in (Path(sys.executable).with_name(program), *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"nnUNet_def_n_proc": "1"})
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def shapes(structures):
    return {structure.name: structure.shape for structure in structures if structure.name != "External"}


def test_predict_agrees_with_contour_in_every_orientation_and_leads_to_an_rtstruct(trained, tmp_path, cli):
    case, images = toy_case(7), tmp_path / "images"
    images.mkdir()
    write_volume(case.ct, images / "LPS_0000.nii.gz")
    for code in ("RAS", "RPI", "SAL"):  # prone or RAS; feet first; sagittal
        sitk.WriteImage(
            sitk.DICOMOrient(sitk.ReadImage(images / "LPS_0000.nii.gz"), code), images / f"{code}_0000.nii.gz"
        )
    run(
        "nnUNetv2_predict_from_modelfolder",
        "-i",
        images,
        "-o",
        tmp_path / "stock",
        "-m",
        trained.model,
        "-f",
        0,
        1,
        *ONE_WORKER,
    )

    contour(images / "LPS_0000.nii.gz", trained.model, tmp_path / "ours", Options(exact=True))
    ours = shapes(find_cases(tmp_path / "ours").cases[0].structures())
    for code in ("LPS", "RAS", "RPI", "SAL"):
        predicted = tmp_path / "stock" / f"{code}.nii.gz"
        assert sitk.ReadImage(predicted).GetDirection() == sitk.ReadImage(images / f"{code}_0000.nii.gz").GetDirection()
        theirs = shapes(read_label_file(predicted))
        theirs["Tube"] = theirs["Tube"].on(case.ct.grid).between(0, ours["Tube"].box[0].stop - 1)  # `contour` cuts it
        assert min(dsc(theirs[name], ours[name]) for name in ("Ball_L", "Ball_R", "Tube")) > 0.98
    assert Provenance.read(tmp_path / "stock").trained_on == {scan_digest(toy_case(seed).ct) for seed in range(4)}

    dicom = write_export(case, tmp_path / "dicom", position="FFP", structures=False)
    assert cli("rtstruct", dicom, tmp_path / "stock" / "RAS.nii.gz", "-o", tmp_path / "rs.dcm").status == 0
    written, truth = shapes(read_structures(tmp_path / "rs.dcm")), shapes(case.structures)
    assert dsc(truth["Ball_L"], written["Ball_L"]) > 0.85
    assert written["Balls"].on(case.ct.grid).to_array()[written["Ball_L"].on(case.ct.grid).to_array()].all()


@pytest.mark.parametrize(
    ("options", "trainer"),
    [(("--verify_dataset_integrity",), "PelvicSATrainer"), (("-pl", "PelvicPlanner"), "ResUNet3DTrainer")],
)
def test_plan_train_and_predict(tmp_path, options, trainer):
    for seed in range(2):  # coarse pixels, which make the default planner transpose the axes
        write_mask_folder(toy_case(seed, slices=24, scale=1.6), tmp_path / "export" / f"p{seed}")
    raw = convert(tmp_path / "export", 5, toy_protocol({"epochs": 1, "steps_per_epoch": 2})).folder
    run("nnUNetv2_plan_and_preprocess", "-d", 5, *options, "-c", "3d_fullres", "-np", 1, "-npfp", 1)
    log = run("nnUNetv2_train", 5, "3d_fullres", 0, "-tr", trainer, "-device", "cpu")
    assert "DSC on held-out patients" in log
    if "-pl" not in options:
        run(
            "nnUNetv2_predict",
            "-i",
            raw / "imagesTr",
            "-o",
            tmp_path / "out",
            "-d",
            5,
            "-c",
            "3d_fullres",
            "-tr",
            trainer,
            "-f",
            0,
            *ONE_WORKER,
        )
        assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 2
    model = paths.root("nnUNet_results") / raw.name / f"{trainer}__nnUNetPlans__3d_fullres"
    assert len(contour(tmp_path / "export", model, tmp_path / "ours")) == 2


def test_doctor_passes(cli):
    outcome = cli("doctor")
    assert outcome.status == 0
    assert "finds PelvicSATrainer" in outcome.out
