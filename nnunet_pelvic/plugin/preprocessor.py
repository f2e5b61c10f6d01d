"""Our preprocessing and resampling in the forms that nnU-Net's plans can name."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets
from numpy.typing import NDArray

from nnunet_pelvic import internals, paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import output_folder, saving, write_json
from nnunet_pelvic.geometry.resample import resize_positions, sample_axes
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.plugin.properties import body_of
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM, REFINE_MARGIN_MM, Intensities, Sampling, preprocess, resized
from nnunet_pelvic.work import cores, every

log = logging.getLogger(__name__)

DATA_VERSION = 2  # raised whenever the preprocessor or the reader would make other data of the same images
STAMP_FILE = "made-from/plans.json"  # in a folder of its own, since nnU-Net tells the data's format by its endings


@contextmanager
def preprocessing_lock(base: Path) -> Iterator[None]:
    """Wait until no other command plans or preprocesses in this dataset's folder. One thread may take it twice."""
    base.mkdir(parents=True, exist_ok=True)
    lock = FileLock(base / ".preprocessing.lock", is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another command, which is preparing %s.", base.name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Stamp:
    """All that a configuration's preprocessed data was made from, kept beside that data."""

    def __init__(self, base: Path, plans: PlansManager, name: str) -> None:
        configuration = plans.get_configuration(name)
        self.file = base / configuration.data_identifier / STAMP_FILE
        of_the_network = ("architecture", "batch_size", "patch_size")
        dataset = json.dumps(json.loads((base / "dataset.json").read_bytes()), sort_keys=True)
        self.content = {
            "format_version": DATA_VERSION,
            "dataset": hashlib.sha256(dataset.encode()).hexdigest(),
            "transpose_forward": plans.transpose_forward,
            "intensities": plans.foreground_intensity_properties_per_channel,
            "configuration": {k: v for k, v in configuration.configuration.items() if k not in of_the_network},
        }

    def is_current(self) -> bool:
        return self.file.exists() and json.loads(self.file.read_bytes()) == self.content

    def write(self) -> None:
        write_json(self.file, self.content)


def resample_separably(
    data: NDArray, new_shape: Sequence[int], current_spacing: object = None, new_spacing: object = None, order: int = 1
) -> NDArray:
    """Resize ``(channels, z, y, x)`` data, an array or a tensor, as `contour` does."""
    data = np.asarray(data)
    positions = [resize_positions(old, new) for old, new in zip(data.shape[1:], new_shape, strict=True)]
    result = np.empty((len(data), *new_shape), np.float32 if order else data.dtype)
    for channel, values in enumerate(data):
        result[channel] = sample_axes(values, positions, [order] * 3)
    return result


class PelvicPreprocessor(DefaultPreprocessor):
    """Crops to the body, or in the fine stage's training to the refined structures. Axes are never transposed."""

    def run_case_npy(
        self,
        data: NDArray,
        seg: NDArray | None,
        properties: dict[str, Any],
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: dict[str, Any],
    ) -> tuple[NDArray, NDArray | None, dict[str, Any]]:
        if "body" not in properties:
            raise InputError("This image was not read by PelvicIO, so its orientation is unknown. Read it with that.")
        body = body_of(properties)
        box = body.padded_box(BODY_MARGIN_MM)
        sampling = Sampling.model_validate(configuration_manager.configuration)
        if seg is not None and sampling.refined_codes:
            region = Mask.from_array(np.isin(seg[0], sampling.refined_codes), body.grid)
            middle = Mask(np.ones((1, 1, 1), bool), body.grid)  # a stand-in for a case that this stage will not use
            box = (middle if region.empty else region).padded_box(REFINE_MARGIN_MM)
        intensities = Intensities.model_validate(plans_manager.foreground_intensity_properties_per_channel["0"])
        image = preprocess(Volume(data[0], body.grid), box, sampling, intensities)
        properties["shape_before_cropping"] = body.grid.shape
        properties["bbox_used_for_cropping"] = [[part.start, part.stop] for part in box]
        properties["shape_after_cropping_and_before_resampling"] = body.grid.crop(box).shape
        if seg is not None:
            seg = resized(Volume(seg[0], body.grid).crop(box), image.grid.shape, order=0).array[None]
            regions = plans_manager.get_label_manager(dataset_json).foreground_regions
            properties["class_locations"] = internals.sample_foreground_locations(seg, regions)  # for stock trainers
        return image.array[None], seg, properties

    def run(
        self, dataset_name_or_id: int | str, configuration_name: str, plans_identifier: str, num_processes: int
    ) -> None:
        """As nnU-Net's, but in threads, and the folder appears only when it is complete."""
        name = maybe_convert_to_dataset_name(dataset_name_or_id)
        base = paths.root("nnUNet_preprocessed") / name
        plans = PlansManager(str(base / f"{plans_identifier}.json"))
        configuration = plans.get_configuration(configuration_name)
        dataset_json = json.loads((base / "dataset.json").read_bytes())
        cases = get_filenames_of_train_images_and_targets(str(paths.root("nnUNet_raw") / name), dataset_json)
        data = base / configuration.data_identifier

        def save(folder: Path, case: str) -> None:
            files = cases[case]
            self.run_case_save(str(folder / case), files["images"], files["label"], plans, configuration, dataset_json)

        with preprocessing_lock(base):
            shutil.rmtree(data, ignore_errors=True)
            with output_folder(data, {}, inputs=(), overwrite=False) as folder, saving(data):
                every(partial(save, folder), list(cases), "Preprocessing", workers=min(num_processes, cores()))
            Stamp(base, plans, configuration_name).write()
