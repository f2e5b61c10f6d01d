import numpy as np

from nnunet_pelvic.evaluation.comparison import find_comparison
from nnunet_pelvic.evaluation.criteria import Criteria
from nnunet_pelvic.evaluation.options import EvaluationOptions
from nnunet_pelvic.evaluation.report.subgroups import split_cases
from nnunet_pelvic.evaluation.scoring import score_cases
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Volume


def test_metal_and_size_are_measured_on_the_ct(clinic):
    rows, columns = np.indices(clinic.grid.shape)[1:]
    for number in range(10):
        radius = 15 if number < 5 else 19  # pixels of 2 mm, so diameters of 60 and 76 mm
        ct = np.where(np.hypot(rows - 19.5, columns - 23.5) < radius, 0, -1000).astype(np.int16)
        ct[4:9, 18:22, 22:26] = 3000 * (number % 2)
        write_volume(Volume(ct, clinic.grid), clinic.masks(f"ref/p{number}", clinic.organs()) / "ct.nii.gz")
        clinic.masks(f"model/p{number}", clinic.organs(shift=1))
    options = EvaluationOptions()
    scoring = score_cases(find_comparison(clinic.root / "ref", [clinic.root / "model"], options), options, Criteria())
    metal, size = split_cases(scoring)
    assert metal.levels["with"] == ["p1", "p3", "p5", "p7", "p9"]
    assert size.levels["< 68 mm"] == ["p0", "p1", "p2", "p3", "p4"]
