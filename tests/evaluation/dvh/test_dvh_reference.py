import re

import numpy as np
import pytest
from pytest import approx

from benchmarks.dvh_accuracy import breast_pairs, differences, nelms_errors, prostate_pairs
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.dvh import compute_dvh
from nnunet_pelvic.evaluation.dvh.reference import read_embedded, read_reference_dvhs
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume


def export(unit="Gy", differential=False, in_cc=False):
    """40 cc spread evenly over 20 to 40 Gy; 100% is 50 Gy."""
    scale = {"Gy": 1, "cGy": 100, "%": 2}[unit]
    gray = np.arange(0, 45, 0.5) + 0.25 * differential
    if differential:
        heading, values = f"dVolume / dDose [cm³ / {unit}]", ((gray > 20) & (gray < 40)) * 2 / scale
    else:
        heading = "Structure Volume [cm³]" if in_cc else "Ratio of Total Structure Volume [%]"
        values = np.interp(gray, [20, 40], [40 if in_cc else 100, 0])
    rows = "".join(f"{dose * scale:17g}{value:20g}\n" for dose, value in zip(gray, values, strict=True))
    return (
        f"Type : {'Differential' if differential else 'Cumulative'} Dose Volume Histogram\n\n"
        "Plan: A\nPrescribed dose [cGy]: 4500.0\n% for dose (%): 90.0\n\n"
        "Structure: Rectum 1\nPlan: A\nVolume [cm³]: 40.0\nDose Cover.[%]: 100.0\nConformity Index: N/A\n\n"
        f"{'Relative dose' if unit == '%' else 'Dose'} [{unit}] {heading}\n{rows}\n"
    )


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "dvh.txt").write_text(text, encoding)
    return read_reference_dvhs(tmp_path / "dvh.txt")


@pytest.mark.parametrize("unit", ["Gy", "cGy", "%"])
@pytest.mark.parametrize("form", [{}, {"in_cc": True}, {"differential": True}])
@pytest.mark.parametrize(("mark", "encoding"), [(".", "utf-8-sig"), (",", "cp1252")])
def test_every_form_of_the_text_export(tmp_path, unit, form, mark, encoding):
    dvh = read(tmp_path, re.sub(r"(?<=\d)\.", mark, export(unit, **form)), encoding)["Rectum 1"]
    assert [dvh[name] for name in ("Dmean", "D95", "V35Gy", "V35Gy_cc", "Dmax")] == approx([30, 21, 25, 10, 40])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (export("%").replace("4500.0", "not defined"), "no prescription"),
        (export() + export().replace("Plan: A", "Plan: B"), "several plans"),
        ("".join(export().splitlines(True)[:-30]), "cut short"),
        ("".join(export(differential=True).splitlines(True)[:-30]), "cut short"),
        (export().replace("97.5", "9 7.5"), "line 55 has 3 values"),
        (export().replace("97.5", "9.75"), "not a cumulative DVH"),
        ("case,minutes\n", "no line that begins with 'Structure:'"),
    ],
    ids=range(7),
)
def test_doubtful_exports_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(("name", "gray", "rounding"), [("Jane_Doe.dvh", 0.01, 0.03), ("John_Doe.dvh", 0.55, 0.06)])
def test_real_curves_give_the_means_that_eclipse_states(data, name, gray, rounding):
    path = data / "eclipse-dvh-text" / name
    stated = [float(mean) * gray for mean in re.findall(r"Mean Dose.*: (\S+)", path.read_text("latin-1"))]
    assert [dvh.mean_gy for dvh in read_reference_dvhs(path).values()] == approx(stated, abs=rounding)


def test_embedded_dvhs_of_another_structure_set_are_refused(data):
    with pytest.raises(InputError, match="another structure set"):
        read_embedded(data / "eclipse-breast-dvh/rtdose.dcm", data / "monaco-phantom/example_structures.dcm")


def test_nelms_analytical_values(data):
    errors = np.abs([error for *_, error in nelms_errors(data)])
    assert len(errors) == 240
    assert (errors > 3).sum() <= 4


def test_eclipse_shells_have_the_volume_of_their_voxels(data):
    structures = read_structures(data / "eclipse-shapes/RS.GJS_Struct_Tests.MultiVolume_A.dcm")
    shells = next(structure.shape for structure in structures if structure.name == "AdjacentShells")
    corner = np.concatenate(shells.polygons).min(axis=0)
    voxels = shells.on(Grid((150, 500, 500), (1, 0.31, 0.31), tuple(corner)))
    dose = Volume(np.ones((2, 2, 2)), Grid((2, 2, 2), (100, 100, 100), tuple(corner)))
    assert compute_dvh(shells, dose).volume_cc == approx(voxels.volume_cc, rel=0.002)


def test_organs_over_30_cc_agree_with_eclipse(data):
    pairs = [
        pair for pair in (*prostate_pairs(data), *breast_pairs(data)) if pair[1].volume_cc > 30 and pair[0] != "BODY"
    ]
    assert len(pairs) == 9
    assert np.abs([differences(ours, theirs) for _, ours, theirs in pairs]).max() < 1
