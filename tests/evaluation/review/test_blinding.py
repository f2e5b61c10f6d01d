"""No simple rule tells a blind page's reference from its model, and the model's faults are still there to rate."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.evaluation.review import review
from nnunet_pelvic.evaluation.review.blinding import disguised
from nnunet_pelvic.evaluation.review.key import REFERENCE, read_keys
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures.protocol import Protocol

GRID = Grid((22, 56, 56), (3.0, 1.0, 1.0))
NAMES = [f"Tube{number}" for number in range(10)]
PROTOCOL = Protocol.model_validate({"name": "t", "structures": [{"name": n, "open_ends": "superior"} for n in NAMES]})


def tubes(rng, stepped):
    """One organ as a person draws it (shaky, with a skipped slice, stopping early) and as a model does."""
    z, y, x = np.indices(GRID.shape)
    bend, radius = rng.uniform(0, 6), rng.uniform(9, 13)
    depth = radius - np.hypot(y - 28 - 3 * np.sin(z / 5 + bend), (x - 28) * rng.uniform(0.8, 1.2))

    def errors(scale, size_mm):
        noise = ndimage.gaussian_filter(rng.normal(size=GRID.shape), scale)
        return size_mm * noise / noise.std()

    person = (depth + errors((3, 9, 9), 0.7) + errors((0, 2, 2), 0 if stepped else 0.5) > 0) & (z >= 2) & (z < 16)
    person[rng.integers(4, 13)] = False
    model = (depth + errors((3, 9, 9), 0.7) > 0) & (z >= 2)
    if stepped:  # predicted on coarser voxels
        model = model[:, 1::3, 1::3].repeat(3, 1).repeat(3, 2)[:, :56, :56]
    return Mask.from_array(person, GRID), Mask.from_array(model, GRID)


def features(outlines):
    """What an observer could go by."""
    slices = sorted(map(int, outlines))
    rings = [np.reshape(ring, (-1, 2)) for k in slices for ring in outlines[str(k)]]
    steps = [np.roll(ring, -1, 0) - ring for ring in rings]
    lengths = [np.hypot(*step.T).sum() for step in steps]
    areas = [
        abs((ring[:, 0] * step[:, 1] - ring[:, 1] * step[:, 0]).sum()) / 2
        for ring, step in zip(rings, steps, strict=True)
    ]
    headings = [np.arctan2(*step[np.hypot(*step.T) > 0].T) for step in steps]
    turns = [np.abs((np.roll(heading, -1) - heading + np.pi) % (2 * np.pi) - np.pi).sum() for heading in headings]
    return {
        "top": slices[-1],
        "slices": len(slices),
        "gaps": slices[-1] - slices[0] + 1 - len(slices),
        "pieces": len(rings) / len(slices),
        "points": sum(map(len, rings)) / sum(lengths),
        "perimeter": sum(lengths) / np.sqrt(areas).sum(),
        "turning": sum(turns) / sum(lengths),
        "area jitter": np.abs(np.diff(np.sqrt(areas), 2)).mean(),
        "centre jitter": np.abs(np.diff([ring.mean(axis=0) for ring in rings], 2, axis=0)).mean(),
    }


def success(pairs):
    """For each feature, how often the better of "the reference has more" and "has less" is right. Ties count half."""
    found = [(features(reference), features(model)) for reference, model in pairs]
    more = {name: np.mean([np.sign(a[name] - b[name]) for a, b in found]) for name in found[0][0]}
    return {name: round(0.5 + abs(float(lead)) / 2, 2) for name, lead in more.items()}


def cases_of(page):
    return [json.loads(data) for data in re.findall(r'id="case-\d+">(.*?)</script>', page.read_text("utf-8"))]


@pytest.mark.parametrize("stepped", [False, True])
def test_no_simple_rule_tells_the_reference_from_the_model(tmp_path, monkeypatch, stepped):
    rng = np.random.default_rng(0)
    ct = Volume(np.where(np.indices(GRID.shape)[1] < 50, 0, -1000).astype(np.int16), GRID)
    for case in range(4):
        reference, model = zip(*(tubes(rng, stepped) for _ in NAMES), strict=True)
        whole = Case("", ct, tuple(map(Structure, NAMES, reference)))
        write_mask_folder(whole, tmp_path / f"ref/p{case}")
        write_mask_folder(
            replace(whole, ct=None, structures=tuple(map(Structure, NAMES[:9], model))), tmp_path / f"model/p{case}"
        )
    seeded = random.Random(0)
    monkeypatch.setattr("secrets.SystemRandom", lambda: seeded)
    monkeypatch.setattr("nnunet_pelvic.work.cores", lambda: 1)

    plain = cases_of(review(tmp_path / "ref", tmp_path / "model", tmp_path / "plain.html", protocol=PROTOCOL).page)
    told = success([p for case in plain for p in zip(case["reference"][:9], case["sets"][0]["outlines"], strict=False)])
    assert min(told[name] for name in ("top", "gaps", "perimeter")) > 0.9

    written = review(tmp_path / "ref", tmp_path / "model", tmp_path / "blind.html", protocol=PROTOCOL, blind=True)
    reference_first = [row.model == REFERENCE for row in read_keys([written.key])[::2]]
    pairs = []
    for case, first in zip(cases_of(written.page), reference_first, strict=True):
        sets = [one["outlines"] for one in case["sets"]]
        pairs += zip(*(sets if first else sets[::-1]), strict=True)
    assert len(pairs) == 36 and all(map(all, pairs))
    # By chance alone, one of the rules would reach 0.7 in about one run of ten.
    assert {rule: share for rule, share in success(pairs).items() if share >= 0.75} == {}


def test_a_models_faults_are_left_to_be_rated():
    reference = np.zeros(GRID.shape, bool)
    reference[2:20, 10:30, 10:30] = True
    model = reference.copy()
    model[6:13] = False  # a gap of 21 mm
    model[15:18, 14:26, 30:37] = True  # a bulge of 7 mm
    model[3, 45:47, 45:47] = True  # a speck
    masks = {REFERENCE: Mask.from_array(reference, GRID), "model": Mask.from_array(model, GRID)}
    fields, box = disguised(masks, (), random.Random(0))
    shown = Mask.from_array(fields["model"] > 0, GRID, [part.start for part in box]).to_array()
    assert [shown[6:13].any(), shown[16, 20, 34], shown[3, 45, 45]] == [False, True, True]
    assert ndimage.distance_transform_edt(~model, GRID.spacing)[shown].max() < 3
