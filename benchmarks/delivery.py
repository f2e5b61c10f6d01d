"""``python -m benchmarks.delivery DATA MODEL``: a head-and-neck model's open ends and site check, with no options."""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.variants import mean_dsc, score
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.volume import AIR_HU, Mask, Volume
from nnunet_pelvic.inference.contour import Options
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.patient import Patient
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.levels import slice_heights
from nnunet_pelvic.structures.matching import protocol_masks

CORD = "SpinalCord"
SHIFTS_MM = np.arange(-60, 121, 3)
OTHER_SITES = ("pelvis-raystation-a", "pelvis-raystation-b", "abdomen-pelvis-3mm/ct.nii.gz")


def dsc_above(found: Mask, reference: Mask, z_mm: float) -> float:
    kept = found.to_array() & (slice_heights(found.grid) >= z_mm)[:, None, None]
    return 2 * (kept & reference.to_array()).sum() / (kept.sum() + reference.voxels.sum())


def cord_ends(segmenter: Segmenter, patients: Path) -> None:
    """How much of the loss is the contourers' own spread: what would a cut fitted to these very patients gain?"""
    rows, offsets = [], []
    for case in find_cases(patients).cases:
        ct = case.ct()
        reference = protocol_masks(case.structures(), segmenter.model.protocol, ct.grid).masks[CORD]
        whole = next(seen for seen in segmenter(ct, Patient(ct).body) if seen.name == CORD).field.mask().on(ct.grid)
        delivered = delineate(ct, segmenter, smooth=False).masks[CORD]
        heights = slice_heights(ct.grid)
        end = heights[delivered.box[0].start]
        offsets.append(heights[reference.box[0].start] - end)
        shifted = [dsc_above(whole, reference, end + shift) for shift in SHIFTS_MM]
        rows.append([dsc_above(whole, reference, -np.inf), dsc_above(delivered, reference, -np.inf), *shifted])
    uncut, learnt, *shifted = np.mean(rows, axis=0)
    print(f"Cord from the CT alone: {learnt:.3f}; uncut {uncut:.3f}")
    print(f"  with the best shift of the cut ({SHIFTS_MM[np.argmax(shifted)]:+} mm): {max(shifted):.3f}")
    print(f"  the references end {np.mean(offsets):.0f} mm above ours, SD {np.std(offsets, ddof=1):.0f} mm")
    print(f"  ours is at most a slice shorter in {np.sum(np.array(offsets) >= -3)} of {len(offsets)}")


def variations(ct: Volume, jaw: Mask) -> Iterator[tuple[str, Volume, bool]]:
    """Changed scans, and whether each still shows the site."""
    head = Mask.from_array(ct.array[jaw.box[0]] > -300, ct.grid)
    back, left, right = head.box[1].stop, head.box[2].start, head.box[2].stop
    voxels = round(25 / ct.grid.spacing[1])
    board, arms = ct.array.copy(), ct.array.copy()
    board[:, back : back + voxels] = 60
    for side in (slice(max(left - 3 * voxels, 0), left), slice(right, right + 3 * voxels)):
        arms[max(jaw.box[0].start - 15, 0) :, back - 4 * voxels : back - voxels, side] = 40
    yield "a board", Volume(board, ct.grid), True
    yield "raised arms", Volume(arms, ct.grid), True
    larger = replace(ct.grid, spacing=tuple(np.multiply(ct.grid.spacing, 1.15)))
    yield "15% larger", Volume(ct.array, larger), True
    chest = ct.array.copy()
    chest[max(jaw.box[0].start - 20, 4) :] = AIR_HU
    yield "the chest alone", Volume(chest, ct.grid), False


def is_taken(ct: Volume, segmenter: Segmenter) -> bool:
    try:
        delineate(ct, segmenter, smooth=False)
    except InputError:
        return False
    return True


def site_check(segmenter: Segmenter, data: Path, patients: Path) -> None:
    taken: dict[tuple[str, bool], list[bool]] = {}
    for case in find_cases(patients).cases:
        ct = case.ct()
        jaw = protocol_masks(case.structures(), segmenter.model.protocol, ct.grid).masks["Bone_Mandible"]
        for name, changed, is_right in variations(ct, jaw):
            taken.setdefault((name, is_right), []).append(is_taken(changed, segmenter))
    taken["pelvis and abdomen", False] = [is_taken(find_cases(data / n).cases[0].ct(), segmenter) for n in OTHER_SITES]
    for (name, is_right), answers in taken.items():
        print(f"{name} ({'right' if is_right else 'wrong'} site): {sum(answers)} of {len(answers)} taken")


def main(data: Path, model: Path, scratch: Path) -> None:
    patients = data / "head-neck-cohort" / "test"
    evaluation = score(model, patients, scratch, Options())
    exported = mean_dsc(evaluation, "dsc_exported")
    for name, dsc in mean_dsc(evaluation).items():
        print(f"{name}: DSC {dsc:.3f} clipped, {exported[name]:.3f} as exported")
    segmenter = Segmenter(load_model(model))
    cord_ends(segmenter, patients)
    site_check(segmenter, data, patients)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.model, Path(folder))
