"""``-fpe PelvicFingerprint``: nnU-Net's dataset fingerprint, without the processes that each import torch."""

import json
from pathlib import Path
from typing import Any

from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

from nnunet_pelvic import paths
from nnunet_pelvic.files import write_json
from nnunet_pelvic.plans.survey import survey_dataset
from nnunet_pelvic.structures.dataset_info import DatasetInfo


class PelvicFingerprint(DatasetFingerprintExtractor):
    """Its intensity statistics are those of every foreground voxel, where nnU-Net's are those of a sample."""

    def run(self, overwrite_existing: bool = False) -> dict[str, Any]:
        file = paths.root("nnUNet_preprocessed") / self.dataset_name / "dataset_fingerprint.json"
        if overwrite_existing or not file.exists():
            info = DatasetInfo.from_dataset_json(self.dataset_json, self.input_folder)
            write_json(file, survey_dataset(Path(self.input_folder), info).fingerprint())
        return json.loads(file.read_bytes())
