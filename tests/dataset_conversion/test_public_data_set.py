"""TotalSegmentator's data set, in the layout that it is downloaded in."""

import nibabel
import numpy as np
import pytest

from nnunet_pelvic.cohort import mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.trainers.preparation import Dataset


def test_its_pelvis_is_learnt_and_its_necks_teach_what_is_absent(data, tmp_path, monkeypatch):
    download = tmp_path / "Totalsegmentator_dataset"
    download.mkdir()
    for case in (data / "totalsegmentator-sample" / "with-ct").iterdir():
        (download / case.name).symlink_to(case)
    (download / "meta.csv").write_text("image_id;age;gender;institute;study_type;split\ns0009;60;m;A;ct pelvis;train\n")
    read, read_mask = [], mask_folder.read_mask
    monkeypatch.setattr(mask_folder, "read_mask", lambda file: read.append(file) or read_mask(file))

    result = convert(download, 1, "pelvis-general")
    dataset = Dataset(result.folder)
    assert (len(result.training), result.left_out, len(read)) == (3, (), 3 * 11)
    necks = [name for name, case in dataset.info.cases.items() if case.absent == dataset.info.protocol.names]
    (pelvis,) = set(dataset.info.cases) - set(necks)
    masks = decode(read_volume(result.folder / "labelsTr" / f"{pelvis}.nii.gz"), dataset.info)
    for name, source in (("Bone_Pelvic_L", "hip_left"), ("VB_L5", "vertebrae_L5"), ("Colon", "colon")):
        voxels = np.count_nonzero(nibabel.load(download / "s0009" / "segmentations" / f"{source}.nii.gz").dataobj)
        assert masks[name].volume_cc == pytest.approx(voxels * 1.5**3 / 1000, rel=1e-3)
    assert dataset.plan("full").configuration().spacing == (1.5, 1.5, 1.5)
