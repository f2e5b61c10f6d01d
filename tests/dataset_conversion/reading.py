"""A dataset and its key, read without the program."""

import csv
import json

import numpy as np
import SimpleITK as sitk


def read(path):
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS"))


def document(result, name="dataset.json"):
    return json.loads((result.folder / name).read_text())


def key_of(result):
    with result.key.open(encoding="utf-8") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def regions(result, case):
    """The masks of a case as nnU-Net reads them."""
    labels = read(result.folder / "labelsTr" / f"{key_of(result)[case]['pseudonym']}.nii.gz")
    return {name: np.isin(labels, codes) for name, codes in document(result)["labels"].items()}


def recorded(result, case):
    return document(result)["nnunet_pelvic"]["cases"][key_of(result)[case]["pseudonym"]]


def unknown(result, case):
    return recorded(result, case)["unknown"]


def places(result):
    return {case: (row["pseudonym"], row["split"], row["fold"]) for case, row in key_of(result).items() if case}


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
