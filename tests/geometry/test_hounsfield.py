import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.hounsfield import why_not_hounsfield
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Volume

Y, X = np.mgrid[-1:1:96j, -1:1:96j]
CORNERS = np.hypot(X, Y) > 1
NOISE = np.random.default_rng(0).normal(size=(2, 6, 96, 96))
DRAWN = np.select(
    [np.hypot(X - 0.3, Y) < 0.12, np.hypot(X, Y * 1.4) < 0.55, np.hypot(X, Y * 1.4) < 0.7], [700, 45, -100], -1000
)
CT = gaussian_filter(DRAWN.astype(float), 1) + 25 * NOISE[0]
BODY = DRAWN > -500


def verdict(array):
    return why_not_hounsfield(Volume(array, Grid(array.shape, (3, 4, 4))))


def framed(array, value):
    return np.pad(array, ((0, 0), (30, 30), (30, 30)), constant_values=value)


CTS = {
    "plain": CT,
    "padded corners": np.where(CORNERS, -3024, CT),
    "padded frame": framed(CT, -2048),
    "frame of zeros": framed(CT, 0),
    "blanked": np.where(np.abs(X) < 0.2, CT, -1024),
    "blank slices at its end": np.pad(CT, ((0, 2), (0, 0), (0, 0))),
    "padded up to the skin": np.where(BODY, CT, -2048),
    "air a little high, as in a cone-beam CT": CT + 90,
    "clipped at 1000": np.clip(CT, -1000, 1000),
    "crop without air": CT[:, 35:60, 25:70],
    "crop of muscle": CT[:, 40:55, 30:50],
    "phantom with dense bone": np.where(DRAWN == 700, 1000, DRAWN)[None],
}
OTHERS = {
    "no intercept": CT + 1024,
    "no intercept, padded": np.where(CORNERS, -2000, CT + 1024),
    "no intercept, padded with air": framed(CT + 1024, -1000),
    "unsigned": CT + 32768,
    "intercept twice": CT - 1024,
    "intercept twice, clipped": np.maximum(CT - 1024, -1024),
    "one slice without its intercept": CT + 1024 * (np.arange(6) == 3)[:, None, None],
    "200 too high": gaussian_filter(CT, 1) + 200,
    "300 too low": gaussian_filter(CT, 1) - 300,
    "slope too small": CT * 0.7,
    "slope twice, flat air": 2 * np.where(CT < -900, -1000, CT),
    "slope twice": CT * 2,
    "slope missing": CT / 2,
    "z-scored": (CT - CT.mean()) / CT.std(),
    "scaled to 1": (CT - CT.min()) / np.ptp(CT),
    "soft-tissue window": np.clip(CT, -160, 240),
    "lung window": np.clip(CT, -1350, 100),
    "bytes": np.clip(CT / 2 + 100, 0, 255).astype(np.uint8),
    "MR": np.hypot(BODY * 300 + 8 * NOISE[0], 8 * NOISE[1]),
    "PET": BODY * 2000 * NOISE[0] ** 2 + 20 * NOISE[1],
    "not numbers": np.where(CORNERS, np.nan, CT),
}


@pytest.mark.parametrize("name", CTS)
def test_a_ct_is_taken(name):
    assert verdict(CTS[name]) is None


@pytest.mark.parametrize("name", OTHERS)
def test_another_image_is_refused(name):
    assert verdict(OTHERS[name])


def test_real_cts_are_taken_and_refused_without_their_intercept(data):
    files = [*data.glob("head-neck-more/blanked/*/ct.nii.gz"), *data.glob("totalsegmentator-sample/*/*/ct.nii.gz")]
    assert len(files) == 28
    for ct in map(read_volume, files):
        assert why_not_hounsfield(ct) is None
        assert why_not_hounsfield(Volume(ct.array + 1024, ct.grid))
