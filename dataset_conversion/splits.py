"""Folds and the test split, which divide patients and not scans."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from nnunet_pelvic.errors import InputError

FOLDS = 5

Group = list[str]


def group_patients(marks: Mapping[str, Iterable[Hashable]]) -> list[Group]:
    """Join the cases that share any mark, such as a patient or a scan, directly or through others."""
    leader = {case: case for case in marks}

    def find(case: str) -> str:
        while leader[case] != case:
            leader[case] = leader[leader[case]]
            case = leader[case]
        return case

    first: dict[Hashable, str] = {}
    for case, own in marks.items():
        for mark in own:
            leader[find(case)] = find(first.setdefault(mark, case))
    groups = defaultdict(list)
    for case in sorted(marks):
        groups[find(case)].append(case)
    return list(groups.values())


def check_test_size(test: float) -> None:
    if not (0 <= test < 1 or (test >= 1 and float(test).is_integer())):
        raise InputError(f"--test {test} is neither a number of patients nor a share below 1. Give one like 15 or 0.1.")


def hold_out(groups: Sequence[Group], test: float) -> tuple[list[Group], list[Group]]:
    """The training and the test patients. `test` is a number of patients or, below 1, their share."""
    count = int(test) if test >= 1 else max(round(test * len(groups)), int(test > 0))
    if count >= len(groups):
        raise InputError(f"Holding out {count} of {len(groups)} patients leaves none to train on. Lower --test.")
    return list(groups[: len(groups) - count]), list(groups[len(groups) - count :])


def make_folds(groups: Sequence[Group], unknown: Mapping[str, Sequence[str]]) -> list[dict[str, list[str]]]:
    """nnU-Net's ``splits_final.json``. A lone patient is both training and validation data.

    Patients who lack the same structures are dealt out in turn, so that a rare structure is spread over the folds.
    """
    count = min(FOLDS, len(groups))
    ordered = sorted(groups, key=lambda group: tuple(unknown[group[0]]))
    cases = {case for group in groups for case in group}
    held = [{case for group in ordered[fold::count] for case in group} for fold in range(count)]
    return [{"train": sorted(cases - val or val), "val": sorted(val)} for val in held]
