import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_pelvic import paths
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.plugin.preprocessor import PelvicPreprocessor
from nnunet_pelvic.plugin.properties import describe_image, preprocessed_grid
from nnunet_pelvic.trainers.preparation import Dataset


def test_labels_stay_in_place_when_the_voxels_are_doubled(trained):
    dataset = Dataset(paths.raw_dataset(1))
    plans = PlansManager(dataset.plan("full").to_dict())
    configuration = plans.get_configuration("3d_fullres")
    grid = Grid((48, 48, 48), tuple(np.divide(configuration.spacing, 2)))
    indices = np.moveaxis(np.indices(grid.shape), 0, -1)
    ball = np.linalg.norm(indices - [23.2, 24.1, 22.7], axis=-1) < 12
    properties = describe_image(Volume(np.zeros(grid.shape, np.int16), grid))

    _, labels, properties = PelvicPreprocessor().run_case_npy(
        np.zeros((1, *grid.shape)), ball[None].astype(np.int8), properties, plans, configuration, dataset.json
    )

    coarse = preprocessed_grid(grid, properties, labels.shape[1:], (0, 1, 2))
    shift_mm = coarse.to_patient(np.argwhere(labels[0]).mean(0)) - grid.to_patient(indices[ball].mean(0))
    assert coarse.shape == (24, 24, 24)
    assert np.abs(shift_mm).max() < 0.15
