"""Where contours come from: whatever `find_cases` finds, and nnU-Net's label files."""

from dataclasses import dataclass
from pathlib import Path

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cohort.find import CaseSource, Cohort, find_cases
from nnunet_pelvic.cohort.label_file import TABLE_NAME, find_table, label_file_protocol, read_label_file
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import image_stem, read_layout, read_volume
from nnunet_pelvic.geometry.volume import Volume
from nnunet_pelvic.structures.protocol import Protocol


@dataclass(eq=False, kw_only=True)
class LabelCase(CaseSource):
    """A label file. In a dataset, its CT is the one in the ``images`` folder next door."""

    ct_file: Path

    @classmethod
    def from_file(cls, file: Path) -> "LabelCase":
        name, folder = image_stem(file) or "", file.absolute().parent
        ct = folder.parent / folder.name.replace("labels", "images") / f"{name}_0000{file.name[len(name) :]}"
        return cls(
            name=name, path=file, patient_key=name.casefold(), has_ct=ct.is_file(), has_structures=True, ct_file=ct
        )

    def unchecked_ct(self) -> Volume:
        if not self.has_ct:
            raise self._no_ct()
        return read_volume(self.ct_file)

    def grid(self) -> Grid:
        return read_layout(self.path)[0]

    def structures(self) -> tuple[Structure, ...]:
        return read_label_file(self.path)

    def dose(self) -> None:
        return None


def find_contours(path: Path, *, structure_set: str | None = None, plan: str | None = None) -> Cohort:
    """The cases in a folder, zip or file, be they DICOM, mask folders or label files."""
    entries = sorted(path.iterdir()) if path.is_dir() else [path]
    images = [file for file in entries if image_stem(file) and not file.name.startswith(".") and file.is_file()]
    if images and (find_table(images[0]) or (images == [path] and image_stem(path) not in ("ct", "CT"))):
        return Cohort([LabelCase.from_file(file) for file in images], [])
    if (path / TABLE_NAME).is_file() and (path / "labelsTr").is_dir():
        raise InputError(f"{path} is a whole dataset. Give its folder labelsTs or labelsTr.")
    return find_cases(path, structure_set=structure_set, plan=plan)


def scan_grid(source: CaseSource) -> Grid | None:
    """The grid of the whole scan, if that is known. Masks alone may be cropped."""
    return source.grid() if source.has_ct or isinstance(source, LabelCase) else None


def stored_protocol(cohorts: list[Cohort]) -> Protocol | None:
    """The protocol of the models that made these label files, if all of them are label files and share one."""
    firsts = [cohort.cases[0] for cohort in cohorts]
    found = {label_file_protocol(case.path) if isinstance(case, LabelCase) else None for case in firsts}
    return found.pop() if len(found) == 1 else None
