"""What users stored with an earlier release must still open. These files are never made anew.

``version-1.zip`` holds two toy patients as a dataset, a model folder trained on toy patients, and its package.
"""

import shutil
from pathlib import Path

import pytest

from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.segment import Segmenter, Settings
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.trainers.train import train
from tests.toy import dsc, toy_case


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("version-1.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize(("name", "exact"), [("model", False), ("package.zip", False), ("package.zip", True)])
def test_a_model_still_contours(stored, name, exact):
    case = toy_case(5)
    found = delineate(case.ct, Segmenter(load_model(stored / name), Settings(exact=exact))).masks
    assert min(dsc(truth.shape, found[truth.name]) for truth in case.structures[:2]) > 0.85


def test_a_dataset_still_trains_and_its_protocol_still_reads(stored):
    assert load_model(train(1, folds=["all"], minutes=0.01)).protocol == load_protocol(stored / "toy.toml")
