"""Training into a folder that already holds a model."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.model.checkpoints import read_checkpoint
from nnunet_pelvic.plugin.preprocessor import PelvicPreprocessor
from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.preparation import Dataset
from nnunet_pelvic.trainers.train import train
from tests.checkpoints import DAMAGE, as_timed, edit, zeroed
from tests.toy import toy_case, toy_protocol, write_toy_cohort

BRIEF = {"epochs": 1, "steps_per_epoch": 3, "features": [4, 4]}


@pytest.fixture(scope="module")
def _home(tmp_path_factory):
    home = tmp_path_factory.mktemp("two_folds")
    with pytest.MonkeyPatch.context() as patch:
        for name in paths.ROOTS:
            patch.setenv(name, str(home / name))
        convert(write_toy_cohort(home / "export", 2), 1, toy_protocol(BRIEF))
        train(1, device="cpu")
    return home


@pytest.fixture
def model(_home, tmp_path):
    """Two briefly trained folds, with their dataset, in this test's own folders."""
    shutil.copytree(_home, tmp_path, dirs_exist_ok=True)
    return next(tmp_path.glob("nnUNet_results/*/*Trainer*"))


def weights(model, fold):
    return (model / f"fold_{fold}" / "checkpoint_final.pth").read_bytes()


def schedule(model, fold):
    return read_checkpoint(model / f"fold_{fold}" / "checkpoint_final.pth")["init_args"]["schedule"]


def stop(*_, **__):
    raise KeyboardInterrupt


def test_overwrite_replaces_the_named_fold_and_nothing_else(model):
    notes = [model / "notes.txt", model / "fold_1" / "notes.txt", model / "fold_1" / "validation" / "mine.nii.gz"]
    for note in notes:
        note.write_text("mine")
    before = [weights(model, 0), weights(model, 1)]
    train(1, folds=[1], overwrite=True)
    assert weights(model, 0) == before[0]
    assert weights(model, 1) != before[1]
    assert all(note.read_text() == "mine" for note in notes)
    assert not load_model(model).notes


def test_a_fold_stays_until_its_replacement_is_finished(model, monkeypatch):
    before = load_model(model).identity
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MaskedTrainer, "perform_actual_validation", stop)
        train(1, folds=[1], overwrite=True)
    assert load_model(model).identity == before
    monkeypatch.setattr(MaskedTrainer, "train_step", stop)  # what was trained aside is not trained again
    train(1, folds=[1], overwrite=True)
    assert load_model(model).identity != before


def test_a_trial_is_trained_again_by_a_full_run(model):
    train(1, folds=[0], minutes=1e-5, overwrite=True)
    assert schedule(model, 0)["steps"] == 1
    kept = weights(model, 1)
    train(1)
    assert schedule(model, 0)["steps"] == 3
    assert weights(model, 1) == kept


def test_a_shorter_run_leaves_a_longer_one_alone(model, monkeypatch):
    as_timed(model / "fold_0", seconds=600, steps=2)
    monkeypatch.setattr(MaskedTrainer, "train_step", stop)
    assert train(1, minutes=1) == model


def test_a_stopped_trial_does_not_pass_for_most_of_a_longer_run(model, monkeypatch):
    edit(model / "fold_0", lambda saved: saved["init_args"]["schedule"].update(seconds=1, progress=0.99))
    (model / "fold_0" / "checkpoint_final.pth").rename(model / "fold_0" / "checkpoint_latest.pth")
    begun_at = []
    monkeypatch.setattr(MaskedTrainer, "train_step", lambda self, _: stop(begun_at.append(self.schedule.progress)))
    with pytest.raises(KeyboardInterrupt):
        train(1, folds=[0], minutes=60)
    assert begun_at == [0]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_fold_is_not_called_trained(model, damage):
    damage(model / "fold_1")
    with pytest.raises(InputError, match=r"is damaged.*--folds 1 --overwrite"):
        train(1)


def test_a_damaged_model_is_not_fine_tuned(model):
    zeroed(model / "fold_1")
    with pytest.raises(InputError, match="is damaged"):
        train(1, folds=[0], base=model)


def test_folds_of_other_data_are_replaced_all_together_or_not_at_all(model, tmp_path):
    write_mask_folder(toy_case(9), tmp_path / "export" / "new")
    convert(tmp_path / "export", 1, toy_protocol(BRIEF), overwrite=True)
    before = load_model(model).identity
    with pytest.raises(InputError, match="other data or plans"):
        train(1, folds=[1], overwrite=True)
    assert load_model(model).identity == before
    assert load_model(train(1, folds=[0, 1], overwrite=True)).profile.cases == 3


def test_a_fine_tuned_model_remembers_the_scans_of_the_one_it_started_from(model, tmp_path):
    write_mask_folder(toy_case(9), tmp_path / "clinic" / "new")
    convert(tmp_path / "clinic", 2, toy_protocol(BRIEF))
    tuned = load_model(train(2, base=model))
    assert tuned.trained_on == load_model(model).trained_on | {scan_digest(toy_case(9).ct)}


def test_a_fold_that_is_training_is_refused_and_another_is_not(model, monkeypatch):
    begun, go_on = threading.Event(), threading.Event()

    def wait(*_):
        begun.set()
        stop(go_on.wait(60))

    monkeypatch.setattr("nnunet_pelvic.trainers.train.run_in_turn", wait)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train, 1, folds=[1], overwrite=True)
        try:
            assert begun.wait(60)
            with pytest.raises(InputError, match=r"Another command is writing .*fold_1"):
                train(1, folds=[1], overwrite=True)
            assert train(1, folds=[0]) == model
        finally:
            go_on.set()


def test_two_commands_preprocess_once(model, monkeypatch):
    shutil.rmtree(paths.root("nnUNet_preprocessed"))
    runs = []
    run = PelvicPreprocessor.run
    monkeypatch.setattr(PelvicPreprocessor, "run", lambda *arguments: runs.append(run(*arguments)))

    def prepare(_):
        dataset = Dataset(paths.raw_dataset(1))
        dataset.preprocess(dataset.plan("full"))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(prepare, range(2)))
    assert len(runs) == 1


def test_data_of_an_earlier_form_of_the_dataset_is_made_again(model):
    dataset = Dataset(paths.raw_dataset(1))
    (dataset.preprocessed / "dataset.json").write_text(json.dumps(dataset.json | {"numTraining": 1}))
    case = next(dataset.preprocessed.glob("*_3d_fullres/*_seg.b2nd"))
    case.write_bytes(b"stale")
    dataset.preprocess(dataset.plan("full"))
    assert case.read_bytes() != b"stale"


def test_labels_that_were_edited_are_preprocessed_again(model):
    dataset = Dataset(paths.raw_dataset(1))
    first, second = sorted((dataset.raw / "labelsTr").iterdir())
    edited = read_volume(first)
    write_volume(Volume(np.zeros_like(edited.array), edited.grid), first)
    dataset.preprocess(dataset.plan("full"))
    data = nnUNetDatasetBlosc2(str(dataset.preprocessed / "PelvicPlansFull_3d_fullres"))
    assert not data.load_case(first.name.removesuffix(".nii.gz"))[1][:].any()
    assert data.load_case(second.name.removesuffix(".nii.gz"))[1][:].any()
