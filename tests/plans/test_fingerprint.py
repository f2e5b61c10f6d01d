import pytest
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints

from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.plans.fingerprint import PelvicFingerprint
from nnunet_pelvic.trainers.preparation import Dataset
from tests.toy import toy_protocol, write_toy_cohort


def test_the_fingerprint_agrees_with_nnunets_own(tmp_path):
    dataset = Dataset(convert(write_toy_cohort(tmp_path / "export", 2), 1, toy_protocol()).folder)
    extract_fingerprints([1], "PelvicFingerprint")
    assert (dataset.preprocessed / "dataset_fingerprint.json").exists()
    ours, stock = PelvicFingerprint(1).run(), DatasetFingerprintExtractor(1, 1)
    stock.num_foreground_voxels_for_intensitystats = 1e6
    theirs = stock.run(overwrite_existing=True)

    assert ours.keys() == theirs.keys()
    for key in ("spacings", "shapes_after_crop"):
        assert ours[key] == [list(case) for case in theirs[key]]
    key = "foreground_intensity_properties_per_channel"
    (expected,) = theirs[key].values()
    assert ours[key]["0"] == pytest.approx(expected, rel=0.05, abs=2)
