from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnunet_pelvic.service.completeness import Slice, beyond, doubt, missing


def stack(positions, thickness=3.0, numbered=True):
    return [
        Slice("s", str(i), "x", i + 1 if numbered else None, position, thickness, stored=True)
        for i, position in enumerate(positions)
    ]


def held(slices):
    return missing(slices) or doubt(slices, interrupted=False)


@given(st.sets(st.integers(0, 29), min_size=1), st.booleans(), st.sampled_from([1, -1]))
def test_only_an_unbroken_run_can_pass(kept, numbered, direction):
    slices = [s for i, s in enumerate(stack(range(0, 90 * direction, 3 * direction), numbered=numbered)) if i in kept]
    assert bool(missing(slices)) == (max(kept) - min(kept) + 1 > len(kept))


@pytest.mark.parametrize("numbered", [True, False])
def test_every_second_slice_is_not_a_series(numbered):
    assert "gap of 6 mm" in missing(stack(range(0, 90, 3), numbered=numbered)[::2])


def test_a_gap_is_found_in_renumbered_slices():
    assert missing(stack([*range(0, 30, 3), *range(33, 60, 3)]))


@pytest.mark.parametrize(
    "slices",
    [
        stack(range(0, 60, 3)),
        stack(range(0, 60, 3), thickness=None, numbered=False),
        stack(range(0, 60, 5), thickness=2.5),
        stack(range(0, 60, 2), thickness=5),
        [replace(s, thickness=2 if s.position <= 40 else 5) for s in stack([*range(0, 40, 2), *range(40, 80, 5)])],
        stack([None, *range(0, 60, 3)]),
        [replace(stack([0])[0], frames=80)],
    ],
    ids=["even", "bare", "spaced", "overlapping", "two thicknesses", "with a localiser", "multi-frame"],
)
def test_whole_series_pass(slices):
    assert held(slices) is None


def test_a_series_without_its_first_images_is_held():
    assert "number 6" in held(stack(range(0, 60, 3))[5:])


def test_a_series_shorter_than_announced_is_held():
    assert "announce 25" in held([replace(s, announced=25) for s in stack(range(0, 60, 3))])


@pytest.mark.parametrize(
    ("used", "expected"), [(range(20), 0), (range(0, 20, 2), 0), (range(19), 1), (range(5, 20), 5)]
)
def test_a_result_may_skip_a_second_pass_but_no_part_of_the_patient(used, expected):
    assert beyond(stack(range(0, 60, 3)), set(map(str, used))) == expected
