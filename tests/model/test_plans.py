import json
import zipfile
from pathlib import Path

import pytest
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.plans import Plans


@pytest.fixture
def written():
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored" / "version-1.zip") as archive:
        plans = json.loads(archive.read("model/plans.json"))
    plans["my_note"] = {"by": ["me", None]}
    plans["configurations"]["3d_fullres"]["architecture"]["my_key"] = 1
    plans["configurations"]["large"] = {"inherits_from": "3d_fullres", "batch_size": 8, "spacing": [1, 1, 1]}
    plans["configurations"]["larger"] = {"inherits_from": "large", "batch_size": 16}
    return plans


def test_plans_go_back_to_nnunet_as_they_came(written):
    assert Plans.from_dict(written).to_dict() == written


def test_a_configuration_inherits_as_in_nnunet(written):
    theirs = dict(PlansManager(written).get_configuration("larger").configuration)
    del theirs["inherits_from"]
    assert Plans.from_dict(written).configuration("larger").to_dict() == theirs


def test_a_circle_of_configurations_is_refused(written):
    written["configurations"]["large"]["inherits_from"] = "larger"
    with pytest.raises(InputError, match="no whole configuration larger"):
        Plans.from_dict(written).configuration("larger")


def test_a_wrong_edit_is_named(written):
    written["configurations"]["3d_fullres"]["batch_size"] = "two"
    with pytest.raises(InputError, match="batch_size"):
        Plans.from_dict(written).configuration()


def test_plans_from_a_newer_release_are_refused(written):
    written["nnunet_pelvic"]["format_version"] = 3
    with pytest.raises(InputError, match="newer release"):
        Plans.from_dict(written)


def test_a_model_that_started_from_other_weights_is_another_model(written):
    plans = Plans.from_dict(written)
    first, second = (plans.changed(origin=plans.ours.changed(parent=digest)) for digest in "ab")
    assert plans.train_alike(first)
    assert not first.train_alike(second)
