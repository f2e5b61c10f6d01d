import shutil

from nnunet_pelvic.files import write_json
from nnunet_pelvic.model.plans import read_json
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.trainers.label_check import write_label_check


def test_the_contour_that_its_fold_contradicts_is_listed_with_a_picture(trained, tmp_path):
    model = shutil.copytree(trained.model, tmp_path / "model")
    info = DatasetInfo.from_dataset_json(read_json(model / "dataset.json"))
    raw, summary = next((trained.home / "nnUNet_raw").glob("Dataset*")), model / "fold_0/validation/summary.json"
    (real,) = read_json(summary)["metric_per_case"]
    key = str(tuple(info.region("Ball_L")))

    def check(dsc):
        others = [
            {"prediction_file": f"other_{n}.nii.gz", "metrics": {key: {"Dice": 0.88 + n / 100}}} for n in range(5)
        ]
        write_json(summary, {"metric_per_case": [real | {"metrics": {key: {"Dice": dsc}}}, *others]})
        return write_label_check(model, raw, info, tmp_path / "check")

    assert check(0.4) == 1
    row = (tmp_path / "check" / "contours.csv").read_text("utf-8-sig").splitlines()[1]
    assert row.startswith(real["prediction_file"].replace(".nii.gz", ",Ball_L,0.4,"))
    assert (tmp_path / "check" / "worst.png").read_bytes().startswith(b"\x89PNG")
    assert check(0.85) == 0
    assert not list((tmp_path / "check").iterdir())
