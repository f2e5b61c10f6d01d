import numpy as np
import pytest

from nnunet_pelvic.model.calibration import Calibration, Outcome, Signals

USUAL_ERROR = {"Mandible": 0.1, "Larynx": 0.3}


def outcomes(count, seed, power=0.8):
    """The error grows with the doubt to `power`, and scatters by a fifth."""
    random = np.random.default_rng(seed)
    for name, usual in list(USUAL_ERROR.items()) * count:
        doubt = random.lognormal(0, 0.3)
        signals = Signals(soft_dsc=1 - 0.04 * doubt, size=random.lognormal(3, 0.2), likeness=random.normal(0.75, 0.05))
        yield Outcome(structure=name, dsc=max(1 - usual * doubt**power * random.lognormal(0, 0.2), 0), signals=signals)


@pytest.fixture(scope="module")
def calibration():
    return Calibration.fit(list(outcomes(100, 0)))


def test_it_finds_the_usual_error_and_how_it_grows_with_doubt(calibration):
    assert calibration.powers[0] == pytest.approx(0.8, abs=0.1)
    assert {name: 1 - usual.dsc for name, usual in calibration.structures.items()} == pytest.approx(
        USUAL_ERROR, rel=0.08
    )


def test_four_of_five_new_contours_lie_in_the_interval(calibration):
    new = list(outcomes(500, 1))
    intervals = [calibration.expect(outcome.structure, outcome.signals).interval for outcome in new]
    inside = [low <= outcome.dsc <= high for outcome, (low, high) in zip(new, intervals, strict=True)]
    assert np.mean(inside) == pytest.approx(0.8, abs=0.05)


def test_a_few_wrong_references_move_little(calibration):
    spoilt = [o.model_copy(update={"dsc": 0.0}) if n % 21 == 0 else o for n, o in enumerate(outcomes(100, 0))]
    assert Calibration.fit(spoilt).structures["Larynx"].dsc == pytest.approx(
        calibration.structures["Larynx"].dsc, abs=0.015
    )


def test_more_doubt_never_raises_the_confidence():
    assert Calibration.fit(list(outcomes(100, 0, power=-1))).powers[0] == 0


def test_too_few_patients_give_no_calibration():
    assert Calibration.fit(list(outcomes(4, 0))) is None
    assert Calibration.fit([]) is None
