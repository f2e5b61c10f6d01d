"""A dataset on disk: which of its files `convert` wrote, whether they are whole, and what was derived from them."""

import glob
import json
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from nnunet_pelvic import paths
from nnunet_pelvic.cohort.absence import CASE_FILE
from nnunet_pelvic.cohort.legend import LEGEND, MASKS, file_checksum
from nnunet_pelvic.files import Contents, write_json
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo

INVENTORY = "written.json"
DOCUMENTS = ("dataset.json", paths.SPLITS)
DERIVED = (*DOCUMENTS, "dataset_fingerprint.json", paths.PREPROCESSED_LABELS, "*Plans*", ".preprocessing.lock")


class Inventory(Table):
    """Attributes:
    files: The CRC-32 of every file that `convert` wrote, by its path in the dataset.
    issued: The highest number that a pseudonym has had.
    """

    format_version: Literal[1] = 1
    files: dict[str, int]
    issued: int


def json_if_whole(path: Path) -> Any:
    """A file's content, or None if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def read_info(folder: Path) -> DatasetInfo | None:
    """None unless the folder has a ``dataset.json`` of ours."""
    content = json_if_whole(folder / "dataset.json")
    if not isinstance(content, dict) or KEY not in content:
        return None
    return DatasetInfo.from_dataset_json(content, folder / "dataset.json")


def read_inventory(folder: Path) -> Inventory | None:
    """None if it is damaged, or the dataset has format 1."""
    try:
        return Inventory.model_validate(json_if_whole(folder / INVENTORY))
    except ValidationError:
        return None


def write_inventory(folder: Path, issued: int) -> None:
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    checksums = {file.relative_to(folder).as_posix(): file_checksum(file) for file in files}
    write_json(folder / INVENTORY, Inventory(files=checksums, issued=issued).model_dump())


def first_damaged(folder: Path, inventory: Inventory) -> str | None:
    """A file that is missing, or no longer as it was written."""
    for name, checksum in inventory.files.items():
        if not (folder / name).is_file() or file_checksum(folder / name) != checksum:
            return name
    return None


def written_files(folder: Path, pseudonyms: Collection[str]) -> list[str]:
    """The files that `convert` wrote. Without an inventory they are known by their places."""
    inventory = read_inventory(folder)
    if inventory:
        names = list(inventory.files)
    else:
        names = list(DOCUMENTS)
        for name in pseudonyms:
            names += [paths.image_file(name, test=test) for test in (False, True)]
            names += [paths.label_file(name, test=test) for test in (False, True)]
            legend = json_if_whole(folder / paths.HELD_OUT / name / LEGEND) or {}
            masks = (f"{MASKS}/{stem}.nii.gz" for stem in legend.get("masks", ()))
            files = "ct.nii.gz", "dose.nii.gz", LEGEND, CASE_FILE, *masks
            names += [f"{paths.HELD_OUT}/{name}/{file}" for file in files]
    there = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return [name for name in (INVENTORY, *names) if name in there]


def as_contents(names: Iterable[str]) -> Contents:
    """These files and no others, for `output_folder` to replace."""
    return {glob.escape(name): lambda _: True for name in (INVENTORY, *names)}


def remove_derived(preprocessed: Path) -> None:
    """Remove what planning and preprocessing made, and leave whatever else the user keeps there."""
    for entry in list(preprocessed.iterdir()):
        named = any(map(entry.match, DERIVED))
        content = json_if_whole(entry) if entry.suffix == ".json" and entry.is_file() else None
        plans = isinstance(content, dict) and "plans_name" in content
        data = any(entry.glob("case_*.pkl"))
        if plans or data or (named and entry.suffix in ("", ".json", ".lock")):
            remove(entry)
    prune(preprocessed)


def prune(folder: Path) -> None:
    """Remove every folder that holds no file, this one included."""
    for path in (*sorted(folder.rglob("*"), reverse=True), folder):
        with suppress(OSError):
            path.rmdir()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
