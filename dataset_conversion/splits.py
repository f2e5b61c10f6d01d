"""Folds and the test split, which divide patients and not scans, and in which patients stay where they were."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_pelvic.cohort.cohort_table import Split
from nnunet_pelvic.errors import InputError

FOLDS = 5


@dataclass(frozen=True)
class CaseGroup:
    """One patient's scans, which are never parted.

    Attributes:
        cases: Their pseudonyms.
        unknown: The structures that are not known in the first.
        named: The split that the user asks for.
        split, fold: Where an earlier conversion put the patient.
    """

    cases: tuple[str, ...]
    unknown: tuple[str, ...] = ()
    named: Split | None = None
    split: Split | None = None
    fold: int | None = None


def group_patients(marks: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Join the cases that share any mark, such as a patient or a scan, directly or through others."""
    cases = sorted(marks)
    first: dict[Hashable, int] = {}
    links = [(index, first.setdefault(mark, index)) for index, case in enumerate(cases) for mark in marks[case]]
    if all(case == other for case, other in links):  # the usual cohort, for which the import is not worth its time
        return [[case] for case in cases]
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(links)), np.transpose(links)), shape=(len(cases), len(cases)))
    count, patients = csgraph.connected_components(graph, directed=False)
    return [[cases[index] for index in np.flatnonzero(patients == patient)] for patient in range(count)]


def wanted_for_test(test: float, patients: int) -> int:
    """How many of `patients` to hold out. `test` is a number or, below 1, a share."""
    if not (0 <= test < 1 or (test >= 1 and float(test).is_integer())):
        raise InputError(f"{test} is neither a number of patients nor a share below 1. Give --test one like 15 or 0.1.")
    count = int(test) if test >= 1 else max(round(test * patients), int(test > 0))
    if count >= patients > 0:
        raise InputError(f"Holding out {count} of {patients} patients leaves none to train on. Lower --test.")
    return count


def hold_out(patients: Sequence[CaseGroup], test: float | None, *, may_move: bool) -> list[CaseGroup]:
    """The test patients: those who are named, those who were before, and newcomers until there are `test` of them.

    Args:
        may_move: Whether earlier patients may change sides to reach that number.
    """
    free = [patient for patient in reversed(patients) if patient.named is None]
    named = [patient for patient in patients if patient.named == "test"]
    staying = [patient for patient in free if patient.split == "test"]
    candidates = [patient for patient in free if patient.split is None]
    count = 0 if test is None else wanted_for_test(test, len(patients))
    if may_move and test is not None:
        candidates = staying + candidates + [patient for patient in free if patient.split == "train"]
        staying = []
    held = named + staying
    held += candidates[: max(count - len(held), 0)]
    if len(held) == len(patients):
        raise InputError(f"All {len(held)} patients are test patients. Add others, or name or ask for fewer (--test).")
    return held


def make_folds(patients: Sequence[CaseGroup]) -> list[dict[str, list[str]]]:
    """nnU-Net's ``splits_final.json``. A fold that holds every patient is both training and validation data.

    A newcomer joins the smallest fold, and of those the one with the fewest who lack the same structures.
    """
    folds = [[patient for patient in patients if patient.fold == fold] for fold in range(FOLDS)]
    newcomers = [patient for patient in patients if patient.fold is None]
    for patient in sorted(newcomers, key=lambda patient: patient.unknown):
        alike = Counter(n for n, fold in enumerate(folds) for other in fold if other.unknown == patient.unknown)
        _, _, number = min((len(fold), alike[n], n) for n, fold in enumerate(folds))
        folds[number].append(patient)
    while not folds[-1]:
        folds.pop()
    cases = {case for patient in patients for case in patient.cases}
    held = [{case for patient in fold for case in patient.cases} for fold in folds]
    return [{"train": sorted(cases - val or val), "val": sorted(val)} for val in held]
