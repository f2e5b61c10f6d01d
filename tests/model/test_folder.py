import json
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.digest import scan_digest
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.model.provenance import Provenance
from tests.checkpoints import DAMAGE, as_timed, edit
from tests.toy import toy_case


def test_a_model_deliberately_trained_on_some_folds_opens_without_a_word(trained, caplog):
    assert load_model(trained.model).identity.folds == ("0", "1")
    assert not caplog.messages


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda fold: (fold / "checkpoint_final.pth").unlink()])
def test_a_missing_fold_is_announced(folder, caplog, lose):
    lose(folder / "fold_1")
    assert load_model(folder).identity.folds == ("0",)
    assert "fold 1 missing" in caplog.text


def test_a_trial_is_left_out_of_the_ensemble(folder, caplog):
    as_timed(folder / "fold_0", seconds=1, steps=10)
    assert load_model(folder).identity.folds == ("1",)
    assert "fold 0 had only a short trial" in caplog.text


def test_a_trial_cannot_be_named_together_with_a_full_fold(folder):
    as_timed(folder / "fold_0", seconds=1, steps=10)
    with pytest.raises(InputError, match="short trial"):
        load_model(folder, folds=[0, 1])
    assert load_model(folder, folds=[0]).identity.folds == ("0",)


@pytest.mark.parametrize(("seconds", "used"), [(60, ("0", "1")), (5, ("1",))])
def test_timed_folds_are_judged_by_their_time_and_not_by_their_machines_speed(folder, seconds, used):
    as_timed(folder / "fold_0", seconds=seconds, steps=10)
    as_timed(folder / "fold_1", seconds=60, steps=100)
    assert load_model(folder).identity.folds == used


def test_fold_all_is_never_averaged_with_numbered_folds(folder):
    shutil.copytree(folder / "fold_0", folder / "fold_all")
    assert load_model(folder).identity.folds == ("0", "1")
    with pytest.raises(InputError, match="a model of its own"):
        load_model(folder, folds=[0, "all"])


def test_fold_all_is_preferred_to_an_unfinished_ensemble(folder):
    (folder / "fold_1").rename(folder / "fold_all")
    assert load_model(folder).identity.folds == ("all",)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_weights_are_refused(folder, damage):
    damage(folder / "fold_1")
    with pytest.raises(InputError, match=r"fold_1.checkpoint_final\.pth is damaged"):
        load_model(folder)


def test_the_digest_follows_the_weights_and_nothing_else(trained, folder):
    edit(folder / "fold_0", lambda checkpoint: checkpoint.update(current_epoch=7))
    assert load_model(folder).identity == load_model(trained.model).identity
    edit(folder / "fold_0", lambda checkpoint: next(iter(checkpoint["network_weights"].values()))[0].mul_(1.001))
    assert load_model(folder).identity.digest != load_model(trained.model).identity.digest


def test_the_date_is_that_of_training_and_not_of_copying(folder):
    noon = datetime(2031, 5, 6, 12, tzinfo=UTC)
    edit(folder / "fold_1", lambda checkpoint: checkpoint["logging"]["epoch_end_timestamps"].append(noon.timestamp()))
    assert load_model(folder).identity.date == noon.date()


def test_a_model_knows_the_scans_that_it_trained_on(trained):
    assert load_model(trained.model).trained_on == {scan_digest(toy_case(seed).ct) for seed in range(4)}


def test_the_two_files_beside_nnunets_predictions_tell_the_scans(trained, tmp_path):
    for name in ("dataset.json", "plans.json"):
        shutil.copy(trained.model / name, tmp_path)
    assert Provenance.read(tmp_path).trained_on == load_model(trained.model).trained_on


def test_held_out_results_are_the_mean_over_both_folds_patients(trained):
    summaries = [json.loads(file.read_text()) for file in trained.model.glob("fold_*/validation/summary.json")]
    region = str(tuple(json.loads((trained.model / "dataset.json").read_text())["labels"]["Balls"]))
    cases = [case["metrics"] for summary in summaries for case in summary["metric_per_case"]]
    scores = [metrics[region]["Dice"] for metrics in cases if region in metrics]
    assert load_model(trained.model).coarse.info.held_out["Balls"] == pytest.approx(np.mean(scores), abs=1e-4)


@pytest.mark.parametrize("name", ["profile.json", "folds.json"])
def test_a_file_from_a_newer_release_is_refused(folder, name):
    (folder / name).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format 99, from a newer release"):
        load_model(folder)
