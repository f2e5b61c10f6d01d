import numpy as np
import SimpleITK as sitk

from nnunet_pelvic.cohort.mask_folder import ImageCase
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.inference.contour import contour
from nnunet_pelvic.inference.segment import Segmenter
from tests.toy import toy_case, toy_protocol


def test_the_network_is_given_the_slices_that_it_would_be_trained_on(trained, tmp_path, monkeypatch):
    whole = toy_case(0).ct
    planes = whole.grid.planes - (np.arange(28) > 13)  # one gap of 2 mm among those of 3 mm
    ct = Volume(whole.array, Grid.from_planes(planes, whole.grid))
    monkeypatch.setattr(ImageCase, "unchecked_ct", lambda _: ct)
    given = []
    prepare = Segmenter.prepare

    def watched(segmenter, stage, volume, *more):
        given.append(volume.array)
        return prepare(segmenter, stage, volume, *more)

    monkeypatch.setattr(Segmenter, "prepare", watched)
    patient = trained.home / "export" / "toy_0"
    contour(patient / "ct.nii.gz", trained.model, tmp_path / "out")
    for name in ("nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (image,) = convert(patient, 1, toy_protocol()).folder.glob("imagesTr/*")
    learnt = sitk.GetArrayFromImage(sitk.ReadImage(image))
    assert len(learnt) == 81
    assert np.array_equal(given[0], learnt)
